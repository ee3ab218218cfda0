"""One run of a Keras model, call by call. It can be repeated from any call with something changed."""

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from sessinit.conventions.layer_settings import Settings
from sessinit.core.errors import SessInitError
from sessinit.core.live import Layer, Variable
from sessinit.originals.activations import Activation
from sessinit.originals.recording import Outputs
from sessinit.originals.runner import LayerCall, Runner

Change = Callable[[LayerCall], object]  # makes a call in another way
Watcher = Callable[[int, LayerCall], bool]  # hears of each call before it is made. True ends the run.


@dataclass(eq=False)
class LayerTrace:
    """One call of one layer."""

    runner: Runner
    call: LayerCall
    index: int
    parent: "LayerTrace | None"
    end: int = 0  # the index of the first call after those within it
    before_activation: object = None
    result: object = None

    @property
    def name(self) -> str:
        return self.runner.name_of(self.call.node)

    @property
    def is_leaf(self) -> bool:
        """Whether it called no other layer."""
        return self.end == self.index + 1

    @property
    def activates(self) -> bool:
        """Whether it has an activation of its own that changed something."""
        return self.before_activation is not self.result

    @functools.cached_property
    def variables(self) -> list[Variable]:
        return self.runner.variables_of(self.call.node)

    @functools.cached_property
    def settings(self) -> Settings:
        """A projection also has the number of heads of the attention layer around it."""
        own = self.runner.settings_of(self.call.node)
        if own.get("kind") == "linear" and self.parent and "heads" in self.parent.settings:
            own["heads"] = self.parent.settings["heads"]
        return own

    @functools.cached_property
    def inputs(self) -> list[Activation]:
        return self.runner.activations_in(self.call.arguments)

    @property
    def given(self) -> Activation | None:
        return self.inputs[0] if self.inputs else None

    @functools.cached_property
    def output(self) -> Activation | None:
        return next(iter(self.runner.activations_in(self.result)), None)

    @functools.cached_property
    def plain(self) -> Activation | None:
        """Its output before its own activation."""
        return next(iter(self.runner.activations_in(self.before_activation)), None) if self.activates else self.output


class _Stop(BaseException):
    """Ends a run early. Keras would wrap an Exception."""


class Trace:
    """Making one runs the model."""

    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self.layers: list[LayerTrace] = []
        running: list[LayerTrace] = []

        def handle(call: LayerCall) -> object:
            layer = LayerTrace(runner, call, len(self.layers), running[-1] if running else None)
            self.layers.append(layer)
            running.append(layer)
            layer.before_activation, layer.result = call.before_activation()
            running.pop().end = len(self.layers)
            return layer.result

        with runner.watched(handle):
            self.outputs = runner.run()

    def variables_by_layer(self) -> dict[Layer, list[Variable]]:
        """Each called layer's variables, with those of the layers in it that are never called but may be read."""
        called = {layer.call.node for layer in self.layers}

        def owned_by(node: Layer) -> Iterator[Variable]:
            yield from self.runner.variables_of(node)
            for inner in node.layers:
                if inner in self.runner.layers and inner not in called:
                    yield from owned_by(inner)

        return {node: variables for node in called if (variables := list(dict.fromkeys(owned_by(node))))}

    def padding_before(self, layer: LayerTrace) -> LayerTrace | None:
        """The ZeroPadding layer whose output this one is given."""
        for other in reversed(self.layers[: layer.index]):
            if other.settings.get("kind") == "padding" and other.output and layer.given:
                is_same = other.output.array.shape == layer.given.array.shape and other.output.matches(layer.given)
                return other if is_same else None
        return None

    def outputs_behind(self, layer: LayerTrace) -> set[str]:
        """The keys of the outputs that depend on this call. All of them, if that cannot be tried."""
        usual = self.outputs.tensors
        if not layer.given or not layer.given.is_float:
            return set(usual)
        poison = self.runner.as_tensor(np.full_like(layer.given.array, np.nan))
        try:
            outputs = self.outputs_after(layer, lambda call: call.with_input(poison).proceed())
        except SessInitError:  # an index computed from NaN, say
            return set(usual)
        return self.outputs.differing_from(outputs)

    def outputs_after(self, layer: LayerTrace, change: Change) -> Outputs:
        """The model's outputs if this one call is made in another way."""
        outputs = self.repeat(layer.index, {layer.index: change}, lambda *_: False)
        assert outputs
        return outputs

    def repeat(self, start: int, changes: Mapping[int, Change], watch: Watcher) -> Outputs | None:
        """Run again. Calls that ended before the index `start` give their old results. None if `watch` ended it."""
        position = 0

        def handle(call: LayerCall) -> object:
            nonlocal position
            index = position
            if index >= len(self.layers) or self.layers[index].call.node is not call.node:
                return call.proceed()  # a change has led to a call that the first run did not make
            layer, position = self.layers[index], index + 1
            if layer.end <= start:
                result = layer.result
            elif index not in changes and watch(index, call):
                raise _Stop
            else:
                result = changes.get(index, LayerCall.proceed)(call)
            position = layer.end
            return result

        try:
            with self.runner.watched(handle):
                return self.runner.run()
        except _Stop:
            return None
