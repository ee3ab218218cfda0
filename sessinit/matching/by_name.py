"""Pairing by name: each spelling of the source against each scheme of the model."""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from sessinit.conventions import state_names
from sessinit.conventions.layer_names import automatic_kind
from sessinit.conventions.stored_names import VALUE_SUFFIX, wrappers
from sessinit.core import live, roles
from sessinit.core.entries import Entry
from sessinit.core.errors import SessInitError, some
from sessinit.core.faults import Fault, Kind
from sessinit.core.live import Variable
from sessinit.core.value import Value, known_shape
from sessinit.matching import slots
from sessinit.matching.counters import Counters
from sessinit.matching.order_of_use import doubt_other_orders
from sessinit.matching.pairing import NAME, ORDER, STATED, Pair, Pairing
from sessinit.matching.renaming import Spelling, spell
from sessinit.matching.request import Request
from sessinit.transforms.dialects import Recipe
from sessinit.transforms.regroup import join_values


class _NameMatch(NamedTuple):
    variable: Variable
    name: str  # the variable's
    key: str  # the stored name
    reason: str
    recipe: Recipe | None = None
    partners: tuple[str, ...] = ()  # the stored names of what else the recipe takes

    @property
    def keys(self) -> tuple[str, ...]:
        return (self.key, *self.partners)


class _NameCoverage(NamedTuple):
    weights: float
    by_name: int  # how many of them need no counters
    names: int


@dataclass
class _Reading:
    """One spelling against one scheme."""

    spelling: Spelling
    scheme: str
    hits: list[_NameMatch] = field(default_factory=list)
    pairing: Pairing = field(default_factory=lambda: Pairing(""))

    @functools.cached_property
    def coverage(self) -> _NameCoverage:
        # Counting names as well as variables keeps a name that many variables share from looking like many matches.
        weights = [hit for hit in self.hits if hit.variable.role == roles.WEIGHT]
        count = min(len({hit.variable for hit in weights}), len({hit.name for hit in weights}))
        by_name = len({hit.variable for hit in weights if hit.reason != ORDER})
        return _NameCoverage(count + self.pairing.in_doubt(), min(count, by_name), len({hit.name for hit in self.hits}))

    def repeats(self, other: "_Reading") -> bool:
        return self.spelling is other.spelling and self.hits == other.hits and self.pairing == other.pairing


def pair_by_name(request: Request) -> Pairing:
    usable = _usable(list(_spellings(request)))
    schemes = request.model.schemes
    if request.dialect:
        schemes = sorted(schemes, key=lambda scheme: scheme not in (live.KEYS, live.ATTRIBUTES))
    readings: Iterable[_Reading] = (reading for scheme in schemes for reading in _readings(request, scheme, usable))
    if any(spelling.wrapper for spelling in usable):
        readings = _without_needless_wrappers(list(readings))
    widest = _widest(readings)
    best = widest[0]
    if not best.hits and not best.pairing.doubts:
        best.spelling = next((spelling for spelling in reversed(usable) if not spelling.naming), best.spelling)
    pairing = _uncontested([_pairing(request, reading) for reading in (widest[:1] if request.partial else widest)])
    doubt_other_orders(request, pairing)
    if request.reaches_beyond_prefix:
        _check_outside_prefix(request, pairing)
    slots.pair_training_state(request, pairing)
    slots.pair_saveables(request, pairing)
    return pairing


def _spellings(request: Request) -> Iterator[Spelling]:
    """Each way in which the file names its entries, at each depth of wrapper."""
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
            others = _other_names(request, names)
            for wrapper in wrappers(listing, names):
                before = [name.removeprefix(wrapper) for name in (*names.values(), *(name for name, _ in others))]
                spelling = spell(request, wrapper, before, [*names, *(entry for _, entry in others)])
                yield replace(spelling, naming=naming)


def _other_names(request: Request, names: dict[Entry, str]) -> list[tuple[str, Entry]]:
    """An entry also answers to the names that are tied to it. With `ema`, a lone shadow answers to its weight's."""
    others = list(request.listing.aliases.items())
    if request.options.ema:
        lone = [(state_names.shadowed(roles.bare(name)), e) for e, name in names.items() if e.role != roles.AVERAGE]
        others += [(name, entry) for name, entry in lone if name]
    return others


def _usable(everything: list[Spelling]) -> list[Spelling]:
    """The spellings in which each of the user's rules does something, or else the one that comes nearest to that."""
    usable = [spelling for spelling in everything if not spelling.idle]
    return usable or [min(reversed(everything), key=lambda spelling: (len(spelling.idle), bool(spelling.naming)))]


