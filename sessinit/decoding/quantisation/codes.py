"""Quantised codes, and the entries beside them that say what they stand for."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from sessinit.core.entries import Entry
from sessinit.core.live import Variable

_DESCRIBES_CODES = re.compile(r"scale|scaling|absmax|amax|zero|quant|g_idx|offset|codebook|^SCB$")
# These are about a layer's inputs and outputs, which a float layer does not round.
_OF_ACTIVATIONS = re.compile(r"(\w+_)?(input|output|activation|[qkv]|kv|prob)_(scale|scaling_factor|zero_point)(_ub)?")


class Codes(NamedTuple):
    entry: Entry
    beside: dict[str, Entry]  # named as if the codes were a Keras "kernel" or a PyTorch "weight"
    variable: Variable | None = None  # the float variable that they are for


def is_code(dtype: str) -> bool:
    return dtype.startswith(("float8", "float4")) or dtype in ("int8", "uint8", "qint8", "quint8", "int4", "uint4")


def named_beside(leaf: str, layer: Mapping[str, Entry]) -> dict[str, Entry]:
    """Those of a layer's entries, by their leaves, that bear on the codes called `leaf`."""
    leaf = leaf.lstrip("_")
    is_keras = leaf in ("kernel", "quantized_kernel", "embeddings", "reverse_embeddings")
    stem = "kernel" if leaf == "quantized_kernel" else leaf
    # A layer may have several weights, each with its own scales.
    others = tuple(f"{name.lstrip('_')}_" for name in layer if not _DESCRIBES_CODES.search(name))
    found = {}
    for name, entry in layer.items():
        is_of_activations = _OF_ACTIVATIONS.fullmatch(name.removeprefix(f"{stem}_"))
        if name.lstrip("_") == leaf or not _DESCRIBES_CODES.search(name) or is_of_activations:
            continue
        if name.startswith(f"{stem}_"):
            found[("kernel" if is_keras else "weight") + name.removeprefix(stem)] = entry
        elif not name.startswith(others):
            found["kernel_zero" if is_keras and name == "zero_point" else name] = entry
    return found
