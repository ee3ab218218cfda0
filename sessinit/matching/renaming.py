"""Stepping through wrappers, and applying `rename`."""

import re
from collections.abc import Iterator, Mapping

from sessinit.core import roles
from sessinit.core.errors import some
from sessinit.core.stored import Listing
from sessinit.matching.options import Rename

_WRAPPER = re.compile(r"(state_dict|model_state_dict|model_state|model|module|_orig_mod)[/.]")
_NESTED_DICT = re.compile(r"[^/.]+/")


def wrappers(listing: Listing, names: Mapping[str, str]) -> Iterator[str]:
    """ "", then each longer run of containers that wraps all the weights."""
    yield ""
    weights = [
        name for key, name in names.items() if listing.entries[key].role == roles.WEIGHT and key not in listing.orphans
    ]
    wrapper = ""
    while weights:
        found = _WRAPPER.match(weights[0], len(wrapper))
        if not found and "PyTorch" in listing.format:
            found = _NESTED_DICT.match(weights[0], len(wrapper))
        if not found or not all(name.startswith(wrapper + found[0]) for name in weights):
            return
        wrapper += found[0]
        yield wrapper


def renamed(names: list[str], rename: Rename | None) -> tuple[list[str], list[str]]:
    """The new names, and the faults of the rules."""
    if rename is None:
        return names, []
    rules = rename.items() if isinstance(rename, Mapping) else [(None, rename)]
    faults = []
    for pattern, replacement in rules:
        rule = "the rename function" if pattern is None else f"the rename rule '{getattr(pattern, 'pattern', pattern)}'"
        try:
            if pattern is None:
                after = [replacement(name) for name in names]
            else:
                substitute = re.compile(pattern).sub
                after = [substitute(replacement, name) for name in names]
        except Exception as error:
            return names, [f"{rule} raised {error!r}. It must handle every stored name."]
        if wrong := [name for name, new in zip(names, after, strict=True) if not isinstance(new, str)]:
            return names, [f"{rule} returned no string for {some(wrong)}. Use ignore= to drop an entry."]
        if after == names:
            faults.append(f"{rule} changes no name. Mend or remove it; the names it sees are like {some(names, 3)}.")
        names = after
    return names, faults


def collisions(before: list[str], after: list[str]) -> list[str]:
    origins: dict[str, dict[str, None]] = {}
    for old, new in zip(before, after, strict=True):
        origins.setdefault(new, {})[roles.bare(old)] = None
    return [
        f"rename gives {some(olds)} the one name '{new}'. Make the rules more specific, or ignore= all but one."
        for new, olds in origins.items()
        if len(olds) > 1
    ]
