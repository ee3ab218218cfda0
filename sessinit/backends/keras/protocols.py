"""What we use of Keras's objects, in either generation. Neither library ships types."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import numpy as np

from sessinit.core.live import Native


class KerasLayer(Protocol):
    name: str
    built: bool
    trainable: bool
    weights: list[Native]
    layers: list["KerasLayer"]  # of a model

    def __call__(self, *arguments: object, **keywords: object) -> object: ...
    def call(self, *arguments: object, **keywords: object) -> object: ...
    def load_own_variables(self, store: Mapping[str, np.ndarray]) -> None: ...
    def load_assets(self, dir_path: str) -> None: ...
    def save_assets(self, dir_path: str) -> None: ...
    def _flatten_layers(self, include_self: bool = True, recursive: bool = True) -> Sequence["KerasLayer"]: ...


class LookupLayer(KerasLayer, Protocol):
    lookup_table: object

    def get_vocabulary(self, include_special_tokens: bool = True) -> list[str | int]: ...
    def set_vocabulary(self, vocabulary: list[str | int], idf_weights: list[float] | None = None) -> None: ...


class KerasModel(KerasLayer, Protocol):
    distribute_strategy: Native
    train_function: Callable[..., object]
