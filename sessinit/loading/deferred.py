"""`deferred`: a block in which each new variable is loaded just before its first use.

Each first use starts a round. It covers only the variable's own module where the sources allow that, and otherwise the
whole model. A last round at the block's end checks the earlier ones against the finished model.
"""

import contextlib
from collections import Counter
from collections.abc import Iterator

from sessinit.backends import kinds
from sessinit.backends.variables import copies_of
from sessinit.core.errors import SessInitError, some
from sessinit.core.faults import Fault, Kind
from sessinit.core.live import Layer, Model, Native
from sessinit.loading import check, immediate
from sessinit.loading.chain import Chain, OpenChain
from sessinit.loading.load import Load
from sessinit.matching.request import Request
from sessinit.planning.one_layer import LayerPlanner
from sessinit.report.report import Report

_TRIES = 3  # uses of a variable that is not (yet) part of the target, before we stop looking for it


@contextlib.contextmanager
def restore_on_creation(chain: Chain, subject: object) -> Iterator[Report]:
    if kinds.is_session(subject):
        raise SessInitError("deferred() is for eager models. Build the graph, then call init(sess).")
    if chain.foreign:
        raise SessInitError(f"deferred() cannot postpone {some(chain.foreign)}. Build the model, then call init().")
    if chain.builds_the_model:  # so that nothing is left to wait for
        yield immediate.load(chain, subject, assign=True)
        return
    with contextlib.closing(OpenChain(chain)) as opened:
        load = Load(opened, subject)
        creation = _OnCreation(load)
        creation.begin()
        try:
            with creation.watch.creations():
                yield load.report
        except Exception:
            # Keras and AutoGraph rewrap errors; ours is the one to see.
            if creation.error is None:
                raise
        if creation.error:
            raise creation.error
        creation.finish()


class _OnCreation:
    def __init__(self, load: Load) -> None:
        self.load = load
        self.watch = kinds.watch_first_uses(self.on_use)
        self.error: BaseException | None = None
        self.misses: Counter[int] = Counter()
        self.used_unloaded: dict[int, Native] = {}
        self.planners: dict[int, LayerPlanner] = {}

    def begin(self) -> None:
        """Find damage in the files now, while nothing is written."""
        load = self.load
        with kinds.outside_traces(load.subject):
            model = kinds.open_target(load.subject).model
            for position, source in load.opened.sources.items():
                request = Request(source, model, load.opened.link(position).options)
                wanted = [entry for entry in source.entries.values() if not request.ignores(entry)]
                load.opened.faults += check.damage_in(source, wanted, load.opened.chain.show_progress)
            self.whole_round(together=True)

    def whole_round(self, together: bool = False) -> Model:
        load = self.load
        load.round(final=False, together=together)
        self.watch.look_within(load.target)
        self.planners = {position: LayerPlanner(plan, load.target.model) for position, plan in load.plans.items()}
        return load.target.model

    def part_round(self, plain: Native) -> Model | None:
        """Load only the variable's own module. None unless every source can be matched to that module alone."""
        module = self.watch.owner_of(plain)
        if module is None or self.load.target.part is None:
            return None
        part = self.load.target.part(module)
        part.model.layer_kinds |= self.load.target.model.layer_kinds
        plans = {at: plan for at, planner in self.planners.items() if (plan := planner.plan_for(module, part.model))}
        dealt_with = [v for plan in plans.values() for v in (*plan.filled(), *plan.left_alone)]
        if len(plans) < len(self.planners) or not any(copy is plain for copy in copies_of(dealt_with)):
            return None
        return part.model if self.load.part_round(part, plans) else None

    def on_use(self, plain: Native) -> None:
        # Keras 3 swallows an error while it builds a layer, and tries again. So the error stays.
        if self.error:
            raise self.error
        try:
            with kinds.outside_traces(self.load.subject):
                model = self.part_round(plain) or self.whole_round()
        except BaseException as error:
            self.error = error
            raise
        growing = {variable for node in model.unbuilt if isinstance(node, Layer) for variable in node.own}
        for variable in model.variables:
            copies = copies_of([variable])
            if variable.identity in self.load.settled:
                for copy in copies:
                    self.watch.release(copy)
            elif variable not in growing and any(copy is plain for copy in copies):
                self.misses[id(plain)] = _TRIES
        if self.watch.watches(plain):
            self.used_unloaded[id(plain)] = plain
            self.misses[id(plain)] += 1
            if self.misses[id(plain)] >= _TRIES:
                self.watch.release(plain)

    def finish(self) -> None:
        load = self.load
        with kinds.outside_traces(load.subject):
            load.round()
        late = [
            variable.shown
            for variable in load.target.model.variables
            if variable.identity in load.settled
            and any(id(copy) in self.used_unloaded for copy in copies_of([variable]))
        ]
        if late:
            cause = f"{some(late)} could be matched only after a first use, which computed with the initial value"
            remedy = "Store a variable in its attribute before you use it, or build the model first and call init()."
            load.report.add_faults([Fault(Kind.MODEL, cause, remedy)])
            raise load.refusal()
        load.fill_later_slots()
        load.log()
