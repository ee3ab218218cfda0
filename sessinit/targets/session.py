"""Listing a graph's variables, and writing to them through a session without adding to the graph."""

import contextlib
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import tensorflow as tf

from sessinit.core import dtypes, live
from sessinit.core.errors import SessInitError, some
from sessinit.core.live import Model, Part, Variable
from sessinit.core.stored import Shape
from sessinit.targets import feed_runs, variables
from sessinit.targets.target import Buffer

_ASSIGN_OPS = ("Assign", "AssignVariableOp")
_VARIABLE_OPS = ("VariableV2", "Variable", "VarHandleOp")
_READ_NO_VALUE = (
    "Shape",
    "VariableShape",
    "ZerosLike",
    "OnesLike",
    "VarIsInitializedOp",
    "IsVariableInitialized",
)
_KEYS = tf.compat.v1.GraphKeys


def raw_session(target: object) -> tf.compat.v1.Session:
    """The session inside any number of monitored wrappers, or None if `target` is no session."""
    if hasattr(target, "_tf_sess"):
        return target._tf_sess()
    while not isinstance(target, tf.compat.v1.Session.__base__) and hasattr(target, "_sess"):
        target = target._sess
    return target if isinstance(target, tf.compat.v1.Session.__base__) else None


def graph_variables(
    graph: tf.Graph, keys: Sequence[str] = (_KEYS.GLOBAL_VARIABLES, _KEYS.TRAINABLE_VARIABLES)
) -> list[tf.Variable]:
    found = {id(variable): variable for key in keys for variable in graph.get_collection(key)}
    local = {id(variable) for variable in graph.get_collection(_KEYS.LOCAL_VARIABLES)} - {
        id(variable) for variable in graph.get_collection(_KEYS.GLOBAL_VARIABLES)
    }
    return [variable for key, variable in found.items() if variables.is_variable(variable) and key not in local]


def list_by_op_name(found: list[tf.Variable]) -> Model:
    described = variables.merge_partitions(found)
    variables.assign_roles(described)
    for variable in described:
        variable.own_name = variable.name
    return Model(described, [live.VARIABLE_NAMES])


def _variable_op(variable: tf.Variable) -> tf.Operation:
    return variable.handle.op if hasattr(variable, "handle") else variable.op


def _assign_op(variable: tf.Variable) -> tf.Operation:
    """An op of the graph that assigns its second input to the variable."""
    initializer = variable.initializer
    if getattr(initializer, "type", None) in _ASSIGN_OPS:
        return initializer
    consumers = _variable_op(variable).outputs[0].consumers()
    plain = [
        op for op in consumers if op.type in _ASSIGN_OPS and not op.control_inputs and not op._control_flow_context
    ]
    return plain[0] if plain else None


class SessionWriter:
    is_eager = False
    batch_bytes = 32 << 20

    def __init__(self, session: tf.compat.v1.Session) -> None:
        if session._closed:
            raise SessInitError("The session is closed. Load while it is open.")
        self._session = session
        self._prepared: deque[Future] = deque()

    def obstacle(self, variable: Variable) -> str:
        if variable.dtype == dtypes.VARIANT:
            return "a variant cannot be assigned from a file"
        for copy in (copy for part in variable.parts for copy in part.copies):
            if _variable_op(copy).graph is not self._session.graph:
                return "it belongs to another graph than the session's"
            if _assign_op(copy) is None:
                return "the graph has no op that assigns to it; give it an initializer"
        return ""

    def allocate(self, part: Part, shape: Shape, dtype: str, in_place: bool) -> Buffer:
        numpy_dtype = dtypes.to_numpy(dtype)
        if numpy_dtype.hasobject:
            return Buffer(part, np.empty(shape, object))
        # A session adopts an aligned array instead of copying it, and would then copy it at the first update.
        size = math.prod(shape) * numpy_dtype.itemsize
        memory = np.empty(size + 128, np.uint8)
        start = -memory.ctypes.data % 64 + max(8, numpy_dtype.itemsize)
        return Buffer(part, memory[start : start + size].view(numpy_dtype).reshape(shape))

    @contextlib.contextmanager
    def expecting(self, batches: Iterable[list[Part]]) -> Iterator[None]:
        # TensorFlow copies the whole graph to prepare a run, so another thread works ahead.
        pool = ThreadPoolExecutor(1, "sessinit")
        try:
            self._prepared = deque(pool.submit(self._prepare, parts) for parts in batches)
            yield
        finally:
            pool.shutdown(cancel_futures=True)
            self._prepared.clear()

    def _prepare(self, parts: list[Part]) -> list[tuple[Callable[..., object], list[tuple[int, int]]]]:
        """Callables, each with the part and the replica that each of its feeds is for."""
        # Variables that were made from one tensor share the input that we feed, so they need separate runs.
        runs: list[list[tuple[tf.Operation, tuple[int, int]]]] = []
        uses: dict[str, int] = {}
        for index, part in enumerate(parts):
            for replica, copy in enumerate(part.copies):
                op = _assign_op(copy)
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
            dtype = part.copies[replica].dtype
            return array.view(dtype.as_numpy_dtype) if dtype.is_quantized else array

        for run, feeds in self._prepared.popleft().result():
            for index, _ in feeds:
                touching(index)
            run(*(value(*feed) for feed in feeds))

    def read(self, variable: Variable) -> np.ndarray:
        try:
            pieces = self._session.run([list(part.copies) for part in variable.parts])
        except tf.errors.FailedPreconditionError as error:
            raise SessInitError("it is not initialised yet; run its initializer before the load") from error
        return variables.assemble(variable, [[np.asarray(copy) for copy in copies] for copies in pieces])

    def why_stale(self, variable: Variable) -> str:
        assign = _assign_op(variable.parts[0].copies[0]) if variable.is_tensor else None
        queue = [assign.inputs[1].op] if assign else []
        seen, read = set(queue), []
        for op in queue:
            if op.type in _VARIABLE_OPS:
                read.append(op.name)
            elif op.type not in _READ_NO_VALUE and len(queue) < 200:
                fresh = [tensor.op for tensor in op.inputs if tensor.op not in seen]
                seen.update(fresh)
                queue += fresh
        if not read:
            return ""
        return (
            f"its initialiser reads {some(dict.fromkeys(read))}, and it keeps its old value from before the load; "
            "run its initializer again to follow"
        )
