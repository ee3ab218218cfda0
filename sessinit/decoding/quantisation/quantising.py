"""Float weights for a quantised Keras layer: each of its variables gets its part of what quantize() would make."""

import functools
import math
from dataclasses import replace

import numpy as np

from sessinit.core import dtypes
from sessinit.core.conversions import Current, Opaque, Transpose
from sessinit.core.entries import Entry, Shape
from sessinit.core.errors import require
from sessinit.core.faults import Fault, Kind, misfit
from sessinit.core.live import Layer, Quantisation, Variable
from sessinit.core.value import Derived, Value, chain, conversions_in, convert, known_shape
from sessinit.decoding.quantisation.keras_modes import WEIGHTS, Geometry, float_leaves, is_packed
from sessinit.matching.pairing import Pair
from sessinit.transforms import einsum
from sessinit.transforms.encodings import CheckWidth, MatchWidth, NumberGroups, Pack4, Quantise
from sessinit.transforms.regroup import reshaped

LOAD_FIRST = "Load the weights into the float model, and call quantize() afterwards."


def holds_codes(variable: Variable) -> bool:
    if variable.dtype not in ("int8", "uint8") or variable.leaf not in WEIGHTS:
        return False
    return variable.layer is not None and variable.layer.quantisation is not None


def _quantisation(variable: Variable) -> Quantisation:
    assert variable.layer and variable.layer.quantisation
    return variable.layer.quantisation


def parts_of(codes: Variable) -> dict[str, Variable]:
    """The layer's variables that together stand for one weight."""
    assert codes.layer
    leaves = {f"{codes.leaf}_scale": "scale", f"{codes.leaf}_zero": "zero", "zero_point": "zero"}
    if codes.leaf != "reverse_embeddings":  # which shares those of the table
        leaves["g_idx"] = "groups"
    return {"codes": codes, **{leaves[v.leaf]: v for v in codes.layer.own if v.leaf in leaves}}


def in_floats(codes: Variable) -> Variable:
    """The variable as it was before the layer was quantised."""
    shape, scale = _quantisation(codes).shape, parts_of(codes).get("scale")
    shape = shape[::-1] if codes.leaf == "reverse_embeddings" else shape
    return replace(codes, shape=shape, dtype=scale.dtype if scale else "float32")


def own_in_floats(layer: Layer) -> list[Variable]:
    """The variables that the layer would have saved before it was quantised."""
    if not any(map(holds_codes, layer.own)):
        return layer.own
    by_leaf = {v.leaf: in_floats(v) if holds_codes(v) else v for v in layer.own}
    return [by_leaf[leaf] for leaf in float_leaves(layer)]


def has_its_shape(pair: Pair) -> bool:
    """Whether the value has the variable's shape, or can have it once it is quantised or decoded."""
    variable, value = pair.variable, pair.value
    if value.shape == variable.shape:
        return True
    if holds_codes(variable):
        return value.shape == in_floats(variable).shape
    is_encoded = isinstance(value, Entry) and is_packed(value) and dtypes.kind(variable.dtype) == "float"
    return is_encoded and _size(value) < _size(variable) <= 2 * _size(value)


def has_ambiguous_width(codes: Variable) -> bool:
    """Whether int8 and int4 could both give its shapes, as they do for one unit, or for tables of two widths."""
    if not holds_codes(codes) or parts_of(codes).keys() != {"codes", "scale"}:
        return False
    how = _quantisation(codes)
    return how.mode in ("int8", "int4") and not how.is_custom and (codes.leaf == "embeddings" or _is_single(codes))


def _is_single(codes: Variable) -> bool:
    geometry = Geometry.of(weight := in_floats(codes))
    return geometry is not None and geometry.matrix[geometry.packed_axis] == 1 and _size(codes) == _size(weight)


