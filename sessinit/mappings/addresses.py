"""Finding a mapping's variables and tensors again, in another model and another file.

Names are compared by their addresses, in which an automatic layer name is replaced by its rank. A stored tensor has
a key, under which the file holds it, and a label, which has its layer's name where the file records one. Keys are
compared with keys, and labels with labels. Where both sides name a layer, the labels must agree.
"""

import re
from collections import Counter
from collections.abc import Collection, Container, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from sessinit.conventions.layer_names import automatic_kind, ranks, split_counter
from sessinit.conventions.leaf_names import modern_torch_leaf
from sessinit.conventions.saved_layers import LAYER_LISTS, OWN_VARIABLES
from sessinit.core import dtypes, roles
from sessinit.core.entries import Entry
from sessinit.core.errors import SessInitError, require, some
from sessinit.core.live import Model, Variable
from sessinit.core.stored import Listing
from sessinit.mappings.mapping import Section, WeightMapping
from sessinit.sources.source import Source
from sessinit.sources.spans import crc32c
from sessinit.sources.tensorflow.object_graph import LAYER_EDGE

# For each tensor of the mapping, the file's. There are several if the file holds tied names as separate tensors.
Found = dict[Entry, list[Entry]]

# The wrappers that do not say which part of a model they hold, so that one may stand for another.
_NEUTRAL_WRAPPERS = re.compile(
    r"((model|module|net|network|transformer|base_model|_?orig_mod|(model_)?state_dict|params"
    r"|(sequential|functional)\[1/1\])[./])*"
)
_DEEPEST_WRAPPER = 3


def find_variables(mapping: WeightMapping, model: Model, prefix: str = "") -> dict[str, Variable]:
    """The variable for each of the mapping's names that the model has."""
    inside = prefix and prefix + "/"
    present = {v.name.removeprefix(inside): v for v in model.variables if v.name.startswith(inside) and v.is_tensor}
    names, kinds = mapping.variable_names(), model.layer_kinds
    if not kinds:
        return {name: present[name] for name in names if name in present}
    by_address = {address: present[name] for name, address in _addresses(present, kinds).items()}
    return {name: by_address[address] for name, address in _addresses(names, kinds).items() if address in by_address}


def find_entries(
    section: Section, needed: Collection[Entry], listing: Listing, names: Mapping[Entry, str], kinds: Container[str]
) -> Found:
    """The listing's entries for each needed one of the mapping's. `names`: their labels after `rename`."""
    our_labels = {entry: entry.label for entry in section.entries}
    our_keys = {entry: roles.bare(entry.name) for entry in section.entries}
    keys = {entry: roles.bare(entry.name) if name == entry.label else name for entry, name in names.items()}
    by_label = _search(needed, our_labels, section.ties, names, listing.aliases, kinds)
    if our_keys == our_labels and keys == names:
        return by_label.only_answer()
    by_key = _search(needed, our_keys, section.ties, keys, listing.aliases, kinds)
    if len(by_key.whole) != 1:
        return by_label.only_answer()
    (found,) = by_key.whole.values()
    labelled = next(iter(by_label.whole.values()), by_label.nearest)
    named = [(ours, found[ours][0]) for ours in needed if _names_a_layer(ours) and _names_a_layer(found[ours][0])]
    clashes = [(ours, theirs) for ours, theirs in named if theirs not in labelled.get(ours, ())]
    if not clashes:
        return found
    # A chosen name follows its layer to another place. An automatic one only tells when the layer was made.
    if by_label.whole and not any(_automatic_scopes([ours.label], kinds) for ours, _ in clashes):
        return by_label.only_answer()
    pairs = some((f"'{theirs.label}' in the place of '{ours.label}'" for ours, theirs in clashes), 3)
    raise SessInitError(f"its names contradict the mapping: it has {pairs}")


class _Findings(NamedTuple):
    """What one way of naming finds."""

    whole: dict[str, Found]  # each different answer that has all the needed tensors, by the file's wrapper
    nearest: Found
    absent: list[str]  # what the nearest lacks
    stored: Collection[str]

    def only_answer(self) -> Found:
        lacks = f"{len(self.absent):,} tensors that it lacks: {some(self.absent, 3)}"
        require(bool(self.whole), f"the mapping needs {lacks}. It has {some(self.stored, 3)}")
        require(len(self.whole) == 1, f"the mapping fits several parts of it: {some(map(repr, self.whole))}")
        return next(iter(self.whole.values()))


def _search(
    needed: Collection[Entry],
    ours: Mapping[Entry, str],
    our_ties: Mapping[str, Entry],
    theirs: Mapping[Entry, str],
    their_ties: Mapping[str, Entry],
    kinds: Container[str],
) -> _Findings:
    our_names = [*ours.values(), *our_ties]
    spelled = {**{name: entry for entry, name in theirs.items()}, **their_ties}
    # An export has the mapping's own counters, but only the layers that the model holds.
    is_subset = _automatic_scopes(spelled, kinds) <= _automatic_scopes(our_names, kinds)
    their_addresses = _addresses(spelled, kinds, our_names if is_subset else None)
    stored = {address: spelled[name] for name, address in their_addresses.items()}
    addresses = _addresses(our_names, kinds)
    wanted = {entry: [addresses[ours[entry]]] for entry in needed}
    for name, entry in our_ties.items():
        if entry in wanted:
            wanted[entry].append(addresses[name])

    known = set(addresses.values())
    nearest = _look_up(wanted, stored, known, "", "")
    whole: dict[str, Found] = {}
    if len(nearest) == len(wanted):
        whole[""] = nearest
    else:
        for drop, add in _wrappers(wanted, stored):
            found = _look_up(wanted, stored, known, drop, add)
            nearest = max(nearest, found, key=len)
            if len(found) == len(wanted) and found not in whole.values():
                whole[add or f"without {drop}"] = found
    return _Findings(whole, nearest, [ours[entry] for entry in needed if entry not in nearest], spelled)


