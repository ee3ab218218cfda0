"""V1 checkpoints: one table per shard, with the values inside."""

import re

from sessinit.core.errors import file_error
from sessinit.core.stored import Region, Shape
from sessinit.sources import files
from sessinit.sources.source import Source
from sessinit.sources.tensorflow import protos, table, wire
from sessinit.sources.tensors import Sliced, Tensor, region_shape

SHARD = re.compile(r"(.*)-([0-9]{5}|\?{5})-of-([0-9]{5})", re.DOTALL)


def read(source: Source, path: str) -> None:
    described: dict[str, tuple[Shape, str]] = {}
    pieces: dict[str, list[tuple[Region, Tensor]]] = {}
    for shard in _shards(path):
        for key, value in table.rows(source.open(shard)):
            message = wire.parse(value)
            if not key:
                for meta in wire.children(wire.child(message, 1), 1):
                    name = wire.text(meta, 1)
                    shape = protos.shape_of(shard, name, wire.blob(meta, 2))
                    described[name] = shape, protos.dtype_of(shard, name, wire.number(meta, 3))
                continue
            saved = wire.child(message, 2)
            name = wire.text(saved, 1)
            shape, dtype = described[name]
            region = protos.region_of(protos.extents_of(wire.child(saved, 2)), shape)
            piece = protos.tensor_of(shard, name, wire.child(saved, 3), region_shape(region), dtype, False)
            pieces.setdefault(name, []).append((region, piece))
    for name, (shape, dtype) in described.items():
        source.add(name, Sliced(path, name, shape, dtype, pieces.get(name, [])))
    source.assign_roles_by_name()


def _shards(path: str) -> list[str]:
    match = SHARD.fullmatch(path)
    if not match:
        return [path]
    shards = [f"{match[1]}-{number:05d}-of-{match[3]}" for number in range(int(match[3]))]
    for shard in shards:
        if not files.is_file(shard):
            raise file_error(shard, "this shard is missing", "Copy every shard of the checkpoint together.")
    return shards
