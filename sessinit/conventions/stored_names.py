"""What writers put around a weight's name: a checkpoint's suffix, and the containers of a training script."""

import re
from collections.abc import Iterator, Mapping

from sessinit.core import roles
from sessinit.core.entries import Entry
from sessinit.core.stored import Listing

VALUE_SUFFIX = "/.ATTRIBUTES/VARIABLE_VALUE"  # ends each key of an object checkpoint
_WRAPPER = re.compile(r"(state_dict|model_state_dict|model_state|model|module|_orig_mod)[/.]")
_NESTED_DICT = re.compile(r"[^/.]+/")


def stored_names(entry: Entry, wrapper: str = "") -> list[str]:
    """What a pattern may call the entry, with and without the wrapper."""
    key = roles.bare(entry.name)
    names = [entry.label, key, key.removesuffix(VALUE_SUFFIX)]
    if entry.variable_name:
        names.append(entry.variable_name)
    if entry.leaf:
        names.append(entry.shown())
    return [*names, *(name.removeprefix(wrapper) for name in names)] if wrapper else names


def public_label(attribute: str) -> str:
    """Keras 3 holds a weight that LoRA can adapt under a private attribute."""
    return attribute[1:] if attribute in ("_kernel", "_embeddings") else attribute


def wrappers(listing: Listing, names: Mapping[Entry, str]) -> Iterator[str]:
    """No wrapper, then each longer run of containers that wraps all the weights."""
    yield ""
    weights = [name for entry, name in names.items() if entry.role == roles.WEIGHT and entry not in listing.orphans]
    wrapper = ""
    while weights:
        found = _WRAPPER.match(weights[0], len(wrapper))
        if not found and ("PyTorch" in listing.format or listing.averages):
            found = _NESTED_DICT.match(weights[0], len(wrapper))
            if found and "PyTorch" not in listing.format and found[0] != "params/":
                return
        if not found or not all(name.startswith(wrapper + found[0]) for name in weights):
            return
        wrapper += found[0]
        yield wrapper
