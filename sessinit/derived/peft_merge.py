"""Merging a PEFT adapter into its base. Both have PyTorch's names, so this needs no model.

1. `_contents` tells the adapter's factors from the tensors that it holds whole, such as a trained head.
2. `_wrapper` finds where in the base its modules are.
3. Whole tensors replace the base's, with care for a head that is tied to its table.
4. Each adapted weight becomes a lazy `_Sum`. `_Orientations` says which way its update goes.
"""

import math
import re
from collections import ChainMap
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from sessinit.conventions.lora_names import PEFT_FACTOR, PEFT_PREFIX, without_peft_wrappers
from sessinit.core import dtypes
from sessinit.core.entries import Entry, Region
from sessinit.core.errors import SessInitError, file_error, some
from sessinit.derived.peft_config import MERGE_THERE, PeftConfig
from sessinit.sources.combined import Combined
from sessinit.sources.source import Source
from sessinit.sources.tensors import Raw, Tensor

_CONV1D_NAMES = ("c_attn", "q_attn", "c_proj", "c_fc")  # what transformers calls its layers that store (in, out)
_STRIP_ROWS = 256


class _Update(NamedTuple):
    module: str
    down: Tensor
    up: Tensor
    is_table: bool

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the weight, if it is stored as (out, in)."""
        return (self.up.shape[0], *self.down.shape[1:])


def merge(base: Source, adapter: Source, config: PeftConfig, conv1d_weights: Collection[str] | None) -> None:
    """Changes `base`. `conv1d_weights` is known only if the base is a live module."""
    updates, whole = _contents(adapter)
    known = set(_by_name(base))
    wrapper = _wrapper([update.module for update in updates], base, adapter.path)

    def in_base(name: str) -> str:
        return name if name in known else wrapper.apply(name)

    # A head comes after the table that it may be tied to.
    for name in sorted(whole, key=lambda name: in_base(name) not in known):
        is_copy = name.rpartition(".")[0].endswith(config.modules_to_save)
        if is_copy and config.has_word_head and not config.ties_factors:
            _require_its_head(base, in_base(name), whole)
        _replace(base, in_base(name), whole[name], is_copy)
    by_weight = {_weight_of(wrapper.apply(update.module), update, base): update for update in updates}
    orientations = _Orientations(base, by_weight, config.fan_in_fan_out, conv1d_weights)
    tables = {_by_name(base)[name] for name, update in by_weight.items() if update.is_table}
    for name, update in by_weight.items():
        entry = _by_name(base)[name]
        _require_fit(entry, update)
        if config.ties_factors and entry in tables and not update.is_table:
            continue  # peft's own merge adds this one update twice, which is not the model that was trained
        if rank := update.down.shape[0]:
            # An attention layer's out_proj has the alpha of the layer around it.
            scale = config.scale(update.module.partition(".base_layer.")[0], rank)
            merged = _Sum(base.tensors[entry.name], update, scale, orientations.is_transposed(name))
            # The sum is wider than a half-precision base, and it is rounded only if the variable is narrower.
            entry.untyped |= merged.dtype != entry.dtype
            entry.dtype, base.tensors[entry.name] = merged.dtype, merged
    for name in base.aliases.keys() - known:  # a tied head, which the base had left out
        held = base.aliases.pop(name)
        base.add(name, base.tensors[held.name]).untyped = held.untyped


def _contents(adapter: Source) -> tuple[list[_Update], dict[str, Tensor]]:
    """The adapter's factors, and the tensors that it holds whole."""
    factors: dict[tuple[str, bool], dict[str, Tensor]] = {}
    whole = {}
    for stored, entry in _by_name(adapter).items():
        name, tensor = stored.removeprefix(PEFT_PREFIX), adapter.tensors[entry.name]
        if match := PEFT_FACTOR.fullmatch(name):
            factors.setdefault((match[1], bool(match[2])), {})[match[3]] = tensor
        elif "lora_" in name:
            raise file_error(adapter.path, f"holds '{name}', which is no part of a plain LoRA", MERGE_THERE)
        elif ".original_module." not in name:  # what a saved module was before the training
            whole[without_peft_wrappers(name)] = tensor
    if not factors:
        raise file_error(adapter.path, "holds no LoRA factors", "Pass a LoRA adapter.")
    updates = []
    for (module, is_table), pair in factors.items():
        if pair.keys() != {"A", "B"} or min(len(factor.shape) for factor in pair.values()) < 2:
            raise file_error(adapter.path, f"lacks one of the two factors of {module}")
        if math.prod(pair["B"].shape[1:]) != pair["A"].shape[0]:
            cause = f"the factors of {module} differ in rank, as those of a grouped convolution do"
            raise file_error(adapter.path, cause, "They have no product that could be merged.")
        updates.append(_Update(module, pair["A"], pair["B"], is_table))
    return updates, whole


