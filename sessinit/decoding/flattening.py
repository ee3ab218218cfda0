"""The weights whose order depends on how an image is flattened, which PyTorch does with the channels first.

A Functional model's connections show a plain Flatten. Elsewhere only sizes show that a vector may be an image: it is a
multiple of a convolution's channels, or no layer gives its width. That is a doubt and no proof, so the user is asked,
and no step is offered.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from sessinit.conventions.leaf_names import spellings_of
from sessinit.core import roles
from sessinit.core.entries import Shape
from sessinit.core.live import Flattened, Holder, Layer, Model, Module, Optimizer, Variable

_FEWEST_PIXELS = 3  # a vector of twice the channels is mostly two poolings, or a gate
_MOST_COLOURS = 4  # an input that is this thin in its first axis alone has its channels there
_SAME_ORDER = "If the model already has the original's order, say so with transforms.reshape() there."
_ASK = (
    "If your model has the channels last there, reorder it in transform=: {}. Otherwise say so with "
    "transforms.reshape(). Each variable that is named here needs one or the other."
)
_FOR_ROWS = _ASK.format("flatten_to_channels_last does that if the image is the whole input")
_FOR_COLUMNS = _ASK.format("a function must move the channels last within its last axis")
_FOR_NORMS = _ASK.format("a function must move its first axis last")

Parts = list[Holder | Variable]


class Reordering(NamedTuple):
    cause: str
    remedy: str


class _Kernel(NamedTuple):
    variable: Variable
    position: int  # among the model's layers and weights
    inputs: int
    outputs: int
    axes: int  # of the image that it convolves; 0 for a matrix
    is_transposed: bool = False


def reorderings(model: Model, writer: str) -> dict[Variable, Reordering]:
    """The weights that fit only in another order, or may, if their writer has the channels first."""
    parts = _in_order(model)
    kernels = [kernel for position, part in enumerate(parts) if (kernel := _as_kernel(part, position))]
    layers = [part for part in parts if isinstance(part, Layer)]
    images = _input_images(model)
    inputs = dict(
        itertools.chain(
            _inputs_from_the_model(images, parts, kernels),
            _joined_inputs(parts, kernels),
            _square_inputs(kernels),
            _inputs_after_convolutions(parts, kernels),
            _flattened(layers, kernels),
        )
    )
    tables = [table for position, part in enumerate(parts) if (table := _as_table(part, position))]
    outputs = dict(
        itertools.chain(
            _outputs_like_inputs(images, kernels),
            _square_outputs(kernels),
            _tables_beside_convolutions(tables, kernels),
            _outputs_before_convolutions(parts, kernels),
            _reshaped(layers),
        )
    )
    made = {kernel.outputs for kernel in (*kernels, *tables) if not kernel.axes}
    found = _affected(parts, kernels, inputs, {width: to for width, to in outputs.items() if width in made}, writer)
    return found | _norms_of_images(parts, kernels, writer)


def _affected(
    parts: Parts, kernels: list[_Kernel], inputs: dict[int, str], outputs: dict[int, str], writer: str
) -> dict[Variable, Reordering]:
    """Every weight of such a width, since several heads or a norm may take one image."""
    found: dict[Variable, Reordering] = {}
    channels = 0  # of the convolution that a norm follows, whose width is then no vector's
    by_variable = {kernel.variable: kernel for kernel in kernels}
    for part in (part for part in parts if isinstance(part, Variable) and part.sizes):
        if kernel := by_variable.get(part):
            channels = kernel.outputs if kernel.axes else 0
        if part.flattened:
            found[part] = _behind_a_flatten(part, part.flattened, writer)
        elif part.sizes[-1] == channels or "recurrent" in part.leaf or (kernel and kernel.axes):
            continue
        elif part.sizes[0] in inputs and part.leaf not in spellings_of("bias"):
            cause = f"its {part.sizes[0]} inputs may be {inputs[part.sizes[0]]}, which {writer} flattens"
            found[part] = Reordering(f"{cause} with the channels first", _FOR_ROWS)
        elif part.sizes[-1] in outputs:
            cause = f"its {part.sizes[-1]} outputs may become the image for {outputs[part.sizes[-1]]}"
            found[part] = Reordering(f"{cause}, whose channels {writer} has first", _FOR_COLUMNS)
    return found


def _norms_of_images(parts: Parts, kernels: list[_Kernel], writer: str) -> dict[Variable, Reordering]:
    """A norm with a weight for each pixel and channel, whose shape fits in both orders if its sizes are equal."""
    shapes = {(kernel.outputs,) * (kernel.axes + 1) for kernel in kernels if kernel.axes > 1 and kernel.outputs > 1}
    doubt = Reordering(f"it may have a value for each of an image's, whose channels {writer} has first", _FOR_NORMS)
    norms = (part for part in parts if isinstance(part, Variable) and part.leaf in ("gamma", "beta"))
    return {part: doubt for part in norms if part.sizes in shapes}


def _behind_a_flatten(variable: Variable, image: Flattened, writer: str) -> Reordering:
    step = f'transform={{"{variable.shown}": transforms.flatten_to_channels_last({image.channels})}}'
    how = f"Reorder the image's rows with {step if image.channels else 'a function in transform='}."
    cause = f"its layer follows a Flatten, and {writer} flattens an image with the channels first"
    return Reordering(cause, f"{how} {_SAME_ORDER}")


# Each of the following finds widths that may be an image's, with what the image comes from or goes to.
Widths = Iterator[tuple[int, str]]


def _square_inputs(kernels: list[_Kernel]) -> Widths:
    """Code may declare its layers in any order. But if no layer gives a width, an image may."""
    made = {kernel.outputs for kernel in kernels}
    widths = {k.inputs for k in kernels if not k.axes and k.inputs not in made and not _is_connected(k.variable)}
    for width, convolution in itertools.product(widths, kernels):
        if _is_square_image(width, convolution.outputs, convolution.axes):
            yield width, f"the image from {convolution.variable.shown}"


def _square_outputs(kernels: list[_Kernel]) -> Widths:
    widths = {kernel.outputs for kernel in kernels if not kernel.axes and not _is_connected(kernel.variable)}
    for width, convolution in itertools.product(widths, kernels):
        if convolution.is_transposed and _is_square_image(width, convolution.inputs, convolution.axes):
            yield width, convolution.variable.shown


def _inputs_after_convolutions(parts: Parts, kernels: list[_Kernel]) -> Widths:
    for index, (convolution, matrix) in enumerate(itertools.pairwise(kernels)):
        if not convolution.axes or matrix.axes or _is_pooled(parts, convolution, matrix):
            continue
        # Connections show a plain Flatten, but not a reshape that keeps one axis as time.
        kinds = _kinds_between(parts, convolution, matrix)
        keeps_time = any(kind in ("reshape", "timedistributed") or kind.endswith("cell") for kind in kinds)
        keeps_time = keeps_time or 0 < _axes_of_input(matrix) < convolution.axes
        if not keeps_time and _is_connected(convolution.variable) and _is_connected(matrix.variable):
            continue
        is_image = _is_image(matrix.inputs, convolution.outputs, 2 if keeps_time else _FEWEST_PIXELS)
        if is_image and not _is_made_by(kernels[: index + 1], matrix):
            yield matrix.inputs, f"the image from {convolution.variable.shown}"


def _joined_inputs(parts: Parts, kernels: list[_Kernel]) -> Widths:
    """Code may put other features beside the image, so that the width is no multiple of the channels."""
    for index, convolution in enumerate(kernels):
        if convolution.axes:
            for matrix in _possible_takers(parts, kernels, index + 1, convolution.outputs):
                is_shown = _is_connected(convolution.variable) and _is_connected(matrix.variable)
                if not is_shown and not _is_pooled(parts, convolution, matrix):
                    yield matrix.inputs, f"the image from {convolution.variable.shown}"


def _inputs_from_the_model(images: list[Shape], parts: Parts, kernels: list[_Kernel]) -> Widths:
    """Without a convolution, a matrix takes the model's image, whole or in patches."""
    if any(kernel.axes for kernel in kernels):
        return
    for image in images:
        for matrix in _possible_takers(parts, kernels, 0, image[-1]):
            if _axes_of_input(matrix) or not _is_connected(matrix.variable):
                yield matrix.inputs, "the image that the model takes"


