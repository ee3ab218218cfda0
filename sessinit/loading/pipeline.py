"""Running jobs on threads, in order, with a bound on the memory in flight."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

from sessinit.core.limits import MIB
from sessinit.loading.jobs import Job, in_groups

_TASK_BYTES, _TASK_JOBS = 4 * MIB, 1000
_IN_FLIGHT = 24 * MIB
_PAIR_IN_FLIGHT = 64 * MIB  # two large jobs may run side by side up to this size
_WORTH_A_THREAD = 64 << 10  # per job; below it, threads only fight over the interpreter


def run(
    jobs: Iterable[Job],
    work: Callable[[Job], None],
    prepare: Callable[[Job], None] | None = None,
    bounded: bool = True,
) -> Generator[list[Job], None, None]:
    """Yield groups of finished jobs. `prepare` runs on the caller's thread, `work` on any. Close it when done.

    Buffers are allocated in `prepare` because TensorFlow's scopes belong to the caller's thread.
    """

    def run_task(task: list[Job]) -> list[Job]:
        for job in task:
            work(job)
        return task

    pool = ThreadPoolExecutor(min(4, os.cpu_count() or 1), "sessinit")
    flying: deque[tuple[Future, int]] = deque()
    try:
        for task in in_groups(jobs, _TASK_BYTES, _TASK_JOBS):
            size = sum(job.nbytes for job in task)
            inline = size < _WORTH_A_THREAD * len(task)
            while flying and (inline or not _has_room(flying, size, bounded)):
                yield flying.popleft()[0].result()
            for job in task if prepare else ():
                prepare(job)  # type: ignore[misc]
            if inline:
                yield run_task(task)
            else:
                flying.append((pool.submit(run_task, task), size))
        while flying:
            yield flying.popleft()[0].result()
    finally:
        pool.shutdown(cancel_futures=True)


def _has_room(flying: deque[tuple[Future, int]], size: int, bounded: bool) -> bool:
    if not bounded:
        return len(flying) < 8
    return size + sum(held for _, held in flying) <= (_PAIR_IN_FLIGHT if len(flying) == 1 else _IN_FLIGHT)
