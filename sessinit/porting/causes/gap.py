"""The first value in which the model differs from the original, with the values before it and a way to try changes."""

import functools
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sessinit.core.errors import SessInitError
from sessinit.originals.activations import LOOSE, Activation, aligned, fits, is_reordered, layer_error, value_error
from sessinit.originals.recording import Recording, Use
from sessinit.originals.runner import LayerCall
from sessinit.originals.trace import Change, LayerTrace, Trace
from sessinit.porting.claims import Claims
from sessinit.porting.counterparts import PairedLayer

_LOOK_BACK = 5  # layers with weights
_LONGEST_SKIP = 12  # those that a residual connection may pass
_MOST_RUNS = 40  # experiments for one gap
MEND = "Make the model do as the original does there."


class Finding(NamedTuple):
    first: str  # the layer to look at
    cause: str
    remedy: str = MEND
    is_checked: bool = True  # otherwise it only says where the runs part


class Site(NamedTuple):
    """A value in the model's run."""

    layer: LayerTrace
    part: str  # "given", "plain" (before the layer's own activation) or "output"
    value: Activation

    @property
    def name(self) -> str:
        return f"the {'input' if self.part == 'given' else 'output'} of {self.layer.name}"

    @property
    def side(self) -> str:
        return "before" if self.part == "given" else "after"

    def holding(self, array: np.ndarray) -> dict[int, Change]:
        """The change that puts another value here."""

        def change(call: LayerCall) -> object:
            tensor = self.layer.runner.as_tensor(array.astype(self.value.array.dtype))
            if self.part == "given":
                return call.with_input(tensor).proceed()
            return vars(call.layer)["activation"](tensor) if self.part == "plain" else tensor

        return {self.layer.index: change}


