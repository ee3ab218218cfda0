"""A base model with a PEFT LoRA adapter merged in."""

import contextlib
import json
import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sessinit.core import dtypes
from sessinit.core.entries import Entry, Region
from sessinit.core.errors import SessInitError, file_error, some
from sessinit.core.stored import SavedAdapter
from sessinit.sources import files, hub
from sessinit.sources.locate import Location, locate
from sessinit.sources.source import Source, parsing
from sessinit.sources.spans import Span
from sessinit.sources.tensors import Raw, Tensor
from sessinit.sources.weights import Origin

_CONFIG, _WEIGHTS = "adapter_config.json", ("adapter_model.safetensors", "adapter_model.bin")
_PEFT_PREFIX = "base_model.model."
_FACTOR = re.compile(r"(.+)\.lora_(embedding_)?([AB])(\.weight)?")
_UNHANDLED = re.compile(
    r"use_(?!rslora).*|lora_bias|layer_replication|target_parameters|trainable_token_indices|alora_.*|"
    r"(arrow|kasa|megatron)_config"
)
_PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal")  # the others change the base too
_MERGE_THERE = "Merge it with peft's merge_and_unload(), and load the result."
_CONV1D_NAMES = ("c_attn", "q_attn", "c_proj", "c_fc")  # what transformers calls its layers that store (in, out)
_STRIP_ROWS = 256


class Alphas:
    """An `alpha_pattern`. The first pattern that matches the end of a module's name gives its alpha.

    Tools write one for each module, so those that are plain names are looked up and not tried in turn.
    """

    def __init__(self, patterns: Mapping[str, float]) -> None:
        self._alphas = [float(alpha) for alpha in patterns.values()]
        self._names: dict[str, int] = {}
        self._dots: dict[int, set[frozenset[int]]] = {}  # by a name's length: where it has dots, which match anything
        self._expressions: dict[int, re.Pattern[str]] = {}
        for index, pattern in enumerate(patterns):
            if re.fullmatch(r"[\w.]+", pattern):
                self._names[pattern] = index
                dots = frozenset(at for at, letter in enumerate(pattern) if letter == ".")
                self._dots.setdefault(len(pattern), set()).add(dots)
                continue
            try:
                self._expressions[index] = re.compile(rf"(.*\.)?({pattern})")
            except re.error as error:
                raise ValueError(f"the alpha_pattern {pattern!r} is no regular expression") from error

    def of(self, module: str, default: float) -> float:
        hits = [index for index, expression in self._expressions.items() if expression.fullmatch(module)]
        parts = module.split(".")
        for ending in (".".join(parts[start:]) for start in range(len(parts))):
            for dots in self._dots.get(len(ending), ()):
                name = "".join("." if at in dots else letter for at, letter in enumerate(ending))
                if name in self._names:
                    hits.append(self._names[name])
        return self._alphas[min(hits)] if hits else default


class Config(NamedTuple):
    alpha: float
    alphas: Alphas
    is_rank_stabilised: bool
    fan_in_fan_out: bool  # peft saves that of the last layer which it wrapped
    modules_to_save: tuple[str, ...]
    ties_factors: bool  # a tied head has its table's factors
    has_word_head: bool  # its task predicts tokens

    def scale(self, module: str, rank: int) -> float:
        return self.alphas.of(module, self.alpha) / (math.sqrt(rank) if self.is_rank_stabilised else rank)


def find(given: files.PathLike) -> tuple[Config, Location]:
    path = files.as_path(given)
    if path.startswith(hub.SCHEME):
        return _read_config(hub.download(path, _CONFIG)), locate(hub.download(path, *_WEIGHTS))
    folder = files.split(path)[0] if files.split(path)[1] in (_CONFIG, *_WEIGHTS) else path
    weights = [name for name in _WEIGHTS if files.is_file(files.join(folder, name))]
    if not weights or not files.is_file(files.join(folder, _CONFIG)):
        raise file_error(
            path, f"is no PEFT adapter: it needs {_CONFIG} and {_WEIGHTS[0]}", "Pass the adapter's folder."
        )
    return _read_config(files.join(folder, _CONFIG)), locate(files.join(folder, weights[0]))


