"""Differences between two models that their outputs hide on the example. Each check refuses a port that agrees."""

import itertools
import math
import re
from typing import NamedTuple

import numpy as np

from sessinit.conventions.layer_names import automatic_kind
from sessinit.core.errors import SessInitError, some
from sessinit.core.faults import Fault, Kind
from sessinit.originals.activations import TIGHT, Activation, distances, layer_error, output_error
from sessinit.originals.inputs import plain_key
from sessinit.originals.recording import Outputs, Recording, Use
from sessinit.originals.trace import LayerTrace, Trace
from sessinit.porting.candidates import CandidateFinder
from sessinit.porting.claims import Claims
from sessinit.porting.decisions import Decision, Evidence
from sessinit.porting.outputs import OutputMatcher

_INNER_MARGIN = 10  # how many times the tolerance the last layer's own output may be off
_SAME_VALUE = 100 * TIGHT  # deep in a model, where rounding errors have grown


def in_the_last_layers(decisions: list[Decision], trace: Trace, claims: Claims, tolerance: float) -> list[Fault]:
    """Outputs that are masked, clipped or saturated on the example can agree although the last layers do not."""
    margin = _INNER_MARGIN * max(tolerance, TIGHT)
    differing = [each for each in last_proven(decisions) if own_error(each, trace) > margin]
    for decision in itertools.takewhile(lambda each: each.evidence is not Evidence.OUTPUT, reversed(decisions)):
        if decision.evidence is Evidence.DIFFERS and decision.assessment.distance > margin:
            differing.append(decision)
    for decision in decisions:
        if decision.evidence is Evidence.OTHER_INPUT:  # it stays unfilled. That is right only if it is an extra.
            left = CandidateFinder(decision.visit, claims).of_upcoming()
            if any(candidate.is_whole for candidate in left):
                differing.append(decision)
    if not differing:
        return []
    names = some(trace.runner.name_of(each.layer) for each in differing)
    cause = f"The example is too poor to prove the outputs: they agree, but hide a difference in {names}"
    return [Fault(Kind.PROOF, cause, "Use an example on which the outputs vary, to see the cause.")]


def last_proven(decisions: list[Decision]) -> list[Decision]:
    """The last layer whose own output agreed before each ignored one, and the last of all."""
    found: dict[int, Decision] = {}
    last = None
    for decision in decisions:
        if decision.evidence is Evidence.OUTPUT:
            last = decision
        if last and (decision.evidence is Evidence.IGNORED or decision is decisions[-1]):
            found[last.number] = last
    return list(found.values())


def own_error(decision: Decision, trace: Trace) -> float:
    ours, theirs = trace.layers[decision.number].plain, decision.candidate and decision.candidate.expected_output()
    assert ours and theirs
    error = output_error(ours.array, theirs.array)
    return layer_error(ours, theirs) if error is None else error


def exchanged_heads(
    decisions: list[Decision], trace: Trace, recording: Recording, matcher: OutputMatcher
) -> list[Fault]:
    """Heads of one shape pass in any order of the outputs, so their names must not contradict that order."""
    paired = {trace.layers[each.number]: each.use for each in decisions if each.use}
    for layer, use in paired.items():
        namesake = _namesake(layer, use, recording)
        if not namesake or not (placed := matcher.paired_by_position(trace.outputs)):
            continue
        reached = trace.outputs_behind(layer)
        # Two branches that lead to the same outputs are proven by these, whatever they are called.
        others = (trace.outputs_behind(other) for other, its_use in paired.items() if its_use is namesake)
        if reached & placed and reached not in others:
            cause = (
                f"By the order of the outputs, {layer.name} would get the weights of {use.name}, "
                f"although the original also has {namesake.name}"
            )
            remedy = "Return the outputs in the original's order, or say with outputs= which each must equal."
            return [Fault(Kind.PROOF, cause, remedy)]
    return []


