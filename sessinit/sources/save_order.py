"""Which saves a run folder holds, and which of them is the newest. SmartInit, AutoResume and best_checkpoint ask here.

1. `list_saves` tells the run's series from what else people keep there, or takes what fits a pattern.
2. `newest_first` orders it. The checkpoint that the state file names comes first. Then the numbers in the names decide,
   and the stored steps where the names leave it open. If nothing decides, it raises.

The saves of `AutoResume.fit` need none of this, since `saves/marker.py` numbers them.
"""

import contextlib
import itertools
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from sessinit.conventions.slots import INNER_OPTIMIZER
from sessinit.core import dtypes, roles
from sessinit.core.errors import SessInitError, file_error, some
from sessinit.core.stored import SavedOptimizer
from sessinit.core.text import natural_key
from sessinit.core.warnings import Warn, WarningText
from sessinit.sources import files, runs, save_names, unsupported
from sessinit.sources.save_names import Pattern, SaveName
from sessinit.sources.saves import marker
from sessinit.sources.source import Source

Locate = Callable[[str], Any]  # `locate.locate`, which imports this module
APART_SECONDS = 60  # files whose times are closer may have been copied, in any order
_CUT_OFF = re.compile(r"_temp(_[0-9a-f]+)?$|\.tempstate[0-9]+$")
_NO_SAVE = re.compile(r"pre_?-?trained|history|imagenet|(?<![a-z])init(ial)?(?![a-z])", re.IGNORECASE)
_LATEST = re.compile(r"last|latest|final|current", re.IGNORECASE)
_STEP = re.compile(r"(.*/)?(_?iterations|iter)|(global_|train_)?step")
_DEPTH = 3  # of the subfolders that are searched before a fresh start
_OPENED = 6  # of the newest by name, and as many of the newest by time, are asked for their step


@dataclass
class Saves:
    folder: str
    series: list[SaveName] = field(default_factory=list)
    latest: list[SaveName] = field(default_factory=list)  # such as "last.keras": newer only if its step says so
    current: SaveName | None = None  # the one of the series that the state file names
    has_state_file: bool = False
    left_out: list[SaveName] = field(default_factory=list)  # numbered, but not of the state file's series or past it
    warnings: list[WarningText] = field(default_factory=list)

    def path(self, name: SaveName) -> str:
        return files.join(self.folder, name.text)

    def time(self, name: SaveName) -> float:
        """When a local save was written, or 0."""
        for suffix in ("", ".index", ".data-00000-of-00001"):
            with contextlib.suppress(OSError):
                return os.path.getmtime(self.path(name) + suffix)
        return 0


def list_saves(folder: str, pattern: str | None = None) -> Saves:
    """An empty series means that the run has not begun. Where that is in doubt, it raises."""
    if files.is_file(folder) or files.is_file(folder + ".index"):
        raise file_error(folder, "is a file or checkpoint, not a run folder", "Pass its folder, or use SmartInit.")
    files.require_reachable(folder)
    saves = Saves(folder, has_state_file=runs.is_state_file(files.join(folder, runs.STATE_FILE)))
    for name in filter(_CUT_OFF.search, files.names_in(folder)):
        saves.warnings.append(Warn.PASSED_OVER(name=files.join(folder, name), cause="its save was cut off."))
    if pattern is not None:
        saves.series = _by_pattern(folder, pattern)
        return saves
    found = list(map(save_names.read, _candidates(folder)))
    if saves.has_state_file:
        numbered, found = [name for name in found if "#" in name.series], _by_state_file(saves, found)
        saves.left_out = [name for name in numbered if name not in found]
    saves.series, saves.latest = _series_among(found)
    save_names.require_one_run(folder, saves.series)
    if found and not saves.series:
        saves.warnings.append(Warn.NO_SAVE(names=some(name.text for name in found), folder=folder))
    if not saves.series:
        _require_none_below(folder, folder, _DEPTH)
    return saves


