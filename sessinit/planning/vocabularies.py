"""Pairing the vocabularies of lookup layers, which say whose each row of an embedding is.

These layers have no weights, so the matchers may pass them by, and a config holds words that no tensor does.
"""

import contextlib
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sessinit.conventions.layer_names import automatic_kind, split_counter
from sessinit.core.errors import SessInitError
from sessinit.core.live import Loader, Model, Variable, Vocabulary
from sessinit.core.stored import SavedVocabulary
from sessinit.core.value import conversions_in
from sessinit.matching.pairing import NAME, ORDER, Handover, Pairing
from sessinit.matching.request import Request
from sessinit.planning.plan import Plan


def pair_the_rest(request: Request, pairing: Pairing) -> None:
    """Hand over the vocabularies that the matcher has not: by name, and then in order within each kind of layer."""
    if not request.listing.vocabularies:
        return
    stored, live = _unpaired(request, pairing)
    for saved in stored[:]:
        named = [v for v in live if v.user.name == saved.layer and not automatic_kind(saved.layer, (saved.kind,))]
        if len(named) == 1 == sum(other.layer == saved.layer for other in stored):
            _hand_over(saved, named[0], NAME, pairing)
            stored.remove(saved)
            live.remove(named[0])
    for kind in dict.fromkeys(saved.kind for saved in stored):
        _pair_in_order(
            [s for s in stored if s.kind == kind], [v for v in live if v.user.kind == kind], request, pairing
        )


def _unpaired(request: Request, pairing: Pairing) -> tuple[list[SavedVocabulary], list[Vocabulary]]:
    used = {entry for handover in pairing.handovers for entry in handover.entries.values()}
    done = {variable for handover in pairing.handovers for variable in handover.variables}
    stored = [v for v in request.listing.vocabularies if used.isdisjoint((*v.entries.values(), *v.copies))]
    live = [v for v in request.model.variables if isinstance(v, Vocabulary) and v not in done]
    return stored, [v for v in live if any(name.startswith(request.options.prefix_with_slash) for name in v.aliases())]


def _pair_in_order(stored: list[SavedVocabulary], live: list[Vocabulary], request: Request, pairing: Pairing) -> None:
    """Where order is in doubt, no layer gets other words. It must show that it has the stored ones already."""
    if len(stored) == len(live):
        old = sorted(stored, key=lambda saved: split_counter(saved.layer)[1])
        new = sorted(live, key=lambda vocabulary: split_counter(vocabulary.user.name)[1])
        is_clear = [new[old.index(saved)] for saved in stored] == live  # by creation as by place
        for saved, vocabulary in zip(stored, live, strict=True):
            is_renamed = bool(saved.layer) and not automatic_kind(vocabulary.user.name, (saved.kind,))
            may_change = is_clear and (vocabulary.is_empty or not is_renamed)
            _hand_over(saved, vocabulary, ORDER, pairing, may_change)
    elif wanted := [vocabulary for vocabulary in live if not request.ignores(vocabulary)]:
        groups = [([s], wanted) for s in stored] if len(stored) < len(wanted) else [(stored, [v]) for v in wanted]
        for some_stored, some_live in groups:
            entries = {f"{n}:{key}": entry for n, s in enumerate(some_stored) for key, entry in s.entries.items()}
            checker = _AnyAgrees(len(some_stored), [v.checker for v in some_live if v.checker])
            pairing.handovers.append(Handover(checker, entries, tuple(some_live), ORDER))


class _AnyAgrees(NamedTuple):
    """Accepts several stored vocabularies for several layers, if one of the layers has one of them."""

    stored: int
    checkers: list[Loader]

    def load(self, values: Mapping[str, np.ndarray], spare: Sequence[Variable], trial: bool) -> None:
        for number, checker in itertools.product(range(self.stored), self.checkers):
            own = {key.partition(":")[2]: value for key, value in values.items() if key.startswith(f"{number}:")}
            with contextlib.suppress(SessInitError):
                return checker.load(own, spare, trial)
        raise SessInitError(
            "the source has another number of vocabularies, and no name or equal words show whose they are. "
            "Give the layers the same names on both sides"
        )


def _hand_over(
    saved: SavedVocabulary, live: Vocabulary, reason: str, pairing: Pairing, may_change: bool = True
) -> None:
    loader = live.loader if may_change else live.checker
    assert loader
    pairing.handovers.append(Handover(loader, saved.entries, (live,), reason))


def consistent_with_embeddings(plan: Plan, model: Model) -> Plan:
    """Leave a lookup's words alone if no embedding gets the stored rows, and otherwise make them required."""
    if not any(map(_lookup_of, plan.handovers)):
        return plan
    moved = {a.variable for a in plan.assignments if any(step.keeps_values for step in conversions_in(a.value))}
    tables = {variable for variable in model.variables if variable.leaf == "embeddings"}
    changed = (tables - plan.filled()) | (tables & moved)
    # Nothing says which lookup feeds which embedding, unless the user has left some lookups alone.
    is_stated = any(isinstance(variable, Vocabulary) for variable in plan.left_alone)
    handovers, left_alone = [], dict(plan.left_alone)
    for handover in plan.handovers:
        if not (lookup := _lookup_of(handover)):
            handovers.append(handover)
            continue
        feeds_a_table = lookup.gives_indices and bool(tables)
        if feeds_a_table and changed == tables and not lookup.is_empty:
            left_alone.update(dict.fromkeys(handover.variables, "no embedding gets the stored rows as they are"))
        else:
            in_doubt = bool(changed if feeds_a_table else moved - tables) and not is_stated
            handovers.append(_required(handover, lookup, in_doubt))
    return replace(plan, handovers=tuple(handovers), left_alone=left_alone)


def _lookup_of(handover: Handover) -> Vocabulary | None:
    first = next(iter(handover.variables), None)
    return first if isinstance(first, Vocabulary) else None


def _required(handover: Handover, lookup: Vocabulary, in_doubt: bool) -> Handover:
    """The rows are wrong without their words. In doubt, a lookup that has words must have the stored ones already."""
    if in_doubt and not lookup.is_empty and handover.loader is lookup.loader and lookup.checker:
        handover = replace(handover, loader=lookup.checker)
    return replace(handover, skippable=False)
