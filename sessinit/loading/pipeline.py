"""Running jobs on threads, in order, with a bound on the memory in flight."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future
from typing import NamedTuple

from sessinit.core.limits import MIB
from sessinit.core.threads import Pool
from sessinit.loading.jobs import Job, in_groups, total_bytes

_TASK_BYTES, _TASK_JOBS = 4 * MIB, 1000
_IN_FLIGHT = 24 * MIB
_PAIR_IN_FLIGHT = 64 * MIB  # two large jobs may run side by side up to this size
_WORTH_A_THREAD = 64 << 10  # per job; below it, threads only fight over the interpreter


class _Task(NamedTuple):
    jobs: list[Job]
    size: int
    future: Future | None  # None: done on the caller's thread

    def finished(self) -> list[Job]:
        if self.future:
            self.future.result()
        return self.jobs


def run(
    jobs: Iterable[Job],
    work: Callable[[Job], None],
    prepare: Callable[[Job], None] | None = None,
    bounded: bool = True,
) -> Generator[list[Job], None, None]:
    """Yield groups of finished jobs. `prepare` runs on the caller's thread, `work` on any. Close it when done.

    Buffers are allocated in `prepare` because TensorFlow's scopes belong to the caller's thread.
    """

    def run_all(group: list[Job]) -> None:
        for job in group:
            work(job)

    pool = Pool(min(4, os.cpu_count() or 1))
    flying: deque[_Task] = deque()
    try:
        for group in in_groups(jobs, _TASK_BYTES, _TASK_JOBS):
            size = total_bytes(group)
            while flying and (not flying[0].future or not _has_room(flying, size, bounded)):
                yield flying.popleft().finished()
            if prepare:
                for job in group:
                    prepare(job)
            if size < _WORTH_A_THREAD * len(group):
                # It waits in line, done, so that a bias between two kernels does not hold up the second.
                run_all(group)
                flying.append(_Task(group, size, None))
            else:
                flying.append(_Task(group, size, pool.submit(run_all, group)))
        while flying:
            yield flying.popleft().finished()
    finally:
        pool.shutdown(cancel_futures=True)


def _has_room(flying: deque[_Task], size: int, bounded: bool) -> bool:
    on_threads = sum(task.future is not None for task in flying)
    if not bounded:
        return on_threads < 8
    return size + sum(task.size for task in flying) <= (_PAIR_IN_FLIGHT if on_threads == 1 else _IN_FLIGHT)
