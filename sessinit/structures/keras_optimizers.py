"""The optimizer in a Keras file, whose variables only their order identifies.

That order is: the step, the learning rate if it is a variable, any moving averages, and the slots.
"""

from collections import Counter
from collections.abc import Iterator, Sequence

from sessinit.conventions import state_names
from sessinit.conventions.layer_names import kind_of, split_counter
from sessinit.conventions.saved_layers import LAYER_LISTS
from sessinit.conventions.slots import INNER_OPTIMIZER
from sessinit.conventions.writers import KERAS_3
from sessinit.core.conversions import Fill
from sessinit.core.entries import Entry
from sessinit.core.live import Container, Layer, Optimizer, Style, Variable
from sessinit.core.stored import Listing, Saved, SavedOptimizer
from sessinit.core.value import convert
from sessinit.core.warnings import Warn
from sessinit.matching.pairing import ORDER, PLACE, Pair, Pairing
from sessinit.matching.request import Request
from sessinit.matching.walk import BranchMatch
from sessinit.structures.optimizers import kind_of_optimizer


def pair_optimizers(request: Request, matches: list[BranchMatch], pairing: Pairing) -> None:
    for saved, live, _ in matches:
        if isinstance(saved.origin, SavedOptimizer) and isinstance(live.origin, Optimizer):
            for stored, optimizer in _with_inner_ones(saved.origin, live.origin, pairing):
                _pair(stored, optimizer, request.listing, pairing)
        elif isinstance(saved.origin, Saved) and isinstance(live.origin, Layer):
            for stored, optimizer in _in_containers(saved.origin, live.origin):
                _pair(stored, optimizer, request.listing, pairing)
    saved_model, live_model = matches[0].saved.origin, matches[0].live.origin
    if request.options.ema and isinstance(saved_model, Saved) and isinstance(live_model, Layer):
        _find_averages(saved_model, live_model, request.listing, pairing)


def _optimizers_in(container: object) -> list[Optimizer]:
    items = container.children.values() if isinstance(container, Container) else ()
    return [item for item in items if isinstance(item, Optimizer)]


def _in_containers(saved: Saved, layer: Layer) -> Iterator[tuple[SavedOptimizer, Optimizer]]:
    """Keras saves those in a list or a dict by their class and a counter."""
    for label, container in saved.objects():
        stored = {(kind_of(split_counter(key)[0]), split_counter(key)[1]): node for key, node in container.objects()}
        counts: Counter[str] = Counter()
        for optimizer in _optimizers_in(layer.children.get(label)):
            kind = kind_of(optimizer.cls.__name__)
            if isinstance(found := stored.get((kind, counts[kind])), SavedOptimizer):
                yield found, optimizer
            counts[kind] += 1


def _with_inner_ones(
    saved: SavedOptimizer, live: Optimizer, pairing: Pairing
) -> list[tuple[SavedOptimizer, Optimizer]]:
    """A MultiOptimizer lists its own variables, and then those of each optimizer within it."""
    if "_inner_optimizers" not in live.children and "_optimizer_map" not in live.children:
        return [(saved, live)]
    optimizers = [live, *_optimizers_in(live.children.get("_inner_optimizers"))]
    if [entry.shape for entry in saved.loose] != [v.sizes for optimizer in optimizers for v in optimizer.ordered]:
        pairing.waiting.update({live: saved.loose} if live.unbuilt else {})
        return []
    entries, parts = iter(saved.loose), []
    for optimizer in optimizers:
        has_rate = any(v is optimizer.children.get("_learning_rate") for v in optimizer.ordered)
        parts.append((SavedOptimizer(loose=[next(entries) for _ in optimizer.ordered], holds_rate=has_rate), optimizer))
    return parts


def _pair(saved: SavedOptimizer, live: Optimizer, listing: Listing, pairing: Pairing) -> None:
    if not saved.loose or not live.ordered:
        return
    then, now = state_names.optimizer_named_in(saved.name), kind_of_optimizer(live)
    if then and now and then != now:
        pairing.warnings.append(Warn.OTHER_OPTIMIZER(then=then, now=now))
        return
    slots, stored = _pair_step_and_rate(saved, live, pairing)
    if live.unbuilt and not slots:
        pairing.waiting.update({live: stored} if stored else {})
    elif [entry.shape for entry in stored] != [variable.sizes for variable in slots]:
        if stored:
            pairing.warnings.append(Warn.SLOTS_MISFIT(saved=len(stored), live=len(slots)))
    elif not _in_saved_order(live, listing, pairing):
        pairing.warnings.append(Warn.SLOTS_MOVED())
    else:
        pairing.pairs += [Pair(variable, entry, ORDER) for variable, entry in zip(slots, stored, strict=True)]