def _candidates(folder: str) -> list[str]:
    own, others = _weights_in(folder)
    return [*own, *_holding_weights(folder, others)] or [
        name for name in runs.weight_files_in(folder, exports=True) if save_names.read(name).counts
    ]


def _weights_in(folder: str) -> tuple[list[str], list[str]]:
    """Its checkpoints, weight files and SavedModels, and the other names, which may be subfolders with saves.

    A save that was cut off stands under the name that it would have had.
    """
    checkpoints = runs.checkpoints_in(folder, unfinished=True)
    if not all(map(_is_aside, checkpoints)):
        return checkpoints, []  # any other weights beside them are exports
    listed = _visible(folder)
    is_sharded = any(name.endswith((".weights.json", "_00000.weights.h5")) for name in listed)
    weight_files = [
        runs.index_of(name) if is_sharded or re.search("-of-(?!00001)", name) else name
        for name in runs.weight_files_in(folder)
        if runs.prefix_of(name) == name and not any(marker.numbers([name]))
    ]
    own = dict.fromkeys([*checkpoints, *weight_files])
    return list(own), [name for name in listed if name not in own and not name.endswith(runs.WEIGHT_SUFFIXES)]


def _holding_weights(folder: str, names: list[str]) -> list[str]:
    def holds_weights(name: str) -> bool:
        path = files.join(folder, name)
        if not files.is_folder(path):
            return os.path.islink(path) and not os.path.exists(path)  # a save on a disk that is not mounted
        if runs.checkpoints_in(path, unfinished=True) or runs.weight_files_in(path):
            return True
        return "variables" in files.names_in(path) and not runs.is_complete(path)  # a SavedModel that was cut off

    return [name for name, holds in runs.by_series(names, holds_weights).items() if holds]


def subfolders_with_weights(folder: str) -> list[str]:
    """The highest number comes first."""
    return [name.text for name in by_name(map(save_names.read, _holding_weights(folder, _visible(folder))))]


def _visible(folder: str) -> list[str]:
    return [name for name in files.names_in(folder) if not name.startswith(".") and not _CUT_OFF.search(name)]


def _is_aside(name: str) -> bool:
    return bool(_NO_SAVE.search(name)) or "best" in name.lower()


def _by_state_file(saves: Saves, found: list[SaveName]) -> list[SaveName]:
    """The series that the state file names, with its current save even if that is gone."""
    state = files.join(saves.folder, runs.STATE_FILE)
    try:
        current = save_names.read(runs.base_name(runs.named_by_state(state)[0]))
    except SessInitError as error:
        runs.require_damage(error, state)
        saves.warnings.append(Warn.PASSED_OVER(name=runs.STATE_FILE, cause=error))
        return found
    if _is_aside(current.text) and not all(_is_aside(name.text) for name in found):
        return found
    alike = [name for name in found if save_names.is_other_step(name.text, current.text)]
    if found and not alike:
        raise runs.of_another_series(state, current.text, [name.text for name in found])
    if current not in alike or not runs.is_complete(saves.path(current)):
        return list(dict.fromkeys([*alike, current]))
    saves.current = current
    return [name for name in alike if name.counts <= current.counts]  # a later one was abandoned, or never recorded


def _series_among(found: list[SaveName]) -> tuple[list[SaveName], list[SaveName]]:
    """The run's saves, and files such as last.keras beside them. A best file counts only if nothing else is there."""
    plain = [name for name in found if not _is_aside(name.text)]
    if numbered := [name for name in plain if "#" in name.series]:
        return numbered, [name for name in plain if _LATEST.search(name.text) and name not in numbered]
    series = plain or [name for name in found if not _NO_SAVE.search(name.text)]
    return series or [name for name in found if name.epoch or re.search(r"[-_.][0-9]+[-_.]", name.text + ".")], []


