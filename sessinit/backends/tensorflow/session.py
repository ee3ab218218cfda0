"""Writing to a graph's variables through a session without adding to the graph."""

import contextlib
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future

import numpy as np
import tensorflow as tf

from sessinit.backends import variables
from sessinit.backends.target import Buffer, Writer, aligned_array
from sessinit.backends.tensorflow import feed_runs, graphs
from sessinit.backends.tensorflow.eager import with_dtype_of
from sessinit.backends.tensorflow.graphs import ASSIGN_OPS, variable_op
from sessinit.core import dtypes
from sessinit.core.entries import Shape
from sessinit.core.errors import SessInitError, some
from sessinit.core.live import Part, Variable
from sessinit.core.threads import Pool

_MOST_PROBES = 16


def raw_session(target: object) -> tf.compat.v1.Session:
    """The session inside any number of monitored wrappers, or None if `target` is no session."""
    if hasattr(target, "_tf_sess"):
        return target._tf_sess()
    while not isinstance(target, tf.compat.v1.Session.__base__) and hasattr(target, "_sess"):
        target = target._sess
    return target if isinstance(target, tf.compat.v1.Session.__base__) else None


def _assign_ops(variable: tf.Variable) -> Iterator[tf.Operation]:
    """The ops of the graph that assign their second input to the variable. Its initialiser comes first."""
    if getattr(variable.initializer, "type", None) in ASSIGN_OPS:
        yield variable.initializer
    for op in variable_op(variable).outputs[0].consumers():
        is_plain = op.type in ASSIGN_OPS and not op.control_inputs and not op._control_flow_context
        if is_plain and op.inputs[0].op is variable_op(variable) and op is not variable.initializer:
            yield op


class SessionWriter(Writer):
    is_eager = False
    batch_bytes = 32 << 20
    batch_jobs = sys.maxsize  # each batch costs a copy of the whole graph

    def __init__(self, session: tf.compat.v1.Session) -> None:
        if session._closed:
            raise SessInitError("The session is closed. Load while it is open.")
        self._session = session
        self._prepared: deque[Future] = deque()

    def obstacle(self, variable: Variable) -> str:
        if variable.dtype == dtypes.VARIANT:
            return "a variant cannot be assigned from a file"
        for copy in (copy for part in variable.parts for copy in part.copies):
            if variable_op(copy).graph is not self._session.graph:
                return "it belongs to another graph than the session's"
            if next(_assign_ops(copy), None) is None:
                return "the graph has no op that assigns to it; give it an initializer"
        return ""

    def allocate(self, part: Part, shape: Shape, dtype: str, in_place: bool) -> Buffer:
        if dtype == dtypes.STRING:
            return Buffer(part, np.empty(shape, object))
        # A session adopts an aligned array instead of copying it, and would then copy it at the first update.
        return Buffer(part, aligned_array(shape, dtype, offset=max(8, dtypes.itemsize(dtype))))

    @contextlib.contextmanager
    def expecting(self, batches: Iterable[list[Part]]) -> Iterator[None]:
        # TensorFlow copies the whole graph to prepare a run, so another thread works ahead.
        pool = Pool(1)
        try:
            self._prepared = deque(pool.submit(self._prepare, parts) for parts in batches)
            yield
        finally:
            pool.shutdown(cancel_futures=True)
            self._prepared.clear()

    def _prepare(self, parts: list[Part]) -> list[tuple[Callable[..., object], list[tuple[int, int]]]]:
        """Callables, each with the part and the replica that each of its feeds is for."""
        # Variables that were made from one tensor share the input that we feed. So they need other ops, such as a
        # Saver's, or else separate runs.
        runs: list[list[tuple[tf.Operation, tuple[int, int]]]] = []
        uses: dict[str, int] = {}
        for index, part in enumerate(parts):
            for replica, copy in enumerate(part.copies):
                op = next((op for op in _assign_ops(copy) if op.inputs[1].name not in uses), None)
                op = op or next(_assign_ops(copy))
                name = op.inputs[1].name
                uses[name] = turn = uses.get(name, -1) + 1
                if turn == len(runs):
                    runs.append([])
                runs[turn].append((op, (index, replica)))
        return [(feed_runs.prepare(self._session, [op for op, _ in run]), [at for _, at in run]) for run in runs]

    def assign(self, batch: Sequence[Buffer], touching: Callable[[int], object]) -> None:
        def value(index: int, replica: int) -> np.ndarray:
            part, array, _ = batch[index]
            if part.summed and (replica or not part.has_first):
                return np.zeros_like(array)
            return with_dtype_of(part.copies[replica], array)

        for run, feeds in self._prepared.popleft().result():
            for index, _ in feeds:
                touching(index)
            run(*(value(*feed) for feed in feeds))

    def read(self, variable: Variable) -> np.ndarray:
        return self.read_all([variable])[0]

    def read_all(self, wanted: Sequence[Variable]) -> list[np.ndarray]:
        try:
            values = self._session.run([[list(part.copies) for part in variable.parts] for variable in wanted])
        except tf.errors.FailedPreconditionError as error:
            raise SessInitError("it is not initialised yet; run its initializer before the load") from error
        return [
            variables.assemble(variable, [[np.asarray(copy) for copy in copies] for copies in pieces])
            for variable, pieces in zip(wanted, values, strict=True)
        ]

    def stale(self, unloaded: Sequence[Variable], loaded: Iterable[Variable]) -> dict[Variable, str]:
        reads = {variable: read for variable in unloaded if (read := graphs.read_by_initialiser(variable))}
        if not reads:
            return {}
        changed = {variable_op(part.copies[0]).name for variable in loaded for part in variable.parts}
        return {
            variable: f"its initialiser reads {some(read)}, and it keeps its old value from before the load; "
            "run its initializer again to follow"
            for variable, read in reads.items()
            if not changed.isdisjoint(read)
        }

    def uninitialised(self, wanted: Sequence[Variable]) -> list[Variable]:
        copies = {v: v.parts[0].copies[0] for v in wanted if v.is_tensor}
        copies = {v: copy for v, copy in copies.items() if variable_op(copy).graph is self._session.graph}
        flags = {v: flag for v, copy in copies.items() if (flag := _initialised_flag(copy)) is not None}
        known = dict(zip(flags, self._session.run(list(flags.values())), strict=True)) if flags else {}
        # A reference variable has no op that asks, so only a failed read tells. Each try copies the graph.
        rest = [variable for variable in copies if variable not in flags]
        if rest and not self._can_read([copies[variable] for variable in rest]):
            known.update({variable: self._can_read([copies[variable]]) for variable in rest[:_MOST_PROBES]})
        return [variable for variable in copies if not known.get(variable, True)]

    def _can_read(self, copies: list[tf.Variable]) -> bool:
        try:
            self._session.run([copy.value().op for copy in copies if not hasattr(copy, "handle")])
        except tf.errors.FailedPreconditionError:
            return False
        return True


def _initialised_flag(variable: tf.Variable) -> tf.Tensor | None:
    asking = (op for op in variable_op(variable).outputs[0].consumers() if op.type in graphs.IS_INITIALISED_OPS)
    return next((op.outputs[0] for op in asking if not op.control_inputs and not op._control_flow_context), None)
