"""The strategies that load one source."""

import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from sessinit.core.errors import SessInitError
from sessinit.core.faults import unreadable
from sessinit.core.roles import bare
from sessinit.loading.chain import Chain, Link
from sessinit.matching.options import Options, make_options
from sessinit.sources.files import as_path
from sessinit.sources.locate import Location, locate
from sessinit.sources.weights import Origin, Weights, origin_of
from sessinit.strategies.base import SessionInit


class JustCurrentSession(SessionInit):
    """Leaves every variable as it is."""


def locate_or_postpone(path: Any) -> Location | SessInitError:
    """A worker that raised now would leave the others waiting in init(), so in a cluster the error waits too."""
    try:
        return locate(path)
    except SessInitError as error:
        context = sys.modules.get("tensorflow.python.eager.context")
        if context and context.context_safe() and context.context()._collective_leader:
            return error
        raise


class SaverRestore(SessionInit):
    """Loads a TensorFlow checkpoint. Shapes must be equal, and dtypes equal or wider."""

    _exact = True

    def __init__(self, model_path: Any, prefix: str | None = None, ignore: Any = (), **options: Any) -> None:
        self._options = make_options({"prefix": prefix, "ignore": ignore, **options}, self._exact)
        if not self._exact:
            self._options = replace(self._options, ignore_mismatch=True)
        known = isinstance(model_path, (Location, SessInitError, Weights))
        self._location = model_path if known else locate_or_postpone(as_path(model_path))
        self.path = self._location.path if isinstance(self._location, Location) else ""
        self.prefix = prefix
        self.ignore = [bare(pattern) + ":0" for pattern in self._options.ignore]

    def _chain(self) -> Chain:
        # The three public attributes may have been changed since.
        given = make_options({"prefix": self.prefix, "ignore": self.ignore})
        options = replace(self._options, prefix=given.prefix, ignore=tuple(map(bare, given.ignore)))
        if isinstance(self._location, Weights):
            return Chain([Link(self._location.origin.open, options)], options.strict)
        if not isinstance(self._location, Location):
            return Chain(faults=[unreadable(self._location)])
        location, path = self._location, self.path
        return Chain(
            [Link(lambda: (location if path == location.path else locate(path)).open(), options)],
            options.strict,
        )


class SaverRestoreRelaxed(SaverRestore):
    """Loads a TensorFlow checkpoint, casting and reshaping where that is safe, and skipping what cannot fit."""

    _exact = False


class DictRestore(SessionInit):
    """Loads a mapping of names to arrays, tensors, lists or numbers, such as `open_weights` gives."""

    def __init__(self, variable_dict: Mapping, ignore_mismatch: bool = False, **options: Any) -> None:
        if not isinstance(variable_dict, Mapping):
            raise SessInitError(
                f"DictRestore needs a mapping, not {type(variable_dict).__name__}. For a file, use SmartInit(path)."
            )
        self._options = make_options({"ignore_mismatch": ignore_mismatch, **options})
        self._origin = origin_of(variable_dict)

    @classmethod
    def _of(cls, origin: Origin, options: Options) -> "DictRestore":
        """The same for any source, which is what SmartInit returns for all but TensorFlow's checkpoints."""
        made = cls.__new__(cls)
        made._origin, made._options = origin, options
        return made

    def _chain(self) -> Chain:
        return Chain([Link(self._origin.open, self._options)], self._options.strict)
