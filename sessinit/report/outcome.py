"""What a load did, as data."""

import weakref
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any

from sessinit.core.faults import Fault
from sessinit.core.hint import Hint
from sessinit.core.warnings import WarningText
from sessinit.mappings.mapping import WeightMapping
from sessinit.report.comparison import Comparison


@dataclass(frozen=True, slots=True)
class Loaded:
    """Where one variable's value came from, and what was done to it."""

    source: str
    entry: str
    steps: tuple[str, ...] = ()
    reason: str = ""  # why it was paired with that entry: stated, name, place, order or run
    _live: "weakref.ref | list[weakref.ref] | None" = field(default=None, compare=False, repr=False)

    @classmethod
    def of(cls, variable: object, source: str, entry: str, steps: tuple[str, ...], reason: str) -> "Loaded":
        """A strategy keeps its last report, which must not keep the model alive."""
        live = list(map(weakref.ref, variable)) if isinstance(variable, list) else weakref.ref(variable)
        return cls(source, entry, steps, reason, live)

    @property
    def variable(self) -> Any:
        """The live variable, or a list of its partitions. None once the model is gone."""
        return [part() for part in self._live] if isinstance(self._live, list) else self._live and self._live()

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Loaded, (self.source, self.entry, self.steps, self.reason)  # a copy of a report holds no model


@dataclass(frozen=True)
class Resumed:
    """The save that a run goes on from. What the save does not show is None."""

    path: str
    epoch: int | None  # how many epochs are finished, which is fit's initial_epoch
    step: int | None


@dataclass(frozen=True)
class Exported:
    """What `export` did."""

    path: str
    written: list[str]
    missing: list[str]  # what the source held and the model never did
    warnings: list[WarningText]
    mapping: WeightMapping | None = None  # loads the written file again, if it was written by a mapping


@dataclass(frozen=True)
class Problem:
    """One fault of a load. `str()` gives its sentence."""

    kind: str  # such as "misfit" or "ambiguous"; docs/api.md lists them
    variable: str | None  # if it is about one
    entry: str | None  # the stored tensor that it arose from
    cause: str
    remedy: str = ""
    source: str = ""  # in a chain, the path of the source that it is about

    @classmethod
    def of(cls, fault: Fault, source: str = "") -> "Problem":
        variable = fault.variable
        entry = fault.entries[0].shown(variable.leaf if variable else "") if fault.entries else None
        return cls(
            fault.kind.name.lower(), variable.shown if variable else None, entry, fault.cause, fault.remedy, source
        )

    def __str__(self) -> str:
        text = self.cause.rstrip(".")
        if self.variable:
            text = f"{self.variable}: {text}" + (f" (from '{self.entry}')" if self.entry else "")
        if self.source and not text.startswith(f"{self.source}: "):
            text = f"{self.source}: {text}"
        return f"{text}. {self.remedy}".rstrip()


@dataclass
class SourceUse:
    path: str
    format: str
    scheme: str  # how names were matched
    variables: int = 0  # how many it had the last word on


@dataclass(repr=False)
class Outcome:
    loaded: dict[str, Loaded] = field(default_factory=dict)
    missing: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    causes: dict[str, str] = field(default_factory=dict)  # what more is known about some of the missing
    training_state: set[str] = field(default_factory=set)  # the names above that are no weights
    sources: list[SourceUse] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    warnings: list[WarningText] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    hints: list[Hint] = field(default_factory=list)
    sides: list[str] = field(default_factory=list)  # a sentence and a table, where no hint is safe
    variables: int = 0
    parameters: int = 0
    parameters_loaded: int = 0
    applied: bool = False  # False for a plan, and for a load that was refused
    comparison: Comparison | None = None  # where a port's outputs differ
    resumed: Resumed | None = None
    shown: dict[str, str] = field(default_factory=dict)  # how to print the names that hold private attributes

    def add_faults(self, faults: Iterable[Fault], source: str = "") -> None:
        listed = list(faults)
        self.problems += dict.fromkeys(Problem.of(fault, source) for fault in listed)
        self.comparison = next((f.evidence for f in listed if isinstance(f.evidence, Comparison)), self.comparison)

    @property
    def faults(self) -> list[str]:
        return list(dict.fromkeys(map(str, self.problems)))

    @property
    def ok(self) -> bool:
        """Whether there is no fault. Missing and unused names are faults only under `strict`."""
        return not self.problems

    def to_dict(self) -> dict[str, Any]:
        """Everything, in types that JSON holds."""
        fields = {name: value for name, value in vars(self).items() if name != "shown" and not name.startswith("_")}
        return {
            "ok": self.ok,
            **{name: value.copy() if hasattr(value, "copy") else value for name, value in fields.items()},
            "loaded": {
                name: {"source": item.source, "entry": item.entry, "steps": list(item.steps), "reason": item.reason}
                for name, item in self.loaded.items()
            },
            "training_state": sorted(self.training_state),
            "sources": [asdict(source) for source in self.sources],
            "faults": self.faults,
            "problems": [asdict(problem) for problem in self.problems],
            "comparison": self.comparison and self.comparison.to_dict(),
            "resumed": self.resumed and asdict(self.resumed),
            "hints": [str(hint) for hint in self.hints],
        }
