"""What an EinsumDense's equation says about its kernel."""

import math
from typing import NamedTuple

from sessinit.core.conversions import Transpose
from sessinit.core.entries import Shape
from sessinit.core.errors import require
from sessinit.core.value import Value, convert
from sessinit.transforms.regroup import reshaped


class Axes(NamedTuple):
    """A kernel's axes: those that it sums over, in the input's order, and those that it makes, in the output's."""

    inputs: Shape
    outputs: Shape

    def matrix(self, kernel: Shape) -> tuple[int, int]:
        """The kernel's shape as a Dense layer would have it."""
        return math.prod(kernel[axis] for axis in self.inputs), math.prod(kernel[axis] for axis in self.outputs)


def axes_of(equation: str) -> Axes | None:
    """None if the kernel is more than one matrix, as that of a batch of experts is."""
    given, kernel, output = _terms(equation)
    inputs = tuple(kernel.index(letter) for letter in given if letter in kernel and letter not in output)
    outputs = tuple(kernel.index(letter) for letter in output if letter in kernel and letter not in given)
    return Axes(inputs, outputs) if len(inputs) + len(outputs) == len(kernel) else None


def by_channel(equation: str) -> Axes:
    """As `axes_of`, with the axes of a batch of kernels among the outputs."""
    _, kernel, output = _terms(equation)
    inputs = tuple(axis for axis, letter in enumerate(kernel) if letter not in output)
    return Axes(inputs, tuple(kernel.index(letter) for letter in output if letter in kernel))


def stacked(equation: str) -> Axes:
    """In the kernel's own order, with the axes of a batch of kernels before the inputs."""
    given, kernel, output = _terms(equation)
    batch = [axis for axis, letter in enumerate(kernel) if letter in given and letter in output]
    inputs = [axis for axis, letter in enumerate(kernel) if letter not in output]
    return Axes((*batch, *inputs), tuple(axis for axis, letter in enumerate(kernel) if letter not in given))


def _terms(equation: str) -> tuple[str, str, str]:
    operands, _, output = equation.replace("...", "").partition("->")
    given, _, kernel = operands.partition(",")
    return given, kernel, output


def from_matrix(matrix: Value, axes: Axes, kernel: Shape) -> Value:
    """A matrix of (inputs, outputs) as such a kernel."""
    require(
        matrix.shape == axes.matrix(kernel),
        f"converted it is {matrix.shape}, and the equation needs {axes.matrix(kernel)}",
    )
    order = axes.inputs + axes.outputs
    value = reshaped(matrix, tuple(kernel[axis] for axis in order))
    back = tuple(order.index(axis) for axis in range(len(order)))
    return value if back == tuple(range(len(order))) else convert(Transpose(back, "EinsumDense"), value)


def to_matrix(kernel: Value, axes: Axes, shape: Shape) -> Value:
    order = axes.inputs + axes.outputs
    value = kernel if order == tuple(range(len(order))) else convert(Transpose(order, "EinsumDense"), kernel)
    return reshaped(value, axes.matrix(shape))
