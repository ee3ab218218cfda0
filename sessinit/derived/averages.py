"""The weighted mean of several sources."""

import contextlib
import math
import re
import sys
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from sessinit.backends import frameworks, libraries
from sessinit.conventions.layer_names import automatic_kind, kind_of, split_counter
from sessinit.conventions.writers import THEANO, TORCH, Structure
from sessinit.core import dtypes, roles
from sessinit.core.entries import Entry, Region
from sessinit.core.errors import SessInitError, some
from sessinit.core.stored import Saved
from sessinit.decoding.quantisation import schemes
from sessinit.sources.source import Source
from sessinit.sources.spans import Span
from sessinit.sources.spool import Spool
from sessinit.sources.tensors import Raw, Refused, Tensor, region_shape
from sessinit.sources.weights import Origin

_STRIP_VALUES = 1 << 20


@dataclass(frozen=True)
class Averaged:
    """The last source, with its structure, and with the mean in the place of each of its floating-point tensors."""

    origins: Sequence[Origin]
    shares: Sequence[float]

    def open(self) -> Source:
        with contextlib.ExitStack() as opened:
            *others, last = sources = [opened.enter_context(origin.open()) for origin in self.origins]
            pairings = [_counterparts(other, last) for other in others]
            for other, pairing in zip(others, pairings, strict=True):
                _set_aside(other, pairing.values())
            path = f"the average of {some((source.path for source in sources), 3)}"
            for name, entry in last.entries.items():
                if not all(entry in pairing for pairing in pairings):
                    continue
                tensors = [other.tensors[pairing[entry].name] for other, pairing in zip(others, pairings, strict=True)]
                what, own = _what_has_no_mean(last, name), last.tensors[name]
                if what and not all(np.array_equal(tensor.read(), own.read()) for tensor in tensors):
                    cause = f"'{entry.label}' is {what} that differs between them, so a mean would give a wrong weight"
                    way_out = "Load each source into a model and average the models, or ignore that layer."
                    last.tensors[name] = Refused(entry.shape, entry.dtype, path, cause, way_out)
                elif _is_averaged(entry):
                    last.tensors[name] = _Mean([*tensors, own], self.shares)
            opened.pop_all()
        for other in others:
            last.adopt(other)
        last.path = path
        return last


def _set_aside(source: Source, entries: Iterable[Entry]) -> None:
    """Copy what may lie in the target's own memory. The load itself knows only where the last source's values lie."""
    spool = source.cleanup.enter_context(contextlib.closing(Spool()))
    writes_in_place = frameworks.of_keras() == frameworks.TORCH
    for entry in entries:
        if entry in source.unread or (writes_in_place and source.addresses.get(entry)):
            source.tensors[entry.name] = spool.keep(source.read(entry.name), entry.dtype)


def _kind(entry: Entry | None) -> str:
    return f"{entry.dtype} {entry.shape}" if entry else "absent"


def _is_averaged(entry: Entry) -> bool:
    is_setting = entry.role == roles.COUNTER or (entry.role == roles.OPTIMIZER and entry.shape == ())
    return dtypes.kind(entry.dtype) in ("float", "complex") and not is_setting


def _what_has_no_mean(source: Source, name: str) -> str | None:
    """PyTorch computes a pruned or spectrally normed weight from a buffer that only fits the factor beside it."""
    stem, _, ending = name.rpartition("_")
    if ending not in ("mask", "u"):
        return None
    if f"{stem}_orig" in source.entries or re.search(r"parametrizations\W\w+\W\d+\W_u$", name):
        return "a pruning mask" if ending == "mask" else "a spectral norm's vector"
    return None


