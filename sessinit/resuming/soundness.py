"""Whether a save is fit to resume from."""

from sessinit.core import dtypes, roles
from sessinit.core.errors import SessInitError, file_error
from sessinit.loading import progress
from sessinit.sources.saves.tensor_file import any_nan
from sessinit.sources.source import Source

TRAINED = (roles.WEIGHT, roles.OPTIMIZER, roles.AVERAGE)  # NaN in these ends up in the model. A metric may be NaN.


def require_sound(source: Source, may_hold_nan: bool = True) -> None:
    """Verify every checksum, and look for NaN unless the save is known to have none."""
    entries = source.entries.values()
    with progress.bar("Checking", sum(entry.nbytes for entry in entries), None) as advance:
        source.fetch(entries)
        for entry in entries:
            is_trained = entry.role in TRAINED and dtypes.kind(entry.dtype) == "float"
            if may_hold_nan and is_trained and any_nan(source.read(entry.name)):
                raise has_nan(source.path, entry.label)
            source.tensors[entry.name].check()
            advance(entry.nbytes)


def has_nan(path: str, name: str) -> SessInitError:
    return file_error(path, f"'{name}' holds NaN", is_damage=True)


def none_is_sound(folder: str, faults: list[str]) -> SessInitError:
    listed = "".join(f"\n  - {fault}" for fault in faults[:8])
    return SessInitError(
        f"{folder}: every checkpoint of this run is damaged, holds NaN or is still being written:{listed}\n"
        "Try again once nothing writes there, restore one from a backup, or start afresh in another folder."
    )
