"""Batch norms that one side has folded into the layer before them. The recording is rewritten to suit the model.

Where the original has one folded, the model's kernel takes the folded kernel, and its norm only adds the folded bias.
This only proposes: the search and the proof then treat the new uses like any others.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sessinit.conventions.layer_settings import PRODUCTS
from sessinit.core.conversions import Fill
from sessinit.core.errors import some
from sessinit.core.live import Variable
from sessinit.core.value import Value, conversions_in, convert, known_shape
from sessinit.originals.activations import TIGHT
from sessinit.originals.recording import Recording, Use
from sessinit.originals.runner import Runner
from sessinit.originals.trace import LayerTrace, Trace
from sessinit.transforms.folded_norms import FoldBias, FoldKernel, LostVariance, is_lost_variance
from sessinit.transforms.regroup import reshaped, size_of

_LOOK_AROUND = 8  # how many layers may be called between a product and its norm


Ignores = Callable[[Value | Variable], bool]


class _Product(NamedTuple):
    """A layer of the model."""

    epsilon: float | None  # of the norm that follows it, if one does
    takes_offset: bool  # whether that norm, or else its own bias, can be given a value


def match_norms(
    recording: Recording, runner: Runner, ignores: Ignores = lambda _: False, is_loaded: bool = False
) -> None:
    """Fold or unfold the recording's norms where the model has them otherwise.

    `is_loaded`: the model keeps its values, so a layer that gives the original's output is left alone.
    """
    norms = list(_batch_norms(runner))
    surplus = Counter(width for width, _ in norms)  # by width: how many more norms the model has
    surplus.subtract(map(size_of, {use.values["variance"] for use in recording.uses if "variance" in use.values}))
    if not any(surplus.values()):
        return
    trace, epsilons = Trace(runner), dict(reversed(norms))
    outputs = [layer.plain for layer in trace.layers if is_loaded and _kernels(layer) and layer.plain]
    changed: dict[Use, list[Use]] = {}
    for use, product in _paired(recording, _products_of(trace, ignores)):
        if not any(use.output and use.output.distance(output) <= TIGHT for output in outputs):
            changed.update(_refolded(use, product, recording, surplus, ignores))
    for use in recording.uses:
        if use.settings.get("is_affine") and surplus[width := size_of(use.values["weight"])] > 0:
            changed[use] = [replace(use, values={**use.values, **_without_statistics(width, epsilons[width])})]
    recording.uses = [new for use in recording.uses for new in changed.get(use, [use])]


def _batch_norms(runner: Runner) -> Iterator[tuple[int, float]]:
    """The width and the epsilon of each."""
    for node in runner.layers:
        for variable in runner.variables_of(node):
            if variable.leaf == "moving_variance":
                yield math.prod(variable.sizes), float(runner.settings_of(node).get("epsilon", 0))


def _paired(recording: Recording, ours: dict[int, list[_Product]]) -> Iterator[tuple[Use, _Product]]:
    """Layers of one size are told apart by their order, unless the model treats them all alike."""
    theirs: dict[int, list[Use]] = {}
    for use in recording.uses:
        if use.settings.get("kind") in PRODUCTS and use.values.keys() - {"bias"} == {"weight"}:
            theirs.setdefault(size_of(use.values["weight"]), []).append(use)
    for size, uses in theirs.items():
        alike = ours.get(size, [])
        yield from zip(uses, itertools.repeat(alike[0]) if len(set(alike)) == 1 else alike, strict=False)


def _refolded(
    use: Use, product: _Product, recording: Recording, surplus: Counter[int], ignores: Ignores
) -> dict[Use, list[Use]]:
    """The uses that change where only one side has a norm after this product, and what takes the place of each."""
    norm = _norm_after(use, recording)
    if not product.takes_offset:
        return {}
    if norm is None:
        if product.epsilon is not None and "bias" in use.values and surplus[size_of(use.values["bias"])] > 0:
            return {use: _unfolded(use, product.epsilon, recording)}
        return {}
    is_lacking = product.epsilon is None and "variance" in norm.values and surplus[size_of(norm.values["variance"])] < 0
    return _folded(use, norm) if is_lacking and not any(map(ignores, norm.values.values())) else {}


def notes(values: Mapping[Variable, Value]) -> Iterator[str]:
    if lost := [v.layer.name for v, value in values.items() if v.layer and is_lost_variance(value)]:
        yield (
            f"The original has the batch norms {some(lost)} folded, so their statistics are lost. "
            "They are left with trainable=False, which keeps them in inference mode. "
            "Setting trainable=True on the model undoes that, so set theirs to False again afterwards."
        )
    kernels = (v for v, value in values.items() if any(isinstance(step, FoldKernel) for step in conversions_in(value)))
    if bare := [v.layer.name for v in kernels if v.layer]:
        yield (
            f"The original has a batch norm after {some(bare)}, and the model has none, so it is folded into the "
            "weights. They agree in inference alone: to train as the original did, add the norm and port again."
        )


def _kernels(layer: LayerTrace) -> list[Variable]:
    kernels = [variable for variable in layer.variables if variable.leaf.endswith("kernel")]
    return kernels if kernels and layer.settings.get("kind") in PRODUCTS else []


def _products_of(trace: Trace, ignores: Ignores) -> dict[int, list[_Product]]:
    """By the size of their kernels, in order."""
    layers, found = [layer for layer in trace.layers if layer.variables], dict[int, list[_Product]]()
    for index, layer in enumerate(layers):
        if not (kernels := _kernels(layer)):
            continue
        norms = (
            later
            for later in layers[index + 1 : index + _LOOK_AROUND]
            if later.settings.get("kind") == "norm" and later.given and layer.plain
            if np.array_equal(later.given.array, layer.plain.array)
        )
        if norm := next(norms, None):
            product = _Product(float(norm.settings.get("epsilon", 0)), not any(map(ignores, norm.variables)))
        else:
            product = _Product(None, any(variable.leaf.endswith("bias") for variable in layer.variables))
        found.setdefault(math.prod(kernels[-1].sizes), []).append(product)
    return found


def _norm_after(use: Use, recording: Recording) -> Use | None:
    start = recording.uses.index(use) + 1
    for other in recording.uses[start : start + _LOOK_AROUND]:
        is_norm = "variance" in other.values or other.settings.get("kind") == "norm"
        if is_norm and use.output and use.output.matches(other.given):
            return other
    return None


def _filled(number: float, width: int) -> Value:
    return convert(Fill(number, (width,), "float32"))


def _without_statistics(width: int, epsilon: float) -> dict[str, Value]:
    return {"mean": _filled(0, width), "variance": convert(LostVariance(1 - epsilon, (width,), "float32"))}


def _unfolded(use: Use, epsilon: float, recording: Recording) -> list[Use]:
    bias, between = use.values["bias"], None
    if use.output:
        is_first = use.given and use.given.array.shape in recording.convolved and use.is_convolution
        axes = (1,) * (use.output.array.ndim - 2) if is_first else ()
        between = recording.padding.activation(use.output.array - recording.compute(bias).reshape(-1, *axes))
    norm = Use(
        f"the norm in {use.name}",
        {"bias": bias, **_without_statistics(size_of(bias), epsilon)},
        use.time,
        use.has_outputs_first,
        [between] if between else [],
        use.output,
        {"kind": "norm", "norm": "batch"},
    )
    return [replace(use, values={"weight": use.values["weight"]}, output=between), norm]


def _folded(use: Use, norm: Use) -> dict[Use, list[Use]]:
    kernel, kind = use.values["weight"], use.settings["kind"]
    shape, width = known_shape(kernel), size_of(norm.values["variance"])
    if use.has_outputs_first:
        outputs = [1 if kind == "transposed convolution" else 0]
    else:
        outputs = {"transposed convolution": [-2], "depthwise convolution": [-2, -1]}.get(kind, [-1])
    channels = tuple(size if {axis, axis - len(shape)} & {*outputs} else 1 for axis, size in enumerate(shape))
    given = [use.values.get("bias"), *map(norm.values.get, ("weight", "bias", "mean", "variance"))]
    if "epsilon" not in norm.settings or {math.prod(channels), *(size_of(each) for each in given if each)} != {width}:
        return {}
    bias, scale, offset, mean, variance = (
        reshaped(value, (width,)) if value else _filled(default, width)
        for value, default in zip(given, (0, 1, 0, 0, 1), strict=True)
    )
    epsilon = float(norm.settings["epsilon"])
    values: dict[str, Value] = {
        "weight": convert(FoldKernel(epsilon, channels), kernel, scale, variance),
        "bias": convert(FoldBias(epsilon), bias, scale, offset, mean, variance),
    }
    return {use: [replace(use, values=values, output=norm.output)], norm: []}
