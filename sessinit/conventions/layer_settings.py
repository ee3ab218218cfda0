"""The settings of layers under names that all libraries share, and the differences between two sets of them."""

import math
import re
from collections.abc import Iterator, Mapping
from numbers import Real
from typing import Any, NamedTuple

from sessinit.core.errors import some

Settings = dict[str, Any]


class Setting(NamedTuple):
    keras: tuple[str, ...] = ()  # the attributes that hold it
    torch: tuple[str, ...] = ()  # the attributes, or the arguments of a function
    shown: str = ""  # how a difference is worded. Without this, the setting is not compared as it stands.
    only: type = object  # a layer of one's own may use the name for something else, such as `dropout=True`


TABLE = {
    "size": Setting(("pool_size", "kernel_size"), ("kernel_size",), "the window size {}"),
    "stride": Setting(("strides",), ("stride",), "the stride {}"),
    "dilation": Setting(("dilation_rate",), ("dilation",), "the dilation {}"),
    "groups": Setting(("groups",), ("groups", "num_groups"), "groups={}"),
    "heads": Setting(
        ("num_heads", "_num_heads", "num_query_heads", "n_heads", "n_head", "heads"),
        ("num_heads", "num_attention_heads", "n_heads", "n_head", "heads"),
        "{} attention heads",
        only=int,
    ),
    "pooling": Setting(shown="{} pooling"),
    "norm": Setting(shown="{} normalisation"),
    "axes": Setting(("axis",), shown="the normalised axes {}"),
    "interpolation": Setting(("interpolation",), shown="{} interpolation"),
    "align_corners": Setting((), ("align_corners",), "align_corners={}"),
    "ceil_mode": Setting((), ("ceil_mode",), "ceil_mode={}"),
    "gate": Setting(("recurrent_activation",), (), "the gate activation (recurrent_activation) {}"),
    "state_activation": Setting(("activation",), ("nonlinearity",), "the activation {}"),
    "reset_after": Setting(("reset_after",), (), "reset_after={}"),
    "backwards": Setting(("go_backwards",), (), "go_backwards={}"),
    "padding_mode": Setting((), ("padding_mode",), "the padding mode {}"),
    "epsilon": Setting(("epsilon",), ("eps", "variance_epsilon", "epsilon"), "the epsilon {}"),
    "padding": Setting(("padding",), ("padding",)),
    "count_include_pad": Setting((), ("count_include_pad",)),
    "equation": Setting(("equation",)),
    "momentum": Setting(("momentum",), ("momentum",), only=Real),  # in Keras's sense: the share of the old statistics
    "dropout": Setting(
        ("rate", "dropout", "_dropout"), ("dropout", "attention_dropout", "drop_prob", "dropout_p"), only=float
    ),
}
# The arguments of a Keras layer's call that switch something on.
CALL_SWITCHES = {"use_causal_mask": "a causal mask"}
PRODUCTS = ("linear", "convolution", "depthwise convolution", "transposed convolution")
_BOUNDS: dict[str, Settings] = {
    "relu": {"floor": 0.0, "ceiling": math.inf},
    "relu6": {"floor": 0.0, "ceiling": 6.0},
    "hardtanh": {"floor": -1.0, "ceiling": 1.0},
    "clamp": {},
}
# The kinds of layer, by their class or function in any library. The first that matches counts.
_KINDS = {
    "recurrent": r"lstm|gru|rnn",
    "transposed convolution": r"conv.*transpose",
    "depthwise convolution": r"(depthwise|separable)conv",
    "convolution": r"^conv\dd$",
    "linear": r"^(linear|dense|einsumdense)$",
    "embedding": r"^embedding$",
    "norm": r"(batch|layer|group|instance|rms)norm",
    "pooling": r"pool|^(mean|amax|max|sum)$",
    "resizing": r"^(upsampling|resizing|interpolate)",
    "padding": r"^(zeropadding|pad$)",
    "dropout": r"dropout",
    "attention": r"attention$",
}


