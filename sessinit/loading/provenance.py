"""Which source of a chain gives each variable its value, and the mapping that records this."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from sessinit.core import roles
from sessinit.core.conversions import Conversion
from sessinit.core.entries import Entry, Shape
from sessinit.core.live import Model, Variable
from sessinit.core.stored import Listing
from sessinit.core.value import Value, conversions_in
from sessinit.loading.match import Plans
from sessinit.mappings.mapping import Item, Section, WeightMapping
from sessinit.matching.pairing import Handover
from sessinit.planning.plan import Assignment


def overlays_in(value: Value) -> list[Conversion]:
    """The conversions that keep a part of what the variable held before."""
    return [step for step in conversions_in(value) if step.keeps_values]


@dataclass(slots=True)
class Provenance:
    """What the source at `position` gives a variable."""

    variable: Variable
    position: int
    how: Assignment | Handover
    earlier: Provenance | None = None  # what it overrides

    @property
    def value(self) -> Value | None:
        """None if the variable's layer loads it."""
        return self.how.value if isinstance(self.how, Assignment) else None

    @property
    def entries(self) -> tuple[Entry, ...]:
        return self.how.value.entries if isinstance(self.how, Assignment) else tuple(self.how.entries.values())

    @property
    def is_whole(self) -> bool:
        """Whether all its numbers come from sources, unlike those of a table with new rows."""
        if self.value is None or all(step.only_moves() for step in overlays_in(self.value)):
            return True
        return self.earlier is not None and self.earlier.is_whole

    def item(self) -> Item:
        return Item(self.variable.name, self.variable.sizes, self.value)

    def positions(self) -> Iterator[int]:
        """Those of all sources whose numbers are in the result."""
        yield self.position
        if self.earlier and self.value and overlays_in(self.value):
            yield from self.earlier.positions()


Provenances = dict[int, Provenance]  # by the variable's identity, from the last source that has a value for it


def of(plans: Plans) -> Provenances:
    found: Provenances = {}

    def enter(variable: Variable, position: int, how: Assignment | Handover) -> None:
        earlier = found.get(variable.identity)
        if earlier and earlier.position == position:  # a source does not override itself
            earlier = earlier.earlier
        found[variable.identity] = Provenance(variable, position, how, earlier)

    for position, plan in plans.items():
        for assignment in plan.assignments:
            enter(assignment.variable, position, assignment)
        for handover in plan.handovers:
            for variable in handover.variables:
                enter(variable, position, handover)
    return found


@dataclass
class _Given:
    """The items of one source, as columns. Most reports are never asked for their mapping, and these cost less."""

    listing: Listing
    names: list[str] = field(default_factory=list)
    shapes: list[Shape] = field(default_factory=list)
    values: list[Value | None] = field(default_factory=list)

    def add(self, variable: Variable, value: Value | None) -> None:
        self.names.append(variable.name)
        self.shapes.append(variable.sizes)
        self.values.append(value)

    def section(self) -> Section:
        items, listing = list(map(Item, self.names, self.shapes, self.values)), self.listing
        return Section(items, list(listing.entries.values()), listing.aliases, listing.written_by, listing.digests)


def mapping_maker(plans: Plans, loaded: Provenances, model: Model) -> Callable[[], WeightMapping]:
    """The function holds nothing of the model."""
    given = {position: _Given(plan.listing) for position, plan in plans.items()}
    others = []
    for variable in model.variables:
        if not variable.is_tensor:
            continue
        if last := loaded.get(variable.identity):
            given[last.position].add(variable, last.value)
            if last.earlier:
                for each in _overridden(last):
                    given[each.position].add(variable, each.value)
        elif variable.role == roles.WEIGHT:
            others.append(variable.name)
    return functools.partial(_mapping, list(given.values()), others)


def _overridden(later: Provenance) -> Iterator[Provenance]:
    """What earlier sources gave. Code is left out where it has no effect, since it cannot be saved."""
    has_effect = True
    while earlier := later.earlier:
        has_effect = has_effect and later.item().keeps_values
        if has_effect or earlier.item().is_data:
            yield earlier
        later = earlier


def _mapping(sources: list[_Given], others: list[str]) -> WeightMapping:
    return WeightMapping([source.section() for source in sources], others)
