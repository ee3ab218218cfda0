"""The entries that were stored for one layer."""

import functools
import re

from sessinit.core.stored import Entry, Listing


def split(label: str) -> tuple[str, str]:
    """The scope, with its separator, and the leaf."""
    at = max(label.rfind("/"), label.rfind(".")) + 1
    return label[:at], label[at:]


class Siblings:
    def __init__(self, listing: Listing) -> None:
        self._listing = listing

    @functools.cached_property
    def _by_scope(self) -> dict[str, dict[str, Entry]]:
        found: dict[str, dict[str, Entry]] = {}
        for entry in self._listing.entries.values():
            scope, leaf = split(re.sub(r"/\.ATTRIBUTES/VARIABLE_VALUE$", "", entry.label))
            found.setdefault(scope, {})[leaf] = entry
        return found

    def of(self, entry: Entry) -> dict[str, Entry]:
        return self._by_scope.get(split(entry.label.removesuffix("/.ATTRIBUTES/VARIABLE_VALUE"))[0], {})
