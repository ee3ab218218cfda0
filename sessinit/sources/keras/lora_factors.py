"""The LoRA factors that a file holds apart from their weights, where it also records their scale, alpha / rank.

A checkpoint or a file of weights alone does not, so there the factors are entries like any other.
"""

from collections.abc import Iterator

import numpy as np

from sessinit.conventions.layer_names import Path
from sessinit.conventions.lora_names import HUB_FIRST_FACTOR, HUB_RANK, KERAS_FACTORS
from sessinit.core import dtypes, roles
from sessinit.core.entries import Entry
from sessinit.core.errors import damaged
from sessinit.core.stored import Saved, SavedAdapter
from sessinit.sources.keras import config as configs
from sessinit.sources.source import Source, parsing
from sessinit.sources.tensorflow import graph_files, messages, object_graph
from sessinit.sources.tensorflow.graph_nodes import GraphBody
from sessinit.sources.tensorflow.messages import Message

_PRODUCTS = (b"MatMul", b"BatchMatMulV2", b"Einsum")
_TRANSPOSING = (b"transpose_a", b"transpose_b", b"adj_x", b"adj_y")  # the attributes of the first two


def describe_hub_file(source: Source) -> None:
    """A .lora.h5 file has a backbone's factors, each under the number of its layer. Its alpha is always the rank."""
    source.tree = Saved()  # its names say nothing of the model
    source.entries[HUB_RANK].role = roles.METADATA
    for name, a in source.entries.items():
        if found := HUB_FIRST_FACTOR.fullmatch(name):
            b = source.entries.get(name[:-1] + "b")
            if b is None or len(b.shape) != 2:
                raise damaged(source.path, f"'{name}' lacks its second factor")
            source.adapters.append(SavedAdapter(int(found[1]), a, b))


class _WeightsByLayer:
    """A label begins with the outermost layer and ends with the weight's own, but may leave out the models between."""

    def __init__(self, source: Source) -> None:
        self._by_label = {entry.label: entry for entry in source.weights()}
        self._by_ends: dict[tuple[Path, str], list[Entry]] = {}
        for entry in source.weights():
            *scope, leaf = entry.label.split("/")
            for ends in (scope[:1], scope[:1] + scope[-1:]):
                self._by_ends.setdefault((tuple(ends), leaf), []).append(entry)

    def parts(self, layer: Path) -> tuple[Entry, Entry, Entry] | None:
        """The weight and the two factors of the layer at this path."""
        for leaf, factors in KERAS_FACTORS.items():
            a, b = (self._nearest(layer, name) for name in factors)
            if a and b and (base := self._nearest(layer, leaf)):
                return base, a, b
        return None

    def _nearest(self, layer: Path, leaf: str) -> Entry | None:
        if exact := self._by_label.get("/".join((*layer, leaf))):
            return exact
        alike = self._by_ends.get((layer[:1] + layer[1:][-1:], leaf), [])
        return min(alike, key=lambda entry: len(set(entry.label.split("/")[:-1]) ^ set(layer)), default=None)


def add_from_config(source: Source, model: object) -> None:
    """A legacy .h5 file of a whole model has the rank and alpha of each layer that its config lists."""
    scales = []
    for path, layer in configs.layers_with_paths(model):
        rank, alpha = (configs.section(layer, "config").get(key) for key in ("lora_rank", "lora_alpha"))
        if isinstance(rank, int) and rank:
            scale = alpha / rank if isinstance(alpha, (int, float)) else 1.0  # Keras had no alpha at first
            scales.append((path[1:], scale))
    if scales:
        weights = _WeightsByLayer(source)
        source.adapters += [SavedAdapter(*found, scale) for path, scale in scales if (found := weights.parts(path))]


def add_from_graph(source: Source) -> None:
    """A SavedModel's functions compute `base + scale * a @ b`, with the scale as a constant."""
    if object_graph.KEY not in source.entries:
        return
    factors = {entry for entry in source.entries.values() if "lora" in entry.variable_name.lower()}
    if not factors:
        return
    adapters, weights = {}, _WeightsByLayer(source)
    with parsing(path := source.find_graph(), "the graph"):
        for body in _functions(source, path):
            for total in (node for node in body.nodes if node.op == b"AddV2"):
                found = _added_to_weight(source, body, total) or _added_to_output(source, body, total, weights)
                if found and found.b in factors:
                    adapters[found.base, found.a, found.b] = found
    source.adapters += adapters.values()


def _functions(source: Source, path: str) -> Iterator[GraphBody]:
    """Those of the SavedModel, with each variable called by the name of its entry."""
    nodes = messages.parse("TrackableObjectGraph", source.read(object_graph.KEY).item()).nodes
    attributes = [messages.parse("TrackableObject", node).attributes for node in nodes]
    keys = {number: messages.text(each[0].checkpoint_key) for number, each in enumerate(attributes) if each}
    for body, captured in graph_files.saved_functions(path):
        if captured:
            yield from body.call(body.function, {arg: keys.get(node, "") for arg, node in captured.items()}).descend()


def _scaled_product(body: GraphBody, total: Message, *moves: bytes) -> tuple[np.ndarray, Message] | None:
    """The scale and the product in `x + scale * product`. `moves`: the operators that may come after the product."""
    scale: np.ndarray | None = np.ones(())  # Keras had no alpha at first
    product = body.producer(body.origin(total.input[1], *moves))
    if product is not None and product.op == b"Mul":
        scale, product = body.number(product.input[0]), body.producer(body.origin(product.input[1], *moves))
    return (scale, product) if scale is not None and product is not None and product.op in _PRODUCTS else None


def _added_to_weight(source: Source, body: GraphBody, total: Message) -> SavedAdapter | None:
    """`base + scale * a @ b` with nothing transposed. Keras makes a matrix of `a`, and reshapes the product back."""
    if not (found := _scaled_product(body, total, b"Reshape")):
        return None
    scale, product = found
    if product.op == b"Einsum" or any(each.value.b for each in product.attr if each.key in _TRANSPOSING):
        return None
    operands = (total.input[0], body.origin(product.input[0], b"Reshape"), product.input[1])
    base, a, b = (source.entries.get(body.variable(tensor)) for tensor in operands)
    if not (base and a and b) or b.shape != a.shape[-1:] + base.shape[-1:] or a.shape[:-1] != base.shape[:-1]:
        return None
    return SavedAdapter(base, a, b, _unrounded(scale, b.shape[0]))


def _added_to_output(source: Source, body: GraphBody, total: Message, weights: _WeightsByLayer) -> SavedAdapter | None:
    """A quantised layer of Keras applies the factors to its input, so only the names show its weight."""
    moves = (b"Reshape", b"Transpose")
    if not (found := _scaled_product(body, total, *moves)):
        return None
    scale, product = found
    b = source.entries.get(body.variable(body.origin(product.input[-1], *moves)))
    parts = b and weights.parts(tuple(b.label.split("/")[:-1]))
    if not parts or b not in parts or dtypes.kind(parts[0].dtype) != "int":
        return None
    return SavedAdapter(*parts, _unrounded(scale, parts[2].shape[0]))


def _unrounded(scale: np.ndarray, rank: int) -> float:
    """The graph has it in the layer's dtype. A live layer has the exact ratio, to which this must be equal."""
    exact = round(float(scale) * rank) / rank
    return exact if np.array(exact, scale.dtype) == scale else float(scale)
