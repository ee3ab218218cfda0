"""Pairing the items of two branches by their order, where only one answer keeps it."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field

from sessinit.conventions.layer_names import family_of
from sessinit.matching import edit_distance
from sessinit.matching.branches import Branch, Order

Couple = tuple[Branch, Branch]
CREATED_OTHERWISE = "they are used in another order than they were created in, on one side only"


@dataclass(frozen=True)
class Dispute:
    saved: list[Branch]
    live: list[Branch]
    cause: str


@dataclass
class Row:
    """The items of a saved branch and a live one."""

    saved: list[Branch]
    live: list[Branch]
    order: Order = Order.USE
    by_kind: bool = False
    known: dict[Branch, Branch] = field(default_factory=dict)  # paired already; they mark places in the row
    indices_stand: bool = False  # the list is still being built, an item was replaced, or a rule has moved some
    may_be_partial: bool = False  # the source need not hold a whole list, as a dict need not
    is_ignored: Callable[[Branch], bool] = lambda branch: False
    # The result:
    couples: list[Couple] = field(default_factory=list)
    disputes: list[Dispute] = field(default_factory=list)

    def align(self) -> "Row":
        if self.order is Order.KEY or (
            self.order is Order.INDEX and self._indices_hold() and not self._may_have_shifted()
        ):
            self.couples = self._by_key()
            return self
        if self.order is Order.CREATION:
            self.saved, self.live = _by_creation(self.saved, self.live)
        for saved, live in self._lanes():
            self._align_lane(saved, live)
        self.couples = [couple for couple in self.couples if self._names_allow(*couple)]
        if self.order is Order.INDEX and self.may_be_partial:
            self._refuse_shifts()
        self._refuse_other_names()
        return self

    def _refuse_other_names(self) -> None:
        """In a list an index pairs a renamed item, but only if some name shows that it is still the same list."""
        renamed = [(s, m) for s, m in self.couples if s.chosen and m.chosen and s.name != m.name]
        if self.order is Order.INDEX and len(renamed) > 1 and not self._a_name_agrees():
            self.couples = [couple for couple in self.couples if couple not in renamed]
            self.disputes.append(Dispute([s for s, _ in renamed], [m for _, m in renamed], "none of their names agree"))

    def _a_name_agrees(self) -> bool:
        return any(saved.name == live.name for saved, live in self.known.items())

    def _refuse_shifts(self) -> None:
        """Drop the pairs whose indices differ. In flat names an index is also a name, which contradicts them."""
        if len(self.saved) != len(self.live) and len(set(map(len, self._without_ignored(self.saved, self.live)))) == 1:
            return  # ignore= has said which items have no counterpart
        moved = [(saved, live) for saved, live in self.couples if saved.key != live.key]
        self.couples = [(saved, live) for saved, live in self.couples if saved.key == live.key]
        shared = {item.key for item in self.saved} & {item.key for item in self.live}
        if any(item.key in shared for couple in moved for item in couple):
            cause = "their indices say one thing, and their contents another"
            self.disputes.append(Dispute([saved for saved, _ in moved], [live for _, live in moved], cause))

    def _free(self, saved: list[Branch], live: list[Branch]) -> tuple[list[Branch], list[Branch]]:
        taken = set(self.known.values())
        return [item for item in saved if item not in self.known], [item for item in live if item not in taken]

    def _indices_hold(self) -> bool:
        """Whether one list has all the other's indices, and nothing but a shape speaks against any of them."""
        old, new = ({item.key: item for item in row} for row in (self.saved, self.live))
        if not (old.keys() <= new.keys() or new.keys() <= old.keys()):
            return False
        if any(s.key != m.key for s, m in self.known.items()):
            return False
        couples = [(old[key], new[key]) for key in old.keys() & new.keys()]
        if any(saved.chosen and saved.name not in (live.name, live.key) for saved, live in couples):
            return False
        return all(s.form == m.form or m.unbuilt or (self.may_be_partial and _is_part_of(s, m)) for s, m in couples)

    def _by_key(self) -> list[Couple]:
        saved, live = self._free(self.saved, self.live)
        by_key = {item.key: item for item in live}
        return [(item, by_key[item.key]) for item in saved if item.key in by_key]

    def _may_have_shifted(self) -> bool:
        """Whether the list has another length, and nothing shows that it changed at its end."""
        couples = self._by_key()
        if self.indices_stand or len(self.saved) == len(self.live) or not couples:
            return False
        if self.may_be_partial and len(self.saved) < len(self.live):
            from_zero = all(item.key == str(index) for index, item in enumerate(self.saved))
            if not from_zero or any(saved.form != live.form for saved, live in couples):
                return False  # values that somebody picked, and no save of a whole list
        saved, live = self._without_ignored(*self._free(self.saved, self.live))
        if _ends_elsewhere(*sorted((saved, live), key=len)) and all(
            s.key == m.key for s, m in zip(saved, live, strict=False)
        ):
            return False
        agreed = {(saved[i], live[j]) for i, j in self._alignments(saved, live).agreed} if saved and live else set()
        return agreed != {couple for couple in couples if not any(map(self.is_ignored, couple))}

    def _lanes(self) -> Iterator[tuple[list[Branch], list[Branch]]]:
        """The parts of the row that are each in order."""
        saved, live = self._free(self.saved, self.live)
        same_kinds = Counter(item.kind for item in saved) == Counter(item.kind for item in live)
        if not self.by_kind and not same_kinds:
            yield self.saved, self.live
            return
        kinds = {item.kind for item in self.saved} & {item.kind for item in self.live}
        families = {family_of(item.kind) for item in self.saved if item.kind not in kinds}
        lanes: dict[str, tuple[list[Branch], list[Branch]]] = {}
        for side, row in enumerate((self.saved, self.live)):
            for item in row:
                family = family_of(item.kind) if family_of(item.kind) in families else ""
                lanes.setdefault(item.kind if item.kind in kinds else "~" + family, ([], []))[side].append(item)
        yield from lanes.values()

    def _without_ignored(self, saved: list[Branch], live: list[Branch]) -> tuple[list[Branch], list[Branch]]:
        if len(saved) == len(live):
            return saved, live
        return [item for item in saved if not self.is_ignored(item)], [m for m in live if not self.is_ignored(m)]

    def _align_lane(self, saved: list[Branch], live: list[Branch]) -> None:
        free_saved, free_live = self._without_ignored(*self._free(saved, live))
        if not free_saved or not free_live:
            return
        if any(item.unbuilt for item in free_live):
            # The count is not final. The caller checks this guess again once the model is built.
            ready = free_live if len(free_live) == len(free_saved) else [item for item in free_live if item.weights]
            self.couples += zip(free_saved, ready, strict=False)
        elif not self._unedited(free_saved, free_live):
            free = {*free_saved, *free_live, *self.known, *self.known.values()}
            self._after_edits([item for item in saved if item in free], [item for item in live if item in free])

    def _unedited(self, saved: list[Branch], live: list[Branch]) -> bool:
        """Pair them if both sides have the same items, in whatever order. Equal ones are taken to keep theirs."""
        names = {item.name for item in saved if item.chosen} & {item.name for item in live}
        kinds = all(item.kind for item in saved)

        def tag(item: Branch) -> tuple[str, str]:
            return item.name if item.name in names else "", family_of(item.kind) if kinds else ""

        couples = _in_order_within(saved, live, lambda item: (item.outline, tag(item)))
        if couples and couples != _in_order_within(saved, live, lambda item: (item.form, tag(item))):
            self.disputes.append(Dispute(saved, live, "their order says one thing, and their shapes another"))
        else:
            self._accept(couples)
        return bool(couples)

    def _after_edits(self, saved: list[Branch], live: list[Branch]) -> None:
        alignments = self._alignments(saved, live)
        self._accept([(saved[i], live[j]) for i, j in alignments.agreed if saved[i] not in self.known])
        disputed = [(i, j) for i, j in alignments.disputed if saved[i] not in self.known]
        if disputed := [(i, j) for i, j in disputed if self._names_allow(saved[i], live[j])]:
            old, new = (sorted(set(positions)) for positions in zip(*disputed, strict=True))
            cause = f"there are {len(saved)} and {len(live)}, and neither names nor shapes decide"
            self.disputes.append(Dispute([saved[i] for i in old], [live[j] for j in new], cause))

    def _alignments(self, saved: list[Branch], live: list[Branch]) -> edit_distance.Alignments:
        marks = {item: index for index, couple in enumerate(self.known.items()) for item in couple}
        names = {item.name for item in saved} & {item.name for item in live}

        def cost(old: Branch, new: Branch) -> int:
            if old in marks or new in marks:
                return edit_distance.SAME if marks.get(old) == marks.get(new) else edit_distance.UNRELATED
            apart = edit_distance.distance(old, new)
            name_known = old.chosen or old.counter is not None
            if name_known and (old.chosen or new.chosen) and old.name != new.name and apart != edit_distance.UNRELATED:
                return edit_distance.SEVERAL_EDITS if apart else edit_distance.ONE_EDIT
            return apart

        def alike(item: Branch) -> Hashable:
            name = item.name if item.chosen and item.name in names else item.chosen
            return marks.get(item, (item.outline, item.kind, name, item.counter is None, item.wild))

        return edit_distance.cheapest_alignments(saved, live, cost, alike)

    def _accept(self, couples: list[Couple]) -> None:
        by_outline: dict[tuple[str, int], list[Couple]] = {}
        for saved, live in couples:
            by_outline.setdefault((saved.kind, saved.outline), []).append((saved, live))
        for alike in by_outline.values():
            counters = sorted((s.counter, m.counter) for s, m in alike if None not in (s.counter, m.counter))
            if self.order is Order.USE and [new for _, new in counters] != sorted(new or 0 for _, new in counters):
                self.disputes.append(Dispute([s for s, _ in alike], [m for _, m in alike], CREATED_OTHERWISE))
            else:
                self.couples += alike

    def _names_allow(self, saved: Branch, live: Branch) -> bool:
        """Order does not overrule a chosen name, unless only one of the two sides has any."""
        if saved.name == live.name or self.order is Order.INDEX or edit_distance.wrapped(live, saved):
            return True
        any_agrees = self._a_name_agrees()
        if saved.chosen:
            return not any_agrees and len(self.saved) == len(self.live) and not live.chosen
        return not (any_agrees and live.chosen and saved.counter is not None)


