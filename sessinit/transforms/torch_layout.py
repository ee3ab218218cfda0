"""Which PyTorch tensors fill a variable, and how, by the kind of layer that holds it."""

import functools
import re
from dataclasses import dataclass

from sessinit.conventions.leaf_names import in_torch
from sessinit.core.entries import Shape
from sessinit.core.errors import SessInitError
from sessinit.core.live import Owner, Variable
from sessinit.core.value import Value, label_of
from sessinit.transforms import einsum, idioms
from sessinit.transforms import torch_values as values
from sessinit.transforms.torch_values import Turn


@dataclass(frozen=True)
class Recipe:
    up: int  # how many parts to take off the variable's name to reach the torch module's
    leaves: tuple[str, ...]
    convert: Turn | None  # None: the layer's kind is unknown


_MAIN_WEIGHT: list[tuple[str, Turn]] = [
    ("Dense|Linear", values.linear),
    ("Embedding|Embed|PositionEmbedding|LayerNormalization|LayerNorm|RMSNormalization", values.as_stored),
    ("DepthwiseConv[12]D", values.depthwise),
    ("Conv[123]D(Transpose)?", values.convolution),
    ("PReLU", values.per_channel),
]
_TORCH_MATRIX = re.compile(r"(\.weight|(^|[./])((in|[qkv])_proj_weight|weight_[ih]h(_l\d+(_reverse)?)?))$")
_PRODUCT = ("kernel", "bias")
_PROJECTIONS = {"query_dense": (0, "q"), "key_dense": (1, "k"), "value_dense": (2, "v")}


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
    """The ways to fill the variable, most specific first. The first rule that knows its layer gives them."""
    rules = (_registered, _wrapped, _recurrent, _attention, _einsum, _table, _sonnet_average, _main_weight)
    return next(filter(None, (rule(variable) for rule in rules)), None) or _by_its_names(variable, None)


def _by_its_names(variable: Variable, convert: Turn | None, up: int = 1) -> list[Recipe]:
    names = dict.fromkeys([*values.own_names(variable), values.torch_leaf(variable)])
    return [Recipe(up, (name,), convert) for name in names if name]


def _registered(variable: Variable) -> list[Recipe]:
    row = idioms.registered(variable)
    if row is None:
        return []
    if not row.name:
        return _by_its_names(variable, row.turn)
    if "*" not in row.name:
        return [Recipe(1, (row.name,), row.turn)]
    # The first recipe matches only a source that has an expert more than the variable has room for.
    count = variable.sizes[0] if variable.sizes else 1
    experts = tuple(row.name.replace("*", str(number)) for number in range(count + 1))
    return [Recipe(1, experts, _too_many_experts), Recipe(1, experts[:count], row.turn)]


def _too_many_experts(target: Shape, *experts: Value) -> Value:
    *held, further = experts
    raise SessInitError(f"the variable holds {len(held)} experts, and the source also has {label_of(further)}")


def _wrapped(variable: Variable) -> list[Recipe]:
    return _by_its_names(variable, values.as_stored) if _is(variable.owners, 0, "TorchModuleWrapper") else []


def _recurrent(variable: Variable) -> list[Recipe]:
    owners = variable.owners
    if not _is(owners, 0, "(LSTM|GRU|SimpleRNN)Cell") or variable.leaf not in values.CELL_LEAVES:
        return []
    leaves, convert = values.for_cell(variable.leaf, _is(owners, 0, "GRUCell"))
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


def _attention(variable: Variable) -> list[Recipe]:
    if not _is(variable.owners, 1, "MultiHeadAttention|GroupedQueryAttention") or variable.leaf not in _PRODUCT:
        return []
    projection, leaf = variable.owners[1].attribute, "bias" if variable.leaf == "bias" else "weight"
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
    return [*fused, *separate, *_by_its_names(variable, convert)]


def _einsum(variable: Variable) -> list[Recipe]:
    if not _is(variable.owners, 0, "EinsumDense") or not variable.layer or variable.leaf not in _PRODUCT:
        return []
    if variable.leaf == "bias":
        return _by_its_names(variable, values.einsum_bias)
    if axes := einsum.axes_of(str(variable.layer.settings["equation"])):
        return _by_its_names(
            variable, lambda shape, value: einsum.from_matrix(values.linear(shape, value), axes, shape)
        )
    return _by_its_names(variable, None)


def _table(variable: Variable) -> list[Recipe]:
    """A table that its layer slices, such as one of positions."""
    layer = variable.layer
    if layer is None or len(variable.sizes) != 2 or len(layer.own) != 1:
        return []
    if re.search("position(al)?embedding", layer.kind) or re.fullmatch(r"(\w+_)?embeddings?", variable.leaf):
        return [*_by_its_names(variable, values.as_stored), Recipe(1, ("weight",), values.as_stored)]
    return []


def _sonnet_average(variable: Variable) -> list[Recipe]:
    owners = variable.owners
    if _is(owners, 1, "BaseBatchNorm") and (statistic := in_torch(owners[1].attribute)):
        return [Recipe(2, (statistic,), values.settled_counter if variable.leaf == "counter" else values.per_channel)]
    return []


def _main_weight(variable: Variable) -> list[Recipe]:
    owners, leaf = variable.owners, values.torch_leaf(variable)
    for pattern, turn in _MAIN_WEIGHT:
        if leaf and _is(owners, 0, pattern):
            convert = turn if leaf == "weight" else values.as_stored
            found = _by_its_names(variable, convert)
            if _is(owners, 1, "TimeDistributed"):
                found += _by_its_names(variable, convert, up=2)
            return found
    return []
