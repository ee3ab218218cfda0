"""Listing a graph's variables. Its ops tell what names cannot: which share storage, and whose each slot is."""

import itertools
from collections.abc import Sequence

import tensorflow as tf

from sessinit.backends import flat_state, variables
from sessinit.core import live, roles, trees
from sessinit.core.errors import SessInitError
from sessinit.core.live import Model, Name, Steps, Variable

ASSIGN_OPS = ("Assign", "AssignVariableOp")
_VARIABLE_OPS = ("VariableV2", "Variable", "VarHandleOp")
IS_INITIALISED_OPS = ("VarIsInitializedOp", "IsVariableInitialized")
_READ_NO_VALUE = ("Shape", "VariableShape", "ZerosLike", "OnesLike", *IS_INITIALISED_OPS)
_MOST_OPS = 1000  # of one initialiser
_KEYS = tf.compat.v1.GraphKeys


def graph_variables(
    graph: tf.Graph, keys: Sequence[str] = (_KEYS.GLOBAL_VARIABLES, _KEYS.TRAINABLE_VARIABLES)
) -> list[tf.Variable]:
    found = {id(variable): variable for key in keys for variable in graph.get_collection(key)}
    local = {id(variable) for variable in graph.get_collection(_KEYS.LOCAL_VARIABLES)} - {
        id(variable) for variable in graph.get_collection(_KEYS.GLOBAL_VARIABLES)
    }
    return [variable for key, variable in found.items() if variables.is_variable(variable) and key not in local]


def variable_op(variable: tf.Variable) -> tf.Operation:
    return variable.handle.op if hasattr(variable, "handle") else variable.op


def list_variables(found: list[tf.Variable]) -> Model:
    described = variables.merge_partitions(found)
    for variable in described:
        variable.own_name = variable.name
    model = Model(described, [live.VARIABLE_NAMES])
    in_graph = all(variables.is_in_graph(variable.parts[0].copies[0]) for variable in described)
    if in_graph:
        model.variables = _tie(described)
        _find_slots(model)
    flat_state.describe(model, model.variables, in_graph)
    steps = flat_state.steps_by_name(model.variables)
    model.steps = _with_own_moments(steps) if in_graph and len(steps) > 2 else steps
    if in_graph and any(variable.role == roles.OPTIMIZER for variable in model.variables):
        model.is_trained = any(_is_updated(variable) for variable in model.variables if variable.trainable)
    return model


def _tie(described: list[Variable]) -> list[Variable]:
    """Ops with one shared name on one device are one variable, which answers to the names of all."""
    first: dict[object, Variable] = {}
    for variable in described:
        op = variable_op(variable.parts[0].copies[0])
        key: object = variable
        if op.type in _VARIABLE_OPS and not variable.is_split:
            key = op.type, op.device, op.get_attr("container"), op.get_attr("shared_name") or op.name.encode()
        tied = first.setdefault(key, variable)
        if variable.name not in tied.names_in(live.VARIABLE_NAMES):
            tied.other_names += (Name(live.VARIABLE_NAMES, variable.name),)
    return list(first.values())


def _find_slots(model: Model) -> None:
    """Find each slot's and average's weight. TensorFlow places them with it, and names them after it."""
    others = [variable for variable in model.variables if not variable.trainable]
    if not others:
        return
    by_op = {variable_op(part.copies[0]).name: v for v in model.variables for part in v.parts}
    for variable in others:
        op = variable_op(variable.parts[0].copies[0])
        for name in (group.decode().removeprefix("loc:@") for group in op.colocation_groups()):
            if name in by_op and f"/{op.name}".rpartition("/")[0].endswith(f"/{name}"):
                variable.follows = (by_op[name],)
                variable.role = roles.AVERAGE if name in read_by_initialiser(variable) else roles.OPTIMIZER
                if variable.role == roles.AVERAGE:
                    model.averages[variable] = by_op[name]


def _with_own_moments(found: list[Steps]) -> list[Steps]:
    """Where a graph has several optimizers, the ops that apply gradients show which powers go with which slots."""
    updated = [_updated_with(steps.counters[0]) for steps in found]
    claimed = set().union(*updated)

    def may_be_its(slot: Variable, its: set[tf.Operation]) -> bool:
        op = variable_op(slot.parts[0].copies[0])
        return op in its or op not in claimed  # a sparse update has no such op

    return [
        steps._replace(moments=[slot for slot in steps.moments if may_be_its(slot, its)])
        for steps, its in zip(found, updated, strict=True)
    ]


def _updated_with(counter: Variable) -> set[tf.Operation]:
    reads = variable_op(counter.parts[0].copies[0]).outputs[0].consumers()
    updates = {op for read in reads for value in read.outputs for op in value.consumers() if "Apply" in op.type}
    return {tensor.op for op in updates for tensor in op.inputs}


def _is_updated(weight: Variable) -> bool:
    users = variable_op(weight.parts[0].copies[0]).outputs[0].consumers()
    return any("Apply" in op.type or "Scatter" in op.type for op in users)


def read_by_initialiser(variable: Variable) -> list[str]:
    """The names of the variables whose values its initial value is made from."""
    initialiser = variable.parts[0].copies[0].initializer if variable.is_tensor else None
    if initialiser is None or initialiser.type not in ASSIGN_OPS:
        return []
    upstream = itertools.islice(trees.descend(initialiser.inputs[1].op, _inputs_read), _MOST_OPS)
    return [op.name for _, op in upstream if op.type in _VARIABLE_OPS]


def _inputs_read(op: tf.Operation) -> list[tuple[str, tf.Operation]]:
    return [] if op.type in _READ_NO_VALUE else [("", tensor.op) for tensor in op.inputs]


def model_in_default_session() -> tuple[tf.compat.v1.Session, list[tf.Variable]]:
    """The session, with its graph's trainable and model variables."""
    session = tf.compat.v1.get_default_session()
    if session is None:
        raise SessInitError("There is no default session. Call this inside `with sess.as_default():`.")
    return session, graph_variables(session.graph, (_KEYS.TRAINABLE_VARIABLES, _KEYS.MODEL_VARIABLES))
