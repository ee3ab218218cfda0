"""AutoResume."""

import functools
import os
import types
from datetime import timedelta
from numbers import Integral
from typing import Any

from sessinit.backends import kinds
from sessinit.core.errors import SessInitError, require
from sessinit.core.faults import unreadable
from sessinit.core.urls import redacted
from sessinit.loading.chain import Chain, Link, RunFolder
from sessinit.matching.options import Options
from sessinit.report.outcome import Resumed
from sessinit.report.report import Report
from sessinit.sources import files
from sessinit.sources.files import PathLike, as_path
from sessinit.sources.saves import marker
from sessinit.strategies.base import SessionInit, chain_of, is_session_init
from sessinit.strategies.composite import SmartInit


class AutoResume(SessionInit):
    """A run folder. `fit` trains a Keras model with saves in it, and a restarted job goes on exactly where it was.

    As a strategy it loads the folder's newest whole save, also another program's, with a model's compiled optimizer.
    If there is none, it loads `otherwise`.

    Args:
        run_dir: The folder that the run saves into. It need not exist yet.
        otherwise: What a fresh start loads: anything that SmartInit takes, or a function that returns it. A path is
            looked for, and a function called, only on a fresh start.
        pattern: The names of another program's saves, as ModelCheckpoint's `filepath`, where they are ambiguous.
        save_every: For `fit`: a number of steps or a datetime.timedelta. By default it saves at each epoch's end.
        keep: For `fit`: how many of the last saves stay, beside each phase's final one. None keeps all.
        rewind_data: For `fit`: False starts the data afresh at the saved step, in place of winding it forward.

    >>> os.mkdir("run")
    >>> model.save_weights("run/epoch-03.weights.h5")
    >>> AutoResume("run").init(model).resumed
    Resumed(path='run/epoch-03.weights.h5', epoch=3, step=None)
    """

    def __init__(
        self,
        run_dir: PathLike,
        otherwise: object = None,
        *,
        pattern: PathLike | None = None,
        save_every: int | timedelta | None = None,
        keep: int | None = 3,
        rewind_data: bool = True,
    ) -> None:
        is_interval = isinstance(save_every, timedelta) and save_every >= timedelta(0)
        require(
            save_every is None or is_interval or _is_positive(save_every),
            f"save_every must be a positive number of steps or a datetime.timedelta, not {save_every!r}.",
        )
        require(keep is None or _is_positive(keep), f"keep must be at least 1, or None for all saves, not {keep!r}.")
        require(isinstance(rewind_data, bool), f"rewind_data must be True or False, not {rewind_data!r}.")
        self.run_dir = as_path(run_dir)
        self.pattern = None if pattern is None else as_path(pattern)
        self.save_every = int(save_every) if isinstance(save_every, Integral) else save_every
        self.keep, self.rewind_data = keep, rewind_data
        self._anchors = {path: files.anchored(path) for path in (self.run_dir, self.pattern) if path is not None}
        self._otherwise = self._postponed(otherwise)
        self._phases = self._steps = 0  # that calls of fit have finished

    def _postponed(self, given: object) -> object:
        """Paths and functions stay as they are. Anything else is checked now."""
        if isinstance(given, (str, os.PathLike)) and given:
            path = as_path(given)
            self._anchors[path] = files.anchored(path)
            return path
        if isinstance(given, (list, tuple)) and any(isinstance(item, (str, os.PathLike)) for item in given):
            return [self._postponed(item) for item in given]
        return given if isinstance(given, (types.FunctionType, functools.partial)) else SmartInit(given)

    def _resolved(self, given: Any) -> object:
        if isinstance(given, list):
            return [self._resolved(item) for item in given]
        if isinstance(given, str):
            return files.as_before(given, self._anchors[given])
        return given if is_session_init(given) else given()

    @property
    def otherwise(self) -> SessionInit:
        """The strategy for a fresh start. Asking for it looks for its files."""
        self._otherwise = made = SmartInit(self._resolved(self._otherwise))
        return made

    def fit(self, model: Any, *arguments: Any, **keywords: Any) -> Any:
        """`model.fit`, saved and resumed. Each call is the run's next phase. It returns the phase's whole History.

        Args:
            model: A compiled model of Keras 3 or tf_keras.
            *arguments: Those of `model.fit`.
            **keywords: Likewise.

        >>> model.compile("adam", "mse")
        >>> AutoResume("run").fit(model, np.ones((8, 4)), np.ones((8, 2)), epochs=2, verbose=0).epoch
        [0, 1]
        """
        from sessinit.backends.keras import fit_loop
        from sessinit.resuming.exact.phase import Phase

        named = fit_loop.arguments_by_name(model, arguments, keywords)
        settings = (self.save_every, self.keep, self.rewind_data)
        phase = Phase(self._places()[0], self._phases + 1, self._steps, *settings, self._start_afresh, self._announce)
        history, steps = phase.run(model, named)
        if steps is not None:
            self._phases, self._steps = phase.number, steps
        return history

    def _announce(self, report: Report) -> None:
        self.report = report

    def _start_afresh(self, model: object) -> list[object]:
        """Load `otherwise`. If the model is not built yet, return a callback that will."""
        from sessinit.loading import immediate
        from sessinit.trainers.keras_callback import LoadWeights

        self._setup_graph()
        chain = self._fresh_chain()
        chain.listeners.append(self._announce)
        listed = kinds.open_target(model).model
        if chain.links and not chain.faults and not chain.builds_the_model and (listed.unbuilt or not listed.variables):
            return [LoadWeights(self, lambda: chain)]
        immediate.load(chain, model, assign=True)
        return []

    def _fresh_chain(self) -> Chain:
        chain = Chain(notes=[f"{self.run_dir} holds no checkpoint, so this is a fresh start."])
        try:
            chain.extend(chain_of(self.otherwise))
        except SessInitError as error:
            chain.faults.append(unreadable(error))
        return chain

    def _setup_graph(self) -> None:
        for init in self._otherwise if isinstance(self._otherwise, list) else [self._otherwise]:
            if isinstance(init, SessionInit):
                init._setup_graph()

    def _places(self) -> tuple[str, str | None]:
        """The folder and the pattern, as they were meant before any change of the working directory."""
        folder = files.as_before(self.run_dir, self._anchors.get(self.run_dir, self.run_dir))
        whole = self._anchors.get(self.pattern or "", "")
        names_the_folder = folder != self.run_dir and os.path.abspath(whole).startswith(
            os.path.abspath(folder) + os.sep
        )
        return folder, whole if whole and names_the_folder else self.pattern

    def _chain(self) -> Chain:
        from sessinit.trainers import tensorpack_loop

        folder, pattern = self._places()
        try:
            has_own = pattern is None and marker.numbers(files.names_in(folder))[0]
            chain = _from_own_save(folder) if has_own else _from_other_save(folder, pattern)
        except SessInitError as error:
            return Chain(faults=[unreadable(SessInitError(" ".join(str(error).split())))])
        if chain.resumed:
            chain.notes.append(f"Resumed from {chain.resumed.path}.")
            chain.listeners.append(tensorpack_loop.go_on)
        else:
            chain.extend(self._fresh_chain())
        return chain


def _is_positive(number: object) -> bool:
    return isinstance(number, Integral) and not isinstance(number, bool) and int(number) > 0


def _from_own_save(folder: str) -> Chain:
    from sessinit.resuming.exact.state import Position
    from sessinit.resuming.exact.store import RunStore

    choice = RunStore(folder).choose()
    save = choice.save
    assert save
    position = Position(**save.record["position"])
    resumed = Resumed(redacted(save.path), position.finished_epochs, position.step)
    run = RunFolder(folder, resumed, lambda: not files.is_file(save.path), is_own=True)
    return Chain([Link(lambda: save.source, Options(resumes=True))], warnings=choice.warnings, run=run)


def _from_other_save(folder: str, pattern: str | None) -> Chain:
    from sessinit.resuming import newest

    choice = newest.newest_whole(folder, pattern)
    save = choice.save
    if save is None:
        return Chain(warnings=choice.warnings, run=RunFolder(folder, cut_off=tuple(choice.faults)))
    run = RunFolder(folder, Resumed(redacted(save.location.path), save.epoch, save.step), lambda: save.is_gone)
    options = Options(exact=save.is_checkpoint, resumes=True)
    return Chain([Link(lambda: save.source, options)], warnings=choice.warnings, run=run)
