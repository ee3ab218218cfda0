"""Telling a file's format from its content, and opening it."""

import json
import re

from sessinit.core import urls
from sessinit.core.errors import SessInitError, damaged, file_error, some
from sessinit.core.text import decode_text
from sessinit.sources import archive, files, registry, structure, unsupported
from sessinit.sources.exported import tfjs_files
from sessinit.sources.files import File
from sessinit.sources.keras import lora_factors
from sessinit.sources.registry import Probe
from sessinit.sources.saves import marker
from sessinit.sources.shard_index import ShardIndex
from sessinit.sources.source import Source, parsing

_SHORTEST_HEADER = 8


def format_of(path: str, follow_index: bool = True) -> str:
    if error := unsupported.by_names(path, [files.split(path)[1]]):
        raise error
    with File(path) as file, parsing(path, "its content"):
        if not file.size:
            raise damaged(path, "it is empty")
        head = file.read(0, min(file.size, 2048))
        members = [info.filename for info in archive.listing(file)] if head.startswith(archive.MAGICS) else []
        shards, keys = "", {}
        text = decode_text(head, "replace")
        if follow_index and re.match(r'\s*\{\s*("|\}|$)', text) and "\0" not in text:
            keys = json.loads(file.read_text())
            if tfjs_files.MANIFEST not in keys and marker.KEY not in keys:
                shards = format_of(ShardIndex(path).paths()[0], False)
        probe = Probe(file, head, members, shards, keys)
        if name := registry.recognise(probe):
            file.keep_fetched()
            return name
        raise _not_weights(probe)


def parts_of(path: str) -> list[str]:
    """The names of the files beside it that belong to it, though they may not be there yet."""
    if marker.numbers([files.split(path)[1]])[0]:
        return marker.parts(path)
    with File(path) as file, parsing(path, "its content"):
        if decode_text(file.read(0, min(file.size, 64)), "replace").lstrip().startswith("{") and path.endswith(".json"):
            return tfjs_files.shard_names(path) if tfjs_files.MANIFEST in file.read_text() else ShardIndex(path).names
    return registry.named(format_of(path)).parts(path)


def _not_weights(probe: Probe) -> SessInitError:
    path = probe.file.path
    if error := unsupported.by_content(path, probe.head):
        return error
    if probe.members:
        return file_error(path, f"is a zip archive of other files ({some(probe.members)})", unsupported.UNPACK)
    return file_error(
        path,
        f"is no weight file that sessinit knows, or is cut short or damaged (it starts with {probe.head[:12]!r})",
        "docs/formats.md lists what sessinit reads.",
        # Blank, as after a power cut. Any other content may be sound in a format that we do not know.
        is_damage=len(probe.head.rstrip(b"\0")) < _SHORTEST_HEADER,
    )


def open_as(path: str, format: str) -> Source:
    source = Source(path, format)
    try:
        with parsing(path, f"the {format} data"):
            registry.named(format).read(source, path)
            if source.tree is None:
                structure.infer(source)
                lora_factors.add_from_graph(source)
    except BaseException as error:
        with source:
            for file in source.files:
                if isinstance(error, SessInitError) and (better := file.placeholder()):
                    raise better from None
        raise
    source.path = urls.redacted(path)
    return source
