"""What a matcher answers: the pairs of a variable and a stored value, and the doubts and faults beside them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from sessinit.conventions.stored_names import stored_names
from sessinit.core import roles
from sessinit.core.entries import Entry
from sessinit.core.faults import Fault
from sessinit.core.live import Holder, Loader, Optimizer, Variable
from sessinit.core.stored import Averages
from sessinit.core.value import Value
from sessinit.core.warnings import WarningText
from sessinit.matching.request import Request
from sessinit.transforms.dialects import Recipe

# The reasons for a pair.
STATED, NAME, PLACE, ORDER, RUN = "stated", "name", "place", "order", "run"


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
    has_channels_first: bool = False  # its kernels show that its images had them first, as in Keras 1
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
