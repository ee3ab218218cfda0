"""The JSON files that spread a model over shards."""

import json
from collections.abc import Callable

from sessinit.core.errors import damaged, file_error, some
from sessinit.sources import files
from sessinit.sources.source import Source, parsing


def read_index(path: str) -> dict[str, list[str]]:
    """Each key with the names of the files that hold it."""
    with files.File(path) as file, parsing(path, "the shard index"):
        index = json.loads(file.read_text())
        if not isinstance(index, dict) or "weight_map" not in index:
            raise file_error(path, "is JSON, but no shard index: it has no weight_map", "Pass the weight file.")
        listed = {key: [held] if isinstance(held, str) else list(held) for key, held in index["weight_map"].items()}
        for name in {name for names in listed.values() for name in names}:
            files.require_within(path, name)
    if not any(listed.values()):
        raise damaged(path, "it lists no shard")
    return listed


def shard_names(index: dict[str, list[str]]) -> list[str]:
    return sorted({name for names in index.values() for name in names})


def shard_paths(path: str, index: dict[str, list[str]]) -> list[str]:
    paths = [files.beside(path, name) for name in shard_names(index)]
    if missing := [shard for shard in paths if not files.is_file(shard)]:
        raise file_error(path, f"these shards are missing: {some(missing)}", "Download or copy them beside the index.")
    return paths


def read_sharded(source: Source, path: str, read_shard: Callable[[Source, str], None]) -> None:
    """Gather tensors that are each whole in one shard."""
    index = read_index(path)
    for name, shard_path in zip(shard_names(index), shard_paths(path, index), strict=True):
        shard = source.cleanup.enter_context(Source(shard_path, source.format, files=source.files))
        with parsing(shard_path, "the shard"):
            read_shard(shard, shard_path)
        for key, tensor in shard.tensors.items():
            if name in index.get(key, [name]):
                source.add(key, tensor)
        source.notes += shard.notes
        tied = {alias: held.name for alias, held in shard.aliases.items() if held.name in source.entries}
        source.aliases.update({alias: source.entries[held] for alias, held in tied.items()})
        source.written_by = source.written_by or shard.written_by
    if absent := [key for key in index if key not in source.entries and key not in source.aliases]:
        raise damaged(path, f"it lists {some(absent)}, which the named shards do not hold")
