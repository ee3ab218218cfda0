"""The example as the original takes it, and what the usual names of inputs and outputs mean."""

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from sessinit.core.errors import SessInitError
from sessinit.originals.activations import Activation, Padding
from sessinit.sources.python.in_memory import as_array

TOKENS, MASK, SEGMENTS = "token_ids", "padding_mask", "segment_ids"
_USUAL_NAMES = {
    MASK: r"((attention|attn|padding|input)_)?masks?",
    SEGMENTS: r"(token_type|input_type|type|segment)(_ids|s)?",
    TOKENS: r"(input_word_|input_|token_)?ids|tokens",
    "images": r"pixel_values|images?",
    "features": r"(input_)?features",
}
# KerasHub's keys of outputs, and those of transformers.
_SAME_KEYS = {
    "sequence_output": "last_hidden_state",
    "pooled_output": "pooler_output",
    "vision_logits": "logits_per_image",
    "text_logits": "logits_per_text",
}


def plain_key(key: str) -> str:
    """One spelling for all the usual ones of an output's key."""
    key = key.removeprefix("decoder_")
    for ours, theirs in _SAME_KEYS.items():
        key = key.replace(ours, theirs)
    return re.sub(r"[^\w/]|_", "", key.lower())


def meaning_of(name: str) -> str:
    """One name for all the usual ones of an input, such as `input_ids` and `encoder_token_ids`."""
    side = "decoder_" if name.startswith("decoder_") else ""
    rest = name.removeprefix("decoder_").removeprefix("encoder_")
    return side + next((usual for usual, pattern in _USUAL_NAMES.items() if re.fullmatch(pattern, rest)), rest)


class Inputs(NamedTuple):
    arguments: tuple[object, ...]
    keywords: dict[str, object]
    names: tuple[str, ...] = ()  # of the arguments, as far as they are known

    @staticmethod
    def of(given: object, names: tuple[str, ...] = ()) -> "Inputs":
        """One tensor, a tuple of arguments, or a dict of keywords."""
        if isinstance(given, Mapping):
            return Inputs((), dict(given))
        return Inputs(given if isinstance(given, tuple) else (given,), {}, names)

    def named(self) -> dict[str, object]:
        return {**dict(zip(self.names, self.arguments, strict=False)), **self.keywords}

    def map(self, function: Callable[[object], object]) -> "Inputs":
        def each(value: object) -> object:
            if isinstance(value, Mapping):
                return {key: each(item) for key, item in value.items()}
            if isinstance(value, (list, tuple)) and not all(map(np.isscalar, _flat(value))):
                return (list if isinstance(value, list) else tuple)(map(each, value))
            return function(value) if hasattr(value, "shape") or isinstance(value, list) else value

        keywords = {key: each(item) for key, item in self.keywords.items()}
        return Inputs(tuple(map(each, self.arguments)), keywords, self.names)

    def activations(self) -> list[Activation]:
        arrays: list[np.ndarray] = []
        self.map(lambda value: arrays.append(as_array(value)))
        return [Activation(array) for array in arrays if array.dtype.kind not in "OSU"]


def _flat(value: object) -> list[object]:
    return [leaf for item in value for leaf in _flat(item)] if isinstance(value, (list, tuple)) else [value]


def padding_of(inputs: Inputs) -> Padding:
    """From the masks whose names mean 1 for a token and 0 for padding. PyTorch's `padding_mask` is the reverse."""
    masks = []
    for name, value in inputs.named().items():
        is_keras_mask = name.endswith(MASK) and meaning_of(name).endswith(MASK) and TOKENS in " ".join(inputs.keywords)
        # Longformer's `global_attention_mask` marks the few tokens that attend to all others.
        is_attention_mask = name.endswith("attention_mask") and not name.endswith("global_attention_mask")
        if value is not None and (is_attention_mask or is_keras_mask):
            masks.append(as_array(value))
    return Padding([mask for mask in masks if np.isin(mask, (0, 1)).all()])


def require_variety(inputs: Inputs) -> None:
    """An example in which nothing varies makes different layers compute the same."""
    arrays = [activation.array for activation in inputs.activations()]
    remedy = "Use random or real data, with several positions."
    if not arrays:
        raise SessInitError(f"The example holds no tensor of numbers. {remedy}")
    if not all(np.isfinite(array).all() for array in arrays if array.min(initial=0) > -1e30 or np.isnan(array).any()):
        raise SessInitError(f"The example is too poor to prove anything: it holds NaN or infinity. {remedy}")
    if all(not array.size or (array == array.flat[0]).all() for array in arrays):
        what = "all zeros" if not any(array.any() for array in arrays) else "the same value throughout"
        raise SessInitError(f"The example is too poor to prove anything: it is {what}. {remedy}")
