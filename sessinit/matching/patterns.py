"""Matching names against the names and globs that the options give."""

import fnmatch
import functools
import re
from collections.abc import Callable, Iterable
from typing import TypeVar

from sessinit.core.roles import bare

_WILDCARD = re.compile(r"[*?[]")
_SEPARATOR = re.compile(r"[/.]")

Named = TypeVar("Named")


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


class _Glob:
    def __init__(self, number: int, text: str) -> None:
        self.number, self._text = number, text
        self.start = _WILDCARD.split(text)[0]
        self.longest_text = max(_WILDCARD.split(text.partition("[")[0]), key=len)  # which every match holds

    def matches(self, name: str) -> bool:
        if self._text == self.start + "*":  # the usual kind needs no expression
            return name.startswith(self.start)
        return bool(self._expression.match(name))

    @functools.cached_property
    def _expression(self) -> re.Pattern[str]:
        return re.compile(fnmatch.translate(self._text))


class Patterns:
    def __init__(self, patterns: Iterable[str]) -> None:
        self.all = list(patterns)
        self._exact: dict[str, list[int]] = {}
        for number, pattern in enumerate(self.all):
            self._exact.setdefault(bare(pattern), []).append(number)
        globs = [_Glob(number, bare(pattern)) for number, pattern in enumerate(self.all) if is_glob(pattern)]
        self._with_a_start = [glob for glob in globs if glob.start]
        self._index = ByStart(glob.start for glob in self._with_a_start)
        self._others = [glob for glob in globs if not glob.start]

    def __bool__(self) -> bool:
        return bool(self.all)

    def matching(self, names: Iterable[str]) -> list[str]:
        """The patterns that any of the names answers to, in the order given."""
        if not self.all:
            return []
        found: set[int] = set()
        for name in set(names):
            found.update(self._exact.get(name, ()))
            globs = [glob for glob in self._others if glob.longest_text in name]
            globs += [self._with_a_start[number] for number in self._index.candidates(name)]
            found.update(glob.number for glob in globs if glob.matches(name))
        return [self.all[number] for number in sorted(found)]

    def hits(self, things: Iterable[Named], names_of: Callable[[Named], list[str]]) -> dict[Named, list[str]]:
        """Those that answer to any pattern, each with its patterns."""
        return {thing: patterns for thing in things if (patterns := self.matching(names_of(thing)))}


class ScopePatterns(Patterns):
    """Patterns that also cover whatever lies within a scope that they name: "head" covers head/kernel."""

    def matching(self, names: Iterable[str]) -> list[str]:
        return super().matching(scope for name in set(names) for scope in with_scopes(name))


def with_scopes(name: str) -> list[str]:
    """The name, and each scope around it."""
    return [name, *(name[: separator.start()] for separator in _SEPARATOR.finditer(name))]
