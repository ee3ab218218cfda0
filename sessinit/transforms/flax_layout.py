"""Flax's layouts. They are TensorFlow's, except for the kernel of a transposed convolution."""

import re

from sessinit.core.conversions import Flip, Transpose
from sessinit.core.entries import Shape
from sessinit.core.errors import require
from sessinit.core.live import Variable
from sessinit.core.value import Value, chain, known_shape

KIND = "flax"


def is_transposed_convolution(variable: Variable) -> bool:
    if len(variable.sizes) < 3 or not variable.owners:
        return False
    return any(re.fullmatch(r"Conv(\d|N)DTranspose", cls.__name__) for cls in variable.owners[0].node.cls.__mro__)


def transposed_convolution(target: Shape, value: Value) -> Value:
    """By default Flax stores (..., in, out) and applies it as it is. TensorFlow stores (..., out, in) and flips it."""
    rank = len(known_shape(value))
    require(rank == len(target) > 2, f"{value.shape} is no convolution kernel for {target}")
    spatial = tuple(range(rank - 2))
    return chain(value, Flip(spatial), Transpose((*spatial, rank - 1, rank - 2), "transposed convolution"))
