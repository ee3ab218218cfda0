"""Walking a saved branch and a live one together: by key, then by chosen name, and by order as the last resort."""

from collections import Counter, deque
from collections.abc import Iterable
from typing import NamedTuple

from sessinit.conventions.leaf_names import plain_label
from sessinit.conventions.slots import INNER_OPTIMIZER
from sessinit.core.errors import some
from sessinit.core.faults import Fault, Kind
from sessinit.core.live import Layer, Variable
from sessinit.core.stored import Naming, SavedState
from sessinit.core.value import Value
from sessinit.matching import edit_distance, reshuffles
from sessinit.matching.branches import Branch, Order
from sessinit.matching.ordering import Dispute, Row
from sessinit.matching.pairing import NAME, ORDER, PLACE, STATED
from sessinit.matching.request import Request

# A pair's reason is that of the step on its way which comes first here.
_REASONS = (ORDER, STATED, NAME, PLACE)
_REMEDY = (
    "Give the layers the same names on both sides, rename= the saved ones to the model's, or ignore= those "
    "that have no counterpart."
)
_FOR_A_LIST = (
    "If the list changed at its end, ignore= the items that have no counterpart. Otherwise rename= the saved items to "
    'their new indices, and those that are gone to "gone/".'
)


class BranchMatch(NamedTuple):
    """A saved branch and a live one that are the same object."""

    saved: Branch
    live: Branch
    reason: str


