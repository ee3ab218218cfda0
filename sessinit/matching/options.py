"""The keyword options of a load, checked."""

import difflib
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, NamedTuple, cast

from sessinit.core.errors import SessInitError, require
from sessinit.mappings.mapping import WeightMapping, as_mapping
from sessinit.transforms.dialects import Layout, checked_layout
from sessinit.transforms.regroup import Regroup
from sessinit.transforms.steps import How, Step

Rules = Mapping[str | re.Pattern[str], str | Callable[[re.Match[str]], str]]
Rename = Rules | Callable[[str], str]
_INTERNAL = (
    "exact",
    "beyond_prefix",
    "resumes",
    "may_be_idle",
    "ignore_variables",
    "only_variables",
    "named",
)


class Identities(NamedTuple):
    ignore: frozenset[int] = frozenset()
    only: frozenset[int] = frozenset()


@dataclass(frozen=True)
class Options:
    prefix: str = ""
    ignore: tuple[str, ...] = ()
    only: tuple[str, ...] = ()
    rename: Rename | None = None
    strict: bool = False
    ignore_mismatch: bool = False
    weights_only: bool = False
    ema: bool = False
    layout: Layout | None = None
    transform: Mapping[str, How | Regroup] = field(default_factory=dict)
    mapping: WeightMapping | None = None
    progress: bool | None = None
    # The user's own objects among `ignore` and `only`, and the identities that they have in the model:
    ignore_variables: tuple[object, ...] = ()
    only_variables: tuple[object, ...] = ()
    named: Identities = field(default_factory=Identities)
    # Set by the strategies:
    exact: bool = False  # SaverRestore's rules: no reshape, no narrowing
    beyond_prefix: bool = False  # tensorpack's prefix: in a session, variables outside it go by their own names
    may_be_idle: frozenset[str] = frozenset()  # tensorpack's ignore list may name what the checkpoint lacks
    resumes: bool = False  # the source is the run's own save

    @property
    def prefix_with_slash(self) -> str:
        return self.prefix + "/" if self.prefix else ""

    def patterns(self) -> set[tuple[str, str]]:
        """Each pattern, with the name of its option."""
        layouts = self.layout if isinstance(self.layout, Mapping) else ()
        by_option = {"ignore": self.ignore, "only": self.only, "transform": self.steps, "layout": layouts}
        return {(option, pattern) for option, patterns in by_option.items() for pattern in patterns}

    @cached_property
    def regroups(self) -> dict[str, Regroup]:
        return {pattern: how for pattern, how in self.transform.items() if isinstance(how, Regroup)}

    @cached_property
    def steps(self) -> dict[str, How]:
        return {pattern: how for pattern, how in self.transform.items() if not isinstance(how, Regroup)}


def make_options(given: Mapping[str, object], exact: bool = False) -> Options:
    known = [option.name for option in fields(Options) if option.name not in _INTERNAL]
    for name in given:
        if name not in known:
            close = difflib.get_close_matches(name, known, 1)
            raise TypeError(
                f"Unknown option {name!r}. " + (f"Did you mean {close[0]!r}?" if close else f"There are: {known}.")
            )
    chosen: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    for name, normalise in _NORMALISERS.items():
        if name in chosen:
            chosen[name] = normalise(chosen[name])
    for name in chosen.keys() & {"ignore", "only"}:
        chosen[name], chosen[f"{name}_variables"] = _selection(name, chosen[name])
    if "only" in chosen:
        require(bool(chosen["only"] or chosen["only_variables"]), "only= is empty, so nothing would be loaded.")
    return Options(**chosen, exact=exact)


def _prefix(prefix: str) -> str:
    require(isinstance(prefix, str), f"prefix must be a string, not {type(prefix).__name__}.")
    return prefix.strip("/")


def _selection(option: str, given: object) -> tuple[tuple[str, ...], tuple[object, ...]]:
    """The patterns and the variables in any nesting of lists."""
    patterns, variables, items = [], [], [given]
    for item in items:
        if isinstance(item, str):
            patterns.append(item.rstrip("/."))  # "head/" is the scope "head"
        elif hasattr(item, "assign") and hasattr(item, "dtype"):
            variables.append(item)
        else:
            is_list = (
                isinstance(item, Iterable) and not isinstance(item, (bytes, Mapping)) and not hasattr(item, "dtype")
            )
            require(is_list, f"{option} takes names or globs, as strings, and variables; not {type(item).__name__}.")
            items += cast(Iterable[object], item)
    return tuple(patterns), tuple(variables)


def _rename(rename: Rename) -> Rename | None:
    if not isinstance(rename, Mapping):
        require(
            callable(rename),
            f"rename must be {{regex: replacement}} or a function, not {type(rename).__name__}.",
        )
        return rename
    for pattern, replacement in rename.items():
        try:
            require(isinstance(replacement, str) or callable(replacement), "the replacement is no string")
            re.compile(pattern).sub(replacement if isinstance(replacement, str) else "", "")
        except (re.error, TypeError, IndexError, SessInitError) as error:
            raise SessInitError(f"The rename rule {pattern!r}: {replacement!r} is not valid: {error}.") from error
    return dict(rename) or None


def _transform(transform: Mapping[str, How | Regroup]) -> dict[str, How | Regroup]:
    require(isinstance(transform, Mapping), 'transform must be {pattern: function}; "*" is every variable.')
    for pattern, how in transform.items():
        steps = how if isinstance(how, (list, tuple)) else [how]
        require(
            isinstance(pattern, str)
            and (isinstance(how, Regroup) or all(callable(s) or isinstance(s, Step) for s in steps)),
            f"transform[{pattern!r}] must be a function, a step, a list of these, or one split or join.",
        )
    return dict(transform)


_NORMALISERS: dict[str, Callable[..., object]] = {
    "prefix": _prefix,
    "rename": _rename,
    "layout": checked_layout,
    "transform": _transform,
    "mapping": as_mapping,
}
