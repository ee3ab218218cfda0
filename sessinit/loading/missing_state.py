"""State that a source does not hold, and what a resume must not leave unfilled."""

from collections.abc import Collection, Set

from sessinit.conventions.saved_layers import follows_a_schedule, is_saved_merged, vocabulary_tables
from sessinit.core import roles
from sessinit.core.faults import Fault, Kind
from sessinit.core.live import ASSETS, Layer, Model, Variable, Vocabulary
from sessinit.core.warnings import Warn, WarningText
from sessinit.planning.plan import Plan
from sessinit.report.name_lists import folded

_AS_SAVED = (
    "Build and compile the model as it was saved, or load the weights alone with SmartInit. For a job with several "
    "phases, use run.fit."
)


def warnings(plans: Collection[Plan], without_value: list[Variable], loaded: Set[int]) -> list[WarningText]:
    """`loaded`: the identities of the variables that have got a value."""
    left_alone = {variable for plan in plans for variable in plan.left_alone}
    unloaded = [variable for variable in without_value if variable not in left_alone]
    found = []
    if layers := [v.layer.name for v in unloaded if v.layer and _lacks_assets(v.layer, v, loaded)]:
        found.append(Warn.NO_ASSETS(layers=folded(layers)))
    state = [v.name for v in unloaded if v.role == roles.OPTIMIZER and not follows_a_schedule(v)]
    for plan in plans:
        if plan.options.resumes and state:
            found.append(Warn.STATE_ABSENT(path=plan.listing.path, names=folded(state)))
    return found


def _lacks_assets(layer: Layer, variable: Variable, loaded: Set[int]) -> bool:
    if layer.children.get(ASSETS) is not variable or (isinstance(variable, Vocabulary) and variable.is_given):
        return False
    return not any(table.identity in loaded for table in vocabulary_tables(layer))


def unresumed(plan: Plan, model: Model, without_value: list[Variable], step: int | None, final: bool) -> list[Fault]:
    """A resume fills every weight, slot and step, and has a place for all that the save holds of the model."""
    if not plan.options.resumes or plan.faults:
        return []
    path, unloaded = plan.listing.path, [variable for variable in without_value if not variable.optional]
    wanted = (v for v in unloaded if v.role == roles.WEIGHT and v not in plan.left_alone)
    weights = [variable.shown for variable in wanted if not is_saved_merged(variable)]
    if final and weights:
        cause = f"{path} lacks {folded(weights)}: its save was interrupted, or it is of another model"
        return [Fault(Kind.UNFILLED, cause, "Move that file away, or load what it has with SmartInit.")]
    needed = _optimizer_state(model, final)
    if step != 0 and (state := [variable.shown for variable in unloaded if variable in needed]):
        cause = (
            f"{path} has no value that fits {folded(state)}: it was saved without its optimizer or with another, or "
            "other layers were trainable, or they stood in another order"
        )
        return [Fault(Kind.UNFILLED, cause, _AS_SAVED)]
    if final and (homeless := _not_made_yet(plan, model)):
        cause = f"{path} holds {folded(homeless)}, for which the model has no variable yet"
        return [Fault(Kind.UNFILLED, cause, "Use each of its parts once before the load, so that they exist.")]
    return []


def _optimizer_state(model: Model, final: bool) -> set[Variable]:
    """The moments and steps that a resume must fill."""
    needed: set[Variable] = set()
    for counters, moments, optimizer in model.steps:
        if any(is_saved_merged(weight) for slot in moments for weight in slot.follows):
            continue  # those weights begin again, and their optimizer with them
        needed.update(moments)
        # A loss scale may be new. It starts afresh, and finds its level within a few steps.
        if final and not (optimizer and optimizer.wraps_another):
            needed.update(counters)
    return needed


def _not_made_yet(plan: Plan, model: Model) -> list[str]:
    """Stored weights that lie within an object which the target has too."""
    homes = model.root.children if model.root and model.is_bundle else {}
    return [e.label for e in plan.unused if e.role == roles.WEIGHT and e.label.partition("/")[0] in homes]
