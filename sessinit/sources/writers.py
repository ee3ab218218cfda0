"""Writing checkpoints, npz and safetensors: one tensor at a time, and in place only once complete."""

import contextlib
import os
import re
import shutil
import struct
import uuid
import zipfile
from collections.abc import Callable, Iterator, Mapping
from typing import BinaryIO

import numpy as np

from sessinit.core import dtypes
from sessinit.core.errors import file_error, some
from sessinit.sources import files, runs, safetensors
from sessinit.sources.spans import crc32c
from sessinit.sources.tensorflow import bundle, messages, protos, table
from sessinit.sources.tensorflow.table import encode_varint
from sessinit.sources.tensors import Tensor

Tensors = Mapping[str, Tensor]
_ONLY_SHARD = ".data-00000-of-00001"
# Whoever writes one of these suffixes expects that format, and not a checkpoint with it in its prefix.
_NOT_WRITTEN = re.compile(
    r"\.(h5|hdf5?|keras|pb|pbtxt|meta|tflite|lite|litert|tfjs|json|npy|pkl|pickle|joblib|mat|pt|pth|pt2|pte|ptl|torch|bin"
    r"|safetensor|sft|onnx|ort|gguf|ggml|msgpack|flax|orbax|mlmodel|mlpackage|engine|trt|caffemodel|pdparams"
    r"|zip|tar|gz|tgz|bz2|xz|zst|7z|txt|csv|ya?ml|xml|parquet)$",
    re.IGNORECASE,
)


def format_for(path: str) -> str:
    if _NOT_WRITTEN.search(path):
        raise file_error(path, "sessinit does not write this format", "Use .safetensors, .npz or a checkpoint prefix.")
    return next((name for name in ("npz", "safetensors") if path.lower().endswith("." + name)), "checkpoint")


def existing_outputs(path: str) -> list[str]:
    """The files that writing to `path` would replace."""
    if format_for(path) != "checkpoint":
        return [path] * files.is_file(path)
    folder, prefix = files.split(path.removesuffix(".index"))
    parts = [name for name in files.names_in(folder) if runs.prefix_of(name) == prefix != name]
    return [files.join(folder, name) for name in parts if not name.endswith(".meta")]


def write(path: str, tensors: Tensors, layout: str = "", when_read: Callable[[], None] = lambda: None) -> None:
    """`layout`: the library whose layout the tensors have, which safetensors records.

    `when_read` is called before anything is replaced. Windows cannot replace a file that is open.
    """
    format = format_for(path)
    if not files.split(path)[1] or files.is_folder(path):
        raise file_error(path, "is a folder", "Add the name to write within it.")
    _require_writable(path, format, tensors)
    with files.reporting(path, "written"):
        files.make_folder(files.split(path)[0])
        if format == "checkpoint":
            _write_checkpoint(path.removesuffix(".index"), tensors, when_read)
        else:
            with _replacing([path]) as (stream,):
                if format == "npz":
                    _write_npz(stream, tensors)
                else:
                    _write_safetensors(stream, tensors, layout)
                when_read()


def write_bytes(path: str, data: bytes) -> None:
    with files.reporting(path, "written"):
        files.make_folder(files.split(path)[0])
        with _replacing([path]) as (stream,):
            stream.write(data)


def _require_writable(path: str, format: str, tensors: Tensors) -> None:
    holds: dict[str, Callable[[str], bool]] = {
        "checkpoint": lambda dtype: dtype in protos.DTYPES.values() and dtype != dtypes.VARIANT,
        "npz": lambda dtype: (
            dtype == dtypes.STRING or (dtype != dtypes.VARIANT and dtypes.to_numpy(dtype).isbuiltin == 1)
        ),
        "safetensors": lambda dtype: dtype in safetensors.DTYPES.values(),
    }
    if misfits := [f"{name} ({t.dtype})" for name, t in tensors.items() if not holds[format](t.dtype)]:
        raise file_error(path, f"{format} cannot hold {some(misfits)}", "Cast or drop them, or choose another format.")
    reserved = {"safetensors": "__metadata__"}.get(format)
    if unusable := [
        repr(n) for n in tensors if not n or n == reserved or "\0" in n or n.encode(errors="replace").decode() != n
    ]:
        raise file_error(path, f"{format} cannot hold the names {some(unusable)}", "Rename them.")


