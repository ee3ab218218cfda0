"""The closed lists of quantisation schemes: those that are decoded, and those that are refused by name.

docs/encodings.md describes each, and a test holds the two alike.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

from sessinit.core import dtypes
from sessinit.core.entries import Entry
from sessinit.core.errors import SessInitError, require
from sessinit.core.stored import Listing
from sessinit.core.value import Value
from sessinit.decoding.quantisation import keras_modes, torch_scales
from sessinit.decoding.quantisation.codes import Codes


class Scheme(NamedTuple):
    """It applies to codes of one of its dtypes, if the entries beside them are exactly one of the sets in `beside`."""

    dtypes: tuple[str, ...]
    beside: tuple[str, ...]  # each a set of names, with spaces between
    decode: Callable[[Codes], Value | None]  # None: the shapes or dtypes are not this scheme's
    methods: tuple[str, ...] = ()  # the values of quant_method that a config may have

    def fits(self, codes: Codes) -> bool:
        has_its_entries = any(set(names.split()) == set(codes.beside) for names in self.beside)
        return codes.entry.dtype in self.dtypes and has_its_entries


_FP8 = ("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz")
_GROUPS = "kernel_scale kernel_zero g_idx"
_SCALES = ("weight_scale", "weight_scale weight_zero_point")

DECODED = {
    "Keras int8": Scheme(("int8",), ("kernel_scale",), keras_modes.int8),
    "Keras int4 by channel": Scheme(("int8",), ("kernel_scale",), keras_modes.int4_by_channel),
    "Keras int4 by group": Scheme(("int8",), (_GROUPS,), keras_modes.int4_by_group),
    "Keras GPTQ": Scheme(("uint8",), (_GROUPS,), keras_modes.calibrated),
    "Keras AWQ": Scheme(("uint8",), (f"{_GROUPS} awq_scales",), keras_modes.calibrated),
    "Keras ternary": Scheme(("uint8",), ("kernel_scale",), keras_modes.ternary),
    "int8 with scales": Scheme(("int8",), _SCALES, torch_scales.by_float_scales, ("compressed-tensors",)),
    "FP8 with scales": Scheme(
        _FP8, (*_SCALES, "weight_scale_inv"), torch_scales.by_float_scales, ("compressed-tensors", "fp8")
    ),
    "FP8 with exponents (MXFP8)": Scheme(
        _FP8, ("weight_scale", "weight_scale_inv"), torch_scales.by_exponents, ("compressed-tensors", "fp8", "mxfp8")
    ),
    "bitsandbytes int8": Scheme(("int8",), ("SCB",), torch_scales.by_row_maxima, ("bitsandbytes",)),
}

# Each is known by an entry whose name ends in one of these.
REFUSED = {
    "bitsandbytes' 4 bits": ("weight.absmax", "weight.quant_map"),
    "GPTQ or AWQ": ("qweight",),
    "compressed-tensors' weight_packed": ("weight_packed",),
    "NVFP4": ("weight_scale_2",),
    "MXFP4": ("gate_up_proj_blocks", "down_proj_blocks"),
    "HQQ": ("W_q",),
    "EXL2": ("q_weight",),
    "quanto": ("weight._data", "weight._data._data"),
    "torchao": ("_weight_qdata",),
}
_PACKED = ("qweight", "weight_packed")  # which hold several codes in each wider integer
_BY_ENDING = {ending.replace(".", "/"): scheme for scheme, endings in REFUSED.items() for ending in endings}
_LAYER_AND_ENDING = re.compile(rf"(.*?)(?:^|/)({'|'.join(_BY_ENDING)})")
_LEAVES = tuple(ending.rpartition("/")[2] for ending in _BY_ENDING)


def refusal_for(label: str) -> tuple[str, str] | None:
    """If the entry is of a refused scheme: its layer's name, with "/" for ".", and the scheme's name."""
    match = _LAYER_AND_ENDING.fullmatch(label.replace(".", "/")) if label.endswith(_LEAVES) else None
    return (match[1], _BY_ENDING[match[2]]) if match else None


def likely_codes(listing: Listing) -> list[Entry]:
    """The weights that seem to be codes of any scheme, known or not, with scales somewhere beside them."""
    narrow = {e for e in listing.weights() if dtypes.itemsize(e.dtype) == 1 and e.dtype != "bool"}
    codes = [e for e in listing.weights() if len(e.shape) > 1 and (e in narrow or e.name.endswith(_PACKED))]
    scales = (n for n in listing.entries if "scale" in n.lower() or "vars/" in n or n.endswith("SCB") or refusal_for(n))
    return codes if codes and any(scales) else []


def dequantised(codes: Codes) -> Value | None:
    """None if nothing beside the codes scales them. Raises SessInitError if something does, in no known scheme."""
    method = (codes.entry.settings or {}).get("method")
    if not codes.beside:
        is_cast = not method or codes.entry.dtype not in _FP8
        require(is_cast, f"it lacks the scales of its method {method}, which may be in another shard")
        return None
    for scheme in DECODED.values():
        if scheme.fits(codes):
            is_declared = not method or method in scheme.methods
            require(is_declared, f"its method is {method}, which sessinit has not been checked against")
            if (value := scheme.decode(codes)) is not None:
                return value
    parts = ", ".join(f"{name} ({entry.dtype} {entry.shape})" for name, entry in codes.beside.items())
    stored = f"its method {method}" if method else f"{codes.entry.dtype} {codes.entry.shape} with {parts}"
    wanted = f" for a weight of {codes.variable.sizes}" if codes.variable else ""
    raise SessInitError(f"{stored} is no scheme that sessinit knows{wanted}")
