"""The entries that were stored for one layer."""

import functools
from collections.abc import Iterable

from sessinit.conventions.stored_names import VALUE_SUFFIX
from sessinit.core.entries import Entry
from sessinit.core.live import Variable
from sessinit.decoding import keras_modes
from sessinit.decoding.codes import Codes, named_beside


def split(label: str) -> tuple[str, str]:
    """The scope, with its separator, and the leaf."""
    at = max(label.rfind("/"), label.rfind(".")) + 1
    return label[:at], label[at:]


class Siblings:
    def __init__(self, entries: Iterable[Entry]) -> None:
        self._entries = entries

    @functools.cached_property
    def _by_scope(self) -> dict[str, dict[str, Entry]]:
        found: dict[str, dict[str, Entry]] = {}
        for entry in self._entries:
            scope, leaf = split(entry.label.removesuffix(VALUE_SUFFIX))
            found.setdefault(scope, {})[leaf] = entry
        return found

    def of(self, entry: Entry) -> dict[str, Entry]:
        return self._by_scope.get(split(entry.label.removesuffix(VALUE_SUFFIX))[0], {})

    def _below(self, entry: Entry, leaf: str) -> dict[str, Entry]:
        """What some libraries store under a weight's own name, or under its quantiser's."""
        ends = (".", "/", "_quantizer.", "_quantizer/")
        return {leaf + end + name: e for end in ends for name, e in self._by_scope.get(entry.label + end, {}).items()}

    def codes(self, entry: Entry, variable: Variable | None = None) -> Codes:
        """The entry with whatever scales it."""
        siblings = self.of(entry)
        leaf = next((name for name, other in siblings.items() if other is entry), "")
        if not leaf.isdigit():
            return Codes(entry, {**named_beside(leaf, siblings), **self._below(entry, leaf)}, variable)
        if variable and variable.layer and siblings.keys() == set(map(str, range(len(siblings)))):
            stored = [siblings[str(index)] for index in range(len(siblings))]
            found = keras_modes.by_position(stored, keras_modes.float_leaves(variable.layer)) or {}
            return next((c for c in found.values() if c.entry is entry), Codes(entry, {}))._replace(variable=variable)
        return Codes(entry, {}, variable)
