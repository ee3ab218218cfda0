"""Choosing the newest save that is whole."""

import contextlib
import os
import time
from collections.abc import Iterable
from dataclasses import dataclass, field

from sessinit.core import roles
from sessinit.core.errors import SessInitError, file_error, some
from sessinit.core.stored import Structure
from sessinit.core.warnings import Warn, WarningText
from sessinit.loading import check
from sessinit.resuming import names, progress
from sessinit.resuming.folder import Contents, list_saves
from sessinit.resuming.names import Name
from sessinit.sources import files, registry
from sessinit.sources.locate import Location, locate
from sessinit.sources.source import Source

_OPENED = 6  # of the newest by name, and as many of the newest by time, are asked for their step
_TRIES = 4
_SETTLED_SECONDS = 2


@dataclass(eq=False)
class Save:
    name: Name
    location: Location
    source: Source  # open, and handed on to the load so that its checksums count as checked
    step: int | None

    @property
    def is_checkpoint(self) -> bool:
        return self.location.format in registry.TENSORFLOW_CHECKPOINTS

    @property
    def is_atomic(self) -> bool:
        """Keras closes its file when a save is interrupted, which leaves a sound file that lacks some layers."""
        return self.source.structure not in (Structure.KERAS_GROUPS, Structure.KERAS_NAMES)

    @property
    def is_gone(self) -> bool:
        return not all(files.is_file(file.path) for file in self.source.files)


@dataclass
class Choice:
    save: Save | None = None
    warnings: list[WarningText] = field(default_factory=list)


def newest_whole(folder: str, pattern: str | None) -> Choice:
    """The caller closes the save's source."""
    for tries_left in reversed(range(_TRIES)):
        contents = list_saves(folder, pattern)
        with contextlib.closing(_Chooser(folder, contents)) as chooser:
            choice = chooser.choose()
        # A save that was rotated away meanwhile has a successor.
        if not tries_left or not chooser.faults or list_saves(folder, pattern).series == contents.series:
            break
        if choice.save:
            choice.save.source.close()
    if chooser.faults and not choice.save and not chooser.only_the_first_was_cut_off():
        listed = "".join(f"\n  - {fault}" for fault in list(chooser.faults.values())[:8])
        raise SessInitError(
            f"{folder}: every checkpoint of this run is damaged, unreadable or still being written:{listed}\n"
            "Try again once nothing writes there and the files can be read, or restore one from a backup."
        )
    return choice


class _Chooser:
    def __init__(self, folder: str, contents: Contents) -> None:
        self._folder, self._contents = folder, contents
        self._by_name = sorted(contents.series, key=lambda name: name.counts, reverse=True)
        self._opened: dict[Name, Save] = {}
        self._unopenable: set[Name] = set()
        self.faults: dict[Name, str] = {}

    def close(self) -> None:
        for save in self._opened.values():
            save.source.close()

    def choose(self) -> Choice:
        choice = Choice(warnings=list(self._contents.warnings))
        ranked = self._ranked(choice.warnings)
        for name in ranked:
            if (save := self._open(name)) and self._is_whole(save, ranked[ranked.index(name) + 1 :]):
                choice.save = self._opened.pop(name)
                break
            choice.warnings.append(Warn.PASSED_OVER(name=name.text, cause=self.faults[name]))
        return choice

    def _path(self, name: Name) -> str:
        return files.join(self._folder, name.text)

    def _open(self, name: Name) -> Save | None:
        if name not in self._opened and name not in self.faults:
            try:
                location = locate(self._path(name))
                source = location.open()
            except SessInitError as error:
                # Falling back over a file that is only unreadable would lose the work that it holds.
                if isinstance(error.__cause__, PermissionError):
                    raise
                self.faults[name] = str(error)
                self._unopenable.add(name)
            else:
                self._opened[name] = Save(name, location, source, progress.step_in(source))
        return self._opened.get(name)

    def _ranked(self, warnings: list[WarningText]) -> list[Name]:
        """Newest first: by the steps in the files where they all have one, and otherwise by the names."""
        by_name, latest = self._by_name, self._contents.latest
        recent = sorted(by_name, key=lambda name: _modified(self._path(name)), reverse=True)
        asked = list(dict.fromkeys([*by_name[:_OPENED], *recent[:_OPENED]]))
        saves = list(filter(None, map(self._open, asked)))
        steps = {save.name: save.step for save in saves if save.step}
        if not saves or len(steps) < len(saves):
            self._require_clear(
                [name for name in by_name if name not in self.faults],
                [name for name in latest if "final" not in name.text and self._open(name)],
            )
            return [*by_name, *latest]
        steps.update({save.name: save.step for save in filter(None, map(self._open, latest)) if save.step})
        by_step = sorted(steps, key=steps.__getitem__, reverse=True)
        self._require_clear([name for name in by_name if steps.get(name) == steps[by_step[0]]], [])
        if by_step[0] not in (saves[0].name, *latest) and by_step[0].counts != saves[0].name.counts:
            warnings.append(Warn.LATER_STEP(taken=by_step[0].text, other=saves[0].name.text))
        broken = [name for name in asked if name in self.faults and name.counts >= by_step[0].counts]
        return list(dict.fromkeys([*broken, *by_step, *by_name]))

    def _require_clear(self, series: list[Name], rivals: list[Name]) -> None:
        if rivals or not names.order_is_clear(series):
            listed = some((name.text for name in [*rivals, *series]), 8)
            cause = f"neither their names nor a stored step shows which of these is the newest: {listed}"
            raise file_error(self._folder, cause, names.ASK_FOR_A_PATTERN)

    def _is_whole(self, save: Save, earlier: Iterable[Name]) -> bool:
        before = None if save.is_atomic else next(filter(None, map(self._open, earlier)), None)
        if before and (absent := _cut_off_from(save.source, before.source)):
            self.faults[save.name] = (
                f"{save.location.path} was cut off: unlike {before.name.text} it lacks {some(absent)}."
            )
        elif damage := check.damage_in(save.source, save.source.entries.values(), show=None):
            self.faults[save.name] = str(damage[0])
        return save.name not in self.faults

    def only_the_first_was_cut_off(self) -> bool:
        """Whether the run died in its very first save, so that it has nothing to lose. Nobody may be writing it."""
        settled = time.time() - _SETTLED_SECONDS
        return not (self._contents.latest or self._contents.has_state_file) and all(
            name.counts[:1] in ((0,), (1,)) and name in self._unopenable and 0 < _modified(self._path(name)) < settled
            for name in self._by_name
        )


def _cut_off_from(source: Source, earlier: Source) -> list[str]:
    """What the source lacks, if it is no more than the beginning of a file like the earlier one."""
    if not source.entries.keys() < earlier.entries.keys():
        return []
    absent = [entry for name, entry in earlier.entries.items() if name not in source.entries]
    # Freezing layers also leaves fewer slots, but then the optimizer's step has begun again or the shapes have shifted.
    same_shapes = all(entry.shape == earlier.entries[name].shape for name, entry in source.entries.items())
    return [entry.label for entry in absent if entry.role != roles.STATE] if same_shapes else []


def _modified(path: str) -> float:
    for candidate in (path, path + ".index", path + ".data-00000-of-00001"):
        with contextlib.suppress(OSError):
            return os.stat(candidate).st_mtime
    return 0
