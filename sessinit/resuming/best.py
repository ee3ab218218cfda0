"""Choosing the best of a folder's checkpoints, by a metric in their names."""

import math
import re
import string

from sessinit.core.errors import SessInitError
from sessinit.core.text import natural_key
from sessinit.resuming.names import NUMBER
from sessinit.sources import files, runs


def best_checkpoint(folder: files.PathLike, pattern: str, by: str, mode: str = "max") -> str | None:
    """The path in `folder` whose name fits `pattern` with the highest (or lowest) number in the field `by`.

    Of equal scores the later name wins. It returns None if nothing fits.

    Args:
        folder: Where the files or checkpoint prefixes are.
        pattern: The format string that named them, such as "net_{epoch}_{acc:.3f}.pt".
        by: The field to compare.
        mode: "max" or "min".

    >>> for name in ("saves/net_1_0.91.npz", "saves/net_2_0.85.npz"):
    ...     save_checkpoint_vars({"w": 0.0}, name)
    >>> best_checkpoint("saves", "net_{epoch}_{acc}.npz", by="acc")
    'saves/net_1_0.91.npz'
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
            expression += f"(?P<score> *{NUMBER})"
        elif field is not None and ((not position and not literal) or re.search("name|model|tag", field)):
            expression += ".+?"
        elif field is not None:
            # Stopping at the next separator keeps "net_{epoch}_{acc}" off another model's "net_big_3_0.9".
            following = pieces[position + 1][0][:1] if position + 1 < len(pieces) else ""
            expression += f"(?:{NUMBER}|[^{re.escape(following)}]+?)" if following else ".+?"
    return re.compile(expression)
