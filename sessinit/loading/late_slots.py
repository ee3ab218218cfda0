"""Filling an optimizer's slots when it creates them."""

from typing import cast

from sessinit.backends import kinds, optimizers
from sessinit.backends.keras import keras_training
from sessinit.backends.keras.protocols import KerasModel
from sessinit.core import roles
from sessinit.core.live import Variable
from sessinit.loading.match import match
from sessinit.loading.rounds import Load
from sessinit.report import render


def fill_on_creation(load: Load) -> None:
    """Keep the sources open until each optimizer has made the slots that they have values for."""

    def waiting() -> list[object]:
        nodes = {node for plan in load.plans.values() for node in plan.waiting}
        return [load.target.objects[node] for node in nodes]

    if not waiting():
        return
    known = {variable.identity: variable for variable in load.target.model.variables}
    logged = set(load.report.warnings)

    def is_new_slot(variable: Variable) -> bool:
        return variable.role == roles.OPTIMIZER and variable.identity not in known

    def on_slots(optimizer: object) -> bool:
        with kinds.outside_traces(load.subject):
            load.round(final=False, wanted=is_new_slot)
        if load.is_logged:
            for warning in load.report.warnings:
                if warning not in logged:
                    logged.add(warning)
                    render.warn(warning)
        return any(other is optimizer for other in waiting())

    for optimizer in waiting():
        load.opened.hold()
        optimizers.after_slot_creation(optimizer, load.opened, on_slots, load.opened.close)


def create_now(load: Load) -> None:
    """Before a Keras model resumes, so that slots which do not fit are refused before any weight changes."""
    if load.has_optimizer and not load.opened.faults:
        target = kinds.open_target(kinds.WithOptimizer(load.subject))
        if not target.model.unbuilt and any(plan.waiting for plan in match(load.opened, target, False, True).values()):
            keras_training.build_optimizer(cast(KerasModel, load.subject))
        target.model.let_go()
