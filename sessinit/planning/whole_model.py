"""The faults that only the finished model and the whole plan show: nothing matches, nothing is built, no averages."""

import re
from dataclasses import replace

from sessinit.conventions import state_names, writers
from sessinit.core import roles
from sessinit.core.conversions import Average
from sessinit.core.entries import Entry
from sessinit.core.errors import some
from sessinit.core.faults import Fault, Kind
from sessinit.core.live import Model, Variable
from sessinit.core.stored import Listing
from sessinit.core.text import natural_key
from sessinit.core.value import conversions_in
from sessinit.matching.pairing import Pairing
from sessinit.matching.patterns import ScopePatterns
from sessinit.matching.request import Request
from sessinit.planning.exemptions import Exemptions
from sessinit.planning.plan import Plan
from sessinit.planning.shifts import shifted_indices

_BY_POSITION = (
    "If they are the get_weights() of this very architecture, load them in order: "
    "model.set_weights(list(load_checkpoint_vars(path).values()))."
)
_NAME_THEM = (
    "Nothing shows that Keras listed them for this model. Name them with rename= and state their layout=, or use {}."
)


def checked(plan: Plan, request: Request, pairing: Pairing, exemptions: Exemptions) -> Plan:
    model = request.model
    unbuilt, idle = _unbuilt_and_idle(request, exemptions)
    plan = replace(plan, idle_patterns=plan.idle_patterns | idle)
    plan = plan.with_faults(exemptions.crossed())
    unused = [entry for entry in plan.unused if entry.role == roles.WEIGHT]
    if not model.variables or (unused and not model.weights()) or (unbuilt and (unused or pairing.doubts)):
        return replace(plan, faults=(_not_built(model, unbuilt),))
    if unbuilt:
        plan = replace(plan, notes=(*plan.notes, f"Not built, so nothing is loaded into: {some(unbuilt)}."))
    may_give_nothing = request.options.mapping is not None and request.options.mapping.is_part
    if plan.faults or may_give_nothing:
        return plan
    return plan.with_faults(_no_match(plan, model, pairing, unused, exemptions) or shifted_indices(plan, request))


def _unbuilt_and_idle(request: Request, exemptions: Exemptions) -> tuple[list[str], set[tuple[str, str]]]:
    """The wanted layers that are not built, and the patterns that hit nothing, not even such a layer."""
    only, unbuilt = ScopePatterns(request.options.only), {}
    idle_ignore, idle_only = set(request.ignore.all) - exemptions.hit, exemptions.idle_in_only()
    for layer, its_names in request.model.unbuilt.items():
        names = [name.text or layer.name for name in its_names]
        scopes = [*names, *(f"{name}/" for name in names)]
        excused, taken = request.ignore.matching(scopes), only.matching(scopes)
        idle_ignore.difference_update(excused)
        idle_only.difference_update(taken)
        unbuilt[names[0]] = not excused and (bool(taken) or not request.only)
    idle = {("ignore", pattern) for pattern in idle_ignore} | {("only", pattern) for pattern in idle_only}
    return [name for name, is_wanted in unbuilt.items() if is_wanted], idle


def with_averages_required(plan: Plan, request: Request, pairing: Pairing) -> Plan:
    may_come = request.partial and bool(request.listing.averages)
    if request.options.ema and not plan.faults and not may_come and _takes_plain_weights(plan):
        return plan.with_faults([_without_averages(request.listing, pairing.may_hold_averages)])
    return plan


def _takes_plain_weights(plan: Plan) -> bool:
    """Whether it fills weights, and none from an average. Some have none by design, such as a batch norm's mean."""
    for assignment in plan.assignments:
        is_lone_shadow = any(state_names.shadowed(entry.label) for entry in assignment.value.entries)
        if Average() in conversions_in(assignment.value) or (
            is_lone_shadow and not state_names.shadowed(assignment.variable.name)
        ):
            return False
    return any(variable.role == roles.WEIGHT for variable in plan.filled())


def _without_averages(listing: Listing, may_hold_some: bool) -> Fault:
    if listing.averages:
        cause = "ema=True, but its moving averages are of none of the weights that are loaded"
    elif may_hold_some or any(map(state_names.mentions_an_average, listing.entries)):
        cause = "ema=True, but nothing shows which of its tensors average which weight"
    else:
        cause = "ema=True, but it holds no moving averages under the usual names"
    return Fault(Kind.OPTION, cause, "Leave out ema= for the plain weights, or take the averages with rename=.")


def is_positional(entries: list[Entry]) -> bool:
    return bool(entries) and all(re.fullmatch(r"(arr_\d+/|arr_)?\d+", entry.label) for entry in entries)


def _may_be_get_weights(listing: Listing, model: Model) -> bool:
    """Whether these arrays have the model's shapes in its order, and those could not be PyTorch's too."""
    entries, variables = listing.weights(), [variable for variable in model.weights() if variable.is_tensor]
    labels = [entry.label for entry in entries]
    is_foreign = writers.may_have_another_layout(listing)
    fits = [entry.shape for entry in entries] == [variable.sizes for variable in variables]
    shows_layout = any("kernel" in v.leaf and v.sizes != v.sizes[::-1] for v in variables)
    is_in_order = labels == sorted(labels, key=natural_key)
    return bool(model.layer_kinds) and fits and shows_layout and not is_foreign and is_in_order


def _not_built(model: Model, unbuilt: list[str]) -> Fault:
    what = f"is not fully built: {some(unbuilt)} made no variables yet" if unbuilt else "has no weights"
    remedy = (
        "Build it first (call it once on a batch), or load inside `with init.deferred(model):`, which fills "
        "variables as they are created."
    )
    if model.variables and not model.weights():
        remedy += " To load counters alone, ignore= the stored weights."
    return Fault(Kind.MODEL, f"the model {what}", remedy)


def _no_match(plan: Plan, model: Model, pairing: Pairing, unused: list[Entry], exemptions: Exemptions) -> list[Fault]:
    wanted = [variable for variable in model.weights() if variable not in plan.left_alone and not variable.optional]
    matched = bool(pairing.pairs or pairing.handovers or pairing.doubts)
    is_asked = (plan.options.only or plan.options.only_variables) and (wanted or exemptions.takes_as_stored(unused))
    if is_asked and not plan.filled() and not plan.skipped:
        matched = False  # what matches lies outside
    if matched and not (unused and wanted and not pairing.weights() and not pairing.doubts):
        return []
    if is_positional(unused):
        return [_positions_only(plan.listing, model)]
    return [_no_names_match(plan, unused, wanted or model.variables, matched)]


def _positions_only(listing: Listing, model: Model) -> Fault:
    cause = "its arrays have positions (arr_0, arr_1, ...) in place of names, so nothing shows whose they are"
    return Fault(Kind.NO_MATCH, cause, _BY_POSITION if _may_be_get_weights(listing, model) else _NAME_THEM)


def _no_names_match(plan: Plan, unused: list[Entry], wanted: list[Variable], state_matches: bool) -> Fault:
    what = "only counters and training state match, and none of its weights" if state_matches else "nothing matches"
    stored = some((entry.shown() for entry in unused or plan.listing.entries.values()), 3) or "nothing"
    cause = f"{what}. It has {stored}; the model has {some((variable.shown for variable in wanted), 3)}"
    remedy = "Check the path, or bring the names together with prefix= or rename=."
    if len(plan.prefixes) > 1:
        remedy = f'It fits each of the parts {some(plan.prefixes)}. Choose with prefix="{plan.prefixes[0]}".'
    return Fault(Kind.NO_MATCH, cause, remedy)
