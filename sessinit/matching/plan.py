"""What matching produces: a value that nothing changes afterwards."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from sessinit.core.faults import Fault
from sessinit.core.live import Holder, Optimizer, Variable
from sessinit.core.stored import Entry, Listing
from sessinit.core.value import Value
from sessinit.matching.fit import Fit
from sessinit.matching.options import Options
from sessinit.matching.pairing import Expected, Handover, Renaming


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
    is_stated: bool = False  # by a mapping or a run, so that no option about names would change it
    prefixes: tuple[str, ...] = ()
    idle_patterns: frozenset[tuple[str, str]] = frozenset()  # each with the name of its option
    warnings: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    def filled(self) -> set[Variable]:
        handed = {variable for handover in self.handovers for variable in handover.variables}
        return {assignment.variable for assignment in self.assignments} | handed

    def refused(self) -> set[Variable]:
        return {variable for fault in self.faults for variable in fault.variables}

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
