"""What matching produces: a value that nothing changes afterwards."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from sessinit.core.entries import Entry
from sessinit.core.faults import Fault
from sessinit.core.live import Holder, Model, Optimizer, Variable
from sessinit.core.stored import Averages, Listing
from sessinit.core.value import Value
from sessinit.core.warnings import WarningText
from sessinit.matching.options import Options
from sessinit.matching.pairing import Expected, Handover, Renaming
from sessinit.planning.fit import Fit


@dataclass(frozen=True, slots=True)
class Assignment:
    variable: Variable
    value: Value
    reason: str
    fit: Fit | None  # the final reshape and cast; None until a user's function has run
    twins: tuple[Value, ...] = ()  # other entries for the same variable, which must be equal
    transformed: bool = False


@dataclass(frozen=True)
class Plan:
    listing: Listing
    options: Options
    scheme: str
    assignments: tuple[Assignment, ...] = ()
    handovers: tuple[Handover, ...] = ()
    faults: tuple[Fault, ...] = ()
    skipped: tuple[Fault, ...] = ()  # those that ignore_mismatch excuses
    left_alone: Mapping[Variable, str] = field(default_factory=dict)  # on purpose, and why
    ignored: Mapping[Entry, str] = field(default_factory=dict)
    unused: tuple[Entry, ...] = ()
    waiting: Mapping[Optimizer, list[Entry]] = field(default_factory=dict)
    causes: Mapping[Variable, str] = field(default_factory=dict)
    names: Mapping[Entry, Renaming] = field(default_factory=dict)
    expected: Mapping[Holder, Expected] = field(default_factory=dict)
    wrapper: str = ""
    possible_averages: tuple[Averages, ...] = ()
    is_stated: bool = False  # by a mapping or a run, so that no option about names would change it
    prefixes: tuple[str, ...] = ()
    idle_patterns: frozenset[tuple[str, str]] = frozenset()  # each with the name of its option
    warnings: tuple[WarningText, ...] = ()
    notes: tuple[str, ...] = ()

    def filled(self) -> set[Variable]:
        filled = {assignment.variable for assignment in self.assignments}
        filled.update(variable for handover in self.handovers for variable in handover.variables)
        return filled

    def refused(self) -> set[Variable]:
        return {variable for fault in self.faults for variable in fault.variables}

    def current_name(self, entry: Entry) -> str:
        """What a further rule of `rename` would see."""
        if entry in self.names:
            return self.names[entry].after.removeprefix(self.options.prefix_with_slash)
        return entry.label.removeprefix(self.wrapper)

    def written_for(self, entry: Entry) -> set[str]:
        """The parts of the entry's name that the user's rules put there."""
        if entry not in self.names:
            return set()
        return _parts(self.current_name(entry)) - _parts(self.names[entry].before)

    def vacated(self, model: Model) -> set[Variable]:
        """The variables whose own entries the user's rules have sent elsewhere."""
        prefix = self.options.prefix_with_slash
        moved = {prefix + old for entry, (old, _) in self.names.items() if self.current_name(entry) != old}
        return (
            {variable for variable in model.variables if not moved.isdisjoint(variable.aliases())} if moved else set()
        )

    def with_faults(self, found: Iterable[Fault]) -> Plan:
        """The plan without the variables that these faults are about."""
        faults = list(found)
        if not faults:
            return self
        excused = [fault for fault in faults if fault.skippable and self.options.ignore_mismatch]
        lost = {variable for fault in faults for variable in fault.variables}
        return replace(
            self,
            assignments=tuple(a for a in self.assignments if a.variable not in lost),
            handovers=tuple(handover for handover in self.handovers if lost.isdisjoint(handover.variables)),
            faults=(*self.faults, *(f for f in faults if not (f.skippable and self.options.ignore_mismatch))),
            skipped=(*self.skipped, *excused),
        )


def _parts(name: str) -> set[str]:
    return set(name.replace(".", "/").split("/"))
