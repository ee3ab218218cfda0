"""The matcher that pairs by running both models, and answers only if the outputs agree."""

import itertools
import math
from dataclasses import dataclass

from sessinit.core import dtypes
from sessinit.core.errors import some
from sessinit.core.faults import Fault, Kind
from sessinit.core.warnings import Warn
from sessinit.mappings.digests import digest
from sessinit.matching.pairing import RUN, Pair, Pairing, Request
from sessinit.porting import comparing, originals, proof
from sessinit.porting.activations import output_error
from sessinit.porting.offers import expected_output
from sessinit.porting.pool import Pool
from sessinit.porting.running import Runner, activations_in
from sessinit.porting.search import Search
from sessinit.porting.sensitivity import Effects
from sessinit.porting.steps import Choices, Evidence, Step, Verdict
from sessinit.porting.trial import Trial
from sessinit.report.comparison import Comparison
from sessinit.sources.source import Source
from sessinit.targets.layer_calls import LayerCall

_HOW = "running both models"
_UNREACHED = "unproven: the example never reaches it"
_NO_COUNTERPART = "the original has no counterpart for it"
_NO_EFFECT = "unproven: the example is too poor to show it, since nothing changes when it does"


@dataclass
class Port:
    """One load's work: `open` runs the original, `prepare` builds the model, and `pair` runs it."""

    original: object
    inputs: object
    model_inputs: object
    tolerance: float

    def open(self) -> Source:
        self._recording = originals.record(self.original, self.inputs)
        source = self._recording.source
        floats = (entry for entry in source.weights() if dtypes.kind(entry.dtype) == "float")
        source.digests = {entry: digest(self._recording.compute(entry)) for entry in floats}
        return source

    def prepare(self, model: object) -> None:
        self._runner = originals.runner_for(model, self._recording, self.inputs, self.model_inputs)

    def pair(self, request: Request) -> Pairing:
        recording, runner = self._recording, self._runner
        del self._recording  # its activations are large
        excluded = [use for use in recording.uses if all(map(request.ignores, use.values.values()))]
        with Trial(runner.target, recording) as trial:
            pool = Pool(recording, excluded)
            steps = _without_leftovers(Search(runner, pool, trial, request.ignores).run(), pool, trial)
            is_cut = bool(excluded) or any(step.evidence is Evidence.IGNORED for step in steps)
            outputs = runner.run()
            if is_cut:
                proven, compared = _up_to_the_last_proven(steps), set()
                error: float | None = _error_at_the_cut(steps, proven, runner)
            else:
                proven, compared = steps, {outputs.index(c.ours) for c in proof.couples(outputs, recording)}
                error = proof.error_of(outputs, recording)
            if error is None or error > self.tolerance:
                return _refusal(comparing.compared(runner, recording, self.tolerance, error), is_cut)
            effects = Effects(runner, trial, recording, compared, len(compared) == len(outputs))
            idle = effects.idle(proven[:-1] if is_cut else proven)
        pairing = _pairing(request, steps, [step for step in proven if step.number not in idle], idle)
        where = f" of {runner.name_of(proven[-1].layer)}, the last paired layer," if is_cut else ""
        pairing.notes.append(f"The outputs{where} agree with the original's to {error:.1e}.")
        return pairing


def _without_leftovers(steps: list[Step], pool: Pool, trial: Trial) -> list[Step]:
    """A part of a projection counts only if its other parts have a place too. A smaller head is no part of the old."""
    kept = []
    for step in steps:
        claims = step.candidate.claims if step.candidate else ()
        if step.evidence is Evidence.AGAIN:
            continue
        if any(map(pool.is_free, (claim.use for claim in claims))) and step.evidence is Evidence.OUTPUT:
            trial.restore(step.visit.variables)
            step = step._replace(verdict=Verdict(Evidence.NONE, Choices()))
        kept.append(step)
    return kept


def _pairing(request: Request, steps: list[Step], proven: list[Step], idle: set[int]) -> Pairing:
    # The load has a listing of its own, which may be of a checkpoint around the model.
    listed = {variable.identity: variable for variable in request.model.variables}
    pairing = Pairing(_HOW, final=True, interpreted=True)
    pairing.causes = dict.fromkeys(request.model.weights(), _UNREACHED)
    for step in steps:
        for variable in step.visit.variables:
            pairing.causes[listed[variable.identity]] = _NO_EFFECT if step.number in idle else _NO_COUNTERPART
    for candidate in filter(None, (step.candidate for step in proven)):
        pairing.pairs += [Pair(listed[v.identity], value, RUN) for v, value in candidate.values.items()]
    if unproven := [step.visit.variables[0].shown for step in steps if step.number in idle]:
        pairing.warnings.append(Warn.UNPROVEN(names=some(unproven)))
    return pairing


def _error_at_the_cut(steps: list[Step], proven: list[Step], runner: Runner) -> float:
    """With a part left alone the outputs must differ, so the last paired layer stands in for them."""
    before_the_cut = itertools.takewhile(lambda step: step.evidence is not Evidence.IGNORED, steps)
    if not proven or any(step.has_failed for step in before_the_cut):
        return math.inf
    last, seen = proven[-1], []

    def handle(call: LayerCall) -> object:
        plain, result = call.before_activation()
        if call.node is last.layer:
            seen.extend(activations_in(plain)[:1])
        return result

    with runner.watched(handle):
        runner.run()
    expected = last.candidate and expected_output(last.candidate)
    assert expected
    ours, theirs = seen[0].array, expected.array
    error = output_error(ours, theirs)
    if error is None and theirs.size == ours.size:
        error = output_error(ours, theirs.reshape(ours.shape))
    return math.inf if error is None else error


def _up_to_the_last_proven(steps: list[Step]) -> list[Step]:
    proven = [index for index, step in enumerate(steps) if step.evidence is Evidence.OUTPUT]
    return steps[: proven[-1] + 1] if proven else []


def _refusal(comparison: Comparison, is_cut: bool) -> Pairing:
    remedy = (
        "Mend the model there and port again." if is_cut else "Mend the model there, or ignore= it if it is a new head."
    )
    fault = Fault(Kind.PROOF, f"{comparison.headline()} {comparison.cause}", remedy, evidence=comparison)
    return Pairing(_HOW, faults=[fault], final=True, interpreted=True)
