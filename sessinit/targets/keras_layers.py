"""The insides of a Keras layer, in Keras 3 and in Keras 2."""

import functools
import re
from typing import Any

from sessinit.targets import libraries, variables

_BOOKKEEPING = re.compile(
    r"_(layers|functional|operations|operations_by_depth|nodes|nodes_by_depth|(non_)?trainable_(variables|weights)|"
    r"variables|(in|out)put_(layers|coordinates)|(in|out)bound_nodes(_value)?|metrics|seed_generators|losses\w*|"
    r"compile\w*|(train|test|predict)_counter|steps_per_execution|loss_tracker|layer_call_argspecs|training_state|"
    r"checkpoint|tracked|created_nodes|updates|callable_losses|build_shapes_dict|call_\w+|tensor_usage_count)|"
    r"compiled_(loss|metrics)|loss|history|call_signature_parameters|layer(_with_weights)?-\d+"
)


@functools.lru_cache(maxsize=4096)
def _is_bookkeeping(label: str) -> bool:
    return bool(_BOOKKEEPING.fullmatch(label))


def without_bookkeeping(layer: Any, attributes: dict[str, Any]) -> dict[str, Any]:
    kept = {}
    for label, value in attributes.items():
        if not _is_bookkeeping(label) or (label == "loss" and libraries.is_layer(value)):
            # Keras 3 hides some weights behind properties of the plain name.
            hidden = label in ("_kernel", "_embeddings") and label[1:] not in attributes
            kept[label[1:] if hidden else label] = value
    if libraries.is_keras(layer, "Bidirectional"):
        kept.pop("layer", None)  # the template of the two real ones
    return kept


def sublayers(layer: Any) -> list[Any]:
    if libraries.is_keras(layer, "Bidirectional"):
        return [layer.forward_layer, layer.backward_layer]
    if libraries.is_keras(layer, "Functional", "Sequential"):
        found = layer.layers
    else:
        found = layer._flatten_layers(include_self=False, recursive=False)
    return [inner for inner in found if libraries.is_layer(inner) and not libraries.is_keras(inner, "InputLayer")]


def own_variables(layer: Any) -> list[Any]:
    fields = vars(layer)
    suffix = "weights" if "_trainable_weights" in fields else "variables"
    listed = [*fields.get(f"_trainable_{suffix}", ()), *fields.get(f"_non_trainable_{suffix}", ())]
    return list({id(v): v for v in listed if variables.is_variable(v)}.values())


def is_unbuilt(layer: Any) -> bool:
    """Whether the layer may still create variables of its own."""
    own = own_variables(layer)
    if any(variables.unwrap(variable) is None for variable in own):
        return True
    if layer.built:
        return False
    if libraries.defined_by_keras(layer, "build"):
        makers = [vars(cls)["build"] for cls in type(layer).__mro__ if "build" in vars(cls) and cls.__name__ != "Layer"]
        return libraries.is_keras(layer, "MultiHeadAttention", "GroupedQueryAttention") or any(
            map(_adds_weights, makers)
        )
    return True


def _adds_weights(function: Any) -> bool:
    closure = [cell.cell_contents for cell in getattr(function, "__closure__", None) or ()]
    wrapped = [inner for inner in closure if hasattr(inner, "__code__") and inner is not function]
    return (hasattr(function, "__code__") and "add_weight" in function.__code__.co_names) or any(
        map(_adds_weights, wrapped)
    )


def refresh(layer: Any) -> None:
    """Normalization computes with constants made from its variables, so they must be made again."""
    if hasattr(layer, "finalize_state") and layer.built:
        layer.finalize_state()
