"""What the connections of a Functional or Sequential model say about a layer's weights."""

import math
from collections.abc import Mapping
from typing import Any

from sessinit.backends import libraries
from sessinit.backends.keras import nests
from sessinit.core import trees
from sessinit.core.entries import Shape
from sessinit.core.live import Flattened

_PERMUTING = ("permute", "transpose", "swapaxes", "moveaxis")
# Before these, PyTorch's code may have moved the channels last itself.
_ON_TOKENS = ("lambda", "reshape", "layernormalization", "multiheadattention", "attention")


class _Tensor:
    """Equal to any other with the same symbol. Keras 2's symbols cannot be compared or hashed themselves."""

    def __init__(self, symbol: Any, calls: tuple[Any, ...]) -> None:
        self.symbol = symbol
        self.calls = calls  # the nodes of the sub-models that the walk has entered

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Tensor) and other.symbol is self.symbol

    def __hash__(self) -> int:
        return id(self.symbol)

    @property
    def shape(self) -> tuple:
        shape = self.symbol.shape
        return () if getattr(shape, "rank", 0) is None else tuple(shape)


class Graphs:
    """Follows tensors upstream, into sub-models and out of them. A model must be added before its layers are asked."""

    def __init__(self) -> None:
        self._inputs: dict[int, tuple[Any, int]] = {}  # by the id of an input layer: its model and position

    def add(self, layer: object) -> None:
        for position, given in enumerate(_symbols(layer, "inputs")):
            self._inputs.setdefault(id(given._keras_history[0]), (layer, position))

    def flattened_image(self, layer: object) -> Flattened | None:
        """The image among the layer's inputs, if PyTorch would have flattened it in another order."""
        node = _first_call(layer)
        given = _inputs_of(node)[:1] if node else []
        if not given or len(given[0].shape) != 2:
            return None
        width = given[0].shape[1]
        for _, tensor in trees.descend(given[0], self._passed_on):
            step, inputs = self._source(tensor)
            if _flattens(step, inputs, tensor) and (channels := self._channels(step, inputs[0])) is not None:
                is_plain = tensor.shape[1] == width and _is(step, "flatten", "reshape")
                is_plain = is_plain and not self._may_be_tokens(inputs[0])
                return Flattened(width, channels if is_plain else 0)
        return None

    def _passed_on(self, tensor: _Tensor) -> list[tuple[str, _Tensor]]:
        """The inputs of its layer whose elements keep their order in it."""
        step, inputs = self._source(tensor)
        if _mixes(step) or _flattens(step, inputs, tensor):
            return []
        joins = _is(step, "concat", "concatenate")
        return [("", each) for each in inputs if each.shape == tensor.shape or (joins and each.shape)]

    def _channels(self, flatten: object, image: _Tensor) -> int | None:
        """How many channels come last, 0 for some other order, or None for PyTorch's order."""
        sizes = image.shape[1:]
        if None in sizes:
            return None
        data_format = self._data_format(image)
        if getattr(flatten, "data_format", "") != "channels_first":
            is_image = data_format == "channels_last" or (not data_format and len(sizes) > 2)
            channels = sizes[-1] if is_image else 1
        elif data_format == "channels_last":  # it moves the first axis last, which undoes the order of a sequence
            return None if len(sizes) == 2 else 0
        else:
            channels = sizes[0]
        return channels if 1 < channels < math.prod(sizes) else None

    def _data_format(self, tensor: _Tensor) -> str:
        """That of the nearest layer upstream which has one, or "" if there is none."""
        step, inputs = self._source(tensor)
        while inputs:
            if data_format := getattr(step, "data_format", ""):
                return data_format
            is_mixed = _mixes(step) or libraries.is_keras(step, "RNN", "Bidirectional")
            if is_mixed or _moves_last_axis(step, inputs[0], tensor):
                return "rearranged"
            tensor = inputs[0]
            step, inputs = self._source(tensor)
        return ""

    def _may_be_tokens(self, image: _Tensor) -> bool:
        """Whether a step since the last convolutions or poolings leaves PyTorch's order in doubt."""
        for _, tensor in trees.descend(image, self._since_convolution):
            step, inputs = self._source(tensor)
            is_own_block = len(tensor.shape) == 3 and not libraries.defined_by_keras(step, "call")
            if inputs and (is_own_block or _permutes(step) or _is(step, *_ON_TOKENS)):
                return True
        return False

    def _since_convolution(self, tensor: _Tensor) -> list[tuple[str, _Tensor]]:
        step, inputs = self._source(tensor)
        return [] if getattr(step, "data_format", "") else [("", each) for each in inputs]

    def _source(self, tensor: _Tensor) -> tuple[object, list[_Tensor]]:
        """The layer that made a tensor, and what it was given. Sub-models are looked through."""
        step, node_index, output = tensor.symbol._keras_history
        if libraries.is_keras(step, "InputLayer"):
            model, position = self._inputs.get(id(step), (None, 0))
            node = tensor.calls[-1] if tensor.calls else _first_call(model)
            outer = _inputs_of(node, tensor.calls[:-1])[position:] if node else []
            return self._source(outer[0]) if outer else (step, [])
        nodes = step._inbound_nodes[node_index:]
        if nodes and (outputs := _symbols(step, "outputs")[output:]):
            self.add(step)
            return self._source(_Tensor(outputs[0], (*tensor.calls, nodes[0])))
        return step, _inputs_of(nodes[0], tensor.calls) if nodes else []


