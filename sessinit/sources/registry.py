"""The formats that sessinit reads. Each is one module and one line here; other packages add theirs by entry point."""

import importlib.metadata
import io
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import BinaryIO, Protocol

import numpy as np

from sessinit.core import dtypes
from sessinit.core.errors import SessInitError, damaged
from sessinit.sources import archive, safetensors, shard_index
from sessinit.sources.exported import flax_files, gguf_files, onnx_files, tfjs_files
from sessinit.sources.files import File, Window
from sessinit.sources.keras import hdf5
from sessinit.sources.keras import readers as keras
from sessinit.sources.python import numpy_files, torch_files
from sessinit.sources.saves import contents, marker
from sessinit.sources.shard_index import ShardIndex
from sessinit.sources.source import Source, parsing
from sessinit.sources.tensorflow import bundle, constants, frozen, saved_models, table, v1
from sessinit.sources.tensors import Computed, valid_shape

CHECKPOINT = "TensorFlow checkpoint"
V1_CHECKPOINT = "TensorFlow V1 checkpoint"
TASK = "KerasHub task"
SAVED_MODEL = "SavedModel"
SHARDED_KERAS = "sharded Keras weights"
OWN_SAVE = "sessinit save"
TENSORFLOW_CHECKPOINTS = (CHECKPOINT, V1_CHECKPOINT, SAVED_MODEL)


@dataclass(frozen=True)
class Probe:
    """What a format may look at to recognise a file."""

    file: File
    head: bytes  # its first two kibibytes
    members: list[str]  # of a zip
    shards: str  # the format of the files that a shard index names
    keys: Collection[str]  # of a JSON object

    def has_member(self, ending: str) -> bool:
        return any(name.endswith(ending) for name in self.members)


@dataclass(frozen=True)
class Format:
    name: str
    read: Callable[[Source, str], None]
    recognises: Callable[[Probe], bool] = lambda probe: False
    parts: Callable[[str], list[str]] = lambda path: []  # the names of the files beside it that belong to it
    is_export: bool = False  # in a folder, it counts only where there are no other weights


def _shard_names(path: str) -> list[str]:
    return ShardIndex(path).names


def _sharded(name: str, read: Callable[[Source, str], None]) -> Format:
    read_all = partial(shard_index.read_sharded, read_shard=read)
    return Format(f"sharded {name}", read_all, lambda probe: probe.shards == name, _shard_names)


_export = partial(Format, is_export=True)

BUILT_IN = (
    Format(CHECKPOINT, bundle.read),
    Format(SAVED_MODEL, saved_models.read),
    Format(OWN_SAVE, contents.read, lambda probe: marker.KEY in probe.keys, marker.parts),
    Format(TASK, keras.read_task),
    Format("HDF5", keras.read_hdf5, lambda probe: probe.head.startswith(hdf5.MAGIC)),
    Format("Keras archive", keras.read_zip, lambda probe: probe.has_member(keras.WEIGHTS_MEMBER)),
    Format(SHARDED_KERAS, keras.read_sharded, lambda probe: probe.shards == "HDF5", _shard_names),
    Format("PyTorch", torch_files.read_zip, lambda probe: probe.has_member("data.pkl")),
    _sharded("PyTorch", torch_files.read_zip),
    Format("legacy PyTorch", torch_files.read_legacy, lambda probe: torch_files.is_legacy(probe.head)),
    _sharded("legacy PyTorch", torch_files.read_legacy),
    Format("npz", numpy_files.read_npz, lambda p: p.has_member(".npy") or p.head.startswith(archive.MAGICS[1])),
    Format("npy", numpy_files.read_npy, lambda probe: probe.head.startswith(numpy_files.MAGIC)),
    Format(V1_CHECKPOINT, v1.read, lambda probe: table.is_table(probe.file)),
    Format("safetensors", safetensors.read, lambda probe: safetensors.looks_like(probe.head)),
    _sharded("safetensors", safetensors.read),
    Format("frozen GraphDef", frozen.read, lambda probe: frozen.looks_like(probe.head)),
    _export("ONNX", onnx_files.read, lambda probe: onnx_files.looks_like(probe.head), onnx_files.external_files),
    _export("GGUF", gguf_files.read, lambda probe: probe.head.startswith(gguf_files.MAGIC), gguf_files.later_parts),
    _export("Flax msgpack", flax_files.read, lambda probe: flax_files.looks_like(probe.head)),
    _export("TensorFlow.js", tfjs_files.read, lambda probe: tfjs_files.MANIFEST in probe.keys, tfjs_files.shard_names),
    _export("plain pickle", numpy_files.read_pickle, lambda probe: numpy_files.is_pickle(probe.head)),
)


class Plugin(Protocol):
    """What an entry point of the group `sessinit.formats` names, usually a module."""

    def recognises(self, head: bytes) -> bool:
        """Whether a file that begins with these bytes is of this format."""

    def tensors(self, stream: BinaryIO) -> Iterable[tuple[str, Sequence[int], str, Callable[[], np.ndarray]]]:
        """Each tensor's name, shape and dtype, and a function that reads it from the stream."""


def _read_by_plugin(plugin: Plugin, source: Source, path: str) -> None:
    lock = threading.Lock()  # all its functions share one stream

    def checked(name: str, shape: tuple[int, ...], dtype: str, get: Callable[[], np.ndarray]) -> np.ndarray:
        with lock, parsing(path, f"'{name}'"):
            value = np.asarray(get())
        if value.shape != shape or dtypes.from_numpy(value.dtype) != dtype:
            raise damaged(path, f"'{name}' is listed as {dtype} {shape}, and read as {value.dtype} {value.shape}")
        return value

    for name, sizes, dtype, get in plugin.tensors(io.BufferedReader(Window(source.open(path)))):
        shape = valid_shape(path, name, sizes)
        source.add(name, Computed(shape, str(dtype), partial(checked, name, shape, str(dtype), get)))


def _of_plugin(point: importlib.metadata.EntryPoint) -> Format:
    try:
        plugin: Plugin = point.load()
    except Exception as error:
        raise SessInitError(
            f"The plug-in for {point.name} files does not import: {error!r}. Mend or uninstall it."
        ) from error
    return _export(point.name, partial(_read_by_plugin, plugin), lambda probe: plugin.recognises(probe.head))


def _formats() -> Iterator[Format]:
    yield from BUILT_IN
    yield from [_of_plugin(point) for point in importlib.metadata.entry_points(group="sessinit.formats")]


def recognise(probe: Probe) -> str | None:
    return next((format.name for format in _formats() if format.recognises(probe)), None)


def named(name: str) -> Format:
    for format in _formats():
        if format.name == name:
            return format
    raise SessInitError(f"No format is called {name!r}.")


def add_unlisted(source: Source, names: Iterable[str]) -> None:
    """List those of these entries that the file holds and its reader leaves out, such as a graph's constants."""
    constants.add_named(source, names)
