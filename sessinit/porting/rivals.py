"""Checking that the example decides each pair: every other candidate for the layer must give other values."""

import math
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from sessinit.core import dtypes
from sessinit.core.entries import Entry
from sessinit.core.errors import SessInitError
from sessinit.core.live import Variable
from sessinit.core.value import Value, compute
from sessinit.originals.activations import LOOSE, MARGIN, Activation, output_error, value_error
from sessinit.originals.recording import Recording
from sessinit.originals.runner import LayerCall
from sessinit.originals.trace import Trace
from sessinit.originals.trial import Trial
from sessinit.porting.claims import Candidate, without_numbers
from sessinit.porting.decisions import Decision, Evidence
from sessinit.porting.outputs import Check

_EACH_SORT = 2  # how many other layouts, and how many other tensors, are run for one layer
_SHALLOW = 16  # a model with no more layers has each of them checked
_SMALL = 1 << 16  # a larger variable has ties only if its tensor is symmetric, or equals another as a whole
_SAME_INPUT = 1e-3  # an ignored layer's input counts only if it is this near, since no output vouches for it
_ROUNDING = 5e-7  # a smaller change than this is none


class Rivals:
    def __init__(
        self, trace: Trace, trial: Trial, recording: Recording, decisions: Sequence[Decision], checks: Sequence[Check]
    ) -> None:
        self._trace, self._trial, self._recording = trace, trial, recording
        self._decisions = [(each, each.candidate) for each in decisions if each.candidate and each.candidate.values]
        self._checks = [check for check in checks if check.error is not None]
        self._input_errors: dict[int, float] = {}  # by call, where its input agrees with the original's
        for decision in decisions:
            distance = recording.nearest_input(decision.visit.given)
            if decision.evidence is Evidence.OUTPUT:  # its input may be one that the original does not show
                distance = min(distance, decision.assessment.distance)
            if distance <= (_SAME_INPUT if decision.evidence is Evidence.IGNORED else LOOSE):
                self._input_errors[decision.number] = distance

    def ties(self) -> set[Entry]:
        """The tensors that could stand in for each other, or for themselves in another layout, by being equal."""
        digests = self._recording.source.digests
        counts = Counter(digests.values())
        found: set[Entry] = set()
        for decision, candidate in self._decisions:
            chosen, largest = candidate.values, candidate.largest
            is_unique = all(counts[digests.get(entry, -1)] == 1 for entry in chosen[largest].entries)
            if math.prod(largest.sizes) > _SMALL and is_unique and not self._is_symmetric(chosen[largest]):
                continue
            for rival in decision.assessment.choices.all:
                differing = [v for v in chosen if v in rival.values and rival.values[v] != chosen[v]]
                if differing and all(self._are_equal(v, chosen[v], rival.values[v]) for v in differing):
                    for v in differing:
                        if not _always_equal(v, chosen[v], rival.values[v]):
                            found.update(chosen[v].entries, rival.values[v].entries)
        return found

    def _is_symmetric(self, value: Value) -> bool:
        arrays = (self._recording.compute(entry) for entry in value.entries if len(entry.shape) == 2)
        return any(np.array_equal(array[0], array[:, 0]) for array in arrays)

    def _are_equal(self, variable: Variable, first: Value, second: Value) -> bool:
        a, b = (self._trial.compute(variable, value) for value in (first, second))
        return np.array_equal(a.flat[:64], b.flat[:64]) and np.array_equal(a, b)  # most differ at once

    def undecided(self) -> Iterator[tuple[Decision, str]]:
        """Each decision that the example does not prove, and why."""
        decided: set[object] = set()  # in a deep model, what shows in one block is taken to show in the next
        for decision, candidate in self._decisions:
            counterpart = without_numbers(candidate.use.name)
            place = decision.position, counterpart, tuple(variable.sizes for variable in decision.visit.variables)
            if self._saw_only_zeros(decision):
                yield decision, "it is given only zeros"
            elif place not in decided or len(self._decisions) <= _SHALLOW:
                if why := self._doubt(decision, candidate):
                    yield decision, why
                elif len(decision.assessment.choices.all) > 1 or decision.evidence is not Evidence.OUTPUT:
                    decided.add(place)

    def _saw_only_zeros(self, decision: Decision) -> bool:
        def is_zero(inputs: list[Activation]) -> bool:
            return bool(inputs) and all(given.is_float and not given.array.any() for given in inputs)

        if not decision.visit.is_standard or not is_zero(decision.visit.inputs):
            return False
        return all(is_zero(layer.inputs) for layer in self._trace.layers if layer.call.node is decision.layer)

    def _doubt(self, decision: Decision, candidate: Candidate) -> str:
        """Why the example does not prove the candidate, or "" if other values and every rival change the run."""
        chosen, choices = candidate.values, decision.assessment.choices
        try:
            if decision.evidence is not Evidence.OUTPUT:
                value = self._trial.compute(candidate.largest, chosen[candidate.largest]).astype(np.float32)
                self._trial.assign(candidate.largest, 2 * np.roll(value, 1) + np.float32(0.01))
                if not self._shows(decision):
                    return "nothing that can be compared changes when it does"
            for rival in filter(choices.is_sound, _strongest(choices.all, candidate)):
                self._trial.fill({**chosen, **rival.values})
                is_the_same = (_always_equal(v, value, chosen[v]) for v, value in rival.values.items())
                if not self._shows(decision) and not all(is_the_same):
                    return f"{'another layout' if rival.origin == candidate.origin else rival.use.name} does as well"
            return ""
        finally:
            self._trial.fill(chosen)

    def _shows(self, decision: Decision) -> bool:
        """Whether an input or an output that agreed with the original's has now moved by more than its error."""
        runner = self._trace.runner

        def has_moved(index: int, call: LayerCall) -> bool:
            usual = self._trace.layers[index].given if index in self._input_errors else None
            if usual is None:
                return False
            change = value_error(runner.activations_in(call.arguments)[0], usual)
            return change is None or change > max(MARGIN * self._input_errors[index], _ROUNDING)

        try:
            outputs = self._trace.repeat(decision.number, {}, has_moved)
        except SessInitError:
            return True
        if outputs is None:
            return True
        for check in self._checks:
            change = output_error(outputs.tensors[check.key].array, self._trace.outputs.tensors[check.key].array)
            if change is None or change > max(MARGIN * (check.error or 0), _ROUNDING):
                return True
        return False


