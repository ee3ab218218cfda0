"""What `ignore`, `only` and `weights_only` leave alone."""

import itertools
from collections.abc import Iterable
from dataclasses import replace
from typing import TypeVar

from sessinit.conventions.leaf_names import scope_of
from sessinit.core import roles
from sessinit.core.entries import Entry
from sessinit.core.faults import Fault, Kind
from sessinit.core.live import Variable
from sessinit.matching.pairing import Pair, Pairing
from sessinit.matching.patterns import with_scopes
from sessinit.matching.request import Request
from sessinit.planning import matchers

TRAINING_STATE = "training state, and weights_only is set"
_OUTSIDE = "outside only="

Hit = TypeVar("Hit", Entry, Variable)


class Exemptions:
    def __init__(self, request: Request, pairing: Pairing) -> None:
        self._request, self._pairing = request, pairing
        self._as_stored: dict[Entry, list[str]] = {}
        self._as_live: dict[Variable, list[str]] = {}
        self._taken_as_stored: set[Variable] = set()
        if request.ignore:
            self._as_stored = request.ignore.hits(request.listing.entries.values(), pairing.names_of)
            self._as_live = request.ignore.hits(request.model.variables, Variable.aliases)
        # A pattern that hits a stored name is aimed at it, and not at whatever a rule puts in that name's place.
        self._aimed_at_stored = {pattern for patterns in self._as_stored.values() for pattern in patterns}
        self.hit = self._aimed_at_stored.union(*self._as_live.values())
        if mapping := request.options.mapping:  # whose variables the model may have lost
            self.hit.update(request.ignore.matching(mapping.variable_names()))
        self.entries = {entry: f"ignored by '{patterns[0]}'" for entry, patterns in self._as_stored.items()}
        if request.ignore:
            for entry, renaming in pairing.names.items():
                hits = [] if entry in self.entries else request.ignore.matching([renaming.after])
                self.hit.update(hits)
                if patterns := self._aimed_at_place_of(entry, hits):
                    self.entries[entry] = f"ignored by '{patterns[0]}'"

    def _aimed_at_place_of(self, entry: Entry, patterns: list[str]) -> list[str]:
        if patterns and self._was_renamed(entry):
            return [pattern for pattern in patterns if pattern not in self._aimed_at_stored]
        return patterns

    def _was_renamed(self, entry: Entry) -> bool:
        renaming, prefix = self._pairing.names.get(entry), self._request.options.prefix_with_slash
        return renaming is not None and renaming.after.removeprefix(prefix) != renaming.before

    def of_variable(self, variable: Variable, pairs: list[Pair]) -> str:
        """Why the variable is left alone, or "" if it is not."""
        if not self._request.selects and not self._request.options.weights_only:
            return ""
        why = self._ignored(variable, pairs)
        if variable.identity in self._request.options.named.ignore:
            return why or "ignored"
        return why if self._is_taken(variable, pairs) else why or _OUTSIDE

    def _is_taken(self, variable: Variable, pairs: list[Pair]) -> bool:
        only = self._request.only
        if only is None or only.takes(variable) or not self._taken_as_stored.isdisjoint(variable.follows):
            return True
        if self.takes_as_stored(entry for pair in pairs for entry in pair.value.entries):
            self._taken_as_stored.add(variable)
        return variable in self._taken_as_stored

    def takes_as_stored(self, entries: Iterable[Entry]) -> bool:
        """Whether `only` asks for any of these by its stored name."""
        only = self._request.only
        return only is not None and any(only.stored.matching(self._pairing.names_of(entry)) for entry in entries)

    def idle_in_only(self) -> set[str]:
        only = self._request.only
        if only is None or not only.stored:
            return set()
        entries = self._request.listing.entries.values()
        return set(only.stored.all).difference(*(only.stored.matching(self._pairing.names_of(e)) for e in entries))

    def _ignored(self, variable: Variable, pairs: list[Pair]) -> str:
        if self._request.options.weights_only and variable.role != roles.WEIGHT:
            return TRAINING_STATE
        if not self._request.ignore:
            return ""
        wanted, patterns = self.wanted(pairs), self._as_live.get(variable, [])
        if wanted and wanted[0].value.entries:
            patterns = self._aimed_at_place_of(wanted[0].value.entries[0], patterns)
        if wanted and len(wanted) < len(pairs):
            return ""  # the pattern chose between two entries for a tied variable
        if patterns:
            return f"ignored by '{patterns[0]}'"
        return self._of_pair(pairs[0]) if pairs and not wanted else ""

    def wanted(self, pairs: list[Pair]) -> list[Pair]:
        return [pair for pair in pairs if not self._of_pair(pair)] if self.entries else pairs

    def _of_pair(self, pair: Pair) -> str:
        entries = [entry for value in (pair.value, *pair.partners) for entry in value.entries]
        return next((self.entries[entry] for entry in entries if entry in self.entries), "")

    def crossed(self) -> list[Fault]:
        """The patterns that name one layer in the source and another in the model, as `dense_2` may."""
        if not self._as_stored:
            return []
        stored, live = _weights_by_pattern(self._as_stored), _weights_by_pattern(self._as_live)
        links = _PairIndex(self._pairing)
        both = [pattern for pattern in stored if pattern in live]
        apart = [pattern for pattern in both if live[pattern].isdisjoint(links.variables_of(stored[pattern]))]
        without = links
        if apart:  # leaving both layers out of the alignment hid whose they are, so match again without those patterns
            request = self._request
            others = replace(request.options, ignore=tuple(p for p in request.options.ignore if p not in apart))
            without = _PairIndex(matchers.choose(Request(request.listing, request.model, others)))
        found = (self._crossing(p, stored[p], live[p], without if p in apart else links) for p in both)
        return [fault for fault in found if fault]

    def _crossing(
        self, pattern: str, entries: set[Entry], variables: set[Variable], links: "_PairIndex"
    ) -> Fault | None:
        only_stored, only_live = entries - links.entries_of(variables), variables - links.variables_of(entries)
        if not only_stored or not only_live:
            return None
        strays = [(e, v) for e in only_stored for v in links.variables_of({e})]
        strays += [(e, v) for v in only_live for e in links.entries_of({v}) if not self._was_renamed(e)]
        if not strays:
            return None
        entry, variable = min(strays, key=lambda stray: stray[0].label)
        cause = (
            f"the ignore pattern '{pattern}' names one layer in the source and another in the model: "
            f"the stored '{entry.label}' belongs to the model's {variable.shown}"
        )
        return Fault(Kind.OPTION, cause, self._one_sided(only_stored, only_live))

    def _one_sided(self, entries: set[Entry], variables: set[Variable]) -> str:
        """The remedy, with a name for each of the two layers that the other side does not have."""
        listed, weights = self._request.listing.weights(), self._request.model.weights()
        stored = {entry: self._pairing.names_of(entry) for entry in listed}
        live = {variable: variable.aliases() for variable in weights}
        examples = {
            "the stored layer": _own_scope(next(stored[e] for e in listed if e in entries), live.values()),
            "the model's": _own_scope(next(live[v] for v in weights if v in variables), stored.values()),
        }
        ways = " or ".join(f'"{scope}" for {whose}' for whose, scope in examples.items() if scope)
        return f"Use a name that only one side has, such as {ways}." if ways else "Give the layer a name of its own."


