"""Refusing pairs by order where other layers were created between equal ones on one side only.

The code has then been rearranged, and any of the equal layers may be the one that moved.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping

from sessinit.core.live import Container, Layer
from sessinit.matching.branches import Branch, Order
from sessinit.matching.ordering import Dispute

Partners = Mapping[Branch, Branch]
Ranks = dict[Branch, int]
_CAUSE = "they were created in another order among the model's other layers"


def among_all(saved: list[Branch], partner: Partners) -> Iterator[Dispute]:
    """Check a tree of names. Keras counts over the whole model, so the layers of other scopes are evidence too."""
    then, now = _by_counter(saved, partner)
    for branch in saved:
        yield from _spaced_anew(_lanes(branch, then, lambda item: item.kind), then, now, partner)


def among_siblings(saved: Branch, live: Branch, partner: Partners) -> Iterator[Dispute]:
    """Check a subclassed layer, whose parts are listed in the order in which its code made them."""
    if live.order is not Order.CREATION or not isinstance(live.origin, Layer) or len(saved.items) < 2:
        return
    places = {item: place for place, item in enumerate(live.items)}
    listed = [item for item in saved.items if item.counts and partner.get(item) in places]
    lanes = _lanes(saved, set(listed), lambda item: (item.kind, item.outline, _shared_name(item, partner[item])))

    def group(item: Branch) -> str:
        return item.kind if saved.by_kind else ""

    if all(len(lane) == 1 for lane in lanes):
        return
    then = _ranks(listed, group)
    now = _ranks(listed, lambda item: (group(item), places[partner[item]]))
    disputes = list(_spaced_anew(lanes, then, now, partner))
    yield from disputes or _spaced_anew(lanes, *_by_counter(_counted_together(saved, partner), partner), partner)


def _shared_name(saved: Branch, live: Branch) -> str:
    return saved.name if saved.chosen and saved.name == live.name else ""


def _counted_together(saved: Branch, partner: Partners) -> list[Branch]:
    """All layers below. But if a name repeats, some were made in another process, and only its own layers compare."""
    below = [item for item in saved.below() if item in partner and item.counter is not None]
    names = {item.name for item in below}, {partner[item].name for item in below}
    return below if len(names[0]) == len(names[1]) == len(below) else list(_held(saved, partner))


def _held(saved: Branch, partner: Partners) -> Iterator[Branch]:
    """Its own layers, also those in lists and dicts."""
    for child in dict.fromkeys(saved.inner()):
        if child in partner and saved.owns(child):
            yield from _held(child, partner) if isinstance(partner[child].origin, Container) else [child]


def _ranks(branches: list[Branch], key: Callable[[Branch], str | tuple[str, int]]) -> Ranks:
    return {branch: rank for rank, branch in enumerate(sorted(branches, key=key))}


def _by_counter(saved: list[Branch], partner: Partners) -> tuple[Ranks, Ranks]:
    counted = [item for item in saved if item in partner and None not in (item.counter, partner[item].counter)]
    then = _ranks(counted, lambda item: (partner[item].kind, item.counter or 0))
    return then, _ranks(counted, lambda item: (partner[item].kind, partner[item].counter or 0))


def _lanes(saved: Branch, among: Ranks | set[Branch], lane_of: Callable[[Branch], Hashable]) -> list[list[Branch]]:
    lanes: dict[Hashable, list[Branch]] = {}
    for item in saved.items:
        if item in among:
            lanes.setdefault(lane_of(item), []).append(item)
    return list(lanes.values())


def _spaced_anew(lanes: list[list[Branch]], then: Ranks, now: Ranks, partner: Partners) -> Iterator[Dispute]:
    for lane in lanes:
        old, new = (sorted(ranks[item] for item in lane if item in ranks) for ranks in (then, now))
        if len({b - a for a, b in zip(old, new, strict=True)}) > 1:
            yield Dispute(lane, [partner[item] for item in lane], _CAUSE)
