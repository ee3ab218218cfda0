"""The saves in a run folder, told from what else people keep there."""

import contextlib
import os
import re
from typing import NamedTuple

from sessinit.core.errors import SessInitError, file_error, some
from sessinit.core.warnings import Warn, WarningText
from sessinit.sources import files, runs, save_names, unsupported
from sessinit.sources.save_names import Pattern, SaveName
from sessinit.sources.saves import marker

_CUT_OFF = re.compile(r"_temp(_[0-9a-f]+)?$|\.tempstate[0-9]+$")
_NO_SAVE = re.compile(r"pre_?-?trained|history|imagenet|(?<![a-z])init(ial)?(?![a-z])", re.IGNORECASE)
_BEST = re.compile(r"best", re.IGNORECASE)
_DEPTH = 3
_LATEST = re.compile(r"last|latest|final|current", re.IGNORECASE)


class Contents(NamedTuple):
    series: list[SaveName]
    latest: list[SaveName]  # such as "last.keras" beside the series; only its step can show that it is newer
    warnings: list[WarningText]
    has_state_file: bool = False


def list_saves(folder: str, pattern: str | None) -> Contents:
    if files.is_file(folder) or files.is_file(folder + ".index"):
        raise file_error(folder, "is a file or checkpoint, not a run folder", "Pass its folder, or use SmartInit.")
    files.require_reachable(folder)
    warnings = [
        Warn.PASSED_OVER(name=files.join(folder, name), cause="its save was cut off.")
        for name in files.names_in(folder)
        if _CUT_OFF.search(name)
    ]
    has_state_file = runs.is_state_file(files.join(folder, runs.STATE_FILE))
    if pattern is not None:
        return Contents(_by_pattern(folder, pattern), [], warnings, has_state_file)
    found = [save_names.read(name) for name in _candidates(folder)]
    if has_state_file:
        found = _by_state_file(folder, found, warnings)
    series, latest = _sort_out(folder, found, warnings)
    if not series:
        _require_none_below(folder, folder, _DEPTH)
    return Contents(series, latest, warnings, has_state_file)


def modified(path: str) -> float:
    """When a local save was written, or 0."""
    for candidate in (path, path + ".index", path + ".data-00000-of-00001"):
        with contextlib.suppress(OSError):
            return os.stat(candidate).st_mtime
    return 0


def _candidates(folder: str) -> list[str]:
    listed = files.names_in(folder)
    checkpoints = runs.checkpoints_in(folder, unfinished=True)
    if any(not _is_aside(save_names.read(name)) for name in checkpoints):
        return checkpoints  # other weight files beside them are exports
    weight_files = [name for name in runs.weight_files_in(folder) if not any(marker.numbers([name]))]
    others = [name for name in _as_saves(weight_files, listed) if runs.prefix_of(name) == name not in checkpoints]
    rest = [
        name
        for name in listed
        if not name.startswith(".") and not _CUT_OFF.search(name) and not name.endswith(runs.WEIGHT_SUFFIXES)
        if name not in others
    ]
    holds_weights = runs.by_series(rest, lambda name: _holds_weights(files.join(folder, name)))
    found = [*checkpoints, *others, *(name for name in rest if holds_weights[name])]
    return found or [name for name in runs.weight_files_in(folder, exports=True) if save_names.read(name).counts]


def _as_saves(weight_files: list[str], listed: list[str]) -> list[str]:
    """Shards without an index are a save that was cut off, and stand under the name of that index."""
    is_sharded = any(name.endswith(".weights.json") or name.endswith("_00000.weights.h5") for name in listed)
    saves = (runs.index_of(name) if is_sharded or "-of-" in name else name for name in weight_files)
    return list(dict.fromkeys(saves))


def _holds_weights(path: str) -> bool:
    if not files.is_folder(path):
        return os.path.islink(path) and not os.path.exists(path)  # a save on a disk that is not mounted
    return bool(runs.checkpoints_in(path, unfinished=True) or runs.weight_files_in(path))