def _counterparts(other: Source, last: Source) -> dict[Entry, Entry]:
    """For each entry of `last`, the one of `other` that it is averaged with. Raises if they are unlike."""
    kinds = {layer.kind for source in (other, last) for _, layer in _listed_layers(source).values()}
    theirs, ours = _by_identity(other, kinds), _by_identity(last, kinds)
    if unmatched := theirs.keys() ^ ours.keys():
        # Some formats do not record classes. A name may then be numbered after one of the program's own.
        stems = {kind_of(split_counter(scope)[0]) for key in unmatched for scope in key[:-1]}
        kinds |= stems & {kind_of(cls.__name__) for cls in _layer_classes()}
        theirs, ours = _by_identity(other, kinds), _by_identity(last, kinds)
    differences = []
    for key, either in {**theirs, **ours}.items():
        old, new = _kind(theirs.get(key)), _kind(ours.get(key))
        if either.role == roles.WEIGHT and old != new:
            differences.append(f"'{either.label}' is {old} and {new}")
    pairs = {entry: theirs[key] for key, entry in ours.items() if _kind(theirs.get(key)) == _kind(entry)}
    differences += _other_meanings(other, last, pairs, kinds)
    if differences:
        raise SessInitError(f"{other.path} and {last.path} cannot be averaged: {some(differences, 4)}.")
    if last.tree and [pairs[entry] for entry in last.weights()] != other.weights():
        # Slots may be known only by their weights' order, so they come from the last source.
        pairs = {entry: pairs[entry] for entry in last.weights()}
        for weight, averages in last.averages.items():
            pairs.update(zip(averages, other.averages.get(pairs.get(weight, weight), ()), strict=False))
    return pairs


def _layer_classes() -> list[type]:
    classes = [sys.modules[name].layers.Layer for name in libraries.KERAS if name in sys.modules]
    for cls in classes:
        classes += cls.__subclasses__()
    return classes


def _listed_layers(source: Source) -> dict[str, tuple[int, Saved]]:
    """The layers that a model or a list holds by position, by their paths."""
    found = {}
    for path, node in (source.tree or Saved()).descend():
        for position, label in enumerate(node.children if node.kind == "container" else node.members):
            if isinstance(layer := node.children.get(label), Saved):
                found[f"{path}/{label}".lstrip("/")] = position, layer
    return found


def _by_identity(source: Source, kinds: Container[str]) -> dict[tuple[str, ...], Entry]:
    """The entries by their paths, with each automatic name replaced by its kind and its rank among its like."""
    layers = _listed_layers(source)
    attributes: set[str] = set()  # somebody chose these names, whatever they look like
    if source.tree and source.structure is not Structure.KERAS_NAMES and not source.names_only:
        attributes = {path for path, _ in source.tree.descend()} - layers.keys()
    paths = {entry: entry.label.split("/") for entry in source.entries.values()}
    names: dict[str, str] = {}  # of each scope
    numbered: dict[tuple[str, str], list[str]] = {}  # the scopes of one kind within another
    for parts in paths.values():
        for depth, part in enumerate(parts[:-1]):
            scope = "/".join(parts[: depth + 1])
            if scope in names:
                continue
            layer = layers[scope][1] if scope in layers else None
            names[scope] = (layer and layer.name) or part
            if scope not in attributes and (kind := automatic_kind(names[scope], kinds)):
                numbered.setdefault(("/".join(parts[:depth]), kind), []).append(scope)
    for (_, kind), scopes in numbered.items():
        scopes.sort(key=lambda scope: (layers[scope][0] if scope in layers else 0, split_counter(names[scope])[1]))
        names.update({scope: f"{kind} #{rank}" for rank, scope in enumerate(scopes)})
    found: dict[tuple[str, ...], Entry] = {}
    for entry, parts in paths.items():
        key = (*(names["/".join(parts[:end])] for end in range(1, len(parts))), parts[-1])
        found[(*key, entry.name) if key in found else key] = entry
    return found


def _other_meanings(other: Source, last: Source, pairs: dict[Entry, Entry], kinds: Container[str]) -> Iterator[str]:
    """Why equal numbers would not mean the same in both."""
    for writer in (TORCH, THEANO):
        if other.written_by and last.written_by and (other.written_by == writer) != (last.written_by == writer):
            yield f"only one of them has {writer}'s layout"
    codes = [entry for entry in last.weights() if _may_be_codes(entry)]
    if codes and any(map(_may_scale_codes, last.entries)):
        yield f"'{codes[0].label}' holds quantised codes, each for its own scale"
    if _assets_of(other, kinds) != _assets_of(last, kinds):
        yield "their vocabularies or other assets differ"
    yield from filter(None, (_difference(other, theirs, last, ours) for ours, theirs in pairs.items()))
    for entry in last.entries.values():
        if entry.name.endswith("-keys") and entry not in pairs and entry.role != roles.WEIGHT:
            yield f"the vocabularies in '{entry.label}' differ"


