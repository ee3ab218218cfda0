"""Refusing pairs by counter where a flat source shows that its layers were used in another order.

Counters say in which order layers were created. A dict or a list that was made from `model.weights` also has the
order in which they were used. Where the two orders pair equal layers differently, nothing says which is right.
"""

import itertools
from collections.abc import Iterator

from sessinit.conventions.layer_names import automatic_kind, split_counter
from sessinit.core.entries import Entry
from sessinit.core.errors import some
from sessinit.core.faults import Fault, Kind
from sessinit.core.live import Layer, Variable
from sessinit.matching.ordering import CREATED_OTHERWISE
from sessinit.matching.pairing import ORDER, Pairing
from sessinit.matching.request import Request

_REMEDY = "Give the layers the same names on both sides, or rename= the saved ones to the model's."


def doubt_other_orders(request: Request, pairing: Pairing) -> None:
    entry_of = {p.variable: p.value for p in pairing.pairs if p.reason == ORDER and isinstance(p.value, Entry)}
    if not entry_of or not request.model.root:
        return
    positions = {entry: index for index, entry in enumerate(request.listing.entries.values())}
    place = {variable: positions[entry] for variable, entry in entry_of.items()}
    layers = [node for _, node in request.model.root.descend() if isinstance(node, Layer)]
    if not _is_listed_by_layer(layers, place):
        return
    for alike in (lane for layer in layers if layer.is_graph for lane in _equal_layers(layer, place)):
        as_stored = sorted(alike, key=lambda layer: place[alike[layer][0]])
        as_created = sorted(alike, key=lambda layer: split_counter(layer.name)[1])
        # A session lists its variables as they were created, so that order may be no order of use.
        if as_stored != list(alike) and (as_stored != as_created or request.listing.is_list_of_weights):
            variables = tuple(variable for weights in alike.values() for variable in weights)
            names = some(layer.name for layer in alike)
            cause = f"cannot tell which of the saved layers belong to the model's ({names}): {CREATED_OTHERWISE}"
            entries = tuple(entry_of[variable] for variable in variables)
            pairing.doubts.append(Fault(Kind.AMBIGUOUS, cause, _REMEDY, None, entries, variables, skippable=True))
            pairing.exchange(dict.fromkeys(variables))


def _is_listed_by_layer(layers: list[Layer], place: dict[Variable, int]) -> bool:
    """Whether each layer's trainable weights stand together and in its own order, which sorting would not give."""
    rows = [[v for v in layer.own if v in place and v.trainable] for layer in layers]
    steps = [(a, b) for row in rows for a, b in itertools.pairwise(row)]
    return all(place[b] == place[a] + 1 for a, b in steps) and any(b.leaf < a.leaf for a, b in steps)


def _equal_layers(graph: Layer, place: dict[Variable, int]) -> Iterator[dict[Layer, list[Variable]]]:
    """Each set of its unnamed layers that have one class and shape, in order of use, with their paired weights."""
    found: dict[object, dict[Layer, list[Variable]]] = {}
    for layer in graph.layers:
        weights = [v for inner in (layer, *layer.inner_layers()) for v in inner.own if v in place]
        if weights and automatic_kind(layer.name, (layer.kind,)):
            found.setdefault((layer.kind, *((v.sizes, v.trainable) for v in weights)), {})[layer] = weights
    return iter(found.values())
