"""Making a tensorpack trainer go on at the epoch of the save that it has resumed from."""

from sessinit.backends import callers
from sessinit.core.errors import file_error
from sessinit.report.report import Report


def go_on(report: Report) -> None:
    """Does nothing unless a tensorpack trainer is loading."""
    trainers = (frame.get("self") for frame in callers.frames("initialize"))
    loop = next((vars(each).get("loop") for each in trainers if _is_trainer(each)), None)
    save = report.resumed
    if loop is None or save is None or not report.ok:
        return

    # The trainer says how long an epoch is only as its loop begins.
    def config(steps_per_epoch: int, starting_epoch: int, max_epoch: int) -> None:
        del loop.config
        finished, rest = divmod(save.step or 0, int(steps_per_epoch))
        if starting_epoch == 1 and save.step is not None and not rest:
            starting_epoch = finished + 1
        elif starting_epoch == 1 or (save.step is not None and starting_epoch != finished + 1):
            cause = f"its step ({save.step}) is not where epoch {starting_epoch} begins, with {steps_per_epoch} in each"
            way_out = f"Pass starting_epoch={finished + 1}. For any other starting_epoch, load it with SaverRestore."
            raise file_error(save.path, cause, way_out)
        loop.config(steps_per_epoch, starting_epoch, max_epoch)

    loop.config = config


def _is_trainer(obj: object) -> bool:
    return any(cls.__name__ == "Trainer" and cls.__module__.startswith("tensorpack.") for cls in type(obj).__mro__)
