"""What llama.cpp's converter does to tensors, and how to undo it.

The result is each tensor as transformers holds it. Only the matrices of GPT-2's Conv1D stay as the converter turned
them, so that every matrix has the layout of a Linear. Splitting and stacking change no value, and are not undone.
"""

import math
import re
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import NamedTuple

import numpy as np

from sessinit.core.errors import some
from sessinit.sources.combined import Dequantised
from sessinit.sources.source import Source
from sessinit.sources.tensors import Computed, Refused, Tensor


class _Heads(NamedTuple):
    query: int
    key: int


class Change(NamedTuple):
    """`undo` raises ValueError if the tensor's shape or the metadata does not allow it."""

    what: str
    names: str
    undo: Callable[[str, Tensor, _Heads | None], Tensor]


def _computed(tensor: Tensor, function: Callable[[np.ndarray], np.ndarray]) -> Tensor:
    return Computed(tensor.shape, tensor.dtype, lambda: function(tensor.read()), spans=tensor.spans())


def _head_size(tensor: Tensor, heads: int) -> int:
    if not tensor.shape or not tensor.shape[0] or tensor.shape[0] % heads:
        raise ValueError(f"its shape {tensor.shape} does not fit {heads} heads")
    return tensor.shape[0] // heads


def _known(heads: _Heads | None) -> _Heads:
    if heads is None:
        raise ValueError("the file does not give one number of heads")
    return heads


def _in_halves(name: str, tensor: Tensor, heads: _Heads | None) -> Tensor:
    """The converter interleaves the two halves of each head of the queries and keys."""
    query, key = _known(heads)
    rotated, plain = {"attn_q": (query, 0), "attn_k": (key, 0), "attn_qkv": (query + key, key)}[name.split(".")[-2]]
    size = _head_size(tensor, rotated + plain)
    if size % 2:
        raise ValueError(f"its heads have the odd size {size}")

    def undo(value: np.ndarray) -> np.ndarray:
        for head in value.reshape(rotated + plain, size, *value.shape[1:])[:rotated]:
            head[...] = np.concatenate([head[0::2], head[1::2]])
        return value

    return _computed(tensor, undo)


def _by_group(name: str, tensor: Tensor, heads: _Heads | None) -> Tensor:
    """The converter puts all queries first, then all keys and all values. They lay together for each key."""
    query, key = _known(heads)
    size = _head_size(tensor, query + 2 * key)
    if query % key:
        raise ValueError(f"{query} heads cannot share {key} keys")

    def undo(value: np.ndarray) -> np.ndarray:
        parts = np.split(np.arange(len(value)), [query * size, (query + key) * size])
        return value[np.hstack([part.reshape(key, -1) for part in parts]).ravel()]

    return _computed(tensor, undo)


def _less_one(name: str, tensor: Tensor, heads: _Heads | None) -> Tensor:
    return _computed(tensor, lambda value: value - np.ones((), value.dtype))


_ROTARY = Change("rotary order of the rows", r"blk\.\d+\.attn_(q|k|qkv)\.(weight|bias)", _in_halves)
_ROTARY_WEIGHTS = _ROTARY._replace(names=r"blk\.\d+\.attn_(q|k|qkv)\.weight")
_REGROUPED = Change("regrouping of the heads", r"blk\.\d+\.attn_qkv\.(weight|bias)", _by_group)
_PLUS_ONE = Change("addition of 1 to the norm", r".*norm\.weight", _less_one)

