"""Which PyTorch tensors fill a variable, and how, by the kind of layer that holds it."""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeGuard, cast

from sessinit.core.errors import require
from sessinit.core.live import Owner, Variable
from sessinit.transforms import einsum
from sessinit.transforms import torch_values as values
from sessinit.transforms.steps import How, apply_step
from sessinit.transforms.torch_values import Turn


@dataclass(frozen=True)
class Recipe:
    up: int  # how many parts to take off the variable's name to reach the torch module's
    leaves: tuple[str, ...]
    convert: Turn | None  # None: the layer's kind is unknown


_TORCH_LEAF = {
    **dict.fromkeys(("kernel", "depthwise_kernel", "embeddings", "gamma", "scale", "alpha"), "weight"),
    **dict.fromkeys(("w", "W", "weights"), "weight"),
    **dict.fromkeys(("beta", "offset", "b", "biases"), "bias"),
    "moving_mean": "running_mean",
    "moving_variance": "running_var",
}
_MAIN_WEIGHT: list[tuple[str, Turn]] = [
    ("Dense|Linear", values.linear),
    ("Embedding|Embed|PositionEmbedding|LayerNormalization|LayerNorm|RMSNormalization", values.as_stored),
    ("DepthwiseConv[12]D", values.depthwise),
    ("Conv[123]D(Transpose)?", values.convolution),
    ("PReLU", values.per_channel),
]
_TORCH_MATRIX = re.compile(r"(\.weight|(^|[./])((in|[qkv])_proj_weight|weight_[ih]h(_l\d+(_reverse)?)?))$")
_PROJECTIONS = {"query_dense": (0, "q"), "key_dense": (1, "k"), "value_dense": (2, "v")}
Registration = str | Mapping[str, str | How | tuple[str, str | How]]
_registered: dict[type, Registration] = {}


def register_torch_layer(layer_class: type, conversion: Registration) -> None:
    """Say how PyTorch's tensors go into a layer class of your own, and its subclasses.

    Args:
        layer_class: The class.
        conversion: A kind ("linear", "conv", "conv_transpose", "depthwise", "embedding", "tensorflow"), which
            applies to each matrix of the layer; or {variable: how} or {variable: (torch_name, how)}, where `how`
            is a kind, a function of the value, or steps.

    >>> class MyLinear(keras.layers.Layer): ...
    >>> transforms.register_torch_layer(MyLinear, {"matrix": ("weight", "linear")})
    """
    require(isinstance(layer_class, type), f"register_torch_layer needs a class, not {layer_class!r}.")
    hows = conversion.values() if isinstance(conversion, Mapping) else [conversion]
    for how in hows:
        how = how[1] if _is_named(how) else how
        require(not isinstance(how, str) or how in values.KINDS, f"{how!r} is none of {', '.join(values.KINDS)}.")
    _registered[layer_class] = conversion


def _is_named(how: object) -> TypeGuard[tuple[str, str | How]]:
    return isinstance(how, tuple) and len(how) == 2 and isinstance(how[0], str)


@functools.lru_cache(maxsize=1024)
def _library_classes(cls: type) -> tuple[str, ...]:
    libraries = ("keras", "tf_keras", "sonnet", "keras_hub", "keras_nlp")
    return tuple(base.__name__ for base in cls.__mro__ if base.__module__.partition(".")[0] in libraries)


def _is(owners: tuple[Owner, ...], level: int, pattern: str) -> bool:
    return len(owners) > level and any(re.fullmatch(pattern, name) for name in _library_classes(owners[level].node.cls))


def is_matrix(shape: tuple[int | None, ...] | None) -> bool:
    return shape is None or sum(size != 1 for size in shape) > 1


def has_torch_name(label: str) -> bool:
    return bool(_TORCH_MATRIX.search(label))


def is_taken_as_stored(variable: Variable) -> bool:
    """Whether PyTorch's layout is the variable's own: it is a table, or it has PyTorch's name itself."""
    leaf = re.split(r"[./]", variable.name)[-1]
    return (
        has_torch_name("." + leaf) or leaf.startswith("embedding") or recipes(variable)[0].convert is values.as_stored
    )


