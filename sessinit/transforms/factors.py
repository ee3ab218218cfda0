"""PyTorch's reparametrised weights, which are stored as their factors."""

import contextlib
import re
from collections.abc import Iterator, Mapping

from sessinit.core.errors import require
from sessinit.core.value import Value, convert, known_shape
from sessinit.transforms.encodings import Mask, SpectralNorm, SpectralNormOfSquare, WeightNorm

# The last part of a factor's name, with "/" for ".".
FACTOR = re.compile(
    r"(^|/)(parametrizations/\w+/(original[01]?|\d+/_[uv])|weight\w*_(g|v|u|orig|mask)|lora_\w+(/\w+){0,2})$"
)
_PARAMETRISED = re.compile(r"((.*/)?parametrizations/(\w+)/)(.+)")


def products(values: Mapping[str, Value]) -> Iterator[tuple[str, Value]]:
    """Each weight that is not stored itself but whose factors are, by its name."""
    lists: dict[str, dict[str, Value]] = {}
    hooked: dict[str, None] = {}
    for name, value in values.items():
        if "parametrizations/" in name and (match := _PARAMETRISED.fullmatch(name)):
            lists.setdefault((match[2] or "") + match[3], {})[match[4]] = value
        elif name.endswith(("_v", "_orig")):
            hooked[re.sub(r"(_v|_orig)+$", "", name)] = None
    for weight in (*lists, *hooked):
        with contextlib.suppress(ValueError):  # not factors after all, or those of something unknown
            if weight not in values:
                yield weight, _parametrised(lists[weight]) if weight in lists else _hooked(weight, values)


def _parametrised(parts: dict[str, Value]) -> Value:
    """torch.nn.utils.parametrizations: a weight norm can only come first, and any number of spectral norms follow."""
    left = dict(parts)
    if "original1" in left:
        value, position = _weight_norm(_hooked("original1", left), _hooked("original0", left)), 1
    else:
        value, position = _hooked("original", left), 0
    while f"{position}/_u" in left and f"{position}/_v" in left:
        value = _spectral_norm(value, left[f"{position}/_u"], left[f"{position}/_v"])
        position += 1
    used = set(value.entries)
    require(position > 0 and all(used.issuperset(part.entries) for part in parts.values()), "it has unknown steps")
    return value


def _hooked(name: str, values: Mapping[str, Value]) -> Value:
    """The older hooks and pruning add a suffix. Each can be applied to a factor of another."""
    if name in values:
        return values[name]
    if f"{name}_mask" in values:
        return convert(Mask(), _hooked(f"{name}_orig", values), values[f"{name}_mask"])
    if f"{name}_u" in values and f"{name}_v" in values:
        return _spectral_norm(_hooked(f"{name}_orig", values), values[f"{name}_u"], values[f"{name}_v"])
    require(f"{name}_g" in values or f"{name}_g_orig" in values, f"{name} has no factors")
    return _weight_norm(_hooked(f"{name}_v", values), _hooked(f"{name}_g", values))


def _weight_norm(direction: Value, magnitude: Value) -> Value:
    shape = known_shape(magnitude)
    is_norm = len(shape) in (0, len(known_shape(direction))) and sum(size > 1 for size in shape) <= 1
    require(is_norm, f"{shape} is no norm along one axis")
    return convert(WeightNorm(), direction, magnitude)


def _spectral_norm(weight: Value, left: Value, right: Value) -> Value:
    axes = [axis for axis, size in enumerate(known_shape(weight)) if (size,) == left.shape]
    require(bool(axes), f"{left.shape} is no axis of {weight.shape}")
    return convert((SpectralNorm if len(axes) == 1 else SpectralNormOfSquare)(axes[0]), weight, left, right)
