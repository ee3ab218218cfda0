"""From a path as people give it to the file or checkpoint that it means."""

import difflib
import os
from dataclasses import dataclass, field, replace

from sessinit.core import urls
from sessinit.core.errors import SessInitError, file_error, some
from sessinit.core.warnings import Warn, WarningText
from sessinit.sources import files, hub, registry, runs, save_names, save_order, sniff, unsupported
from sessinit.sources.keras.readers import TASK_FILE
from sessinit.sources.saves import marker
from sessinit.sources.shard_index import ShardIndex
from sessinit.sources.source import Source
from sessinit.sources.tensorflow import saved_models, v1


@dataclass(frozen=True)
class Location:
    path: str
    format: str
    notes: tuple[str, ...] = ()
    warnings: tuple[WarningText, ...] = ()
    shown: str = ""  # what to call it, if not by its path
    anchor: str = field(init=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "anchor", files.anchored(self.path))

    def open(self) -> Source:
        source = sniff.open_as(files.as_before(self.path, self.anchor), self.format)
        source.notes[:0] = map(urls.redacted, self.notes)
        source.warnings = [*self.warnings, *source.warnings]
        source.path = self.shown or source.path
        return source

    def noting(self, note: str) -> "Location":
        return replace(self, notes=(note, *self.notes))


def locate(given: files.PathLike) -> Location:
    path = files.as_path(given)
    if path.startswith(hub.SCHEME):
        cached = locate(hub.download(path))
        return replace(cached, shown=path).noting(f"Read {cached.path}.")
    try:
        # Asked first, since a signed URL allows no request for a neighbour.
        is_remote_file = files.is_remote(path) and files.is_file(path)
    except files.Forbidden:
        # A store that may not be listed denies every name that is no file.
        variables = files.join(path, "variables", "variables")
        for prefix, format in ((path, registry.CHECKPOINT), (variables, registry.SAVED_MODEL)):
            if files.is_available(prefix + ".index"):
                return Location(prefix, format)
        raise
    if found := not is_remote_file and _checkpoint_at(path):
        return found
    folder, name = files.split(path)
    if runs.prefix_of(name) != name and (found := _checkpoint_at(files.join(folder, runs.prefix_of(name)))):
        return found.noting(f"{name} is part of the checkpoint {found.path}.")
    if files.is_file(path):
        if name in ("saved_model.pb", "saved_model.pbtxt"):
            return _in_folder(folder or ".")
        if runs.is_state_file(path):
            return _by_state_file(folder, path)
        if runs.prefix_of(name) != name:
            return _whole_file(files.join(folder, runs.prefix_of(name)), or_else=path)
        if index := _keras_index_of(path):
            return Location(index, sniff.format_of(index)).noting(f"{name} is one shard of {index}.")
        return Location(path, sniff.format_of(path))
    # Most web servers list no folders.
    if files.is_folder(path) or files.is_file(files.join(path, "variables", "variables.index")):
        return _in_folder(path)
    raise _not_found(path)


def _keras_index_of(path: str) -> str | None:
    """The index that lists this file, if it is one of the shards that Keras wrote."""
    index = runs.index_of(path)
    if not path.endswith(".weights.h5") or index == path or not files.is_available(index):
        return None
    return index if files.split(path)[1] in ShardIndex(index).names else None


def _whole_file(prefix: str, or_else: str) -> Location:
    """A .meta or .data file whose index is absent: of a V1 checkpoint, oddly named, or left alone."""
    try:
        path = prefix if files.is_file(prefix) else or_else
        return Location(path, sniff.format_of(path))
    except SessInitError as error:
        if not error.is_damage:
            raise
        raise _without_index(prefix) from None


def _without_index(prefix: str) -> SessInitError:
    way_out = "Copy it beside the .data files, or use an earlier checkpoint."
    return file_error(prefix + ".index", "this index is missing", way_out, is_damage=True)


def _checkpoint_at(prefix: str) -> Location | None:
    if files.is_file(prefix + ".index"):
        return Location(prefix, registry.CHECKPOINT)
    folder, name = files.split(prefix)
    sharded = v1.SHARD.fullmatch(name)
    if (sharded and sharded[2] != "?????") or files.is_file(prefix) or not name:
        return None
    for neighbour in files.names_in(folder):
        shard = v1.SHARD.fullmatch(neighbour)
        if shard and not shard[1].endswith(".data") and name in (shard[1], runs.prefix_of(neighbour)):
            return Location(files.join(folder, runs.prefix_of(neighbour)), registry.V1_CHECKPOINT)
    return None


