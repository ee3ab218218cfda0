"""Where there are only names: pairing slots, averages and saved tables through what they belong to.

A slot's own name is not enough, because a rule for `fc/W` does not rename `fc/W/Adam`.
"""

import re
from collections import Counter
from collections.abc import Iterable

from sessinit.core import roles
from sessinit.core.live import Model, State, Variable
from sessinit.core.slots import SlotName, is_step, split_slot_name
from sessinit.core.stored import Entry, Listing
from sessinit.core.warnings import Warn
from sessinit.matching.pairing import NAME, PLACE, STATED, Handover, Pair, Pairing, Request

Stored = dict[Entry, dict[Entry, SlotName]]  # for each weight, its slots
_POWER = re.compile(r"(?:^|/)(beta[12]_power)(_\d+)?$")
_OF_AN_AVERAGE = ("biased", "local_step")  # what zero_debias keeps


def pair_training_state(request: Request, pairing: Pairing) -> None:
    slots = [variable for variable in request.model.variables if variable.follows]
    if not slots and not request.model.is_trained:
        return
    stored = _stored_slots(request.listing)
    _follow_their_weights(slots, stored, pairing)
    _pair_counters(request, pairing)
    _drop_other_optimizers(request, stored, pairing)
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
    _replace(pairing, found)


def _stored_slots(listing: Listing) -> Stored:
    """An entry that is named after another is its slot: a variable is no scope. A named optimizer's look so too."""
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
    """The scope before the weight's name may differ, if it names the same optimizer and tells no two slots apart."""
    alike = {entry: other.lead for entry, other in stored.items() if other.tail == name.tail}
    if same := [entry for entry, lead in alike.items() if lead == name.lead]:
        return same[0]
    if len(alike) == 1 and is_alone and name.tail:
        ((entry, lead),) = alike.items()
        return entry if roles.optimizer_named_in(lead) == roles.optimizer_named_in(name.lead) else None
    return None


def _pair_counters(request: Request, pairing: Pairing) -> None:
    """Adam's powers are numbered in the order in which the optimizers were made, which says nothing of whose they are.

    The source's only powers go with its moments. Of several, names count only if the model has as many.
    """
    live = [steps for steps in request.model.steps if not steps.optimizer and _power(steps.counters[0].name)]
    if not live:
        return
    stored: dict[str, list[Entry]] = {}
    for entry in request.listing.entries.values():
        if power := _power(entry.variable_name or entry.label):
            stored.setdefault(power, []).append(entry)
    counts = Counter(_power(steps.counters[0].name) for steps in live)
    pairs = {pair.variable: pair for pair in pairing.pairs}
    found: dict[Variable, Pair | None] = {}
    for (counter,), moments, _ in live:
        power = _power(counter.name)
        entries = stored.get(power, [])
        if not moments or (counter in pairs and pairs[counter].reason == STATED and not request.options.prefix):
            continue
        if len(entries) == 1 and counter not in pairs and all(moment in pairs for moment in moments):
            found[counter] = Pair(counter, entries[0], PLACE)
        elif len(entries) > 1 and len(entries) != counts[power]:
            found[counter] = None
    _replace(pairing, found)


def _power(name: str) -> str:
    found = _POWER.search(name)
    return found[1] if found else ""


def _replace(pairing: Pairing, found: dict[Variable, Pair | None]) -> None:
    pairing.pairs = [pair for pair in pairing.pairs if pair.variable not in found] + list(filter(None, found.values()))


def _drop_other_optimizers(request: Request, stored: Stored, pairing: Pairing) -> None:
    """To another kind of optimizer the same slots mean other things, and so does the same learning rate."""
    model = request.model
    weights = (pair for pair in pairing.pairs if pair.variable.role == roles.WEIGHT)
    if all(request.ignores(pair.variable) for pair in weights):
        return  # the user wants the state alone
    slots = [variable for variable in model.variables if variable.follows and variable.role == roles.OPTIMIZER]
    names = {slot: name for slot in slots if (name := split_slot_name(slot.name, (slot.follows[0].name,)))}
    averages = {name.tail for v in model.averages if (name := split_slot_name(v.name, (model.averages[v].name,)))}
    saved = [n for own in stored.values() for e, n in own.items() if e.role != roles.AVERAGE and n.tail not in averages]
    known = pairing.owners or {}  # a slot of another shape than its weight is only known by the model's
    saved += [names[pair.variable] for pair in pairing.pairs if pair.variable in names and pair.value not in known]
    now = _kinds(names.values(), any(_power(variable.name) for variable in model.variables))
    then = _kinds(saved, any(_power(entry.variable_name or entry.label) for entry in request.listing.entries.values()))
    if (set(now.values()) <= set(then.values()) and (now or not then)) or (not now and not model.is_trained):
        return
    stranded = {slot for slot, name in names.items() if now.get(name) not in (None, *then.values())}
    with_moments = {counter for steps in model.steps if steps.moments for counter in steps.counters}
    settings = {v for v in model.variables if v.role == roles.OPTIMIZER and not v.follows}
    settings.update(counter for steps in model.steps for counter in steps.counters)
    dropped = (stranded | (settings - with_moments)) & {pair.variable for pair in pairing.pairs}
    if dropped and not request.options.weights_only:
        _replace(pairing, dict.fromkeys(dropped))
        pairing.warnings.append(Warn.OTHER_OPTIMIZER(then=_shown(then), now=_shown(now)))


def _kinds(slots: Iterable[SlotName], has_powers: bool) -> dict[SlotName, str]:
    """The kind of optimizer of each slot. One with a name of its own is known by what it keeps."""
    kinds = {name: roles.optimizer_named_in(f"{name.lead}/{name.tail}") for name in slots}
    kinds = {name: kind for name, kind in kinds.items() if name.tail not in _OF_AN_AVERAGE}
    tails: dict[str, set[str]] = {}
    for name, kind in kinds.items():
        if not kind:
            tails.setdefault(_stem(name), set()).add(name.tail)
    powers = " and powers" if has_powers and "adam" not in kinds.values() else ""
    return {name: kind or f"slots {', '.join(sorted(tails[_stem(name)]))}{powers}" for name, kind in kinds.items()}


def _stem(name: SlotName) -> str:
    return re.sub(r"_\d+$", "", name.tail)


def _shown(kinds: dict[SlotName, str]) -> str:
    return " and ".join(sorted(set(kinds.values()))) or "one without slots"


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
