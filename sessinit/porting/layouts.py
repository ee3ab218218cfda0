"""The ways in which a group of the original's parameters could fill a layer. Running decides among them."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from sessinit.conventions.leaf_names import role_of
from sessinit.core.conversions import ChannelsLast, Concat, Fill, Reshape, Transpose
from sessinit.core.entries import Shape
from sessinit.core.live import Variable
from sessinit.core.value import Value, chain, convert, known_shape
from sessinit.originals.recording import Use
from sessinit.porting.claims import Candidate, Claim, Piece
from sessinit.transforms import einsum, idioms
from sessinit.transforms.regroup import reshaped, size_of

_MOST_GROUPS = 256  # heads, among which a fused projection may be interleaved
_MOST_PIECES = 24  # of a wider projection than so many layers, only the first piece is tried
_MOST_ORDERS = 4  # of an EinsumDense's axes


class Kernel(NamedTuple):
    """A layer that multiplies by one matrix, perhaps at each position, and adds a bias."""

    kernel: Variable
    bias: Variable | None
    layouts: list[einsum.Axes]
    channels: Shape  # those that its input may have had, if it is a flattened image


def as_kernel(variables: Sequence[Variable], channels: Shape) -> Kernel | None:
    by_leaf = {variable.leaf: variable for variable in variables}
    kernel = by_leaf.pop("kernel", None)
    if kernel is None or by_leaf.keys() - {"bias"} or len(kernel.sizes) < 2 or not kernel.layer:
        return None
    last = len(kernel.sizes) - 1
    if "equation" not in kernel.layer.settings:
        return Kernel(kernel, by_leaf.get("bias"), [einsum.Axes(tuple(range(last)), (last,))], channels)
    axes = einsum.axes_of(str(kernel.layer.settings["equation"]))
    if axes is None:
        return None
    # The tensors' own order of axes is the likeliest, but a model may move heads before or after the product.
    orders = itertools.product(itertools.permutations(axes.inputs), itertools.permutations(axes.outputs))
    layouts = [einsum.Axes(*order) for order in itertools.islice(orders, _MOST_ORDERS)]
    return Kernel(kernel, by_leaf.get("bias"), layouts, channels)


def pieces(total: int, width: int, taken: Sequence[Piece]) -> Iterator[Piece]:
    """The parts of `total` outputs that `width` of them could be: one run, or a share of each head."""
    if width == total and not taken:
        yield Piece(total, 1, 0, total)
    if not 0 < width < total:
        return
    common = math.gcd(total, width)
    for groups in [taken[0].groups] if taken else [*range(1, min(common, _MOST_GROUPS + 1)), common]:
        if common % groups:
            continue
        size, room = width // groups, total // groups
        starts = {0}
        if room <= _MOST_PIECES * size:
            starts = {*range(0, room, size), room - size, *(piece.stop for piece in taken)}
        for start in sorted(starts):
            piece = Piece(total, groups, start, start + size)
            if piece.stop <= room and not any(piece.collides(other) for other in taken):
                yield piece


def _matrices(use: Use, layer: Kernel) -> Iterator[Value]:
    """The use's weight as (inputs, outputs), the likelier way first."""
    weight = use.values["weight"]
    shape = known_shape(weight)
    if axes := einsum.axes_of(str(use.settings["equation"])) if "equation" in use.settings else None:
        yield einsum.to_matrix(weight, axes, shape)
    elif len(shape) == 2:
        turned = convert(Transpose((1, 0), "Linear"), weight)
        ways = (turned, weight) if use.has_outputs_first else (weight, turned)
        yield from ways[:1] if use.settings.get("kind") == "linear" else ways
    elif len(shape) > 2 and use.is_convolution:
        moved = idioms.IDIOMS["conv"](shape, weight) if use.has_outputs_first else weight
        yield reshaped(moved, (math.prod(known_shape(moved)[:-1]), known_shape(moved)[-1]))
        if use.has_outputs_first and len(layer.kernel.sizes) == 2:  # patches, flattened with their channels first
            yield chain(weight, Reshape((shape[0], math.prod(shape[1:]))), Transpose((1, 0), "Linear"))


