"""Choosing the newest of another program's saves that is whole, in the order of `sources/save_order.py`."""

import contextlib
import re
import time
from collections import Counter
from dataclasses import dataclass, field

from sessinit.conventions.writers import Structure
from sessinit.core import roles
from sessinit.core.errors import SessInitError, file_error, some
from sessinit.core.warnings import Warn, WarningText
from sessinit.resuming import soundness
from sessinit.sources import files, registry, runs, save_order
from sessinit.sources.locate import Location, locate
from sessinit.sources.save_names import ASK_FOR_A_PATTERN, SaveName
from sessinit.sources.save_order import Saves
from sessinit.sources.source import Source

_TRIES = 4
_SETTLED_SECONDS = 2
_SAVE_COUNTER = re.compile(r".*-[0-9]+")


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
    def is_gone(self) -> bool:
        return not all(files.is_file(file.path) for file in self.source.files)

    @property
    def epoch(self) -> int | None:
        """The epoch that its name states. A lone number is one, unless it may count steps or saves."""
        name = self.name
        if name.states_progress or len(name.counts) != 1:
            return name.epoch
        counts_saves = self.is_checkpoint and _SAVE_COUNTER.fullmatch(name.text)
        return None if counts_saves or (self.step and name.counts[0] >= self.step) else name.counts[0]


@dataclass
class Newest:
    save: OpenedSave | None = None
    warnings: list[WarningText] = field(default_factory=list)
    faults: dict[str, str] = field(default_factory=dict)  # why each newer path was passed over


def newest_whole(folder: str, pattern: str | None) -> Newest:
    """The caller closes the save's source."""
    for tries_left in reversed(range(_TRIES)):
        saves = save_order.list_saves(folder, pattern)
        newest = _first_whole(saves)
        # A save that was rotated away meanwhile has a successor.
        if not tries_left or not newest.faults or save_order.list_saves(folder, pattern).series == saves.series:
            break
        if newest.save:
            newest.save.source.close()
    if newest.faults and not newest.save and not _died_in_its_first_save(saves):
        faults = list(newest.faults.values())
        if saves.left_out:
            others = some(name.text for name in save_order.by_name(saves.left_out))
            cause = f"the saves that its state file leads to are damaged, and it does not lead to {others}"
            raise file_error(folder, cause, f"{faults[0]} {ASK_FOR_A_PATTERN}")
        raise soundness.none_is_sound(folder, faults)
    return newest


def _first_whole(saves: Saves) -> Newest:
    newest, ranked = Newest(warnings=saves.warnings), save_order.newest_first(saves, locate)
    for position, name in enumerate(ranked):
        with contextlib.ExitStack() as on_error:
            try:
                location = locate(saves.path(name))
                source = on_error.enter_context(location.open())
                _require_all_layers(source, saves, ranked[position + 1 :])
                soundness.require_sound(source)
            except SessInitError as error:
                runs.require_damage(error, saves.path(name))
                newest.faults[saves.path(name)] = str(error)
                newest.warnings.append(Warn.PASSED_OVER(name=name.text, cause=error))
                continue
            _require_no_later_run(saves, name)
            newest.save = OpenedSave(name, location, source, save_order.step_in(source))
            on_error.pop_all()
            break
    return newest


def _open_unless_damaged(path: str) -> Source | None:
    try:
        return locate(path).open()
    except SessInitError as error:
        runs.require_damage(error, path)
        return None


def _died_in_its_first_save(saves: Saves) -> bool:
    """Then the run has nothing to lose. Nobody may still be writing that save."""
    settled = time.time() - _SETTLED_SECONDS
    for name in saves.series:
        if name.counts[:1] not in ((0,), (1,)) or not 0 < saves.time(name) < settled:
            return False
        if source := _open_unless_damaged(saves.path(name)):
            source.close()
            return False
    return not saves.latest and not saves.has_state_file


def _require_no_later_run(saves: Saves, name: SaveName) -> None:
    """A new run in an abandoned one's folder has lower numbers, in files that are newer."""
    earlier = [other for other in save_order.by_name(saves.series) if other.counts < name.counts]
    if not earlier or saves.current:
        return
    uses = Counter(other.counts for other in saves.series)
    last = max(earlier, key=saves.time)
    lead = saves.time(last) - saves.time(name)
    after = [other for other in earlier if saves.time(other) > saves.time(name) + 0.1]
    began_again = bool(after) and after == earlier[-len(after) :] and earlier[-1].counts[:1] <= (1,)
    is_doubled = uses[name.counts] == 1 and uses[earlier[0].counts] == 1 and uses[earlier[-1].counts] > 1
    if (
        lead > save_order.APART_SECONDS
        or began_again
        or (lead > 0 and uses[last.counts] > 1)
        or (is_doubled and not lead)
    ):
        cause = f"holds the saves of two runs: {name.text} has the highest number, and {last.text} is of a later one"
        raise file_error(saves.folder, cause, "Move the saves of the abandoned run away.")


def _require_all_layers(source: Source, saves: Saves, earlier: list[SaveName]) -> None:
    """Keras closes its file when a save is interrupted, which leaves a sound file that lacks some layers."""
    if source.structure not in (Structure.KERAS_GROUPS, Structure.KERAS_NAMES):
        return
    for name in earlier:
        if before := _open_unless_damaged(saves.path(name)):
            with before:
                if absent := _cut_off_from(source, before):
                    cause = f"was cut off: unlike {name.text} it lacks {some(absent)}"
                    raise file_error(source.path, cause, is_damage=True)
            return


def _cut_off_from(source: Source, earlier: Source) -> list[str]:
    """What the source lacks, if it is no more than the beginning of a file like the earlier one."""
    if not source.entries.keys() < earlier.entries.keys():
        return []
    absent = [entry for name, entry in earlier.entries.items() if name not in source.entries]
    # Freezing layers also leaves fewer slots, but then the optimizer's step has begun again or the shapes have shifted.
    same_shapes = all(entry.shape == earlier.entries[name].shape for name, entry in source.entries.items())
    return [entry.label for entry in absent if entry.role != roles.STATE] if same_shapes else []
