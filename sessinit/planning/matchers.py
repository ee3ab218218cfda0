"""The matchers in order of precedence, and the choice among their answers."""

from collections.abc import Callable

from sessinit.matching.by_mapping import pair_by_mapping
from sessinit.matching.by_name import pair_by_name
from sessinit.matching.by_structure import pair_by_structure
from sessinit.matching.pairing import Pairing
from sessinit.matching.request import Request
from sessinit.structures import TREE_VIEWS


def _by_structure(request: Request) -> Pairing | None:
    view = TREE_VIEWS.get(request.listing.structure)
    return pair_by_structure(request, view) if view else None


# A matcher answers None where it does not apply. The last one always applies.
MATCHERS: tuple[Callable[[Request], Pairing | None], ...] = (pair_by_mapping, _by_structure, pair_by_name)


def choose(request: Request) -> Pairing:
    """The first answer stands. It gives way only to a later one that has all its pairs, and more."""
    chosen: Pairing | None = None
    for matcher in MATCHERS:
        if chosen and _is_settled(chosen, request):
            break
        answer = matcher(request)
        if answer and (chosen is None or _extends(answer, chosen)):
            chosen = answer
    assert chosen
    return chosen


def _is_settled(answer: Pairing, request: Request) -> bool:
    if answer.final or answer.doubts or answer.faults or answer.handovers or answer.waiting:
        return True
    return len(answer.weights()) >= sum(not variable.optional for variable in request.model.weights())


def _extends(later: Pairing, earlier: Pairing) -> bool:
    if not earlier.weights() and later.doubts:
        return True
    keeps = {pair.variable for pair in earlier.pairs} <= {pair.variable for pair in later.pairs}
    return keeps and later.weights() > earlier.weights() and not earlier.contradicts(later)
