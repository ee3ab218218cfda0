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

_PRODUCTS = (b"MatMul", b"BatchMatMulV2", b"Einsum")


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


def add_from_config(source: Source, model: object) -> None:
    """A legacy .h5 file of a whole model has each layer's rank and alpha in its config."""
    for path, layer in configs.layers_with_paths(model):
        rank, alpha = (configs.section(layer, "config").get(key) for key in ("lora_rank", "lora_alpha"))
        if isinstance(rank, int) and rank and (found := _by_names(source, path[1:])):
            scale = alpha / rank if isinstance(alpha, (int, float)) else 1.0  # Keras had no alpha at first
            source.adapters.append(SavedAdapter(*found, scale))


def _by_names(source: Source, layer: Path) -> tuple[Entry, Entry, Entry] | None:
    """The weight and the two factors of the layer at this path."""
    for leaf, factors in KERAS_FACTORS.items():
        base, a, b = (_nearest(source, layer, name) for name in (leaf, *factors))
        if base and a and b:
            return base, a, b
    return None


def _nearest(source: Source, layer: Path, leaf: str) -> Entry | None:
    """A label begins with the outermost layer and ends with the weight's own, but may leave out the models between."""
    scopes = {e: tuple(e.label.split("/")[:-1]) for e in source.weights() if e.label.endswith("/" + leaf)}
    alike = [e for e, scope in scopes.items() if scope[:1] == layer[:1] and layer[1:][-1:] in ((), scope[-1:])]
    return min(alike, key=lambda entry: len(set(scopes[entry]) ^ set(layer)), default=None)


def add_from_graph(source: Source) -> None:
    """A SavedModel's functions compute `base + scale * a @ b`, with the scale as a constant."""
    factors = {entry for entry in source.entries.values() if "lora_" in entry.variable_name}
    if not factors or object_graph.KEY not in source.entries:
        return
    adapters = {}
    with parsing(path := source.find_graph(), "the graph"):
        for body in _functions(source, path):
            for scale, names in _scaled_products(body):
                base, a, b = map(source.entries.get, names)
                if b is None or b not in factors:
                    continue
                if found := (base, a, b) if base and a else _of_quantised_layer(source, b):
                    adapters[found] = SavedAdapter(*found, _unrounded(scale, found[2].shape[0]))
    source.adapters += adapters.values()


def _functions(source: Source, path: str) -> Iterator[GraphBody]:
    """Those of the SavedModel, with each variable called by the name of its entry."""
    nodes = messages.parse("TrackableObjectGraph", source.read(object_graph.KEY).item()).nodes
    attributes = [messages.parse("TrackableObject", node).attributes for node in nodes]
    keys = {number: messages.text(each[0].checkpoint_key) for number, each in enumerate(attributes) if each}
    for body, captured in graph_files.saved_functions(path):
        if captured:
            yield from body.call(body.function, {arg: keys.get(node, "") for arg, node in captured.items()}).descend()


def _scaled_products(body: GraphBody) -> Iterator[tuple[np.ndarray, list[str]]]:
    """For each `x + scale * y @ z`: the scale, and which variables x, y and z are, if any."""

    def unmoved(tensor: bytes) -> bytes:
        return body.origin(tensor, b"Reshape", b"Transpose")

    for total in (node for node in body.nodes if node.op == b"AddV2"):
        scale: np.ndarray | None = np.ones(())  # Keras had no alpha at first
        product = body.producer(unmoved(total.input[1]))
        if product is not None and product.op == b"Mul":
            scale, product = body.number(product.input[0]), body.producer(unmoved(product.input[1]))
        if scale is not None and product is not None and product.op in _PRODUCTS:
            yield scale, [body.variable(unmoved(tensor)) for tensor in (total.input[0], *product.input[:2])]


def _of_quantised_layer(source: Source, factor: Entry) -> tuple[Entry, Entry, Entry] | None:
    """Such a layer applies the factors to its input, so only the names show its weight."""
    found = _by_names(source, tuple(factor.label.split("/")[:-1]))
    return found if found and factor in found and dtypes.kind(found[0].dtype) == "int" else None


def _unrounded(scale: np.ndarray, rank: int) -> float:
    """The graph has it in the layer's dtype. A live layer has the exact ratio, to which this must be equal."""
    exact = round(float(scale) * rank) / rank
    return exact if np.array(exact, scale.dtype) == scale else float(scale)
