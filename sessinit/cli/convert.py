"""sessinit convert"""

import argparse
import contextlib
import math
from dataclasses import replace

import numpy as np

from sessinit.cli.output import Output, size_text
from sessinit.cli.selection import Ignored, select
from sessinit.conventions.leaf_names import leaf_of
from sessinit.conventions.old_keras import is_flipped_on_theano
from sessinit.conventions.writers import FLAX, LIKE_TORCH, THEANO, TORCH
from sessinit.core import dtypes, roles
from sessinit.core.conversions import Conversion, Flip, Transpose
from sessinit.core.entries import Entry
from sessinit.core.errors import SessInitError, file_error, some
from sessinit.core.text import counted
from sessinit.core.value import Value, compute, conversions_in, convert, known_shape
from sessinit.core.warnings import Warn
from sessinit.decoding import old_kernels
from sessinit.decoding.entries_by_layer import EntriesByLayer
from sessinit.decoding.quantisation import schemes
from sessinit.decoding.quantisation.codes import Codes, is_code
from sessinit.derived.averages import Averaged
from sessinit.report.render import GREEN
from sessinit.sources import files, writers
from sessinit.sources.locate import locate
from sessinit.sources.source import Source
from sessinit.sources.tensors import Computed, Tensor, refusals_saying
from sessinit.sources.weights import Origin
from sessinit.transforms.torch_layout import has_torch_name, is_matrix

_ELEMENTWISE = {"Add", "Sub", "Mul", "Div", "Concat", "Expand", "Slice", "Where"}  # whose operands have no layout


def run(arguments: argparse.Namespace) -> Output:
    output = files.as_path(arguments.output)
    format = writers.format_for(output)
    if (existing := writers.existing_outputs(output)) and not arguments.overwrite:
        raise file_error(existing[0], "exists", "Choose another name, or pass --overwrite.")
    ignore = Ignored(arguments.ignore)
    with _origin(arguments).open() as source, refusals_saying("Leave it out with --ignore."):
        selected = select(source, arguments, True, ignore)
        ignore.require_all_hit()
        _require_codes_kept(source, selected, arguments.dtype)
        old_kernels.require_none_misread(source, selected.values())
        is_torch = _goes_by_torch(source, selected)
        _require_layout_kept(source, selected, format, is_torch)
        tensors = {
            name: _tensor(source, _turned(source, entry, is_torch), arguments.dtype) for name, entry in selected.items()
        }
        if not tensors:
            raise file_error(source.path, "nothing is left to write", "Check --ignore and --weights-only.")
        writers.write(output, tensors, TORCH if is_torch else source.written_by, source.close)
    size = sum(math.prod(tensor.shape) * dtypes.itemsize(tensor.dtype) for tensor in tensors.values())
    result = Output({"input": source.path, "output": output, "format": format, "entries": len(tensors), "bytes": size})
    result.say(f"Wrote {counted(len(tensors), 'entry')} ({size_text(size)}) to {output} as {format}", GREEN)
    warnings = list(source.warnings)
    if source.written_by == THEANO and any(len(tensor.shape) > 2 for tensor in tensors.values()):
        warnings.append(Warn.FLIPPED())
    if source.tree:
        warnings.append(Warn.NO_STRUCTURE())
    result.say_remarks(source.notes, warnings)
    return result


def _origin(arguments: argparse.Namespace) -> Origin:
    if len(arguments.input) > 1 and not arguments.average:
        raise SessInitError("convert takes one input and one output. To average several inputs, add --average.")
    locations = [locate(path) for path in arguments.input]
    return Averaged(locations, [1.0] * len(locations)) if arguments.average else locations[0]


def _goes_by_torch(source: Source, selected: dict[str, Entry]) -> bool:
    """Whether the new file has PyTorch's layout. A graph's weights get it, unless all already lie as TensorFlow's."""
    operands = {entry.operand for entry in selected.values() if entry.operand and entry.operand.axes}
    has_others = any(operand.axes != (1, 0) and operand.operator != "Gather" for operand in operands)
    return source.written_by in (TORCH, LIKE_TORCH) or has_others