def _flat_bias(use: Use) -> Value | None:
    bias = use.values.get("bias")
    return reshaped(bias, (size_of(bias),)) if bias else None


def _zeros(variable: Variable, number: float = 0) -> Value:
    return convert(Fill(number, variable.sizes, variable.dtype, f"all {number:g}, since the original has none"))


def _filled(layer: Kernel, axes: einsum.Axes, matrix: Value, bias: Value | None) -> dict[Variable, Value]:
    values = {layer.kernel: einsum.from_matrix(matrix, axes, layer.kernel.sizes)}
    if layer.bias and bias is None:
        values[layer.bias] = _zeros(layer.bias)
    elif layer.bias and bias:
        made = tuple(layer.kernel.sizes[axis] for axis in axes.outputs)
        own = layer.layouts[0].outputs
        turned = reshaped(bias, made)
        if axes.outputs != own:
            turned = convert(Transpose(tuple(map(axes.outputs.index, own))), turned)
        values[layer.bias] = reshaped(turned, layer.bias.sizes)
    return values


def for_kernel(layer: Kernel, use: Use, taken: Sequence[Piece]) -> Iterator[Candidate]:
    if "weight" not in use.values or not use.values.keys() <= {"weight", "bias"}:
        return
    bias = _flat_bias(use)
    for axes, matrix in itertools.product(layer.layouts, list(_matrices(use, layer))):
        (rows, width), (held, total) = axes.matrix(layer.kernel.sizes), known_shape(matrix)
        if rows != held or (bias and bias.shape != (total,)):
            continue
        for piece in pieces(total, width, taken):
            if not _may_be_grouped(layer, use, piece):
                continue
            with contextlib.suppress(ValueError):  # a bias of another shape
                values = _filled(layer, axes, piece.take(matrix), bias and piece.take(bias))
                yield Candidate(values, (Claim(use, piece),), axes != layer.layouts[0])
                yield from _after_a_flatten(layer, values, Claim(use, piece))


def _may_be_grouped(layer: Kernel, use: Use, piece: Piece) -> bool:
    """A kernel with an axis of heads takes whole heads from each group, or else single alternating columns."""
    made = [layer.kernel.sizes[axis] for axis in layer.layouts[0].outputs]
    if piece.groups == 1:
        return True
    if use.settings.get("is_unmixed"):
        return False
    return len(made) == 1 or made[0] % piece.groups == 0 or piece.stop - piece.start == 1


def _after_a_flatten(layer: Kernel, values: dict[Variable, Value], claim: Claim) -> Iterator[Candidate]:
    rows = layer.kernel.sizes[0]
    for channels in layer.channels:
        if len(layer.kernel.sizes) == 2 and 1 < channels < rows and rows % channels == 0:
            yield Candidate({**values, layer.kernel: convert(ChannelsLast(channels), values[layer.kernel])}, (claim,))


def joined(layer: Kernel, uses: Sequence[Use]) -> Iterator[Candidate]:
    """A fused layer, from projections that the original keeps apart."""
    axes = layer.layouts[0]
    rows, width = axes.matrix(layer.kernel.sizes)
    plain = [use for use in uses if "weight" in use.values and use.values.keys() <= {"weight", "bias"}]
    matrices = {use: m for use in plain for m in reversed(list(_matrices(use, layer))) if known_shape(m)[0] == rows}
    orders = [*itertools.permutations(matrices, 2), *itertools.permutations(matrices, 3)]
    orders = [order for order in orders if sum(known_shape(matrices[use])[1] for use in order) == width]
    for groups in range(1, min(width, _MOST_GROUPS) + 1):
        for order in orders:
            widths = [known_shape(matrices[use])[1] for use in order]
            if any(size % groups for size in widths):
                continue
            biases = [
                _flat_bias(use) or convert(Fill(0, (size,), matrices[use].dtype))
                for use, size in zip(order, widths, strict=True)
            ]
            bias = _interleaved(biases, groups) if any("bias" in use.values for use in order) else None
            with contextlib.suppress(ValueError):
                values = _filled(layer, axes, _interleaved([matrices[use] for use in order], groups), bias)
                yield Candidate(values, tuple(map(Claim, order)))


