"""A chain: the sources of one load, in order, each with its options. Every strategy comes down to one."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Protocol

from sessinit.core.errors import SessInitError
from sessinit.core.faults import Fault, Kind, unreadable
from sessinit.core.live import Variable
from sessinit.core.warnings import WarningText
from sessinit.matching.options import Options
from sessinit.matching.pairing import Pairing
from sessinit.matching.request import Request
from sessinit.report.outcome import Resumed
from sessinit.report.report import Report
from sessinit.sources import registry
from sessinit.sources.source import Source


class OwnMatcher(Protocol):
    """A source that pairs by other means than its listing, as a port does by running both models."""

    def prepare(self, model: object) -> None:
        """Called before the model is listed, so that it can build the model."""

    def pair(self, request: Request) -> Pairing: ...


@dataclass(frozen=True)
class Link:
    """One source, with its options."""

    open: Callable[[], Source]
    options: Options
    matcher: OwnMatcher | None = None


@dataclass(frozen=True)
class Foreign:
    """A user's own SessionInit. It runs at its place in the chain, unchecked and unreported."""

    name: str
    run: Callable[[object], object]


@dataclass(frozen=True)
class RunFolder:
    """The run folder that a chain has looked into, and the save that it resumes from, if there is one."""

    folder: str
    save: Resumed | None = None
    is_gone: Callable[[], bool] = lambda: False  # whether that save has been rotated away
    is_own: bool = False  # whether AutoResume.fit wrote it
    cut_off: tuple[str, ...] = ()  # the paths of a first save that was never finished, which a fresh start may replace


@dataclass
class Chain:
    links: list[Link | Foreign] = field(default_factory=list)
    strict: bool = False
    faults: list[Fault] = field(default_factory=list)
    warnings: list[WarningText] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    run: RunFolder | None = None
    # Whether a failed load discards these variables, as in `build`. Their checksums can then wait for the commit.
    is_disposable: Callable[[Iterable[Variable]], bool] = lambda variables: False
    listeners: list[Callable[[Report], None]] = field(default_factory=list)

    def announce(self, report: Report) -> None:
        for listener in self.listeners:
            listener(report)

    def extend(self, other: Chain) -> None:
        self.links += other.links
        self.strict |= other.strict
        self.faults += other.faults
        self.warnings += other.warnings
        self.notes += other.notes
        self.listeners += other.listeners
        self.run = other.run if other.resumed or not self.run else self.run

    @property
    def resumed(self) -> Resumed | None:
        return self.run.save if self.run else None

    @property
    def foreign(self) -> list[str]:
        return [link.name for link in self.links if isinstance(link, Foreign)]

    @property
    def builds_the_model(self) -> bool:
        return any(isinstance(link, Link) and link.matcher for link in self.links)

    @property
    def show_progress(self) -> bool | None:
        wishes = (link.options.progress for link in self.links if isinstance(link, Link))
        return next((wish for wish in wishes if wish is not None), None)


class OpenChain:
    """A chain's sources, by their position in it. They stay open until everybody who holds them lets go."""

    def __init__(self, chain: Chain) -> None:
        self.chain = chain
        self.sources: dict[int, Source] = {}
        self.faults = list(chain.faults)
        self._holders = 1
        with contextlib.ExitStack() as cleanup:
            for position, link in enumerate(chain.links):
                try:
                    if isinstance(link, Link):
                        self.sources[position] = cleanup.enter_context(link.open())
                        if mapping := link.options.mapping:
                            names = (entry.name for section in mapping.sections for entry in section.entries)
                            registry.add_unlisted(self.sources[position], names)
                except SessInitError as error:
                    self.faults.append(unreadable(error))
            self._cleanup = cleanup.pop_all()

    def link(self, position: int) -> Link:
        link = self.chain.links[position]
        assert isinstance(link, Link)
        return link

    def prepare(self, model: object) -> None:
        for position in list(self.sources):
            try:
                if matcher := self.link(position).matcher:
                    matcher.prepare(model)
            except SessInitError as error:
                self.faults.append(Fault(Kind.MODEL, str(error)))
                del self.sources[position]

    def when_closed(self, callback: Callable[[], None]) -> None:
        self._cleanup.callback(callback)

    def hold(self) -> None:
        self._holders += 1

    def close(self) -> None:
        self._holders -= 1
        if not self._holders:
            self._cleanup.close()
