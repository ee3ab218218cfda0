"""The last step: moving checked values into their variables, in bounded batches."""

import contextlib
import math
from collections.abc import Collection, Generator

import numpy as np

from sessinit.backends import optimizers
from sessinit.backends.target import Target, Writer
from sessinit.core import dtypes
from sessinit.core.errors import SessInitError, some
from sessinit.core.live import Optimizer, Variable
from sessinit.core.text import printable
from sessinit.loading import pipeline, progress, signals
from sessinit.loading.chain import OpenChain
from sessinit.loading.check import Checked, Stage
from sessinit.loading.jobs import Job, in_groups, total_bytes
from sessinit.report import render
from sessinit.report.name_lists import folded
from sessinit.sources.source import Source

_RECHECK_BYTES = 32 << 20


def commit(opened: OpenChain, checked: Checked, target: Target, subject: object) -> None:
    # Each is entered before it changes, so that an interrupt cannot hide one. A set would take five times the memory.
    touched: list[Variable] = []
    for stage in checked.stages:
        try:
            _commit_stage(opened, stage, target, touched)
        except BaseException as error:
            written = set(touched)
            raise _stopped(error, opened, [v.name for v in target.model.variables if v in written]) from error
        if stage.then:
            stage.then.run(subject)


def _commit_stage(opened: OpenChain, stage: Stage, target: Target, touched: list[Variable]) -> None:
    for handover, source in stage.handovers:
        values = {key: source.value_of(entry) for key, entry in handover.entries.items()}
        touched.extend(handover.variables)
        handover.loader.load(values, handover.spare, trial=False)
    _write(stage.jobs, target.writer, opened.sources.values(), touched, opened.chain.show_progress)
    written = {job.variable for job in stage.jobs} if target.model.averages else set()
    behind = {average: w for average, w in target.model.averages.items() if w in written and average not in written}
    _start_from_their_weights(behind, target.writer, touched)
    target.after_load(touched, bool(stage.handovers))
    for node, obj in target.objects.items():
        if isinstance(node, Optimizer) and not set(node.children.values()).isdisjoint(touched):
            optimizers.unhook(obj, unless=opened)  # an earlier load's slots must not arrive over this one


def _start_from_their_weights(averages: dict[Variable, Variable], writer: Writer, touched: list[Variable]) -> None:
    """A moving average that the source lacks would otherwise remember the weight from before the load."""
    batches: list[list[Variable]] = [[]]
    size = 0
    for average in averages:
        size += math.prod(average.sizes) * dtypes.itemsize(average.dtype)
        batches[-1].append(average)
        if size > writer.batch_bytes // 2:
            batches.append([])
            size = 0
    for batch in filter(None, batches):
        touched.extend(batch)
        write_values(writer, dict(zip(batch, writer.read_all([averages[average] for average in batch]), strict=True)))


def write_values(writer: Writer, values: dict[Variable, np.ndarray]) -> None:
    """Assign arrays that are at hand, as one batch."""
    buffers = []
    for variable, value in values.items():
        for part in variable.parts:
            piece = value[part.region or ...]
            buffers.append(writer.allocate(part, piece.shape, variable.dtype, False))
            dtypes.copy_into(buffers[-1].array, piece)
    with writer.expecting([[buffer.part for buffer in buffers]]), signals.postponed():
        writer.assign(buffers, lambda index: None)


def _write(
    jobs: list[Job], writer: Writer, sources: Collection[Source], touched: list[Variable], show: bool | None
) -> None:
    def fill(job: Job) -> None:
        if any(buffer.tensor is not None for buffer in job.buffers):
            touched.append(job.variable)
        job.fill()

    def filled() -> Generator[Job, None, None]:
        unchecked = 0
        with contextlib.closing(pipeline.run(jobs, fill, lambda job: job.allocate(in_place=True))) as tasks:
            for task in tasks:
                unchecked += total_bytes(task)
                if unchecked >= _RECHECK_BYTES or task[-1] is jobs[-1]:
                    unchecked = 0
                    for source in sources:
                        source.require_unchanged()
                yield from task

    batches = list(in_groups(jobs, writer.batch_bytes, writer.batch_jobs))
    is_held, ready = all(job.buffers for job in jobs), filled()  # a small load was read when it was checked
    with (
        contextlib.closing(ready),
        writer.expecting([part for job in batch for part in job.parts] for batch in batches),
        progress.bar("Loading", total_bytes(jobs), show) as advance,
    ):
        for batch in batches:
            if not is_held:
                for _ in batch:
                    next(ready)
            _assign(batch, writer, touched)
            advance(total_bytes(batch))


def _assign(batch: list[Job], writer: Writer, touched: list[Variable]) -> None:
    owners = [job.variable for job in batch for _ in job.buffers]
    with signals.postponed():
        writer.assign([buffer for job in batch for buffer in job.buffers], lambda index: touched.append(owners[index]))
    for job in batch:
        job.buffers = ()


def _stopped(error: BaseException, opened: OpenChain, written: list[str]) -> BaseException:
    interrupted = isinstance(error, KeyboardInterrupt)
    if interrupted:
        cause = "it was interrupted."
    elif isinstance(error, SessInitError):
        cause = str(error)
    else:  # some frameworks' errors leave their message out of their repr
        cause = f"{type(error).__name__}: {getattr(error, 'message', None) or error}"
    message = printable(
        f"The load from {some(source.path for source in opened.sources.values())} stopped midway: {cause} "
        f"Variables written ({len(written):,}): {folded(written, 40) or 'none'}. Load again before you use the model."
    )
    if not interrupted and not isinstance(error, Exception):
        render.logger.error("%s", message)
        vars(error)["written"] = written
        return error
    stopped = KeyboardInterrupt(message) if interrupted else SessInitError(message)
    vars(stopped)["written"] = written
    return stopped
