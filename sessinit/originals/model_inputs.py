"""Giving the original's example to the model: by the usual names, by trial, and in the model's order of axes."""

import inspect
import itertools
from collections.abc import Iterator, Mapping, Set
from typing import cast

import numpy as np

from sessinit.backends import libraries
from sessinit.backends.keras.protocols import KerasLayer
from sessinit.core.entries import Shape
from sessinit.core.errors import SessInitError
from sessinit.originals.activations import TIGHT
from sessinit.originals.inputs import MASK, SEGMENTS, TOKENS, Inputs, meaning_of
from sessinit.originals.recording import Recording
from sessinit.originals.runner import Runner
from sessinit.originals.trace import Trace
from sessinit.sources.python.in_memory import as_array

_MOST_ORDERS = 24


def runner_for(model: object, recording: Recording, example: Inputs, model_inputs: object) -> Runner:
    if model_inputs is not None or not libraries.is_layer(model):
        return Runner(model, Inputs.of(model_inputs), recording.padding)
    layer = cast(KerasLayer, model)
    options = [_in_its_layout(layer, inputs, recording.convolved) for inputs in _arrangements(layer, example)]
    if len(options) == 1:
        return Runner(model, options[0], recording.padding)
    errors: list[SessInitError] = []
    ranked: list[tuple[int, Runner]] = []
    for inputs in options:
        try:
            runner = Runner(model, inputs, recording.padding)
            ranked.append((_wrong_lookups(runner, recording), runner))
        except SessInitError as error:
            errors.append(error)
            continue
        if not ranked[-1][0]:
            break
    if not ranked:
        raise errors[0]
    return min(ranked, key=lambda found: found[0])[1]


def _wrong_lookups(runner: Runner, recording: Recording) -> int:
    """How many of the model's tables are given other indices than any table of that size in the original."""
    tables = [use for use in recording.uses if use.is_table and use.inputs and "weight" in use.values]
    wrong = 0
    for layer in Trace(runner).layers:
        if tables and layer.settings.get("kind") == "embedding" and layer.given:
            shapes = [variable.sizes for variable in layer.variables]
            alike = [use for use in tables if use.values["weight"].shape in shapes] or tables
            wrong += all(layer.given.distance(use.inputs[0]) > TIGHT for use in alike)
    return wrong


def _declared(model: KerasLayer) -> dict[str, tuple[int | None, ...]]:
    """The shape of each input of a Functional or Sequential model, by its key or its name."""
    tensors = list(getattr(model, "inputs", None) or ())
    structure = getattr(model, "input", None) if tensors else None
    named = structure if isinstance(structure, Mapping) else {tensor.name: tensor for tensor in tensors}
    return {name: tuple(tensor.shape) for name, tensor in named.items()}


def _arrangements(model: KerasLayer, example: Inputs) -> Iterator[Inputs]:
    """The ways in which the model might take the example, the likeliest first."""
    known = {meaning_of(name): value for name, value in example.named().items() if value is not None}
    if not example.keywords and not _is_text(known):
        yield example
    elif declared := list(_declared(model)):
        takes_a_dict = isinstance(getattr(model, "input", None), Mapping)
        for values in _assignments(declared, known, example):
            yield Inputs((), dict(zip(declared, values, strict=True))) if takes_a_dict else Inputs(values, {})
    else:
        yield from _by_its_signature(model, known, example)


def _is_text(known: dict[str, object]) -> bool:
    return TOKENS in known or f"decoder_{TOKENS}" in known


def _by_its_signature(model: KerasLayer, known: dict[str, object], example: Inputs) -> Iterator[Inputs]:
    """For a subclassed model. `known`: the example's values by their meaning."""
    parameters = inspect.signature(model.call).parameters.values()
    named = [p for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD and p.name != "training"]
    names = [p.name for p in named if p.default is p.empty or meaning_of(p.name) in known]
    takes_one = len([name for name in names if name != "mask"]) <= 1
    if not example.keywords or takes_one:
        yield example
    if takes_one and _is_text(known):  # its one argument may be a dict with KerasHub's names, or a list
        yield Inputs((_with_defaults(known),), {})
    for values in _assignments(names, known, example):
        yield Inputs((), dict(zip(names, values, strict=True)))
    if takes_one and len(known) > 1:
        yield Inputs(tuple(known.values()), {})
        if MASK in known and TOKENS in known:
            yield Inputs((known[TOKENS], known[MASK]), {})


def _with_defaults(known: dict[str, object]) -> dict[str, object]:
    """What a tokenizer may leave out: a mask without padding, and a single segment."""
    complete = dict(known)
    for side in ("", "decoder_"):
        if side + TOKENS in known:
            ids = as_array(known[side + TOKENS])
            complete = {side + MASK: np.ones_like(ids), side + SEGMENTS: np.zeros_like(ids), **complete}
    return complete


def _assignments(names: list[str], known: dict[str, object], example: Inputs) -> Iterator[tuple[object, ...]]:
    """A value for each name: that of the same meaning, or else each of the others in turn."""
    complete = _with_defaults(known)
    by_name = {name: complete[meaning_of(name)] for name in names if meaning_of(name) in complete}
    unknown = [name for name in names if name not in by_name]
    others = [meaning for meaning in {**known, **complete} if meaning not in map(meaning_of, by_name)]
    if len(others) < len(unknown):
        yield (*example.arguments, *example.keywords.values())  # so that the model says what it lacks
    if len(others) > len(unknown):
        others.sort(key=lambda meaning: meaning.endswith(SEGMENTS))
    for order in itertools.islice(itertools.permutations(others, len(unknown)), _MOST_ORDERS):
        values = {**by_name, **{name: complete[meaning] for name, meaning in zip(unknown, order, strict=True)}}
        yield tuple(values[name] for name in names)


def _in_its_layout(model: KerasLayer, inputs: Inputs, convolved: Set[Shape]) -> Inputs:
    """With the channels last wherever the model's input, or else the original's convolution, calls for it."""
    shapes = _declared(model)
    keys = list(inputs.keywords) or list(shapes)
    formats = {getattr(layer, "data_format", None) for layer in model._flatten_layers()}
    count = itertools.count()

    def move(value: object) -> np.ndarray:
        array, index = as_array(value), next(count)
        shape = shapes.get(keys[index]) if index < len(keys) else None
        if array.ndim < 3 or (shape and not _fits(np.moveaxis(array, 1, -1), shape)):
            return array
        is_convolved = array.shape in convolved and "channels_first" not in formats
        return np.moveaxis(array, 1, -1) if is_convolved or (shape and not _fits(array, shape)) else array

    return inputs.map(move)


def _fits(array: np.ndarray, shape: tuple[int | None, ...]) -> bool:
    return array.ndim == len(shape) and all(b in (a, None) for a, b in zip(array.shape[1:], shape[1:], strict=True))
