"""Moving checked values into their variables, in bounded batches."""

import contextlib
from collections.abc import Generator, Iterable

from sessinit.core.live import Part
from sessinit.loading import pipeline, progress
from sessinit.loading.jobs import Job, in_groups
from sessinit.sources.source import Source
from sessinit.targets.target import Writer

_RECHECK_BYTES = 32 << 20
_BATCH_JOBS = 2000


def write(jobs: list[Job], writer: Writer, sources: Iterable[Source], done: list[Part], show: bool | None) -> None:
    """Each part is added to `done` once it no longer has its old value."""

    def fill(job: Job) -> None:
        done.extend(part for part, buffer in zip(job.parts, job.buffers, strict=True) if buffer.tensor is not None)
        job.fill()

    def filled() -> Generator[Job, None, None]:
        unchecked = 0
        with contextlib.closing(pipeline.run(jobs, fill, lambda job: job.allocate(in_place=True))) as tasks:
            for task in tasks:
                unchecked += sum(job.nbytes for job in task)
                if unchecked >= _RECHECK_BYTES or task[-1] is jobs[-1]:
                    unchecked = 0
                    for source in sources:
                        source.require_unchanged()
                yield from task

    batches = list(in_groups(jobs, writer.batch_bytes, _BATCH_JOBS))
    ready = (job for job in jobs) if all(job.buffers for job in jobs) else filled()
    with (
        contextlib.closing(ready),
        writer.expecting([[part for job in batch for part in job.parts] for batch in batches]),
        progress.bar("Loading", sum(job.nbytes for job in jobs), show) as advance,
    ):
        for batch in batches:
            for _ in batch:
                next(ready)
            writer.assign([pair for job in batch for pair in zip(job.parts, job.buffers, strict=True)], done)
            for job in batch:
                job.buffers = []
            advance(sum(job.nbytes for job in batch))
