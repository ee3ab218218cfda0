"""A base model with a PEFT LoRA adapter merged in."""

import contextlib
import functools
import json
import math
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sessinit.core import dtypes
from sessinit.core.errors import SessInitError, file_error, some
from sessinit.sources import files, hub
from sessinit.sources.locate import Location, locate
from sessinit.sources.source import Source, parsing
from sessinit.sources.tensors import Computed, Tensor
from sessinit.sources.weights import Origin

_CONFIG, _WEIGHTS = "adapter_config.json", ("adapter_model.safetensors", "adapter_model.bin")
_PEFT_PREFIX = "base_model.model."
_FACTOR = re.compile(r"(.+)\.lora_(embedding_)?([AB])(\.weight)?")
_UNHANDLED = re.compile(
    r"use_(?!rslora).*|lora_bias|layer_replication|target_parameters|trainable_token_indices|alora_.*|(arrow|megatron)_config"
)
_PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal")  # the others change the base too
_MERGE_THERE = "Merge it with peft's merge_and_unload(), and load the result."
_STRIP_ROWS = 256


class Config(NamedTuple):
    alpha: float
    alphas: dict[str, float]  # by a pattern of modules
    is_rank_stabilised: bool
    is_transposed: bool

    def scale(self, module: str, rank: int) -> float:
        own = (alpha for pattern, alpha in self.alphas.items() if re.fullmatch(rf"(.*\.)?({pattern})", module))
        return next(own, self.alpha) / (math.sqrt(rank) if self.is_rank_stabilised else rank)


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
        alphas = {pattern: float(alpha) for pattern, alpha in (config.get("alpha_pattern") or {}).items()}
        return Config(
            float(config["lora_alpha"]), alphas, bool(config.get("use_rslora")), bool(config.get("fan_in_fan_out"))
        )


@dataclass(frozen=True)
class Merged:
    base: Origin
    adapter: Location
    config: Config

    def open(self) -> Source:
        with contextlib.ExitStack() as opened:
            base, adapter = opened.enter_context(self.base.open()), opened.enter_context(self.adapter.open())
            _merge(base, adapter, self.config)
            opened.pop_all()
        base.adopt(adapter)
        base.path = f"{base.path} with {adapter.path}"
        return base


def _merge(base: Source, adapter: Source, config: Config) -> None:
    tensors = {name.removeprefix(_PEFT_PREFIX): tensor for name, tensor in adapter.tensors.items()}
    factors: dict[str, dict[str, Tensor]] = {}
    tables, saved = set(), {}
    for name, tensor in tensors.items():
        if match := _FACTOR.fullmatch(name):
            factors.setdefault(match[1], {})[match[3]] = tensor
            tables.update([match[1]] if match[2] else [])
        elif "lora_" in name:
            raise file_error(adapter.path, f"holds '{name}', which is no part of a plain LoRA", _MERGE_THERE)
        else:
            saved[name.replace(".base_layer.", ".").replace(".modules_to_save.", ".")] = tensor
    known = {**base.entries, **base.aliases}
    wrapper = _wrapper([f"{module}.weight" for module in factors], known, base.path, adapter.path)
    for name, tensor in saved.items():
        _replace(base, name if name in known else wrapper.apply(name), tensor)
    for module, pair in factors.items():
        name = (
            base.aliases.get(wrapper.apply(f"{module}.weight")) or base.entries[wrapper.apply(f"{module}.weight")]
        ).name
        if pair.keys() != {"A", "B"} or min(len(factor.shape) for factor in pair.values()) < 2:
            raise file_error(adapter.path, f"lacks one of the two factors of {module}")
        scale = config.scale(module, pair["A"].shape[0])
        base.tensors[name] = _updated(name, base.tensors[name], pair, scale, config.is_transposed or module in tables)


class _Wrapper(NamedTuple):
    """What a task's model puts before the names, on one side only."""

    dropped: str = ""
    added: str = ""

    def apply(self, name: str) -> str:
        return self.added + name.removeprefix(self.dropped) if name.startswith(self.dropped) else name


def _wrapper(wanted: list[str], known: Collection[str], base: str, adapter: str) -> _Wrapper:
    if not wanted:
        raise file_error(adapter, "holds no LoRA factors", "Pass a LoRA adapter.")
    if all(name in known for name in wanted):
        return _Wrapper()
    sample = max(wanted, key=len)
    added = [name.removesuffix(sample) for name in known if name.endswith(("." + sample, "/" + sample))]
    ways = [_Wrapper(sample.partition(".")[0] + "."), *(_Wrapper(added=front) for front in added)]
    fitting = [way for way in ways if all(way.apply(name) in known for name in wanted)]
    if len(fitting) == 1:
        return fitting[0]
    absent = min(([name for name in wanted if way.apply(name) not in known] for way in (_Wrapper(), *ways)), key=len)
    cause = (
        f"has no {some(absent, 3)}" if absent else f"has several places for it: {some(way.added for way in fitting)}"
    )
    raise SessInitError(f"{adapter} does not fit {base}, which {cause}. Pass the model that it was trained on.")


def _replace(base: Source, name: str, tensor: Tensor) -> None:
    """A module that was trained whole, such as a new head."""
    base.aliases.pop(name, None)
    if entry := base.entries.get(name):
        entry.shape, entry.dtype, base.tensors[name] = tensor.shape, tensor.dtype, tensor
    else:
        base.add(name, tensor)


def _updated(name: str, weight: Tensor, pair: dict[str, Tensor], scale: float, is_transposed: bool) -> Tensor:
    if dtypes.kind(weight.dtype) != "float" or dtypes.itemsize(weight.dtype) == 1:
        raise SessInitError(f"'{name}' holds quantised codes. Merge the adapter into the model's float weights.")
    down, up = pair["A"], pair["B"]
    plain = (up.shape[0], *down.shape[1:])
    if weight.shape not in (plain, plain[::-1]) or math.prod(up.shape[1:]) != down.shape[0]:
        raise SessInitError(
            f"'{name}' is {weight.shape}, and its adapter is for {plain}. Pass the model it was trained on."
        )
    # The config has one flag for all layers, so it counts only where the shape cannot tell.
    turned = len(plain) == 2 and weight.shape == plain[::-1] and (is_transposed or weight.shape != plain)
    parts = (weight, down, up)
    get = functools.partial(_sum, *parts, scale, turned)
    spans = [span for part in parts for span in part.spans()]
    return Computed(weight.shape, weight.dtype, get, all(part.checksummed for part in parts), spans)


def _sum(weight: Tensor, down: Tensor, up: Tensor, scale: float, turned: bool) -> np.ndarray:
    value, wide = weight.read(), np.float64 if weight.dtype == "float64" else np.float32
    left, right = (factor.read().astype(wide).reshape(factor.shape[0], -1) for factor in (up, down))
    left, right = (right.T, left.T) if turned else (left, right)
    matrix = value.reshape(len(value), -1)
    for start in range(0, len(matrix), _STRIP_ROWS):
        rows = slice(start, start + _STRIP_ROWS)
        dtypes.copy_into(matrix[rows], matrix[rows].astype(wide) + np.matmul(left[rows], right) * wide(scale))
    return value
