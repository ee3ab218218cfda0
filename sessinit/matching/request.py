"""What a matcher is given: the two listings, the options, and what those leave out."""

from __future__ import annotations

import copy

from sessinit.conventions.stored_names import stored_names
from sessinit.core.live import Model, Variable
from sessinit.core.stored import Listing
from sessinit.core.value import Value
from sessinit.matching.options import Options
from sessinit.matching.patterns import ScopePatterns
from sessinit.transforms.dialects import dialect_of


class Only:
    """What `only` takes. A pattern means the model's names if it hits any of them, and otherwise the stored ones."""

    def __init__(self, options: Options, model: Model) -> None:
        patterns = ScopePatterns(options.only)
        hits = {variable: patterns.matching(variable.aliases()) for variable in model.variables}
        self._variables = {v for v, found in hits.items() if found or v.identity in options.named.only}
        self.named = frozenset(self._variables)
        for steps in model.steps:  # a step belongs to its moments, as they do to their weights
            if steps.moments and all(map(self.takes, steps.moments)):
                self._variables.update(steps.counters)
        self.hit = {pattern for found in hits.values() for pattern in found}
        self.stored = ScopePatterns(pattern for pattern in options.only if pattern not in self.hit)

    def takes(self, variable: Variable) -> bool:
        return variable in self._variables or not self._variables.isdisjoint(variable.follows)


class Request:
    """The two listings and the options."""

    def __init__(self, listing: Listing, model: Model, options: Options, partial: bool = False) -> None:
        self.listing, self.model, self.options = listing, model, options
        self.partial = partial  # the model is still being built
        self.ignore = ScopePatterns(options.ignore)
        self.only = Only(options, model) if options.only or options.only_variables else None
        self.selects = bool(self.ignore or self.only or options.named.ignore)  # whether anything is left out
        self.wrapper = ""  # what a pattern may leave out at the start of a stored name
        self.dialect = dialect_of(listing.written_by, options.layout, bool(model.layer_kinds))

    def with_slashes(self, name: str) -> str:
        return name.replace(self.dialect.separator, "/") if self.dialect else name

    @property
    def reaches_beyond_prefix(self) -> bool:
        return bool(self.options.prefix) and self.options.beyond_prefix and self.model.is_session

    def within(self, wrapper: str) -> Request:
        inner = copy.copy(self)
        inner.wrapper = wrapper
        return inner

    def ignores(self, item: Value | Variable) -> bool:
        """Whether `ignore` or `only` leaves it out, as it is stored or as the model has it."""
        if not self.selects:
            return False
        if isinstance(item, Variable):
            is_outside = self.only is not None and not self.only.stored and not self.only.takes(item)
            return (
                is_outside or item.identity in self.options.named.ignore or bool(self.ignore.matching(item.aliases()))
            )
        return any(self.ignore.matching(stored_names(entry, self.wrapper)) for entry in item.entries)