def _possible_takers(parts: Parts, kernels: list[_Kernel], start: int, channels: int) -> Iterator[_Kernel]:
    """The next matrices that are wide enough for an image, and whose width no earlier layer explains.

    The search ends at a multiple of the channels, since that matrix takes the image or its pooled channels.
    """
    for index in range(start, len(kernels)):
        matrix = kernels[index]
        if matrix.axes or channels < 2:
            return
        if matrix.inputs >= channels * _FEWEST_PIXELS and "recurrent" not in matrix.variable.leaf:
            given = _vectors_from(parts[: matrix.position])
            is_explained = not given.isdisjoint((matrix.inputs, matrix.inputs - channels))
            if not is_explained and not (index and _is_made_by(kernels[:index], matrix)):
                yield matrix
        if matrix.inputs % channels == 0:
            return


def _vectors_from(parts: Parts) -> set[int]:
    """The widths that these matrices and tables give, and these recurrent cells in one direction or two."""
    widths = set()
    for part in parts:
        if isinstance(part, Variable) and len(part.sizes) == 2:
            units, outputs = part.sizes
            widths |= {units, 2 * units} if "recurrent" in part.leaf else {outputs}
    return widths


def _outputs_like_inputs(images: list[Shape], kernels: list[_Kernel]) -> Widths:
    """An autoencoder's code makes an image like the one that it took."""
    for image, (index, matrix) in itertools.product(images, enumerate(kernels)):
        is_image = not matrix.axes and matrix.outputs == math.prod(image)
        if is_image and not _is_connected(matrix.variable) and not _is_taken(matrix, kernels[index + 1 :]):
            yield matrix.outputs, "the model's output"


