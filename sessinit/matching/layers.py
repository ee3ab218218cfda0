"""Describing saved and live objects as layers to be paired."""

import functools

from sessinit.core import roles
from sessinit.core.layer_names import automatic_kind
from sessinit.core.live import Live, Variable
from sessinit.core.stored import Saved
from sessinit.matching.layer_order import Layer
from sessinit.matching.plan import Context


class Layers:
    """Remembers what lies below each node, since the search for the model's place asks again and again."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self._entries: dict[Saved, list[str]] = {}
        self._below = functools.cache(_below)
        self._live: dict[Live, Layer] = {}

    def entries_under(self, node: Saved, parent: Saved | None = None) -> list[str]:
        if node not in self._entries:
            below = [inner for _, inner in node.descend(lambda child: child is not parent)]
            names = [inner.entry for inner in below if inner.entry]
            self._entries[node] = names + [name for inner in below for name in inner.state.values()]
        return self._entries[node]

    def weights_under(self, node: Saved, parent: Saved | None = None) -> list[str]:
        entries = self.context.listing.entries
        return [name for name in self.entries_under(node, parent) if entries[name].role == roles.WEIGHT]

    def saved(self, label: str, node: Saved, parent: Saved, live_kinds: set[str]) -> Layer:
        automatic = automatic_kind(node.name, {node.kind} if node.kind else live_kinds)
        chosen = bool(node.name) and (not automatic or node.kind not in ("", automatic))
        layer = self.of_entries(
            node,
            label,
            [n for n in self.weights_under(node, parent) if n.endswith("VALUE") or ".ATTRIBUTES" not in n],
        )
        layer.name, layer.kind, layer.chosen = node.name, node.kind or automatic, chosen
        if node.name_is_guess and not node.kind:
            layer.chosen, layer.kind = False, automatic if automatic in live_kinds else ""
            layer.name_is_guess = True
        return layer

    def of_entries(self, node: object, label: str, entries: list[str]) -> Layer:
        shapes = sorted(self.context.listing.entries[name].shape for name in entries)
        ignored = bool(entries) and all(map(self.context.ignores_entry, entries))
        return Layer(node, label, shapes=shapes, ignored=ignored, entries=entries)

    def live_weights(self, node: Live) -> list[Variable]:
        found = [v for inner in self._below(node) for v in variables_of(inner) if v.role == roles.WEIGHT and v.parts]
        return list(dict.fromkeys(found))

    def live(self, node: Live) -> Layer:
        if node not in self._live:
            layer = self.of_variables(node, node.name or node.kind, self.live_weights(node))
            layer.name, layer.kind = node.name, node.kind
            layer.chosen = bool(node.name) and automatic_kind(node.name, (node.kind,)) != node.kind
            layer.unbuilt = self.context.partial and any(inner.unbuilt for inner in self._below(node))
            self._live[node] = layer
        return self._live[node]

    def of_variables(self, node: object, label: str, variables: list[Variable]) -> Layer:
        shapes = sorted(tuple(size or 0 for size in variable.shape or ()) for variable in variables)
        ignored = bool(variables) and all(map(self.context.ignores_variable, variables))
        return Layer(node, label, shapes=shapes, ignored=ignored, variables=variables)


def variables_of(node: Live) -> list[Variable]:
    return [node.variable] if node.variable else node.own


def _below(node: Live) -> list[Live]:
    return [inner for _, inner in node.descend() if not inner.is_optimizer]