def _widest(readings: Iterable[_Reading]) -> list[_Reading]:
    widest: list[_Reading] = []
    for reading in readings:
        if not widest or reading.coverage > widest[0].coverage:
            widest = [reading]
        elif reading.coverage == widest[0].coverage and reading.hits and not reading.repeats(widest[0]):
            widest.append(reading)
    return widest


def _uncontested(answers: list[Pairing]) -> Pairing:
    """One of several answers that are equally wide. The pairs that another contradicts become a doubt."""
    pairing = next((answer for answer in answers if not answer.doubts), answers[0])
    for rival in answers:
        if rival is not pairing and (crossed := pairing.contradicts(rival)):
            _doubt_crossing(pairing, crossed, rival.scheme)
            break
    return pairing


def _without_needless_wrappers(readings: list[_Reading]) -> list[_Reading]:
    """A wrapper such as model/ is not stepped through where as many names match with it."""
    exact: dict[str, int] = {}
    for reading in readings:
        count = len({hit.name for hit in reading.hits if hit.key == hit.name and hit.variable.role == roles.WEIGHT})
        exact[reading.spelling.wrapper] = max(count, exact.get(reading.spelling.wrapper, 0))

    def is_needless(reading: _Reading) -> bool:
        outer = (count for wrapper, count in exact.items() if len(wrapper) < len(reading.spelling.wrapper))
        return max(outer, default=0) >= max(reading.coverage.weights, 1)

    return [reading for reading in readings if not is_needless(reading)]


def _check_outside_prefix(request: Request, pairing: Pairing) -> None:
    """As in tensorpack, a variable outside the prefix goes by its own name, unless one within takes that entry."""
    prefix = request.options.prefix
    pairs = [pair for pair in pairing.pairs if not request.ignores(pair.variable) and not request.ignores(pair.value)]
    outside = [pair for pair in pairs if not pair.variable.name.startswith(prefix + "/")]
    taken = {pair.value: pair.variable for pair in pairs if pair.variable.name.startswith(prefix + "/")}
    if twice := [pair for pair in outside if pair.value in taken]:
        cause = (
            f"restore conflict: with prefix='{prefix}', {some(pair.variable.name for pair in twice)} would get the "
            f"same stored values as {some(taken[pair.value].name for pair in twice)}"
        )
        pairing.faults.append(Fault(Kind.AMBIGUOUS, cause, f'To load only within the prefix, add only="{prefix}".'))
    elif outside:
        names = some((pair.variable.name for pair in outside), 20)
        pairing.notes.append(f"Outside the prefix, and matched by their own names: {names}.")


def _doubt_crossing(pairing: Pairing, crossed: list[Variable], other: str) -> None:
    scheme = pairing.scheme
    cause = f"by {scheme} and by {other}, {some(variable.shown for variable in crossed)} would get different values"
    lost = set(crossed)
    entries = tuple(entry for pair in pairing.pairs if pair.variable in lost for entry in pair.value.entries)
    pairing.pairs = [pair for pair in pairing.pairs if pair.variable not in lost]
    remedy = "Pass a dict of the variables under the stored names, or rename= to names that only one of the two has."
    pairing.doubts.append(Fault(Kind.AMBIGUOUS, cause, remedy, entries=entries, affects=tuple(crossed)))


def _readings(request: Request, scheme: str, usable: list[Spelling]) -> Iterator[_Reading]:
    names = [(name, variable) for variable in request.model.variables for name in variable.names_in(scheme)]
    if request.model.is_session:
        names = [(name, variable) for name, variable in names if variable.is_tensor]
    if request.dialect:
        yield from (_Reading(spelling, scheme, list(_by_recipes(request, spelling, names))) for spelling in usable)
        return
    counters = Counters(request, scheme)
    for spelling in usable:
        yield _read(request, _Reading(spelling, scheme), names, counters)


def _read(request: Request, reading: _Reading, names: list[tuple[str, Variable]], counters: Counters) -> _Reading:
    spelling = reading.spelling
    if request.listing.tree and request.model.root and not request.listing.names_only:
        # Layers without chosen names were left to the structure, since their names could only agree by chance.
        names = [(name, v) for name, v in names if not _is_automatic(name) or _reason(spelling, name) == STATED]
    numbered: dict[str, Variable] = {}
    if len(names) != len(spelling.values) or not all(name in spelling.values for name, _ in names):
        numbered = {name: variable for name, variable in names if counters.occur_in(name)}
    respelling = counters.respell(numbered, spelling) if numbered else None
    for name, variable in names:
        if respelling and name in numbered:
            if name in respelling.stored_as:
                key, reason = respelling.stored_as[name]
                reading.hits.append(_NameMatch(variable, name, key, _reason(spelling, key, reason)))
        elif name in spelling.values or _join_partitions(spelling, name, variable):
            reading.hits.append(_NameMatch(variable, name, name, _reason(spelling, name, counters.reason_for(name))))
    if respelling:
        reading.pairing.doubts = respelling.doubts
    return reading