def _require_none_below(folder: str, inner: str, depth: int) -> None:
    """Before a fresh start: there may be saves in a format that sessinit does not read, or further down."""
    listed = [name for name in files.names_in(inner) if not _is_aside(name)]
    if error := unsupported.by_names(inner, listed):
        raise error
    saves = [n for n in listed if n.endswith((*runs.WEIGHT_SUFFIXES, ".index")) and save_names.read(n).counts]
    if saves and inner != folder:
        raise file_error(folder, f"has saves further down, in {inner}: {some(saves)}", "Pass that folder, or pattern=.")
    if depth:
        subfolders = [name for name in _visible(inner) if not _is_aside(name)]
        runs.by_series(subfolders, lambda name: _require_none_below(folder, files.join(inner, name), depth - 1))


def fitting(folder: str, pattern: str) -> list[SaveName]:
    """The saves whose names fit a pattern, which may begin with the folder."""
    test = Pattern(_within(folder, pattern))
    paths = [""]
    for _ in test.text.rstrip("/").split("/"):
        paths = [f"{path}/{name}".lstrip("/") for path in paths for name in files.names_in(files.join(folder, path))]
    spellings = dict.fromkeys(spelling for path in paths for spelling in _spellings(path))
    found = {name.text: name for name in map(test.read, spellings) if name}
    # A checkpoint's own files are no saves, though a last field may take their suffixes for a word.
    return [name for text, name in found.items() if runs.prefix_of(text) == text or runs.prefix_of(text) not in found]


def _spellings(path: str) -> list[str]:
    """A file also stands for the save that it is part of, whose index may be missing."""
    prefix = runs.prefix_of(path)
    return [path, path + "/", prefix, prefix + ".index" if ".data-" in path else runs.index_of(path)]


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


def _by_pattern(folder: str, pattern: str) -> list[SaveName]:
    series = fitting(folder, pattern)
    if not series and (others := [name for name in _candidates(folder) if not _is_aside(name)]):
        cause = f"nothing in it fits the pattern {pattern!r}, though it holds {some(others)}"
        raise file_error(folder, cause, "Mend the pattern, or move those files away for a fresh start.")
    if len({name.series for name in series}) > 1:
        cause = f"the pattern {pattern!r} fits the saves of several runs: {some(name.text for name in series)}"
        raise file_error(folder, cause, "Write this run's name into the pattern.")
    return series


def by_name(names: Iterable[SaveName]) -> list[SaveName]:
    """Newest first, as far as their names tell."""
    return sorted(names, key=lambda name: (name.counts, natural_key(name.text)), reverse=True)


def newest_first(saves: Saves, locate: Locate) -> list[SaveName]:
    """It opens saves only if their names and their times do not agree on one order."""
    current = [saves.current] if saves.current else []
    ranked = by_name(name for name in saves.series if name not in current)
    recent = sorted(ranked, key=saves.time, reverse=True)
    if not saves.latest and save_names.order_is_clear(ranked) and (recent == ranked or ranked[0].states_progress):
        return [*current, *ranked]
    asked = dict.fromkeys([*ranked[:_OPENED], *recent[:_OPENED], *saves.latest])
    steps = _stored_steps(saves, asked, locate)
    sound = [name for name in ranked if name in steps or name not in asked]
    # The damaged ones that may be the newest stay in front, so that nobody passes over them in silence.
    damaged = [
        *itertools.takewhile(lambda name: name not in sound, ranked),
        *(n for n in saves.latest if n not in steps),
    ]
    known = [steps[name] for name in ranked if name in steps]
    if known and all(known):
        ranked = [*_by_steps(saves, sound, steps), *ranked]
    else:
        _require_clear(saves, sound, [name for name in saves.latest if name in steps and "final" not in name.text])
    return list(dict.fromkeys([*current, *damaged, *ranked, *saves.latest]))


