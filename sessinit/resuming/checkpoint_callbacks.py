"""Where a `fit` goes on from the saves of Keras's ModelCheckpoint, and when it must not. Those saves do not hold the
run's position, so this goes by their names and by the callbacks that write them."""

import math
import os
import re
from typing import NamedTuple

from sessinit.backends import libraries
from sessinit.backends.keras.callback_state import Callback, of_kind
from sessinit.core.errors import SessInitError, file_error, some
from sessinit.core.warnings import Warn, WarningText
from sessinit.report.outcome import Resumed
from sessinit.sources import files
from sessinit.sources.save_names import Pattern, SaveName
from sessinit.sources.save_order import fitting

USE_FIT = "Call run.fit(model, ...) on the AutoResume in place of model.fit: it writes saves that hold all of this."
_NUMBERS = re.compile(r"[0-9]+(\.[0-9]+)?")
_NAME_THE_EPOCH = f"Put {{epoch}} into the names of the saves, or pass initial_epoch. {USE_FIT}"


class FitCall(NamedTuple):
    """What is known of a call of `fit` as it begins."""

    callbacks: list[Callback]
    initial_epoch: int
    epochs: int
    steps: int | None  # in an epoch
    has_loss_scale: bool  # under which some steps do not count

    @property
    def writers(self) -> list[Callback]:
        return of_kind(self.callbacks, "ModelCheckpoint")


def _filepath(writer: Callback) -> str:
    return files.as_path(writer.filepath)


def _names_the_epoch(writer: Callback) -> bool:
    return "epoch" in Pattern(_filepath(writer)).fields


def _written_by(writer: Callback) -> dict[str, SaveName]:
    """The files that fit its filepath, by their paths."""
    filepath = _filepath(writer)
    folder = files.split(filepath.rstrip("/").partition("{")[0])[0] or "."
    return {files.join(folder, name.text): name for name in fitting(folder, filepath)}


def _is_within(path: str, save: str) -> bool:
    """Whether it is that save, or a file in its folder."""
    path, save = (each if files.is_remote(each) else os.path.realpath(each) for each in (path, save))
    return (path + "/").startswith(save.rstrip("/") + "/")


def _writer_of(path: str, fit: FitCall) -> tuple[Callback | None, int | None]:
    """The callback that wrote a save, and the epoch that it put into the name."""
    for writer in fit.writers:
        for written, name in _written_by(writer).items():
            if _is_within(path, written):
                return writer, name.epoch
    return None, None


def _writer_of_another_run(path: str, fit: FitCall) -> Callback | None:
    """The callback whose saves would lie beside this one and differ from it only in numbers, such as a fold's."""
    folder, name = files.split(path)
    for writer in filter(_names_the_epoch, fit.writers):
        home, pattern = files.split(_filepath(writer))
        outline = _NUMBERS.sub("#", re.sub(r"\{.*?\}", "0", pattern))
        if _is_within(folder or ".", home or ".") and outline == _NUMBERS.sub("#", name):
            return writer
    return None


def require_nothing_overwritten(folder: str, callbacks: list[Callback], cut_off: tuple[str, ...] = ()) -> None:
    """For a fresh start. `cut_off`: saves that may be replaced."""
    for writer in of_kind(callbacks, "ModelCheckpoint"):
        if existing := [path for path in _written_by(writer) if not any(_is_within(c, path) for c in cut_off)]:
            cause = (
                f"holds no save to resume from, and a fresh start's ModelCheckpoint would overwrite {some(existing)}"
            )
            raise file_error(folder, cause, "Give AutoResume their folder and pattern, or move them away.")


def next_epoch(save: Resumed, fit: FitCall) -> tuple[int, WarningText | None]:
    """The epoch to go on at, with a warning if a part of it is done again. Raises if going on would do harm."""
    writer, named = _writer_of(save.path, fit)
    if writer is None and (other := _writer_of_another_run(save.path, fit)):
        cause = f"is of another run than this one, whose ModelCheckpoint writes {_filepath(other)}"
        raise file_error(save.path, cause, "Give each run its own folder.")
    if cause := _swapped(writer, fit):
        raise file_error(save.path, cause, f"Put ModelCheckpoint first, in a new run. {USE_FIT}")
    if cause := _rate_lost(save.path, fit):
        raise file_error(save.path, cause, f"Save .keras files, in a new run. {USE_FIT}")
    epoch, is_repeated = _epoch(save, save.epoch if writer is None else named, writer, fit)
    if epoch < fit.initial_epoch:
        cause = f"is from the end of epoch {epoch}, so initial_epoch={fit.initial_epoch} would skip epochs"
        raise file_error(save.path, cause, f"Leave initial_epoch out, or give each phase a folder. {USE_FIT}")
    for best in _forgetful(fit):
        if epoch < fit.epochs and _written_by(best):
            way_out = f"Give it the best score so far as initial_value_threshold. {USE_FIT}"
            raise file_error(save.path, _would_replace(best), way_out)
    return epoch, Warn.EPOCH_REPEATED(name=files.split(save.path)[1], epoch=epoch + 1) if is_repeated else None