# Each of these was checked against the output of convert_hf_to_gguf.py.
ARCHITECTURES: dict[str, Change | None] = {
    **dict.fromkeys(("llama", "arcee", "granite", "smollm3"), _ROTARY),
    "olmo": _ROTARY_WEIGHTS,
    **dict.fromkeys(("bloom", "falcon", "gptneox"), _REGROUPED),
    **dict.fromkeys(("gemma", "gemma2", "gemma3", "nemotron"), _PLUS_ONE),
    **dict.fromkeys(("bert", "command-r", "gpt2", "olmo2", "olmoe", "phi2", "phi3", "stablelm", "starcoder2", "t5")),
    **dict.fromkeys(("qwen2", "qwen2moe", "qwen3", "qwen3moe")),
}
# Of the other architectures, the converter leaves these tensors alone, except in the few that rescale or shuffle them.
_UNCHANGED = re.compile(r"(token_embd|output|blk\.\d+\.(attn_v|attn_output|ffn_(up|gate|down)))\.(weight|bias)")
_CHANGED_THROUGHOUT = (
    *("bailingmoe", "bitnet", "dots3note", "falcon-h1", "jais"),
    *("limite", "muse-spark", "plamo", "talkie", "zaya1"),
)
_WAY_OUT = "Load the model from before its conversion, or leave this tensor out with ignore=."


def undone(
    source: Source, gguf: ModuleType, fields: Mapping[str, object], stored: dict[str, Tensor]
) -> dict[str, Tensor]:
    """The original tensors. Each one that cannot be had is `Refused`."""
    architecture = str(fields.get("general.architecture", ""))
    change, heads = ARCHITECTURES.get(architecture), _heads(fields, architecture)
    own_names = set(gguf.TENSOR_NAMES.values())
    # The converter is often newer than the gguf package, so its blocks show a file to be its work throughout.
    is_converted = any(re.search(r"(^|\.)blk\.\d+\.", name) for name in stored)
    tensors, done = dict(stored), dict[str, list[str]]()
    for name, tensor in stored.items():
        stem, _, leaf = name.rpartition(".")
        if leaf in ("scale", "input_scale") and f"{stem}.weight" in stored:
            continue
        try:
            is_its_own = is_converted or stem in own_names
            is_safe = _UNCHANGED.fullmatch(name) and architecture not in _CHANGED_THROUGHOUT
            if architecture not in ARCHITECTURES and is_its_own and not is_safe:
                raise ValueError(f"sessinit has not checked what it does for the architecture '{architecture}'")
            if leaf == "weight" and f"{stem}.scale" in stored:
                tensor = _scaled(tensor, stored[f"{stem}.scale"])
                del tensors[f"{stem}.scale"]
                done.setdefault("Multiplied in the second scale of", []).append(name)
            if leaf == "weight" and f"{stem}.input_scale" in stored:
                del tensors[f"{stem}.input_scale"]
                done.setdefault("Passed over input_scale, which only quantises the inputs of", []).append(name)
            weight = name.removesuffix(".lora_b")  # this factor has its weight's rows
            if change and re.fullmatch(change.names, weight):
                tensor = change.undo(weight, tensor, heads)
                done.setdefault(f"Undid llama.cpp's {change.what} in", []).append(name)
        except ValueError as error:
            cause = f"'{name}' is a tensor that llama.cpp's converter changes in some models, and {error}"
            tensor = Refused(tensor.shape, tensor.dtype, source.path, cause, _WAY_OUT)
        tensors[name] = tensor
    source.notes += [f"{what} {some(names)}." for what, names in done.items()]
    return tensors


def _heads(fields: Mapping[str, object], architecture: str) -> _Heads | None:
    query = fields.get(f"{architecture}.attention.head_count")
    key = fields.get(f"{architecture}.attention.head_count_kv", query)
    return _Heads(query, key) if isinstance(query, int) and isinstance(key, int) and min(query, key) > 0 else None


def _scaled(tensor: Tensor, scale: Tensor) -> Tensor:
    """NVFP4 and FP8 weights keep a second scale apart: one number, or one for each expert."""
    is_by_expert = len(tensor.shape) == 3 and scale.shape == tensor.shape[:1]
    if math.prod(scale.shape) != 1 and not is_by_expert:
        raise ValueError(f"its second scale of the shape {scale.shape} does not fit {tensor.shape}")
    return Dequantised([tensor, scale], (-1, 1, 1) if is_by_expert else ())
