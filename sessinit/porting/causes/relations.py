"""How one array follows from another: by an activation, a reordering, a scale, an added term, or attention."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

NO_ACTIVATION = "no activation"
_SAMPLE = 4096
_LARGEST_ATTENTION = 1 << 18  # scores for each head
_EXPLAINED = 2e-4  # a relation holds if it leaves less than this share of the values unexplained


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return (1 + np.tanh(x / 2)) / 2


def _softmax(x: np.ndarray, axis: int = -1) -> np.ndarray:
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
    "softmax": _softmax,
    "log-softmax": lambda x, axis: np.log(_softmax(x, axis)),
    "L2 normalisation": lambda x, axis: x / np.linalg.norm(x, axis=axis, keepdims=True),
}


def _misfit(made: np.ndarray, wanted: np.ndarray) -> float:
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
    with np.errstate(all="ignore"):
        misfits = {name: _misfit(function(given) * factor, wanted) for name, function in _ELEMENTWISE.items()}
        slope = (wanted / factor / given)[-2]
        if given[-2] < 0 and 1e-3 < slope < 0.99:
            leaky = np.where(given > 0, given, slope * given)
            misfits[f"leaky ReLU with the slope {slope:.3g}"] = _misfit(leaky * factor, wanted)
        if gate is None and min(misfits.values()) > _EXPLAINED:
            for (name, function), axis in itertools.product(_ALONG_AN_AXIS.items(), reversed(range(x.ndim))):
                label = name if axis == x.ndim - 1 else f"{name} over axis {axis}"
                misfits[label] = _misfit(function(x, axis)[is_real], y[is_real])
    # Of those that rounding cannot tell apart, the simplest.
    best = min(misfits.values())
    return next(name for name in misfits if misfits[name] <= 2 * best + 1e-6) if best < _EXPLAINED else ""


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
    name = min(made, key=lambda name: _misfit(made[name], y))
    return name if _misfit(made[name], y) < _EXPLAINED else ""


def merge_between(a: np.ndarray, b: np.ndarray, y: np.ndarray) -> str:
    """How y merges a and b. It is empty if that is not known."""
    made = {"sum": a + b, "product": a * b, "mean": (a + b) / 2, "difference": a - b, "maximum": np.maximum(a, b)}
    is_new = min(_misfit(a, y), _misfit(b, y)) > _EXPLAINED
    return next((name for name in made if is_new and _misfit(made[name], y) < _EXPLAINED), "")


def padding_between(x: np.ndarray, y: np.ndarray) -> list[tuple[int, int]]:
    """What y has before and after x on each axis. It is empty if y does not hold x."""
    added = [after - before for before, after in zip(x.shape, y.shape, strict=True)]
    for starts in itertools.product(*(range(count + 1) for count in added)):
        if np.array_equal(y[tuple(map(slice, starts, np.add(starts, x.shape)))], x):
            return [(start, count - start) for start, count in zip(starts, added, strict=True)]
    return []


def reordering(ours: np.ndarray, theirs: np.ndarray) -> str:
    """What has moved between two arrays of one shape that hold the same values. It is empty if that is not known."""
    with np.errstate(all="ignore"):
        for axes in itertools.islice(itertools.permutations(range(ours.ndim)), 1, 24):
            if ours.transpose(axes).shape == theirs.shape and _misfit(ours.transpose(axes), theirs) < _EXPLAINED:
                return f"the axes are transposed by {axes}"
        for axis, length in reversed(list(enumerate(ours.shape))):
            for how, order in _orders(length):
                probe = tuple(slice(None) if other == axis else slice(3) for other in range(ours.ndim))
                if (
                    _misfit(ours[probe].take(order, axis), theirs[probe])
                    < _EXPLAINED
                    > _misfit(ours.take(order, axis), theirs)
                ):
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
        return factors if _misfit(matrix @ factors, difference) < 5 * _EXPLAINED else None

    if (factors := fit(mine)) is not None:
        return f"a scale differs: the original has {1 + factors[0]:.4g} times the model's values"
    if (factors := fit(mine, np.ones_like(mine))) is not None:
        return f"the original has {1 + factors[0]:.4g} times the model's values, plus {factors[1]:.4g}"
    sampled = {name: np.broadcast_to(a, ours.shape).flat[places] for name, a in terms.items() if broadcasts(a, ours)}
    for name, term in sampled.items():
        factors = fit(term)
        if factors is None:
            continue
        if any(_misfit(term + other, mine) < _EXPLAINED for other in sampled.values()) and abs(1 + factors[0]) > 1e-3:
            return f"a scale differs: the original adds {1 + factors[0]:.4g} times {name}"
        if math.isclose(abs(factors[0]), 1, abs_tol=1e-3):
            side = "original" if factors[0] > 0 else "model"
            return f"only the {side} adds {name}, as a residual connection or an embedding is added"
        return f"the original has {factors[0]:+.4g} times {name} more than the model"
    for (first, a), (second, b) in itertools.permutations(sampled.items(), 2):
        is_exchanged = _misfit(b - a, difference) < 5 * _EXPLAINED
        if is_exchanged and any(_misfit(a + other, mine) < _EXPLAINED for other in sampled.values()):
            return f"the model adds {first}, and the original {second}"
    return "each channel has another scale and shift in the original" if _is_affine_by_channel(ours, theirs) else ""


def broadcasts(term: np.ndarray, array: np.ndarray) -> bool:
    sizes = zip(reversed(term.shape), reversed(array.shape), strict=False)
    return 0 < term.ndim <= array.ndim and all(size in (1, wanted) for size, wanted in sizes)


def _is_affine_by_channel(ours: np.ndarray, theirs: np.ndarray) -> bool:
    if ours.ndim < 2 or ours.size < 8 * ours.shape[-1]:
        return False
    x, y = (array.reshape(-1, array.shape[-1])[:_SAMPLE].astype(np.float64) for array in (ours, theirs))
    with np.errstate(all="ignore"):
        x, y = x - x.mean(0), y - y.mean(0)
        return _misfit(x * (x * y).sum(0) / (x * x).sum(0), y) < _misfit(x, y) / 1000 + 1e-6


class Rotary(NamedTuple):
    """Rotary position embeddings: pairs of a head's features are turned by an angle that grows with the position."""

    pairs: str  # "halves" or "neighbours"
    base: int

    def apply(self, x: np.ndarray) -> np.ndarray:
        """On (batch, heads, time, features). It may reorder the features, but does so for query and key alike."""
        first, second = np.split(x, 2, -1) if self.pairs == "halves" else (x[..., ::2], x[..., 1::2])
        angles = np.arange(x.shape[2])[:, None] * self.base ** -np.linspace(0, 1, first.shape[-1], endpoint=False)
        cos, sin = np.cos(angles, dtype=x.dtype), np.sin(angles, dtype=x.dtype)
        return np.concatenate([first * cos - second * sin, first * sin + second * cos], -1)

    def __str__(self) -> str:
        return f"rotary embeddings that pair {self.pairs}, with the base {self.base:,}"


