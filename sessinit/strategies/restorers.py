"""The strategies that load one source."""

import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import NoReturn

from sessinit.core.errors import SessInitError
from sessinit.core.faults import unreadable
from sessinit.core.roles import bare
from sessinit.loading.chain import Chain, Link
from sessinit.matching.options import Options, make_options
from sessinit.matching.patterns import is_glob
from sessinit.sources.files import PathLike, as_path
from sessinit.sources.locate import Location, locate
from sessinit.sources.weights import Origin, Weights, origin_of
from sessinit.strategies.base import SessionInit


class JustCurrentSession(SessionInit):
    """Leaves every variable as it is. It takes no arguments.

    >>> JustCurrentSession().init(model).loaded
    {}
    """


def locate_or_postpone(path: PathLike) -> Location | SessInitError:
    """A worker that raised now would leave the others waiting in init(), so in a cluster the error waits too."""
    try:
        return locate(path)
    except SessInitError as error:
        context = sys.modules.get("tensorflow.python.eager.context")
        if context and context.context_safe() and context.context()._collective_leader:
            return error
        raise


class _NoHook(SessInitError, AttributeError):
    def __str__(self) -> str:
        return (
            f"This class relies on tensorpack's {self.args[0]}, which sessinit's SaverRestore does not use. Say "
            "what to load with only=, ignore= and rename=, or keep tensorpack's class as its base."
        )


class SaverRestore(SessionInit):
    """Loads a TensorFlow checkpoint. Shapes must be equal, and dtypes equal or wider.

    Args:
        model_path: A checkpoint's prefix, one of its files, or its folder.
        prefix: Puts `prefix/` before the stored names. In a session, variables outside it go by their own names.
        ignore: Names, scopes, globs or variables to leave alone.
        **options: Those of SmartInit.

    >>> save_checkpoint_vars({"fc/bias": [1.0, 2.0]}, "model.ckpt")
    >>> list(SaverRestore("model.ckpt").init(model).loaded)
    ['fc/bias']
    """

    _exact = True

    def __init__(
        self,
        model_path: PathLike | Location | SessInitError | Weights,
        prefix: str | None = None,
        ignore: object = (),
        **options: object,
    ) -> None:
        self._options = make_options({"prefix": prefix, "ignore": ignore, **options}, self._exact)
        skips = self._options.ignore_mismatch or not self._exact
        self._options = replace(self._options, ignore_mismatch=skips, beyond_prefix=True)
        if not isinstance(model_path, (Location, SessInitError, Weights)):
            model_path = locate_or_postpone(as_path(model_path))
        self._location = model_path
        self.path = self._location.path if isinstance(self._location, Location) else ""
        self.prefix = prefix
        self.ignore = [bare(pattern) + ":0" for pattern in self._options.ignore]
        self._must_hit = set(self.ignore) if isinstance(ignore, str) else set()

    def _with_our_options(self) -> "SaverRestore":
        """tensorpack's SmartInit has neither `prefix` nor `ignore`, so there they do not take its meanings."""
        self._options = replace(self._options, beyond_prefix=False)
        self._must_hit = set(self.ignore)
        return self

    # tensorpack's class works through these, and its subclasses override or call them.
    def _match_vars(self, func: object) -> NoReturn:
        raise _NoHook("_match_vars")

    def _get_restore_dict(self) -> NoReturn:
        raise _NoHook("_get_restore_dict")

    @staticmethod
    def _read_checkpoint_vars(model_path: object) -> NoReturn:
        raise _NoHook("_read_checkpoint_vars")

    def __getattr__(self, name: str) -> NoReturn:
        raise _NoHook(name) if name == "saver" else AttributeError(f"{type(self).__name__} has no {name!r}")

    def _refuse_overrides(self) -> None:
        for name in ("_match_vars", "_get_restore_dict", "_read_checkpoint_vars", "saver"):
            if name in vars(self) or getattr(type(self), name, None) is not getattr(SaverRestore, name, None):
                raise _NoHook(name)

    def _chain(self) -> Chain:
        self._refuse_overrides()
        # The three public attributes may have been changed since.
        given = make_options({"prefix": self.prefix, "ignore": self.ignore})
        listed = frozenset(bare(name) for name in given.ignore if name not in self._must_hit and not is_glob(name))
        options = replace(self._options, prefix=given.prefix, ignore=tuple(map(bare, given.ignore)), may_be_idle=listed)
        if isinstance(self._location, Weights):
            return Chain([Link(self._location.origin.open, options)], options.strict)
        if not isinstance(self._location, Location):
            return Chain(faults=[unreadable(self._location)])
        location, path = self._location, self.path
        link = Link(lambda: (location if path == location.path else locate(path)).open(), options)
        return Chain([link], options.strict)


class SaverRestoreRelaxed(SaverRestore):
    """Loads a TensorFlow checkpoint, casting and reshaping where that is safe, and skipping what cannot fit.

    Args:
        model_path, prefix, ignore, **options: As for SaverRestore.

    >>> save_checkpoint_vars({"fc/bias": [[1.0, 2.0]], "fc/kernel": [1.0]}, "model.ckpt")
    >>> report = SaverRestoreRelaxed("model.ckpt").init(model)
    >>> list(report.loaded), list(report.skipped)
    (['fc/bias'], ['fc/kernel'])
    """

    _exact = False


class DictRestore(SessionInit):
    """Loads values that are given by name.

    Args:
        variable_dict: A mapping of names to arrays, tensors, lists or numbers, such as `open_weights` gives.
        ignore_mismatch: Whether a value that cannot fit is skipped with a warning.
        **options: Those of SmartInit.

    >>> DictRestore({"fc/bias": [1.0, 2.0]}).init(model).missing
    ['fc/kernel']
    """

    def __init__(self, variable_dict: Mapping, ignore_mismatch: bool = False, **options: object) -> None:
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
        # tensorpack keeps the dict in _prms, which its subclasses replace.
        origin = origin_of(vars(self)["_prms"]) if "_prms" in vars(self) else self._origin
        return Chain([Link(origin.open, self._options)], self._options.strict)
