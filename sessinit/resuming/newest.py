"""Choosing the newest save that is whole."""

import contextlib
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from sessinit.conventions.writers import Structure
from sessinit.core import roles
from sessinit.core.errors import SessInitError, file_error, some
from sessinit.core.warnings import Warn, WarningText
from sessinit.resuming import progress, soundness
from sessinit.resuming.folder import Contents, list_saves, modified
from sessinit.sources import files, registry, save_names
from sessinit.sources.locate import Location, locate
from sessinit.sources.save_names import SaveName
from sessinit.sources.source import Source

_OPENED = 6  # of the newest by name, and as many of the newest by time, are asked for their step
_TRIES = 4
_SETTLED_SECONDS = 2
_APART_SECONDS = 60  # files whose times are closer may have been copied, in any order


@dataclass(eq=False)
class OpenedSave:
    name: SaveName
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
class Newest:
    save: OpenedSave | None = None
    warnings: list[WarningText] = field(default_factory=list)
    cut_off: tuple[str, ...] = ()  # the paths of those that were passed over


def newest_whole(folder: str, pattern: str | None) -> Newest:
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
        raise soundness.none_is_sound(folder, list(chooser.faults.values()))
    return choice


class _Chooser:
    def __init__(self, folder: str, contents: Contents) -> None:
        self._folder, self._contents = folder, contents
        self._by_name = sorted(contents.series, key=lambda name: name.counts, reverse=True)
        self._opened: dict[SaveName, OpenedSave] = {}
        self._unopenable: set[SaveName] = set()
        self.faults: dict[SaveName, str] = {}

    def close(self) -> None:
        for save in self._opened.values():
            save.source.close()

    def choose(self) -> Newest:
        choice = Newest(warnings=list(self._contents.warnings))
        ranked = self._ranked(choice.warnings)
        for name in ranked:
            if (save := self._open(name)) and self._is_whole(save, ranked[ranked.index(name) + 1 :]):
                self._require_no_later_run(save)
                choice.save = self._opened.pop(name)
                break
            choice.warnings.append(Warn.PASSED_OVER(name=name.text, cause=self.faults[name]))
        choice.cut_off = tuple(map(self._path, self.faults))
        return choice

    def _path(self, name: SaveName) -> str:
        return files.join(self._folder, name.text)

    def _time(self, name: SaveName) -> float:
        return modified(self._path(name))

    def _open(self, name: SaveName) -> OpenedSave | None:
        if name not in self._opened and name not in self.faults:
            try:
                location = locate(self._path(name))
                source = location.open()
            except SessInitError as error:
                if not soundness.is_unfinished(self._path(name)):
                    soundness.require_damage(error)
                self.faults[name] = str(error)
                self._unopenable.add(name)
            else:
                self._opened[name] = OpenedSave(name, location, source, progress.step_in(source))
        return self._opened.get(name)

    def _ranked(self, warnings: list[WarningText]) -> list[SaveName]:
        """Newest first. The names decide, and the stored steps where the names leave it open."""
        by_name, latest = self._by_name, self._contents.latest
        recent = sorted(by_name, key=self._time, reverse=True)
        asked = list(dict.fromkeys([*by_name[:_OPENED], *recent[:_OPENED]]))
        saves = list(filter(None, map(self._open, asked)))
        steps = {save.name: save.step for save in saves if save.step}
        sound = [name for name in by_name if name not in self.faults]
        if not saves or len(steps) < len(saves):
            self._require_clear(sound, [name for name in latest if "final" not in name.text and self._open(name)])
            return [*by_name, *latest]
        return self._ranked_with_steps(steps, sound, warnings)

    def _ranked_with_steps(
        self, steps: dict[SaveName, int], sound: list[SaveName], warnings: list[WarningText]
    ) -> list[SaveName]:
        ranked = sorted(self._by_name, key=lambda name: (name.counts, steps.get(name, 0)), reverse=True)
        first, highest = next(name for name in ranked if name in steps), max(steps, key=steps.__getitem__)
        # A recompile starts the step again, so a higher step beats a name only if its file is the later one too.
        is_open = first.epoch is None and not first.names_a_step
        is_clear = save_names.order_is_clear(list({name.counts: name for name in sound}.values()))
        if steps[highest] > steps[first] and is_open and (not is_clear or self._time(highest) > self._time(first)):
            warnings.append(Warn.LATER_STEP(taken=highest.text, other=first.text))
            ranked, first = [*sorted(steps, key=steps.__getitem__, reverse=True), *ranked], highest
        alike = [n for n in sound if steps.get(n) == steps[first] and (n.counts == first.counts or not is_clear)]
        self._require_clear(alike, [])
        return list(dict.fromkeys([*self._ahead_of(first, steps[first]), *ranked, *self._contents.latest]))

    def _ahead_of(self, first: SaveName, step: int) -> list[SaveName]:
        """Those files, such as last.keras, that are newer than the series."""
        ahead = {}
        for save in filter(None, map(self._open, self._contents.latest)):
            lead = self._time(save.name) - self._time(first)
            if save.step and save.step > step and lead > -_APART_SECONDS:
                ahead[save.name] = save.step
            elif save.step and save.step < step and lead > _APART_SECONDS:
                self._require_clear([first], [save.name])
        return sorted(ahead, key=ahead.__getitem__, reverse=True)

    def _require_no_later_run(self, save: OpenedSave) -> None:
        """A new run in an abandoned one's folder has lower numbers, in files that are newer."""
        name = save.name
        earlier = [other for other in self._by_name if other.counts < name.counts]
        if not earlier or self._contents.has_state_file:
            return
        uses = Counter(other.counts for other in self._by_name)
        newest = max(earlier, key=self._time)
        lead = self._time(newest) - self._time(name)
        after = [other for other in earlier if self._time(other) > self._time(name) + 0.1]
        began_again = bool(after) and after == earlier[-len(after) :] and earlier[-1].counts[0] <= 1
        is_doubled = uses[name.counts] == 1 and uses[earlier[0].counts] == 1 and uses[earlier[-1].counts] > 1
        if lead > _APART_SECONDS or began_again or (lead > 0 and uses[newest.counts] > 1) or (is_doubled and not lead):
            cause = (
                f"holds the saves of two runs: {name.text} has the highest number, and {newest.text} is of a later one"
            )
            raise file_error(self._folder, cause, "Move the saves of the abandoned run away.")

    def _require_clear(self, series: list[SaveName], rivals: list[SaveName]) -> None:
        if rivals or not save_names.order_is_clear(series):
            listed = some((name.text for name in [*rivals, *series]), 8)
            cause = f"neither their names nor a stored step shows which of these is the newest: {listed}"
            raise file_error(self._folder, cause, save_names.ASK_FOR_A_PATTERN)

    def _is_whole(self, save: OpenedSave, earlier: Iterable[SaveName]) -> bool:
        before = None if save.is_atomic else next(filter(None, map(self._open, earlier)), None)
        if before and (absent := _cut_off_from(save.source, before.source)):
            self.faults[save.name] = (
                f"{save.location.path} was cut off: unlike {before.name.text} it lacks {some(absent)}."
            )
        else:
            try:
                soundness.require_intact(save.source)
                soundness.require_no_nan(save.source)
            except SessInitError as error:
                soundness.require_damage(error)
                self.faults[save.name] = str(error)
        return save.name not in self.faults

    def only_the_first_was_cut_off(self) -> bool:
        """Whether the run died in its very first save, so that it has nothing to lose. Nobody may be writing it."""
        settled = time.time() - _SETTLED_SECONDS
        return not (self._contents.latest or self._contents.has_state_file) and all(
            name.counts[:1] in ((0,), (1,)) and name in self._unopenable and 0 < self._time(name) < settled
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
