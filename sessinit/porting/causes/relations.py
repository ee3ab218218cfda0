"""How one array follows from another: by an activation, a pooling, a merge, a reordering, a scale or an added term."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping

import numpy as np

NO_ACTIVATION = "no activation"
_SAMPLE = 4096
EXPLAINED = 2e-4  # a relation holds if it leaves less than this share of the values unexplained


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return (1 + np.tanh(x / 2)) / 2


def softmax(x: np.ndarray, axis: int = -1) -> np.ndarray:
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


_ELEMENTWISE: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    NO_ACTIVATION: lambda x: x,
    "ReLU": lambda x: np.maximum(x, 0),
    "ReLU6": lambda x: np.clip(x, 0, 6),
    "the exact GELU": lambda x: x * (1 + np.vectorize(math.erf, otypes="d")(x / math.sqrt(2))) / 2,
    "the tanh GELU": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "the sigmoid GELU": lambda x: x * _sigmoid(1.702 * x),
    "SiLU": lambda x: x * _sigmoid(x),
    "tanh": np.tanh,
    "sigmoid": _sigmoid,
    "ELU": lambda x: np.where(x > 0, x, np.expm1(x)),
    "SELU": lambda x: 1.05070098 * np.where(x > 0, x, 1.67326324 * np.expm1(x)),
    "softplus": lambda x: np.logaddexp(x, 0),
    "Mish": lambda x: x * np.tanh(np.logaddexp(x, 0)),
    "hard swish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    "the hard sigmoid of slope 1/6": lambda x: np.clip(x / 6 + 0.5, 0, 1),
    "the hard sigmoid of slope 0.2": lambda x: np.clip(x / 5 + 0.5, 0, 1),
    "hard tanh": lambda x: np.clip(x, -1, 1),
    "squared ReLU": lambda x: np.maximum(x, 0) ** 2,
    "exp": np.exp,
}
_ALONG_AN_AXIS: dict[str, Callable[[np.ndarray, int], np.ndarray]] = {
    "softmax": softmax,
    "log-softmax": lambda x, axis: np.log(softmax(x, axis)),
    "L2 normalisation": lambda x, axis: x / np.linalg.norm(x, axis=axis, keepdims=True),
}


def misfit(made: np.ndarray, wanted: np.ndarray) -> float:
    return float(np.nan_to_num(np.abs(made - wanted).max(initial=0) / np.abs(wanted).max(initial=1e-30), nan=1e30))


def activation_between(x: np.ndarray, y: np.ndarray, gate: np.ndarray | None = None) -> str:
    """The name of the function f for which y = f(x), or y = f(x) * gate. It is empty if no known one fits."""
    if x.shape != y.shape:
        return ""
    is_real = x != 0  # padded positions hold zeros
    places = np.flatnonzero(is_real)
    places = np.append(places[:: len(places) // _SAMPLE + 1], [x.argmin(), x.argmax()])
    given, wanted = x.flat[places].astype(np.float64), y.flat[places]
    factor = 1 if gate is None else gate.flat[places]
    misfits = {name: misfit(function(given) * factor, wanted) for name, function in _ELEMENTWISE.items()}
    slope = (wanted / factor / given)[-2]
    if given[-2] < 0 and 1e-3 < slope < 0.99:
        leaky = np.where(given > 0, given, slope * given)
        misfits[f"leaky ReLU with the slope {slope:.3g}"] = misfit(leaky * factor, wanted)
    if gate is None and min(misfits.values()) > EXPLAINED:
        for (name, function), axis in itertools.product(_ALONG_AN_AXIS.items(), reversed(range(x.ndim))):
            label = name if axis == x.ndim - 1 else f"{name} over axis {axis}"
            misfits[label] = misfit(function(x, axis)[is_real], y[is_real])
    # Of those that rounding cannot tell apart, the simplest.
    best = min(misfits.values())
    return next(name for name in misfits if misfits[name] <= 2 * best + 1e-6) if best < EXPLAINED else ""


def pooling_between(x: np.ndarray, y: np.ndarray) -> str:
    """How y sums up the positions of x, which is (batch, positions..., channels). It is empty if that is not known."""
    if x.ndim < 3 or y.size != len(x) * x.shape[-1]:
        return ""
    x, y = x.reshape(len(x), -1, x.shape[-1]), y.reshape(len(x), -1)
    made = {
        "first position": x[:, 0],
        "last position": x[:, -1],
        "mean": x.mean(1),
        "maximum": x.max(1),
        "sum": x.sum(1),
    }
    name = min(made, key=lambda name: misfit(made[name], y))
    return name if misfit(made[name], y) < EXPLAINED else ""


def merge_between(a: np.ndarray, b: np.ndarray, y: np.ndarray) -> str:
    """How y merges a and b. It is empty if that is not known."""
    made = {"sum": a + b, "product": a * b, "mean": (a + b) / 2, "difference": a - b, "maximum": np.maximum(a, b)}
    is_new = min(misfit(a, y), misfit(b, y)) > EXPLAINED
    return next((name for name in made if is_new and misfit(made[name], y) < EXPLAINED), "")


def padding_between(x: np.ndarray, y: np.ndarray) -> list[tuple[int, int]]:
    """What y has before and after x on each axis. It is empty if y does not hold x."""
    added = [after - before for before, after in zip(x.shape, y.shape, strict=True)]
    for starts in itertools.product(*(range(count + 1) for count in added)):
        if np.array_equal(y[tuple(map(slice, starts, np.add(starts, x.shape)))], x):
            return [(start, count - start) for start, count in zip(starts, added, strict=True)]
    return []


def reordering(ours: np.ndarray, theirs: np.ndarray) -> str:
    """What has moved between two arrays of one shape that hold the same values. It is empty if that is not known."""
    for axes in itertools.islice(itertools.permutations(range(ours.ndim)), 1, 24):
        if ours.transpose(axes).shape == theirs.shape and misfit(ours.transpose(axes), theirs) < EXPLAINED:
            return f"the axes are transposed by {axes}"
    for axis, length in reversed(list(enumerate(ours.shape))):
        for how, order in _orders(length):
            probe = tuple(slice(None) if other == axis else slice(3) for other in range(ours.ndim))
            is_likely = misfit(ours[probe].take(order, axis), theirs[probe]) < EXPLAINED
            if is_likely and misfit(ours.take(order, axis), theirs) < EXPLAINED:
                return how.format("the channels" if axis == ours.ndim - 1 else f"the entries of axis {axis}")
    return ""


def _orders(length: int) -> Iterator[tuple[str, np.ndarray]]:
    straight = np.arange(length)
    yield "{} are reversed", straight[::-1]
    for rows in range(2, length):
        if length % rows == 0:
            yield (
                f"{{}} are interleaved: {rows} x {length // rows} against {length // rows} x {rows}",
                straight.reshape(rows, -1).T.ravel(),
            )
    for first in range(1, min(length, 2048)):
        yield f"the first {first} of {{}} belong at the end", np.roll(straight, -first)


def linear_relation(ours: np.ndarray, theirs: np.ndarray, terms: Mapping[str, np.ndarray]) -> str:
    """How theirs follows from ours by a scale and a shift, or by one of the `terms` added. It is empty if not so."""
    is_real = (ours != 0) | (theirs != 0)
    places = np.flatnonzero(is_real & np.isfinite(ours) & np.isfinite(theirs))
    places = places[:: len(places) // _SAMPLE + 1]
    mine, difference = ours.flat[places].astype(np.float64), theirs.flat[places] - ours.flat[places]

    def fit(*columns: np.ndarray) -> np.ndarray | None:
        matrix = np.stack(columns, 1)
        if len(places) < 2 * len(columns) + 2 or not np.isfinite(matrix).all():
            return None
        factors = np.linalg.lstsq(matrix, difference, rcond=None)[0]
        return factors if misfit(matrix @ factors, difference) < 5 * EXPLAINED else None

    if (factors := fit(mine)) is not None:
        return f"a scale differs: the original has {1 + factors[0]:.4g} times the model's values"
    if (factors := fit(mine, np.ones_like(mine))) is not None:
        return f"the original has {1 + factors[0]:.4g} times the model's values, plus {factors[1]:.4g}"
    sampled = {name: np.broadcast_to(a, ours.shape).flat[places] for name, a in terms.items() if broadcasts(a, ours)}
    for name, term in sampled.items():
        factors = fit(term)
        if factors is None:
            continue
        if any(misfit(term + other, mine) < EXPLAINED for other in sampled.values()) and abs(1 + factors[0]) > 1e-3:
            return f"a scale differs: the original adds {1 + factors[0]:.4g} times {name}"
        if math.isclose(abs(factors[0]), 1, abs_tol=1e-3):
            side = "original" if factors[0] > 0 else "model"
            return f"only the {side} adds {name}, as a residual connection or an embedding is added"
        return f"the original has {factors[0]:+.4g} times {name} more than the model"
    for (first, a), (second, b) in itertools.permutations(sampled.items(), 2):
        is_exchanged = misfit(b - a, difference) < 5 * EXPLAINED
        if is_exchanged and any(misfit(a + other, mine) < EXPLAINED for other in sampled.values()):
            return f"the model adds {first}, and the original {second}"
    return "each channel has another scale and shift in the original" if _is_affine_by_channel(ours, theirs) else ""


def broadcasts(term: np.ndarray, array: np.ndarray) -> bool:
    sizes = zip(reversed(term.shape), reversed(array.shape), strict=False)
    return 0 < term.ndim <= array.ndim and all(size in (1, wanted) for size, wanted in sizes)


def _is_affine_by_channel(ours: np.ndarray, theirs: np.ndarray) -> bool:
    if ours.ndim < 2 or ours.size < 8 * ours.shape[-1]:
        return False
    x, y = (array.reshape(-1, array.shape[-1])[:_SAMPLE].astype(np.float64) for array in (ours, theirs))
    x, y = x - x.mean(0), y - y.mean(0)
    return misfit(x * (x * y).sum(0) / (x * x).sum(0), y) < misfit(x, y) / 1000 + 1e-6
