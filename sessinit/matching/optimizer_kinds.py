"""Where there are only names: whose an optimizer's powers are, and whether it is of the kind that was saved."""

from collections import Counter
from collections.abc import Iterable

from sessinit.conventions import state_names
from sessinit.conventions.layer_names import split_counter
from sessinit.conventions.slots import DEBIASING_SLOTS, SlotName, power_in, split_slot_name
from sessinit.core import roles
from sessinit.core.entries import Entry
from sessinit.core.live import Model, Variable
from sessinit.core.warnings import Warn
from sessinit.matching.pairing import PLACE, STATED, Pair, Pairing
from sessinit.matching.request import Request

Kinds = dict[SlotName, str]


def _stored_powers(request: Request) -> dict[str, list[Entry]]:
    found: dict[str, list[Entry]] = {}
    for entry in request.listing.entries.values():
        if power := power_in(entry.variable_name or entry.label):
            found.setdefault(power, []).append(entry)
    return found


def pair_powers(request: Request, pairing: Pairing) -> None:
    """Adam's powers are numbered in the order in which the optimizers were made, which says nothing of whose they are.

    The source's only powers go with its moments. Of several, names count only if the model has as many.
    """
    live = [steps for steps in request.model.steps if not steps.optimizer and power_in(steps.counters[0].name)]
    if not live:
        return
    stored, counts = _stored_powers(request), Counter(power_in(steps.counters[0].name) for steps in live)
    pairs = {pair.variable: pair for pair in pairing.pairs}
    found: dict[Variable, Pair | None] = {}
    for (counter,), moments, _ in live:
        entries = stored.get(power_in(counter.name), [])
        if not moments or (counter in pairs and pairs[counter].reason == STATED and not request.options.prefix):
            continue
        if len(entries) == 1 and counter not in pairs and pairs.keys() >= set(moments):
            found[counter] = Pair(counter, entries[0], PLACE)
        elif len(entries) not in (1, counts[power_in(counter.name)]):
            found[counter] = None
    pairing.exchange(found)


def drop_other_kinds(request: Request, stored: dict[Entry, SlotName], pairing: Pairing) -> None:
    """To another kind of optimizer the same slots mean other things, and so does the same learning rate."""
    model = request.model
    if request.options.weights_only or all(map(request.ignores, pairing.weights())):
        return  # none of the state is wanted, or nothing else
    names = _slot_names(model, roles.OPTIMIZER)
    now = _kinds(names.values(), any(power_in(variable.name) for variable in model.variables))
    then = _kinds(_saved_slots(model, stored, names, pairing), bool(_stored_powers(request)))
    if not _is_another(now, then, model):
        return
    stranded = {slot for slot, name in names.items() if now.get(name) not in (None, *then.values())}
    if dropped := (stranded | _settings(model)) & {pair.variable for pair in pairing.pairs}:
        pairing.exchange(dict.fromkeys(dropped))
        pairing.warnings.append(Warn.OTHER_OPTIMIZER(then=_shown(then), now=_shown(now)))


def _slot_names(model: Model, role: str) -> dict[Variable, SlotName]:
    slots = (variable for variable in model.variables if variable.follows and variable.role == role)
    return {slot: name for slot in slots if (name := split_slot_name(slot.name, (slot.follows[0].name,)))}


def _saved_slots(
    model: Model, stored: dict[Entry, SlotName], names: dict[Variable, SlotName], pairing: Pairing
) -> list[SlotName]:
    averages = {name.tail for name in _slot_names(model, roles.AVERAGE).values()}
    saved = [name for entry, name in stored.items() if entry.role != roles.AVERAGE and name.tail not in averages]
    # A slot of another shape than its weight is only known by the model's.
    return saved + [names[p.variable] for p in pairing.pairs if p.variable in names and p.value not in stored]


def _is_another(now: Kinds, then: Kinds, model: Model) -> bool:
    return not set(now.values()) <= set(then.values()) if now else bool(then) and model.is_trained


def _settings(model: Model) -> set[Variable]:
    """The state that belongs to no weight, such as a learning rate. A counter with moments follows those."""
    found = {variable for variable in model.variables if variable.role == roles.OPTIMIZER and not variable.follows}
    for counters, moments, _ in model.steps:
        found = found.difference(counters) if moments else found.union(counters)
    return found


def _kinds(slots: Iterable[SlotName], has_powers: bool) -> Kinds:
    """The kind of optimizer of each slot. One with a name of its own is known by what it keeps."""
    own = (name for name in slots if name.tail not in DEBIASING_SLOTS)
    kinds = {name: state_names.optimizer_named_in(f"{name.lead}/{name.tail}") for name in own}
    tails: dict[str, set[str]] = {}
    for name, kind in kinds.items():
        if not kind:
            tails.setdefault(_stem(name), set()).add(name.tail)
    powers = " and powers" if has_powers and "adam" not in kinds.values() else ""
    return {name: kind or f"slots {', '.join(sorted(tails[_stem(name)]))}{powers}" for name, kind in kinds.items()}


def _stem(name: SlotName) -> str:
    return split_counter(name.tail)[0]


def _shown(kinds: Kinds) -> str:
    return " and ".join(sorted(set(kinds.values()))) or "one without slots"