def _pair_step_and_rate(saved: SavedOptimizer, live: Optimizer, pairing: Pairing) -> tuple[list[Variable], list[Entry]]:
    """Returns what is left on each side, which are the slots."""
    rate = next((v for label, v in live.children.items() if label.lstrip("_") == "learning_rate"), None)
    step, *slots = (variable for variable in live.ordered if variable is not rate)
    stored_rate, stored = _rate_and_slots(saved)
    if rate is None and slots and len(saved.loose) == 1 + len(slots):  # what looked like a rate is a scalar's slot
        stored = saved.loose[1:]
    pairing.pairs.append(Pair(step, saved.loose[0], PLACE))
    if isinstance(rate, Variable) and stored_rate:
        pairing.pairs.append(Pair(rate, stored_rate, PLACE))
    elif isinstance(rate, Variable) and saved.rate is not None:
        pairing.pairs.append(Pair(rate, convert(Fill(saved.rate, (), rate.dtype, "from the file's config")), PLACE))
    return slots, stored


def _rate_and_slots(saved: SavedOptimizer) -> tuple[Entry | None, list[Entry]]:
    return (saved.loose[1], saved.loose[2:]) if saved.holds_rate else (None, saved.loose[1:])


def _in_saved_order(live: Optimizer, listing: Listing, pairing: Pairing) -> bool:
    owners = dict.fromkeys(slot.owners[0] for slot in live.slots if len(slot.owners) == 1)
    entry_of = _entries_of(pairing)
    return _is_ascending([entry_of[owner] for owner in owners if owner in entry_of], listing)


def _entries_of(pairing: Pairing) -> dict[Variable, Entry]:
    return {pair.variable: pair.value.entries[0] for pair in pairing.pairs if pair.value.entries}


def _is_ascending(weights: Sequence[Entry], listing: Listing) -> bool:
    """Whether the weights stand as they did in the saved model, as far as the file shows that order."""
    place = {entry: index for index, entry in enumerate(listing.entries.values())}
    rows: dict[object, list[object]] = {}
    for entry in weights:
        if entry.variable_name:  # a legacy file lists its layers in order
            rows.setdefault(entry.shape, []).append(place[entry])
        else:
            parts = entry.name.split("/")
            listed = [index for index in range(1, len(parts) - 1) if parts[index - 1] in LAYER_LISTS]
            stems = tuple(split_counter(part)[0] if index in listed else part for index, part in enumerate(parts))
            rows.setdefault(stems, []).append([split_counter(parts[index])[1] for index in listed])
    return all(row == sorted(row) for row in rows.values())  # type: ignore[type-var]


def _find_averages(saved_model: Saved, model: Layer, listing: Listing, pairing: Pairing) -> None:
    saved = saved_model.children.get("optimizer")
    saved = saved.children.get(INNER_OPTIMIZER, saved) if isinstance(saved, Saved) else None
    if not isinstance(saved, SavedOptimizer) or saved.has_averages is False or not saved.loose:
        return
    stored, entry_of = _rate_and_slots(saved)[1], _entries_of(pairing)
    everything = list(dict.fromkeys(_weights_in_order(model, listing.written_by == KERAS_3)))
    pairing.may_hold_averages = bool(stored)
    weights = {v: entry_of[v] for v in everything if v in entry_of and "moving_" not in v.leaf}
    whole = list(weights.values())
    # The saved model may have had frozen layers: those of this one, or its first few.
    trained = [
        whole,
        [entry for v, entry in weights.items() if v.trainable],
        *(whole[n:] for n in range(1, len(whole))),
    ]
    for some in trained:
        if some and _begins_with_averages(stored, some, some is whole) and _is_ascending(some, listing):
            pairing.possible_averages.append({w: [average] for w, average in zip(some, stored, strict=False)})
            if some is whole and saved.has_averages and saved.trains_all:
                pairing.averages = pairing.possible_averages.pop()
                return


def _weights_in_order(layer: Layer, by_keras_3: bool) -> Iterator[Variable]:
    inner = [variable for member in layer.layers for variable in _weights_in_order(member, by_keras_3)]
    yield from (*layer.own, *inner) if by_keras_3 or layer.style is Style.LAYER else (*inner, *layer.own)


def _begins_with_averages(stored: list[Entry], weights: list[Entry], are_all: bool) -> bool:
    """Averages come first. Unless every weight has one, only a known layout of the slots shows where they end."""
    if len(stored) < len(weights) or any(a.shape != b.shape for a, b in zip(stored, weights, strict=False)):
        return False
    once, rest = [entry.shape for entry in weights], [entry.shape for entry in stored[len(weights) :] if entry.shape]
    once = [shape for shape in once if shape]
    twice = [shape for shape in once for _ in range(2)]
    return are_all or rest in ([], once, twice, once * 2, twice + once, once + twice, once * 3)
