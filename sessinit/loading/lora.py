"""What becomes of the LoRA factors that no source of a chain has."""

from dataclasses import replace

from sessinit.core.conversions import Fill
from sessinit.core.live import Model
from sessinit.core.value import convert
from sessinit.loading.match import Plans
from sessinit.matching.pairing import PLACE
from sessinit.planning.fit import Fit
from sessinit.planning.plan import Assignment

_FRESH = "a LoRA factor, which keeps its value so that it can learn"
_RESET = "set to zero, since the trained LoRA update was for another weight"


def without_old_updates(plans: Plans, model: Model) -> Plans:
    """A loaded weight is the whole of what its layer computes with. So an update from before is taken back.

    Only the second factor is set to zero, as it was at first. With both at zero, neither would get a gradient.
    """
    if not model.adapters:
        return plans
    last = {variable: position for position, plan in plans.items() for variable in plan.filled()}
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
