"""The closed table of encodings: every way in which a stored value may differ from its weight and still be loaded.

docs/encodings.md shows these rows, and a test holds the two alike. Each row has a test against its writer's output.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass

from sessinit.core.errors import SessInitError, require
from sessinit.core.value import Value
from sessinit.decoding import keras_modes, torch_scales
from sessinit.decoding.codes import Codes


@dataclass(frozen=True)
class Signature:
    """What marks quantised codes as a row's. The entries beside them must be exactly one of the sets in `beside`."""

    dtypes: tuple[str, ...]
    beside: tuple[str, ...]  # each a set of names, with spaces between
    decode: Callable[[Codes], Value | None]  # None: the shapes or dtypes are not this row's
    methods: tuple[str, ...] = ()  # the values of quant_method that a config may have

    def fits(self, codes: Codes) -> bool:
        return codes.entry.dtype in self.dtypes and any(
            set(names.split()) == set(codes.beside) for names in self.beside
        )


@dataclass(frozen=True)
class Encoding:
    name: str
    declared_by: str
    decoding: str
    writer: str  # whose own output it is tested against
    signature: Signature | None = None  # None: it is no quantisation, or its format's reader decodes it


_FP8 = ("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz")
_GROUPS = "kernel_scale kernel_zero g_idx"
_SCALES = ("weight_scale", "weight_scale weight_zero_point")

ENCODINGS = (
    Encoding(
        "Keras int8",
        "int8 codes of the weight's shape, and a scale for each output",
        "Divide by the scale",
        "Keras",
        Signature(("int8",), ("kernel_scale",), keras_modes.int8),
    ),
    Encoding(
        "Keras int4 by channel",
        "Two codes in each int8, and a scale for each output",
        "Unpack, and divide by the scale",
        "Keras",
        Signature(("int8",), ("kernel_scale",), keras_modes.int4_by_channel),
    ),
    Encoding(
        "Keras int4 by group",
        "Two codes in each int8, with scales, int8 zero points and groups",
        "Unpack, subtract the zero point, and multiply",
        "Keras",
        Signature(("int8",), (_GROUPS,), keras_modes.int4_by_group),
    ),
    Encoding(
        "Keras GPTQ",
        "uint8 codes of 2, 3, 4 or 8 bits, with scales, uint8 zero points and groups",
        "Unpack as unsigned, subtract the zero point, and multiply",
        "Keras",
        Signature(("uint8",), (_GROUPS,), keras_modes.calibrated),
    ),
    Encoding(
        "Keras AWQ",
        "As Keras GPTQ, with a scale for each input",
        "As Keras GPTQ, and divide by that scale",
        "Keras",
        Signature(("uint8",), (f"{_GROUPS} awq_scales",), keras_modes.calibrated),
    ),
    Encoding(
        "Keras ternary",
        "Five codes in each uint8, and one scale, for a `Dense`",
        "Unpack, and multiply",
        "Keras",
        Signature(("uint8",), ("kernel_scale",), keras_modes.ternary),
    ),
    Encoding(
        "Keras float8",
        "A float kernel, and three scales with their histories",
        "The kernel is taken as it is",
        "Keras",
    ),
    Encoding(
        "int8 with scales",
        "int8 `weight`, a float `weight_scale`, and perhaps `weight_zero_point`",
        "Subtract the zero point, and multiply by tensor, channel, group or block",
        "compressed-tensors",
        Signature(("int8",), _SCALES, torch_scales.by_float_scales, ("compressed-tensors",)),
    ),
    Encoding(
        "FP8 with scales",
        "float8 `weight`, and a float `weight_scale` or `weight_scale_inv`",
        "Multiply by tensor, channel, group or block",
        "compressed-tensors, transformers",
        Signature(_FP8, (*_SCALES, "weight_scale_inv"), torch_scales.by_float_scales, ("compressed-tensors", "fp8")),
    ),
    Encoding(
        "FP8 with exponents (MXFP8)",
        "float8 `weight`, and a `weight_scale` or `weight_scale_inv` of uint8 or E8M0",
        "Multiply by two to the power of the byte less 127",
        "compressed-tensors",
        Signature(
            _FP8,
            ("weight_scale", "weight_scale_inv"),
            torch_scales.by_exponents,
            ("compressed-tensors", "fp8", "mxfp8"),
        ),
    ),
    Encoding(
        "bitsandbytes int8",
        "int8 `weight`, and `SCB`",
        "Multiply each row by its `SCB` over 127",
        "bitsandbytes",
        Signature(("int8",), ("SCB",), torch_scales.by_row_maxima, ("bitsandbytes",)),
    ),
    Encoding(
        "PyTorch quantised tensor",
        "The tensor's own type, in a PyTorch file",
        "Subtract the zero point, and multiply",
        "PyTorch",
    ),
    Encoding(
        "Weight norm",
        "`weight_g` and `weight_v`, or `parametrizations.weight.original0` and `original1`",
        "Multiply out, along the axis that the magnitude's shape shows",
        "PyTorch",
    ),
    Encoding(
        "Spectral norm",
        "`weight_orig`, `weight_u` and `weight_v`, or a parametrisation's `_u` and `_v`",
        "Divide by the norm, along the axis that the vectors fit",
        "PyTorch",
    ),
    Encoding("Pruning", "`weight_orig` and `weight_mask`", "Multiply", "PyTorch"),
    Encoding(
        "cuDNN's LSTM and GRU",
        "A bias of twice the length",
        "Transpose each gate, and sum or stack the biases",
        "Keras 2's loader",
    ),
    Encoding("Keras 1's gates", "`W_i`, `U_i`, `b_i` and so on", "Join the gates", "Keras 2's loader"),
    Encoding(
        "TensorFlow 1's LSTM",
        "One kernel for the inputs and the state, in an `lstm_cell`",
        "Split it, reorder the gates, and add `forget_bias`",
        "TensorFlow",
    ),
    Encoding(
        "Theano's convolutions", "The file's `backend` attribute", "Flip the kernel", "The definition of a convolution"
    ),
    Encoding(
        "ONNX's DequantizeLinear",
        "That operator takes the codes, with its `axis` and `block_size`",
        "Subtract the zero point, and multiply",
        "ONNX's reference evaluator",
    ),
    Encoding(
        "TensorFlow's Dequantize",
        "That operator takes constant codes and their range, with its `mode` and `axis`",
        "Spread the codes over the range",
        "TensorFlow",
    ),
    Encoding("GGUF's block types", "The tensor's type", "The gguf package dequantises it", "gguf"),
    Encoding(
        "GGUF's changed tensors",
        "`general.architecture`, and the counts of heads",
        "Undo the order of the rows, or the 1 added to a norm",
        "gguf, changed as llama.cpp's converter does",
    ),
    Encoding(
        "GGUF's second scales",
        "A `.scale` beside the `.weight`",
        "Multiply",
        "gguf, changed as llama.cpp's converter does",
    ),
)