@dataclass
class Gap:
    """The first value that differs: the input of the layer `at`, or else the model's output `key`."""

    trace: Trace
    recording: Recording
    earlier: list[PairedLayer]
    ours: Activation
    theirs: list[Activation]  # it should equal one of these
    limit: float  # the largest error that is still agreement
    at: PairedLayer | None = None
    key: str = ""
    runs: int = 0

    @property
    def name(self) -> str:
        return self.at.layer.name if self.at else "the output"

    @property
    def recent(self) -> list[PairedLayer]:
        return self.earlier[-_LOOK_BACK:]

    @functools.cached_property
    def window(self) -> list[LayerTrace]:
        """The calls that may be to blame, with the layers around them."""
        return self._calls_since(_LOOK_BACK)

    def _calls_since(self, count: int) -> list[LayerTrace]:
        start = self.earlier[-count].layer.index if len(self.earlier) >= count else 0
        stop = self.at.layer.index if self.at else len(self.trace.layers)
        return [layer for layer in self.trace.layers[:stop] if layer.end > start]

    @functools.cached_property
    def sites(self) -> list[Site]:
        return self._sites_in(self.window)

    @functools.cached_property
    def terms(self) -> dict[str, np.ndarray]:
        """The values that one side may have added, by name, the latest first."""
        terms = {site.name: site.value.array for site in reversed(self._sites_in(self._calls_since(_LONGEST_SKIP)))}
        if self.at:
            terms |= {f"the output of its {use.name}": use.output.array for use in self.at.passed_over if use.output}
        return terms

    def _sites_in(self, calls: list[LayerTrace]) -> list[Site]:
        """Their values in order. One that a layer hands straight to the next is listed once."""
        found: list[Site] = []
        for layer in calls:
            if layer.is_leaf:
                plain = layer.plain if layer.activates else None
                for part, value in (("given", layer.given), ("plain", plain), ("output", layer.output)):
                    if value and value.is_float and not any(_is_identical(value, site.value) for site in found):
                        found.append(Site(layer, part, value))
        if self.at and not any(_is_identical(self.ours, site.value) for site in found):
            found.append(Site(self.at.layer, "given", self.ours))
        return found

    @property
    def passed_over(self) -> list[Use]:
        """The original's layers before this place that have no counterpart so far."""
        if self.at:
            return list(self.at.passed_over)
        claims = Claims(self.recording)
        claims.take(claim for each in self.earlier if each.candidate for claim in each.candidate.claims)
        return [use for use in self.recording.uses if not claims.taken(use) and not claims.is_repeat(use)]

    @property
    def recent_and_own(self) -> list[PairedLayer]:
        return [*self.recent, self.at] if self.at else self.recent

    @property
    def layouts(self) -> list[np.ndarray]:
        """What our value should be, in its shape."""
        return [layout for theirs in self.theirs for layout in aligned(self.ours.array, theirs.array)]

    def unexplained(self) -> Finding:
        """Only where the runs part."""
        agreeing = [each.layer for each in reversed(self.earlier) if _is_seen_to_agree(each)]
        if not self.at and len(self.trace.outputs.tensors) > 1:  # the last layers may belong to other heads
            agreeing = list(
                itertools.dropwhile(lambda layer: self.key not in self.trace.outputs_behind(layer), agreeing)
            )
        cause = f"The difference arises between {agreeing[0].name if agreeing else 'the input'} and {self.name}."
        if self.theirs and all(self.ours.array.size != theirs.array.size for theirs in self.theirs):
            ours, theirs = self.ours.array.shape, self.theirs[0].array.shape
            cause += f" There the model has the shape {ours}, and the original {theirs}."
        return Finding(self.name, cause, "Compare the code of the two models there.", is_checked=False)

    def same(self, ours: Activation, theirs: Activation) -> bool:
        return ours.array.size == theirs.array.size and layer_error(ours, theirs) <= self.limit

    def site_of(self, theirs: Activation | None) -> Site | None:
        """The latest of the model's values that equals this one of the original."""
        if theirs is None:
            return None
        found = [site for site in reversed(self.sites) if self.same(site.value, theirs)]
        return min(found, key=lambda site: not fits(site.value, theirs), default=None)

    def is_in_the_original(self, ours: Activation | None) -> bool:
        return ours is not None and any(self.same(ours, theirs) for theirs in _values_of(self.recording, ours))

    def is_closed_by(self, value: Activation) -> bool:
        return self._error(value) <= min(max(self.limit, 1e-4), self._error(self.ours) / 5)

    @functools.cached_property
    def is_reordered(self) -> bool:
        return is_reordered(self.ours, self.theirs)

    def _error(self, value: Activation) -> float:
        if self.is_reordered:
            errors = (value_error(value, theirs) for theirs in self.theirs)
            return min((error for error in errors if error is not None), default=1.0)
        return min((layer_error(value, theirs) for theirs in self.theirs), default=1.0)

    def closes_with(self, changes: Mapping[int, Change]) -> bool:
        """Run the model with these changes, and tell whether it now agrees with the original here."""
        self.runs += 1
        if self.runs > _MOST_RUNS:
            return False
        seen: list[Activation] = []

        def watch(index: int, call: LayerCall) -> bool:
            if self.at and index == self.at.layer.index:
                seen.extend(self.trace.runner.activations_in(call.arguments)[:1])
            return bool(seen)

        try:
            outputs = self.trace.repeat(min(changes), changes, watch)
        except SessInitError:  # the model cannot run with the change
            return False
        if outputs and self.key in outputs.tensors:
            seen.append(outputs.tensors[self.key])
        return bool(seen) and self.is_closed_by(seen[0])


def before_its_zeros(given: Activation, recording: Recording) -> Activation | None:
    """What the original padded with zeros, in a step of its own, to get this value."""
    step = next((each for each in recording.operations if each.output is given), None)
    return step.given if step and step.settings.get("padding_mode") == "zeros" else None


def _is_seen_to_agree(paired: PairedLayer) -> bool:
    """Small errors do not suffice: it may be given the values in another order, or the wrong one of two inputs."""
    given, theirs = paired.layer.given, paired.use.inputs if paired.use else []
    if given and given.is_float and is_reordered(given, theirs):
        return False
    if paired.error is not None:
        return True
    if paired.input_error is None or not given:
        return False
    alike = [each for each in theirs if each.is_float and fits(given, each)]
    return all(_is_identical(each, alike[0]) for each in alike)


def _is_identical(first: Activation, second: Activation) -> bool:
    return np.array_equal(first.array, second.array)


def _values_of(recording: Recording, like: Activation) -> Iterator[Activation]:
    """Whatever the original computed that has nearly the same fingerprint."""
    operated = (value for operation in recording.operations for value in (operation.given, operation.output))
    used = (value for use in recording.uses for value in (*use.inputs, use.output))
    for value in dict.fromkeys([*operated, *used, *recording.inner.values(), *recording.outputs.tensors.values()]):
        if value and value.array.size == like.array.size and like.distance(value) < LOOSE:
            yield value