def _tables_beside_convolutions(tables: list[_Kernel], kernels: list[_Kernel]) -> Widths:
    """A conditional generator makes an image of a label's row, if no layer takes that row as it is."""
    for table, convolution in itertools.product(tables, kernels):
        is_image = _is_square_image(table.outputs, convolution.inputs, convolution.axes)
        if is_image and not _is_connected(table.variable) and not _is_taken(table, kernels):
            yield table.outputs, convolution.variable.shown


def _outputs_before_convolutions(parts: Parts, kernels: list[_Kernel]) -> Widths:
    for index, (matrix, convolution) in enumerate(itertools.pairwise(kernels)):
        if matrix.axes or not convolution.axes or "recurrent" in matrix.variable.leaf:
            continue
        fewest = _FEWEST_PIXELS if convolution.is_transposed else 4  # three may be a query, a key and a value
        is_taken = _is_taken(matrix, kernels[index + 1 :])
        is_turned = "permute" in _kinds_between(parts, matrix, convolution)
        if _is_image(matrix.outputs, convolution.inputs, fewest) and not is_taken and not is_turned:
            yield matrix.outputs, convolution.variable.shown


def _flattened(layers: list[Layer], kernels: list[_Kernel]) -> Widths:
    """A Flatten that only code connects. Other features may stand beside its image."""
    made = {kernel.outputs for kernel in kernels}
    widths = {kernel.inputs for kernel in kernels if not kernel.axes}
    for layer in layers:
        if layer.flattened and not layer.own:
            wider = (width for width in widths - made if width > layer.flattened.width)
            width = layer.flattened.width if layer.flattened.width in widths else min(wider, default=0)
            yield width, f"the image that '{layer.name}' takes"


