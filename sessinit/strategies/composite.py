"""The strategies that are made of others, and SmartInit, which picks one."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from os import PathLike
from typing import Any

from sessinit.backends import variables
from sessinit.core.errors import SessInitError, some
from sessinit.derived import live_models
from sessinit.loading.chain import Chain
from sessinit.matching.options import Options, make_options
from sessinit.sources import registry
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
    """Several strategies as one load. Where two have a value for a variable, the later wins.

    Args:
        sess_inits: The strategies, in order.
        strict: Whether every weight must be filled or ignored by one of them.

    >>> chain = ChainInit([DictRestore({"fc/bias": [1.0, 1.0]}), DictRestore({"fc/bias": [2.0, 2.0]})])
    >>> _ = chain.init(model)
    >>> model.get_weights()[1].tolist()
    [2.0, 2.0]
    """

    def __init__(self, sess_inits: Iterable[SessionInit], *, strict: bool = False) -> None:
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


def SmartInit(obj: Any, *, ignore_mismatch: bool = False, **options: Any) -> SessionInit:
    """The strategy that loads `obj`.

    Args:
        obj: A path, a URL, a mapping, a live model or its variables, a SessionInit, a list of these, or None.
        ignore_mismatch: Whether a value that cannot fit is skipped with a warning.
        **options: `rename` ({regex: replacement} for the stored names), `prefix`, `ignore` and `only` (names, scopes,
            globs or variables), `strict`, `weights_only`, `ema`, `layout`, `transform`, `mapping` and
            `progress`. docs/fine-tuning.md explains each.

    >>> save_checkpoint_vars({"old/bias": [1.0, 2.0]}, "model.npz")
    >>> SmartInit("model.npz", rename={"^old/": "fc/"}).init(model).loaded["fc/bias"].entry
    'old/bias'
    """
    options["ignore_mismatch"] = ignore_mismatch
    for name in options.keys() & {"ignore", "only"}:
        if isinstance(options[name], Iterator):  # which is read more than once
            options[name] = list(options[name])
    checked = make_options(options)
    if is_session_init(obj):
        _require_no_options(obj, options)
        is_ours = issubclass(type(obj), SessionInit)
        return obj if is_ours and not checked.strict else ChainInit([obj], strict=checked.strict)
    if _is_nothing(obj):
        return JustCurrentSession()
    if isinstance(obj, (list, tuple)):
        if all(map(variables.is_variable, obj)):  # such as model.weights: one source, and not a chain of many
            return DictRestore._of(live_models.LiveModel(_distinctly_named(obj)), checked)
        return ChainInit(_members(obj, options, checked), strict=checked.strict)
    if isinstance(obj, Mapping):
        return DictRestore(obj, **options)
    if live_models.is_live(obj):
        return DictRestore._of(live_models.LiveModel(obj, checked.ema), checked)
    if not isinstance(obj, (str, PathLike)):
        raise SessInitError(
            f"SmartInit cannot load from a {type(obj).__name__}. Pass a path, a mapping of names to arrays, "
            "a live model, a SessionInit, a list of these, or None."
        )
    location = locate_or_postpone(obj)
    if isinstance(location, Location) and location.format not in registry.TENSORFLOW_CHECKPOINTS:
        return DictRestore._of(location, checked)
    return (SaverRestoreRelaxed if ignore_mismatch else SaverRestore)(location, **options)._with_our_options()


def _require_no_options(init: object, options: dict[str, Any]) -> None:
    """Options cannot be added to a strategy that exists. `strict` can, since it is judged over the whole chain."""
    given = (name for name, value in options.items() if hasattr(value, "dtype") or value)
    if extra := [name for name in given if name not in ("strict", "ignore_mismatch", "progress")]:
        raise SessInitError(f"{some(extra)} cannot be added to a {type(init).__name__}. Give them where it is made.")


def _distinctly_named(given: Sequence[object]) -> list[object]:
    listed = list({id(variable): variable for variable in given}.values())
    if shared := [name for name, count in Counter(map(variables.own_name, listed)).items() if count > 1]:
        raise SessInitError(
            f"Several variables in the list are called {some(shared)}. Pass a dict by name, or pass their model."
        )
    return listed


def _members(items: Sequence[object], options: dict[str, Any], checked: Options) -> list[Any]:
    if all(hasattr(item, "__array__") for item in items):
        raise SessInitError(
            "Arrays in a list have positions in place of names. Pass them in a dict by name, or pass their model."
        )
    for item in items:
        if is_session_init(item) and type(item) is not JustCurrentSession:
            _require_no_options(item, options)
    mapping, sources = checked.mapping, list(_sources_in(items))
    if mapping is None or len(mapping.sections) < 2 or len(sources) < 2:
        return [item if is_session_init(item) else SmartInit(item, **options) for item in items]
    # The mapping of a chain has a part for each of its sources.
    if len(sources) != len(mapping.sections):
        raise SessInitError(
            f"The mapping is of a chain of {len(mapping.sections)} sources, and the list has {len(sources)}. "
            "Pass as many, in their order."
        )
    return [SmartInit(source, **{**options, "mapping": mapping.only(i)}) for i, source in enumerate(sources)]


def _is_nothing(obj: object) -> bool:
    return obj is None or (isinstance(obj, (str, dict, list, tuple)) and not obj)


def _sources_in(items: Sequence[object]) -> Iterator[object]:
    for item in items:
        if isinstance(item, (list, tuple)):
            yield from _sources_in(item)
        elif not _is_nothing(item) and type(item) is not JustCurrentSession:
            yield item


get_model_loader = SmartInit
