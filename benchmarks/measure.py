"""One measurement in this process: measure.py WORKLOAD write|ours|peer|floor FOLDER. Linux only."""

import contextlib
import gc
import json
import os
import re
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from workloads import WORKLOADS, Workload, ours, value


def proc_number(file: str, key: str) -> int:
    return int(re.findall(rf"{key}:\s*(\d+)", Path("/proc/self", file).read_text())[0])


@contextlib.contextmanager
def measured() -> Iterator[dict[str, float]]:
    """Seconds, and the peak of resident memory above what there was before."""
    result: dict[str, float] = {}
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")
    before, start = proc_number("status", "VmRSS"), time.perf_counter()
    yield result
    result["seconds"] = time.perf_counter() - start
    result["extra_mib"] = (proc_number("status", "VmHWM") - before) / 1024


def set_cache(paths: list[str], cold: bool) -> None:
    for path in paths:
        with open(path, "rb", buffering=0) as file:
            if cold:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            else:
                buffer = bytearray(1 << 16)
                while file.readinto(buffer):
                    pass


def floor(work: Workload, folder: str) -> dict[str, float]:
    """Two threads reading the same bytes into memory that is already touched."""
    path = max(work.data_files(folder), key=os.path.getsize)
    memory = np.ones(os.path.getsize(path), np.uint8).data
    set_cache([path], work.cold)
    with open(path, "rb") as file, ThreadPoolExecutor(2) as pool, measured() as result:
        step = 4 << 20
        list(pool.map(lambda at: os.preadv(file.fileno(), [memory[at : at + step]], at), range(0, len(memory), step)))
    return result


def load(work: Workload, side: str, folder: str) -> dict[str, float]:
    call = ours() if side == "ours" else work.peer()
    model = work.model(work.shapes)
    model.prepare()
    set_cache(work.data_files(folder), work.cold)
    with measured() as result:
        call(model, os.path.join(folder, work.file))
        added = model.first_update()
    for index, variable in enumerate(model.variables):
        if not np.array_equal(model.read(index), value(index, tuple(variable.shape)) + np.float32(added)):
            raise SystemExit(f"{side} loaded a wrong value into variable {index}")
    return result


if __name__ == "__main__":
    name, side, folder = sys.argv[1:]
    work = WORKLOADS[name]
    if side == "write":
        work.write(work, os.path.join(folder, work.file))
    print(json.dumps({} if side == "write" else floor(work, folder) if side == "floor" else load(work, side, folder)))
