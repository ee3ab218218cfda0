"""PyTorch's reparametrised weights, which are stored as their factors."""

import contextlib
import re
from collections.abc import Iterator, Mapping

from sessinit.core.value import Value, convert, known_shape
from sessinit.transforms.encodings import Mask, SpectralNorm, WeightNorm

# The last part of a factor's name, with "/" for ".".
FACTOR = re.compile(
    r"(^|/)(parametrizations/\w+/(original[01]?|\d+/_[uv])|weight\w*_(g|v|u|orig|mask)|lora_\w+(/\w+){0,2})$"
)
_LEAD = re.compile(r"(.*/)?(?:parametrizations/(\w+)/(original1?)|(\w+)_(v|orig))")


def products(values: Mapping[str, Value]) -> Iterator[tuple[str, Value]]:
    """Each weight that is not stored itself but whose factors are, by its name."""
    for name, value in values.items():
        if name.endswith(("_v", "_orig", "original", "original1")) and (lead := _LEAD.fullmatch(name)):
            weight = (lead[1] or "") + (lead[2] or lead[4])
            with contextlib.suppress(ValueError):  # not factors after all
                if weight not in values and (product := _product(name, value, values)):
                    yield weight, product


def _product(name: str, value: Value, values: Mapping[str, Value]) -> Value | None:
    def beside(old: str, new: str) -> Value | None:
        return values.get(name.removesuffix(old) + new) if name.endswith(old) else None

    if magnitude := beside("_v", "_g") or beside("original1", "original0"):
        return convert(WeightNorm(), value, magnitude)
    left, right = (
        beside("_orig", "_u") or beside("original", "0/_u"),
        beside("_orig", "_v") or beside("original", "0/_v"),
    )
    if left and right:
        return convert(SpectralNorm(int(known_shape(value)[:1] != left.shape)), value, left, right)
    mask = beside("_orig", "_mask")
    return convert(Mask(), value, mask) if mask else None