def _read_config(path: str) -> Config:
    with files.File(path) as file, parsing(path, "the adapter's config"):
        config = json.loads(file.read_text())
        variants = [key for key, value in config.items() if value and _UNHANDLED.fullmatch(key)]
        for key, plain in (("peft_type", ("LORA",)), ("init_lora_weights", _PLAIN_STARTS)):
            if config.get(key, plain[0]) not in plain:
                variants.append(f"{key}={config[key]}")
        if variants:
            raise file_error(path, f"is no plain LoRA: merge_lora does not handle {some(variants)}", _MERGE_THERE)
        return Config(
            float(config["lora_alpha"]),
            Alphas(config.get("alpha_pattern") or {}),
            bool(config.get("use_rslora")),
            bool(config.get("fan_in_fan_out")),
            tuple(map(str, config.get("modules_to_save") or ())),
            bool(config.get("ensure_weight_tying")),
            config.get("task_type") in ("CAUSAL_LM", "SEQ_2_SEQ_LM"),
        )


@dataclass(frozen=True)
class Merged:
    base: Origin
    adapter: Location
    config: Config
    conv1d_weights: Collection[str] | None = None  # known if the base is a live module

    def open(self) -> Source:
        with contextlib.ExitStack() as opened:
            base, adapter = opened.enter_context(self.base.open()), opened.enter_context(self.adapter.open())
            _merge(base, adapter, self.config, self.conv1d_weights)
            opened.pop_all()
        base.adopt(adapter)
        base.path = f"{base.path} with {adapter.path}"
        return base


@dataclass(frozen=True)
class WithKerasAdapter:
    """A base and the factors of a .lora.h5 file. They are merged in the load, where a model says whose each is."""

    base: Origin
    adapter: Location

    def open(self) -> Source:
        with contextlib.ExitStack() as opened:
            base, adapter = opened.enter_context(self.base.open()), opened.enter_context(self.adapter.open())
            if not adapter.adapters:
                raise file_error(adapter.path, "holds no LoRA factors", "Pass what save_lora_weights wrote.")
            if base.adapters:
                raise SessInitError(f"{base.path} has LoRA factors of its own. Load a chain of the two instead.")
            for number, a, b, scale in adapter.adapters:
                factors = (base.add(entry.name, adapter.tensors[entry.name]) for entry in (a, b))
                base.adapters.append(SavedAdapter(number, next(factors), next(factors), scale))
            opened.pop_all()
        base.adopt(adapter)
        base.path = f"{base.path} with {adapter.path}"
        base.needs_a_model = (
            "Only a model tells which layer each factor of a .lora.h5 file belongs to. Load this into one first."
        )
        return base


class _Update(NamedTuple):
    module: str
    down: Tensor
    up: Tensor
    is_table: bool

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the weight, if it is stored as (out, in)."""
        return (self.up.shape[0], *self.down.shape[1:])


def _merge(base: Source, adapter: Source, config: Config, conv1d_weights: Collection[str] | None) -> None:
    updates, whole = _contents(adapter)
    known = {**base.entries, **base.aliases}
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
    tables = {base.aliases.get(name) or base.entries[name] for name, update in by_weight.items() if update.is_table}
    for name, update in by_weight.items():
        entry = base.aliases.get(name) or base.entries[name]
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
    for name in base.aliases.keys() - known.keys():  # a tied head, which the base had left out
        held = base.aliases.pop(name)
        base.add(name, base.tensors[held.name]).untyped = held.untyped


def _contents(adapter: Source) -> tuple[list[_Update], dict[str, Tensor]]:
    """The adapter's factors, and the tensors that it holds whole."""
    factors: dict[tuple[str, bool], dict[str, Tensor]] = {}
    whole = {}
    for stored, entry in {**adapter.entries, **adapter.aliases}.items():
        name, tensor = stored.removeprefix(_PEFT_PREFIX), adapter.tensors[entry.name]
        if match := _FACTOR.fullmatch(name):
            factors.setdefault((match[1], bool(match[2])), {})[match[3]] = tensor
        elif "lora_" in name:
            raise file_error(adapter.path, f"holds '{name}', which is no part of a plain LoRA", _MERGE_THERE)
        elif ".original_module." not in name:  # what a saved module was before the training
            whole[_unwrapped(name)] = tensor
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