def _require_layout_kept(source: Source, selected: dict[str, Entry], format: str, is_torch: bool) -> None:
    """safetensors records a layout. Elsewhere only PyTorch's names do: a load then asks for `layout`."""
    if format == "safetensors" or not (is_torch or source.written_by == FLAX):
        return
    weights = {name: entry for name, entry in selected.items() if entry.role == roles.WEIGHT}
    if is_torch:
        lost = [name for name, entry in weights.items() if is_matrix(entry.shape) and not has_torch_name(name)]
    else:  # a transposed convolution's kernel would fit Keras's only if its last two axes are alike
        lost = [name for name, entry in weights.items() if len(entry.shape) > 2 and len(set(entry.shape[-2:])) == 1]
    if lost:
        cause = f"{some(lost, 3)} would keep {TORCH if is_torch else FLAX}'s layout, which {format} cannot record"
        raise file_error(source.path, cause, "Write .safetensors, which does.")


def _require_codes_kept(source: Source, selected: dict[str, Entry], dtype: str | None) -> None:
    """Quantised codes must come out as codes, and decode as before with no config beside them."""
    written = {name: replace(entry, label=name, settings=None) for name, entry in selected.items()}
    before, after = EntriesByLayer(source.entries.values()), EntriesByLayer(written.values())
    for name, entry in selected.items():
        if not is_code(entry.dtype) or not (old := before.codes(entry)).beside:
            continue
        new = after.codes(written[name])
        is_cast = dtype and any(
            dtypes.kind(e.dtype) == "float" and is_code(e.dtype) for e in (entry, *old.beside.values())
        )
        if is_cast or {k: e.name for k, e in old.beside.items()} != {k: e.name for k, e in new.beside.items()}:
            way_out = "Leave out --dtype, and keep each layer's codes and scales together under their own last names."
            raise file_error(
                source.path, f"'{entry.label}' holds quantised codes, which would lose their scales", way_out
            )
        if _decoding(new) not in (None, _decoding(old)) or (_decoding(old) and not _decoding(new)):
            cause = f"only its config.json says what the quantised codes of '{entry.label}' mean"
            raise file_error(source.path, cause, "Load it from where it is.")


def _decoding(codes: Codes) -> list[Conversion] | None:
    with contextlib.suppress(SessInitError):
        return conversions_in(schemes.dequantised(codes) or codes.entry)
    return None


def _turned(source: Source, entry: Entry, is_torch: bool) -> Value:
    """The entry with what only its source knows of its layout applied: a graph's operator, or Theano's flip."""
    rank = len(entry.shape)
    if source.written_by == THEANO and rank > 2 and _is_flipped(source, entry):
        if entry.role != roles.WEIGHT or "kernel" not in leaf_of(entry.label):
            cause = f"Theano's kernels need flipping, and nothing shows whether '{entry.label}' is one"
            raise file_error(source.path, cause, "Pass --weights-only, or load it into its model and save that.")
        return convert(Flip(tuple(range(rank - 2))), entry)
    if entry.operand is None or not is_matrix(entry.shape):
        return entry
    operator, axes = entry.operand
    if axes is None and not _ELEMENTWISE.issuperset(operator.split(" and ")):
        cause = f"the graph takes '{entry.label}' by {operator or 'no operator'}, so nothing shows its layout"
        raise file_error(source.path, cause, "Leave it out with --ignore, or load the file as it is.")
    return convert(Transpose(axes), entry) if axes and is_torch else entry


def _is_flipped(source: Source, kernel: Entry) -> bool:
    """Without the model, a locally connected layer shows by its name, or by having a bias for each position."""
    bias = source.entries.get(kernel.name.replace("/kernel", "/bias"))
    is_local = bias is not None and bias is not kernel and len(bias.shape) > 1
    return is_flipped_on_theano(kernel.label) and not is_local


def _tensor(source: Source, value: Value, dtype: str | None) -> Tensor:
    (entry,) = value.entries
    wanted = dtype if dtype and dtypes.kind(entry.dtype) == "float" else entry.dtype

    def get() -> np.ndarray:
        array = compute(value, source.value_of)
        source.require_unchanged()
        if entry.dtype != wanted and (misfit := dtypes.first_misfit(array, wanted)) is not None:
            raise file_error(
                source.path, f"'{entry.label}' holds {misfit}, which {wanted} cannot", "Use a wider --dtype."
            )
        return array

    return Computed(known_shape(value), wanted, get)
