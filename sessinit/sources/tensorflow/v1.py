"""V1 checkpoints: one table per shard, with the values inside."""

import functools
import re

from sessinit.core.entries import Region, Shape
from sessinit.core.errors import file_error
from sessinit.sources import files
from sessinit.sources.source import Source
from sessinit.sources.tensorflow import forget_bias, graph_files, messages, protos, table
from sessinit.sources.tensors import Sliced, Tensor, region_shape

SHARD = re.compile(r"(.*)-([0-9]{5}|\?{5})-of-([0-9]{5})", re.DOTALL)


def read(source: Source, path: str) -> None:
    described: dict[str, tuple[Shape, str]] = {}
    pieces: dict[str, list[tuple[Region, Tensor]]] = {}
    for shard in _shards(path):
        for key, value in table.rows(source.open(shard)):
            message = messages.parse("SavedTensorSlices", value)
            if not key:
                for meta in message.meta.tensor:
                    name = messages.text(meta.name)
                    described[name] = protos.shape_of(shard, name, meta.shape), protos.dtype_of(shard, name, meta.type)
                continue
            name = messages.text(message.data.name)
            shape, dtype = described[name]
            region = protos.region_of(protos.extents_of(message.data.slice), shape)
            piece = protos.tensor_of(shard, name, message.data.data, region_shape(region), dtype, False)
            pieces.setdefault(name, []).append((region, piece))
    for name, (shape, dtype) in described.items():
        tensor = Sliced(path, name, shape, dtype, pieces.get(name, []))
        if not tensor.holds(None):
            raise tensor.gap
        source.add(name, tensor)
    source.find_graph = functools.partial(graph_files.find, path)
    forget_bias.describe(source)


def _shards(path: str) -> list[str]:
    match = SHARD.fullmatch(path)
    if not match:
        return [path]
    shards = [f"{match[1]}-{number:05d}-of-{match[3]}" for number in range(int(match[3]))]
    for shard in shards:
        if not files.is_file(shard):
            raise file_error(
                shard, "this shard is missing", "Copy every shard of the checkpoint together.", is_damage=True
            )
    return shards
