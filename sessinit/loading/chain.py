"""What the strategies hand to the engine."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from sessinit.matching.options import Options
from sessinit.sources.source import Source


@dataclass
class FromSource:
    open: Callable[[], Source]
    options: Options


@dataclass
class Foreign:
    """Somebody's own SessionInit. It runs at its place and answers for itself."""

    name: str
    run: Callable[[Any], Any]


@dataclass
class Chain:
    links: list[FromSource | Foreign] = field(default_factory=list)
    strict: bool = False
    faults: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def extend(self, other: "Chain") -> None:
        self.links += other.links
        self.strict |= other.strict
        self.faults += other.faults
        self.warnings += other.warnings
        self.notes += other.notes
