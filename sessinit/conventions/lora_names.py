"""What libraries call the two LoRA factors of a weight, with which a layer computes `base + scale * a @ b`."""

import re
from typing import NamedTuple

# Keras: the leaves of the two factors, by the leaf of their weight.
KERAS_FACTORS = {base: (f"lora_{base}_a", f"lora_{base}_b") for base in ("kernel", "embeddings")}

# KerasHub's .lora.h5 files, where a number stands for the layer.
HUB_RANK = "lora/vars/rank"
HUB_FIRST_FACTOR = re.compile(r"lora/([0-9]{1,9})/vars/lora_kernel_a")

# PEFT's adapters. The groups are the module, whether that is an embedding, and which factor it is.
PEFT_PREFIX = "base_model.model."
PEFT_FACTOR = re.compile(r"(.+)\.lora_(embedding_)?([AB])(?:\.weight)?")

# Any library's factor, or one in a user's own layer, such as q_lora_a, lora_down.weight or lora_A.default.weight.
_ANY_FACTOR = re.compile(
    r"(?:(.*?)[./])??(?:[^./]*_)?(lora_?)(?:\w+_|[./])?(?:a|b|down|up)(?:[./]\w+){0,2}", re.IGNORECASE
)


class Factor(NamedTuple):
    layer: str  # empty for the model itself
    word: str  # "lora_", as its name spells that


def as_factor(name: str) -> Factor | None:
    match = _ANY_FACTOR.fullmatch(name)
    return Factor(match[1] or "", match[2]) if match else None


def layer_of_weight(name: str) -> str:
    return re.sub(r"([./]base_layer)?[./](weight|kernel|embeddings)$", "", name)


def without_peft_wrappers(name: str) -> str:
    return name.replace(".base_layer.", ".").replace(".modules_to_save.", ".")
