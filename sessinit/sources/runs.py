"""The weight files in a folder, the files that make up one save, and the `checkpoint` state file."""

import contextlib
import re
from collections.abc import Callable, Iterable
from typing import TypeVar

from sessinit.core.errors import SessInitError, damaged, file_error, some
from sessinit.core.text import decode_text, natural_key
from sessinit.sources import files, registry, save_names, sniff
from sessinit.sources.source import parsing
from sessinit.sources.tensorflow import messages, v1

T = TypeVar("T")
STATE_FILE = "checkpoint"
_ASKED = 4
_KERAS_SHARD = re.compile(r"(.+)_[0-9]{5}\.weights\.h5", re.DOTALL)
_HUB_SHARD = re.compile(r"(.+)-[0-9]{5}-of-[0-9]{5}(\.safetensors|\.bin|\.h5)")
_PART = re.compile(r"(.+)\.(index|meta|data-[0-9?]{5}-of-[0-9]{5})", re.DOTALL)
_WRITTEN_FIRST = re.compile(r"\.data-|_temp(_[0-9a-f]+)?$|\.tempstate|^(variables|assets)$")  # in a save's folder
_QUOTED = re.compile(r"""(["'])(.*)\1""")
_ESCAPE = re.compile(r"""\\(\\|["']|[0-3][0-7]{2}|x[0-9a-fA-F]{2})""")
WEIGHT_SUFFIXES = (
    ".h5",
    ".hdf5",
    ".keras",
    ".npz",
    ".npy",
    ".safetensors",
    ".pt",
    ".pth",
    ".pth.tar",
    ".bin",
    ".ckpt",
)
EXPORT_SUFFIXES = (".onnx", ".gguf", ".msgpack", ".pkl", ".pickle", "model.json")
# What a model's folder on a hub holds, in the order of preference.
PREFERENCE = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "tf_model.h5",
    "tf_model.h5.index.json",
    "model.weights.h5",
    "model.weights.json",
)


def prefix_of(name: str) -> str:
    """The checkpoint that a file belongs to, by its name; any other file stands for itself."""
    if part := _PART.fullmatch(name):
        return part[1]
    shard = v1.SHARD.fullmatch(name)
    return f"{shard[1]}-?????-of-{shard[3]}" if shard else name


def is_complete(path: str) -> bool:
    """Whether the save's files are there. It asks for a listing, which raises where the disk fails."""
    folder, name = files.split(path.rstrip("/"))
    listed = files.names_in(folder)
    if name not in listed:
        has_shards = any(prefix_of(other) == name for other in listed if not other.endswith((".index", ".meta")))
        return has_shards and ("?????" in name or name + ".index" in listed)
    return not files.is_folder(path) or not all(map(_WRITTEN_FIRST.search, files.names_in(path)))


def require_damage(error: SessInitError, path: str) -> None:
    """Raise the error unless the save itself is at fault: damaged or incomplete.

    After any other failure the save may be sound, and going on from an older one would overwrite its work.
    """
    if not files.is_remote(path):
        folder, name = files.split(path.rstrip("/"))
        _require_in_reach(folder, [n for n in files.names_in(folder) if name in (n, prefix_of(n), index_of(n))])
    if not error.is_damage and is_complete(path):
        raise error


def _require_in_reach(folder: str, names: list[str]) -> None:
    """A local file seems to be missing if permissions, a failing disk or a dangling link hide it."""
    for path in (files.join(folder, name) for name in names):
        if not files.is_file(path):
            files.require_reachable(path)
            _require_in_reach(path, files.names_in(path))


def is_state_file(path: str) -> bool:
    if not files.is_file(path):
        return False
    with files.File(path) as file:
        head = decode_text(file.read(0, min(file.size, 4096)), "replace")
    return bool(re.search(r"^\s*(all_)?model_checkpoint_path", head, re.MULTILINE)) and "\0" not in head


def named_by_state(path: str) -> list[str]:
    """The current checkpoint, then the earlier ones from the newest, as written."""
    with files.File(path) as file, parsing(path, "the state file"):
        state = messages.parse_text("CheckpointState", _QUOTED.sub(_with_sound_escapes, file.read_text()))
    written = [state.model_checkpoint_path, *reversed(state.all_model_checkpoint_paths)]
    named = [messages.text(name) for name in written if name]
    if not named:
        raise damaged(path, "it names no checkpoint")
    return list(dict.fromkeys(named))


