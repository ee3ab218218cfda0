"""Names and globs."""

import fnmatch
import functools
import operator
import re
from collections.abc import Callable, Iterable

from sessinit.core import literals
from sessinit.core.roles import bare

_SEPARATOR = re.compile(r"[/.]")


def is_glob(pattern: str) -> bool:
    return bool(re.search(r"[*?[]", pattern))


class Patterns:
    def __init__(self, patterns: Iterable[str]) -> None:
        self.all = list(patterns)
        self._exact: dict[str, list[int]] = {}
        for number, pattern in enumerate(self.all):
            self._exact.setdefault(bare(pattern), []).append(number)
        self._globs = [number for number, pattern in enumerate(self.all) if is_glob(pattern)]
        self._index = literals.Index([literals.in_glob(bare(self.all[number])) for number in self._globs])
        self._compiled = functools.cache(_compile)

    def __bool__(self) -> bool:
        return bool(self.all)

    def matching(self, names: Iterable[str]) -> list[str]:
        """The patterns that any of the names answers to, in the order given."""
        found: set[int] = set()
        if self.all:
            for name in set(names):
                found.update(self._exact.get(name, ()))
                globs = (self._globs[candidate] for candidate in self._index.candidates(name))
                found.update(number for number in globs if self._compiled(self.all[number])(name))
        return [self.all[number] for number in sorted(found)]


class ScopePatterns(Patterns):
    """Patterns that also cover whatever lies within a scope that they name: "head" covers head/kernel."""

    def matching(self, names: Iterable[str]) -> list[str]:
        if not self.all:
            return []
        return super().matching(scope for name in names for scope in with_scopes(name))


def with_scopes(name: str) -> list[str]:
    """The name, and each scope around it."""
    return [name, *(name[: separator.start()] for separator in _SEPARATOR.finditer(name))]


def _compile(glob: str) -> Callable[[str], object]:
    if re.fullmatch(r"[^*?[]*\*", glob):  # most are prefixes, which need no expression
        return operator.methodcaller("startswith", glob[:-1])
    return re.compile(fnmatch.translate(bare(glob))).match
