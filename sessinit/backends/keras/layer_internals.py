"""The insides of a Keras layer, in Keras 3 and in Keras 2."""

import contextlib
import functools
import re
from collections.abc import Callable, Collection, Mapping
from typing import cast

import numpy as np

from sessinit.backends import frameworks, libraries, variables
from sessinit.backends.keras.protocols import KerasLayer
from sessinit.conventions.layer_names import kind_of
from sessinit.conventions.leaf_names import SWITCHES
from sessinit.conventions.writers import KERAS_2, KERAS_3, OLD_HARD_SIGMOID
from sessinit.core.errors import SessInitError, some
from sessinit.core.live import Adapter, Holder, Layer, Native, Quantisation, Style, Variable

_BOOKKEEPING = re.compile(
    r"_(layers|functional|operations|operations_by_depth|nodes|nodes_by_depth|(non_)?trainable_(variables|weights)|"
    r"variables|(in|out)put_(layers|coordinates)|(in|out)bound_nodes(_value)?|metrics|seed_generators|losses\w*|"
    r"compile\w*|(train|test|predict)_counter|steps_per_execution|loss_tracker|layer_call_argspecs|training_state|"
    r"checkpoint|tracked|created_nodes|updates|callable_losses|build_shapes_dict|call_\w+|tensor_usage_count|"
    r"obj_reference_counts_dict|auto_track_sub_layers|thread_local|metrics_lock|serialized_attributes|"
    r"jax_state|torch_params|modules|parameters|buffers)|ddp_model|"
    r"compiled_(loss|metrics)|loss|history|call_signature_parameters|layer(_with_weights)?-\d+"
)
_SETTINGS = (
    "data_format",
    "target_shape",
    "equation",
    "bias_axes",
    "reset_after",
    "quantization_mode",
    "lora_enabled",
    *SWITCHES,
)
_STYLES = {"Sequential": Style.SEQUENTIAL, "Functional": Style.FUNCTIONAL, "Model": Style.MODEL}
# Keras's own layers that may build without making a variable. Any other is taken to make some.
_WEIGHTLESS = re.compile(
    r"\.layers\.(regularization|reshaping|pooling|merging|activations?\.(?!prelu)|core\.(activation|identity|"
    r"masking|lambda|input|tf_op|wrapper)|preprocessing\.(?!normalization|index_lookup|\w+_lookup)|"
    r"normalization\.(unit|spectral)|attention\.(base_dense_)?attention|attention\.additive|"
    r"rnn\.(rnn|base_rnn|bidirectional|time_distributed|stacked|base_wrapper))|\.(models|engine)\."
)


def is_keras_3(layer: object) -> bool:
    return "_trainable_weights" not in vars(layer)


def fields_of(layer: object) -> dict[str, Native]:
    """Its attributes. On PyTorch, those that are layers are kept apart from the others."""
    fields = vars(layer)
    return {**fields, **fields["_modules"]} if libraries.is_torch(layer) else fields


@functools.lru_cache(maxsize=4096)
def _is_bookkeeping(label: str) -> bool:
    return bool(_BOOKKEEPING.fullmatch(label))


def without_bookkeeping(layer: object, attributes: dict[str, object]) -> dict[str, object]:
    kept = {}
    for label, value in attributes.items():
        if not _is_bookkeeping(label) or (label == "loss" and libraries.is_layer(value)):
            # Keras 3 hides some weights behind properties of the plain name.
            hidden = label in ("_kernel", "_embeddings") and label[1:] not in attributes
            kept[label[1:] if hidden else label] = value
    if libraries.is_keras(layer, "Bidirectional"):
        kept.pop("layer", None)  # the template of the two real ones
    return kept


def describe(layer: KerasLayer) -> Layer:
    variables.take_back_state(layer)
    style = next((style for name, style in _STYLES.items() if libraries.is_keras(layer, name)), Style.LAYER)
    node = Layer(type(layer), name=layer.name, unbuilt=is_unbuilt(layer), style=style)
    node.kind, node.made_by = kind_of(type(layer).__name__), KERAS_3 if is_keras_3(layer) else KERAS_2
    node.settings = {name: value for name in _SETTINGS if (value := vars(layer).get(name)) is not None}
    if gate := fields_of(layer).get("recurrent_activation"):
        node.settings["recurrent_activation"] = _gate_activation(gate, layer)
    node.quantisation = _quantisation(layer)
    return node


