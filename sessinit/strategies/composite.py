"""The strategies that are made of others, and SmartInit, which picks one."""

from collections.abc import Iterable, Mapping
from os import PathLike
from typing import Any

from sessinit.core.errors import SessInitError, some
from sessinit.core.faults import unreadable
from sessinit.loading.chain import Chain, Link
from sessinit.matching.options import Options, make_options
from sessinit.sources import choosing, registry
from sessinit.sources.files import as_path
from sessinit.sources.locate import Location
from sessinit.strategies.base import SessionInit, chain_of, is_session_init
from sessinit.strategies.restorers import (
    DictRestore,
    JustCurrentSession,
    SaverRestore,
    SaverRestoreRelaxed,
    locate_or_postpone,
)


class ChainInit(SessionInit):
    """Several strategies as one load. Where two have a value for a variable, the later wins."""

    def __init__(self, sess_inits: Iterable[Any], *, strict: bool = False) -> None:
        self.inits = list(sess_inits) if isinstance(sess_inits, Iterable) else [None]
        if wrong := [type(init).__name__ for init in self.inits if not is_session_init(init)]:
            raise SessInitError(
                f"ChainInit needs a list of SessionInit objects, not {wrong[0]}. For paths, use SmartInit([...])."
            )
        self._strict = strict

    def _setup_graph(self) -> None:
        for init in self.inits:
            init._setup_graph()

    def _chain(self) -> Chain:
        chain = Chain(strict=self._strict)
        for init in self.inits:
            chain.extend(chain_of(init))
        return chain


class AutoResume(SessionInit):
    """The newest complete checkpoint in `run_dir` at the time of the load; if there is none, `otherwise`."""

    def __init__(self, run_dir: Any, otherwise: Any = None) -> None:
        self.run_dir = as_path(run_dir)
        self.otherwise = SmartInit(otherwise)

    def _setup_graph(self) -> None:
        self.otherwise._setup_graph()

    def _chain(self) -> Chain:
        from sessinit.loading import check

        try:
            newest, warnings = choosing.newest_whole(
                self.run_dir, lambda source: check.damage_in(source, source.entries.values(), show=None)
            )
        except SessInitError as error:
            return Chain(faults=[unreadable(SessInitError(" ".join(str(error).split())))])
        if newest is None:
            chain = Chain(warnings=warnings, notes=[f"{self.run_dir} holds no checkpoint, so this is a fresh start."])
            chain.extend(chain_of(self.otherwise))
            return chain
        options = Options(exact=newest.format in registry.TENSORFLOW_CHECKPOINTS)
        return Chain([Link(newest.open, options)], warnings=warnings, notes=[f"Resumed from {newest.path}."])


def SmartInit(obj: Any, *, ignore_mismatch: bool = False, **options: Any) -> SessionInit:
    """The strategy for `obj`: a path, a mapping, a SessionInit, a list of these, or None.

    Options: prefix, ignore, rename, strict, ignore_mismatch, weights_only, ema, layout, transform, progress.
    """
    options["ignore_mismatch"] = ignore_mismatch
    checked = make_options(options)
    if is_session_init(obj):
        if extra := [
            name
            for name in options
            if getattr(checked, name) != getattr(Options(), name) and name not in ("strict", "ignore_mismatch")
        ]:
            raise SessInitError(f"{some(extra)} cannot be added to a {type(obj).__name__}. Give them where it is made.")
        return (
            obj
            if issubclass(type(obj), SessionInit) and not checked.strict
            else ChainInit([obj], strict=checked.strict)
        )
    if obj is None or (isinstance(obj, (str, dict, list, tuple)) and not obj):
        return JustCurrentSession()
    if isinstance(obj, (list, tuple)):
        members = [item if is_session_init(item) else SmartInit(item, **options) for item in obj]
        return ChainInit(members, strict=checked.strict)
    if isinstance(obj, Mapping):
        return DictRestore(obj, **options)
    if not isinstance(obj, (str, PathLike)):
        raise SessInitError(
            f"SmartInit cannot load from a {type(obj).__name__}. Pass a path, a mapping of names to arrays, "
            "a SessionInit, a list of these, or None."
        )
    location = locate_or_postpone(obj)
    if isinstance(location, Location) and location.format not in registry.TENSORFLOW_CHECKPOINTS:
        return DictRestore._of(location, checked)
    return (SaverRestoreRelaxed if ignore_mismatch else SaverRestore)(location, **options)


get_model_loader = SmartInit