def _stored_steps(saves: Saves, names: Iterable[SaveName], locate: Locate) -> dict[SaveName, int]:
    """A save without a step has 0, and a damaged one is left out."""
    steps = {}
    for name in names:
        try:
            with locate(saves.path(name)).open() as source:
                steps[name] = step_in(source) or 0
        except SessInitError as error:
            runs.require_damage(error, saves.path(name))
    return steps


def step_in(source: Source) -> int | None:
    """The optimizer's step, or else a counter of steps."""
    found = [e for e in source.entries.values() if e.role != roles.WEIGHT and _STEP.fullmatch(e.label)]
    if source.tree:
        optimizers = [node for _, node in source.tree.descend() if isinstance(node, SavedOptimizer)]
        found += [o.loose[0] for o in optimizers if o.loose and INNER_OPTIMIZER not in o.children and not o.listed]
    counts = [entry for entry in found if entry.shape == () and dtypes.kind(entry.dtype) == "int"]
    return max((int(source.value_of(entry)) for entry in counts), default=None)


def _by_steps(saves: Saves, sound: list[SaveName], steps: dict[SaveName, int]) -> list[SaveName]:
    """Those that the steps put ahead of the order by name."""
    ranked = sorted((name for name in sound if name in steps), key=lambda n: (n.counts, steps[n]), reverse=True)
    first, highest = ranked[0], max(ranked, key=steps.__getitem__)
    ahead = [name for name in ranked if name.counts == first.counts]
    is_clear = save_names.order_is_clear(list({name.counts: name for name in sound}.values()))
    # A recompile starts the step again, so a higher step beats a clear name only if its file is the later one too.
    if highest != first and not first.states_progress and (not is_clear or saves.time(highest) > saves.time(first)):
        saves.warnings.append(Warn.LATER_STEP(taken=highest.text, other=first.text))
        ahead, first = sorted(ranked, key=steps.__getitem__, reverse=True), highest
    tied = [name for name in ranked if steps[name] == steps[first] and (name.counts == first.counts or not is_clear)]
    _require_clear(saves, tied, [])
    later = []
    for name in filter(steps.get, saves.latest):
        lead = saves.time(name) - saves.time(first)
        if steps[name] > steps[first] and lead > -APART_SECONDS:
            later.append(name)
        elif steps[name] < steps[first] and lead > APART_SECONDS:
            _require_clear(saves, [first], [name])
    return [*sorted(later, key=steps.__getitem__, reverse=True), *ahead]


def _require_clear(saves: Saves, series: list[SaveName], rivals: list[SaveName]) -> None:
    if rivals or not save_names.order_is_clear(series):
        listed = some((name.text for name in [*rivals, *series]), 8)
        cause = f"neither their names nor a stored step shows which of these is the newest: {listed}"
        raise file_error(saves.folder, cause, save_names.ASK_FOR_A_PATTERN)


def newest(folder: str, locate: Locate, among: list[str] | None = None) -> str | None:
    """The newest save for SmartInit, which passes over no file, takes no subfolder and overrules no name."""
    own, others = (among, []) if among else _weights_in(folder)
    own = own or runs.weight_files_in(folder, exports=True)
    if not own:
        return None
    subfolders = _holding_weights(folder, [name for name in others if save_names.read(name).counts])
    saves, way_out = Saves(folder, list(map(save_names.read, [*own, *subfolders]))), "Pass the one you mean."
    save_names.require_one_run(folder, saves.series, way_out)
    chosen = by_steps = by_name(saves.series)[0].text
    if not save_names.order_is_clear(saves.series) or chosen in subfolders:
        raise save_names.unrelated(folder, saves.series, way_out)
    with contextlib.suppress(SessInitError):  # an older save that cannot be read does not stop this load
        by_steps = newest_first(saves, locate)[0].text
    if by_steps != chosen:
        raise file_error(folder, f"{chosen} has the highest number, but {by_steps} holds a later step", way_out)
    return chosen
