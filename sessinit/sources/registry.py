"""The formats that sessinit reads. Each is one module and one line here; other packages add theirs by entry point."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial

from sessinit.core.errors import SessInitError
from sessinit.sources import archive, plugins, safetensors, shard_index
from sessinit.sources.exported import flax_files, gguf_files, onnx_files, saved_models, tfjs_files
from sessinit.sources.files import File
from sessinit.sources.keras import hdf5
from sessinit.sources.keras import readers as keras
from sessinit.sources.python import numpy_files, pickles, torch_files
from sessinit.sources.saves import contents, marker
from sessinit.sources.source import Source
from sessinit.sources.tensorflow import bundle, frozen, table, v1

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
    head: bytes  # its first kibibyte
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
    return shard_index.shard_names(shard_index.read_index(path))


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
    _export("plain pickle", pickles.read, lambda probe: pickles.looks_like(probe.head)),
)


def _formats() -> Iterator[Format]:
    yield from BUILT_IN
    for name, plugin in plugins.installed().items():
        yield _export(name, partial(plugins.read, plugin), partial(_is_its_own, plugin))


def _is_its_own(plugin: plugins.Plugin, probe: Probe) -> bool:
    return plugin.recognises(probe.head)


def recognise(probe: Probe) -> str | None:
    return next((format.name for format in _formats() if format.recognises(probe)), None)


def named(name: str) -> Format:
    for format in _formats():
        if format.name == name:
            return format
    raise SessInitError(f"No format is called {name!r}.")