def _difference(other: Source, theirs: Entry, last: Source, ours: Entry) -> str:
    """Why these two entries mean different things, or ""."""
    if ours.settings and theirs.settings and ours.settings != theirs.settings:
        return f"'{ours.label}' was saved with {theirs.settings} and with {ours.settings}"
    if ours.operand != theirs.operand:
        return f"'{ours.label}' has another layout in each"
    if ours.name.endswith("-keys") and _table(other, theirs) != _table(last, ours):
        return f"the vocabularies in '{ours.label}' differ"
    if _holds_words(ours) and not np.array_equal(other.value_of(theirs), last.value_of(ours)):
        return f"the strings in '{ours.label}' differ"
    return ""


def _holds_words(entry: Entry) -> bool:
    return entry.dtype == dtypes.STRING and entry.role == roles.WEIGHT and not entry.name.endswith(("-keys", "-values"))


def _may_be_codes(entry: Entry) -> bool:
    is_byte = dtypes.itemsize(entry.dtype) == 1 and entry.dtype != "bool"
    return len(entry.shape) > 1 and (is_byte or entry.name.endswith(("qweight", "weight_packed")))


def _may_scale_codes(name: str) -> bool:
    return "scale" in name.lower() or "vars/" in name or name.endswith("SCB") or bool(schemes.refusal_for(name))


def _assets_of(source: Source, kinds: Container[str]) -> tuple[list[object], list[str]]:
    owners = [automatic_kind(words.layer, kinds) or words.layer for words in source.vocabularies]
    return [tensor.read().tolist() for tensor in source.assets.values()], owners


def _table(source: Source, keys: Entry) -> dict[object, object]:
    """A lookup table, which is saved in no fixed order. Float values are weights and no part of the vocabulary."""
    words = source.value_of(keys).ravel().tolist()
    values = source.entries.get(keys.name.removesuffix("keys") + "values")
    if values is None or _is_averaged(values):
        return dict(enumerate(words))
    return dict(zip(words, source.value_of(values).tolist(), strict=False))


class _Mean(Tensor):
    streams = False

    def __init__(self, tensors: list[Tensor], shares: Sequence[float]) -> None:
        self._tensors, self._shares = tensors, shares
        self.shape, self.dtype = tensors[0].shape, tensors[0].dtype
        self.checksummed = all(tensor.checksummed for tensor in tensors)

    def spans(self) -> list[Span]:
        return [span for tensor in self._tensors for span in tensor.spans()]

    def check(self) -> None:
        for tensor in self._tensors:
            tensor.check()

    def read_into(self, out: np.ndarray, region: Region | None = None) -> None:
        whole = region or tuple(slice(0, size) for size in self.shape)
        if not self.shape or not out.size:
            dtypes.copy_into(out, self._mean(whole))
            return
        # The sum is wider than the result, so it is made in strips: in few, where a tensor is read whole for each.
        values = _STRIP_VALUES if all(isinstance(t, Raw) and t.span.seekable for t in self._tensors) else out.size // 4
        rows = max(1, max(values, _STRIP_VALUES) // math.prod(out.shape[1:]))
        for done in range(0, len(out), rows):
            first = whole[0].start + done
            strip = (slice(first, min(first + rows, whole[0].stop)), *whole[1:])
            dtypes.copy_into(out[done : done + rows], self._mean(strip))

    def _mean(self, region: Region) -> np.ndarray:
        wide = np.complex128 if dtypes.kind(self.dtype) == "complex" else np.float64
        total, value = np.zeros(region_shape(region), wide), np.empty(region_shape(region), dtypes.to_numpy(self.dtype))
        for tensor, share in zip(self._tensors, self._shares, strict=True):
            if share:
                tensor.read_into(value, region or None)
                total += np.multiply(dtypes.castable(value).astype(wide), share)
        return np.divide(total, sum(self._shares), out=total)