@contextlib.contextmanager
def _replacing(paths: list[str]) -> Iterator[list[BinaryIO]]:
    """Streams to temporary files, which take the paths' places together or not at all."""

    def beside(path: str) -> str:
        return files.join(files.split(path)[0], f".sessinit-{uuid.uuid4().hex}.tmp")

    new, old = [beside(path) for path in paths], [beside(path) for path in paths]
    try:
        with contextlib.ExitStack() as stack:
            streams = [stack.enter_context(files.open_for_writing(path)) for path in new]
            for path, fresh in zip(paths, new, strict=True):
                if not files.is_remote(path):
                    with contextlib.suppress(OSError):  # there is no earlier file, or the disk keeps no modes
                        shutil.copymode(path, fresh)  # before any value is in it
            yield streams
            for path, stream in zip(new, streams, strict=True):
                stream.flush()
                if not files.is_remote(path):
                    os.fsync(stream.fileno())
        with contextlib.ExitStack() as undo:
            for path, fresh, kept in zip(paths[:-1], new, old, strict=False):
                if files.is_file(path):
                    files.replace(path, kept)
                    undo.callback(files.replace, kept, path)
                files.replace(fresh, path)
                undo.callback(files.remove, path)
            files.replace(new[-1], paths[-1])
            undo.pop_all()
    finally:
        for path in new + old:
            files.remove(path)


def _write_in_pieces(stream: BinaryIO, data: memoryview | bytes) -> None:
    for start in range(0, len(data), 1 << 22):
        stream.write(bytes(data[start : start + (1 << 22)]))


def _write_checkpoint(prefix: str, tensors: Tensors, when_read: Callable[[], None]) -> None:
    codes = {name: code for code, name in protos.DTYPES.items()}
    stale = set(existing_outputs(prefix + ".index")) - {prefix + ".index", prefix + _ONLY_SHARD}
    rows = [(b"", messages.make("BundleHeader", num_shards=1, version={"producer": 1}).SerializeToString())]
    offset = 0
    with _replacing([prefix + _ONLY_SHARD, prefix + ".index"]) as (shard, index):
        for name in sorted(tensors, key=str.encode):
            tensor = tensors[name]
            data, crc = _bundle_bytes(tensor)
            _write_in_pieces(shard, data)
            shape = messages.make("Shape", dim=[{"size": size} for size in tensor.shape]).SerializeToString()
            place = {"offset": offset, "size": len(data), "crc32c": table.mask(crc)}
            entry = messages.make("BundleEntry", dtype=codes[tensor.dtype], shape=shape, **place)
            rows.append((name.encode(), entry.SerializeToString()))
            offset += len(data)
        index.write(table.encode_table(rows))
        when_read()
    for path in stale:
        files.remove(path)


def _bundle_bytes(tensor: Tensor) -> tuple[memoryview | bytes, int]:
    value = tensor.read()
    if tensor.dtype != dtypes.STRING:
        return dtypes.as_bytes(value), crc32c(dtypes.as_bytes(value))
    lengths = [len(item) for item in value.flat]
    crc = bundle.lengths_crc(lengths)
    body = struct.pack("<I", table.mask(crc)) + b"".join(value.flat)
    return b"".join(map(encode_varint, lengths)) + body, crc32c(body, crc)


def _write_npz(stream: BinaryIO, tensors: Tensors) -> None:
    with zipfile.ZipFile(stream, "w") as archive:
        for name, tensor in tensors.items():
            value = tensor.read()
            if tensor.dtype == dtypes.STRING:
                if any(item.endswith(b"\0") for item in value.flat):
                    raise file_error(name, "npz drops the NUL bytes that end these strings", "Write a checkpoint.")
                value = value.astype(bytes)
            with archive.open(name + ".npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, value, allow_pickle=False)


def _write_safetensors(stream: BinaryIO, tensors: Tensors, layout: str) -> None:
    header, names = safetensors.lay_out({name: (t.dtype, t.shape) for name, t in tensors.items()}, layout)
    stream.write(header)
    for name in names:
        _write_in_pieces(stream, dtypes.as_bytes(tensors[name].read()))
