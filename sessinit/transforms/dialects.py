"""Another library's names for a model's weights, which then match without any rule of the user's."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from sessinit.conventions.writers import FLAX, LIKE_TORCH, TORCH
from sessinit.core.errors import require
from sessinit.core.live import Variable
from sessinit.core.value import Value
from sessinit.transforms import factors, flax_layout, torch_layout, torch_values
from sessinit.transforms.torch_layout import Recipe

Layout = str | Mapping[str, str]


class Dialect(NamedTuple):
    """Its names are paths of attributes."""

    separator: str
    recipes: Callable[[Variable], list[Recipe]]  # which stored leaves could fill a variable, and how
    products: Callable[[Mapping[str, Value]], Iterator[tuple[str, Value]]]  # the weights that it stores as factors


PYTORCH = Dialect(".", torch_layout.recipes, factors.products)


def dialect_of(written_by: str, layout: Layout | None, has_layers: bool) -> Dialect | None:
    """`layout=` decides where it is given, and otherwise the file's writer."""
    if layout is None:
        is_torch = written_by == TORCH or (written_by == LIKE_TORCH and has_layers)
    elif isinstance(layout, Mapping):
        # Patterns mean PyTorch's layout for the variables that they leave out, unless the source is Flax's.
        is_torch = written_by != FLAX and flax_layout.KIND not in layout.values()
    else:
        is_torch = layout == torch_values.BY_LAYER
    return PYTORCH if is_torch else None


def checked_layout(layout: Layout) -> Layout:
    whole = (torch_values.BY_LAYER, torch_values.AS_STORED, flax_layout.KIND)
    if not isinstance(layout, Mapping):
        require(layout in whole, f'layout must be "torch", "tensorflow", "flax" or {{pattern: kind}}, not {layout!r}.')
        return layout
    kinds = [torch_values.BY_LAYER, flax_layout.KIND, *torch_values.KINDS]
    by_pattern = {pattern: kind or torch_values.AS_STORED for pattern, kind in layout.items()}
    for pattern, kind in by_pattern.items():
        require(
            isinstance(pattern, str) and kind in kinds,
            f"layout={{{pattern!r}: {kind!r}}}: the kinds are {kinds}.",
        )
    return by_pattern
