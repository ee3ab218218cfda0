"""Whether a save is fit to resume from."""

import re

import numpy as np

from sessinit.core import dtypes
from sessinit.core.errors import SessInitError, file_error
from sessinit.loading import progress
from sessinit.sources import files
from sessinit.sources.source import Source

_STRIP = 1 << 20
_SHORTEST_HEADER = 8
_WRITTEN_FIRST = re.compile(r"\.data-|_temp|\.tempstate|^(variables|assets)$")  # within a save's own folder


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


def require_damage(error: SessInitError) -> None:
    """Raise the error unless it shows that the save itself is at fault.

    After any other failure the save may be sound, and going on from an older one would overwrite its work.
    """
    if not error.is_damage:
        raise error


def is_unfinished(path: str) -> bool:
    """Whether a save that does not open lacks a file, or holds next to nothing, as after a power cut.

    This goes by listings, which raise where the disk fails. Asking for one file would only say that it is absent.
    """
    folder, name = files.split(path.rstrip("/"))
    listed = files.names_in(folder)
    if name not in listed:
        has_data = any(other.startswith(name + ".data-") for other in listed)
        return "?????" not in name and not (has_data and name + ".index" in listed)
    if files.is_folder(path):
        return all(map(_WRITTEN_FIRST.search, files.names_in(path)))
    with files.File(path) as file:
        return len(file.read(0, min(file.size, 4096)).rstrip(b"\0")) < _SHORTEST_HEADER


def none_is_sound(folder: str, faults: list[str]) -> SessInitError:
    listed = "".join(f"\n  - {fault}" for fault in faults[:8])
    return SessInitError(
        f"{folder}: every checkpoint of this run is damaged, holds NaN or is still being written:{listed}\n"
        "Try again once nothing writes there, restore one from a backup, or start afresh in another folder."
    )
