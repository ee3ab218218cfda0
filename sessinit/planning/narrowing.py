"""The part of a model that a source plainly names, so that a long chain does not go through the whole for each."""

import functools
from dataclasses import replace

from sessinit.conventions.layer_names import has_counters
from sessinit.core.live import Model, Variable
from sessinit.core.stored import Listing
from sessinit.matching.options import Options


class Narrowing:
    def __init__(self, model: Model) -> None:
        self._model = model

    @functools.cached_property
    def _by_name(self) -> dict[str, list[Variable]]:
        found: dict[str, list[Variable]] = {}
        for variable in self._model.variables:
            for name in variable.names:
                found.setdefault(name.text, []).append(variable)
        return found

    def for_source(self, listing: Listing, options: Options) -> Model:
        """The whole model, unless each entry has a variable's chosen name and no option looks further."""
        model = self._model
        plain = Options(options.prefix, strict=options.strict, progress=options.progress, exact=options.exact)
        if (
            options != plain
            or model.steps
            or model.averages
            or listing.tree
            or listing.written_by
            or listing.aliases
            or model.unbuilt
        ):
            return model
        names = [f"{options.prefix}/{entry.label}".lstrip("/") for entry in listing.entries.values()]
        is_counted = any(has_counters(name.split("/")[:-1], model.layer_kinds) for name in names)
        if not names or is_counted or not all(name in self._by_name for name in names):
            return model
        variables = list(dict.fromkeys(variable for name in names for variable in self._by_name[name]))
        return replace(model, variables=variables) if len(listing.weights()) == len(names) else model
