"""Restoring on creation."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

from sessinit.core.errors import SessInitError, some
from sessinit.loading import check
from sessinit.loading.chain import Chain, Foreign, FromSource
from sessinit.loading.engine import Load
from sessinit.loading.immediate import await_slots
from sessinit.matching.plan import Context
from sessinit.report import render
from sessinit.report.report import Report
from sessinit.targets import resolve, session
from sessinit.targets.first_use import Watch

_TRIES = 3  # uses of a variable that is not (yet) part of the target, before we stop looking for it


@contextlib.contextmanager
def restore_on_creation(chain: Chain, subject: Any) -> Iterator[Report]:
    if session.raw_session(subject):
        raise SessInitError("deferred() is for eager models. Build the graph, then call init(sess).")
    if foreign := [link.name for link in chain.links if isinstance(link, Foreign)]:
        raise SessInitError(f"deferred() cannot postpone {some(foreign)}. Build the model, then call init().")
    with Load(chain, subject) as load:
        restorer = _Restorer(load)
        restorer.begin()
        try:
            with restorer.watch.creations():
                yield load.report
        except Exception:
            # Keras and AutoGraph rewrap errors; ours is the one to see.
            if restorer.error is None:
                raise
        if restorer.error:
            raise restorer.error
        restorer.finish()


class _Restorer:
    def __init__(self, load: Load) -> None:
        self.load = load
        self.watch = Watch(self.on_use)
        self.error: BaseException | None = None
        self.misses: Counter[int] = Counter()
        self.used_unloaded: dict[int, Any] = {}

    def begin(self) -> None:
        """Find damage in the files now, while nothing is written."""
        load = self.load
        with resolve.outside_traces(load.subject):
            model = resolve.resolve(load.subject).model
        for position, link in enumerate(load.chain.links):
            if isinstance(link, FromSource) and (source := load.sources.get(position)):
                context = Context(source, model, link.options)
                wanted = [name for name in source.entries if not context.ignores_entry(name)]
                load.chain.faults += check.damage_in(source, wanted, load.show_progress)
        load.round(final=False, together=True)

    def on_use(self, plain: Any) -> None:
        # Keras 3 swallows an error while it builds a layer, and tries again. So the error stays.
        if self.error:
            raise self.error
        try:
            self.load.round(final=False)
        except BaseException as error:
            self.error = error
            raise
        model = self.load.target.model
        unsettled = (
            {id(v) for _, node in model.root.descend() if node.unbuilt for v in node.own} if model.root else set()
        )
        for variable in model.variables:
            copies = [copy for part in variable.parts for copy in part.handle.variables]
            if variable.identity in self.load.settled:
                for copy in copies:
                    self.watch.release(copy)
            elif id(variable) not in unsettled and any(copy is plain for copy in copies):
                self.misses[id(plain)] = _TRIES
        if self.watch.watches(plain):
            self.used_unloaded[id(plain)] = plain
            self.misses[id(plain)] += 1
            if self.misses[id(plain)] >= _TRIES:
                self.watch.release(plain)

    def finish(self) -> None:
        load = self.load
        load.round()
        late = [
            variable.name
            for variable in load.target.model.variables
            if variable.identity in load.settled
            and any(id(copy) in self.used_unloaded for part in variable.parts for copy in part.handle.variables)
        ]
        if late:
            load.report.warnings.append(
                f"{some(late)} could be matched only after a first use, which saw the initial value. "
                "Store a variable in its attribute before you use it."
            )
        await_slots(load)
        render.log(load.report)