def _strongest(candidates: Sequence[Candidate], chosen: Candidate) -> list[Candidate]:
    """The first few of other layouts and of other tensors, and one with another value for each variable."""
    others = [rival for rival in candidates if rival.values != chosen.values]
    found = [rival for rival in others if rival.origin == chosen.origin][:_EACH_SORT]
    found += [rival for rival in others if rival.origin != chosen.origin][:_EACH_SORT]
    for variable, value in chosen.values.items():
        if all(rival.values.get(variable) == value for rival in found):
            found += [rival for rival in others if rival.values.get(variable, value) != value][:1]
    return [rival for rival in found if rival.values.keys() <= chosen.values.keys()]


def _noise(entry: Entry) -> np.ndarray:
    return np.random.default_rng(zlib.crc32(entry.name.encode())).random(entry.shape, np.float32)


def _always_equal(variable: Variable, first: Value, second: Value) -> bool:
    """Whether two values are equal whatever their tensors hold, as when an axis of length 1 is moved."""
    a, b = (compute(value, _noise, lambda: np.zeros(variable.sizes, np.float32)) for value in (first, second))
    return np.array_equal(a, b)


def made_distinct(entries: set[Entry], recording: Recording) -> dict[str, np.ndarray]:
    """New values near those of the tensors, of which no two are equal. What is positive stays so."""
    found = {}
    for entry in entries:
        value = recording.compute(entry).astype(np.float32)
        size = float(np.abs(value).mean())
        step = max(size, 0.1) / math.sqrt(math.prod(entry.shape[1:]))
        found[entry.name] = (value + step * _noise(entry)).astype(dtypes.to_numpy(entry.dtype))
    return found