def with_width_checked(codes: Pair, scale: Pair) -> list[Pair]:
    """The two pairs, with steps that tell int8 from int4 by the stored values, where the shapes do not."""
    bits = 8 if _quantisation(codes.variable).mode == "int8" else 4
    if not _is_single(codes.variable):
        return [replace(codes, value=convert(CheckWidth(1, bits), codes.value))]
    parts = {"codes": codes, "scale": scale}
    return [replace(p, value=convert(MatchWidth(part, bits), p.value, codes.value)) for part, p in parts.items()]


def pairs_for(codes: Variable, pair: Pair) -> list[Pair]:
    """`pair` is for `in_floats(codes)`. Raises SessInitError if the layer's mode needs more than the weight."""
    mode = _quantisation(codes).mode
    require(mode in ("int8", "int4"), f"the layer is quantised with {mode}, and only int8 and int4 are made in a load")
    require(not _quantisation(codes).is_custom, "the layer is quantised with a weight_quantizer of its own")
    return [
        replace(pair, variable=v, in_floats=pair, encode=functools.partial(_encoded, pair.variable, part, v))
        for part, v in parts_of(codes).items()
    ]


def _encoded(weight: Variable, part: str, variable: Variable, value: Value) -> Value | Fault:
    if any(step.keeps_values for step in conversions_in(value)):
        cause = "its transform keeps some of the layer's values, and those are quantised"
        return Fault(Kind.TRANSFORM, cause, LOAD_FIRST, variable)
    if value.shape is None:  # a user's function
        value = Derived(
            Opaque("check the shape", functools.partial(_of_shape, weight.sizes)), (value,), weight.sizes, value.dtype
        )
    if value.shape != weight.sizes or dtypes.kind(value.dtype) not in ("float", "int"):
        cause = f"the stored shape {value.shape} does not fit the quantised weight's {weight.sizes}"
        return misfit(variable, cause, value.entries)
    geometry, how = Geometry.of(weight), _quantisation(weight)
    result = geometry and (_int8 if how.mode == "int8" else _int4)(geometry, part, value, how, weight.dtype)
    if result is None or (part == "codes" and result.shape != variable.sizes) or _size(result) != _size(variable):
        return Fault(Kind.MODEL, "this Keras lays out its quantised layers in an unknown way", LOAD_FIRST, variable)
    return reshaped(result, variable.sizes)


def _of_shape(shape: Shape, array: np.ndarray, _: Current) -> np.ndarray:
    require(array.shape == shape, f"its transform returned {array.shape}, and it needs {shape}")
    return array


def _size(item: Value | Variable) -> int:
    return math.prod(item.sizes if isinstance(item, Variable) else known_shape(item))


def _int8(geometry: Geometry, part: str, value: Value, how: Quantisation, dtype: str) -> Value:
    result = convert(Quantise(part, 8, 0, dtype), einsum.to_matrix(value, geometry.axes, geometry.shape))
    return einsum.from_matrix(result, geometry.axes, geometry.shape) if part == "codes" else result


def _int4(geometry: Geometry, part: str, value: Value, how: Quantisation, dtype: str) -> Value | None:
    if part == "groups":
        return convert(NumberGroups(geometry.matrix[geometry.across], how.block)) if how.block else None
    turn = [Transpose((1, 0))] if geometry.is_table else []
    result = chain(reshaped(value, geometry.matrix), *turn, Quantise(part, 4, how.block, dtype, how.spans_zero), *turn)
    return convert(Pack4(geometry.packed_axis), result) if part == "codes" else result


def filled_by(pair: Pair) -> tuple[list[Variable], bool]:
    """The variables that a pair fills, and whether its shape fits. A float weight gives codes and their scales."""
    variable, layer = pair.variable, pair.variable.layer
    if layer and layer.quantisation and variable.dtype in ("int8", "uint8") and variable.dtype != pair.value.dtype:
        parts = [each for each in layer.own if each.leaf.startswith(variable.leaf) or each.leaf == "g_idx"]
        return parts, has_its_shape(pair)
    return [variable], has_its_shape(pair)
