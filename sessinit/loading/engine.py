"""One load of a chain into a target: match, check, write, report."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from sessinit.core.errors import SessInitError, some
from sessinit.core.live import Part, Variable
from sessinit.core.text import printable
from sessinit.loading import check, collector, write
from sessinit.loading.chain import Chain, Foreign, FromSource
from sessinit.loading.jobs import Feed, Job
from sessinit.loading.spool import Spool
from sessinit.loading.summary import Win, summarise
from sessinit.matching.plan import Handover, Plan
from sessinit.matching.planner import match
from sessinit.report import render
from sessinit.report.folding import fold
from sessinit.report.outcome import Loaded
from sessinit.report.report import Report
from sessinit.sources.source import Source
from sessinit.targets import optimizers, resolve, workers
from sessinit.targets.target import Target


@dataclass
class _Stretch:
    """The sources between two foreign links. Each variable is written once in it, by the last that has a value."""

    feeds: dict[Variable, Feed] = field(default_factory=dict)
    handovers: list[tuple[Handover, Source]] = field(default_factory=list)
    jobs: list[Job] = field(default_factory=list)
    then: Foreign | None = None


class Load:
    """Keeps the sources open, so that it can come back for variables that are created later."""

    def __init__(self, chain: Chain, subject: Any) -> None:
        self.chain, self.subject = chain, subject
        self.report = Report()
        self.settled: dict[int, Win] = {}
        self.target: Target
        self.plans: dict[int, Plan] = {}
        self.sources: dict[int, Source] = {}
        self._misfits: dict[tuple[int, int], str] = {}
        self._handed: set[tuple[int, str]] = set()
        self._cleanup = contextlib.ExitStack()
        self._holders = 1
        shown = [link.options.progress for link in chain.links if isinstance(link, FromSource)]
        self.show_progress = next((wanted for wanted in shown if wanted is not None), None)

    def __enter__(self) -> "Load":
        with collector.paused(), self._cleanup as cleanup:
            for position, link in enumerate(self.chain.links):
                if isinstance(link, FromSource):
                    try:
                        self.sources[position] = cleanup.enter_context(link.open())
                    except SessInitError as error:
                        self.chain.faults.append(str(error))
            self._cleanup = cleanup.pop_all()
        return self

    def hold(self) -> None:
        """Stay open past the block, until one more call of release()."""
        self._holders += 1

    def __exit__(self, *_: object) -> None:
        self.release()

    def release(self) -> None:
        self._holders -= 1
        if not self._holders:
            self._cleanup.close()

    def round(
        self,
        assign: bool = True,
        final: bool = True,
        together: bool = False,
        wanted: Callable[[Variable], bool] = lambda variable: True,
    ) -> None:
        """Load every variable that has not been loaded yet, or none. `together`: all workers make this call."""
        with collector.paused(), resolve.outside_traces(self.subject), contextlib.closing(Spool()) as spool:
            self.target = resolve.resolve(self.subject)
            strategy = workers.multi_worker_strategy(self.target.model) if together else None
            try:
                stretches, wins = self._prepare(spool, final, assign, wanted)
                report = summarise(self.chain, self.plans, wins, self.target, final)
                jobs = [job for stretch in stretches for job in stretch.jobs]
                digest = check.digest(jobs) if strategy and report.ok else 0
            except Exception:
                if strategy:
                    workers.agree(strategy, True, 0)
                raise
            if strategy and (objection := workers.agree(strategy, not report.ok, digest)) and report.ok:
                report.faults.append(objection)
            vars(self.report).update(vars(report))
            if not assign:
                return
            if not report.ok:
                raise self._refusal()
            self._commit(stretches)
            self.settled = {**self.settled, **wins}
            self.report.applied = True

    def _prepare(
        self, spool: Spool, final: bool, assign: bool, wanted: Callable[[Variable], bool]
    ) -> tuple[list[_Stretch], dict[int, Win]]:
        stretches = [_Stretch()]
        wins: dict[int, Win] = {}
        overridden: list[Feed] = []
        for position, link in enumerate(self.chain.links):
            if isinstance(link, Foreign):
                stretches[-1].then = link
                stretches.append(_Stretch())
            elif position in self.sources:
                plan = self.plans[position] = match(self.sources[position], self.target.model, link.options, not final)
                overridden += self._add_plan(position, plan, stretches[-1], wins, spool, wanted)
        self._keep_earlier_rounds(wins, final)
        for stretch in stretches:
            stretch.jobs = [job for feed in stretch.feeds.values() for job in feed.jobs()]
        clean = not self.chain.faults and not any(plan.faults for plan in self.plans.values())
        jobs = [job for stretch in stretches for job in stretch.jobs]
        check.verify([job for feed in overridden for job in feed.jobs()], False, may_hold=False)
        check.verify(jobs, self.show_progress, may_hold=assign and clean and len(stretches) == 1)
        for position, source in self.sources.items():
            try:
                source.require_unchanged()
            except SessInitError as error:
                self.plans[position].faults.append(str(error))
        return stretches, wins

    def _add_plan(
        self,
        link: int,
        plan: Plan,
        stretch: _Stretch,
        wins: dict[int, Win],
        spool: Spool,
        wanted: Callable[[Variable], bool],
    ) -> list[Feed]:
        """Let the plan's values take the place of earlier ones, which are returned."""
        source = self.sources[link]

        def win(variable: Variable, entries: tuple[str, ...], steps: tuple[str, ...], warning: str = "") -> None:
            label = " + ".join([source.entries[entry].label for entry in entries])
            wins[variable.identity] = Win(variable, link, entries, Loaded(source.path, label, steps), warning)

        fresh = []
        for assignment in plan.assignments:
            variable = assignment.variable
            if cause := self._misfits.get((link, variable.identity)):
                plan.misfits[variable] = cause
            elif variable.identity in self.settled:
                win(variable, assignment.value.entries, ())
            elif wanted(variable):
                fresh.append(Feed(assignment, plan, source, self.target.writer, stretch.feeds.get(variable)))
        replaced = []
        for feed in check.sound_values(fresh, spool, self.show_progress):
            assignment = feed.assignment
            replaced += [feed.earlier] if feed.earlier else []
            stretch.feeds[assignment.variable] = feed
            win(
                assignment.variable,
                assignment.value.entries,
                assignment.value.steps + assignment.steps,
                assignment.warning,
            )
        for handover in plan.handovers:
            entries = tuple(handover.entries.values())
            if (id(source), entries[0]) not in self._handed:
                if not all(map(wanted, handover.variables)) or not check.restorer_accepts(handover, plan, source):
                    continue
                stretch.handovers.append((handover, source))
                replaced += [stretch.feeds.pop(v) for v in handover.variables if v in stretch.feeds]
            for variable in handover.variables:
                win(variable, entries, ("through its layer's load_own_variables",) if variable.parts else ())
        self._misfits.update({(link, variable.identity): cause for variable, cause in plan.misfits.items()})
        return replaced

    def _keep_earlier_rounds(self, wins: dict[int, Win], final: bool) -> None:
        """A match on half a model is a guess. Hold it against the match on what is there now."""
        present = {variable.identity: variable for variable in self.target.model.variables} if self.settled else {}
        wrong = []
        for identity, earlier in self.settled.items():
            now = wins.get(identity)
            if identity in present:
                wins[identity] = earlier
                if (now or final) and (not now or (now.link, now.entries) != (earlier.link, earlier.entries)):
                    wrong.append(present[identity].name)
        if wrong:
            self.chain.faults.append(
                f"{some(wrong)} got values on creation that the finished model does not match to them. "
                "Discard this model; build it first, then load with init()."
            )

    def _refusal(self) -> SessInitError:
        message = render.as_error(self.report)
        written = [win.variable.name for win in self.settled.values()]
        if written:
            earlier = printable(", ".join(name for name, _ in fold(written, 12)))
            message = f"The load stopped, after setting {earlier}.\n" + message.partition("\n")[2]
        error = SessInitError(message)
        error.report, error.written = self.report, written
        return error

    def _commit(self, stretches: list[_Stretch]) -> None:
        done: list[Part] = []
        for stretch in stretches:
            try:
                for handover, source in stretch.handovers:
                    values = {key: source.read(entry) for key, entry in handover.entries.items()}
                    handover.restorer.restore(values, handover.spare, trial=False)
                    self._handed.add((id(source), next(iter(handover.entries.values()))))
                    done += [part for variable in handover.variables for part in variable.parts]
                write.write(stretch.jobs, self.target.writer, self.sources.values(), done, self.show_progress)
                resolve.refresh_layers(self.target, stretch.feeds)
            except BaseException as error:
                raise self._stopped(error, done) from error
            for node, obj in self.target.objects.items():
                if node.is_optimizer and any(child.variable in stretch.feeds for child in node.children.values()):
                    optimizers.unhook(obj, unless=self)  # an earlier load's slots must not arrive over this one
            if stretch.then:
                stretch.then.run(self.subject)

    def _stopped(self, error: BaseException, done: list[Part]) -> BaseException:
        parts = set(map(id, done))
        written = [v.name for v in self.target.model.variables if any(id(part) in parts for part in v.parts)]
        cause = str(error) if isinstance(error, SessInitError) else repr(error)
        listed = ", ".join(name for name, _ in fold(written, 40)) or "none"
        message = printable(
            f"The load from {some(source.path for source in self.sources.values())} stopped midway: {cause} "
            f"Variables written ({len(written):,}): {listed}. Load again before you use the model."
        )
        if isinstance(error, SystemExit):
            render.logger.error("%s", message)
            return error
        stopped: Any = SessInitError(message) if isinstance(error, Exception) else KeyboardInterrupt(message)
        stopped.written = written
        return stopped
