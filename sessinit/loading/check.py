"""Everything that can go wrong with the values, found before any is written."""

import contextlib
from collections.abc import Callable, Collection, Generator

import numpy as np

from sessinit.core import dtypes
from sessinit.core.errors import SessInitError
from sessinit.core.limits import MIB
from sessinit.loading import pipeline, progress
from sessinit.loading.jobs import Feed, Job
from sessinit.loading.spool import Spool
from sessinit.matching.plan import Handover, Plan
from sessinit.matching.planner import fit_assignment
from sessinit.sources.python.mapping import as_array
from sessinit.sources.source import Source
from sessinit.sources.spans import crc32c

_HELD = 32 * MIB


def sound_values(feeds: list[Feed], spool: Spool, show: bool | None) -> list[Feed]:
    """The feeds of one plan whose values will do. The plan hears about the others."""
    sizes = {feed: feed.stored_bytes for feed in feeds if feed.assignment.value.runs_user_code}
    kept = []
    with progress.bar("Transforming", sum(sizes.values()), show) as advance:
        for feed in feeds:
            if _has_value(feed, spool):
                kept.append(feed)
            if feed in sizes:
                advance(sizes[feed])
    doubtful = [
        job
        for feed in kept
        if not dtypes.widens(
            feed.tensor.dtype if feed.tensor else feed.assignment.value.dtype, feed.assignment.variable.dtype
        )
        or (feed.assignment.transformed and not feed.tensor)
        for job in feed.jobs()
    ]
    problems: dict[Feed, tuple[Callable, str]] = {}

    def rehearse(job: Job) -> None:
        plan, wanted = job.feed.plan, job.feed.assignment.variable.dtype
        try:
            value = job.stored_value()
        except SessInitError as error:
            problems[job.feed] = plan.fault, str(error)
            return
        if (misfit := dtypes.first_misfit(value, wanted)) is not None:
            problems[job.feed] = plan.misfit, f"the stored value {misfit} does not fit {wanted}"

    _follow(pipeline.run(doubtful, rehearse), "Checking values", sum(job.nbytes for job in doubtful), show)
    for feed in kept:
        if feed in problems:
            record, cause = problems[feed]
            record(feed.assignment.variable, cause)
    return [feed for feed in kept if feed not in problems]


def _has_value(feed: Feed, spool: Spool) -> bool:
    assignment, plan = feed.assignment, feed.plan
    variable = assignment.variable
    if obstacle := feed.writer.obstacle(variable):
        plan.fault(variable, f"{obstacle}. ignore= leaves it alone.")
        return False
    if not assignment.value.runs_user_code and not assignment.twins:
        return True
    try:
        value = as_array(feed.value())
        for twin in assignment.twins:
            other = as_array(twin.compute(feed.inputs))
            if value.shape != other.shape or not ((value == other) | (value != value)).all():
                labels = [feed.source.entries[v.entries[0]].label for v in (assignment.value, twin)]
                plan.fault(
                    variable,
                    f"it is shared, and '{labels[0]}' and '{labels[1]}' differ. ignore= one of them.",
                )
                return False
        if not assignment.value.runs_user_code:
            return True
        dtype = str(dtypes.from_numpy(value.dtype))
        feed.tensor = spool.keep(value, dtype)
    except Exception as error:
        plan.fault(variable, str(error) if isinstance(error, SessInitError) else f"its transform raised {error!r}.")
        return False
    return fit_assignment(plan, assignment, value.shape, dtype)


def restorer_accepts(handover: Handover, plan: Plan, source: Source) -> bool:
    try:
        values = {key: source.read(entry) for key, entry in handover.entries.items()}
    except SessInitError as error:
        plan.faults.append(str(error))
        return False
    try:
        handover.restorer.restore(values, handover.spare, trial=True)
    except Exception as error:
        cause = f"it loads its stored values itself, and refused them: {' '.join(str(error).split())[:400]}"
        for variable in handover.variables:
            plan.misfit(variable, cause)
        if not handover.variables:
            label = source.entries[next(iter(handover.entries.values()))].label
            (plan.warnings if plan.options.ignore_mismatch else plan.faults).append(f"{label}: {cause}")
        return False
    return True


def verify(jobs: list[Job], show: bool | None, may_hold: bool) -> None:
    """Check every checksum. A load small enough to hold is read into its buffers at once, and so only once."""
    total = sum(job.nbytes for job in jobs)
    hold = may_hold and total <= _HELD

    def check(job: Job) -> None:
        feed = job.feed
        try:
            if hold:
                job.fill()
            elif job.parts[0] is feed.assignment.variable.parts[0]:
                for entry in feed.assignment.value.entries:
                    feed.source.tensors[entry].check()
        except SessInitError as error:
            feed.plan.refused.add(feed.assignment.variable)
            if str(error) not in feed.plan.faults[-8:]:
                feed.plan.faults.append(str(error))

    streams = hold or all(job.feed.source.tensors[job.feed.assignment.value.entries[0]].streams for job in jobs)
    _follow(pipeline.run(jobs, check, Job.allocate if hold else None, bounded=not streams), "Checking", total, show)


def _follow(tasks: Generator[list[Job], None, None], title: str, total: int, show: bool | None) -> None:
    with contextlib.closing(tasks), progress.bar(title, total, show) as advance:
        for task in tasks:
            advance(sum(job.nbytes for job in task))


def damage_in(source: Source, names: Collection[str], show: bool | None) -> list[str]:
    """What is wrong with these entries, for callers that cannot wait until variables are matched to them."""
    faults = []
    with progress.bar("Checking", sum(source.entries[name].nbytes for name in names), show) as advance:
        for name in names:
            try:
                source.tensors[name].check()
            except SessInitError as error:
                faults.append(str(error))
            advance(source.entries[name].nbytes)
    return faults


def digest(jobs: list[Job]) -> int:
    """A fingerprint of what would be written, whatever the order."""
    total = 0
    for job in jobs:
        value = np.ascontiguousarray(job.stored_value())
        total += crc32c(b"".join(value.flat) if value.dtype.hasobject else dtypes.as_bytes(value))
    return total
