"""AutoResume."""

import os

from sessinit.core.errors import SessInitError
from sessinit.core.faults import unreadable
from sessinit.loading.chain import Chain, Link, Resumed
from sessinit.matching.options import Options
from sessinit.sources import files
from sessinit.sources.files import PathLike, as_path
from sessinit.strategies.base import SessionInit, chain_of
from sessinit.strategies.composite import SmartInit


class AutoResume(SessionInit):
    """The newest whole save in a run folder, as it is at the time of the load. If there is none, `otherwise`.

    A Keras model resumes with its compiled optimizer, and `as_callback()` makes `fit` go on at the next epoch.

    Args:
        run_dir: The folder that the run saves into. It need not exist yet.
        otherwise: What a fresh start loads: anything that SmartInit takes.
        pattern: The names of the saves, as ModelCheckpoint's `filepath`. It is needed only where they are ambiguous.

    >>> os.mkdir("run")
    >>> model.save_weights("run/epoch-03.weights.h5")
    >>> AutoResume("run").init(model).notes[0]
    'Resumed from run/epoch-03.weights.h5.'
    """

    def __init__(self, run_dir: PathLike, otherwise: object = None, *, pattern: PathLike | None = None) -> None:
        self.run_dir = as_path(run_dir)
        self.otherwise = SmartInit(otherwise)
        self.pattern = None if pattern is None else as_path(pattern)
        self._anchors = {path: files.anchored(path) for path in (self.run_dir, self.pattern) if path is not None}

    def _setup_graph(self) -> None:
        self.otherwise._setup_graph()

    def _places(self) -> tuple[str, str | None]:
        """The folder and the pattern, as they were meant before any change of the working directory."""
        folder = files.as_before(self.run_dir, self._anchors.get(self.run_dir, self.run_dir))
        whole = self._anchors.get(self.pattern or "", "")
        names_the_folder = folder != self.run_dir and os.path.abspath(whole).startswith(
            os.path.abspath(folder) + os.sep
        )
        return folder, whole if whole and names_the_folder else self.pattern

    def _chain(self) -> Chain:
        from sessinit.resuming.newest import newest_whole
        from sessinit.resuming.progress import Position

        try:
            choice = newest_whole(*self._places())
        except SessInitError as error:
            return Chain(faults=[unreadable(SessInitError(" ".join(str(error).split())))])
        save = choice.save
        if save is None:
            note = f"{self.run_dir} holds no checkpoint, so this is a fresh start."
            chain = Chain(warnings=choice.warnings, notes=[note])
            chain.extend(chain_of(self.otherwise))
            return chain
        options = Options(exact=save.is_checkpoint, resumes=True, needs_every_weight=not save.is_atomic)
        position = Position(save.name, save.step, save.is_checkpoint)
        return Chain(
            [Link(lambda: save.source, options)],
            warnings=choice.warnings,
            notes=[f"Resumed from {save.location.path}."],
            resumed=Resumed(position.next_epoch, lambda: save.is_gone),
        )
