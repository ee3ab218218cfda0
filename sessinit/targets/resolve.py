"""From whatever the user passed to a Target."""

import contextlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import tensorflow as tf
from tensorflow.python.framework.ops import SymbolicTensor

from sessinit.core.errors import SessInitError
from sessinit.core.live import Variable
from sessinit.targets import keras_layers, libraries, session, variables
from sessinit.targets.eager import EagerWriter
from sessinit.targets.objects import Scan
from sessinit.targets.target import Target


@contextlib.contextmanager
def outside_traces(target: Any) -> Iterator[None]:
    """Make the session's graph the default, or leave any tf.function, so that no weight lands in a trace."""
    raw = session.raw_session(target)
    with raw.graph.as_default() if raw else tf.init_scope():
        yield


def resolve(target: Any) -> Target:
    if raw := session.raw_session(target):
        return Target(session.list_by_op_name(session.graph_variables(raw.graph)), session.SessionWriter(raw))
    if variables.is_variable(target):
        target = [target]
    if isinstance(target, (list, tuple)) and any(getattr(item, "_save_slice_info", None) for item in target):
        return _with_writer(Target(session.list_by_op_name(list(target)), EagerWriter()))
    if isinstance(target, (list, tuple, Mapping)):
        items = target.values() if isinstance(target, Mapping) else target
        if wrong := [item for item in items if not _is_target(item)]:
            raise _wrong_type(wrong[0], f" in a {type(target).__name__}")
    elif not _is_target(target):
        raise _wrong_type(target, "")
    scan = Scan(target)
    return _with_writer(Target(scan.model, EagerWriter(), scan.objects))


def _is_target(obj: Any) -> bool:
    if libraries.is_layer(obj) and not isinstance(obj, tf.__internal__.tracking.Trackable):
        raise SessInitError("This Keras model does not run on TensorFlow. Set KERAS_BACKEND=tensorflow.")
    return isinstance(obj, (list, tuple, Mapping, tf.__internal__.tracking.Trackable)) or variables.is_variable(obj)


def _wrong_type(obj: Any, where: str) -> SessInitError:
    return SessInitError(
        f"Cannot load into a {type(obj).__name__}{where}. Pass a session, a Keras model or layer, a tf.Module, "
        "a tf.train.Checkpoint, or a list or dict of variables."
    )


def _with_writer(target: Target) -> Target:
    copies = [variable.parts[0].handle.variables[0] for variable in target.model.variables if variable.parts]
    if any(isinstance(vars(copy).get("_handle", vars(copy).get("_variable")), SymbolicTensor) for copy in copies):
        default = tf.compat.v1.get_default_session()
        if default is None:
            raise SessInitError(
                "These variables belong to a graph, and there is no default session. Pass the session as the "
                "target, or load inside `with sess.as_default():`."
            )
        target.writer = session.SessionWriter(default)
    return target


def refresh_layers(target: Target, loaded: Collection[Variable]) -> None:
    for node, obj in target.objects.items():
        if (
            node.is_layer
            and any(variable in loaded for variable in node.own)
            and isinstance(target.writer, EagerWriter)
        ):
            keras_layers.refresh(obj)