def _reshaped(layers: list[Layer]) -> Widths:
    for layer, following in itertools.pairwise([*layers, Layer()]):
        shape = layer.settings.get("target_shape")
        if not isinstance(shape, tuple) or following.kind == "permute":
            continue
        if len(shape) > 2 and 1 < shape[-1] < math.prod(shape):
            yield math.prod(shape), f"'{layer.name}'"


def _input_images(model: Model) -> list[Shape]:
    """The sizes of each input that may be an image with several channels last."""
    shapes = model.root.input_shapes if isinstance(model.root, Layer) else ()
    images = [shape[1:] for shape in shapes if len(shape) > 3 and shape[-1] > 1 and math.prod(shape[1:-1]) != 1]
    return [image for image in images if not 0 < image[0] <= _MOST_COLOURS < min(image[1:])]


def _in_order(model: Model) -> Parts:
    """Depth first, which for most models is the order of use."""
    found: dict[Holder | Variable, None] = {}
    stack: Parts = [model.root] if model.root else [*reversed(model.variables)]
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
    kind = " ".join(cls.__name__ for cls in part.scope.node.cls.__mro__).lower() if part.scope else ""
    inputs, outputs = part.sizes[-2:]
    if part.layer and "conv" not in kind:
        return _Kernel(part, position, part.sizes[0], outputs, 0)
    if "transpose" in kind:
        inputs, outputs = outputs, inputs
    elif "depthwise" in kind:
        outputs *= inputs
    if part.layer and part.layer.settings.get("data_format") == "channels_first":
        inputs = outputs = 1  # as with one channel, nothing is reordered
    return _Kernel(part, position, inputs, outputs, len(part.sizes) - 2, "transpose" in kind)


def _as_table(part: Holder | Variable, position: int) -> _Kernel | None:
    if isinstance(part, Variable) and part.leaf == "embeddings" and len(part.sizes) == 2:
        return _Kernel(part, position, 0, part.sizes[1], 0)
    return None


def _is_image(width: int, channels: int, fewest_pixels: int = _FEWEST_PIXELS) -> bool:
    return channels > 1 and width % channels == 0 and width >= channels * fewest_pixels


def _is_square_image(width: int, channels: int, axes: int) -> bool:
    pixels = width // channels
    return axes > 1 and _is_image(width, channels) and round(pixels ** (1 / axes)) ** axes == pixels


def _kinds_between(parts: Parts, first: _Kernel, second: _Kernel) -> set[str]:
    return {part.kind for part in parts[first.position : second.position] if isinstance(part, Layer)}


def _is_pooled(parts: Parts, convolution: _Kernel, matrix: _Kernel) -> bool:
    return any(kind.startswith("global") for kind in _kinds_between(parts, convolution, matrix))


def _axes_of_input(matrix: _Kernel) -> int:
    """Those between the batch and the features."""
    layer = matrix.variable.layer
    return max(len(layer.input_shapes[0]) - 2, 0) if layer and layer.input_shapes else 0


def _is_taken(matrix: _Kernel, later: list[_Kernel]) -> bool:
    return any(kernel.inputs == matrix.outputs for kernel in later)


def _is_made_by(earlier: list[_Kernel], matrix: _Kernel) -> bool:
    """Whether an earlier matrix gives its width, or the last convolutions do side by side, each with its own window."""
    last = earlier[-1]
    beside = list(itertools.takewhile(lambda kernel: kernel.axes and kernel.inputs == last.inputs, earlier[::-1]))
    are_branches = len({kernel.variable.sizes[:-2] for kernel in beside}) == len(beside)
    if are_branches and sum(kernel.outputs for kernel in beside) == matrix.inputs:
        return True
    return any(not kernel.axes and kernel.outputs == matrix.inputs for kernel in earlier)


def _is_connected(variable: Variable) -> bool:
    """Whether only Functional and Sequential models lie around its layer."""
    outer = [owner.node for owner in variable.owners[1:] if isinstance(owner.node, Module)]
    return bool(outer) and all(isinstance(node, Layer) and node.is_graph for node in outer)
