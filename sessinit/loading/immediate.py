"""Loading into what exists now, and into optimizer slots as they appear."""

from typing import Any

from sessinit.core import roles
from sessinit.core.live import Variable
from sessinit.core.text import printable
from sessinit.loading import collector
from sessinit.loading.chain import Chain
from sessinit.loading.engine import Load
from sessinit.report import render
from sessinit.report.report import Report
from sessinit.targets import optimizers


@collector.paused()  # until the listings are freed, so that it never has to look at them
def load(chain: Chain, subject: Any, assign: bool) -> Report:
    with Load(chain, subject) as loading:
        loading.round(assign, together=assign)
        if assign:
            await_slots(loading)
            render.log(loading.report)
        return loading.report


def await_slots(loading: Load) -> None:
    """Stay open until each optimizer has made the slots that the sources have values for."""
    known = {variable.identity: variable for variable in loading.target.model.variables}

    logged = set(loading.report.warnings)

    def is_new_slot(variable: Variable) -> bool:
        return variable.role == roles.OPTIMIZER and variable.identity not in known

    def waiting() -> list[Any]:
        nodes = {node for plan in loading.plans.values() for node in plan.waiting}
        return [loading.target.objects[node] for node in nodes]

    def on_slots(optimizer: Any) -> bool:
        loading.round(final=False, wanted=is_new_slot)
        for warning in loading.report.warnings:
            if warning not in logged:
                logged.add(warning)
                render.logger.warning("%s", printable(warning))
        return any(other is optimizer for other in waiting())

    for optimizer in waiting():
        loading.hold()
        optimizers.after_slot_creation(optimizer, loading, on_slots, loading.release)
