"""What `ignore` and `weights_only` leave alone."""

from sessinit.core import roles
from sessinit.core.errors import some
from sessinit.core.live import Variable
from sessinit.core.stored import Entry
from sessinit.matching.pairing import Pair, Pairing, Request, stored_names

TRAINING_STATE = "training state, and weights_only is set"


def names_of(entry: Entry, pairing: Pairing) -> list[str]:
    """What an entry answers to before the options rename it."""
    names = stored_names(entry)
    if pairing.wrapper:
        names += [name.removeprefix(pairing.wrapper) for name in names]
    return [*names, pairing.names[entry].before] if entry in pairing.names else names


class Exemptions:
    def __init__(self, request: Request, pairing: Pairing) -> None:
        self._request, self._pairing = request, pairing
        self._as_stored: dict[Entry, list[str]] = {}
        if request.ignore:
            hits = ((e, request.ignore.matching(names_of(e, pairing))) for e in request.listing.entries.values())
            self._as_stored = {entry: patterns for entry, patterns in hits if patterns}
        # A pattern that hits a stored name is aimed at it, and not at whatever a rule puts in that name's place.
        self._aimed_at_stored = {pattern for patterns in self._as_stored.values() for pattern in patterns}
        self.hit = set(self._aimed_at_stored)
        self.entries = {entry: f"ignored by '{patterns[0]}'" for entry, patterns in self._as_stored.items()}
        for entry, renaming in pairing.names.items() if request.ignore else ():
            if entry not in self.entries and (patterns := self._hits([renaming.after], renamed=entry)):
                self.entries[entry] = f"ignored by '{patterns[0]}'"

    def _hits(self, names: list[str], renamed: Entry | None) -> list[str]:
        patterns = self._request.ignore.matching(names)
        self.hit.update(patterns)
        if renamed and self._was_renamed(renamed):
            return [pattern for pattern in patterns if pattern not in self._aimed_at_stored]
        return patterns

    def _was_renamed(self, entry: Entry) -> bool:
        renaming, prefix = self._pairing.names.get(entry), self._request.options.prefix
        return renaming is not None and renaming.after.removeprefix(prefix and prefix + "/") != renaming.before

    def of_variable(self, variable: Variable, pairs: list[Pair]) -> str:
        """Why the variable is left alone, or "" if it is not."""
        if self._request.options.weights_only and variable.role != roles.WEIGHT:
            self._hits(variable.aliases(), None)
            return TRAINING_STATE
        if not self._request.ignore:
            return ""
        wanted = [pair for pair in pairs if not self.of_pair(pair)]
        patterns = self._hits(
            variable.aliases(), wanted[0].value.entries[0] if wanted and wanted[0].value.entries else None
        )
        if wanted and len(wanted) < len(pairs):
            return ""  # the pattern chose between two entries for a tied variable
        if patterns:
            return f"ignored by '{patterns[0]}'"
        return self.of_pair(pairs[0]) if pairs and not wanted else ""

    def of_pair(self, pair: Pair) -> str:
        if not self.entries:
            return ""
        entries = [entry for value in (pair.value, *pair.partners) for entry in value.entries]
        return next((self.entries[entry] for entry in entries if entry in self.entries), "")

    def crossed(self) -> list[str]:
        """A warning if a pattern names one layer in the file and another in the model, as `dense_2` may."""
        by_entry: dict[str, list[str]] = {}
        by_variable: set[str] = set()
        for pair in self._pairing.pairs if self._as_stored else ():
            stored = {pattern for entry in pair.value.entries for pattern in self._as_stored.get(entry, ())}
            own = set(self._request.ignore.matching(pair.variable.aliases()))
            if not stored and not any(map(self._was_renamed, pair.value.entries)):
                by_variable |= own
            for pattern in stored - own:
                by_entry.setdefault(pattern, []).append(pair.variable.shown)
        return [
            f"The ignore pattern '{pattern}' names one layer in the source and another in the model, so it also "
            f"leaves out {some(by_entry[pattern])}. Use a name that only one side has."
            for pattern in sorted(by_variable & by_entry.keys())
        ]