def _require_none_below(folder: str, inner: str, depth: int) -> None:
    """Before a fresh start: there may be saves in a format that sessinit does not read, or further down."""
    listed = [name for name in files.names_in(inner) if not _is_aside(save_names.read(name))]
    if error := unsupported.by_names(inner, listed):
        raise error
    saves = [
        name for name in listed if name.endswith((*runs.WEIGHT_SUFFIXES, ".index")) and save_names.read(name).counts
    ]
    if saves and inner != folder:
        raise file_error(folder, f"has saves further down, in {inner}: {some(saves)}", "Pass that folder, or pattern=.")
    if depth:
        subfolders = [name for name in listed if not name.startswith(".") and not _CUT_OFF.search(name)]
        runs.by_series(subfolders, lambda name: _require_none_below(folder, files.join(inner, name), depth - 1))


def _is_aside(name: SaveName) -> bool:
    return bool(_NO_SAVE.search(name.text) or _BEST.search(name.text))


def _by_state_file(folder: str, found: list[SaveName], warnings: list[WarningText]) -> list[SaveName]:
    """The series that the state file names, with its current save even if that is gone."""
    state = files.join(folder, runs.STATE_FILE)
    try:
        current = save_names.read(runs.base_name(runs.named_by_state(state)[0]))
    except SessInitError as error:
        warnings.append(Warn.PASSED_OVER(name=runs.STATE_FILE, cause=error))
        return found
    if _is_aside(current) and not all(map(_is_aside, found)):
        return found
    alike = [name for name in found if save_names.is_other_step(name.text, current.text)]
    if found and not alike:
        raise runs.of_another_series(state, current.text, [name.text for name in found])
    # A kill may have come between the next save and the state file. Any other later one is of an abandoned run.
    later = [name for name in alike if name.counts > current.counts]
    if len(later) == 1 and modified(files.join(folder, later[0].text)) >= modified(state) > 0:
        later = []
    return list(dict.fromkeys([*(name for name in alike if name not in later), current]))


def _sort_out(folder: str, found: list[SaveName], warnings: list[WarningText]) -> tuple[list[SaveName], list[SaveName]]:
    plain = [name for name in found if not _is_aside(name)]
    numbered = [name for name in plain if "#" in name.series]
    if numbered:
        latest = [name for name in plain if _LATEST.search(name.text) and name not in numbered]
        save_names.require_one_run(folder, numbered)
        return numbered, latest
    series = plain or [name for name in found if not _NO_SAVE.search(name.text)]
    series = series or [name for name in found if name.epoch or re.search(r"[-_.][0-9]+[-_.]", name.text + ".")]
    if found and not series:
        warnings.append(Warn.NO_SAVE(names=some(name.text for name in found), folder=folder))
    save_names.require_one_run(folder, series)
    return series, []


def _within(folder: str, pattern: str) -> str:
    """The pattern without the run folder, with which ModelCheckpoint's filepath begins."""
    if files.is_remote(folder) or not os.path.dirname(pattern):
        return pattern.removeprefix(folder.rstrip("/") + "/")
    home, full = os.path.abspath(folder) + os.sep, os.path.abspath(pattern)
    if full.startswith(home):
        return full.removeprefix(home).replace(os.sep, "/")
    if os.path.isabs(pattern):
        raise SessInitError(f"The pattern {pattern!r} lies outside the run folder {folder}.")
    return pattern


def fitting(folder: str, pattern: str) -> list[SaveName]:
    """The saves whose names fit a pattern, which may begin with the folder."""
    test = Pattern(_within(folder, pattern))
    paths = [""]
    for _ in test.text.rstrip("/").split("/"):
        paths = [f"{path}/{name}".lstrip("/") for path in paths for name in files.names_in(files.join(folder, path))]
    spellings = dict.fromkeys(spelling for path in paths for spelling in (path, path + "/", runs.prefix_of(path)))
    found = {name.text: name for name in map(test.read, spellings) if name}
    # A checkpoint's own files are no saves, though a last field may take their suffixes for a word.
    return [name for text, name in found.items() if runs.prefix_of(text) == text or runs.prefix_of(text) not in found]


def _by_pattern(folder: str, pattern: str) -> list[SaveName]:
    series = fitting(folder, pattern)
    if not series and (others := [name for name in _candidates(folder) if not _is_aside(save_names.read(name))]):
        cause = f"nothing in it fits the pattern {pattern!r}, though it holds {some(others)}"
        raise file_error(folder, cause, "Mend the pattern, or move those files away for a fresh start.")
    if len({name.series for name in series}) > 1:
        cause = f"the pattern {pattern!r} fits the saves of several runs: {some(name.text for name in series)}"
        raise file_error(folder, cause, "Write this run's name into the pattern.")
    return series