def _wrappers(wanted: Mapping[Entry, list[str]], stored: Collection[str]) -> Iterator[tuple[str, str]]:
    """What the mapping's names may have in front that the file's lack, and the reverse."""
    sample = max((names[0] for names in wanted.values()), key=len)
    cuts = [0, *(match.end() for match in re.finditer(r"[./](?!\d+\])", sample))][:-1] or [0]
    for cut in cuts[: _DEEPEST_WRAPPER + 1]:
        drop, ending = sample[:cut], sample[cut:]
        for name in stored:
            add = name.removesuffix(ending)
            is_wrapper = name.endswith(ending) and add[-1:] in ("", ".", "/")
            if is_wrapper and (not drop or not add or _NEUTRAL_WRAPPERS.fullmatch(drop + add)):
                yield drop, add


def _look_up(
    wanted: Mapping[Entry, list[str]], stored: Mapping[str, Entry], known: Container[str], drop: str, add: str
) -> Found:
    found = {}
    for entry, names in wanted.items():
        hits = []
        for name in names:
            # A task's head stands beside the wrapper, and keeps its name.
            moved = add + name.removeprefix(drop) if name.startswith(drop) else name
            # It is no wrapper if either side has both names: then they are two tensors, as w and ema/w are.
            if moved in stored and (moved == name or (moved not in known and name not in stored)):
                hits.append(stored[moved])
        if hits:
            found[entry] = list(dict.fromkeys(hits))
    return found


def _names_a_layer(entry: Entry) -> bool:
    """Whether its label has a layer's name that its key does not."""
    in_key = _parts(entry.name)
    return any(part not in in_key and not LAYER_EDGE.fullmatch(part) for part in _parts(entry.label)[:-1])


def _parts(name: str) -> list[str]:
    """A Keras group is one part with its list, as in `layers:dense_1`, so that it never passes for a layer's name."""
    parts = name.split("/")
    if OWN_VARIABLES in parts:
        for index in reversed(range(parts.index(OWN_VARIABLES) - 1)):
            if parts[index] in LAYER_LISTS:
                parts[index : index + 2] = [f"{parts[index]}:{parts[index + 1]}"]
    return parts


def _series(part: str, kinds: Container[str]) -> str:
    """What the part has in common with the names that Keras counts with it, or "" for a chosen name."""
    group, colon, name = part.rpartition(":")
    kind = automatic_kind(name, kinds)
    return kind and group + colon + kind


def _automatic_scopes(names: Iterable[str], kinds: Container[str]) -> set[tuple[str, ...]]:
    scopes = {tuple(parts[:depth]) for parts in map(_parts, names) for depth in range(1, len(parts))}
    return {scope for scope in scopes if _series(scope[-1], kinds)}


def _addresses(names: Collection[str], kinds: Container[str], among: Collection[str] | None = None) -> dict[str, str]:
    """Each name with `dense_7` as `dense[2/3]`: the second of the three automatically named Dense layers there.

    `among`: the names whose layers are counted, if they are more than `names`.
    """
    series = {scope: _series(scope[-1], kinds) for scope in _automatic_scopes(among or names, kinds)}
    places = ranks(series, lambda scope: (split_counter(scope[-1])[1], scope))
    ranked = {scope: f"{series[scope]}[{rank}/{count}]" for scope, (rank, count) in places.items()}

    def address(name: str) -> str:
        parts = tuple(_parts(name))
        scopes = [ranked.get(parts[: depth + 1], part.lstrip("_")) for depth, part in enumerate(parts[:-1])]
        module, dot, leaf = parts[-1].lstrip("_").rpartition(".")
        return "/".join([*scopes, module + dot + modern_torch_leaf(leaf) if dot else leaf])

    addresses = {name: address(name) for name in names}
    # Two names that differ only in their spelling, as `_w` and `w` do, are still two.
    uses, seen = Counter(addresses.values()), Counter[str]()
    for name in sorted(name for name, shared in addresses.items() if uses[shared] > 1):
        seen[addresses[name]] += 1
        addresses[name] += f"#{seen[addresses[name]]}"
    return addresses


# A ported model's tensors can also be known by their values, in a file that has other names for them.


def digest(array: np.ndarray) -> int:
    """The same for a value in a narrow type and in the float32 that a library widens it to."""
    return crc32c(dtypes.as_bytes(np.ascontiguousarray(array, "<f4")))


def names_by_value(source: Source, mapping: WeightMapping) -> dict[str, str]:
    """The mapping's name for each stored name. Values that occur twice on either side are left out."""
    known = [((e.shape, crc), e) for section in mapping.sections for e, crc in section.digests.items()]
    shapes = {entry.shape for _, entry in known}
    alike = (e for e in source.entries.values() if e.shape in shapes and dtypes.kind(e.dtype) == "float")
    stored = [((entry.shape, digest(source.value_of(entry))), entry) for entry in alike]
    theirs, ours = _unique(known), _unique(stored)
    return {ours[key].label: theirs[key].label for key in ours.keys() & theirs.keys()}


def _unique(keyed: list[tuple[tuple[tuple[int, ...], int], Entry]]) -> dict[object, Entry]:
    counts = Counter(key for key, _ in keyed)
    return {key: entry for key, entry in keyed if counts[key] == 1}