def wrapped_state(layer: Native) -> dict[str, Native]:
    """A wrapped torch.nn.Module's `state_dict`, as variables. Keras saves its buffers, but makes none for them."""
    if not libraries.is_keras(layer, "TorchModuleWrapper"):
        return {}
    module, state = layer.module, layer.module.state_dict(keep_vars=True)
    held = set(map(id, (*module.parameters(), *module.buffers())))
    if others := [name for name, tensor in state.items() if id(tensor) not in held]:
        raise SessInitError(
            f"The layer {layer.name} wraps a torch.nn.Module whose {some(others)} is neither a parameter nor a buffer. "
            "Load and save this model with Keras's own methods."
        )
    known = {
        id(variable._value): variable for variable in (*layer._trainable_variables, *layer._non_trainable_variables)
    }
    for name, tensor in state.items():
        if id(tensor) not in known:
            known[id(tensor)] = libraries.keras_of(layer).Variable(tensor.detach(), trainable=False, name=name)
            known[id(tensor)]._value = tensor
    return {name: known[id(tensor)] for name, tensor in state.items()}


def _gate_activation(function: Callable[[Native], Native], layer: KerasLayer) -> str:
    """Its name, by what it computes, since users write the old one anew."""
    if getattr(function, "__name__", "") == "sigmoid" and function.__module__.startswith(libraries.KERAS):
        return "sigmoid"
    if getattr(function, "weights", None) or getattr(function, "built", True) is False:  # a call would build it
        return "another function"
    x = np.array([[-4, -2, -0.5, 0, 1, 2.75]], np.float32)
    known = {
        "sigmoid": 1 / (1 + np.exp(-x)),
        "the hard_sigmoid of Keras 3": np.clip(x / 6 + 0.5, 0, 1),
        OLD_HARD_SIGMOID: np.clip(x / 5 + 0.5, 0, 1),
    }
    backend = frameworks.of(layer)
    with contextlib.suppress(Exception), backend.running_eagerly():
        y = np.asarray(backend.as_array(function(backend.as_tensor(x))))
        return next(name for name, values in known.items() if np.allclose(y, values, atol=1e-2))
    return "another function"


def _quantisation(layer: KerasLayer) -> Quantisation | None:
    fields = vars(layer)
    codes = next((fields[name] for name in ("_kernel", "_embeddings", "quantized_kernel") if name in fields), None)
    mode = None if codes is None else getattr(layer, "quantization_mode", None)
    if not mode or codes is None:
        return None
    if "_embeddings" in fields:
        shape = fields["input_dim"], fields["output_dim"]
    else:
        shape = fields.get("kernel_shape") or fields.get("original_kernel_shape") or codes.shape
        if "units" in fields:
            shape = fields.get("_orig_input_dim") or shape[0], fields["units"]
    config = fields.get("quantization_config")
    block = getattr(config if hasattr(config, "block_size") else getattr(layer, "dtype_policy", None), "block_size", 0)
    is_custom = getattr(config, "weight_quantizer", None) is not None
    block = max(block or 0, 0)
    spans_zero = not block or _spans_zero(libraries.keras_of(layer).__version__)
    return Quantisation(mode, tuple(map(int, shape)), block, is_custom, spans_zero)


def _spans_zero(version: str) -> bool:
    return tuple(map(int, version.split(".")[:2])) >= (3, 16)


def sublayers(layer: KerasLayer) -> list[KerasLayer]:
    if libraries.is_keras(layer, "Bidirectional"):
        return [fields_of(layer)["forward_layer"], fields_of(layer)["backward_layer"]]
    is_graph = libraries.is_keras(layer, "Functional", "Sequential")
    found = layer.layers if is_graph else layer._flatten_layers(include_self=False, recursive=False)
    return [inner for inner in found if libraries.is_layer(inner) and not libraries.is_keras(inner, "InputLayer")]


