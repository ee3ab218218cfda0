"""Files and folders that sessinit does not read, by their true names and with the way out."""

import re
from collections.abc import Collection

from sessinit.core.errors import SessInitError, file_error
from sessinit.core.text import decode_text

UNPACK = "Unpack it first, and pass the weight file inside."
_EXPORT = "Load the checkpoint that it was made from, or export its weights to safetensors or npz."
_ORBAX = (
    "is an Orbax checkpoint, which sessinit does not read",
    "Restore it with orbax.checkpoint and pass SmartInit the dict, or save it with flax.serialization.to_bytes.",
)
_DISTRIBUTED = (
    "is a torch.distributed checkpoint, which sessinit does not read",
    "Make one file of it: python -m torch.distributed.checkpoint.format_utils dcp_to_torch FOLDER model.pt",
)
_PLACEHOLDERS = [
    (rb"version https://git-lfs", "is a Git LFS pointer, not the file itself", "Fetch it with: git lfs pull"),
    (
        rb"(?i)\s*(<!doctype html|<html|<head|<\?xml|<!--)",
        "is an HTML page, which a download returned instead of the file",
        "Download it again from the direct link; it may need a login.",
    ),
]
_BY_CONTENT = [
    *_PLACEHOLDERS,
    (rb"\x1f\x8b", "is a gzip archive", "Unpack it first (tar -xzf, or gunzip), and pass the weight file inside."),
    (
        rb"(?s)(?=.{257}ustar)(\./\./@PaxHeader.{1522})?(sys_info|pickle|tensors|storages)\0",
        "is in the tar format of PyTorch 0.1, which sessinit does not read",
        "If you trust it, save it again: torch.save(torch.load(path, weights_only=False), new_path).",
    ),
    (rb"(?s).{257}ustar", "is a tar archive", "Unpack it first (tar -xf), and pass the weight file inside."),
    (rb"BZh[1-9]|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!", "is a compressed archive", UNPACK),
    (rb"(?s).{4}TFL3", "is a TFLite model, which sessinit does not read", _EXPORT),
    (rb"\x08\x01\x12(?s:.{1,5})\n", "is the graph of a SavedModel", "Pass the folder, with its variables/ inside."),
    (rb"\x0c\xdb(\x3a\x2a|\x20\xde)", *_ORBAX),
]
_BY_NAME = [
    (r".*\.distcp|\.metadata", *_DISTRIBUTED),
    (r"_METADATA|_CHECKPOINT_METADATA|manifest\.ocdbt|_sharding", *_ORBAX),
]


def _first(path: str, head: bytes, known: list[tuple[bytes, str, str]]) -> SessInitError | None:
    as_text = decode_text(head, "replace").encode()
    for pattern, cause, way_out in known:
        if re.match(pattern, head) or re.match(pattern, as_text):
            return file_error(path, cause, way_out)
    return None


def placeholder(path: str, head: bytes) -> SessInitError | None:
    """What a download or a clone leaves in a file's place."""
    return _first(path, head, _PLACEHOLDERS)


def by_content(path: str, head: bytes) -> SessInitError | None:
    if re.search(r"shard[0-9]+of[0-9]+(\.bin)?$", path) and not placeholder(path, head):
        return file_error(path, "is one shard of a TensorFlow.js model", "Pass its model.json.")
    return _first(path, head, _BY_CONTENT)


def by_names(path: str, names: Collection[str]) -> SessInitError | None:
    """`names`: those in a folder, or a file's own."""
    for pattern, cause, way_out in _BY_NAME:
        if any(re.fullmatch(pattern, name) for name in names):
            return file_error(path, cause, way_out)
    return None
