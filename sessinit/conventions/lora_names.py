"""What libraries call the two LoRA factors of a weight, with which a layer computes `base + scale * a @ b`."""

import re

# Keras: the leaves of the two factors, by the leaf of their weight.
KERAS_FACTORS = {base: (f"lora_{base}_a", f"lora_{base}_b") for base in ("kernel", "embeddings")}

# KerasHub's .lora.h5 files, where a number stands for the layer.
HUB_RANK = "lora/vars/rank"
HUB_FIRST_FACTOR = re.compile(r"lora/([0-9]{1,9})/vars/lora_kernel_a")

# PEFT's adapters. The groups are the module, whether that is an embedding, and which factor it is.
PEFT_PREFIX = "base_model.model."
PEFT_FACTOR = re.compile(r"(.+)\.lora_(embedding_)?([AB])(?:\.weight)?")

_FACTORS = (
    re.compile(r"(?:(.*)[./])?lora_(?:kernel_)?[ab]", re.IGNORECASE),  # as people name them in their own layers
    re.compile(r"(.*?)[./]lora_(?:[AB]|embedding_[AB]|(?:kernel|embeddings)_[ab]|down|up)(?:[./]\w+){0,2}"),
)


def layer_of_factor(name: str) -> str | None:
    """The name of its layer, if this is a factor's name. That of the model itself is empty."""
    return next((match[1] or "" for pattern in _FACTORS if (match := pattern.fullmatch(name))), None)


def layer_of_weight(name: str) -> str:
    """The name of a weight's layer, as `layer_of_factor` gives it for that weight's factors."""
    return re.sub(r"([./]base_layer)?[./](weight|kernel|embeddings)$", "", name)


def without_peft_wrappers(name: str) -> str:
    return name.replace(".base_layer.", ".").replace(".modules_to_save.", ".")
