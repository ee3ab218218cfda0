"""One load of an open chain into a model.

A round lists the model, and then runs match, check, summary and commit. Most loads take one round. Variables that are
made later, such as an optimizer's slots or the layers of a `deferred` block, get further rounds.
"""

import contextlib
from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from sessinit.backends import kinds, optimizers, workers
from sessinit.backends.freezing import Freezer
from sessinit.backends.target import Target
from sessinit.core import roles
from sessinit.core.errors import SessInitError, some
from sessinit.core.faults import Fault, Kind
from sessinit.core.live import Variable
from sessinit.core.text import printable
from sessinit.loading import check, dependent_state, provenance, summary
from sessinit.loading.chain import OpenChain
from sessinit.loading.commit import commit, write_values
from sessinit.loading.match import Plans, match
from sessinit.loading.provenance import Provenances
from sessinit.matching.pairing import Handover
from sessinit.planning.plan import Plan
from sessinit.report import render
from sessinit.report.name_lists import folded
from sessinit.report.report import Report
from sessinit.sources.spool import Spool
from sessinit.transforms.folded_norms import is_lost_variance

Wanted = Callable[[Variable], bool]
Notice = Callable[[Iterable[Variable]], None]


class Load:
    def __init__(self, opened: OpenChain, subject: object, before_writing: Notice | None = None) -> None:
        self._before_writing = before_writing
        self.opened, self.subject = opened, subject
        # By itself a Keras model means its weights. Resuming includes its compiled optimizer.
        self.has_optimizer = opened.chain.resumed is not None and optimizers.is_compiled(subject)
        self.report = Report()
        self._is_logged = False
        self.target: Target
        self.plans: Plans = {}
        self._committed: list[Plans] = []  # not yet entered in `_settled`
        self._settled: Provenances = {}
        self._skipped: dict[tuple[int, int], Fault] = {}  # by position and identity; the values showed these
        self._handed: set[object] = set()
        self._first_steps: dict[int, np.ndarray] = {}  # by identity, from before the load
        opened.when_closed(self._let_go)

    @property
    def settled(self) -> Provenances:
        """What earlier rounds have loaded. It is worked out on demand, since most loads have no later round."""
        while self._committed:
            self._settled.update(provenance.of(self._committed.pop(0)))
        return self._settled

    def round(
        self, assign: bool = True, final: bool = True, together: bool = False, wanted: Wanted | None = None
    ) -> None:
        """Plan and check, and with `assign` load each variable that no earlier round has loaded, all or nothing.

        `final`: the model is complete. `together`: all workers make this call. `wanted` narrows a later round.
        """
        self.target = kinds.open_target(kinds.WithOptimizer(self.subject) if self.has_optimizer else self.subject)
        with workers.agreement(self.target.model, together) as agree, contextlib.closing(Spool()) as spool:
            plans = match(self.opened, self.target, not final, self.has_optimizer)
            self.plans = dependent_state.made_consistent(plans, self.target.model, not final)
            if assign:
                self._take_back_early_steps()
            fresh = {position: self._fresh(position, plan, wanted) for position, plan in self.plans.items()}
            checked = check.check(self.opened, fresh, self.target.writer, spool, assign)
            faults = [*self.opened.faults, *self._contradictions(final)]
            self.plans = {position: self._merged(position, plan) for position, plan in checked.plans.items()}
            report = summary.summarise(self.opened, self.plans, self._loaded(checked), self.target, faults, final)
            if objection := agree(report.ok, lambda: check.digest(checked.jobs, self.target.model.variables)):
                report.add_faults([Fault(Kind.MODEL, objection)])
            vars(self.report).update(vars(report))
            if assign:
                self.opened.chain.announce(self.report)
                self._commit(checked, self.target)

    def _loaded(self, checked: check.Checked) -> Provenances:
        """What this round and the earlier ones load."""
        loaded = provenance.of(checked.plans)
        loaded.update(self.settled)
        return loaded

    def _take_back_early_steps(self) -> None:
        """An optimizer that has no slots yet gets its stored step. Undo that if its slots then get no values."""
        writer = self.target.writer
        for counters, moments, optimizer in self.target.model.steps:
            for counter in counters:
                if counter.identity not in self.settled:
                    if optimizer and optimizer.unbuilt and not moments and writer.is_eager:
                        self._first_steps[counter.identity] = writer.read(counter)
                elif counter.identity in self._first_steps and not self._is_planned(counter):
                    write_values(writer, {counter: self._first_steps.pop(counter.identity)})
                    del self.settled[counter.identity]

    def _is_planned(self, variable: Variable) -> bool:
        return any(variable in plan.filled() for plan in self.plans.values())

    def part_round(self, part: Target, plans: Plans) -> bool:
        """Load one module by plans for it alone. False if it has a fault, which a whole round can then report."""
        with contextlib.closing(Spool()) as spool:
            fresh = {position: self._fresh(position, plan, None) for position, plan in plans.items()}
            checked = check.check(self.opened, fresh, part.writer, spool, True)
            if any(plan.faults for plan in checked.plans.values()):
                return False
            self._commit(checked, part)
        return True

    def create_slots(self) -> None:
        """Build a resuming model's optimizer now, so that slots which do not fit are refused before any write."""
        if self.has_optimizer and not self.opened.faults:
            target = kinds.open_target(kinds.WithOptimizer(self.subject))
            if not target.model.unbuilt and any(p.waiting for p in match(self.opened, target, False, True).values()):
                optimizers.create_slots(self.subject)
            target.model.let_go()

    def fill_later_slots(self) -> None:
        """Keep the sources open until each optimizer has made the slots that they have values for."""
        if not self._waiting_optimizers():
            return
        known = {variable.identity: variable for variable in self.target.model.variables}
        logged = set(self.report.warnings)

        def is_new_slot(variable: Variable) -> bool:
            return variable.role == roles.OPTIMIZER and variable.identity not in known

        def on_slots(optimizer: object) -> bool:
            with kinds.outside_traces(self.subject):
                self.round(final=False, wanted=is_new_slot)
            if self._is_logged:
                for warning in self.report.warnings:
                    if warning not in logged:
                        logged.add(warning)
                        render.warn(warning)
            return any(other is optimizer for other in self._waiting_optimizers())

        for optimizer in self._waiting_optimizers():
            self.opened.hold()
            optimizers.after_slot_creation(optimizer, self.opened, on_slots, self.opened.close)

    def _waiting_optimizers(self) -> list[object]:
        return [self.target.objects[node] for node in {node for plan in self.plans.values() for node in plan.waiting}]

    def _let_go(self) -> None:
        if hasattr(self, "target"):
            self.target.model.let_go()

    def log(self) -> None:
        render.log(self.report, in_session=self.target.model.is_session)
        self._is_logged = True

    def _commit(self, checked: check.Checked, target: Target) -> None:
        if not self.report.ok:
            raise self.refusal()
        if self._before_writing:
            self._before_writing(job.variable for job in checked.stages[0].jobs)
        commit(self.opened, checked, target, self.subject)
        _freeze_folded_norms(checked.plans, target)
        self._committed.append(checked.plans)
        self._handed.update(_key(handover) for stage in checked.stages for handover, _ in stage.handovers)
        for position, plan in checked.plans.items():
            self._skipped.update({(position, v.identity): fault for fault in plan.skipped for v in fault.variables})
        self.report.applied = True

    def _fresh(self, position: int, plan: Plan, wanted: Wanted | None) -> Plan:
        """The part of the plan that no earlier round has dealt with."""
        if not self.report.applied:
            return plan

        def is_fresh(variable: Variable) -> bool:
            dealt_with = variable.identity in self.settled or (position, variable.identity) in self._skipped
            return not dealt_with and (wanted is None or wanted(variable))

        handovers = [h for h in plan.handovers if _key(h) not in self._handed and all(map(is_fresh, h.variables))]
        assignments = [assignment for assignment in plan.assignments if is_fresh(assignment.variable)]
        return replace(plan, assignments=tuple(assignments), handovers=tuple(handovers))

    def _merged(self, position: int, checked: Plan) -> Plan:
        """The checked plan, with what earlier rounds skipped because of its values."""
        if not self._skipped:
            return checked
        variables = (assignment.variable for assignment in self.plans[position].assignments)
        faults = ((variable, self._skipped.get((position, variable.identity))) for variable in variables)
        return checked.with_faults(replace(fault, variable=variable) for variable, fault in faults if fault)

    def _contradictions(self, final: bool) -> list[Fault]:
        """Check that the variables of earlier rounds still match the same entries in the grown model."""
        if not self.settled:
            return []
        now = {}
        for position, plan in self.plans.items():
            for identity, result in provenance.of({position: plan}).items():
                if (position, identity) not in self._skipped:
                    now[identity] = result.position, result.entries
        wrong = [
            variable.shown
            for variable in self.target.model.variables
            if (earlier := self.settled.get(variable.identity))
            and (final or variable.identity in now)
            and now.get(variable.identity) != (earlier.position, earlier.entries)
        ]
        if not wrong:
            return []
        cause = f"{some(wrong)} got values on creation that the finished model does not match to them"
        return [Fault(Kind.AMBIGUOUS, cause, "Discard this model; build it first, then load with init().")]

    def refusal(self) -> SessInitError:
        message = render.as_error(self.report)
        written = [result.variable.name for result in self.settled.values()]
        if written:
            message = (
                f"The load stopped, after setting {printable(folded(written, 12))}.\n" + message.partition("\n")[2]
            )
        error = SessInitError(message)
        error.report, error.written = self.report, written
        error.comparison = self.report.comparison
        return error


def _freeze_folded_norms(plans: Plans, target: Target) -> None:
    """A batch norm without its statistics computes the original's function in inference mode alone."""
    assignments = (assignment for plan in plans.values() for assignment in plan.assignments)
    if layers := [each.variable.layer for each in assignments if is_lost_variance(each.value)]:
        Freezer(target.objects, (v.identity for layer in layers if layer for v in layer.own)).freeze()


def _key(handover: Handover) -> object:
    return next(iter(handover.entries.values()))