class Walk:
    """Finds the `matches` below two branches, and the `doubts` where there are two answers.

    With `flat` the branches are only names, so a source may leave out any, and a wrapper is not looked through.
    """

    def __init__(self, request: Request, flat: bool = False) -> None:
        self._request, self._flat = request, flat
        self.matches: list[BranchMatch] = []
        self.doubts: list[Fault] = []
        self._matched: set[tuple[Branch, Branch]] = set()
        self._partner: dict[Branch, Branch] = {}
        self._queue: deque[BranchMatch] = deque()

    def run(self, saved: Branch, live: Branch, reason: str = PLACE) -> "Walk":
        self._queue.append(BranchMatch(saved, live, reason))
        self._matched.add((saved, live))
        waiting: deque[BranchMatch] = deque()  # until every key has been followed, since that may place their items
        while self._queue or waiting:
            if not self._queue:
                self._pair_items(waiting.popleft())
                continue
            match = self._queue.popleft()
            self.matches.append(match)
            if match.saved.keyed or match.saved.items:
                self._follow_keys(match)
                waiting.append(match)
        for saved, live, _ in self.matches[:]:
            self._withdraw(reshuffles.among_siblings(saved, live, self._partner))
        return self

    def doubt_reshuffles(self) -> "Walk":
        self._withdraw(reshuffles.among_all([match.saved for match in self.matches], self._partner))
        return self

    def _withdraw(self, disputes: Iterable[Dispute]) -> None:
        for dispute in disputes:
            self.doubts.append(_doubt(dispute))
            lost = {branch for item in dispute.saved for branch in item.below()}
            self.matches = [kept for kept in self.matches if kept.saved not in lost]

    def _match(self, saved: Branch, live: Branch, outer: BranchMatch, reason: str) -> None:
        if (INNER_OPTIMIZER in saved.keyed) != (INNER_OPTIMIZER in live.keyed):  # a loss scale on one side only
            saved, live = saved.keyed.get(INNER_OPTIMIZER, saved), live.keyed.get(INNER_OPTIMIZER, live)
        self._partner.setdefault(saved, live)
        self._partner.setdefault(live, saved)
        if saved.outline != live.outline and (edit_distance.wrapped(live, saved) or edit_distance.wrapped(saved, live)):
            if self._flat:
                return
            saved, live = edit_distance.wrapped(saved, live) or saved, edit_distance.wrapped(live, saved) or live
        if (saved, live) not in self._matched:
            self._matched.add((saved, live))
            reason = STATED if saved.naming is Naming.STATED else reason
            self._queue.append(BranchMatch(saved, live, min(reason, outer.reason, key=_REASONS.index)))

    def _follow_keys(self, match: BranchMatch) -> None:
        saved, live, _ = match
        by_key = live.keyed
        if isinstance(live.origin, Layer):
            spare = {plain_label(key): child for key, child in by_key.items() if key not in saved.keyed}
            by_key = {**{key: spare[plain_label(key)] for key in saved.keyed if plain_label(key) in spare}, **by_key}
        elif live.order in (Order.INDEX, Order.KEY):
            by_key = {**by_key, **{item.key: item for item in live.items}}
        for key, child in saved.keyed.items():
            if key in by_key:
                self._match(child, by_key[key], match, PLACE)

    def _pair_items(self, match: BranchMatch) -> None:
        saved, live, _ = match
        if live.order is not Order.KEY:
            self._pair_names(match)
            self._pair_names_with_attributes(match)
        # An attribute that is named as Keras names layers, and that the model lacks, counts among the saved items.
        unplaced = [child for child in saved.keyed.values() if child not in self._partner]
        labelled = [child for child in unplaced if child.naming is Naming.LABEL and child.counter is not None]
        stated = {self._partner.get(child) for child in saved.keyed.values()}
        old = list(dict.fromkeys(saved.items + labelled))
        new = [item for item in dict.fromkeys(live.items) if item not in stated]
        if not old or not new:
            return
        row = self._row(match, old, new, bool(labelled)).align()
        for old_item, new_item in row.couples + self._without_weights(old, new, live.order):
            by_key = live.order in (Order.INDEX, Order.KEY) and old_item.key == new_item.key
            self._match(old_item, new_item, match, PLACE if by_key else ORDER)
        remedy = _FOR_A_LIST if row.order is Order.INDEX else _REMEDY
        self.doubts += (_doubt(dispute, remedy) for dispute in row.disputes)

    def _row(self, match: BranchMatch, old: list[Branch], new: list[Branch], labelled: bool) -> Row:
        saved, live, _ = match
        present, has_moved = set(new), any(child.naming is Naming.STATED for child in saved.inner())
        return Row(
            [item for item in old if item.counts],
            [item for item in new if item.counts],
            Order.CREATION if labelled and live.order is Order.USE else live.order,
            by_kind=saved.by_kind or labelled,
            known={item: self._partner[item] for item in old if self._partner.get(item) in present},
            indices_stand=self._request.partial or has_moved or (len(old) == len(new) and not self._flat),
            may_be_partial=self._flat,
            is_ignored=self._is_ignored,
        )

    def _pair_names(self, match: BranchMatch) -> None:
        """A name that only one layer has on each side pairs them, wherever they stand."""
        saved, live = self._named_and_free(match.saved), self._named_and_free(match.live)
        uses = Counter(child.name for child in saved), Counter(child.name for child in live)
        by_name = {child.name: child for child in live}
        for child in saved:
            if uses[0][child.name] == uses[1][child.name] == 1:
                other = by_name[child.name]
                if other.chosen or child.naming is Naming.STATED:
                    self._match(child, other, match, NAME)

    def _pair_names_with_attributes(self, match: BranchMatch) -> None:
        """A Functional model names a layer where a subclass names the attribute that holds it."""
        saved, live, _ = match
        for item, attribute in self._namesakes(saved, live):
            self._match(item, attribute, match, NAME)
        for item, attribute in self._namesakes(live, saved):
            self._match(attribute, item, match, NAME)

    def _namesakes(self, named: Branch, holder: Branch) -> list[tuple[Branch, Branch]]:
        """Each free item of the one with a chosen name, and the free attribute of that name in the other."""
        items = [item for item in named.items if item.chosen and item.counts and item not in self._partner]
        if not items:
            return []
        uses, attributes = Counter(item.name for item in items), holder.attributes()
        found = [(item, attributes[item.name]) for item in items if item.name in attributes and uses[item.name] == 1]
        return [(item, held) for item, held in found if held.counts and not held.chosen and held not in self._partner]

    def _named_and_free(self, parent: Branch) -> list[Branch]:
        placed = {child for child in parent.keyed.values() if child in self._partner}
        return [child for child in dict.fromkeys(parent.inner()) if child.name and child not in placed]

    def _without_weights(self, saved: list[Branch], live: list[Branch], order: Order) -> list[tuple[Branch, Branch]]:
        """Items without weights may still have state to resume, such as a Dropout's generator."""
        old, new = (
            [item for item in row if not item.counts and item not in self._partner and _holds_state(item)]
            for row in (saved, live)
        )
        if order is Order.KEY or (order is Order.INDEX and len(old) != len(new)):
            by_key = {item.key: item for item in new}
            return [(item, by_key[item.key]) for item in old if item.key in by_key]
        return list(zip(old, new, strict=True)) if len(old) == len(new) else []

    def _is_ignored(self, branch: Branch) -> bool:
        return bool(self._request.selects and branch.weights) and all(
            map(self._request.ignores, branch.weights_below())
        )


def _holds_state(branch: Branch) -> bool:
    return any(inner.leaves or isinstance(inner.origin, SavedState) for inner in branch.below())


def _doubt(dispute: Dispute, remedy: str = _REMEDY) -> Fault:
    values: list[Value] = [v for item in dispute.saved for v in item.weights_below() if not isinstance(v, Variable)]
    return Fault(
        Kind.AMBIGUOUS,
        f"cannot tell which of the saved layers ({some(item.label for item in dispute.saved)}) belong to the "
        f"model's ({some(item.label for item in dispute.live)}): {dispute.cause}",
        remedy,
        entries=tuple(entry for value in values for entry in value.entries),
        affects=tuple(v for item in dispute.live for v in item.weights_below() if isinstance(v, Variable)),
        skippable=True,
    )
