"""One attempt at a port: search for the pairs, then prove them or say why they are refused."""

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from sessinit.core.entries import Entry
from sessinit.core.errors import SessInitError, some
from sessinit.core.faults import Fault, Kind
from sessinit.core.live import Layer, Variable
from sessinit.core.value import Value, conversions_in
from sessinit.originals.recording import Recording
from sessinit.originals.runner import LayerCall, Runner
from sessinit.originals.trace import Trace
from sessinit.originals.trial import Trial
from sessinit.porting import comparing, free_parameters, hidden_differences, training_settings
from sessinit.porting.claims import Claims
from sessinit.porting.decisions import Assessment, Choices, Decision, Evidence
from sessinit.porting.outputs import Check, OutputMatcher, largest_error
from sessinit.porting.rivals import Rivals
from sessinit.porting.search import Search
from sessinit.report.comparison import OutputError
from sessinit.transforms.regroup import size_of
from sessinit.transforms.surgery import Overlap

_RICHER = "Use an example that shows them, with several different positions, or ignore= them to leave them as they are."


@dataclass
class Proof:
    """The outcome. If it has neither faults nor ties, its values are proven."""

    values: dict[Variable, Value] = field(default_factory=dict)
    visited: list[Variable] = field(default_factory=list)  # those that the example reaches
    notes: list[str] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)
    ties: set[Entry] = field(default_factory=set)  # equal tensors, of which nothing shows which is whose
    excused: set[str] = field(default_factory=set)  # the outputs that depend on ignored variables


class Prover:
    def __init__(
        self,
        runner: Runner,
        recording: Recording,
        ignores: Callable[[Value | Variable], bool],
        outputs: Sequence[str] | None,
        tolerance: float,
    ) -> None:
        self._runner, self._recording, self._ignores, self._tolerance = runner, recording, ignores, tolerance
        self._matcher = OutputMatcher(runner, recording, outputs)

    def prove(self) -> Proof:
        """Search and judge. The model is left with the values that it had."""
        runner, recording = self._runner, self._recording
        with Trial(runner.target, recording) as trial:
            wanted = [variable for variable in runner.target.model.weights() if not self._ignores(variable)]
            proof = Proof(free_parameters.for_integers(wanted, recording))
            trial.fill(proof.values)
            claims = Claims(recording, [use for use in recording.uses if all(map(self._ignores, use.values.values()))])
            search = Search(runner, claims, trial, self._matcher, self._ignores)
            decisions = _without_leftovers(search.run(), claims, trial)
            for decision in decisions:
                proof.visited += decision.visit.variables
                proof.values.update(decision.candidate.values if decision.candidate else {})
            trial.restore([variable for variable in proof.visited if variable not in proof.values])
            proof.excused = search.excused_outputs
            self._judge(proof, decisions, Trace(runner), trial, claims)
        return proof

    def holds(self, proof: Proof) -> bool:
        """Whether the outputs agree with these values, which another attempt has found."""
        with Trial(self._runner.target, self._recording) as trial:
            trial.fill(proof.values)
            return largest_error(self._matcher.check(self._runner.run(), proof.excused)) <= self._tolerance

    def _judge(self, proof: Proof, decisions: list[Decision], trace: Trace, trial: Trial, claims: Claims) -> None:
        checks = self._matcher.check(trace.outputs, proof.excused)
        error = largest_error(checks)
        ignored = [decision for decision in decisions if decision.evidence is Evidence.IGNORED]
        behind: set[Layer] = set()
        if proof.excused:
            behind = self._behind(ignored, trace, trial)
            lost = [each for each in decisions if each.evidence is Evidence.OTHER_INPUT]
            if stranded := [self._runner.name_of(each.layer) for each in lost if each.layer in behind]:
                proof.faults.append(_behind_an_ignored_layer(stranded))
                return
            last = hidden_differences.last_proven(decisions)
            errors = {self._runner.name_of(each.layer): hidden_differences.own_error(each, trace) for each in last}
            error = max(error, max(errors.values(), default=0))
            if lost or not proof.values:
                error = math.inf
            proof.notes += [
                f"The outputs of {name}, the last paired layer, agree with the original's to {own:.1e}."
                for name, own in errors.items()
            ]
        rivals = Rivals(trace, trial, self._recording, decisions, checks)
        if error > self._tolerance:
            skipped = behind | {decision.layer for decision in ignored}
            diagnosis = comparing.Diagnosis(trace, self._recording, checks, self._tolerance, skipped)
            comparison = diagnosis.comparison(error, self._matcher.records(checks))
            cause = f"{comparison.headline()} {comparison.cause}"
            proof.faults.append(Fault(Kind.PROOF, cause, comparison.remedy, evidence=comparison))
        elif faults := hidden_differences.in_the_last_layers(decisions, trace, claims, self._tolerance):
            proof.faults += faults
        elif ties := rivals.ties():
            proof.ties = ties
        else:
            proof.faults += hidden_differences.exchanged_heads(decisions, trace, self._recording, self._matcher)
            proof.faults += hidden_differences.missing_relus(decisions, trace, self._recording)
            proof.faults += hidden_differences.other_ceilings(trace, self._recording)
            proof.faults += self._unproven(proof, rivals, behind, trace)
            proof.notes[:0] = [*_added_rows(proof.values), *training_settings.notes(trace, self._recording, decisions)]
            proof.notes[:0] = _account(checks, self._matcher.records(checks), error)

    def _behind(self, ignored: list[Decision], trace: Trace, trial: Trial) -> set[Layer]:
        """The layers whose input depends on an ignored one."""
        found = set()

        def note(index: int, call: LayerCall) -> bool:
            pairs = zip(self._runner.activations_in(call.arguments), trace.layers[index].inputs, strict=False)
            if not all(np.array_equal(now.array, usual.array) for now, usual in pairs):
                found.add(call.node)
            return False

        variables = [variable for decision in ignored for variable in decision.visit.variables]
        with trial.poisoned(variables), contextlib.suppress(SessInitError):  # an index computed from NaN, say
            trace.repeat(ignored[0].number, {}, note)
        return found

    def _unproven(self, proof: Proof, rivals: Rivals, behind: set[Layer], trace: Trace) -> list[Fault]:
        """For the layers that the example does not decide, or never reaches."""
        doubts: dict[str, list[str]] = {}
        stranded: list[str] = []
        for decision, why in rivals.undecided():
            if proof.excused and (found := comparing.own_difference(trace, self._recording, decision.layer, behind)):
                return [Fault(Kind.PROOF, found.cause, found.remedy)]
            name = self._runner.name_of(decision.layer) if decision.visit.is_leaf else decision.visit.variables[0].shown
            (stranded if decision.layer in behind else doubts.setdefault(why, [])).append(name)
        # A layer that neither model has run, such as an expert that no token chose.
        called = {layer.call.node for layer in trace.layers}
        idle = {size_of(value) for use in self._recording.idle for value in use.values.values()}
        for node in self._runner.layers.keys() - called:
            variables = [v for v in self._runner.variables_of(node) if v not in proof.values and not self._ignores(v)]
            if variables and max(math.prod(variable.sizes) for variable in variables) in idle:
                doubts.setdefault("the example never reaches it", []).append(self._runner.name_of(node))
        faults = [
            Fault(Kind.PROOF, f"The example is too poor to prove {some(sorted(names))}: {why}", _RICHER)
            for why, names in doubts.items()
        ]
        return [*faults, _behind_an_ignored_layer(stranded)] if stranded else faults