def _in_folder(folder: str) -> Location:
    variables = files.join(folder, "variables", "variables")
    if files.is_file(variables + ".index"):
        return Location(variables, registry.SAVED_MODEL)
    names = files.names_in(folder)
    if "saved_model.pb" in names:
        if saved_models.is_frozen(variables):
            return Location(variables, registry.SAVED_MODEL)
        raise _without_index(variables)
    if own := marker.newest(folder, names):
        return Location(own, registry.OWN_SAVE).noting(f"Chose {files.split(own)[1]} in {folder}.")
    state = files.join(folder, runs.STATE_FILE)
    if runs.is_state_file(state):
        return _by_state_file(folder, state)
    chosen = next((name for name in runs.PREFERENCE if name in names), None) or _newest_in(folder, names)
    if chosen.startswith("model.weights.") and TASK_FILE in names:
        return Location(files.join(folder, chosen), registry.TASK, shown=folder)
    return locate(files.join(folder, chosen)).noting(f"Chose {chosen} in {folder}.")


def _newest_in(folder: str, names: list[str]) -> str:
    if error := unsupported.by_names(folder, names):
        raise error
    if newest := save_order.newest(folder, locate):
        return newest
    inner = [name for child in names[-3:] for name in files.names_in(files.join(folder, child))]
    if error := unsupported.by_names(folder, inner):
        raise error
    if subfolders := save_order.subfolders_with_weights(folder):
        way_out = f"Pass one, such as {files.join(folder, subfolders[0])}. AutoResume takes a run's newest by itself."
        raise file_error(folder, f"has weights only in its subfolders: {some(subfolders)}", way_out)
    raise file_error(folder, f"holds no weights (it has: {some(names) or 'nothing'})", "Pass a weight file.")


def _by_state_file(folder: str, state: str) -> Location:
    named = runs.named_by_state(state)
    current = runs.base_name(named[0])
    if found := _beside(folder, named[0]):
        moved = os.path.abspath(files.join(folder, named[0])) != os.path.abspath(found.path) and named[0] != current
        return found.noting(f"{state} names {named[0]}" + ("; took the files beside it." if moved else "."))
    present = runs.checkpoints_in(folder, unfinished=True)
    if current in present:
        raise _without_index(files.join(folder, current))
    if not present:
        raise file_error(
            state,
            f"names {named[0]}, and no checkpoint is beside it",
            "Copy its files there, or pass their path.",
        )
    alike = [name for name in present if save_names.is_other_step(name, current)]
    if not alike:
        raise runs.of_another_series(state, current, present)
    chosen = save_order.newest(folder, locate, alike) or current
    warning = Warn.STEP_GONE(state=state, named=current, taken=chosen)
    return replace(locate(files.join(folder, chosen)), warnings=(warning,))


def _beside(folder: str, written: str) -> Location | None:
    """The checkpoint that a state file names, looked for only within the state file's folder."""
    parts = written.replace("\\", "/").split("/")
    is_relative = parts[0] and ":" not in parts[0] and ".." not in parts
    tails = [parts, parts[-1:]] if is_relative else [parts[-1:]]
    for tail in tails:
        path = files.join(folder, *tail)
        if "\0" in path:
            continue
        if found := _checkpoint_at(path):
            return found
        if files.is_file(path) and not runs.is_state_file(path):
            return Location(path, sniff.format_of(path))
    return None


def _not_found(path: str) -> SessInitError:
    folder, name = files.split(path.rstrip("/") or path)
    listed = files.names_in(folder)
    if any(runs.prefix_of(other) == name and ".data-" in other for other in listed):
        return _without_index(path)
    if any(runs.index_of(other) == name != other for other in listed):
        way_out = "Copy it beside its shards, or use an earlier checkpoint."
        return file_error(path, "this index is missing", way_out, is_damage=True)
    if path.startswith(("http://", "https://")):
        return file_error(path, "no such file, folder or checkpoint", "Check the address.")
    if os.path.islink(path):
        return file_error(path, f"is a link to {os.readlink(path)}, which does not exist", "Fetch its target.")
    while folder and not files.is_folder(folder) and files.split(folder)[0] != folder:
        folder, name = files.split(folder)
    neighbours = sorted({runs.prefix_of(other) for other in files.names_in(folder)})[:5000]
    close = [files.join(folder, other) for other in difflib.get_close_matches(name, neighbours, 3)]
    way_out = (
        f"Did you mean {' or '.join(close)}?" if close else f"{folder or '.'} has: {some(neighbours) or 'nothing'}."
    )
    return file_error(path, "no such file, folder or checkpoint", way_out)
