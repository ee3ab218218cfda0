"""The JSON files that spread a model over shards."""

import json
from collections.abc import Callable

from sessinit.core.errors import damaged, file_error, some
from sessinit.sources import files
from sessinit.sources.source import Source, parsing


class ShardIndex:
    """`holders`: each key with the names of the files that hold it. `names`: those of all the files."""

    def __init__(self, path: str) -> None:
        with files.File(path) as file, parsing(path, "the shard index"):
            index = json.loads(file.read_text())
            if not isinstance(index, dict) or "weight_map" not in index:
                raise file_error(path, "is JSON, but no shard index: it has no weight_map", "Pass the weight file.")
            listed = index["weight_map"].items()
            self.path, self.holders = path, {key: [held] if isinstance(held, str) else held for key, held in listed}
            self.names = sorted(files.require_within(path, name) for name in set().union(*self.holders.values()))
        if not self.names:
            raise damaged(path, "it lists no shard")

    def paths(self) -> list[str]:
        """Those of the shards, which must all be there."""
        paths = [files.beside(self.path, name) for name in self.names]
        if missing := [shard for shard in paths if not files.is_file(shard)]:
            way_out = "Download or copy them beside the index."
            raise file_error(self.path, f"these shards are missing: {some(missing)}", way_out, is_damage=True)
        return paths


def read_sharded(source: Source, path: str, read_shard: Callable[[Source, str], None]) -> None:
    """Gather tensors that are each whole in one shard."""
    index = ShardIndex(path)
    for name, shard_path in zip(index.names, index.paths(), strict=True):
        shard = source.cleanup.enter_context(Source(shard_path, source.format, files=source.files))
        with parsing(shard_path, "the shard"):
            read_shard(shard, shard_path)
        for key, tensor in shard.tensors.items():
            if name in index.holders.get(key, [name]):
                source.add(key, tensor)
        source.notes += shard.notes
        tied = {alias: held.name for alias, held in shard.aliases.items() if held.name in source.entries}
        source.aliases.update({alias: source.entries[held] for alias, held in tied.items()})
        source.written_by = source.written_by or shard.written_by
    if absent := [key for key in index.holders if key not in source.entries and key not in source.aliases]:
        raise damaged(path, f"it lists {some(absent)}, which the named shards do not hold")