class _PairIndex:
    """Which entries go to which variables."""

    def __init__(self, pairing: Pairing) -> None:
        links = [(entry, pair.variable) for pair in pairing.pairs for entry in pair.value.entries]
        for handover in pairing.handovers:
            links += itertools.product(handover.entries.values(), handover.variables)
        self._variables: dict[Entry, list[Variable]] = {}
        self._entries: dict[Variable, list[Entry]] = {}
        for entry, variable in links:
            self._variables.setdefault(entry, []).append(variable)
            self._entries.setdefault(variable, []).append(entry)

    def variables_of(self, entries: set[Entry]) -> set[Variable]:
        return {variable for entry in entries for variable in self._variables.get(entry, ())}

    def entries_of(self, variables: set[Variable]) -> set[Entry]:
        return {entry for variable in variables for entry in self._entries.get(variable, ())}


def _weights_by_pattern(hits: dict[Hit, list[str]]) -> dict[str, set[Hit]]:
    found: dict[str, set[Hit]] = {}
    for hit, patterns in hits.items():
        if hit.role == roles.WEIGHT:
            for pattern in patterns:
                found.setdefault(pattern, set()).add(hit)
    return found


def _own_scope(names: list[str], others: Iterable[list[str]]) -> str:
    taken = {scope for aliases in others for name in aliases for scope in with_scopes(name)}
    scopes = (scope_of(name) for name in names)
    return next((scope for scope in scopes if scope and scope not in taken), "")
