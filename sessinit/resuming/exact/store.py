"""The folder of a run's own saves: choosing one, writing one in the background, and removing old ones."""

import contextlib
import json
import re
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from sessinit.core import roles
from sessinit.core.errors import SessInitError, file_error
from sessinit.core.threads import Pool
from sessinit.core.warnings import Warn, WarningText
from sessinit.resuming import soundness
from sessinit.resuming.exact.lock import locked
from sessinit.sources import files, registry, runs, writers
from sessinit.sources.locate import Location
from sessinit.sources.saves import marker, tensor_file, values
from sessinit.sources.saves.marker import Record
from sessinit.sources.source import Source, parsing

_STARTS = "sessinit-run.json"  # says that `fit` has begun here, and how long its logs were as each phase began
_TEMPORARY = re.compile(r"\.sessinit-[0-9a-f]+\.tmp")


class Snapshot(NamedTuple):
    record: Record
    arrays: dict[str, np.ndarray]


@dataclass
class Save:
    path: str
    number: int
    record: Record
    source: Source  # open, and checked

    def decode(self, value: object) -> Any:
        return values.decode(value, self.source.read)


@dataclass
class Choice:
    save: Save | None = None
    has_later_phase: bool = False
    warnings: list[WarningText] = field(default_factory=list)


class _Kept(NamedTuple):
    """What decides how long a save stays."""

    phase: int
    is_final: bool
    is_sound: bool


class RunStore:
    def __init__(self, folder: str, keep: int | None = None) -> None:
        self.folder, self._keep = folder, keep
        self._names: list[str] = []
        self._saves: dict[int, _Kept] = {}
        self._pool = Pool(1)
        self._writing: Future | None = None

    @contextlib.contextmanager
    def writable(self) -> Iterator[None]:
        """A block in which this job alone may write. At its end no write is left running."""
        files.require_reachable(self.folder)
        with files.reporting(self.folder, "written"):
            files.make_folder(self.folder)
        with contextlib.nullcontext() if files.is_remote(self.folder) else locked(self.folder), self._pool:
            yield

    def choose(self, phase: int | None = None) -> Choice:
        """The newest sound save, or that of one phase. The caller closes its source."""
        self._names = files.names_in(self.folder)
        complete, cut_off = marker.numbers(self._names)
        if not complete and cut_off and cut_off[0] > 1:
            cause = "this marker is missing, and the run has no other save"
            raise file_error(marker.path_of(self.folder, cut_off[0]), cause, "Copy it there, or use another folder.")
        choice, faults, is_decided = Choice(), [], False
        for number in complete:
            path = marker.path_of(self.folder, number)
            self._saves[number] = _Kept(0, False, False)
            try:
                record = marker.read(path)
                if record["nan"]:
                    raise soundness.has_nan(path, record["nan"])
                if not is_decided and phase in (None, record["phase"]):
                    choice.save = Save(path, number, record, _checked(path))
            except SessInitError as error:
                runs.require_damage(error, path)
                if not is_decided:
                    faults.append(str(error))
                    choice.warnings.append(Warn.PASSED_OVER(name=files.split(path)[1], cause=error))
                continue
            self._saves[number] = _Kept(record["phase"], record["position"]["at"] == "end", True)
            if phase is not None and record["phase"] > phase and not is_decided:
                choice.has_later_phase = True
            else:
                is_decided = True
        if faults and not is_decided and not choice.has_later_phase:
            raise soundness.none_is_sound(self.folder, faults)
        return choice

    @property
    def has_begun(self) -> bool:
        return _STARTS in self._names or bool(self._saves)

    def remove_leftovers(self) -> None:
        for number in marker.numbers(self._names)[1]:
            self._remove(number)
        with files.reporting(self.folder, "written"):
            for name in filter(_TEMPORARY.fullmatch, self._names):
                files.remove(files.join(self.folder, name))

    def at_first_start(self, phase: int, log_sizes: dict[str, int]) -> dict[str, int]:
        """The sizes as they were when this phase first began, which may be now."""
        path, starts = files.join(self.folder, _STARTS), {}
        if _STARTS in self._names:
            with files.File(path) as file, parsing(path, "its content"):
                starts = dict(json.loads(file.read_text())["log_sizes"])
        if str(phase) not in starts:
            starts[str(phase)] = log_sizes
            writers.write_bytes(path, json.dumps({"log_sizes": starts}).encode())
        return dict(starts[str(phase)])

    def write(self, snapshot: Snapshot) -> None:
        self.wait()
        self._writing = self._pool.submit(self._write, snapshot)

    def wait(self) -> None:
        """Wait for the write that is running, and raise its error."""
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def wait_quietly(self) -> None:
        """For when another error is on its way."""
        if self._writing:
            self._writing.exception()

    @property
    def has_failed(self) -> bool:
        return self._writing is not None and self._writing.done() and self._writing.exception() is not None

    def _write(self, snapshot: Snapshot) -> None:
        number = max(self._saves, default=0) + 1
        path, record = marker.path_of(self.folder, number), snapshot.record
        role_of = {name: variable["role"] for name, variable in record["model"]["variables"].items()}
        parts: dict[str, dict[str, np.ndarray]] = {marker.MODEL: {}, marker.TRAINING: {}}
        for name, array in snapshot.arrays.items():
            parts[marker.MODEL if role_of.get(name) == roles.WEIGHT else marker.TRAINING][name] = array
        tensors, nan = {}, ""
        try:
            for part, file in marker.tensor_files(path).items():
                tensors[part], with_nan = tensor_file.write(file, parts[part])
                nan = nan or min((name for name in with_nan if role_of.get(name) in soundness.TRAINED), default="")
            writers.write_bytes(path, marker.encode({**record, "nan": nan, "tensors": tensors}))
        except SessInitError:
            with contextlib.suppress(SessInitError):
                self._remove(number)
            raise
        self._saves[number] = _Kept(record["phase"], record["position"]["at"] == "end", not nan)
        for old in self._saves.keys() - self._wanted():
            self._remove(old)
            del self._saves[old]

    def _wanted(self) -> set[int]:
        numbers = sorted(self._saves)
        sound = [number for number in numbers if self._saves[number].is_sound]
        finals = {self._saves[number].phase: number for number in sound if self._saves[number].is_final}
        return {*numbers[-(self._keep or len(numbers)) :], *sound[-1:], *finals.values()}

    def _remove(self, number: int) -> None:
        path = marker.path_of(self.folder, number)
        for file in (path, *marker.tensor_files(path).values()):  # the marker first, so that no save is half there
            with files.reporting(file, "removed"):
                files.remove(file)


def _checked(path: str) -> Source:
    with contextlib.ExitStack() as on_error:
        source = on_error.enter_context(Location(path, registry.OWN_SAVE).open())
        soundness.require_sound(source, may_hold_nan=False)
        on_error.pop_all()
    return source
