"""The containers that Keras writes: .h5, .weights.h5, .keras and .weights.json, and KerasHub's tasks and .lora.h5."""

import contextlib
import json
import tempfile

from sessinit.conventions.lora_names import HUB_RANK
from sessinit.conventions.writers import BACKBONE
from sessinit.core import limits
from sessinit.core.errors import damaged, some
from sessinit.sources import archive, files
from sessinit.sources.files import File, reporting
from sessinit.sources.keras import groups, hdf5, legacy, lora_factors
from sessinit.sources.python.unpickle import as_text
from sessinit.sources.shard_index import ShardIndex
from sessinit.sources.source import Source, parsing
from sessinit.sources.spans import Span

WEIGHTS_MEMBER = "model.weights.h5"
_DEEPEST = 32
TASK_FILE = "task.weights.h5"


def read_hdf5(source: Source, path: str) -> None:
    found = hdf5.add_datasets(source, source.open(path))
    home = legacy.home_of(found)
    if home is not None:
        legacy.describe(source, found, home)
    elif HUB_RANK in source.entries:
        lora_factors.describe_hub_file(source)
    elif names := _layer_names(found):
        groups.describe(source, names, None, _assets_beside(source, path))


def _assets_beside(source: Source, path: str) -> dict[str, Span]:
    """Those of a model that was saved unzipped."""
    folder, name = files.split(path)
    spans: dict[str, Span] = {}
    if name != WEIGHTS_MEMBER or not files.is_available(files.join(folder, "config.json")):
        return spans
    queue = ["assets"]
    for inner in queue:
        if files.is_available(full := files.join(folder, inner)):
            file = source.open(full)
            spans[inner] = Span(file, 0, file.size, inner)
        elif inner.count("/") < _DEEPEST:
            with contextlib.suppress(files.Forbidden):
                queue += [f"{inner}/{child}" for child in files.names_in(full)]
    return spans


def _layer_names(found: hdf5.Groups) -> dict[str, str]:
    return {
        path: as_text(group.attrs.get("name", "")) for path, group in found.items() if groups.is_own_variables(path)
    }


def read_zip(source: Source, path: str) -> None:
    file = source.open(path)
    members = archive.members(file)
    name = min((name for name in members if name.endswith(WEIGHTS_MEMBER)), key=len)
    weights, home = members[name], name.removesuffix(WEIGHTS_MEMBER)
    config = None
    if config_member := members.get(home + "config.json"):
        limits.require(path, "header size", config_member.size, limits.HEADER_BYTES)
        config = json.loads(config_member.read())
    if weights.seekable:
        found = hdf5.add_datasets(source, file, weights)
    else:
        weights.verify()
        with reporting(path, "unpacked"):
            unpacked = source.cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            unpacked.writelines(weights.chunks())
            unpacked.flush()
        found = hdf5.add_datasets(source, source.cleanup.enter_context(File(path, unpacked)))
        for tensor in source.tensors.values():
            tensor.checksummed = True
    assets = {key.removeprefix(home): span for key, span in members.items() if key.startswith(f"{home}assets/")}
    groups.describe(source, _layer_names(found), config, assets)


def read_sharded(source: Source, path: str) -> None:
    index = ShardIndex(path)
    found: hdf5.Groups = {}
    for shard in index.paths():
        with parsing(shard, "the shard"):
            for name, group in hdf5.add_datasets(source, source.open(shard)).items():
                if name not in found or "name" in group.attrs:
                    found[name] = group
    if legacy.home_of(found) is not None:  # transformers' shards hold weights by name, and list those as layers
        if len(source.entries) < len(index.holders):
            raise damaged(path, f"it lists {len(index.holders):,} weights, and its shards hold {len(source.entries):,}")
        return
    if absent := [key for key in index.holders if key.strip("/") not in found and key.strip("/") not in source.entries]:
        raise damaged(path, f"it lists {some(absent)}, which the named shards do not hold")
    groups.describe(source, _layer_names(found), None, {})


def read_task(source: Source, path: str) -> None:
    """Put a backbone into its KerasHub task. `path` is the backbone's file, and the task's lies beside it."""
    (read_sharded if path.endswith(".json") else read_hdf5)(source, path)
    task = source.cleanup.enter_context(Source(files.beside(path, TASK_FILE), source.format))
    read_hdf5(task, task.path)
    source.files += task.files
    if not source.tree or not task.tree:
        raise damaged(task.path, "it or the backbone's file beside it holds no Keras model")
    for entry in source.entries.values():
        entry.label = f"{BACKBONE}/{entry.label}"
    for name, entry in task.entries.items():
        entry.name = f"task/{name}"
        source.entries[entry.name], source.tensors[entry.name] = entry, task.tensors[name]
    task.tree.children[BACKBONE], source.tree = source.tree, task.tree
