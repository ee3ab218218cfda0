"""Telling a file's format from its content, and opening it."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from sessinit.core.errors import SessInitError, damaged, file_error, some
from sessinit.core.text import decode_text
from sessinit.sources import archive, safetensors, shard_index
from sessinit.sources.files import File
from sessinit.sources.keras import hdf5
from sessinit.sources.keras import readers as keras
from sessinit.sources.python import numpy_files, torch_files
from sessinit.sources.source import Source, parsing
from sessinit.sources.tensorflow import bundle, frozen, table, v1

CHECKPOINT = "TensorFlow checkpoint"
V1_CHECKPOINT = "TensorFlow V1 checkpoint"
SAVED_MODEL = "SavedModel"
TENSORFLOW_CHECKPOINTS = (CHECKPOINT, V1_CHECKPOINT, SAVED_MODEL)


@dataclass(frozen=True)
class Probe:
    """What a format may look at to recognise a file."""

    file: File
    head: bytes
    members: list[str]  # of a zip
    shards: str  # the format of the files that a shard index names

    def has_member(self, ending: str) -> bool:
        return any(name.endswith(ending) for name in self.members)


@dataclass(frozen=True)
class Format:
    read: Callable[[Source, str], None]
    recognises: Callable[[Probe], bool] = lambda probe: False


def _sharded(of: str) -> Format:
    def read_shard(source: Source, path: str) -> None:
        FORMATS[of].read(source, path)

    return Format(partial(shard_index.read_sharded, read_shard=read_shard), lambda probe: probe.shards == of)


FORMATS = {
    CHECKPOINT: Format(bundle.read),
    SAVED_MODEL: Format(bundle.read),
    "HDF5": Format(keras.read_hdf5, lambda probe: probe.head.startswith(hdf5.MAGIC)),
    "Keras archive": Format(keras.read_zip, lambda probe: probe.has_member(keras.WEIGHTS_MEMBER)),
    "sharded Keras weights": Format(keras.read_sharded, lambda probe: probe.shards == "HDF5"),
    "PyTorch": Format(torch_files.read_zip, lambda probe: probe.has_member("data.pkl")),
    "sharded PyTorch": _sharded("PyTorch"),
    "legacy PyTorch": Format(torch_files.read_legacy, lambda probe: torch_files.is_legacy(probe.head)),
    "sharded legacy PyTorch": _sharded("legacy PyTorch"),
    "npz": Format(
        numpy_files.read_npz,
        lambda probe: probe.has_member(".npy") or probe.head.startswith(archive.MAGICS[1]),
    ),
    "npy": Format(numpy_files.read_npy, lambda probe: probe.head.startswith(numpy_files.MAGIC)),
    V1_CHECKPOINT: Format(v1.read, lambda probe: table.is_table(probe.file)),
    "safetensors": Format(safetensors.read, lambda probe: safetensors.looks_like(probe.head)),
    "sharded safetensors": _sharded("safetensors"),
    "frozen GraphDef": Format(frozen.read, lambda probe: frozen.looks_like(probe.head)),
}

_EXPORT = "Load the checkpoint that it was made from, or export its weights to safetensors or npz."
_UNPACK = "Unpack it first, and pass the weight file inside."
_OTHER_FILES = [
    (rb"version https://git-lfs", "is a Git LFS pointer, not the file itself", "Fetch it with: git lfs pull"),
    (
        rb"(?i)\s*(<!doctype html|<html|<head|<\?xml|<!--)",
        "is an HTML page, which a download returned instead of the file",
        "Download it again from the direct link; it may need a login.",
    ),
    (
        rb"\x1f\x8b",
        "is a gzip archive",
        "Unpack it first (tar -xzf, or gunzip), and pass the weight file inside.",
    ),
    (rb"(?s).{257}ustar", "is a tar archive", "Unpack it first (tar -xf), and pass the weight file inside."),
    (rb"BZh[1-9]|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!", "is a compressed archive", _UNPACK),
    (rb"GGUF", "is a GGUF model, which sessinit does not read", _EXPORT),
    (rb"(?s).{4}TFL3", "is a TFLite model, which sessinit does not read", _EXPORT),
    (
        rb"\x08\x01\x12(?s:.{1,5})\n",
        "is the graph of a SavedModel",
        "Pass the folder, with its variables/ inside.",
    ),
    (
        rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x3a\x42]",
        "is an ONNX model, which sessinit does not read",
        _EXPORT,
    ),
    (
        rb"\x80[\x02-\x05]",
        "is a plain pickle, which cannot be read safely",
        "If you trust it, load it yourself and pass SmartInit the dict.",
    ),
]


def format_of(path: str, follow_index: bool = True) -> str:
    with File(path) as file, parsing(path, "its content"):
        if not file.size:
            raise damaged(path, "it is empty")
        head = file.read(0, min(file.size, 1024))
        members = [info.filename for info in archive.listing(file)] if head.startswith(archive.MAGICS) else []
        shards = ""
        text = decode_text(head, "replace")
        if follow_index and re.match(r'\s*\{\s*("|\}|$)', text) and "\0" not in text:
            shards = format_of(shard_index.shard_paths(path, shard_index.read_index(path))[0], False)
        probe = Probe(file, head, members, shards)
        for name, candidate in FORMATS.items():
            if candidate.recognises(probe):
                return name
        raise _not_weights(probe, text)


def _not_weights(probe: Probe, text: str) -> SessInitError:
    path = probe.file.path
    for pattern, cause, way_out in _OTHER_FILES:
        if re.match(pattern, probe.head) or re.match(pattern, text.encode()):
            return file_error(path, cause, way_out)
    if probe.members:
        return file_error(path, f"is a zip archive of other files ({some(probe.members)})", _UNPACK)
    return file_error(
        path,
        f"is no weight file that sessinit knows, or is cut short or damaged (it starts with {probe.head[:12]!r})",
        "sessinit reads TensorFlow checkpoints, SavedModels, frozen graphs, Keras, NumPy, safetensors and PyTorch.",
    )


def open_as(path: str, format: str) -> Source:
    source = Source(path, format)
    try:
        with parsing(path, f"the {format} data"):
            FORMATS[format].read(source, path)
    except BaseException:
        source.close()
        raise
    return source
