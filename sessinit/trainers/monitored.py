"""The hook for monitored sessions."""

import inspect
from typing import Any

import tensorflow as tf

_NOT_MONITORED = object()


class LoadHook(tf.compat.v1.train.SessionRunHook):
    """Loads as part of the chief's initialisation.

    A hook's own turn is too late and too often: after the step-0 checkpoint, on every worker, and on resume.
    So this one joins the scaffold's init_fn, which runs at exactly the right times.
    """

    def __init__(self, init: Any) -> None:
        self._init = init
        self._loads_on_creation = True
        self._only_once = True
        self.report: Any = None

    def begin(self) -> None:
        self._init._setup_graph()
        creator = _session_creator()
        scaffold = getattr(creator, "_scaffold", None)
        # Without a creator there is no checkpoint to resume from, so every new session starts afresh.
        self._only_once = creator is not None
        self._loads_on_creation = scaffold is None
        if scaffold is None or isinstance(creator, tf.compat.v1.train.WorkerSessionCreator):
            return
        earlier = scaffold._init_fn
        if getattr(earlier, "hook", None) is self:
            return

        def init_fn(session: Any) -> None:
            if earlier:
                earlier(session)
            self.report = self._init._run_init(session)

        init_fn.hook = self  # type: ignore[attr-defined]
        scaffold._init_fn = init_fn

    def after_create_session(self, session: Any, coord: Any) -> None:
        if not self._loads_on_creation:
            return
        self._loads_on_creation = not self._only_once
        step = tf.compat.v1.train.get_global_step(session.graph)
        if step is None or session.run(step) == 0:
            self.report = self._init._run_init(session)


def _session_creator() -> Any:
    """The creator of the monitored session that is calling its hooks' begin(). TensorFlow does not pass it."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals.get("__name__", "").endswith(".monitored_session") and "session_creator" in frame.f_locals:
            return frame.f_locals["session_creator"]
    return _NOT_MONITORED
