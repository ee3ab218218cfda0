"""Moving checked values into their variables, in bounded batches."""

import contextlib
from collections.abc import Iterable

from sessinit.core.live import Part
from sessinit.loading import pipeline, progress
from sessinit.loading.jobs import Job
from sessinit.sources.source import Source
from sessinit.targets.target import Writer

_RECHECK_BYTES = 32 << 20


def write(
    jobs: list[Job], writer: Writer, sources: Iterable[Source], done: list[Part], show: bool | None
) -> None:
    """Each part is added to `done` once it is written."""

    def require_unchanged() -> None:
        for source in sources:
            source.require_unchanged()

    def flush() -> None:
        writer.assign([pair for job in ready for pair in zip(job.parts, job.buffers, strict=True)], done)
        for job in ready:
            job.buffers = []
        ready.clear()

    held = all(job.buffers for job in jobs)
    tasks = ([job] for job in jobs) if held else pipeline.run(jobs, Job.fill, Job.allocate)
    ready: list[Job] = []
    gathered = unchecked = 0
    batch_bytes = max(writer.batch_bytes, 1 << 20)
    with contextlib.closing(tasks), progress.bar("Loading", sum(job.nbytes for job in jobs), show) as advance:
        for task in tasks:
            size = sum(job.nbytes for job in task)
            ready += task
            gathered, unchecked = gathered + size, unchecked + size
            if unchecked >= _RECHECK_BYTES and not held:
                require_unchanged()
                unchecked = 0
            if gathered >= batch_bytes:
                flush()
                advance(gathered)
                gathered = 0
        if not held:
            require_unchanged()
        flush()
