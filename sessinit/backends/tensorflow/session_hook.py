"""The hook for monitored sessions."""

import time
from typing import Any

import tensorflow as tf

from sessinit.backends import callers, variables
from sessinit.backends.tensorflow import graphs
from sessinit.core.errors import SessInitError

_NOT_MONITORED = object()
_POLL_SECONDS = 0.2


class LoadHook(tf.compat.v1.train.SessionRunHook):
    """Loads as part of the chief's initialisation.

    A hook's own turn is too late and too often: after the step-0 checkpoint, on every worker, and on resume.
    So this one joins the scaffold's init_fn, which runs at exactly the right times.
    """

    def __init__(self, init: Any) -> None:
        self._init = init
        self._loads_on_creation = True
        self._only_once = True
        self._signal: _LoadSignal | None = None
        self.report: Any = None

    def begin(self) -> None:
        self._init._setup_graph()
        creator = _session_creator()
        scaffold = getattr(creator, "_scaffold", None)
        # Without a creator there is no checkpoint to resume from, so every new session starts afresh.
        self._only_once = creator is not None
        self._loads_on_creation = scaffold is None
        if getattr(creator, "_master", "") and tf.compat.v1.global_variables():
            self._signal = _LoadSignal(creator)
        if scaffold is None or isinstance(creator, tf.compat.v1.train.WorkerSessionCreator):
            return
        earlier = scaffold._init_fn
        if getattr(earlier, "hook", None) is self:
            return

        def init_fn(session: Any) -> None:
            if self._signal:
                self._signal.begin_loading(session)
            if earlier:
                earlier(session)
            self.report = self._init._run_init(session)

        init_fn.hook = self  # type: ignore[attr-defined]
        scaffold._init_fn = init_fn

    def after_create_session(self, session: Any, coord: Any) -> None:
        if self._signal:
            self._signal.give_or_await(session)
        if not self._loads_on_creation:
            return
        self._loads_on_creation = not self._only_once
        step = tf.compat.v1.train.get_global_step(session.graph)
        if step is None or session.run(step) == 0:
            self.report = self._init._run_init(session)


class _LoadSignal:
    """TensorFlow lets workers start once every variable is initialised, which is before the chief's load.

    So each task has one more variable, in no collection and so in no checkpoint, which says how far the chief is.
    """

    def __init__(self, creator: Any) -> None:
        self._is_chief = not isinstance(creator, tf.compat.v1.train.WorkerSessionCreator)
        self._seconds = getattr(creator, "_max_wait_secs", 0)
        self._step = tf.compat.v1.train.get_global_step()
        with tf.device(None), tf.device(tf.compat.v1.global_variables()[0].device):
            handle = tf.raw_ops.VarHandleOp(dtype=tf.bool, shape=(), shared_name="sessinit_loaded")
            self._begin, self._end = (tf.raw_ops.AssignVariableOp(resource=handle, value=v) for v in (False, True))
            self._has_begun = tf.raw_ops.VarIsInitializedOp(resource=handle)
            self._has_ended = tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.bool)
        local = (variables.describe(variable) for variable in tf.compat.v1.local_variables())
        self._copy_again = [v.parts[0].copies[0].initializer for v in local if graphs.read_by_initialiser(v)]

    def begin_loading(self, session: Any) -> None:
        session.run(self._begin)

    def _is_loaded(self, session: Any) -> bool:
        # A step shows that a chief without this hook is past its load. Ours may have loaded the step itself.
        has_stepped = self._step is not None and session.run(self._step)
        return bool(session.run(self._has_ended) if session.run(self._has_begun) else has_stepped)

    def give_or_await(self, session: Any) -> None:
        if self._is_chief:
            session.run(self._end)
            return
        deadline = time.monotonic() + self._seconds
        while not self._is_loaded(session):
            if time.monotonic() > deadline:
                raise SessInitError(
                    f"The chief has not loaded its weights within {self._seconds} seconds. "
                    "See its log, and give every task the same hook."
                )
            time.sleep(_POLL_SECONDS)
        if self._copy_again:  # a worker makes its local copies of weights before any hook's turn
            session.run(self._copy_again)


def _session_creator() -> Any:
    """The creator of the monitored session that is calling its hooks' begin(). TensorFlow does not pass it."""
    creators = (frame["session_creator"] for frame in callers.frames("__init__") if "session_creator" in frame)
    return next(creators, _NOT_MONITORED)
