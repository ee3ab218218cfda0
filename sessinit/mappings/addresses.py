"""Finding a mapping's names again, in a model or a file whose counters have shifted or that has another wrapper."""

import re
from collections.abc import Collection, Container, Iterable, Iterator, Mapping

from sessinit.core.errors import SessInitError, some
from sessinit.core.layer_names import automatic_kind, split_counter
from sessinit.core.live import Model, Variable
from sessinit.core.stored import Entry, Listing
from sessinit.mappings.mapping import Section, WeightMapping

# The same tensor, as older and newer versions of PyTorch and its libraries call it.
_FORMER = {
    "gamma": "weight",
    "beta": "bias",
    "weight_g": "parametrizations.weight.original0",
    "weight_v": "parametrizations.weight.original1",
}


def without_counters(names: Iterable[str], kinds: Container[str]) -> dict[str, str]:
    """Each name with `dense_7` as `dense[2/3]`: the second of the three automatically named Dense layers there."""
    split = {name: name.split("/") for name in names}
    counters: dict[tuple[str, ...], set[int]] = {}
    for parts in split.values():
        for depth, part in enumerate(parts[:-1]):
            if kind := automatic_kind(part, kinds):
                counters.setdefault((*parts[:depth], kind), set()).add(split_counter(part)[1])
    ranks = {key: {number: rank for rank, number in enumerate(sorted(found), 1)} for key, found in counters.items()}

    def plain(parts: list[str], depth: int) -> str:
        kind = automatic_kind(parts[depth], kinds) if depth < len(parts) - 1 else ""
        if not kind:
            return parts[depth].lstrip("_")
        among = ranks[(*parts[:depth], kind)]
        return f"{kind}[{among[split_counter(parts[depth])[1]]}/{len(among)}]"

    return {name: "/".join(plain(parts, depth) for depth in range(len(parts))) for name, parts in split.items()}


def find_variables(mapping: WeightMapping, model: Model, prefix: str = "") -> dict[str, Variable]:
    """The variable for each of the mapping's names that the model has."""
    inside = prefix and prefix + "/"
    present = {v.name.removeprefix(inside): v for v in model.variables if v.name.startswith(inside) and v.is_tensor}
    if not model.layer_kinds:
        return present
    by_address = {address: present[name] for name, address in without_counters(present, model.layer_kinds).items()}
    addresses = without_counters(mapping.variable_names(), model.layer_kinds)
    return {name: by_address[address] for name, address in addresses.items() if address in by_address}


def find_entries(
    section: Section, needed: Collection[Entry], listing: Listing, names: Mapping[Entry, str], kinds: Container[str]
) -> dict[Entry, Entry]:
    """The listing's entry for each needed one of the mapping's. `names`: what the listing's are called now."""
    spelled = {**{name: entry for entry, name in names.items()}, **listing.aliases}
    labels = without_counters([entry.label for entry in section.entries], kinds)
    by_label = {_spelling(address): spelled[name] for name, address in without_counters(spelled, kinds).items()}
    wanted = {entry: [_spelling(labels[entry.label])] for entry in needed}
    for name, entry in section.ties.items():
        wanted.get(entry, []).append(_spelling(name))
    attempts = {wrapper: _look_up(wanted, by_label, *wrapper) for wrapper in _wrappers(wanted, by_label)}
    whole = {wrapper: found for wrapper, found in attempts.items() if len(found) == len(wanted)}
    if ("", "") in whole or len({tuple(found.values()) for found in whole.values()}) == 1:
        return whole.get(("", "")) or next(iter(whole.values()))
    if whole:
        places = some(f"'{add}'" for _, add in whole)
        raise SessInitError(f"the mapping fits several parts of it: {places}. Choose one with rename= or ignore=")
    if all(entry.name in listing.entries and entry.name != entry.label for entry in needed):
        return {entry: listing.entries[entry.name] for entry in needed}
    nearest = max(attempts.values(), key=len)
    absent = [entry.label for entry in needed if entry not in nearest]
    raise SessInitError(
        f"the mapping needs {len(absent):,} tensors that it lacks: {some(absent, 3)}. It has {some(spelled, 3)}"
    )


def _spelling(name: str) -> str:
    scope, dot, leaf = name.rpartition(".")
    return scope + dot + _FORMER.get(leaf, leaf) if dot else name


def _wrappers(wanted: Mapping[Entry, list[str]], stored: Collection[str]) -> Iterator[tuple[str, str]]:
    """What the mapping's names may have in front that the file's lack, and the reverse."""
    yield "", ""
    sample = max((names[0] for names in wanted.values()), key=len, default="")
    cuts = [0, *(match.end() for match in re.finditer(r"[./]", sample))][:-1] or [0]
    for cut in cuts[:4]:
        ending = sample[cut:]
        for name in stored:
            front = name[: -len(ending)]
            if name.endswith(ending) and front[-1:] in ("", ".", "/"):
                yield sample[:cut], front


def _look_up(wanted: Mapping[Entry, list[str]], stored: Mapping[str, Entry], drop: str, add: str) -> dict[Entry, Entry]:
    found = {}
    for entry, names in wanted.items():
        # A task's head stands beside the wrapper, and keeps its name.
        options = (add + name.removeprefix(drop) if name.startswith(drop) else name for name in names)
        if hit := next((stored[name] for name in options if name in stored), None):
            found[entry] = hit
    return found