def _interleaved(values: list[Value], groups: int) -> Value:
    if groups == 1:
        return convert(Concat(-1), *values)
    outer = known_shape(values[0])[:-1]
    whole = convert(Concat(-1), *(reshaped(v, (*outer, groups, known_shape(v)[-1] // groups)) for v in values))
    return reshaped(whole, (*outer, groups * known_shape(whole)[-1]))


def by_role(variables: Sequence[Variable], use: Use) -> Iterator[Candidate]:
    """Each variable from the parameter of its role: norms, tables, and convolutions of the unusual kinds."""
    roles = [_role_in(use, variable) for variable in variables]
    if len(variables) == 1 and roles[0] not in ("bias", "mean", "variance"):
        roles = ["weight"]
    if len(set(roles)) < len(roles) or use.values.keys().isdisjoint(roles):
        return
    options = [_for_role(variable, role, use) for variable, role in zip(variables, roles, strict=True)]
    for values in itertools.product(*options):
        yield Candidate(dict(zip(variables, values, strict=True)), (Claim(use),))


def _role_in(use: Use, variable: Variable) -> str:
    row = idioms.registered(variable)
    return role_of(row.name if row and role_of(row.name) in use.values else variable.leaf)


def _for_role(variable: Variable, role: str, use: Use) -> list[Value]:
    value, shape = use.values.get(role), variable.sizes
    if value is None:
        has_default = role == "bias" or (role == "weight" and len(shape) == 1)
        return [_zeros(variable, float(role == "weight"))] if has_default else []
    is_turned = use.has_outputs_first and use.is_convolution and len(shape) > 2
    found = idioms.fitting(("conv", "depthwise") if is_turned else ("squeezed", "per_channel"), shape, value)[:1]
    if found and role == "weight" and len(use.values) == 1:
        found += idioms.fitting(("one_plus", "minus_one"), shape, found[0])
    return list(dict.fromkeys([*idioms.as_registered(variable, value), *found]))


def for_recurrent(variables: Sequence[Variable], use: Use) -> Iterator[Candidate]:
    if values := idioms.of_cell(variables, use.values):
        absent = {v: _zeros(v) for v in variables if v.leaf == "bias" and v not in values}
        yield Candidate(values | absent, (Claim(use),))


def with_another_bias(variables: Sequence[Variable], use: Use) -> Iterator[Candidate]:
    """In a graph's loop, a GRU's two-row bias looks like a kernel for two features, or like one for two units."""
    bias = use.values.get("bias")
    if bias is None or "recurrent_kernel" not in use.values:
        return
    roles = [role for role, value in use.values.items() if value.shape == bias.shape]
    for values in itertools.islice(itertools.permutations(use.values[role] for role in roles), 1, None):
        exchanged = replace(use, values={**use.values, **dict(zip(roles, values, strict=True))})
        yield from (Candidate(candidate.values, (Claim(use),)) for candidate in by_role(variables, exchanged))


def cells_of(variables: Sequence[Variable]) -> list[list[Variable]]:
    """The variables of each recurrent cell."""
    by_layer: dict[object, list[Variable]] = {}
    for variable in variables:
        by_layer.setdefault(variable.layer, []).append(variable)
    return [own for own in by_layer.values() if any(variable.leaf == "recurrent_kernel" for variable in own)]


def for_stacked_cells(cells: list[list[Variable]], uses: Sequence[Use]) -> Iterator[Candidate]:
    """Each cell from the use at its place."""
    options = [[*for_recurrent(cell, use), *by_role(cell, use)][:1] for cell, use in zip(cells, uses, strict=False)]
    if len(options) == len(cells) and all(options):
        values = {variable: value for (option,) in options for variable, value in option.values.items()}
        yield Candidate(values, tuple(option.claims[0] for (option,) in options))
