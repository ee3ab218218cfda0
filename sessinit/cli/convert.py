"""sessinit convert"""

import argparse
import math

import numpy as np

from sessinit.cli.output import Result, size_text
from sessinit.cli.selection import Ignored, select
from sessinit.core import dtypes
from sessinit.core.errors import SessInitError, file_error
from sessinit.core.stored import LIKE_TORCH, TORCH, Entry
from sessinit.core.text import counted
from sessinit.core.warnings import Warn
from sessinit.derived.averages import Average
from sessinit.report.render import GREEN
from sessinit.sources import files, writers
from sessinit.sources.locate import locate
from sessinit.sources.source import Source
from sessinit.sources.tensors import Computed, Tensor
from sessinit.sources.weights import Origin


def run(arguments: argparse.Namespace) -> Result:
    output = files.as_path(arguments.output)
    format = writers.format_for(output)
    if (existing := writers.existing_outputs(output)) and not arguments.overwrite:
        raise file_error(existing[0], "exists", "Choose another name, or pass --overwrite.")
    ignore = Ignored(arguments.ignore)
    with _origin(arguments).open() as source:
        tensors = {
            name: _cast(source, e, arguments.dtype) for name, e in select(source, arguments, True, ignore).items()
        }
        ignore.require_all_hit()
        if not tensors:
            raise file_error(source.path, "nothing is left to write", "Check --ignore and --weights-only.")
        writers.write(output, tensors, source.written_by in (TORCH, LIKE_TORCH), source.close)
    size = sum(math.prod(tensor.shape) * dtypes.itemsize(tensor.dtype) for tensor in tensors.values())
    result = Result({"input": source.path, "output": output, "format": format, "entries": len(tensors), "bytes": size})
    result.say(f"Wrote {counted(len(tensors), 'entry')} ({size_text(size)}) to {output} as {format}", GREEN)
    warnings = list(source.warnings)
    if source.written_by == TORCH and format != "safetensors":
        warnings.append(Warn.TORCH_LAYOUT(format=format))
    if source.tree:
        warnings.append(Warn.NO_STRUCTURE())
    result.say_remarks(source.notes, warnings)
    return result


def _origin(arguments: argparse.Namespace) -> Origin:
    if len(arguments.input) > 1 and not arguments.average:
        raise SessInitError("convert takes one input and one output. To average several inputs, add --average.")
    locations = [locate(path) for path in arguments.input]
    return Average(locations, [1.0] * len(locations)) if arguments.average else locations[0]


def _cast(source: Source, entry: Entry, dtype: str | None) -> Tensor:
    wanted = dtype if dtype and dtypes.kind(entry.dtype) == "float" else entry.dtype

    def get() -> np.ndarray:
        value = source.read(entry.name)
        source.require_unchanged()
        if entry.dtype != wanted and (misfit := dtypes.first_misfit(value, wanted)) is not None:
            raise file_error(
                source.path, f"'{entry.label}' holds {misfit}, which {wanted} cannot", "Use a wider --dtype."
            )
        return value

    return Computed(entry.shape, wanted, get)