def kind_of(class_names: list[str]) -> Settings:
    """The kind of a layer or function, and the settings that its name implies. The most general class comes first."""
    for name in (name.replace("_", "").lower() for name in class_names):
        kind = next((kind for kind, pattern in _KINDS.items() if re.search(pattern, name)), None)
        if kind == "norm":  # Keras has instance normalisation as a group for each channel
            return {"kind": kind, "norm": re.findall(_KINDS[kind], name)[0].replace("instance", "group")}
        if kind == "pooling" and (how := re.search("max|sum|avg|average|mean", name)):
            return {"kind": kind, "pooling": how[0] if how[0] in ("max", "sum") else "average"}
        if kind:
            return {"kind": kind}
    return {}


def bounds_of(function: str, floor: object = None, ceiling: object = None) -> Settings:
    """Between which values a ReLU or a clipping keeps its input, as far as its name and its arguments say."""
    implied = _BOUNDS.get(function.lower())
    if implied is None:
        return {}
    stated = {"floor": floor, "ceiling": ceiling}
    return implied | {side: float(bound) for side, bound in stated.items() if isinstance(bound, Real)}


def bounds_in_a_graph(operator: str) -> Settings:
    """A plain Relu says nothing of its ceiling there, since a minimum that follows it is not recorded."""
    return {side: bound for side, bound in bounds_of(operator).items() if bound != math.inf}


def read(fields: Mapping[str, object], library: str) -> Settings:
    """From the attributes of a layer, or the arguments of a function. `library` is "keras" or "torch"."""
    settings = {}
    for setting, row in TABLE.items():
        for name in getattr(row, library):
            value = fields.get(name)
            if not isinstance(value, row.only):
                continue
            if isinstance(value, (int, float, str, tuple, list)):
                settings[setting] = tuple(value) if isinstance(value, list) else value
            elif callable(value) and hasattr(value, "__name__"):
                settings[setting] = value.__name__
    return settings


def plain(value: object) -> object:
    """A number for (2, 2), and six digits of a float."""
    if isinstance(value, tuple) and len(set(value)) == 1:
        return value[0]
    return float(f"{value:.6g}") if isinstance(value, float) else value


class Difference(NamedTuple):
    setting: str
    ours: object
    theirs: object


def differences(ours: Settings, theirs: Settings) -> Iterator[Difference]:
    """The settings that both sides state, and that differ."""
    for setting, row in TABLE.items():
        if row.shown and setting in ours and setting in theirs and plain(ours[setting]) != plain(theirs[setting]):
            yield Difference(setting, plain(ours[setting]), plain(theirs[setting]))


def sentence(name: str, counterpart: str, found: list[Difference]) -> str:
    ours = some(TABLE[each.setting].shown.format(each.ours) for each in found)
    theirs = some(TABLE[each.setting].shown.format(each.theirs) for each in found)
    return f"{name} has {ours}, and its counterpart {counterpart} has {theirs}."


def pads(settings: Settings, lengths: tuple[int, ...]) -> list[tuple[int, int]] | None:
    """What a convolution or a pooling adds before and after each axis, or a transposed convolution cuts off."""
    if not {"padding", "size", "stride"} <= settings.keys():
        return None

    def each_axis(value: Any) -> tuple[Any, ...]:
        values = value if isinstance(value, tuple) else (value,)
        return values * len(lengths) if len(values) == 1 else values

    found = []
    columns = (each_axis(settings.get(name, 1)) for name in ("padding", "size", "stride", "dilation"))
    for length, padding, size, stride, dilation in zip(lengths, *columns, strict=False):
        span = dilation * (size - 1) + 1
        is_transposed = settings.get("kind") == "transposed convolution"
        total = max(span - (stride if is_transposed else length % stride or stride), 0)
        named = {"valid": (0, 0), "same": (total // 2, total - total // 2), "causal": (span - 1, 0)}
        found.append(named.get(padding, (padding, padding)))
    return found
