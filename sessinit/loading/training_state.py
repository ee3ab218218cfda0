"""Keeping an optimizer's state whole over a chain: slots go with their weight, and the step goes with the slots."""

from dataclasses import replace

from sessinit.core import roles
from sessinit.core.live import Model, Steps, Variable
from sessinit.loading.match import Plans
from sessinit.planning.plan import Plan

_OVERRIDDEN = "a later source sets its weight"
_WITHOUT_MOMENTS = "some of its optimizer's moments start afresh, or are of another source"


def kept_whole(plans: Plans, model: Model, partial: bool) -> Plans:
    """The plans without the state that would not fit what else is loaded. `partial`: the model is still being built."""
    if not model.steps and not any(variable.follows for variable in model.variables):
        return plans
    last = _last_positions(plans)
    for position, plan in plans.items():
        slots = (assignment.variable for assignment in plan.assignments)
        stale = [slot for slot in slots if any(last.get(weight, -1) > position for weight in slot.follows)]
        plans = {**plans, position: _without(plan, stale, _OVERRIDDEN)}
    last = _last_positions(plans)
    # Adam corrects its moments by the step. With a late step, fresh moments make steps several times too long.
    early = [
        counter for steps in model.steps if _lacks_moments(steps, last, plans, partial) for counter in steps.counters
    ]
    return {position: _without(plan, early, _WITHOUT_MOMENTS) for position, plan in plans.items()}


def _last_positions(plans: Plans) -> dict[Variable, int]:
    return {variable: position for position, plan in plans.items() for variable in plan.filled()}


def _lacks_moments(steps: Steps, last: dict[Variable, int], plans: Plans, partial: bool) -> bool:
    if steps.moments or partial or not steps.optimizer or not steps.optimizer.unbuilt:
        positions = {last[counter] for counter in steps.counters if counter in last}
        return any({last.get(moment)} != positions for moment in steps.moments)
    # It has made no slots yet. If any wait for it, this is asked again when it does.
    if any(steps.optimizer in plan.waiting for plan in plans.values()) or steps.optimizer.wraps_another:
        return False
    if steps.optimizer.keeps_averages:
        return True
    sources = [plans[last[counter]] for counter in steps.counters if counter in last]
    return any(e.role == roles.OPTIMIZER and e.shape for plan in sources for e in (*plan.unused, *plan.ignored))


def _without(plan: Plan, variables: list[Variable], why: str) -> Plan:
    dropped = plan.filled().intersection(variables) if variables else ()
    if not dropped:
        return plan
    kept = tuple(assignment for assignment in plan.assignments if assignment.variable not in dropped)
    return replace(plan, assignments=kept, left_alone={**plan.left_alone, **dict.fromkeys(dropped, why)})
