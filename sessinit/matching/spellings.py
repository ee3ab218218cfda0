"""The source's entries under the names that the options give them."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from sessinit.conventions import state_names
from sessinit.conventions.stored_names import VALUE_SUFFIX, wrappers
from sessinit.core import roles
from sessinit.core.entries import Entry
from sessinit.core.faults import Fault
from sessinit.core.value import Value
from sessinit.matching import regrouping, renaming
from sessinit.matching.pairing import Renaming, Request


@dataclass
class Spelling:
    """One of the ways in which a file names its entries, within one depth of wrapper."""

    naming: str
    wrapper: str
    values: dict[str, Value] = field(default_factory=dict)
    shared: dict[str, list[Value]] = field(default_factory=dict)  # the names that several values have
    names: dict[Entry, Renaming] = field(default_factory=dict)  # those that the options changed
    idle: list[Fault] = field(default_factory=list)  # the rules were not written for this spelling
    faults: list[Fault] = field(default_factory=list)

    def add(self, name: str, value: Value) -> None:
        first = self.values.setdefault(name, value)
        if first is not value:
            self.shared.setdefault(name, [first]).append(value)

    def all_called(self, name: str) -> list[Value]:
        return self.shared.get(name) or [self.values[name]]


def spellings(request: Request) -> Iterator[Spelling]:
    listing = request.listing
    entries = [entry for entry in listing.entries.values() if entry.role != roles.METADATA]
    namings = {
        "stored variable names": {entry: entry.variable_name for entry in entries if entry.variable_name},
        "": {entry: entry.label for entry in entries},
    }
    if request.options.rename or listing.tree:
        namings["stored keys"] = {entry: entry.name for entry in entries}
        namings["stored paths"] = {entry: entry.name.removesuffix(VALUE_SUFFIX) for entry in entries}
    tried = []
    for naming, names in namings.items():
        if (names or not naming) and names not in tried:
            tried.append(names)
            yield from (_spell(request, naming, names, wrapper) for wrapper in wrappers(listing, names))


def _spell(request: Request, naming: str, names: dict[Entry, str], wrapper: str) -> Spelling:
    options, spelling = request.options, Spelling(naming, wrapper)
    others = _other_names(request, names)
    entries = [*names, *(entry for _, entry in others)]
    before = [name.removeprefix(wrapper) for name in (*names.values(), *(name for name, _ in others))]
    after, spelling.idle = renaming.renamed(before, options.rename)
    prefix, is_beyond = options.prefix_with_slash, request.reaches_beyond_prefix
    after = [prefix + roles.bare(name) for name in after]
    for entry, old, new in zip(entries, before, after, strict=True):
        if new != roles.bare(old):
            spelling.names.setdefault(entry, Renaming(roles.bare(old), new))
        spelling.add(request.with_slashes(new), entry)
        if is_beyond and not new.removeprefix(prefix).startswith(prefix):
            spelling.add(request.with_slashes(new.removeprefix(prefix)), entry)
    if options.rename and spelling.shared:
        kept = [index for index, entry in enumerate(entries) if not request.ignores(entry)]
        spelling.faults += renaming.collisions([before[index] for index in kept], [after[index] for index in kept])
    if request.dialect:
        for name, product in list(request.dialect.products(spelling.values)):
            spelling.add(name, product)
    if options.regroups:
        _regroup(request, spelling)
    return spelling


def _other_names(request: Request, names: dict[Entry, str]) -> list[tuple[str, Entry]]:
    """An entry also answers to the names that are tied to it. With `ema`, a lone shadow answers to its weight's."""
    others = list(request.listing.aliases.items())
    if request.options.ema:
        lone = [(state_names.shadowed(roles.bare(name)), e) for e, name in names.items() if e.role != roles.AVERAGE]
        others += [(name, entry) for name, entry in lone if name]
    return others


def _regroup(request: Request, spelling: Spelling) -> None:
    named = {name: spelling.all_called(name) for name in spelling.values}
    idle, faults = regrouping.regroup(named, request.options.regroups, request.with_slashes)
    spelling.idle += idle
    spelling.faults += faults
    spelling.values = {name: values[0] for name, values in named.items()}
    spelling.shared = {name: values for name, values in named.items() if len(values) > 1}
