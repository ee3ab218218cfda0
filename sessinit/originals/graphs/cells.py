"""The weights of a graph's recurrent cells, in the layout and the order of gates that Keras has."""

from collections.abc import Iterator, Sequence

from sessinit.core.conversions import Concat, Reorder, Shift, Slice, Sum, Transpose
from sessinit.core.value import Value, convert, known_shape
from sessinit.transforms.regroup import reshaped

Cell = dict[str, Value]  # by role


def of_onnx(packed: Sequence[Value], gates: int, resets_after: bool) -> Iterator[Cell]:
    """A cell for each direction, from the operator's W, R and perhaps B."""
    directions, width, _ = known_shape(packed[0])

    def in_order(value: Value) -> Value:
        return convert(Reorder(-1, (0, 2, 3, 1), "gates i,o,f,c to i,f,c,o"), value) if gates == 4 else value

    for direction in range(directions):
        own = [convert(Slice(0, direction, direction + 1), value) if directions > 1 else value for value in packed]
        matrices = (convert(Transpose((1, 0)), reshaped(value, known_shape(value)[1:])) for value in own[:2])
        cell = dict(zip(("weight", "recurrent_kernel"), map(in_order, matrices), strict=True))
        if own[2:] and resets_after:
            cell["bias"] = reshaped(own[2], (2, width))
        elif own[2:]:
            halves = (convert(Slice(0, start, start + width), reshaped(own[2], (2 * width,))) for start in (0, width))
            cell["bias"] = in_order(convert(Sum(), *halves))
        yield cell


def of_tensorflow(parameters: Sequence[Value], features: int, forget_bias: float) -> list[Cell]:
    """The stacked cells that have these parameters, in order of use, and take this many features. None if any misfits.

    Keras has a kernel for the inputs and one for the state. TensorFlow 1 has one for both, and its GRU a second such.
    """
    left, cells = list(parameters), []

    def take(*shapes: tuple[int, ...]) -> Value | None:
        found = next((value for value in left if value.shape in shapes), None)
        if found is not None:
            left.remove(found)
        return found

    # A GRU's bias may have two rows, so a kernel is also known by having a row for each feature.
    while kernels := [value for value in left if len(known_shape(value)) == 2 and known_shape(value)[0] >= features]:
        kernel = min(kernels, key=lambda value: known_shape(value)[0] == 2 != features)
        left.remove(kernel)
        rows, width = known_shape(kernel)
        units = rows - features
        if not units:
            recurrent = take(*((width // gates, width) for gates in (4, 3, 1) if width % gates == 0))
            if recurrent is None:
                return []
            cell = {"weight": kernel, "recurrent_kernel": recurrent}
            bias, units = take((width,), (2, width)), known_shape(recurrent)[0]
        else:
            bias = take((width,))
            if width == 4 * units and bias:
                reorder = Reorder(-1, (0, 2, 1, 3), "gates i,c,f,o to i,f,c,o")
                kernel, bias = convert(reorder, kernel), convert(reorder, bias)
                bias = convert(Shift(forget_bias, units, 2 * units), bias) if forget_bias else bias
            elif width == 2 * units and bias and (second := take((rows, units))) and (its_bias := take((units,))):
                reorder = Reorder(-1, (1, 0), "gates r,z to z,r")
                kernel = convert(Concat(-1), convert(reorder, kernel), second)
                bias = convert(Concat(-1), convert(reorder, bias), its_bias)
            elif width != units:
                return []
            parts = {"weight": Slice(0, 0, features), "recurrent_kernel": Slice(0, features, rows)}
            cell = {role: convert(part, kernel) for role, part in parts.items()}
        cells.append({**cell, "bias": bias} if bias else cell)
        features = units
    return [] if left else cells
