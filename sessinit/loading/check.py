"""The second step of a load: find all that can go wrong with the values, before any is written.

Each source's assignments become jobs. Users' functions run, and casts and conversions that could fail are tried. Then
every checksum is verified. A load of up to 32 MiB keeps what it reads here, so that the commit need not read again.
"""

import contextlib
from collections.abc import Collection, Generator, Iterable
from dataclasses import dataclass, field, replace

import numpy as np

from sessinit.backends.target import Writer
from sessinit.core import dtypes
from sessinit.core.entries import Entry
from sessinit.core.errors import SessInitError
from sessinit.core.faults import Fault, Kind, misfit, unreadable
from sessinit.core.limits import MIB
from sessinit.core.live import Variable
from sessinit.core.value import conversions_in, label_of
from sessinit.loading import pipeline, progress
from sessinit.loading.chain import Foreign, OpenChain
from sessinit.loading.jobs import Job, total_bytes
from sessinit.loading.match import Plans
from sessinit.loading.provenance import overlays_in
from sessinit.matching.pairing import Handover
from sessinit.planning.plan import Plan
from sessinit.planning.planner import fitted
from sessinit.sources.python.in_memory import as_array
from sessinit.sources.source import Source
from sessinit.sources.spans import crc32c
from sessinit.sources.spool import Spool
from sessinit.transforms.encodings import CheckWidth

_HELD_BYTES, _HELD_JOBS = 32 * MIB, 20_000
_KEEP_THE_WORDS = "If the layer is meant to have words of its own, ignore= it."


@dataclass
class Stage:
    """The work up to the next strategy of a user's own. In it, only a variable's last source writes to it."""

    jobs: list[Job] = field(default_factory=list)
    handovers: list[tuple[Handover, Source]] = field(default_factory=list)
    then: Foreign | None = None


@dataclass(frozen=True)
class Checked:
    plans: Plans  # with the faults that only the values show
    stages: list[Stage]  # none if nothing is to be written

    @property
    def jobs(self) -> list[Job]:
        return [job for stage in self.stages for job in stage.jobs]


def check(opened: OpenChain, plans: Plans, writer: Writer, spool: Spool, will_write: bool) -> Checked:
    if will_write:
        plans = {position: _with_live_values_kept(opened, position, plans, writer, spool) for position in plans}
    show, checked = opened.chain.show_progress, {}
    stages, overridden = [Stage()], []
    latest: dict[Variable, Job] = {}
    for position, link in enumerate(opened.chain.links):
        if isinstance(link, Foreign):
            stages[-1].jobs, stages[-1].then, latest = _by_part(latest.values()), link, {}
            stages.append(Stage())
        elif position in plans:
            source = opened.sources[position]
            jobs = [Job(a, source, writer, latest.get(a.variable)) for a in plans[position].assignments]
            checked[position], jobs = _check_source(plans[position], source, jobs, spool, show)
            for job in jobs:
                latest[job.variable] = job
                if job.earlier:
                    overridden.append(job.earlier)
            for handover in checked[position].handovers:
                stages[-1].handovers.append((handover, source))
                overridden += [latest.pop(variable) for variable in handover.variables if variable in latest]
    stages[-1].jobs = _by_part(latest.values())
    return _with_checksums_verified(opened, Checked(checked, stages), overridden, will_write)


def _check_source(
    plan: Plan, source: Source, jobs: list[Job], spool: Spool, show: bool | None
) -> tuple[Plan, list[Job]]:
    """The plan with the faults that its values show, and the jobs that are sound."""
    if faults := _fetch(source, (entry for job in jobs for entry in job.assignment.value.entries), show):
        return replace(plan, assignments=(), handovers=(), faults=tuple(faults)), []
    transforming = {job: job.stored_bytes for job in jobs if job.assignment.value.runs_user_code}
    doubtful = []
    with progress.bar("Transforming", sum(transforming.values()), show) as advance:
        for job in jobs:
            if fault := _obstacle(job) or _precompute(job, plan, spool):
                faults.append(fault)
            elif _needs_rehearsal(job):
                doubtful.append(job)
            if job in transforming:
                advance(transforming[job])
    faults += _rehearse(_by_part(doubtful), show)
    plan = replace(plan, assignments=tuple([job.assignment for job in jobs])).with_faults(faults)
    lost = {fault.variable for fault in faults}
    return _with_loaders_tried(plan, source), [job for job in jobs if job.variable not in lost]