def _without_leftovers(decisions: list[Decision], claims: Claims, trial: Trial) -> list[Decision]:
    """Drop a layer that took part of a fused projection whose other parts nobody took: it may be a new head."""
    kept = []
    for decision in decisions:
        chosen = decision.candidate
        if chosen and decision.evidence is Evidence.OUTPUT and any(claims.is_free(use) for use, _ in chosen.claims):
            trial.restore(decision.visit.variables)
            decision = decision._replace(assessment=Assessment(Evidence.NONE, Choices()), candidate=None)
        kept.append(decision)
    return kept


def _behind_an_ignored_layer(names: list[str]) -> Fault:
    return Fault(
        Kind.PROOF,
        f"Nothing can prove {some(names)}, since its input comes from an ignored layer",
        "If it is new too, ignore= it. Otherwise port into a model of the original's sizes, and load yours from that "
        "one with SmartInit.",
    )


def _account(checks: list[Check], records: tuple[OutputError, ...], error: float) -> list[str]:
    """A note on every output of both models."""
    notes = [check.sentence() for check in checks]
    if not any(check.is_excused or check.remark for check in checks):
        notes.insert(0, f"The outputs agree with the original's to {error:.1e}.")
    if extra := [str(record.counterpart) for record in records if record.name is None]:
        notes.append(f"These outputs of the original are not compared: {some(extra, 12)}.")
    return notes


def _added_rows(values: dict[Variable, Value]) -> list[str]:
    notes = []
    for variable, value in values.items():
        if any(isinstance(step, Overlap) for step in conversions_in(value)):
            old, new = value.entries[0].shape[0], variable.sizes[0]
            notes.append(f"The rows {old} to {new - 1} of {variable.shown} are new, and keep their values.")
    return notes
