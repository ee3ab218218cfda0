"""Matching names against the names and globs that the options give."""

import fnmatch
import functools
import re
from collections.abc import Iterable

from sessinit.core.roles import bare

_WILDCARD = re.compile(r"[*?[]")
_SEPARATOR = re.compile(r"[/.]")


def is_glob(pattern: str) -> bool:
    return bool(_WILDCARD.search(pattern))


class ByStart:
    """Numbers patterns by the plain text that they start with, so that a name is not tried against thousands."""

    def __init__(self, starts: Iterable[str]) -> None:
        self._numbers: dict[str, list[int]] = {}
        for number, start in enumerate(starts):
            self._numbers.setdefault(start, []).append(number)
        self._lengths = set(map(len, self._numbers))

    def candidates(self, name: str) -> list[int]:
        return sorted(number for length in self._lengths for number in self._numbers.get(name[:length], ()))


class Patterns:
    def __init__(self, patterns: Iterable[str]) -> None:
        self.all = list(patterns)
        self._exact: dict[str, list[int]] = {}
        for number, pattern in enumerate(self.all):
            self._exact.setdefault(bare(pattern), []).append(number)
        self._globs = [(number, bare(pattern)) for number, pattern in enumerate(self.all) if is_glob(pattern)]
        self._index = ByStart(_WILDCARD.split(glob)[0] for _, glob in self._globs)
        self._compiled = functools.cache(lambda glob: re.compile(fnmatch.translate(glob)))

    def __bool__(self) -> bool:
        return bool(self.all)

    def matching(self, names: Iterable[str]) -> list[str]:
        """The patterns that any of the names answers to, in the order given."""
        if not self.all:
            return []
        found: set[int] = set()
        for name in set(names):
            found.update(self._exact.get(name, ()))
            for candidate in self._index.candidates(name):
                number, glob = self._globs[candidate]
                if self._compiled(glob).match(name):
                    found.add(number)
        return [self.all[number] for number in sorted(found)]


class ScopePatterns(Patterns):
    """Patterns that also cover whatever lies within a scope that they name: "head" covers head/kernel."""

    def matching(self, names: Iterable[str]) -> list[str]:
        return super().matching(scope for name in names for scope in with_scopes(name))


def with_scopes(name: str) -> list[str]:
    """The name, and each scope around it."""
    return [name, *(name[: separator.start()] for separator in _SEPARATOR.finditer(name))]
