"""Choosing the best of a folder's checkpoints, by a metric in their names."""

import math
import re

from sessinit.core.errors import SessInitError, file_error, some
from sessinit.sources import files, runs, save_order
from sessinit.sources.locate import locate
from sessinit.sources.save_names import NUMBER, TEXT_FIELD, Pattern

_SUFFIX = "|".join(map(re.escape, (".weights", *runs.WEIGHT_SUFFIXES, *runs.EXPORT_SUFFIXES)))
_SUFFIXES = re.compile(f"({_SUFFIX})+$")
_USUAL_WORDS = {"epoch", "ep", "e", "step", "val", "loss", "acc", "accuracy", "nan", "inf"}


def best_checkpoint(folder: files.PathLike, pattern: files.PathLike, by: str, mode: str = "max") -> str | None:
    """The path in `folder` whose name fits `pattern` with the highest (or lowest) number in the field `by`.

    Of equal scores the newer save wins. It returns None if nothing fits. It raises if saves nearly do, or if the best
    one is incomplete.

    Args:
        folder: Where the files or checkpoint prefixes are.
        pattern: The format string that named them, such as "net_{epoch}_{acc:.3f}.pt". It may begin with the folder.
        by: The field to compare.
        mode: "max" or "min".

    >>> for name in ("saves/net_1_0.91.npz", "saves/net_2_0.85.npz"):
    ...     save_checkpoint_vars({"w": 0.0}, name)
    >>> best_checkpoint("saves", "net_{epoch}_{acc}.npz", by="acc")
    'saves/net_1_0.91.npz'
    """
    if mode not in ("max", "min"):
        raise SessInitError(f'mode must be "max" or "min", not {mode!r}.')
    folder, pattern = files.as_path(folder), files.as_path(pattern)
    if by not in Pattern(pattern).fields:
        raise SessInitError(f"The pattern {pattern!r} has no field {{{by}}}. Name one of its fields in by=.")
    scored = []
    for save in save_order.by_name(save_order.fitting(folder, pattern)):
        text = dict(save.fields)[by]
        if re.fullmatch(f" *{NUMBER}", text) and not math.isnan(float(text)):
            scored.append((float(text), files.join(folder, save.text.removesuffix(".index"))))
    for _, path in sorted(scored, key=lambda pair: pair[0], reverse=mode == "max"):
        if runs.prefix_of(path) != path:
            continue
        if runs.is_complete(path):
            return path
        home, name = files.split(path)
        has_parts = name in (*runs.checkpoints_in(home, unfinished=True), *map(runs.index_of, files.names_in(home)))
        if has_parts or files.is_folder(path):
            locate(path).open().close()  # raises with the name of the missing file
            return path
    home, own_name = files.split(pattern.rstrip("/"))
    places = [folder, home] if home else [folder]  # a whole filepath may show that the folder is mistyped
    if near := [name for place in places for name in _nearly_fitting(place, Pattern(own_name))]:
        cause = (
            f"no whole save in it fits the pattern {pattern!r} with a number for {by}, though there are {some(near)}"
        )
        raise file_error(folder, cause, "Give their folder and the pattern that named them, with its suffix.")
    return None


def _nearly_fitting(folder: str, pattern: Pattern) -> list[str]:
    """The saves with the pattern's own words, whatever their separators, numbers, case and suffix."""
    own, optional = _words(pattern.literal), _words(" ".join(pattern.fields))
    has_free_text = any(TEXT_FIELD.search(field) for field in pattern.fields)
    near = []
    for name in dict.fromkeys(map(runs.prefix_of, files.names_in(folder))):
        words = _words(name)
        is_alike = own - optional <= words and (has_free_text or words <= own | optional)
        if is_alike and re.search("[0-9]", _SUFFIXES.sub("", name)):
            near.append(name)
    return near


def _words(text: str) -> set[str]:
    return set(re.findall(r"[^\W\d_]+", _SUFFIXES.sub("", text).lower())) - _USUAL_WORDS
