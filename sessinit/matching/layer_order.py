"""Pairing saved layers with live ones: by the names that people chose, else by order where that is safe."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from sessinit.core.errors import some
from sessinit.core.layer_names import split_counter
from sessinit.core.live import Variable
from sessinit.matching.plan import Doubt


@dataclass(eq=False)
class Layer:
    """A saved or a live layer, as far as pairing cares."""

    node: Any
    label: str
    name: str = ""  # "" where the file does not say
    kind: str = ""
    chosen: bool = False  # the name is somebody's choice, not Keras's
    name_is_guess: bool = False  # good enough to pair by, not to keep layers apart by
    shapes: list[tuple] = field(default_factory=list)
    ignored: bool = False
    unbuilt: bool = False
    variables: list[Variable] = field(default_factory=list)
    entries: list[str] = field(default_factory=list)


@dataclass
class Alignment:
    pairs: list[tuple[Layer, Layer]] = field(default_factory=list)
    doubts: list[Doubt] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def doubt(self, saved: Sequence[Layer], live: Sequence[Layer], cause: str) -> None:
        message = (
            f"cannot tell which of the saved layers ({some(s.label for s in saved)}) belong to the model's "
            f"({some(m.label for m in live)}): {cause}. Give the layers the same names on both sides, rename= the "
            "saved ones to the model's, or ignore= those that have no counterpart."
        )
        variables = [variable for layer in live for variable in layer.variables]
        self.doubts.append(Doubt(message, variables, [entry for layer in saved for entry in layer.entries]))


def plain(name: str) -> str:
    return name.replace("/", "_")  # Keras 3 forbids the slash, and its own models have "_" there


def align(saved: list[Layer], live: list[Layer], names_bind: bool, by_creation: bool) -> Alignment:
    """`names_bind`: layers with different chosen names never pair, even when no name at all agrees.

    `by_creation`: the lists' own order says little, so Keras's counters decide where both sides have them.
    """
    result = Alignment()
    by_name = {plain(layer.name): layer for layer in saved if layer.name}
    result.pairs = [(by_name.pop(plain(m.name)), m) for m in live if m.chosen and plain(m.name) in by_name]
    taken = {layer for pair in result.pairs for layer in pair}
    saved, live = [s for s in saved if s not in taken], [m for m in live if m not in taken]
    named = [layer for layer in saved if layer.chosen]
    same_build = len(saved) == len(live) and not (names_bind and any(layer.chosen for layer in live))
    if result.pairs or (named and not same_build):
        saved = [layer for layer in saved if not layer.chosen]
        if all(layer.name and not layer.name_is_guess for layer in saved):
            live = [layer for layer in live if not layer.chosen]
    elif named:
        result.warnings.append(
            f"No layer name agrees, so the saved layers {some(s.label for s in saved)} were paired by position with "
            f"{some(m.label for m in live)}."
        )
    if len(saved) == len(live) and all(s.kind in ("", m.kind) for s, m in zip(saved, live, strict=True)):
        saved = [replace(s, kind=m.kind) for s, m in zip(saved, live, strict=True)]
    kinds = {layer.kind for layer in saved}
    for kind in sorted(kinds):
        alike = [m for m in live if m.kind == kind or (not kind and m.kind not in kinds)]
        stored = [s for s in saved if s.kind == kind]
        if by_creation and (first := _creation_order(stored)) and (second := _creation_order(alike)):
            stored, alike = [stored[index] for index in first], [alike[index] for index in second]
        in_order(stored, alike, result)
    return result


def in_order(saved: list[Layer], live: list[Layer], result: Alignment, renumbered: bool = False) -> None:
    """Pair layers of one kind. `renumbered`: both lists are already in order of creation."""
    if len(saved) != len(live):
        saved, live = [s for s in saved if not s.ignored], [m for m in live if not m.ignored]
    if not saved or not live:
        return
    if len(saved) == len(live):
        if renumbered or _creation_order(saved) in (None, _creation_order(live)) or not _creation_order(live):
            result.pairs += zip(saved, live, strict=True)
        elif {s.name for s in saved} == {m.name for m in live}:
            result.pairs += zip(sorted(saved, key=lambda s: s.name), sorted(live, key=lambda m: m.name), strict=True)
        elif all(s.shapes == m.shapes for s, m in zip(saved, live, strict=True)) and _all_differ(saved):
            result.pairs += zip(saved, live, strict=True)
        else:
            result.doubt(saved, live, "they are used in another order than they were created in, on one side only")
    elif any(layer.unbuilt for layer in live):
        # The count is not final. The caller checks this guess again once the model is built.
        result.pairs += zip(saved, [layer for layer in live if layer.variables], strict=False)
    elif pairs := _only_embedding(saved, live):
        result.pairs += pairs
    else:
        result.doubt(saved, live, f"there are {len(saved)} and {len(live)}, and neither names nor shapes decide")


def _creation_order(layers: list[Layer]) -> list[int] | None:
    if not all(layer.name and not layer.chosen and not layer.name_is_guess for layer in layers):
        return None
    return sorted(range(len(layers)), key=lambda index: split_counter(layers[index].name)[1])


def _all_differ(layers: list[Layer]) -> bool:
    return len({tuple(layer.shapes) for layer in layers}) == len(layers)


def _only_embedding(saved: list[Layer], live: list[Layer]) -> list[tuple[Layer, Layer]]:
    """The pairs, if the shorter list fits into the longer by shapes, in order, in exactly one way."""
    short, long = sorted((saved, live), key=len)

    def greedy(wanted: list[Layer], offered: list[Layer]) -> list[Layer | None]:
        rest = iter(offered)
        return [next((other for other in rest if other.shapes == layer.shapes), None) for layer in wanted]

    earliest = greedy(short, long)
    if None in earliest or earliest != greedy(short[::-1], long[::-1])[::-1]:
        return []
    return [(a, b) if short is saved else (b, a) for a, b in zip(short, earliest, strict=True) if b]