def image_within_code(layer: Any) -> Flattened | None:
    """The image that a Flatten was built for, if a subclass calls it, so that no connection shows what follows."""
    if not _is(layer, "flatten") or _first_call(layer) or layer.data_format == "channels_first":
        return None
    sizes = next(iter(input_shapes(layer)), ())[1:]
    is_image = len(sizes) > 2 and 1 < sizes[-1] < math.prod(sizes)
    return Flattened(math.prod(sizes), sizes[-1]) if is_image else None


def input_shapes(layer: object) -> tuple[Shape, ...]:
    """Those that it was built for, as far as Keras has recorded them."""
    recorded = getattr(layer, "_build_shapes_dict", None) or getattr(layer, "_build_input_shape", None)
    return tuple(_shapes_in([given.shape for given in _symbols(layer, "inputs")] or recorded))


def _shapes_in(nest: Any) -> list[Shape]:
    if libraries.is_tensorflow(nest, "TensorShape"):
        nest = nest.as_list() if nest.rank else None
    if isinstance(nest, Mapping):
        nest = list(nest.values())
    if not isinstance(nest, (list, tuple)):
        return []
    if any(isinstance(size, int) for size in nest):
        return [tuple(size if isinstance(size, int) else 0 for size in nest)]
    return [shape for item in nest for shape in _shapes_in(item)]


def _keeps_size(before: _Tensor, after: _Tensor) -> bool:
    """Whether a step, such as a Lambda, makes a vector of as many numbers as it was given."""
    return None not in before.shape[1:] and after.shape[1:] == (math.prod(before.shape[1:]),)


def _symbols(layer: object, side: str) -> list:
    is_graph = libraries.is_keras(layer, "Functional", "Sequential")
    return _symbolic(getattr(layer, side, None)) if is_graph else []


def _symbolic(nest: object) -> list:
    return [each for each in nests.flatten(nest) if getattr(each, "_keras_history", None)]


def _first_call(layer: object) -> Any:
    """A model may have a node of its own, which only joins its inputs to its outputs."""
    own = {id(given._keras_history[0]) for given in _symbols(layer, "inputs")} | {id(layer)}
    for node in getattr(layer, "_inbound_nodes", ()):
        if any(id(given._keras_history[0]) not in own for given in _symbolic(node.input_tensors)):
            return node
    return None


def _inputs_of(node: Any, calls: tuple = ()) -> list[_Tensor]:
    return [_Tensor(symbol, calls) for symbol in _symbolic(node.input_tensors)]


def _name(step: object) -> str:
    """Its class, or the TensorFlow function that Keras 2 has wrapped."""
    return str(getattr(step, "symbol", None) or type(step).__name__).lower()


def _is(step: object, *names: str) -> bool:
    return _name(step) in names or libraries.is_keras(step, *map(str.capitalize, names))


def _flattens(step: object, inputs: list[_Tensor], output: _Tensor) -> bool:
    if not inputs or _mixes(step) or len(inputs[0].shape) <= 2:
        return False
    return _is(step, "flatten", "reshape") or _keeps_size(inputs[0], output)


def _mixes(layer: object) -> bool:
    return libraries.is_keras(layer, "Dense", "EinsumDense")


def _permutes(step: object) -> bool:
    return not hasattr(step, "data_format") and any(word in _name(step) for word in _PERMUTING)


def _moves_last_axis(step: object, before: _Tensor, after: _Tensor) -> bool:
    """Keras's own steps state the new order of the axes. For a wrapped function of TensorFlow, only sizes show it."""
    if not _permutes(step):
        return False
    order = getattr(step, "dims", None) or getattr(step, "axes", None)
    if isinstance(order, (list, tuple)):
        return order[-1] not in (-1, len(before.shape) - 1)
    return before.shape[-1:] != after.shape[-1:]
