"""The last part of a weight's name: what libraries call a layer's parameters, and where the layer's name ends."""

import re

# For each leaf that a model may have: PyTorch's word for it, which a load by PyTorch's names and a port go by, and
# the words in any file that a hint may offer to rename to it.
_SYNONYMS: dict[str, tuple[str, tuple[str, ...]]] = {
    "kernel": ("weight", ("depthwise_weights", "W", "w", "weights", "weight", "kernels", "filter", "filters")),
    "depthwise_kernel": ("weight", ("kernel", "depthwise_weights", "W")),
    "pointwise_kernel": ("", ("pointwise_weights",)),
    "recurrent_kernel": ("", ()),
    "embeddings": ("weight", ("embedding", "weight", "weights", "W", "table")),
    "w": ("weight", ("kernel", "W", "weights")),
    "W": ("weight", ("kernel", "w", "weights")),
    "weights": ("weight", ()),
    "gamma": ("weight", ("scale", "g", "weight")),
    "scale": ("weight", ("gamma",)),
    "alpha": ("weight", ()),
    "bias": ("", ("b", "biases")),
    "b": ("bias", ("bias", "biases")),
    "biases": ("bias", ()),
    "beta": ("bias", ("offset", "bias", "b", "shift")),
    "offset": ("bias", ("beta",)),
    "moving_mean": ("running_mean", ("running_mean", "mean")),
    "moving_variance": ("running_var", ("running_var", "variance", "var")),
}
_PARAMETERS = {*_SYNONYMS, *(other for _, others in _SYNONYMS.values() for other in others)}
_WEIGHT_NORM = {"weight_g": "parametrizations.weight.original0", "weight_v": "parametrizations.weight.original1"}
_TORCH_LEAF = re.compile(r"[./](weight(_[ih]h_l\d+)?|running_mean|running_var|num_batches_tracked)$")
# Rules of `rename` for the names that differ by more than their last part.
USUAL_RENAMES = {
    "^(params|batch_stats)/": "",  # Flax keeps one layer's values in two collections
    "/mean/EMA$": "/moving_mean",  # tensorpack's batch norm
    "/variance/EMA$": "/moving_variance",
}
SWITCHES = ("scale", "center")  # a norm's settings that say whether it has gamma, and beta
# A leaf has two parts in Keras's files (vars/0) and in tensorpack's batch norm (mean/EMA).
_LEAF = re.compile(r"(^|[/.])(vars/[0-9]+|(mean|variance)/EMA|[^/.]*)$")


# What Keras's files number, by the end of a layer's class name.
_IN_ORDER = {
    "separableconv": ("depthwise_kernel", "pointwise_kernel", "bias"),
    "conv|dense": ("kernel", "bias"),
    "embedding": ("embeddings",),
    "cell": ("kernel", "recurrent_kernel", "bias"),
    "batchnormalization": ("gamma", "beta", "moving_mean", "moving_variance"),
    "(layer|group)normalization": ("gamma", "beta"),
}


def leaves_in_order(kind: str, count: int) -> tuple[str, ...]:
    """The leaves of a Keras layer that saved `count` values, or none if that does not show them."""
    ends = (leaves for end, leaves in _IN_ORDER.items() if re.search(rf"({end})([123]d)?(transpose)?$", kind))
    leaves = next(ends, ())
    return leaves[:count] if count == len(leaves) or leaves[count:] == ("bias",) else ()


def spellings_of(leaf: str) -> tuple[str, ...]:
    return (leaf, *_SYNONYMS[leaf][1]) if leaf in _SYNONYMS else (leaf,)


def in_torch(leaf: str) -> str:
    """PyTorch's word for it, where that is another. Otherwise ""."""
    return _SYNONYMS[leaf][0] if leaf in _SYNONYMS else ""


def role_of(leaf: str) -> str:
    """One word for a parameter in any library: "weight", "bias", "mean", "variance", or else the leaf itself."""
    word = in_torch(leaf) or leaf
    return {"running_mean": "mean", "running_var": "variance"}.get(word, word)


def scope_of(name: str) -> str:
    """The name without its leaf, which is the name of its layer."""
    return _LEAF.sub("", name, count=1)


def leaf_of(name: str) -> str:
    return name[len(scope_of(name)) :].lstrip("/.")


def is_parameter(name: str) -> bool:
    """Whether its leaf is a usual name of a layer's parameter, such as kernel or gamma."""
    leaf = leaf_of(name)
    return leaf in _PARAMETERS or "/" in leaf


def plain_label(label: str) -> str:
    """Keras generations differ in underscores, and in what they call a depthwise kernel."""
    return "kernel" if label == "depthwise_kernel" else label.lstrip("_")


def modern_torch_leaf(leaf: str) -> str:
    """What today's PyTorch and its libraries call a tensor that older versions called `leaf`."""
    return in_torch(leaf) if leaf in ("gamma", "beta") else _WEIGHT_NORM.get(leaf, leaf)


def looks_like_torch(name: str) -> bool:
    return bool(_TORCH_LEAF.search(name))