def _by_name(source: Source) -> Mapping[str, Entry]:
    """Its entries, also by their tied names. It follows later changes."""
    return ChainMap(source.aliases, source.entries)


class _Wrapper(NamedTuple):
    """What a task's model puts before the names, on one side only."""

    dropped: str = ""
    added: str = ""

    def apply(self, name: str) -> str:
        return self.added + name.removeprefix(self.dropped) if name.startswith(self.dropped) else name


def _wrapper(modules: list[str], base: Source, adapter: str) -> _Wrapper:
    """The way to spell the modules' names that finds most of them in the base."""
    wanted = [without_peft_wrappers(module) for module in modules]
    known = {name.rpartition(".")[0] for name in _by_name(base)}
    if known.issuperset(wanted):
        return _Wrapper()
    sample = max(wanted, key=len)
    added = sorted(name.removesuffix(sample) for name in known if name.endswith(("." + sample, "/" + sample)))
    ways = [_Wrapper(), _Wrapper(sample.partition(".")[0] + "."), *(_Wrapper(added=front) for front in added)]
    found = {way: sum(way.apply(module) in known for module in wanted) for way in ways}
    best = [way for way in found if found[way] == max(found.values())]
    if len(best) > 1 and found[best[0]]:
        places = some(way.added or "its top" for way in best)
        raise SessInitError(f"{base.path} has several places for {adapter}: {places}. Pass only the adapted model.")
    return best[0]


def _weight_of(module: str, update: _Update, base: Source) -> str:
    """The name of the weight that a module's factors add to."""
    module = without_peft_wrappers(module)
    for name in (f"{module}.weight", f"{module}.in_proj_weight"):
        if name in _by_name(base):
            return name
    if parts := [name for name in base.entries if name.startswith(module + ".") and not name.endswith(".bias")]:
        raise SessInitError(
            f"{base.path} has no {module}.weight, but {some(parts, 3)}, as a quantised or reparametrised layer does. "
            "Merge the adapter into the model's plain float weights."
        )
    if tables := _tables(base, update.shape):
        raise SessInitError(
            f"{base.path} has no {module}.weight. A head that is tied to '{tables[0].name}' is left out of a file, and "
            f"the adapter does not show that it was. Pass the torch model itself as the base. Or: {MERGE_THERE}"
        )
    raise SessInitError(
        f"The adapter does not fit {base.path}, which has no {module}.weight. Pass the model that it was trained on."
    )


def _tables(base: Source, shape: tuple[int, ...]) -> list[Entry]:
    """The embeddings that a head of this shape could be tied to."""
    alike = (entry for entry in base.entries.values() if entry.shape == shape and len(shape) == 2)
    return [entry for entry in alike if re.search(r"emb|wte|shared", entry.name)]


def _require_its_head(base: Source, name: str, whole: Mapping[str, Tensor]) -> None:
    """A file leaves out a head that is tied to its table. If only the table is trained, the head keeps the old one."""
    table = base.entries.get(name)
    if table is None or table not in _tables(base, table.shape) or table in base.aliases.values():
        return
    in_base = sum(entry.shape == table.shape for entry in base.entries.values())
    if in_base == 1 and not any("head" in other for other in whole):
        raise SessInitError(
            f"{base.path} leaves out the head that was tied to '{name}', and the adapter has untied the two. "
            f"Pass the torch model itself as the base. Or: {MERGE_THERE}"
        )


def _replace(base: Source, name: str, tensor: Tensor, is_copy: bool) -> None:
    """A tensor that the adapter holds whole. peft trains a copy of each of `modules_to_save`, which unties it."""
    entry = _by_name(base).get(name)
    if entry is None:
        tied = [table for table in _tables(base, tensor.shape) if _start_alike(base.tensors[table.name], tensor)]
        if tied and not is_copy:
            base.aliases[name] = tied[0]
        else:
            base.add(name, tensor)
        return
    if is_copy:
        for alias in [alias for alias, held in base.aliases.items() if held is entry]:
            del base.aliases[alias]
            base.add(alias, base.tensors[entry.name])
        entry = base.entries[name]
    entry.shape, entry.dtype, base.tensors[entry.name] = tensor.shape, tensor.dtype, tensor


def _start_alike(first: Tensor, second: Tensor) -> bool:
    """Whether two matrices begin with the same rows, but for the rounding to half precision."""
    rows = slice(0, min(_STRIP_ROWS, first.shape[0]))
    return np.allclose(_rows(first, rows).astype(np.float32), _rows(second, rows).astype(np.float32), 1e-2, 1e-7)


