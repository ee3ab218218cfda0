"""The conversions between a batch norm and the layer that it is folded into."""

import math
from dataclasses import dataclass

import numpy as np

from sessinit.core.conversions import Conversion, Fill, computable
from sessinit.core.entries import Shape
from sessinit.core.errors import require
from sessinit.core.value import Derived, Value


@dataclass(frozen=True)
class LostVariance(Fill):
    """1 - epsilon, by which a batch norm does not scale. A load freezes the layer that gets it."""

    tag = "variance of a folded norm"
    label = "variance of a folded norm"

    def describe(self) -> str:
        return "1 - epsilon, since the original has this norm folded; the layer is left with trainable=False"


def is_lost_variance(value: Value) -> bool:
    return isinstance(value, Derived) and isinstance(value.conversion, LostVariance)


@dataclass(frozen=True)
class FoldKernel(Conversion):
    """Takes a kernel, and the scale and the variance of the norm after it."""

    tag = "fold a norm into the kernel"
    label = "fold a norm into the kernel"
    epsilon: float
    channels: Shape  # the kernel's shape, with 1 for each axis that is not one of its outputs

    def output_shape(self, *shapes: Shape) -> Shape:
        kernel, scale, variance = shapes
        fits = np.broadcast_shapes(kernel, self.channels) == kernel and scale == variance == (math.prod(self.channels),)
        require(fits, f"a norm of {scale} does not fit the kernel {kernel}")
        return kernel

    def output_dtype(self, *given: str) -> str:
        return "float64" if "float64" in given else "float32"

    def apply(self, *arrays: np.ndarray) -> np.ndarray:
        kernel, scale, variance = map(computable, arrays)
        return kernel * (scale / np.sqrt(variance + self.epsilon)).reshape(self.channels)


@dataclass(frozen=True)
class FoldBias(Conversion):
    """Takes a bias, and the scale, the offset, the mean and the variance of the norm after it."""

    tag = "fold a norm into the bias"
    label = "fold a norm into the bias"
    epsilon: float

    def output_shape(self, *shapes: Shape) -> Shape:
        require(len(shapes) == 5 and len(set(shapes)) == 1, f"{list(shapes)} are no bias and the norm after it")
        return shapes[0]

    def output_dtype(self, *given: str) -> str:
        return "float64" if "float64" in given else "float32"

    def apply(self, *arrays: np.ndarray) -> np.ndarray:
        bias, scale, offset, mean, variance = map(computable, arrays)
        return (bias - mean) * scale / np.sqrt(variance + self.epsilon) + offset