def _reason(spelling: Spelling, key: str, otherwise: str = NAME) -> str:
    renamed = bool(spelling.names) and key in spelling.values and spelling.values[key].entries[0] in spelling.names
    return STATED if renamed and otherwise != ORDER else otherwise


def _is_automatic(name: str) -> bool:
    *scopes, leaf = name.split("/")
    return all(map(automatic_kind, scopes)) if scopes else bool(leaf and live.is_default_name(leaf))


def _by_recipes(request: Request, spelling: Spelling, names: list[tuple[str, Variable]]) -> Iterator[_NameMatch]:
    assert request.dialect
    for name, variable in names:
        parts = name.split("/")
        if len(parts) == 1 and _is_automatic(name) and name == variable.name_in(live.VARIABLE_NAMES):
            continue
        for recipe in request.dialect.recipes(variable):
            keys = tuple(request.with_slashes("/".join([*parts[: -recipe.up], leaf])) for leaf in recipe.leaves)
            if len(parts) >= recipe.up and all(key in spelling.values for key in keys):
                yield _NameMatch(variable, name, keys[0], _reason(spelling, keys[0]), recipe, keys[1:])
                break


def _join_partitions(spelling: Spelling, name: str, variable: Variable) -> bool:
    """A dict that was dumped from a session has a partitioned variable as name/part_0, name/part_1, ..."""
    pieces: list[Value] = []
    while (key := f"{name}/part_{len(pieces)}") in spelling.values:
        pieces.append(spelling.values[key])
    if not pieces:
        return False
    sizes = zip(known_shape(pieces[0]), variable.sizes, strict=False)
    try:
        spelling.add(name, join_values(pieces, next((axis for axis, (a, b) in enumerate(sizes) if a != b), 0)))
    except SessInitError:
        return False
    return True


def _pairing(request: Request, reading: _Reading) -> Pairing:
    spelling, pairing = reading.spelling, reading.pairing
    pairing.scheme = f"{spelling.naming} and {reading.scheme}" if spelling.naming else reading.scheme
    pairing.names, pairing.wrapper, pairing.faults = spelling.names, spelling.wrapper, spelling.idle + spelling.faults
    if spelling.wrapper:
        pairing.notes.append(f"Stepped through '{spelling.wrapper}', which wraps all the weights.")
    first: dict[str, _NameMatch] = {}
    contested: dict[str, list[_NameMatch]] = {}
    for hit in reading.hits:
        earlier = first.setdefault(hit.name, hit)
        if earlier.variable is not hit.variable or any(key in spelling.shared for key in hit.keys):
            contested.setdefault(hit.name, [] if earlier is hit else [earlier]).append(hit)
    for hit in reading.hits:
        if hit.name not in contested:
            pairing.pairs.append(_pair(hit, [spelling.values[key] for key in hit.keys]))
    for hits in contested.values():
        _settle(request, spelling, hits, pairing)
    return pairing


def _pair(hit: _NameMatch, values: list[Value]) -> Pair:
    names = () if isinstance(values[0], Entry) and not hit.recipe else hit.keys
    return Pair(hit.variable, values[0], hit.reason, hit.recipe, tuple(values[1:]), names)


def _settle(request: Request, spelling: Spelling, hits: list[_NameMatch], pairing: Pairing) -> None:
    """A name that several variables or several entries have is a doubt, unless `ignore` leaves one of each."""
    offered = [spelling.wanted(key, request) for key in hits[0].keys]
    rivals = [hit.variable for hit in hits if not request.ignores(hit.variable)]
    if len(rivals) <= 1 and (not rivals or all(len(values) == 1 for values in offered)):
        pairing.pairs += [_pair(hit, [values[0] for values in offered]) for hit in hits]
        return
    entries = tuple(entry for values in offered for value in values for entry in value.entries)
    if len(rivals) > 1:
        cause = f"'{hits[0].name}' is the name of {len(rivals)} variables ({some(v.shown for v in rivals)})"
        remedy = "Give them distinct names, pass a dict of variables, or rename= to their attribute paths."
    else:
        cause = f"'{hits[0].name}' is the name of {len(entries)} stored entries ({some(e.name for e in entries)})"
        remedy = "ignore= all but one."
    pairing.doubts.append(Fault(Kind.AMBIGUOUS, cause, remedy, entries=entries, affects=tuple(rivals)))
