"""Finding the entries that were stored for the same layer as a given one, such as the scales of its codes."""

import functools
from collections.abc import Iterable

from sessinit.conventions.stored_names import VALUE_SUFFIX
from sessinit.core.entries import Entry
from sessinit.core.live import Variable
from sessinit.decoding.quantisation import keras_modes
from sessinit.decoding.quantisation.codes import Codes, named_beside


def _split(entry: Entry) -> tuple[str, str]:
    """The scope, with its separator, and the leaf."""
    label = entry.label.removesuffix(VALUE_SUFFIX)
    at = max(label.rfind("/"), label.rfind(".")) + 1
    return label[:at], label[at:]


class EntriesByLayer:
    def __init__(self, entries: Iterable[Entry]) -> None:
        self._entries = entries

    @functools.cached_property
    def _by_scope(self) -> dict[str, dict[str, Entry]]:
        found: dict[str, dict[str, Entry]] = {}
        for entry in self._entries:
            scope, leaf = _split(entry)
            found.setdefault(scope, {})[leaf] = entry
        return found

    def of(self, entry: Entry) -> dict[str, Entry]:
        """The entries of its layer, by their leaves."""
        return self._by_scope.get(_split(entry)[0], {})

    def _below(self, entry: Entry, leaf: str) -> dict[str, Entry]:
        """What some libraries store under a weight's own name, or under its quantiser's."""
        ends = (".", "/", "_quantizer.", "_quantizer/")
        return {leaf + end + name: e for end in ends for name, e in self._by_scope.get(entry.label + end, {}).items()}

    def codes(self, entry: Entry, variable: Variable | None = None) -> Codes:
        """The entry with whatever scales it."""
        layer = self.of(entry)
        leaf = next((name for name, other in layer.items() if other is entry), "")
        if not leaf.isdigit():
            return Codes(entry, {**named_beside(leaf, layer), **self._below(entry, leaf)}, variable)
        if variable and variable.layer and layer.keys() == set(map(str, range(len(layer)))):
            stored = [layer[str(index)] for index in range(len(layer))]
            found = keras_modes.by_position(stored, keras_modes.float_leaves(variable.layer)) or {}
            return next((c for c in found.values() if c.entry is entry), Codes(entry, {}))._replace(variable=variable)
        return Codes(entry, {}, variable)
