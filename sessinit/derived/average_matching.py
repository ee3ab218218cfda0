"""Matching the entries of two sources that are to be averaged, and refusing sources that are not alike."""

import sys
from collections.abc import Container, Iterable, Iterator

import numpy as np

from sessinit.backends import libraries
from sessinit.conventions.layer_names import Path, automatic_kind, kind_of, ranks, split_counter
from sessinit.conventions.writers import THEANO, TORCH, Structure
from sessinit.core import dtypes, roles, trees
from sessinit.core.entries import Entry
from sessinit.core.errors import SessInitError, some
from sessinit.core.stored import Saved
from sessinit.decoding.quantisation import schemes
from sessinit.sources.source import Source


def _form(entry: Entry | None) -> str:
    return f"{entry.dtype} {entry.shape}" if entry else "absent"


def is_averaged(entry: Entry) -> bool:
    is_setting = entry.role == roles.COUNTER or (entry.role == roles.OPTIMIZER and entry.shape == ())
    return dtypes.kind(entry.dtype) in ("float", "complex") and not is_setting


def counterparts(other: Source, last: Source) -> dict[Entry, Entry]:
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
        old, new = _form(theirs.get(key)), _form(ours.get(key))
        if either.role == roles.WEIGHT and old != new:
            differences.append(f"'{either.label}' is {old} and {new}")
    pairs = {entry: theirs[key] for key, entry in ours.items() if _form(theirs.get(key)) == _form(entry)}
    differences += _other_meanings(other, last, pairs, kinds)
    if differences:
        raise SessInitError(f"{other.path} and {last.path} cannot be averaged: {some(differences, 4)}.")
    if last.tree and [pairs[entry] for entry in last.weights()] != other.weights():
        # Slots may be known only by their weights' order, so they come from the last source.
        pairs = {entry: pairs[entry] for entry in last.weights()}
        for weight, averages in last.averages.items():
            pairs.update(zip(averages, other.averages.get(pairs.get(weight, weight), ()), strict=False))
    return pairs


def _layer_classes() -> Iterator[type]:
    for name in filter(sys.modules.__contains__, libraries.KERAS):
        found = trees.descend(sys.modules[name].layers.Layer, lambda cls: (("", sub) for sub in cls.__subclasses__()))
        yield from (cls for _, cls in found)


def _listed_layers(source: Source) -> dict[Path, tuple[int, Saved]]:
    """The layers that a model or a list holds by position, with those positions."""
    found = {}
    for path, node in (source.tree or Saved()).descend():
        for position, label in enumerate(node.children if node.kind == "container" else node.members):
            if isinstance(layer := node.children.get(label), Saved):
                found[tuple(f"{path}/{label}".lstrip("/").split("/"))] = position, layer
    return found


def _by_identity(source: Source, kinds: Container[str]) -> dict[Path, Entry]:
    """The entries by their paths, with each automatic name replaced by its kind and its rank among its like."""
    paths = {entry: tuple(entry.label.split("/")) for entry in source.entries.values()}
    names = _scope_names(source, [path[:end] for path in paths.values() for end in range(1, len(path))], kinds)
    found: dict[Path, Entry] = {}
    for entry, path in paths.items():
        key = (*(names[path[:end]] for end in range(1, len(path))), path[-1])
        found[(*key, entry.name) if key in found else key] = entry
    return found


def _scope_names(source: Source, scopes: Iterable[Path], kinds: Container[str]) -> dict[Path, str]:
    layers = _listed_layers(source)
    attributes: set[Path] = set()  # somebody chose these names, whatever they look like
    if source.tree and source.structure is not Structure.KERAS_NAMES and not source.names_only:
        attributes = {tuple(path.split("/")) for path, _ in source.tree.descend()} - layers.keys()
    names = {scope: (scope in layers and layers[scope][1].name) or scope[-1] for scope in scopes}
    automatic = {s: kind for s, name in names.items() if s not in attributes and (kind := automatic_kind(name, kinds))}
    ranked = ranks(automatic, lambda s: (layers[s][0] if s in layers else 0, split_counter(names[s])[1]))
    return names | {scope: f"{automatic[scope]} #{rank}" for scope, (rank, _) in ranked.items()}


def _other_meanings(other: Source, last: Source, pairs: dict[Entry, Entry], kinds: Container[str]) -> Iterator[str]:
    """Why equal numbers would not mean the same in both."""
    for writer in (TORCH, THEANO):
        if other.written_by and last.written_by and (other.written_by == writer) != (last.written_by == writer):
            yield f"only one of them has {writer}'s layout"
    if codes := schemes.likely_codes(last):
        yield f"'{codes[0].label}' holds quantised codes, each for its own scale"
    scales = {adapter.b: adapter.scale for adapter in other.adapters}
    if any(scales.get(pairs.get(each.b, each.b), each.scale) != each.scale for each in last.adapters):
        yield "their LoRA factors have different alphas"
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


def _assets_of(source: Source, kinds: Container[str]) -> tuple[list[object], list[str]]:
    owners = [automatic_kind(words.layer, kinds) or words.layer for words in source.vocabularies]
    return [tensor.read().tolist() for tensor in source.assets.values()], owners


def _table(source: Source, keys: Entry) -> dict[object, object]:
    """A lookup table, which is saved in no fixed order. Float values are weights and no part of the vocabulary."""
    words = source.value_of(keys).ravel().tolist()
    values = source.entries.get(keys.name.removesuffix("keys") + "values")
    if values is None or is_averaged(values):
        return dict(enumerate(words))
    return dict(zip(words, source.value_of(values).tolist(), strict=False))
