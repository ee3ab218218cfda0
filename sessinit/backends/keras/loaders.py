"""Objects that take stored values through code of their own."""

import contextlib
import json
import shutil
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import cast

import numpy as np

from sessinit.backends import libraries
from sessinit.backends.keras import layer_internals, rollback
from sessinit.backends.keras.protocols import KerasLayer, LookupLayer
from sessinit.backends.variables import copies_of, plain_variables
from sessinit.core.errors import SessInitError
from sessinit.core.live import ASSETS, WORDS, State, Variable, Vocabulary
from sessinit.core.text import decode_text

_WITH_OWN_FORMAT = ("IndexLookup", "TextVectorization", "Discretization", "TorchModuleWrapper")


def has_own_state(obj: object) -> bool:
    """Whether it saves tensors that are no variables, as tables, dataset iterators and PythonState do."""
    method = getattr(type(obj), "_serialize_to_tensors", None)
    return method is not None and method.__qualname__ != "Trackable._serialize_to_tensors"


def loads_itself(layer: KerasLayer) -> bool:
    """Whether the layer's entries in a Keras file are anything but its variables in order."""
    custom = not all(libraries.defined_by_keras(layer, m) for m in ("load_own_variables", "save_own_variables"))
    altered = getattr(layer, "quantization_mode", None)
    return bool(custom or altered or libraries.is_keras(layer, *_WITH_OWN_FORMAT))


class LayerLoader:
    def __init__(self, layer: KerasLayer) -> None:
        self._layer = layer

    def load(self, values: Mapping[str, np.ndarray], spare: Sequence[Variable], trial: bool) -> None:
        spared = copies_of(spare)
        # Keras sets both factors to zero, from where neither can learn.
        spared += [copy for factor in layer_internals.lora_factors(self._layer) for copy in plain_variables(factor)]
        with rollback.everything_kept(self._layer) if trial else rollback.values_kept(spared):
            self._layer.load_own_variables(dict(values))


def has_assets(layer: KerasLayer) -> bool:
    """Whether a .keras file may hold files for it. A TextVectorization leaves its words to the lookup within it."""
    if libraries.is_keras(layer, "TextVectorization"):
        return False
    return callable(getattr(type(layer), "load_assets", None)) and not libraries.is_keras(layer, "Model")


class AssetLoader:
    def __init__(self, layer: KerasLayer) -> None:
        self._layer = layer

    def load(self, values: Mapping[str, np.ndarray], spare: Sequence[Variable], trial: bool) -> None:
        # A layer may read its files later, so they stay for as long as it lives.
        folder = tempfile.mkdtemp(prefix="sessinit-")
        remove = weakref.finalize(self._layer, shutil.rmtree, folder, ignore_errors=True)
        for key in (key for key in values if key.startswith(ASSETS + "/")):
            path = Path(folder, key)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(values[key].tobytes())
        with rollback.everything_kept(self._layer) if trial else contextlib.nullcontext():
            if trial:
                self._load_own_variables(values)
            self._layer.load_assets(str(Path(folder, ASSETS)))
        if trial:
            remove()

    def _load_own_variables(self, values: Mapping[str, np.ndarray]) -> None:
        own = {key.removeprefix("vars/"): value for key, value in values.items() if key.startswith("vars/")}
        if own and loads_itself(self._layer):
            self._layer.load_own_variables(own)

    def dump(self) -> dict[str, np.ndarray]:
        with tempfile.TemporaryDirectory() as folder:
            with contextlib.suppress(Exception):  # it has none yet, as a tokenizer without a vocabulary
                self._layer.save_assets(folder)
            paths = (path for path in Path(folder).rglob("*") if path.is_file())
            return {f"{ASSETS}/{path.relative_to(folder).as_posix()}": np.fromfile(path, np.uint8) for path in paths}


class VocabularyLoader(AssetLoader):
    """For Keras's lookup layers. Without `may_change`, it only accepts the words that the layer has."""

    def __init__(self, layer: LookupLayer, may_change: bool) -> None:
        super().__init__(layer)
        self._lookup, self._may_change = layer, may_change

    def load(self, values: Mapping[str, np.ndarray], spare: Sequence[Variable], trial: bool) -> None:
        if WORDS in values:
            stored = json.loads(values[WORDS].tobytes())
        else:
            stored = {"words": decode_text(values[f"{ASSETS}/vocabulary.txt"].tobytes()).rstrip("\n").split("\n")}
        with rollback.everything_kept(self._layer) if trial and self._may_change else contextlib.nullcontext():
            if self._may_change and WORDS in values:
                self._lookup.set_vocabulary(stored["words"], stored["idf_weights"])
            elif self._may_change:
                if trial:  # a vocabulary needs the weights of its words first
                    self._load_own_variables(values)
                super().load(values, spare, trial=False)
            if trial and not self._holds(**stored):
                raise SessInitError(
                    "the source has another vocabulary, or other special tokens, so each word would get another "
                    "word's weights. Build the layer as it was saved, or move the rows with remap_vocabulary"
                )

    def _holds(self, words: list[object], start: int | None = None, idf_weights: list[float] | None = None) -> bool:
        """Whether the layer has these words. Without a `start`, they include the special tokens."""
        everything, own = ([str(word) for word in self._lookup.get_vocabulary(special)] for special in (True, False))
        texts = [str(word) for word in words]
        if texts != everything and (start != len(everything) - len(own) or texts != own):
            return False
        ours = self._idf_weights(len(everything))
        return not (idf_weights and ours and own) or np.allclose(idf_weights[-len(own) :], ours[-len(own) :])

    def _idf_weights(self, count: int) -> list[float] | None:
        weights = vars(self._lookup).get("idf_weights_const")
        return None if weights is None else weights.numpy()[:count].tolist()

    def dump(self) -> dict[str, np.ndarray]:
        if not self._lookup.get_vocabulary(False):
            return {}
        words = list(self._lookup.get_vocabulary())
        stored = {"words": words, "idf_weights": self._idf_weights(len(words))}
        return {WORDS: np.frombuffer(json.dumps(stored, default=int).encode(), np.uint8)}


def assets_of(layer: KerasLayer, role: str) -> State:
    identity = id(vars(layer))  # the layer's own is its node's
    if not libraries.is_keras(layer, "IndexLookup"):
        return State("", None, "state", (), identity, role, original=layer, loader=AssetLoader(layer))
    lookup = cast(LookupLayer, layer)
    found = Vocabulary("", None, "state", (), identity, role, original=layer)
    found.is_given = vars(layer).get("input_vocabulary") is not None
    found.is_empty = type(vars(lookup.lookup_table).get("_initializer")).__name__ == "NullInitializer"
    found.gives_indices = vars(layer)["output_mode"] == "int"
    found.loader, found.checker = VocabularyLoader(lookup, not found.is_given), VocabularyLoader(lookup, False)
    return found