def _with_sound_escapes(quoted: re.Match[str]) -> str:
    """People type Windows paths into the file without doubling their backslashes."""
    return quoted[0].replace("\\", "\\\\") if "\\" in _ESCAPE.sub("", quoted[2]) else quoted[0]


def base_name(written: str) -> str:
    return re.split(r"[/\\]", written)[-1]


def checkpoints_in(folder: str, unfinished: bool = False) -> list[str]:
    """The names of the TensorFlow checkpoints; with `unfinished`, also of those that lack an index."""
    names = [name for name in files.names_in(folder) if not name.startswith(".")]
    parts = [name for name in names if prefix_of(name) != name and not name.endswith(".meta")]
    found = {prefix_of(name) for name in parts if unfinished or ".data-" not in name}
    if not found:
        unknown = [name for name in names if name.endswith(".ckpt") or not name.endswith(WEIGHT_SUFFIXES)]
        formats = by_series(unknown, lambda name: _format_if_any(files.join(folder, name)))
        found = {name for name, format in formats.items() if format == registry.V1_CHECKPOINT}
    return sorted(found, key=natural_key)


def weight_files_in(folder: str, exports: bool = False) -> list[str]:
    """The names of other weight files and SavedModels. One that is named like a weight file counts even if damaged.

    `exports`: those in the formats of other runtimes, in place of the rest.
    """
    names = [name for name in files.names_in(folder) if not name.startswith(".") and ".tempstate" not in name]
    found = [] if exports else [name for name in names if name.endswith(WEIGHT_SUFFIXES)]
    unknown = [name for name in names if not name.endswith(WEIGHT_SUFFIXES)]
    parts: set[str] = set()
    for name, format in by_series(unknown, lambda name: _format_if_any(files.join(folder, name))).items():
        if not format:
            continue
        if format == registry.SHARDED_KERAS:
            parts.update(other for other in names if index_of(other) == name != other)
        else:
            with contextlib.suppress(SessInitError):
                parts.update(registry.named(format).parts(files.join(folder, name)))
        if registry.named(format).is_export == exports:
            found.append(name)
    if not exports:
        models = by_series(unknown, lambda name: _is_saved_model(files.join(folder, name)))
        found += [name for name, is_model in models.items() if is_model]
    return sorted((name for name in found if name not in parts), key=natural_key)


def _is_saved_model(path: str) -> bool:
    """Its variables are written first, and load without the graph."""
    parts = (files.join(path, "saved_model.pb"), files.join(path, "variables", "variables.index"))
    return any(map(files.is_file, parts))


def index_of(name: str) -> str:
    """The index that a shard belongs to, by its name. Any other file stands for itself."""
    if shard := _KERAS_SHARD.fullmatch(name):
        return f"{shard[1]}.weights.json"
    shard = _HUB_SHARD.fullmatch(name)
    return f"{shard[1]}{shard[2]}.index.json" if shard else name


def by_series(names: Iterable[str], ask: Callable[[str], T]) -> dict[str, T]:
    """An answer for each name. Of a long series only a few are asked, since each may cost several requests."""
    series: dict[str, list[str]] = {}
    for name in sorted(names, key=natural_key, reverse=True):
        series.setdefault(save_names.read(name).series, []).append(name)
    answers = {}
    for members in series.values():
        asked = {name: ask(name) for name in dict.fromkeys([*members[:_ASKED], members[-1]])}
        usual = next(filter(None, asked.values()), asked[members[-1]])
        answers.update({name: asked.get(name, usual) for name in members})
    return answers


def _format_if_any(path: str) -> str:
    try:
        return sniff.format_of(path) if files.is_file(path) else ""
    except SessInitError:
        return ""


def of_another_series(state: str, named: str, present: list[str]) -> SessInitError:
    cause = f"names {named}, which is gone, and what is beside it is of another series: {some(present)}"
    return file_error(state, cause, f"Copy {named} there, or give SmartInit the path of the one that you mean.")