def _ends_elsewhere(short: list[Branch], long: list[Branch]) -> bool:
    """Whether the short row is how the long one begins, and its last item has no like further on. This is linear."""
    begins_alike = all(a.outline == b.outline for a, b in zip(short, long, strict=False))
    return bool(short) and begins_alike and all(item.outline != short[-1].outline for item in long[len(short) :])


def _is_part_of(saved: Branch, live: Branch) -> bool:
    inner = {child.key: child for child in live.inner()}
    parts = all(child.key in inner and _is_part_of(child, inner[child.key]) for child in saved.inner())
    return parts and saved.leaves.keys() <= live.leaves.keys()


def _in_order_within(saved: list[Branch], live: list[Branch], group: Callable[[Branch], Hashable]) -> list[Couple]:
    """The nth of each group with the nth, if each group has as many on both sides."""
    waiting: dict[Hashable, list[Branch]] = {}
    for item in reversed(live):
        waiting.setdefault(group(item), []).append(item)
    if Counter(map(group, saved)) != {key: len(items) for key, items in waiting.items()}:
        return []
    return [(item, waiting[group(item)].pop()) for item in saved]


def _by_creation(saved: list[Branch], live: list[Branch]) -> tuple[list[Branch], list[Branch]]:
    """Both rows with the automatically named items of each kind sorted by counter, where the file has counters."""
    kinds = {item.kind for item in saved if item.counter is not None}
    kinds -= {item.kind for item in saved if item.counter is None and not item.chosen}

    def sort(row: list[Branch]) -> list[Branch]:
        counted = {item for item in row if item.kind in kinds and item.counter is not None}
        waiting: dict[str, list[Branch]] = {}
        for item in sorted((item for item in row if item in counted), key=lambda item: item.counter or 0)[::-1]:
            waiting.setdefault(item.kind, []).append(item)
        return [waiting[item.kind].pop() if item in counted else item for item in row]

    return sort(saved), sort(live)
