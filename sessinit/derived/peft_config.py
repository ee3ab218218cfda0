"""Finding a PEFT adapter, and reading its adapter_config.json."""

import json
import math
import re
from collections.abc import Mapping
from typing import NamedTuple

from sessinit.core.errors import file_error, some
from sessinit.sources import files, hub
from sessinit.sources.locate import Location, locate
from sessinit.sources.source import parsing

_CONFIG, _WEIGHTS = "adapter_config.json", ("adapter_model.safetensors", "adapter_model.bin")
_UNHANDLED = re.compile(
    r"use_(?!rslora).*|lora_bias|layer_replication|target_parameters|trainable_token_indices|alora_.*|"
    r"(arrow|kasa|megatron)_config"
)
_PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal")  # the others change the base too
MERGE_THERE = "Merge it with peft's merge_and_unload(), and load the result."


class _Alphas:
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


class PeftConfig(NamedTuple):
    alpha: float
    alphas: _Alphas
    is_rank_stabilised: bool
    fan_in_fan_out: bool  # peft saves that of the last layer which it wrapped
    modules_to_save: tuple[str, ...]
    ties_factors: bool  # a tied head has its table's factors
    has_word_head: bool  # its task predicts tokens

    def scale(self, module: str, rank: int) -> float:
        return self.alphas.of(module, self.alpha) / (math.sqrt(rank) if self.is_rank_stabilised else rank)


def find(given: files.PathLike) -> tuple[PeftConfig, Location]:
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


def _read_config(path: str) -> PeftConfig:
    with files.File(path) as file, parsing(path, "the adapter's config"):
        config = json.loads(file.read_text())
        variants = [key for key, value in config.items() if value and _UNHANDLED.fullmatch(key)]
        for key, plain in (("peft_type", ("LORA",)), ("init_lora_weights", _PLAIN_STARTS)):
            if config.get(key, plain[0]) not in plain:
                variants.append(f"{key}={config[key]}")
        if variants:
            raise file_error(path, f"is no plain LoRA: merge_lora does not handle {some(variants)}", MERGE_THERE)
        return PeftConfig(
            float(config["lora_alpha"]),
            _Alphas(config.get("alpha_pattern") or {}),
            bool(config.get("use_rslora")),
            bool(config.get("fan_in_fan_out")),
            tuple(map(str, config.get("modules_to_save") or ())),
            bool(config.get("ensure_weight_tying")),
            config.get("task_type") in ("CAUSAL_LM", "SEQ_2_SEQ_LM"),
        )
