"""Telling a file's format from its content, and opening it."""

import re

from sessinit.core.errors import SessInitError, damaged, file_error, some
from sessinit.core.text import decode_text
from sessinit.sources import archive, registry, shard_index, structure
from sessinit.sources.files import File
from sessinit.sources.registry import Probe
from sessinit.sources.source import Source, parsing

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
        if name := registry.recognise(probe):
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
            registry.named(format).read(source, path)
            if source.tree is None:
                structure.infer(source)
    except BaseException:
        source.close()
        raise
    return source
