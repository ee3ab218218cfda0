"""What a load did, as data."""

from dataclasses import asdict, dataclass, field
from typing import Any

from sessinit.core.hint import Hint


@dataclass(frozen=True, slots=True)
class Loaded:
    """Where one variable's value came from, and what was done to it."""

    source: str
    entry: str
    steps: tuple[str, ...] = ()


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
    faults: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    hints: list[Hint] = field(default_factory=list)
    variables: int = 0
    parameters: int = 0
    parameters_loaded: int = 0
    applied: bool = False  # False for a plan, and for a load that was refused

    @property
    def ok(self) -> bool:
        """Whether there is no fault. Missing and unused names are faults only under `strict`."""
        return not self.faults

    def to_dict(self) -> dict[str, Any]:
        """Everything, in types that JSON holds."""
        return {
            "ok": self.ok,
            **{name: value.copy() if hasattr(value, "copy") else value for name, value in vars(self).items()},
            "loaded": {
                name: {"source": item.source, "entry": item.entry, "steps": list(item.steps)}
                for name, item in self.loaded.items()
            },
            "training_state": sorted(self.training_state),
            "sources": [asdict(source) for source in self.sources],
            "hints": [str(hint) for hint in self.hints],
        }
