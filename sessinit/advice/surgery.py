"""The step that keeps a pretrained value whose shape has changed in a usual way."""

import math
import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

from sessinit.conventions.leaf_names import spellings_of
from sessinit.core.entries import Shape
from sessinit.core.live import Model, Variable
from sessinit.transforms import steps

_MOST_IMAGE_CHANNELS = 4
_TABLE = re.compile(r"embed|(?<![a-z])(pos|wte|wpe|table)", re.IGNORECASE)
_POSITIONS = re.compile(r"(?<![a-z])pos", re.IGNORECASE)
_KEEP_ROWS = "keep the table's rows, if they mean the same tokens (remap_vocabulary serves another order)"


class Surgery(NamedTuple):
    step: steps.Step
    effect: str


def _surgery(effect: str, make: Callable[..., steps.Step], *arguments: int) -> Surgery:
    step = make(*arguments)
    step.code = f"transforms.{make.__name__}({', '.join(map(str, arguments))})"
    return Surgery(step, effect)


def for_flatten(channels: int) -> Surgery:
    return _surgery("reorder what follows the Flatten", steps.flatten_to_channels_last, channels)


def for_shapes(stored: Mapping[Variable, Shape], model: Model) -> dict[Variable, Surgery]:
    """A head that has grown just as a vocabulary has scores its tokens, so it keeps its values too."""
    found = {variable: step for variable, shape in stored.items() if (step := _for_shape(variable, shape, model))}
    tables = [v for v, step in found.items() if step.effect == _KEEP_ROWS and not _POSITIONS.search(v.shown)]
    growths: dict[Shape, Surgery] = {(stored[table][-2], table.sizes[-2]): found[table] for table in tables}
    for variable, shape in stored.items():
        if shape[:-1] == variable.sizes[:-1] and (step := growths.get((*shape[-1:], *variable.sizes[-1:]))):
            found[variable] = step
    return found


def _for_shape(variable: Variable, stored: Shape, model: Model) -> Surgery | None:
    wanted = variable.sizes
    changed = [axis - len(wanted) for axis, (old, new) in enumerate(zip(stored, wanted, strict=False)) if old != new]
    if len(stored) != len(wanted) or changed != [-2]:
        return None
    is_kernel = variable.leaf in spellings_of("W")
    if (
        is_kernel
        and len(wanted) > 2
        and min(stored[-2], wanted[-2]) <= _MOST_IMAGE_CHANNELS
        and _is_convolution(variable)
    ):
        return _surgery("keep the first convolution for other input channels", steps.adapt_input_channels)
    if variable.leaf == "kernel" or not _TABLE.search(variable.shown) or math.prod(wanted[:-2]) > 1:
        return None
    return _for_table(variable, stored[-2], wanted[-2], model)


def _for_table(variable: Variable, old: int, new: int, model: Model) -> Surgery | None:
    """`old` and `new` count its rows."""
    if _POSITIONS.search(variable.shown) and any(len(weight.sizes) == 4 for weight in model.weights()):
        tokens = [count for count in range(3) if all(_is_square(size - count) for size in (old, new))]
        effect = "resize the position grid, if it is square"
        return _surgery(effect, steps.resize_position_grid, tokens[0]) if len(tokens) == 1 else None
    return _surgery(_KEEP_ROWS, steps.overlap) if new > old or _POSITIONS.search(variable.shown) else None


def _is_convolution(variable: Variable) -> bool:
    kind = variable.layer.kind if variable.layer else "conv"
    return "conv" in kind and not re.search("depthwise|transpose", kind)


def _is_square(number: int) -> bool:
    return number > 1 and math.isqrt(number) ** 2 == number