def _rows(tensor: Tensor, rows: slice) -> np.ndarray:
    out = np.empty((rows.stop - rows.start, *tensor.shape[1:]), dtypes.to_numpy(tensor.dtype))
    tensor.read_into(out, (rows, *(slice(0, size) for size in tensor.shape[1:])))
    return out


def _require_fit(weight: Entry, update: _Update) -> None:
    if dtypes.kind(weight.dtype) != "float" or dtypes.itemsize(weight.dtype) == 1:
        raise SessInitError(f"'{weight.name}' holds quantised codes. Merge the adapter into the model's float weights.")
    if weight.shape != update.shape and (len(weight.shape) != 2 or weight.shape != update.shape[::-1]):
        raise SessInitError(
            f"'{weight.name}' is {weight.shape}, and its adapter is for {update.shape}. "
            "Pass the model it was trained on."
        )


class _Orientations:
    """Which weights are stored as (in, out), as tables and transformers' Conv1D are, and not as (out, in).

    The shapes show that unless a weight is square. Then the layers of the same name do.
    """

    def __init__(
        self, base: Source, updates: Mapping[str, _Update], flag: bool, conv1d_weights: Collection[str] | None
    ) -> None:
        self._entries = _by_name(base)
        self._updates, self._flag, self._conv1d_weights = updates, flag, conv1d_weights
        self._adapted = {_family(name) for name, update in updates.items() if not update.is_table}
        self._shown: dict[str, set[bool]] = {}
        for name, entry in self._entries.items():
            if len(entry.shape) != 2 or entry.shape[0] == entry.shape[1]:
                continue
            bias = self._entries.get(name.removesuffix("weight") + "bias")
            if name in updates and not updates[name].is_table:
                self._shown.setdefault(_family(name), set()).add(entry.shape != updates[name].shape)
            elif bias and bias.shape in (entry.shape[:1], entry.shape[1:]):
                self._shown.setdefault(_family(name), set()).add(bias.shape == entry.shape[1:])

    def is_transposed(self, name: str) -> bool:
        update, family = self._updates[name], _family(name)
        if len(update.shape) != 2 or update.shape[0] != update.shape[1]:
            return self._entries[name].shape != update.shape
        if update.is_table:
            return True
        if self._conv1d_weights is not None:
            return name in self._conv1d_weights
        shown = self._shown.get(family, set())
        if len(shown) == 1:
            return True in shown
        if not shown and self._adapted == {family}:
            return self._flag
        if not shown and family != "Conv1D" and not self._has_conv1d_of_other_names():
            return False
        raise SessInitError(
            f"'{name}' is square, and the model may mix Linear and Conv1D layers, so nothing shows which way its "
            f"update goes. Pass the torch model itself as the base. Or: {MERGE_THERE}"
        )

    def _has_conv1d_of_other_names(self) -> bool:
        is_shown = any(True in shown for family, shown in self._shown.items() if family != "Conv1D")
        return is_shown or (self._flag and "Conv1D" not in self._adapted)


def _family(weight: str) -> str:
    """Layers of one name are of one class throughout a model."""
    layer = weight.rpartition(".")[0].rpartition(".")[2]
    return "Conv1D" if layer in _CONV1D_NAMES else layer


class _Sum(Combined):
    """A weight plus its update, in at least float32."""

    def __init__(self, weight: Tensor, update: _Update, scale: float, is_transposed: bool) -> None:
        parts = (weight, update.up, update.down)
        super().__init__(parts, "float64" if any(part.dtype == "float64" for part in parts) else "float32")
        self._scale, self._is_transposed = scale, is_transposed

    def read_into(self, out: np.ndarray, region: Region | None = None) -> None:
        if out.shape != self.shape:
            out[...] = self.read()[region]
            return
        weight, *factors = self.parts
        left, right = (factor.read().astype(out.dtype).reshape(factor.shape[0], -1) for factor in factors)
        if self._is_transposed:
            left, right = right.T, left.T
        in_strips = isinstance(weight, Raw) and weight.span.seekable and not weight.checksummed
        if weight.dtype == self.dtype and not in_strips:
            weight.read_into(out)
        elif not in_strips:
            dtypes.copy_into(out, weight.read())
        for start in range(0, len(out), _STRIP_ROWS):
            rows = slice(start, min(start + _STRIP_ROWS, len(out)))
            if in_strips:
                dtypes.copy_into(out[rows], _rows(weight, rows))
            out[rows] += (left[rows] @ right * self._scale).reshape(out[rows].shape)