@dataclass(frozen=True)
class RefusedScheme:
    """A scheme that is known and not decoded. An entry whose name ends in one of `endings` gives it away."""

    name: str
    endings: tuple[str, ...]


REFUSALS = (
    RefusedScheme("bitsandbytes' 4 bits", ("weight.absmax", "weight.quant_map")),
    RefusedScheme("GPTQ or AWQ", ("qweight",)),
    RefusedScheme("compressed-tensors' weight_packed", ("weight_packed",)),
    RefusedScheme("NVFP4", ("weight_scale_2",)),
    RefusedScheme("MXFP4", ("gate_up_proj_blocks", "down_proj_blocks")),
    RefusedScheme("HQQ", ("W_q",)),
    RefusedScheme("EXL2", ("q_weight",)),
    RefusedScheme("quanto", ("weight._data", "weight._data._data")),
    RefusedScheme("torchao", ("_weight_qdata",)),
)
_BY_ENDING = {ending.replace(".", "/"): refusal for refusal in REFUSALS for ending in refusal.endings}
_REFUSED = re.compile(rf"(.*?)(?:^|/)({'|'.join(_BY_ENDING)})")
_ENDINGS = tuple(ending.rpartition("/")[2] for ending in _BY_ENDING)


def refusal_for(label: str) -> tuple[str, RefusedScheme] | None:
    """The layer's name, with "/" for ".", and the scheme that this entry gives away."""
    match = _REFUSED.fullmatch(label.replace(".", "/")) if label.endswith(_ENDINGS) else None
    return (match[1], _BY_ENDING[match[2]]) if match else None


def dequantised(codes: Codes) -> Value | None:
    """None if nothing beside the codes scales them. Raises SessInitError if something does, as in no row."""
    method = (codes.entry.settings or {}).get("method")
    if not codes.beside:
        is_cast = not method or codes.entry.dtype not in _FP8
        require(is_cast, f"it lacks the scales of its method {method}, which may be in another shard")
        return None
    for row in ENCODINGS:
        if row.signature and row.signature.fits(codes):
            is_declared = not method or method in row.signature.methods
            require(is_declared, f"its method is {method}, which sessinit has not been checked against")
            if (value := row.signature.decode(codes)) is not None:
                return value
    parts = ", ".join(f"{name} ({entry.dtype} {entry.shape})" for name, entry in codes.beside.items())
    scheme = f"its method {method}" if method else f"{codes.entry.dtype} {codes.entry.shape} with {parts}"
    wanted = f" for a weight of {codes.variable.sizes}" if codes.variable else ""
    raise SessInitError(f"{scheme} is no scheme that sessinit knows{wanted}")