def own_variables(layer: KerasLayer, wrapped: Mapping[str, Native] | None = None) -> list[Native]:
    """`wrapped`: its `wrapped_state`, if the caller has that already."""
    fields, word = vars(layer), "variables" if is_keras_3(layer) else "weights"
    listed = [*fields.get(f"_trainable_{word}", ()), *fields.get(f"_non_trainable_{word}", ())]
    listed += (wrapped_state(layer) if wrapped is None else wrapped).values()
    return list({id(variable): variable for variable in listed if variables.is_variable(variable)}.values())


def lora_factors(layer: object) -> list[Native]:
    fields = vars(layer)
    names = (f"lora_{base}_{side}" for base in ("kernel", "embeddings") for side in "ab")
    return [fields[name] for name in names if fields.get("lora_enabled") and name in fields]


def adapter_of(layer: KerasLayer, node: Layer) -> Adapter | None:
    factors = lora_factors(layer)
    listed = [variable for factor in factors for variable in node.own if variable.original is factor]
    base = node.children.get("kernel") or node.children.get("embeddings")
    if len(listed) != 2 or not isinstance(base, Variable):
        return None
    rank = vars(layer)["lora_rank"]
    is_readable = not frameworks.of(layer).is_tracing(())
    has_effect = is_readable and all(v.is_spread or v.original.numpy().any() for v in reversed(listed))
    return Adapter(base, listed[0], listed[1], (vars(layer).get("lora_alpha") or rank) / rank, has_effect)


def keeps_working_state(layer: object) -> bool:
    """Whether the layer's variables outside its weights are no part of the model, such as a stateful RNN's states."""
    return libraries.is_keras(layer, "RNN", "IndexLookup", "Discretization")


def is_unbuilt(layer: KerasLayer) -> bool:
    """Whether the layer may still create variables of its own."""
    if any(variables.unwrap(variable) is None for variable in own_variables(layer, wrapped={})):
        return True
    if layer.built:
        return False
    if not libraries.defined_by_keras(layer, "build"):
        return True
    if libraries.is_keras(layer, "MultiHeadAttention", "GroupedQueryAttention"):
        return True
    builder = next(cls for cls in type(layer).__mro__ if "build" in vars(cls))
    return builder.__name__ != "Layer" and not _WEIGHTLESS.search(builder.__module__)


def refresh(objects: Mapping[Holder, object], loaded: Collection[Variable], handed_over: bool) -> None:
    """Renew the constants that layers such as Normalization make from their variables, and the traces of those."""
    layers = {node: cast(KerasLayer, layer) for node, layer in objects.items() if isinstance(node, Layer)}
    if not layers:
        return
    written, stale = set(loaded), handed_over
    for node, layer in layers.items():
        finalize = getattr(layer, "finalize_state", None)
        if finalize and layer.built and not written.isdisjoint(node.own):
            finalize()
            stale |= not _is_default(layer, "finalize_state")
    if stale:
        retrace([layer for node, layer in layers.items() if node.style is not Style.LAYER])


def _is_default(layer: KerasLayer, method: str) -> bool:
    return next(cls for cls in type(layer).__mro__ if method in vars(cls)).__name__ == "Layer"


def has_stale_trace(model: KerasLayer, job: str) -> bool:
    """Whether the job has been traced with constants that a load can change."""
    count = getattr(vars(model).get(f"{job}_function"), "experimental_get_tracing_count", int)()
    layers = (layer for layer in model._flatten_layers() if hasattr(layer, "finalize_state"))
    return bool(count) and not all(_is_default(layer, "finalize_state") for layer in layers)


def retrace(models: list[KerasLayer]) -> None:
    for model in models:
        for job in ("train", "test", "predict"):
            function = vars(model).get(f"{job}_function")
            if function is not None and not getattr(function, "loading", False):
                frameworks.of(model).forget_traces()
                getattr(model, f"make_{job}_function")(force=True)
