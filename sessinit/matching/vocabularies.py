"""Pairing the vocabularies of lookup layers, which say whose each row of an embedding is.

These layers have no weights, so the matchers may pass them by, and a config holds words that no tensor does.
"""

from collections.abc import Collection
from dataclasses import replace

from sessinit.core.errors import some
from sessinit.core.faults import Fault, Kind
from sessinit.core.layer_names import automatic_kind, split_counter
from sessinit.core.live import Model, Variable, Vocabulary
from sessinit.core.stored import SavedVocabulary
from sessinit.core.value import conversions_in
from sessinit.matching.pairing import NAME, ORDER, Handover, Pairing, Request
from sessinit.matching.plan import Assignment
from sessinit.transforms.surgery import Overlap, RemapRows


def pair_the_rest(request: Request, pairing: Pairing) -> None:
    """Hand over the vocabularies that the matcher has not: by name, and then in order within each kind of layer."""
    if not request.listing.vocabularies:
        return
    used = {entry for handover in pairing.handovers for entry in handover.entries.values()}
    done = {variable for handover in pairing.handovers for variable in handover.variables}
    stored = [v for v in request.listing.vocabularies if used.isdisjoint((*v.entries.values(), *v.copies))]
    prefix = request.options.prefix and request.options.prefix + "/"
    live = [v for v in request.model.variables if isinstance(v, Vocabulary) and v not in done]
    live = [v for v in live if any(name.startswith(prefix) for name in v.aliases())]
    for saved in stored[:]:
        named = [v for v in live if v.user.name == saved.layer and not automatic_kind(saved.layer, (saved.kind,))]
        if len(named) == 1 == sum(other.layer == saved.layer for other in stored):
            _hand_over(saved, named[0], NAME, pairing)
            stored.remove(saved)
            live.remove(named[0])
    for kind in dict.fromkeys(saved.kind for saved in stored):
        old = sorted((saved for saved in stored if saved.kind == kind), key=lambda saved: split_counter(saved.layer)[1])
        new = sorted((v for v in live if v.user.kind == kind), key=lambda v: split_counter(v.user.name)[1])
        if len(old) == len(new):
            for saved, vocabulary in zip(old, new, strict=True):
                _hand_over(saved, vocabulary, ORDER, pairing)
        elif new:
            cause = (
                f"cannot tell which of the saved vocabularies ({some(saved.layer for saved in old)}) belong to the "
                f"model's layers ({some(v.user.name for v in new)})"
            )
            remedy = "Give the layers the same names on both sides, or ignore= those that keep their own words."
            pairing.doubts.append(Fault(Kind.AMBIGUOUS, cause, remedy, affects=tuple(new)))


def _hand_over(saved: SavedVocabulary, live: Vocabulary, reason: str, pairing: Pairing) -> None:
    """Order does not overrule a chosen name, so such a layer only shows that it has the same words."""
    is_renamed = reason == ORDER and not automatic_kind(live.user.name, (saved.kind,)) and bool(saved.layer)
    loader = live.checker if is_renamed and not live.is_empty else live.loader
    assert loader
    pairing.handovers.append(Handover(loader, saved.entries, (live,), reason))


def in_view_of_the_rows(handover: Handover, model: Model, assignments: Collection[Assignment]) -> Handover | None:
    """A model whose embeddings get new rows means to keep its own words. None if the handover is then not wanted."""
    vocabulary = next(iter(handover.variables), None)
    if not isinstance(vocabulary, Vocabulary) or vocabulary.is_empty:
        return handover
    moved = {
        a.variable for a in assignments if any(isinstance(s, (RemapRows, Overlap)) for s in conversions_in(a.value))
    }
    tables: set[Variable] = {variable for variable in model.variables if variable.leaf == "embeddings"}
    kept = {assignment.variable for assignment in assignments} - moved
    if tables and tables.isdisjoint(kept):
        return None
    assert vocabulary.checker
    # Nothing says which lookup feeds the rows that were moved, so none may get other words.
    return replace(handover, loader=vocabulary.checker) if moved & tables or (moved and not tables) else handover
