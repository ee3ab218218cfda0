"""What a matcher is asked, and what it answers."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from sessinit.conventions.stored_names import VALUE_SUFFIX
from sessinit.core import roles
from sessinit.core.entries import Entry
from sessinit.core.faults import Fault
from sessinit.core.live import Holder, Loader, Model, Optimizer, Variable
from sessinit.core.stored import Averages, Listing
from sessinit.core.value import Value
from sessinit.core.warnings import WarningText
from sessinit.matching.options import Options
from sessinit.matching.patterns import ScopePatterns
from sessinit.transforms.dialects import Recipe, dialect_of

# The reasons for a pair.
STATED, NAME, PLACE, ORDER, RUN = "stated", "name", "place", "order", "run"


class Only:
    """What `only` takes. A pattern means the model's names if it hits any of them, and otherwise the stored ones."""

    def __init__(self, options: Options, model: Model) -> None:
        patterns = ScopePatterns(options.only)
        hits = {variable: patterns.matching(variable.aliases()) for variable in model.variables}
        self._variables = {v for v, found in hits.items() if found or v.identity in options.named.only}
        self.named = frozenset(self._variables)
        for steps in model.steps:  # a step belongs to its moments, as they do to their weights
            if steps.moments and all(map(self.takes, steps.moments)):
                self._variables.update(steps.counters)
        self.hit = {pattern for found in hits.values() for pattern in found}
        self.stored = ScopePatterns(pattern for pattern in options.only if pattern not in self.hit)

    def takes(self, variable: Variable) -> bool:
        return variable in self._variables or not self._variables.isdisjoint(variable.follows)


class Request:
    """The two listings and the options."""

    def __init__(self, listing: Listing, model: Model, options: Options, partial: bool = False) -> None:
        self.listing, self.model, self.options = listing, model, options
        self.partial = partial  # the model is still being built
        self.ignore = ScopePatterns(options.ignore)
        self.only = Only(options, model) if options.only or options.only_variables else None
        self.selects = bool(self.ignore or self.only or options.named.ignore)  # whether anything is left out
        self.wrapper = ""  # what a pattern may leave out at the start of a stored name
        self.dialect = dialect_of(listing.written_by, options.layout, bool(model.layer_kinds))

    def with_slashes(self, name: str) -> str:
        return name.replace(self.dialect.separator, "/") if self.dialect else name

    @property
    def reaches_beyond_prefix(self) -> bool:
        return bool(self.options.prefix) and self.options.beyond_prefix and self.model.is_session

    def within(self, wrapper: str) -> Request:
        inner = copy.copy(self)
        inner.wrapper = wrapper
        return inner

    def ignores(self, item: Value | Variable) -> bool:
        """Whether `ignore` or `only` leaves it out, as it is stored or as the model has it."""
        if not self.selects:
            return False
        if isinstance(item, Variable):
            is_outside = self.only is not None and not self.only.stored and not self.only.takes(item)
            return (
                is_outside or item.identity in self.options.named.ignore or bool(self.ignore.matching(item.aliases()))
            )
        return any(self.ignore.matching(stored_names(entry, self.wrapper)) for entry in item.entries)


def stored_names(entry: Entry, wrapper: str = "") -> list[str]:
    key = roles.bare(entry.name)
    names = [entry.label, key, key.removesuffix(VALUE_SUFFIX)]
    if entry.variable_name:
        names.append(entry.variable_name)
    if entry.leaf:
        names.append(entry.shown())
    return [*names, *(name.removeprefix(wrapper) for name in names)] if wrapper else names


class Renaming(NamedTuple):
    """What an entry is called without its wrapper, and what the options made of that."""

    before: str
    after: str


@dataclass(frozen=True, slots=True)
class Pair:
    variable: Variable
    value: Value
    reason: str
    recipe: Recipe | None = None  # how the dialect's layout becomes the variable's
    partners: tuple[Value, ...] = ()  # what else the recipe takes
    names: tuple[str, ...] = ()  # what the values were called, if split or join named them
    # For a quantised layer's variable: the pair as a float layer would have it, and the way on from that weight.
    in_floats: Pair | None = None
    encode: Callable[[Value], Value | Fault] | None = None


@dataclass(frozen=True)
class Handover:
    """Stored values for an object that loads them itself."""

    loader: Loader
    entries: dict[str, Entry]
    variables: tuple[Variable, ...]
    reason: str
    spare: tuple[Variable, ...] = ()  # its variables that must stay as they are
    skippable: bool = True  # by ignore_mismatch. A vocabulary is not: without it the other values are wrong.


class Expected(NamedTuple):
    """The saved object that an unbuilt module has met, and a way to pair the two once it is built."""

    entries: list[Entry]
    pair: Callable[[Request], Pairing]


@dataclass
class Pairing:
    """One matcher's answer."""

    scheme: str
    pairs: list[Pair] = field(default_factory=list)
    handovers: list[Handover] = field(default_factory=list)
    doubts: list[Fault] = field(default_factory=list)  # where there are two answers; ignore= settles them
    faults: list[Fault] = field(default_factory=list)
    warnings: list[WarningText] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    causes: dict[Variable, str] = field(default_factory=dict)  # why a variable found nothing
    waiting: dict[Optimizer, list[Entry]] = field(default_factory=dict)  # for slots that do not exist yet
    names: dict[Entry, Renaming] = field(default_factory=dict)  # where they are not the labels
    averages: Averages = field(default_factory=dict)  # those that only the model's order shows
    owners: dict[Entry, Entry] | None = None  # where names show it: each stored slot's weight
    may_hold_averages: bool = False
    possible_averages: list[Averages] = field(default_factory=list)  # by their shapes; the values must decide
    expected: dict[Holder, Expected] = field(default_factory=dict)
    wrapper: str = ""  # what stands before every label that matched
    prefixes: list[str] = field(default_factory=list)  # places in the model where the file would fit better
    interpreted: bool = False  # its values are already what the layers expect
    final: bool = False  # no later matcher may add to it

    def weights(self) -> set[Variable]:
        found = [pair.variable for pair in self.pairs] + [v for handover in self.handovers for v in handover.variables]
        return {variable for variable in found if variable.role == roles.WEIGHT and not variable.optional}

    def names_of(self, entry: Entry) -> list[str]:
        """What an entry answers to before the options rename it."""
        names = stored_names(entry, self.wrapper)
        return [*names, self.names[entry].before] if entry in self.names else names

    def exchange(self, found: dict[Variable, Pair | None]) -> None:
        """Give each of these variables this pair, or none."""
        self.pairs = [pair for pair in self.pairs if pair.variable not in found] + list(filter(None, found.values()))

    def in_doubt(self) -> float:
        """How many weights the doubts cover, counting each doubt as a little less than the pairs it might be."""
        return sum(min(len(doubt.affects), len(doubt.entries)) - 0.5 for doubt in self.doubts)

    def contradicts(self, other: Pairing) -> list[Variable]:
        """The variables to which the two give different entries, or whose entry by order the other gives away."""
        theirs: dict[Variable, set[tuple[Entry, ...]]] = {}
        for pair in other.pairs:
            theirs.setdefault(pair.variable, set()).add(pair.value.entries)
        shared = [pair for pair in self.pairs if pair.variable in theirs]
        agreed = {pair.variable for pair in shared if pair.value.entries in theirs[pair.variable]}
        taken = {entries for given in theirs.values() for entries in given}
        shared += [pair for pair in self.pairs if pair.reason == ORDER and pair.value.entries in taken]
        return list(dict.fromkeys(pair.variable for pair in shared if pair.variable not in agreed))
