"""The example, as each of the two models takes it."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from sessinit.core.errors import SessInitError
from sessinit.porting.activations import Activation
from sessinit.sources.python.mapping import as_array


class Inputs(NamedTuple):
    arguments: tuple[object, ...]
    keywords: dict[str, object]

    @staticmethod
    def of(given: object) -> "Inputs":
        """One tensor, a tuple of arguments, or a dict of keywords."""
        if isinstance(given, Mapping):
            return Inputs((), dict(given))
        return Inputs(given if isinstance(given, tuple) else (given,), {})

    def map(self, function: Callable[[object], object]) -> "Inputs":
        def each(value: object) -> object:
            if isinstance(value, Mapping):
                return {key: each(item) for key, item in value.items()}
            if isinstance(value, (list, tuple)) and not all(map(np.isscalar, _flat(value))):
                return (list if isinstance(value, list) else tuple)(map(each, value))
            return function(value) if hasattr(value, "shape") or isinstance(value, list) else value

        return Inputs(tuple(map(each, self.arguments)), {key: each(item) for key, item in self.keywords.items()})

    def activations(self) -> list[Activation]:
        arrays: list[np.ndarray] = []
        self.map(lambda value: arrays.append(as_array(value)))
        return [Activation(array) for array in arrays if array.dtype.kind not in "OSU"]


def _flat(value: object) -> list[object]:
    return [leaf for item in value for leaf in _flat(item)] if isinstance(value, (list, tuple)) else [value]


def require_telling(inputs: Inputs) -> None:
    """An example in which nothing varies makes different layers compute the same."""
    arrays = [activation.array for activation in inputs.activations()]
    remedy = "Use random or real data, with several positions and without padding."
    if not arrays:
        raise SessInitError(f"The example holds no tensor of numbers. {remedy}")
    if not all(np.isfinite(array).all() for array in arrays if array.min(initial=0) > -1e30 or np.isnan(array).any()):
        raise SessInitError(f"The example is too poor to prove anything: it holds NaN or infinity. {remedy}")
    if all(not array.size or (array == array.flat[0]).all() for array in arrays):
        what = "all zeros" if not any(array.any() for array in arrays) else "the same value throughout"
        raise SessInitError(f"The example is too poor to prove anything: it is {what}. {remedy}")