def recipes(variable: Variable) -> list[Recipe]:
    """The ways to fill the variable, most specific first."""
    owners, leaf = variable.owners, variable.leaf
    attribute = owners[0].attribute.rpartition("/")[2] if owners else leaf
    torch_leaf = _TORCH_LEAF.get(leaf) or _TORCH_LEAF.get(attribute)
    names = [name for name in dict.fromkeys((leaf, attribute, torch_leaf)) if name]

    def own(convert: Turn | None) -> list[Recipe]:
        return [Recipe(1, (name,), convert) for name in names]

    registered = (
        next((_registered[c] for c in owners[0].node.cls.__mro__ if c in _registered), None) if owners else None
    )
    how = registered.get(attribute, registered.get(leaf)) if isinstance(registered, Mapping) else registered
    if isinstance(registered, str) and not is_matrix(variable.shape) and torch_leaf != "weight":
        how = values.AS_STORED
    if how is not None:
        if _is_named(how):
            return [Recipe(1, (how[0],), _turn(how[1]))]
        return own(_turn(cast("str | How", how)))
    if _is(owners, 0, "(LSTM|GRU|SimpleRNN)Cell") and leaf in ("kernel", "recurrent_kernel", "bias"):
        return _recurrent(owners, leaf)
    if _is(owners, 1, "MultiHeadAttention|GroupedQueryAttention") and leaf in ("kernel", "bias"):
        return _attention(owners[1].attribute, "bias" if leaf == "bias" else "weight", names)
    if _is(owners, 0, "EinsumDense") and variable.layer and leaf in ("kernel", "bias"):
        return own(_by_equation(str(variable.layer.settings["equation"])) if leaf == "kernel" else values.einsum_bias)
    if _is_table(variable):  # a table that its layer slices, such as one of positions
        return [Recipe(1, (name,), values.as_stored) for name in (*names, "weight")]
    if _is(owners, 1, "BaseBatchNorm") and (statistic := _TORCH_LEAF.get(owners[1].attribute)):
        return [Recipe(2, (statistic,), values.settled_counter if leaf == "counter" else values.per_channel)]
    for pattern, convert in _MAIN_WEIGHT:
        if _is(owners, 0, pattern) and torch_leaf:
            found = own(convert if torch_leaf == "weight" else values.as_stored)
            wrapped = [Recipe(2, r.leaves, r.convert) for r in found] if _is(owners, 1, "TimeDistributed") else []
            return found + wrapped
    return own(None)


def _is_table(variable: Variable) -> bool:
    layer = variable.layer
    if layer is None or len(variable.sizes) != 2 or len(layer.own) != 1:
        return False
    return bool(re.search("position(al)?embedding", layer.kind) or re.fullmatch(r"(\w+_)?embeddings?", variable.leaf))


def _turn(how: str | How) -> Turn:
    return values.KINDS[how] if isinstance(how, str) else lambda shape, value: apply_step(how, value, shape)


def _by_equation(equation: str) -> Turn | None:
    axes = einsum.axes_of(equation)
    return (lambda shape, value: einsum.from_matrix(values.linear(shape, value), axes, shape)) if axes else None


def _recurrent(owners: tuple[Owner, ...], leaf: str) -> list[Recipe]:
    gru = _is(owners, 0, "GRUCell")
    if leaf == "bias":
        leaves: tuple[str, ...] = ("bias_ih", "bias_hh")
        convert: Turn = values.gru_bias if gru else values.summed
    else:
        leaves = ("weight_ih" if leaf == "kernel" else "weight_hh",)
        convert = values.gru_kernel if gru else values.linear
    found = [Recipe(1, leaves, convert)]
    if _is(owners, 1, "RNN"):
        up, direction = 2, ""
        if _is(owners, 2, "Bidirectional"):
            up, direction = 3, "_reverse" * (owners[2].attribute == "backward_layer")
        found.append(Recipe(up, tuple(f"{name}_l0{direction}" for name in leaves), convert))
        # torch keeps a stack in one module. Keras has a list of layers: rnn/1 is rnn.*_l1.
        if len(owners) > up and owners[up].attribute.isdigit():
            found.append(
                Recipe(up + 1, tuple(f"{name}_l{owners[up].attribute}{direction}" for name in leaves), convert)
            )
    return found


def _attention(projection: str, leaf: str, own_names: list[str]) -> list[Recipe]:
    if projection in _PROJECTIONS:
        third, letter = _PROJECTIONS[projection]
        convert: Turn = values.into_heads
        modules = [f"{letter}_proj", projection.removesuffix("_dense")]
        fused = [Recipe(2, (f"in_proj_{leaf}",), values.third_into_heads(third))]
        fused.append(Recipe(2, (f"{letter}_proj_{leaf}",), convert))
    else:
        convert = values.out_of_heads if leaf == "weight" else values.as_stored
        modules, fused = ["out_proj", "o_proj"], []
    separate = [Recipe(2, (f"{module}/{leaf}",), convert) for module in modules]
    return [*fused, *separate, *(Recipe(1, (name,), convert) for name in own_names)]