def _namesake(layer: LayerTrace, use: Use, recording: Recording) -> Use | None:
    """Another use than its counterpart that has the layer's chosen name, with the same input and shapes."""

    def has_its_name(other: Use) -> bool:
        names = (other.name, re.split(r"[./]", other.name)[-1])
        return plain_key(layer.call.node.name) in map(plain_key, names)

    if has_its_name(use) or automatic_kind(layer.call.node.name, [layer.call.node.kind]):
        return None
    shapes = [value.shape for value in use.values.values()]
    beside = np.flatnonzero(recording.input_distances(use.given) <= TIGHT)
    alike = (recording.uses[index] for index in beside)
    return next((u for u in alike if has_its_name(u) and [v.shape for v in u.values.values()] == shapes), None)


def missing_relus(decisions: list[Decision], trace: Trace, recording: Recording) -> list[Fault]:
    """The outputs do not show a missing ReLU if it was given nothing negative, or if a mask covers those values."""
    relus = [each.given for each in recording.operations if each.settings.get("floor") == 0]
    idle, last = [given for given in relus if given.array.min(initial=1) > 0], last_proven(decisions)
    names = []
    for decision in decisions:
        suspects = relus if any(decision is each for each in last) else idle
        theirs = decision.candidate.expected_output() if suspects and decision.candidate else None
        layer = trace.layers[decision.number]
        if theirs and any(map(theirs.matches, suspects)) and _lacks_a_relu(layer, trace):
            names.append(layer.name)
    if not names:
        return []
    cause = (
        f"The example is too poor to prove the outputs: the original applies a ReLU after {some(names)}, where the "
        "model lets negative values through, but on this example no output shows the difference"
    )
    return [Fault(Kind.PROOF, cause, "Add the ReLU to the model, or use an example on which it matters.")]


def _lacks_a_relu(layer: LayerTrace, trace: Trace) -> bool:
    """Whether this call's negative results reach the outputs, and yet a ReLU after it would change none of them."""
    if layer.activates or layer.settings.get("state_activation") in ("relu", "relu6") or not layer.plain:
        return False

    def outputs_with(array: np.ndarray) -> Outputs:
        return trace.outputs_after(layer, lambda _: layer.runner.as_tensor(array))

    plain = layer.plain.array
    try:
        if trace.outputs.differing_from(outputs_with(np.maximum(plain, 0))):
            return False
        # They vary, since a softmax or a norm would hide a shift that all of them share.
        first, second = -np.random.default_rng(0).uniform(1, 2, (2, *plain.shape)).astype(plain.dtype)
        return bool(outputs_with(first).differing_from(outputs_with(second)))
    except SessInitError:  # the model cannot run with these values
        return False


class _Ceiling(NamedTuple):
    name: str
    output: Activation
    bound: float


def other_ceilings(trace: Trace, recording: Recording) -> list[Fault]:
    """ReLU6 and ReLU agree on an example that stays below 6, so the bounds that both sides state are compared."""
    ours = [
        _Ceiling(each.name, each.output, each.settings["ceiling"])
        for each in trace.layers
        if "ceiling" in each.settings and each.output
    ]
    theirs = [
        _Ceiling(each.name, each.output, each.settings["ceiling"])
        for each in recording.operations
        if "ceiling" in each.settings
    ]
    if len({each.bound for each in (*ours, *theirs)}) < 2 or not theirs:
        return []
    for name, output, _ in ours:
        own, other = _lowest(output, ours), _lowest(output, theirs)
        if other is not None and own != other:
            stated = ["no upper bound" if bound == math.inf else f"the upper bound {bound:g}" for bound in (own, other)]
            cause = (
                f"The example is too poor to prove the outputs: the ReLU of {name} has {stated[0]}, and the "
                f"original's has {stated[1]}, but on this example no output shows the difference"
            )
            return [Fault(Kind.PROOF, cause, "Give it the original's bound, or use an example on which it matters.")]
    return []


def _lowest(value: Activation, steps: list[_Ceiling]) -> float | None:
    """Among the steps that give this value, since a clipping that changes nothing may follow a ReLU."""
    apart = distances(value.fingerprint, np.array([step.output.fingerprint for step in steps]))
    return min((steps[index].bound for index in np.flatnonzero(apart <= _SAME_VALUE)), default=None)
