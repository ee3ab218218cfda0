"""State that only makes sense beside a certain weight, kept consistent over a whole chain.

An optimizer's slots go with their weight, and its step goes with the slots. A LoRA update is for one weight too.
"""

from dataclasses import replace

from sessinit.core import roles
from sessinit.core.conversions import Fill
from sessinit.core.live import Model, Steps, Variable
from sessinit.core.value import convert
from sessinit.loading.match import Plans
from sessinit.matching.pairing import PLACE
from sessinit.planning.fit import Fit
from sessinit.planning.plan import Assignment, Plan

_OVERRIDDEN = "a later source sets its weight"
_WITHOUT_MOMENTS = "some of its optimizer's moments start afresh, or are of another source"
_FRESH = "a LoRA factor, which keeps its value so that it can learn"
_RESET = "set to zero, since the trained LoRA update was for another weight"


def made_consistent(plans: Plans, model: Model, partial: bool) -> Plans:
    """`partial`: the model is still being built."""
    return _without_stale_slots(_without_old_updates(plans, model), model, partial)


def _without_stale_slots(plans: Plans, model: Model, partial: bool) -> Plans:
    """The plans without the state that would not fit what else is loaded."""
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


def _without_old_updates(plans: Plans, model: Model) -> Plans:
    """Reset the LoRA update of each weight that is loaded without its factors.

    Only the second factor is set to zero, as it was at first. With both at zero, neither would get a gradient.
    """
    if not model.adapters:
        return plans
    last = _last_positions(plans)
    resets: dict[int, list[Assignment]] = {position: [] for position in plans}
    causes = {}
    for base, a, b, _, has_effect in model.adapters:
        if base not in last or b in last:
            continue
        causes.update({a: _FRESH, b: _FRESH})
        if has_effect and b not in plans[last[base]].left_alone:
            resets[last[base]].append(Assignment(b, convert(Fill(0, b.sizes, b.dtype, _RESET)), PLACE, Fit()))
    return {
        position: replace(plan, assignments=(*plan.assignments, *resets[position]), causes={**causes, **plan.causes})
        for position, plan in plans.items()
    }