def _unwrapped(name: str) -> str:
    return name.replace(".base_layer.", ".").replace(".modules_to_save.", ".")


class _Wrapper(NamedTuple):
    """What a task's model puts before the names, on one side only."""

    dropped: str = ""
    added: str = ""

    def apply(self, name: str) -> str:
        return self.added + name.removeprefix(self.dropped) if name.startswith(self.dropped) else name


def _wrapper(modules: list[str], base: Source, adapter: str) -> _Wrapper:
    """The way to spell the modules' names that finds most of them in the base."""
    wanted = [_unwrapped(module) for module in modules]
    known = {name.rpartition(".")[0] for name in (*base.entries, *base.aliases)}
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
    module = _unwrapped(module)
    for name in (f"{module}.weight", f"{module}.in_proj_weight"):
        if name in base.entries or name in base.aliases:
            return name
    if parts := [name for name in base.entries if name.startswith(module + ".") and not name.endswith(".bias")]:
        raise SessInitError(
            f"{base.path} has no {module}.weight, but {some(parts, 3)}, as a quantised or reparametrised layer does. "
            "Merge the adapter into the model's plain float weights."
        )
    if tables := _tables(base, update.shape):
        raise SessInitError(
            f"{base.path} has no {module}.weight. A head that is tied to '{tables[0].name}' is left out of a file, and "
            f"the adapter does not show that it was. Pass the torch model itself as the base. Or: {_MERGE_THERE}"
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
            f"Pass the torch model itself as the base. Or: {_MERGE_THERE}"
        )


def _replace(base: Source, name: str, tensor: Tensor, is_copy: bool) -> None:
    """A tensor that the adapter holds whole. peft trains a copy of each of `modules_to_save`, which unties it."""
    entry = base.aliases.get(name) or base.entries.get(name)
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
        self._entries = {**base.entries, **base.aliases}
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
            f"update goes. Pass the torch model itself as the base. Or: {_MERGE_THERE}"
        )

    def _has_conv1d_of_other_names(self) -> bool:
        is_shown = any(True in shown for family, shown in self._shown.items() if family != "Conv1D")
        return is_shown or (self._flag and "Conv1D" not in self._adapted)


def _family(weight: str) -> str:
    """Layers of one name are of one class throughout a model."""
    layer = weight.rpartition(".")[0].rpartition(".")[2]
    return "Conv1D" if layer in _CONV1D_NAMES else layer


class _Sum(Tensor):
    """A weight plus its update, in at least float32."""

    streams = False

    def __init__(self, weight: Tensor, update: _Update, scale: float, is_transposed: bool) -> None:
        self._parts, self._scale, self._is_transposed = (weight, update.up, update.down), scale, is_transposed
        self.shape = weight.shape
        self.dtype = "float64" if any(part.dtype == "float64" for part in self._parts) else "float32"
        self.checksummed = all(part.checksummed for part in self._parts)

    def spans(self) -> list[Span]:
        return [span for part in self._parts for span in part.spans()]

    def check(self) -> None:
        for part in self._parts:
            part.check()

    def read_into(self, out: np.ndarray, region: Region | None = None) -> None:
        if out.shape != self.shape:
            out[...] = self.read()[region]
            return
        weight, *factors = self._parts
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
