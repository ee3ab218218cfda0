"""Aligning two rows of layers by edit distance, and finding the pairs that every cheapest alignment has."""

from collections import Counter
from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np

from sessinit.conventions.layer_names import family_of
from sessinit.matching.branches import Branch

# Even a much-edited layer costs less than one removed and another added.
SAME, ONE_EDIT, SEVERAL_EDITS, UNRELATED = 0, 2, 3, 1000
_GAP = ONE_EDIT
_MOST_CELLS = 4_000_000


class Alignments(NamedTuple):
    """Positions in the two rows."""

    agreed: list[tuple[int, int]]
    disputed: list[tuple[int, int]]  # pairs in some of the cheapest alignments, but not in all


def wrapped(outer: Branch, other: Branch) -> Branch | None:
    """The one part of `outer`, if that is all it holds and is just like `other`."""
    parts = [child for child in outer.inner() if child.counts and outer.owns(child)]
    if len(parts) == 1 and parts[0].weights == outer.weights and parts[0].outline == other.outline:
        return parts[0]
    return None


def distance(saved: Branch, live: Branch) -> int:
    """How far apart two branches are, their own names aside."""
    if saved.outline != live.outline and (wrapped(live, saved) or wrapped(saved, live)):
        return ONE_EDIT
    if saved.kind and live.kind and family_of(saved.kind) != family_of(live.kind):
        return UNRELATED
    if saved.outline == live.outline or live.wild:
        return SAME
    if saved.opaque or live.opaque:
        return ONE_EDIT
    if not _have_a_part_in_common(saved, live):
        return UNRELATED
    edits = _leaf_edits(saved, live) + _keyed_edits(saved, live) + _item_edits(saved, live)
    return ONE_EDIT if edits <= ONE_EDIT else SEVERAL_EDITS


def _have_a_part_in_common(saved: Branch, live: Branch) -> bool:
    leaves, keyed = dict(saved.weight_shapes()), saved.keyed_with_weights()
    if any(label in leaves for label, _ in live.weight_shapes()) or keyed.keys() & live.keyed_with_weights().keys():
        return True
    has_layers = saved.items_with_weights() or any(child.name for child in keyed.values())
    return bool(has_layers and live.items_with_weights())


def _leaf_edits(saved: Branch, live: Branch) -> int:
    return ONE_EDIT if dict(saved.weight_shapes()) != dict(live.weight_shapes()) else SAME


def _keyed_edits(saved: Branch, live: Branch) -> int:
    old, new = saved.keyed_with_weights(), live.keyed_with_weights()
    changed = sum(min(distance(old[key], new[key]), SEVERAL_EDITS) for key in old.keys() & new.keys())
    return changed + ONE_EDIT * max(len(old.keys() - new.keys()), len(new.keys() - old.keys()))


def _item_edits(saved: Branch, live: Branch) -> int:
    old, new = saved.items_with_weights(), live.items_with_weights()
    left, right = Counter(item.outline for item in old), Counter(item.outline for item in new)
    gone, added = list((left - right).elements()), list((right - left).elements())
    if len(gone) == len(added) == 1:
        first = next(item for item in old if item.outline == gone[0])
        return min(distance(first, next(item for item in new if item.outline == added[0])), SEVERAL_EDITS)
    return ONE_EDIT * (len(gone) + len(added))


def cheapest_alignments(
    saved: list[Branch], live: list[Branch], cost: Callable[[Branch, Branch], int], alike: Callable[[Branch], Hashable]
) -> Alignments:
    """Of all ways to pair two rows that keep their order, those with the fewest edits.

    `cost` is asked once for each two groups of branches that `alike` tells apart.
    """
    if len(saved) * len(live) > _MOST_CELLS:
        diagonal = [(index, index) for index in range(min(len(saved), len(live)))]
        return Alignments(diagonal, []) if len(saved) == len(live) else Alignments([], diagonal)
    saved_sorts, live_sorts = ({alike(item): item for item in row} for row in (saved, live))
    by_sort = np.array([[cost(a, b) for b in live_sorts.values()] for a in saved_sorts.values()], np.int32)
    rows, columns = ({sort: index for index, sort in enumerate(sorts)} for sorts in (saved_sorts, live_sorts))
    costs = by_sort[np.ix_([rows[alike(item)] for item in saved], [columns[alike(item)] for item in live])]
    before, after = _least_costs(costs), _least_costs(costs[::-1, ::-1])[::-1, ::-1]
    least = before[-1, -1]
    paired = before[:-1, :-1] + costs + after[1:, 1:] == least
    removed = (before[:-1] + _GAP + after[1:] == least).any(axis=1)
    added = (before[:, :-1] + _GAP + after[:, 1:] == least).any(axis=0)
    sure = paired & ((paired.sum(axis=1) == 1) & ~removed)[:, None] & ((paired.sum(axis=0) == 1) & ~added)
    return Alignments(*([(int(i), int(j)) for i, j in np.argwhere(cells)] for cells in (sure, paired & ~sure)))


def _least_costs(costs: np.ndarray) -> np.ndarray:
    """At [i, j], the cost of turning the first i saved items into the first j live ones."""
    gaps = _GAP * np.arange(costs.shape[1] + 1, dtype=np.int32)
    table = np.tile(gaps, (len(costs) + 1, 1))
    for i, row in enumerate(costs):
        arrive = table[i] + _GAP
        arrive[1:] = np.minimum(arrive[1:], table[i, :-1] + row)
        table[i + 1] = np.minimum.accumulate(arrive - gaps) + gaps
    return table