def _with_checksums_verified(opened: OpenChain, checked: Checked, overridden: list[Job], will_write: bool) -> Checked:
    plans = checked.plans
    damage = _verify(overridden, False, may_hold=False)
    if not opened.chain.is_disposable(variable for plan in plans.values() for variable in plan.filled()):
        is_clean = not opened.faults and not any(plan.faults for plan in plans.values())
        may_hold = will_write and is_clean and len(checked.stages) == 1
        damage += _verify(checked.jobs, opened.chain.show_progress, may_hold)
    verified = {}
    for position, plan in plans.items():
        source = opened.sources[position]
        faults = [fault for of, fault in damage if of is source]
        if not any(fault.kind is Kind.FILE for fault in plan.faults):
            faults += _changed(source)
        verified[position] = plan.with_faults(faults)
    return Checked(verified, checked.stages if will_write else [])


def _with_live_values_kept(opened: OpenChain, position: int, plans: Plans, writer: Writer, spool: Spool) -> Plan:
    """A session's and PyTorch's variables are read on demand, so those that this load may overwrite are read now."""
    source, plan = opened.sources[position], plans[position]
    if not source.unread and not source.addresses:
        return plan
    written = {variable.identity: variable for each in plans.values() for variable in each.filled()}
    needed = (entry for assignment in plan.assignments for entry in assignment.value.entries)
    addresses = {entry: source.addresses.get(entry, 0) for entry in needed}
    overwritten = writer.addresses_within(written.values(), addresses.values())
    try:
        for entry, address in addresses.items():
            may_change = entry in source.unread and (source.unread[entry] in written or opened.chain.foreign)
            if may_change or address in overwritten:
                source.tensors[entry.name] = spool.keep(source.read(entry.name), entry.dtype)
    except SessInitError as error:
        return replace(plan, assignments=(), faults=(*plan.faults, unreadable(error)))
    return plan


def _fetch(source: Source, entries: Iterable[Entry], show: bool | None) -> list[Fault]:
    """Bring remote bytes to the local disk, so that nothing is written before all have come."""
    if not source.is_remote:
        return []
    wanted = list(dict.fromkeys(entries))
    try:
        with progress.bar("Fetching", sum(entry.nbytes for entry in wanted), show) as advance:
            source.fetch(wanted, advance)
    except SessInitError as error:
        return [unreadable(error)]
    return []


def _by_part(jobs: Iterable[Job]) -> list[Job]:
    parts = []
    for job in jobs:
        if job.variable.is_split:
            parts += job.by_part()
        else:
            parts.append(job)
    return parts


def _changed(source: Source) -> list[Fault]:
    try:
        source.require_unchanged()
    except SessInitError as error:
        return [unreadable(error)]
    return []


def _rehearse(jobs: list[Job], show: bool | None) -> list[Fault]:
    """Compute each value, and try its cast."""
    found: dict[Variable, Fault] = {}

    def rehearse(job: Job) -> None:
        try:
            if (value := dtypes.first_misfit(job.stored_value(), job.variable.dtype)) is not None:
                cause = f"the stored value {value} does not fit {job.variable.dtype}"
                found[job.variable] = misfit(job.variable, cause)
        except SessInitError as error:
            found[job.variable] = Fault(Kind.FILE, str(error), variable=job.variable)

    _follow(pipeline.run(jobs, rehearse), "Checking values", jobs, show)
    return [found[variable] for variable in dict.fromkeys(job.variable for job in jobs) if variable in found]


def _needs_rehearsal(job: Job) -> bool:
    stored = job.tensor.dtype if job.tensor else job.assignment.value.dtype
    if not dtypes.widens(stored, job.variable.dtype):
        return True
    if job.tensor:
        return False
    return job.assignment.transformed or any(isinstance(s, CheckWidth) for s in conversions_in(job.assignment.value))


def _obstacle(job: Job) -> Fault | None:
    if not job.is_stored_whole():
        cause = "the stored slices do not cover it; a shard may be missing"
        return Fault(Kind.FILE, cause, "", job.variable, job.assignment.value.entries)
    obstacle = job.writer.obstacle(job.variable)
    return Fault(Kind.MODEL, obstacle, "ignore= leaves it alone.", job.variable) if obstacle else None


