"""State beside the weights that a source does not hold."""

from collections.abc import Collection, Set

from sessinit.core import roles
from sessinit.core.faults import Fault, Kind
from sessinit.core.live import ASSETS, Layer, Model, State, Variable, Vocabulary
from sessinit.core.warnings import Warn, WarningText
from sessinit.matching.plan import Plan
from sessinit.report.folding import folded


def warnings(plans: Collection[Plan], model: Model, loaded: Set[int]) -> list[WarningText]:
    """`loaded`: the identities of the variables that have got a value."""
    left_alone = {variable for plan in plans for variable in plan.left_alone}
    unloaded = [v for v in model.variables if v.identity not in loaded and v not in left_alone] if plans else []
    found = []
    if layers := [v.layer.name for v in unloaded if v.layer and _lacks_assets(v.layer, v, loaded)]:
        found.append(Warn.NO_ASSETS(layers=folded(layers)))
    for plan in plans:
        if plan.options.resumes and (state := [v.name for v in unloaded if _is_resumable(v)]):
            found.append(Warn.STATE_ABSENT(path=plan.listing.path, names=folded(state)))
    return found


def _lacks_assets(layer: Layer, variable: Variable, loaded: Set[int]) -> bool:
    """A Keras 2 checkpoint holds a vocabulary as the layer's table."""
    if layer.children.get(ASSETS) is not variable or (isinstance(variable, Vocabulary) and variable.is_given):
        return False
    tables = (child for label, child in layer.children.items() if isinstance(child, State) and "count" not in label)
    return not any(table.identity in loaded for table in tables)


def _is_resumable(variable: Variable) -> bool:
    is_derived = variable.name.endswith("_current_learning_rate")  # tf_keras sets it from the schedule at each step
    return (variable.role == roles.OPTIMIZER and not is_derived) or variable.leaf == "seed_generator_state"


def half_filled(plan: Plan, missing: list[Variable]) -> list[Fault]:
    if not plan.options.needs_every_weight or not missing or plan.faults:
        return []
    cause = (
        f"{plan.listing.path} lacks {folded(variable.shown for variable in missing)}: "
        "its save was interrupted, or it is of another model"
    )
    return [Fault(Kind.UNFILLED, cause, "Move that file away, or load what it has with SmartInit.")]
