"""Telling training state from weights, and whose it is, where no optimizer object says: in a session or a dict."""

from collections.abc import Mapping

from sessinit.conventions import state_names
from sessinit.conventions.slots import is_step, split_slot_name
from sessinit.core import roles
from sessinit.core.live import Model, Steps, Variable


def describe(model: Model, variables: list[Variable], in_graph: bool = False) -> None:
    """Give these of the model's variables their roles by name, and each slot and average its weight."""
    found = state_names.roles_by_name(
        state_names.Named(variable.name, variable.shape, variable.dtype) for variable in variables
    )
    if not found:
        return
    for variable in variables:
        if variable.role == roles.WEIGHT and not _is_trained(variable, in_graph):
            variable.role = found.get(variable.name, roles.WEIGHT)
    weights = {variable.name: variable for variable in variables if variable.role == roles.WEIGHT}
    for variable in variables:
        if not variable.follows and variable.role in (roles.OPTIMIZER, roles.AVERAGE):
            variable.follows = _weight_of(variable, weights)
        if variable.follows and variable.role == roles.AVERAGE:
            model.averages[variable] = variable.follows[0]


def _is_trained(variable: Variable, in_graph: bool) -> bool:
    """Whether its `trainable` flag marks a weight. The flag is on by default, so on most scalars it says little."""
    return variable.trainable and (variable.shape != () or (in_graph and "int" not in variable.dtype))


def _weight_of(slot: Variable, weights: Mapping[str, Variable]) -> tuple[Variable, ...]:
    if slot.role == roles.AVERAGE:
        name = state_names.averaged_name(slot.name, weights)
    else:
        name = None if is_step(slot.leaf) or not (split := split_slot_name(slot.name, weights)) else split.weight
    return (weights[name],) if name else ()


def steps_by_name(variables: list[Variable]) -> list[Steps]:
    """Each optimizer's counter, with the slots in its scope, or else with those of its kind of optimizer."""
    slots = [variable for variable in variables if variable.role == roles.OPTIMIZER and variable.follows]
    found = []
    for variable in variables:
        scope, _, leaf = variable.name.rpartition("/")
        if variable.role not in (roles.OPTIMIZER, roles.COUNTER) or not is_step(leaf) or variable.follows:
            continue
        kind = "adam" if "_power" in leaf else state_names.optimizer_named_in(variable.name)
        if kind:
            named = ((slot, state_names.optimizer_named_in(slot.name)) for slot in slots)
            # Adam's relatives have powers too, and a slot of a named optimizer could be of any kind.
            moments = [slot for slot, its in named if kind in its or not its]
        else:
            moments = slots
        within = [slot for slot in moments if slot.name.startswith(f"{scope}/{slot.follows[0].name}/")]
        if kind or within:
            found.append(Steps([variable], within if within and "_power" not in leaf else moments))
    return found