def _precompute(job: Job, plan: Plan, spool: Spool) -> Fault | None:
    """Compare a tied variable's entries, and keep the results that must be computed only once.

    Those are the results of a user's function, and values that are laid over an earlier source's.
    """
    assignment, variable = job.assignment, job.variable
    is_laid_over = job.earlier is not None and bool(overlays_in(assignment.value))
    is_kept = assignment.value.runs_user_code or is_laid_over
    if not is_kept and not assignment.twins:
        return None
    try:
        value = as_array(job.compute(assignment.value))
        for twin in assignment.twins:
            other = as_array(job.compute(twin))
            if value.shape != other.shape or not ((value == other) | (value != value)).all():
                cause = f"it is shared, and '{label_of(assignment.value)}' and '{label_of(twin)}' differ"
                return Fault(Kind.AMBIGUOUS, cause, "ignore= one of them.", variable)
        if not is_kept:
            return None
        dtype = str(dtypes.from_numpy(value.dtype))
        tensor = spool.keep(value, dtype)
    except SessInitError as error:
        return Fault(Kind.TRANSFORM, str(error), variable=variable)
    except Exception as error:
        return Fault(Kind.TRANSFORM, f"its transform raised {error!r}", variable=variable)
    outcome = fitted(variable, assignment.value, value.shape, dtype, plan.options, plan.listing)
    if isinstance(outcome, Fault):
        return outcome
    job.serve(replace(assignment, fit=outcome), tensor)
    return None


def _with_loaders_tried(plan: Plan, source: Source) -> Plan:
    faults = {id(handover): fault for handover in plan.handovers if (fault := _trial(handover, source))}
    kept = tuple(handover for handover in plan.handovers if id(handover) not in faults)
    return replace(plan, handovers=kept).with_faults(faults.values()) if faults else plan


def _trial(handover: Handover, source: Source) -> Fault | None:
    try:
        values = {key: source.value_of(entry) for key, entry in handover.entries.items()}
    except SessInitError as error:
        return unreadable(error, handover.variables)
    try:
        handover.loader.load(values, handover.spare, trial=True)
    except Exception as error:
        entries = tuple(handover.entries.values())
        who = ", ".join(variable.shown for variable in handover.variables[:3]) or entries[0].label
        cause = f"{who}: it loads its stored values itself, and refused them: {' '.join(str(error).split())[:400]}"
        remedy = "Use ignore= or ignore_mismatch=True to skip it." if handover.skippable else _KEEP_THE_WORDS
        return Fault(Kind.MISFIT, cause, remedy, None, entries, handover.variables, handover.skippable)
    return None


def _verify(jobs: list[Job], show: bool | None, may_hold: bool) -> list[tuple[Source, Fault]]:
    """Check every checksum. A load small enough to hold is read into its buffers at once, and so only once."""
    hold = may_hold and total_bytes(jobs) <= _HELD_BYTES and len(jobs) <= _HELD_JOBS
    damage = []

    def verify(job: Job) -> None:
        try:
            if hold:
                job.fill()
            elif job.shard is None or job.shard is job.variable.parts[0]:
                for entry in job.assignment.value.entries:
                    job.source.tensors[entry.name].check()
        except SessInitError as error:
            damage.append((job.source, unreadable(error, (job.variable,))))

    streams = hold or all(job.source.tensors[e.name].streams for job in jobs for e in job.assignment.value.entries)
    _follow(pipeline.run(jobs, verify, Job.allocate if hold else None, bounded=not streams), "Checking", jobs, show)
    return damage


def _follow(tasks: Generator[list[Job], None, None], title: str, jobs: list[Job], show: bool | None) -> None:
    with contextlib.closing(tasks), progress.bar(title, total_bytes(jobs), show) as advance:
        for task in tasks:
            advance(total_bytes(task))


def damage_in(source: Source, entries: Collection[Entry], show: bool | None) -> list[Fault]:
    """What is wrong with these entries, for callers that cannot wait until variables are matched to them."""
    if faults := _fetch(source, entries, show):
        return faults
    with progress.bar("Checking", sum(entry.nbytes for entry in entries), show) as advance:
        for entry in entries:
            try:
                source.tensors[entry.name].check()
            except SessInitError as error:
                faults.append(unreadable(error))
            advance(entry.nbytes)
    return faults


def digest(jobs: list[Job], variables: list[Variable]) -> int:
    """A fingerprint of what each variable would get. They count by position, since automatic names may differ."""
    total, positions = 0, {variable: position for position, variable in enumerate(variables, 1)}
    for job in jobs:
        if not job.variable.is_spread:
            value = np.ascontiguousarray(job.stored_value())
        elif job.parts[0] is job.variable.parts[0]:
            value = np.ascontiguousarray(job.first_rows())  # each process reads other parts, and all read these
        else:
            continue
        data = b"".join(value.flat) if value.dtype.hasobject else dtypes.as_bytes(value)
        total += positions[job.variable] * crc32c(data)
    return total % (1 << 48)  # the workers add theirs up in 64 bits