_ROTARIES = [
    None,
    *itertools.starmap(Rotary, itertools.product(("halves", "neighbours"), (10_000, 100_000, 500_000, 1_000_000))),
]
_SCALES: dict[str, Callable[[int, int], float]] = {
    "1/sqrt(head size)": lambda size, width: size**-0.5,
    "1": lambda size, width: 1,
    "1/sqrt(width)": lambda size, width: width**-0.5,
    "1/(head size)": lambda size, width: 1 / size,
}


class Attention(NamedTuple):
    """Dot-product attention, with the settings that ports get wrong."""

    rotary: Rotary | None
    scale: str
    heads: int
    is_causal: bool
    masks_padding: bool

    def suits(self, projections: list[np.ndarray]) -> bool:
        """Key and value may have fewer heads, each for a group of the query's."""
        query, key, _ = (array.shape[-1] for array in projections)
        size, rest = divmod(query, self.heads)
        return not rest and not key % size and not query % key and not (self.rotary and size % 2)

    def apply(self, projections: list[np.ndarray], mask: np.ndarray | None) -> np.ndarray:
        """On query, key and value of (batch, time, width). `mask`: (batch, time), False at padding."""
        query = projections[0]
        size = query.shape[-1] // self.heads
        q, k, v = (a.reshape(*a.shape[:2], -1, size).swapaxes(1, 2) for a in projections)
        if self.rotary:
            q, k = self.rotary.apply(q), self.rotary.apply(k)
        k, v = (a.repeat(self.heads // a.shape[1], 1) for a in (k, v))
        scores = q @ k.swapaxes(2, 3) * _SCALES[self.scale](size, query.shape[-1])
        if self.is_causal:
            scores = np.where(np.tri(q.shape[2], k.shape[2]) > 0, scores, -1e9)
        if self.masks_padding and mask is not None:
            scores = np.where(mask[:, None, None], scores, -1e9)
        return (_softmax(scores) @ v).swapaxes(1, 2).reshape(query.shape).astype(query.dtype)

    def neighbours(self, projections: list[np.ndarray], has_padding: bool) -> list["Attention"]:
        """Those that differ from it in one setting."""
        every = _attentions(projections, has_padding)
        return [other for other in every if sum(a != b for a, b in zip(self, other, strict=True)) == 1]

    def against(self, other: "Attention") -> str:
        if self.heads != other.heads:
            return f"the model has {self.heads} attention heads, and the original {other.heads}"
        if self.rotary != other.rotary:
            return f"the model has {self.rotary or 'no rotary embeddings'}, and the original {other.rotary or 'none'}"
        if self.scale != other.scale:
            return f"the scale of the scores is {self.scale} in the model, and {other.scale} in the original"
        if self.is_causal != other.is_causal:
            return f"only the {'model' if self.is_causal else 'original'} has a causal mask"
        return f"only the {'model' if self.masks_padding else 'original'} masks the padding"


def _attentions(projections: list[np.ndarray], has_padding: bool) -> list[Attention]:
    """All that suit these projections, the plainest first."""
    heads = range(1, min(projections[0].shape[-1], 64) + 1)
    every = itertools.product(_ROTARIES, _SCALES, heads, (False, True), (True, False) if has_padding else (False,))
    return [attention for attention in itertools.starmap(Attention, every) if attention.suits(projections)]


def as_attention_inputs(three: list[np.ndarray], result: np.ndarray) -> Iterator[list[np.ndarray]]:
    """The orders in which they could be query, key and value. An attention's result is a mean of its values."""
    for query, key, value in itertools.permutations(three):
        if query.shape != result.shape or key.shape != value.shape or len(key) != len(query):
            continue
        if query.shape[1] * key.shape[1] > _LARGEST_ATTENTION:
            continue
        if value.shape[-1] == result.shape[-1]:
            outside = result - result.clip(value.min(1, keepdims=True), value.max(1, keepdims=True))
            if np.abs(outside[result != 0]).max(initial=0) > _EXPLAINED * np.abs(result).max():
                continue
        yield [query, key, value]


def attention_between(projections: list[np.ndarray], result: np.ndarray, mask: np.ndarray | None) -> Attention | None:
    """The attention that makes `result` of query, key and value. Most are ruled out by the first few queries."""

    def gives_it(attention: Attention, batch: slice, queries: slice) -> bool:
        query, key, value = (array[batch] for array in projections)
        made = attention.apply([query[:, queries], key, value], None if mask is None else mask[batch])
        wanted = result[batch, queries]
        return _misfit(made[wanted != 0], wanted[wanted != 0]) < _EXPLAINED

    likely = (each for each in _attentions(projections, mask is not None) if gives_it(each, slice(1), slice(3)))
    return next((each for each in likely if gives_it(each, slice(None), slice(None))), None)
