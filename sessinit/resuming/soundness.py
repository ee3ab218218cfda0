"""Whether a save is fit to resume from."""

import numpy as np

from sessinit.core import dtypes
from sessinit.core.errors import SessInitError, file_error
from sessinit.loading import progress
from sessinit.sources.source import Source

_STRIP = 1 << 20


def require_intact(source: Source) -> None:
    entries = source.entries.values()
    with progress.bar("Checking", sum(entry.nbytes for entry in entries), None) as advance:
        source.fetch(entries)
        for entry in entries:
            source.tensors[entry.name].check()
            advance(entry.nbytes)


def require_no_nan(source: Source) -> None:
    for entry in source.weights():
        if dtypes.kind(entry.dtype) == "float" and any_nan(source.read(entry.name)):
            raise has_nan(source.path, entry.label)


def any_nan(array: np.ndarray) -> bool:
    if dtypes.kind(array.dtype.name) not in ("float", "complex"):
        return False
    flat = array.reshape(-1)
    return any(np.isnan(flat[start : start + _STRIP]).any() for start in range(0, flat.size, _STRIP))


def has_nan(path: str, name: str) -> SessInitError:
    return file_error(path, f"'{name}' holds NaN", is_damage=True)


def none_is_sound(folder: str, faults: list[str]) -> SessInitError:
    listed = "".join(f"\n  - {fault}" for fault in faults[:8])
    return SessInitError(
        f"{folder}: every checkpoint of this run is damaged, holds NaN or is still being written:{listed}\n"
        "Try again once nothing writes there, restore one from a backup, or start afresh in another folder."
    )
