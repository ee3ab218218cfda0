"""Names and globs."""

import fnmatch
import re
from collections.abc import Iterable

from sessinit.core.roles import bare


class Patterns:
    """A set of patterns that remembers which of them have hit something."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self.all = list(patterns)
        self.hit: set[str] = set()
        self._exact: dict[str, list[str]] = {}
        for pattern in self.all:
            self._exact.setdefault(bare(pattern), []).append(pattern)
        self._globs = [(p, re.compile(fnmatch.translate(bare(p))).match) for p in self.all if re.search(r"[*?[]", p)]
        self._order = {pattern: position for position, pattern in enumerate(self.all)}

    def __bool__(self) -> bool:
        return bool(self.all)

    def matching(self, names: list[str]) -> list[str]:
        """The patterns that any of the names answers to, in the order given."""
        found = {pattern for name in names for pattern in self._exact.get(name, ())}
        found.update(pattern for pattern, match in self._globs if any(map(match, names)))
        self.hit |= found
        return sorted(found, key=self._order.__getitem__)

    def idle(self) -> list[str]:
        return [pattern for pattern in self.all if pattern not in self.hit]
