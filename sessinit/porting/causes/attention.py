"""An attention that has another setting than the original's: its heads, scale, masks or rotary embeddings."""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from sessinit.originals.trace import LayerTrace
from sessinit.porting.causes.gap import Finding, Gap, Site
from sessinit.porting.causes.relations import EXPLAINED, misfit, softmax
from sessinit.porting.counterparts import family_of_layer

_MOST_HEADS = 64
_LARGEST_ATTENTION = 1 << 18  # scores for each head


def other_setting(gap: Gap) -> Iterator[Finding]:
    """An attention may lie between any product and the three before it, unless that product's input agrees."""
    products = [each for each in gap.recent_and_own if family_of_layer(each.layer) == "product"]
    for position in reversed(range(1, len(products))):
        last = products[position]
        if last is gap.at or last.input_error is None:
            before = [each.layer for each in products[max(position - 3, 0) : position]]
            yield from _attention_before(last.layer, before, gap)


def _attention_before(last: LayerTrace, before: list[LayerTrace], gap: Gap) -> Iterator[Finding]:
    """Find the settings of the model's attention from its projections, and try each with one setting changed."""
    given = last.given
    if not given or given.array.ndim < 3 or len(three := _projections(before, given.array)) != 3:
        return
    result, is_at_the_gap = given.array.reshape(*given.array.shape[:2], -1), gap.at and last is gap.at.layer

    def closes(made: np.ndarray) -> bool:
        if is_at_the_gap:
            return gap.is_closed_by(gap.recording.padding.activation(made))
        return gap.closes_with(Site(last, "given", given).holding(made))

    for own in _as_attention_inputs(three, result):
        mask = next((mask for mask in gap.recording.padding.masks if mask.shape == own[1].shape[:2]), None)
        if ours := _attention_between(own, result, mask):
            # A search that failed here may have left the projections in any order.
            orders = _alike_orders(own) if is_at_the_gap else [own]
            for order, other in itertools.product(orders, ours.neighbours(own, mask is not None)):
                if closes(other.apply(order, mask).reshape(given.array.shape)):
                    yield Finding(last.name, f"In the attention before {last.name}, {ours.against(other)}.")
            return


def _alike_orders(arrays: list[np.ndarray]) -> list[list[np.ndarray]]:
    shapes = [array.shape for array in arrays]
    return [list(order) for order in itertools.permutations(arrays) if [array.shape for array in order] == shapes]


def _projections(layers: list[LayerTrace], result: np.ndarray) -> list[np.ndarray]:
    """Their outputs as (batch, time, width), or the thirds of a fused one."""
    # As they are at the padded positions too, which an attention without a mask reads.
    outputs = [array for each in layers for array in each.runner.arrays_in(each.result)[:1]]
    flat = [array.reshape(*array.shape[:2], -1) for array in outputs if array.ndim > 2]
    return np.split(flat[-1], 3, -1) if flat and flat[-1].shape[-1] == 3 * result[0, 0].size else flat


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
        return (softmax(scores) @ v).swapaxes(1, 2).reshape(query.shape).astype(query.dtype)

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
    heads = range(1, min(projections[0].shape[-1], _MOST_HEADS) + 1)
    every = itertools.product(_ROTARIES, _SCALES, heads, (False, True), (True, False) if has_padding else (False,))
    return [attention for attention in itertools.starmap(Attention, every) if attention.suits(projections)]


def _as_attention_inputs(three: list[np.ndarray], result: np.ndarray) -> Iterator[list[np.ndarray]]:
    """The orders in which they could be query, key and value. An attention's result is a mean of its values."""
    for query, key, value in itertools.permutations(three):
        if query.shape != result.shape or key.shape != value.shape or len(key) != len(query):
            continue
        if query.shape[1] * key.shape[1] > _LARGEST_ATTENTION:
            continue
        if value.shape[-1] == result.shape[-1]:
            outside = result - result.clip(value.min(1, keepdims=True), value.max(1, keepdims=True))
            if np.abs(outside[result != 0]).max(initial=0) > EXPLAINED * np.abs(result).max():
                continue
        yield [query, key, value]


def _attention_between(projections: list[np.ndarray], result: np.ndarray, mask: np.ndarray | None) -> Attention | None:
    """The attention that makes `result` of query, key and value. Most are ruled out by the first few queries."""

    def gives_it(attention: Attention, batch: slice, queries: slice) -> bool:
        query, key, value = (array[batch] for array in projections)
        made = attention.apply([query[:, queries], key, value], None if mask is None else mask[batch])
        wanted = result[batch, queries]
        return misfit(made[wanted != 0], wanted[wanted != 0]) < EXPLAINED

    likely = (each for each in _attentions(projections, mask is not None) if gives_it(each, slice(1), slice(3)))
    return next((each for each in likely if gives_it(each, slice(None), slice(None))), None)
