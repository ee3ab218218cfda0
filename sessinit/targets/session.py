"""Listing a graph's variables, and writing to them through a session without adding to the graph."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf import config_pb2

from sessinit.core import dtypes, live
from sessinit.core.errors import SessInitError, some
from sessinit.core.live import Model, Part, Variable
from sessinit.core.stored import Shape
from sessinit.targets import variables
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


def raw_session(target: Any) -> Any:
    """The session inside any number of monitored wrappers, or None if `target` is no session."""
    if hasattr(target, "_tf_sess"):
        return target._tf_sess()
    while not isinstance(target, tf.compat.v1.Session.__base__) and hasattr(target, "_sess"):
        target = target._sess
    return target if isinstance(target, tf.compat.v1.Session.__base__) else None


def graph_variables(
    graph: Any, keys: Sequence[str] = (_KEYS.GLOBAL_VARIABLES, _KEYS.TRAINABLE_VARIABLES)
) -> list[Any]:
    found = {id(variable): variable for key in keys for variable in graph.get_collection(key)}
    local = {id(variable) for variable in graph.get_collection(_KEYS.LOCAL_VARIABLES)} - {
        id(variable) for variable in graph.get_collection(_KEYS.GLOBAL_VARIABLES)
    }
    return [
        variable for key, variable in found.items() if variables.is_variable(variable) and key not in local
    ]


def list_by_op_name(found: list[Any]) -> Model:
    described = variables.merge_partitions(found)
    variables.assign_roles(described)
    for variable in described:
        variable.names = {live.VARIABLE_NAMES: [variable.name]}
    return Model(described, [live.VARIABLE_NAMES])


def _variable_op(variable: Any) -> Any:
    return variable.handle.op if hasattr(variable, "handle") else variable.op


def _assign_op(variable: Any) -> Any:
    """An op of the graph that assigns its second input to the variable."""
    initializer = variable.initializer
    if getattr(initializer, "type", None) in _ASSIGN_OPS:
        return initializer
    consumers = _variable_op(variable).outputs[0].consumers()
    plain = [
        op
        for op in consumers
        if op.type in _ASSIGN_OPS and not op.control_inputs and not op._control_flow_context
    ]
    return plain[0] if plain else None


class SessionWriter:
    batch_bytes = 32 << 20

    def __init__(self, session: Any) -> None:
        if session._closed:
            raise SessInitError("The session is closed. Load while it is open.")
        self._session = session

    def obstacle(self, variable: Variable) -> str:
        if variable.dtype == dtypes.VARIANT:
            return "a variant cannot be assigned from a file"
        for copy in (copy for part in variable.parts for copy in part.handle.variables):
            if _variable_op(copy).graph is not self._session.graph:
                return "it belongs to another graph than the session's"
            if _assign_op(copy) is None:
                return "the graph has no op that assigns to it; give it an initializer"
        return ""

    def allocate(self, part: Part, shape: Shape, dtype: str) -> Buffer:
        numpy_dtype = dtypes.to_numpy(dtype)
        if numpy_dtype.hasobject:
            return Buffer(np.empty(shape, object))
        # A session adopts an aligned array instead of copying it, and would then copy it at the first update.
        size = math.prod(shape) * numpy_dtype.itemsize
        memory = np.empty(size + 128, np.uint8)
        start = -memory.ctypes.data % 64 + max(8, numpy_dtype.itemsize)
        return Buffer(memory[start : start + size].view(numpy_dtype).reshape(shape))

    def assign(self, batch: Sequence[tuple[Part, Buffer]], done: list[Part]) -> None:
        # Variables that were made from one tensor share the input that we feed, so they need separate runs.
        runs: list[dict[str, tuple[Any, np.ndarray]]] = []
        uses: dict[str, int] = {}
        for part, buffer in batch:
            for position, copy in enumerate(part.handle.variables):
                op, value = _assign_op(copy), buffer.array
                if part.handle.summed and (position or not part.handle.has_first):
                    value = np.zeros_like(value)
                if copy.dtype.is_quantized:
                    value = value.view(copy.dtype.as_numpy_dtype)
                name = op.inputs[1].name
                uses[name] = turn = uses.get(name, -1) + 1
                if turn == len(runs):
                    runs.append({})
                runs[turn][name] = op, value
        for run in runs:
            # Unlike Session.run, a callable may feed a constant that somebody has looked at, and is freed after use.
            options = config_pb2.CallableOptions(feed=run, target=[op.name for op, _ in run.values()])
            self._session._make_callable_from_options(options)(*(value for _, value in run.values()))
        done += [part for part, _ in batch]

    def read(self, variable: Variable) -> np.ndarray:
        try:
            pieces = self._session.run([part.handle.variables for part in variable.parts])
        except tf.errors.FailedPreconditionError as error:
            raise SessInitError("it is not initialised yet; run its initializer before the load") from error
        return variables.assemble(variable, [[np.asarray(copy) for copy in copies] for copies in pieces])

    def why_stale(self, variable: Variable) -> str:
        assign = _assign_op(variable.parts[0].handle.variables[0]) if variable.parts else None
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
