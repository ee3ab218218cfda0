"""The weights whose order depends on how an image is flattened, which PyTorch does with the channels first.

A Functional model's connections show its Flatten layers. Other models hide theirs in code, so there the sizes must
show them: a matrix whose width is a multiple of the channels of the convolution beside it, and of nothing else.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from sessinit.conventions.leaf_names import spellings_of
from sessinit.core import roles
from sessinit.core.live import Holder, Layer, Model, Module, Optimizer, Variable

_FEWEST_PIXELS = 4  # a matrix before a convolution that is two or three times as wide is split, as for a gate
_SAME_ORDER = "If the model already has the original's order, say so with transforms.reshape() there."


class Reordering(NamedTuple):
    cause: str
    remedy: str


class _Kernel(NamedTuple):
    variable: Variable
    inputs: int
    outputs: int
    is_convolution: bool
    position: int  # among the model's layers and weights


def reorderings(model: Model) -> dict[Variable, Reordering]:
    """The weights that PyTorch's values fit only in another order, or may."""
    parts = _in_order(model)
    kernels = [kernel for position, part in enumerate(parts) if (kernel := _as_kernel(part, position))]
    found: dict[Variable, Reordering] = {}
    for index, (first, second) in enumerate(itertools.pairwise(kernels)):
        between = parts[first.position + 1 : second.position + 1]
        if any(isinstance(part, Layer) and part.kind.startswith(("global", "permute")) for part in between):
            continue
        if _may_flatten(kernels[: index + 1], second):
            cause = f"its {second.inputs} inputs may be the flattened image from {first.variable.shown}"
            found.update(_rows(between, second.inputs, first.outputs, cause))
        elif _may_unflatten(first, second, kernels):
            found.update(_columns([first.variable, *between[:-1]], first.outputs, second.variable))
    for position, part in enumerate(parts):
        if isinstance(part, Layer) and part.flattened and not part.own:
            width, channels = part.flattened
            end = next((k.position + 1 for k in kernels if k.position > position and k.outputs == width), None)
            cause = f"its {width} inputs may be the image that '{part.name}' flattens"
            found.update(_rows(parts[position:end], width, channels, cause))
    for variable in model.weights():
        if variable.flattened:
            found.update(_rows([variable], *variable.flattened, "its layer follows a Flatten"))
    return found


def _in_order(model: Model) -> list[Holder | Variable]:
    """Depth first, which for most models is the order of use."""
    found: dict[Holder | Variable, None] = {}
    stack: list[Holder | Variable] = [model.root] if model.root else [*reversed(model.variables)]
    while stack:
        part = stack.pop()
        if part not in found and not isinstance(part, Optimizer):
            found[part] = None
            if isinstance(part, Holder):
                stack += reversed([*part.own, *part.layers] if isinstance(part, Layer) else part.children.values())
    return list(found)


def _as_kernel(part: Holder | Variable, position: int) -> _Kernel | None:
    if not isinstance(part, Variable) or part.role != roles.WEIGHT or len(part.sizes) < 2 or 0 in part.sizes:
        return None
    if part.leaf not in spellings_of("kernel") and not part.leaf.endswith("_kernel"):
        return None
    kind, (inputs, outputs) = part.layer.kind if part.layer else "conv", part.sizes[-2:]
    if "transpose" in kind:
        inputs, outputs = outputs, inputs
    elif "depthwise" in kind:
        outputs *= inputs
    if part.layer and part.layer.settings.get("data_format") == "channels_first":
        return _Kernel(part, 1, 1, True, position)  # as with one channel, nothing is reordered
    return _Kernel(part, inputs, outputs, "conv" in kind and len(part.sizes) > 2, position)


def _is_image_of(width: int, channels: int, fewest_pixels: int) -> bool:
    return channels > 1 and width % channels == 0 and width >= channels * fewest_pixels


def _may_flatten(earlier: list[_Kernel], matrix: _Kernel) -> bool:
    convolution, width = earlier[-1], matrix.inputs
    if not convolution.is_convolution or len(matrix.variable.sizes) != 2:
        return False
    if _is_connected(convolution.variable) and _is_connected(matrix.variable):
        return False  # the connections have shown it, if it does
    outputs = [kernel.outputs for kernel in reversed(earlier)]
    # An earlier layer may give that width, or the last few may, side by side.
    return _is_image_of(width, convolution.outputs, 2) and width not in (*outputs, *itertools.accumulate(outputs))


def _may_unflatten(matrix: _Kernel, convolution: _Kernel, kernels: list[_Kernel]) -> bool:
    if not convolution.is_convolution or len(matrix.variable.sizes) != 2 or "recurrent" in matrix.variable.leaf:
        return False
    is_image = _is_image_of(matrix.outputs, convolution.inputs, _FEWEST_PIXELS)
    later = (kernel for kernel in kernels if kernel.position > matrix.position)
    return is_image and all(kernel.inputs != matrix.outputs for kernel in later)


def _is_connected(variable: Variable) -> bool:
    """Whether only Functional and Sequential models lie around its layer."""
    outer = [owner.node for owner in variable.owners[1:] if isinstance(owner.node, Module)]
    return bool(outer) and all(isinstance(node, Layer) and node.is_graph for node in outer)


def _rows(
    parts: list[Holder | Variable], width: int, channels: int, cause: str
) -> Iterator[tuple[Variable, Reordering]]:
    for part in parts:
        if isinstance(part, Variable) and part.sizes[:1] == (width,) and part.leaf not in spellings_of("bias"):
            step = f'transform={{"{part.shown}": transforms.flatten_to_channels_last({channels})}}'
            how = f"Reorder the image's rows with {step if channels else 'a function in transform='}."
            why = f"{cause}, and PyTorch flattens an image with the channels first"
            yield part, Reordering(why, f"{how} {_SAME_ORDER}")


def _columns(parts: list[Holder | Variable], width: int, kernel: Variable) -> Iterator[tuple[Variable, Reordering]]:
    cause = f"its {width} outputs may become the image for {kernel.shown}, whose channels PyTorch has first"
    remedy = f"Move the channels last within its last axis, with a function in transform=. {_SAME_ORDER}"
    for part in parts:
        if isinstance(part, Variable) and part.sizes[-1:] == (width,):
            yield part, Reordering(cause, remedy)
