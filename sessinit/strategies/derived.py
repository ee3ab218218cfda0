"""average and merge_lora: sources that are made from others."""

import functools
import math
import os
from collections.abc import Iterable, Mapping
from typing import Any

from sessinit.backends import libraries
from sessinit.core.errors import SessInitError, require
from sessinit.derived import live_models, peft_config, peft_merge
from sessinit.derived.adapters import WithAdapter, add_keras_factors
from sessinit.derived.averages import Averaged
from sessinit.sources.files import PathLike, as_path
from sessinit.sources.locate import locate
from sessinit.sources.weights import Origin, Weights, origin_of


def _origin(source: object) -> Origin:
    if live_models.is_live(source) and not isinstance(source, Mapping):
        return live_models.LiveModel(source)
    if not isinstance(source, (str, os.PathLike, Mapping)):
        raise SessInitError(f"A source is a path, a mapping or a live model, not {type(source).__name__}.")
    return origin_of(source)


def _checked(origin: Origin) -> Weights:
    origin.open().close()  # sources that do not go together should fail here, not at the load
    return Weights(origin)


def average(sources: Iterable[object], weights: Iterable[float] | None = None) -> Weights:
    """The mean of several sources, as a lazy source with the last one's names and structure.

    It is summed in float64, one tensor at a time. Counters and integers come from the last source.

    Args:
        sources: Paths, mappings or live models, all with the same weights, shapes, dtypes and vocabularies. Layers
            pair by their chosen names, and by order where Keras numbered them.
        weights: How much each counts. They need not add up to 1.

    >>> average([{"w": np.float32([1, 2])}, {"w": np.float32([5, 6])}], weights=[3, 1])["w"].tolist()
    [2.0, 3.0]
    """
    is_list = isinstance(sources, Iterable) and not isinstance(sources, (str, bytes, Mapping))
    require(is_list, f"average takes a list of sources, not one {type(sources).__name__}.")
    origins = [_origin(source) for source in sources]
    require(bool(origins), "average needs at least one source.")
    try:
        shares = [1.0] * len(origins) if weights is None else [float(weight) for weight in weights]
    except (TypeError, ValueError) as error:
        raise SessInitError(f"weights must be a list of numbers: {error}.") from error
    require(len(shares) == len(origins), f"There are {len(origins)} sources and {len(shares)} weights.")
    is_sound = all(0 <= share < math.inf for share in shares) and sum(shares) > 0
    require(is_sound, f"weights must be finite, not negative and not all zero, unlike {shares}.")
    return _checked(Averaged(origins, shares))


def merge_lora(base: object, adapter: PathLike) -> Weights:
    """A base model with a LoRA adapter merged in, as a lazy source under the base's names.

    The sums are made in float32, or in float64 if that is stored, and rounded only for a narrower variable.

    Args:
        base: A path, a mapping or a live model. For PEFT it needs PyTorch's names.
        adapter: The folder that PEFT saved, its `hf://` name, or a .lora.h5 file of KerasHub.

    >>> factors = {"fc.lora_A.weight": np.ones((1, 2), "float32"), "fc.lora_B.weight": np.ones((1, 1), "float32")}
    >>> save_checkpoint_vars(factors, "adapter/adapter_model.safetensors")
    >>> _ = pathlib.Path("adapter/adapter_config.json").write_text('{"r": 1, "lora_alpha": 2}')
    >>> merge_lora({"fc.weight": np.float32([[1, 2]])}, "adapter")["fc.weight"].tolist()
    [[3.0, 4.0]]
    """
    if as_path(adapter).endswith(".h5"):
        return _checked(WithAdapter(_origin(base), locate(adapter), add_keras_factors))
    config, location = peft_config.find(adapter)
    merge = functools.partial(peft_merge.merge, config=config, conv1d_weights=_conv1d_weights(base))
    return _checked(WithAdapter(_origin(base), location, merge))


def _conv1d_weights(base: Any) -> list[str] | None:
    if not libraries.is_torch_module(base):
        return None
    return [f"{name}.weight" for name, module in base.named_modules() if type(module).__name__ == "Conv1D"]