def _epoch(save: Resumed, named: int | None, writer: Callback | None, fit: FitCall) -> tuple[int, bool]:
    """The number of finished epochs, and whether the save is from within the next one. `named`: by its name."""
    step, steps = save.step, fit.steps
    at_ends = writer is not None and writer.save_freq == "epoch"
    if named is not None:
        if at_ends or not named or (step and steps and step == named * steps):
            return named, False
        is_within = writer is not None or bool(step and steps and (named - 1) * steps < step < named * steps)
        return named - is_within, is_within
    if step and steps and not fit.has_loss_scale:
        finished, rest = divmod(step, steps)
        # With an initial_epoch, the optimizer may have begun at any epoch. A rest shows another size of batch.
        if fit.initial_epoch in (0, finished) and not (rest and (at_ends or writer is None)):
            return finished, bool(rest)
    elif fit.initial_epoch:
        return fit.initial_epoch, False
    raise file_error(save.path, "nothing shows which epoch it is from", _NAME_THE_EPOCH)


def _swapped(writer: Callback | None, fit: FitCall) -> str:
    """Why the save holds the averages in place of the weights, if it does."""
    for swap in of_kind(fit.callbacks, "SwapEMAWeights"):
        is_after = writer is None or (
            fit.callbacks.index(swap) < fit.callbacks.index(writer) and writer.save_freq == "epoch"
        )
        if swap.swap_on_epoch and is_after:
            return "SwapEMAWeights has exchanged the weights and their averages by the time that the model is saved"
    return ""


def _rate_lost(path: str, fit: FitCall) -> str:
    plateaus = of_kind(fit.callbacks, "ReduceLROnPlateau")
    if plateaus and path.endswith(".weights.h5") and not hasattr(libraries.keras_of(plateaus[0]), "ops"):
        return "a .weights.h5 file of Keras 2 lacks the learning rate, which ReduceLROnPlateau changes"
    return ""


def _forgetful(fit: FitCall) -> list[Callback]:
    """The writers of one best file that do not know the best score so far."""
    best_only = (writer for writer in fit.writers if writer.save_best_only and not _names_the_epoch(writer))
    return [writer for writer in best_only if writer.best is None or math.isinf(writer.best)]


def _would_replace(writer: Callback) -> str:
    return f"no save holds the best score, so save_best_only would replace {_filepath(writer)} with a worse model"


def foreseen_refusals(fit: FitCall) -> list[WarningText]:
    """For a fresh start: why a restart would be refused."""
    causes = [_would_replace(writer) for writer in _forgetful(fit)]
    series = [writer for writer in fit.writers if not writer.save_best_only]
    causes += [cause for writer in series if (cause := _swapped(writer, fit) or _rate_lost(_filepath(writer), fit))]
    if series and not any(map(_names_the_epoch, series)) and (not fit.steps or fit.has_loss_scale or fit.initial_epoch):
        causes.append("nothing will show the epoch of its saves, whose names lack {epoch}")
    return [Warn.RESTART_REFUSED(cause=cause, way_out=USE_FIT) for cause in dict.fromkeys(causes)]


def not_resumed(fit: FitCall) -> list[str]:
    """Notes on what these saves cannot bring back."""
    kinds = [type(callback).__name__ for callback in of_kind(fit.callbacks, "EarlyStopping", "ReduceLROnPlateau")]
    lost = [*(f"the state of {kind}" for kind in kinds), "the order of shuffled data", "the seeds of dropout"]
    return [f"This save does not hold {', '.join(lost[:-1])} or {lost[-1]}. The saves of run.fit do."]


def another_phase(folder: str) -> SessInitError:
    cause = "this model was compiled again since it resumed here, and the saves do not say which phase they are of"
    return file_error(folder, cause, f"Give each phase its own folder. {USE_FIT}")
