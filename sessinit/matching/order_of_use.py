"""Refusing pairs by counter where a flat source shows that its layers were used in another order.

Counters say in which order layers were created. A dict or a list that was made from `model.weights` also has the
order in which they were used. Where the two orders pair equal layers differently, nothing says which is right.
"""

import itertools
import re
from collections.abc import Iterable, Iterator

from sessinit.conventions.layer_names import automatic_kind
from sessinit.core.entries import Entry
from sessinit.core.errors import some
from sessinit.core.faults import Fault, Kind
from sessinit.core.live import Layer, Variable
from sessinit.core.stored import Listing
from sessinit.core.text import natural_key
from sessinit.matching.ordering import CREATED_OTHERWISE
from sessinit.matching.pairing import ORDER, Pairing
from sessinit.matching.request import Request

_REMEDY = (
    "Give the layers the same names on both sides, or rename= the saved ones to the model's. If both sides created "
    "them in the same order, pass a dict that is sorted by name."
)


def doubt_other_orders(request: Request, pairing: Pairing) -> None:
    entry_of = _paired_by_counter(pairing)
    if not entry_of or not request.model.root:
        return
    positions = {entry: index for index, entry in enumerate(request.listing.entries.values())}
    place = {variable: positions[entry] for variable, entry in entry_of.items()}
    layers = [node for _, node in request.model.root.descend() if isinstance(node, Layer)]
    if not _is_listed_by_layer(layers, place) or _is_sorted(request.listing):
        return
    for alike in (lane for layer in layers if layer.is_graph for lane in _equal_layers(layer, place)):
        if sorted(alike, key=lambda layer: place[alike[layer][0]]) != list(alike):
            weights = {variable: entry_of[variable] for own in alike.values() for variable in own}
            pairing.doubts.append(_doubt(alike, weights))
            pairing.exchange(dict.fromkeys(weights))


def _doubt(layers: Iterable[Layer], weights: dict[Variable, Entry]) -> Fault:
    names = some(layer.name for layer in layers)
    cause = f"cannot tell which of the saved layers belong to the model's ({names}): {CREATED_OTHERWISE}"
    return Fault(Kind.AMBIGUOUS, cause, _REMEDY, None, tuple(weights.values()), tuple(weights), skippable=True)


def _paired_by_counter(pairing: Pairing) -> dict[Variable, Entry]:
    by_order = ((pair.variable, pair.value) for pair in pairing.pairs if pair.reason == ORDER)
    return {v: entry for v, entry in by_order if isinstance(entry, Entry) and not _is_stated(entry, pairing)}


def _is_stated(entry: Entry, pairing: Pairing) -> bool:
    """Whether a rule gave its layer another number. A new leaf, separator or stem says nothing about the order."""
    return entry in pairing.names and len(set(map(_layer_numbers, pairing.names[entry]))) > 1


def _layer_numbers(name: str) -> tuple[str, ...]:
    return tuple(re.findall("[0-9]+", "/".join(re.split("[/.]", name)[-2:])))


def _is_listed_by_layer(layers: list[Layer], place: dict[Variable, int]) -> bool:
    """Whether each layer's trainable weights stand together and in its own order, as in `model.weights`."""
    rows = ([variable for variable in layer.own if variable in place and variable.trainable] for layer in layers)
    return all(place[second] == place[first] + 1 for row in rows for first, second in itertools.pairwise(row))


def _is_sorted(listing: Listing) -> bool:
    """By name, or by dtype and then by name, as in safetensors."""
    if listing.is_list_of_weights:
        return False
    entries = list(listing.entries.values())
    rank = {dtype: index for index, dtype in enumerate(dict.fromkeys(entry.dtype for entry in entries))}
    for key in (str, natural_key):
        by_name = sorted(entries, key=lambda entry: key(entry.name))
        if entries in (by_name, sorted(by_name, key=lambda entry: rank[entry.dtype])):
            return True
    return False


def _equal_layers(graph: Layer, place: dict[Variable, int]) -> Iterator[dict[Layer, list[Variable]]]:
    """Each set of its unnamed layers that have one class and shape, in order of use, with their paired weights."""
    found: dict[object, dict[Layer, list[Variable]]] = {}
    for layer in graph.layers:
        weights = [v for inner in (layer, *layer.inner_layers()) for v in inner.own if v in place]
        if weights and automatic_kind(layer.name, (layer.kind,)):
            found.setdefault((layer.kind, *(variable.sizes for variable in weights)), {})[layer] = weights
    return iter(found.values())
