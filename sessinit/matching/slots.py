"""Where there are only names: pairing slots, averages and saved tables through what they belong to.

A slot's own name is not enough, because a rule for `fc/W` does not rename `fc/W/Adam`.
"""

from collections import Counter

from sessinit.conventions import state_names
from sessinit.conventions.slots import SlotName, is_step, split_slot_name
from sessinit.core import roles
from sessinit.core.entries import Entry
from sessinit.core.live import Model, State, Variable
from sessinit.core.stored import Listing
from sessinit.matching import optimizer_kinds
from sessinit.matching.pairing import NAME, PLACE, Handover, Pair, Pairing
from sessinit.matching.request import Request

Stored = dict[Entry, dict[Entry, SlotName]]  # for each weight, its slots


def pair_training_state(request: Request, pairing: Pairing) -> None:
    slots = [variable for variable in request.model.variables if variable.follows]
    if not slots and not request.model.is_trained:
        return
    stored = _stored_slots(request.listing)
    _follow_their_weights(slots, stored, pairing)
    optimizer_kinds.pair_powers(request, pairing)
    optimizer_kinds.drop_other_kinds(request, {e: name for own in stored.values() for e, name in own.items()}, pairing)
    if request.options.ema:
        _note_averages(request.model, pairing)


def _follow_their_weights(slots: list[Variable], stored: Stored, pairing: Pairing) -> None:
    pairing.owners = {slot: weight for weight, own in stored.items() for slot in own}
    _set_aside(stored, pairing)
    pairs = {pair.variable: pair for pair in reversed(pairing.pairs)}
    names = {slot: split_slot_name(slot.name, (slot.follows[0].name,)) for slot in slots}
    rivals = Counter((slot.follows, name.tail) for slot, name in names.items() if name)
    found: dict[Variable, Pair | None] = {}
    for slot in slots:
        if (weight := pairs.get(slot.follows[0])) is None:
            continue
        name, entries = names[slot], weight.value.entries
        own = [name and _counterpart(name, stored.get(e, {}), rivals[slot.follows, name.tail] == 1) for e in entries]
        if own and all(own):
            first, *others = filter(None, own)
            found[slot] = Pair(slot, first, PLACE, partners=tuple(others))
        elif slot in pairs and pairing.owners.get(pairs[slot].value.entries[0], entries[0]) not in entries:
            found[slot] = None  # the entry of that name belongs to another weight
    pairing.exchange(found)


def _stored_slots(listing: Listing) -> Stored:
    """The slots of each weight. An entry such as `w/m` counts too if it has the shape of `w`, which is no scope."""
    by_name = {entry.variable_name or entry.label: entry for entry in listing.entries.values()}
    weights = {name: entry for name, entry in by_name.items() if entry.role == roles.WEIGHT}
    stored: Stored = {}
    for name, entry in by_name.items():
        split = split_slot_name(name, weights)
        if not split:
            continue
        is_shaped_so = entry.shape == weights[split.weight].shape or is_step(split.tail)
        if entry.role != roles.WEIGHT or (split.tail and is_shaped_so):
            stored.setdefault(weights[split.weight], {})[entry] = split
    return stored


def _set_aside(stored: Stored, pairing: Pairing) -> None:
    """A slot to which the user's rule gave another ending goes by that name alone."""
    for own in stored.values():
        for entry, name in list(own.items()):
            if entry in pairing.names and not pairing.names[entry].after.endswith(name.tail):
                del own[entry]


def _counterpart(name: SlotName, stored: dict[Entry, SlotName], is_alone: bool) -> Entry | None:
    """The stored slot with this ending. Its leading scope may differ if that names the same kind of optimizer."""
    alike = {entry: other.lead for entry, other in stored.items() if other.tail == name.tail}
    if same := [entry for entry, lead in alike.items() if lead == name.lead]:
        return same[0]
    if len(alike) == 1 and is_alone and name.tail:
        ((entry, lead),) = alike.items()
        return entry if state_names.optimizer_named_in(lead) == state_names.optimizer_named_in(name.lead) else None
    return None


def _note_averages(model: Model, pairing: Pairing) -> None:
    """The graph shows whose an average is where its name does not."""
    values = {pair.variable: pair.value for pair in pairing.pairs}
    for average, weight in model.averages.items():
        its, stored = values.get(average), values.get(weight)
        if isinstance(its, Entry) and isinstance(stored, Entry) and its.role == roles.WEIGHT:
            pairing.averages.setdefault(stored, []).append(its)


def pair_saveables(request: Request, pairing: Pairing) -> None:
    """A session's tables. An iterator's position is wanted only by the run that saved it."""
    states = [v for v in request.model.variables if isinstance(v, State) and v.stored_as]
    if not states:
        return
    entries = request.listing.entries.values()
    by_name = {pairing.names[entry].after if entry in pairing.names else entry.label: entry for entry in entries}
    for state in states:
        is_wanted = state.role == roles.WEIGHT or request.options.resumes
        if state.loader and is_wanted and all(name in by_name for name in state.stored_as):
            held = {name: by_name[name] for name in state.stored_as}
            pairing.handovers.append(Handover(state.loader, held, (state,), NAME))
