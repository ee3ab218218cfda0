"""Applying the options that convert a pair's value: `ema`, then `layout`, then `transform`."""

import functools
from collections.abc import Mapping
from dataclasses import replace

from sessinit.conventions.writers import FLAX
from sessinit.core.conversions import Average
from sessinit.core.entries import Entry
from sessinit.core.errors import SessInitError, require, some
from sessinit.core.faults import Fault, Kind, misfit
from sessinit.core.live import Variable
from sessinit.core.value import Value, convert, substitute
from sessinit.decoding.flattening import Reordering, reorderings
from sessinit.decoding.layouts import choose_turn
from sessinit.matching.pairing import Pair, Pairing
from sessinit.matching.patterns import Patterns
from sessinit.matching.request import Request
from sessinit.transforms import torch_values
from sessinit.transforms.steps import BuiltIn, How, apply_step, steps_in
from sessinit.transforms.torch_values import Turn

# The built-in steps that answer for a layout, and for the order behind a Flatten. Others, such as overlap(), do not.
TURNS = ("transpose", "reshape")
_REORDERS = ("reorder rows", "reshape")


class Converter:
    def __init__(self, request: Request, pairing: Pairing) -> None:
        self._request, self._pairing, options = request, pairing, request.options
        self._kinds: Mapping[str, str] = options.layout if isinstance(options.layout, Mapping) else {}
        self.layouts, self.transforms = Patterns(self._kinds), Patterns(options.steps)
        listing = request.listing
        has_graph = any(entry.operand for entry in listing.entries.values())
        self._has_layouts = has_graph or listing.written_by == FLAX or options.layout is not None

    def names(self, pair: Pair) -> list[str]:
        """What the patterns of `layout` and `transform` see."""
        if not self.layouts and not self.transforms:
            return []
        pair = pair.in_floats or pair
        entries, renamed = pair.value.entries, self._pairing.names
        stored = [name for entry in entries for name in self._pairing.names_of(entry)]
        return [*pair.variable.aliases(), *pair.names, *stored, *(renamed[e].after for e in entries if e in renamed)]

    def _steps(self, pair: Pair) -> list[How]:
        patterns = self.transforms.matching(self.names(pair))
        return [step for pattern in patterns for step in steps_in(self._request.options.steps[pattern])]

    def built_in_steps(self, pair: Pair) -> list[str]:
        return [step.name for step in self._steps(pair) if isinstance(step, BuiltIn)]

    def has_step(self, pair: Pair, *names: str) -> bool:
        """Whether its transform has a step of the user's own, or a built-in one whose name begins as one of these."""
        return any(not isinstance(step, BuiltIn) or step.name.startswith(names) for step in self._steps(pair))

    def __call__(self, pair: Pair) -> Value | Fault:
        if pair.in_floats and pair.encode:
            weight = self(pair.in_floats)
            return replace(weight, variable=pair.variable) if isinstance(weight, Fault) else pair.encode(weight)
        if not self._may_turn(pair) and not self.transforms and not self._request.options.ema:
            return pair.value
        variable, names = pair.variable, self.names(pair)
        try:
            value, *partners = (self._averaged(value) for value in (pair.value, *pair.partners))
        except SessInitError as error:
            return Fault(Kind.AMBIGUOUS, str(error), "ignore= all but the one that ema=True should take.", variable)
        transforms, turn = self.transforms.matching(names), self._turn(pair, names)
        if isinstance(turn, Fault):
            if not self.has_step(pair, *TURNS):
                return turn
            turn = torch_values.as_stored  # the user's own conversion answers for the layout
        try:
            value = turn(variable.sizes, value, *partners)
        except (ValueError, IndexError) as error:
            return misfit(variable, f"{value.shape} cannot be converted: {error}", value.entries)
        for pattern in transforms:
            try:
                value = apply_step(self._request.options.steps[pattern], value, variable.sizes)
            except Exception as error:
                cause = f"transform '{pattern}' does not apply to {value.shape}: {error}"
                return Fault(Kind.TRANSFORM, cause, variable=variable)
        is_as_turned = value.shape == variable.shape and not self.has_step(pair, *_REORDERS)
        if is_as_turned and self._is_foreign(pair, names) and variable in self._reorderings:
            return Fault(Kind.LAYOUT, *self._reorderings[variable], variable, pair.value.entries)
        return value

    @functools.cached_property
    def _reorderings(self) -> dict[Variable, Reordering]:
        return reorderings(self._request.model, "Keras 1" if self._pairing.has_channels_first else "PyTorch")

    def _averaged(self, value: Value) -> Value:
        averages = self._request.listing.averages or self._pairing.averages

        def exchange(entry: Entry) -> Value:
            if entry not in averages:
                return entry
            wanted = [other for other in averages[entry] if not self._request.ignores(other)]
            require(len(wanted) < 2, f"it has several moving averages: {some(other.label for other in wanted)}")
            return convert(Average(), *wanted) if wanted else entry

        return substitute(value, exchange) if self._request.options.ema else value

    def _may_turn(self, pair: Pair) -> bool:
        if pair.recipe:
            return True
        # The values of a mapping or a port are converted already.
        return self._has_layouts and not self._pairing.interpreted

    def _turn(self, pair: Pair, names: list[str]) -> Turn | Fault:
        if not self._may_turn(pair):
            return torch_values.as_stored
        return choose_turn(pair, self._stated_layout(names), self._request.listing)

    def _stated_layout(self, names: list[str]) -> str | None:
        layout = self._request.options.layout
        stated = [self._kinds[pattern] for pattern in self.layouts.matching(names)]
        return layout if isinstance(layout, str) else next(reversed(stated), None)

    def _is_foreign(self, pair: Pair, names: list[str]) -> bool:
        """Whether it comes from a framework that keeps an image's channels first."""
        is_channels_first = bool(pair.recipe) or (self._may_turn(pair) and self._request.listing.format == "ONNX")
        is_channels_first |= self._pairing.has_channels_first
        return is_channels_first and self._stated_layout(names) != torch_values.AS_STORED
