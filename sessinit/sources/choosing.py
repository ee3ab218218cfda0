"""Choosing one of a folder's checkpoints: the best, or the newest that is whole."""

import math
import re
import string
from collections.abc import Callable

from sessinit.core.errors import SessInitError, file_error
from sessinit.core.faults import Fault
from sessinit.core.text import natural_key
from sessinit.sources import files, runs
from sessinit.sources.locate import Location, locate
from sessinit.sources.source import Source

_NUMBER = r"[-+]?(?:(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?|inf|nan)"


def best_checkpoint(folder: files.PathLike, pattern: str, by: str, mode: str = "max") -> str | None:
    """The path in `folder` whose name fits `pattern` with the highest (or lowest) number in the field `by`.

    `pattern` is the format string that named the files, such as "net_{epoch}_{acc:.3f}.pt". It serves
    single files and checkpoint prefixes. Of equal scores the later name wins. None if nothing fits.
    """
    if mode not in ("max", "min"):
        raise SessInitError(f'mode must be "max" or "min", not {mode!r}.')
    folder = files.as_path(folder)
    expression = _expression(pattern, by)
    names = files.names_in(folder)
    whole = [name.removesuffix(".index") for name in names if name.endswith(".index")]
    whole += [name for name in names if runs.prefix_of(name) == name]
    whole += [runs.prefix_of(name).split("-?????-of-")[0] for name in names if "?????" in runs.prefix_of(name)]
    scored = []
    for name in whole:
        match = expression.fullmatch(name) or expression.fullmatch(name + ".index")
        if match and not math.isnan(score := float(match["score"])):
            scored.append((score if mode == "max" else -score, natural_key(name), name))
    return files.join(folder, max(scored)[2]) if scored else None


def _expression(pattern: str, by: str) -> re.Pattern:
    try:
        pieces = list(string.Formatter().parse(pattern))
    except (ValueError, TypeError) as error:
        raise SessInitError(f"The pattern {pattern!r} is no format string: {error}.") from error
    fields = [field for _, field, _, _ in pieces]
    if by not in fields:
        raise SessInitError(f"The pattern {pattern!r} has no field {{{by}}}. Name one of its fields in by=.")
    expression = ""
    for position, (literal, field, _, _) in enumerate(pieces):
        expression += re.escape(literal)
        if position == fields.index(by):
            expression += f"(?P<score> *{_NUMBER})"
        elif field is not None and ((not position and not literal) or re.search("name|model|tag", field)):
            expression += ".+?"
        elif field is not None:
            # Stopping at the next separator keeps "net_{epoch}_{acc}" off another model's "net_big_3_0.9".
            following = pieces[position + 1][0][:1] if position + 1 < len(pieces) else ""
            expression += f"(?:{_NUMBER}|[^{re.escape(following)}]+?)" if following else ".+?"
    return re.compile(expression)


def newest_whole(folder: str, damage_in: Callable[[Source], list[Fault]]) -> tuple[Location | None, list[str]]:
    """The run's newest checkpoint in which `damage_in` finds nothing, and warnings about the saves passed over."""
    if files.is_file(folder) or files.is_file(folder + ".index"):
        raise file_error(folder, "is a file or checkpoint, not a run folder", "Pass its folder, or use SmartInit.")
    warnings = [
        f"Passed over {files.join(folder, name)}, a save that was cut off."
        for name in files.names_in(folder)
        if re.search(r"_temp(_[0-9a-f]+)?$|\.tempstate[0-9]+$", name)
    ]
    names = runs.checkpoints_in(folder, unfinished=True) or runs.weight_files_in(folder)
    state = files.join(folder, runs.STATE_FILE)
    if runs.is_state_file(state):
        try:
            current = runs.base_name(runs.named_by_state(state)[0])
        except SessInitError as error:
            warnings.append(str(error))
        else:
            names = [name for name in names if runs.series_of(name) == runs.series_of(current)] or names
            names += [current] * (
                current not in names and (not names or runs.series_of(current) == runs.series_of(names[0]))
            )
    faults = []
    for name in reversed(runs.in_one_series(folder, names)):
        try:
            return _verified(files.join(folder, name), damage_in), warnings
        except SessInitError as error:
            faults.append(str(error))
            warnings.append(f"Passed over {name}: {error}")
    if faults:
        listed = "".join(f"\n  - {fault}" for fault in faults)
        raise SessInitError(
            f"{folder}: every checkpoint of this run is damaged:{listed}\n"
            "Restore one from a backup, or empty the folder to start afresh."
        )
    return None, warnings


def _verified(path: str, damage_in: Callable[[Source], list[Fault]]) -> Location:
    location = locate(path)
    with location.open() as source:
        if faults := damage_in(source):
            raise SessInitError(str(faults[0]))
    return location
