"""The kinds of model, and the way from whatever the user passed to a Target."""

import contextlib
import functools
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import tensorflow as tf

from sessinit.core.errors import SessInitError
from sessinit.core.live import Container, Holder, Model, Variable
from sessinit.targets import flat_state, graphs, keras_layers, libraries, optimizers, saveables, session, variables
from sessinit.targets.eager import EagerWriter
from sessinit.targets.naming import Position
from sessinit.targets.objects import Scan
from sessinit.targets.target import Backend, Target, Writer


class WithOptimizer(NamedTuple):
    """A Keras model together with its compiled optimizer. By itself, a Keras model means its weights."""

    model: object


def model_in(subject: object) -> object:
    """The Keras model that a port runs: the subject itself, or the only one in a checkpoint."""
    held = vars(subject).values() if isinstance(subject, tf.train.Checkpoint) else ()
    layers = [item for item in held if libraries.is_layer(item)]
    return layers[0] if len(layers) == 1 else subject


def _open_session(subject: object) -> Target:
    raw = session.raw_session(subject)
    model = graphs.list_variables(graphs.graph_variables(raw.graph))
    model.variables += saveables.list_saveables(raw)
    model.is_session = True
    return Target(model, session.SessionWriter(raw))


def _holds_partitions(subject: object) -> bool:
    return isinstance(subject, (list, tuple)) and any(getattr(item, "_save_slice_info", None) for item in subject)


def _open_partitions(subject: object) -> Target:
    assert isinstance(subject, (list, tuple))
    model = graphs.list_variables(list(subject))
    return Target(model, _writer_for(model))


def _open_objects(subject: object, training_state: bool = True, within: Position | None = None) -> Target:
    scan = Scan(subject, training_state, within)
    objects, positions = scan.objects, scan.positions
    writer = _writer_for(scan.model)
    target = Target(scan.model, writer, scan.objects)
    target.part = lambda module: _open_objects(objects[module], False, positions[module])
    if writer.is_eager:
        target.after_load = functools.partial(_after_load, scan.objects, scan.optimizers)
    return target


def _after_load(
    objects: Mapping[Holder, object], found: list[object], loaded: Collection[Variable], handed_over: bool
) -> None:
    for optimizer in found:
        optimizers.restart_averages(optimizer, loaded)
    keras_layers.refresh(objects, loaded, handed_over)


def _open_keras(subject: object) -> Target:
    model = subject.model if isinstance(subject, WithOptimizer) else subject
    _require_tensorflow(model)
    return _open_objects(model, training_state=model is not subject)


def _open_container(subject: object) -> Target:
    assert isinstance(subject, (list, tuple, Mapping))
    for item in subject.values() if isinstance(subject, Mapping) else subject:
        _require_tensorflow(item)
        if session.raw_session(item) or not any(backend.recognises(item) for backend in BACKENDS):
            raise _wrong_type(item, f" in a {type(subject).__name__}")
    target = _open_objects(subject)
    # Names are all that says what a bare variable is for.
    bare = [v for v in target.model.variables if v.owners and all(isinstance(o.node, Container) for o in v.owners)]
    flat_state.describe(target.model, bare)
    target.model.steps += flat_state.steps_by_name(bare)
    return target


def _is_trackable(subject: object) -> bool:
    return isinstance(subject, tf.__internal__.tracking.Trackable)


BACKENDS = (
    Backend("a session", lambda subject: session.raw_session(subject) is not None, _open_session),
    Backend("a variable", variables.is_variable, lambda subject: open_target([subject])),
    Backend("a Keras model or layer", lambda s: libraries.is_layer(s) or isinstance(s, WithOptimizer), _open_keras),
    Backend("", _holds_partitions, _open_partitions),
    Backend("a list or dict of variables", lambda s: isinstance(s, (list, tuple, Mapping)), _open_container),
    Backend("a tf.Module or a tf.train.Checkpoint", _is_trackable, _open_objects),
)


def open_target(subject: object) -> Target:
    for backend in BACKENDS:
        if backend.recognises(subject):
            return backend.open(subject)
    raise _wrong_type(subject, "")


@contextlib.contextmanager
def outside_traces(subject: object) -> Iterator[None]:
    """Make the session's graph the default, or leave any tf.function, so that no weight lands in a trace."""
    raw = session.raw_session(subject)
    with raw.graph.as_default() if raw else tf.init_scope():
        yield


def _require_tensorflow(subject: object) -> None:
    if libraries.is_layer(subject) and not _is_trackable(subject):
        raise SessInitError("This Keras model does not run on TensorFlow. Set KERAS_BACKEND=tensorflow.")


def _wrong_type(subject: object, where: str) -> SessInitError:
    kinds = ", ".join(backend.description for backend in BACKENDS if backend.description)
    return SessInitError(f"Cannot load into a {type(subject).__name__}{where}. Pass one of these: {kinds}.")


def _writer_for(model: Model) -> Writer:
    if not any(variables.is_in_graph(variable.parts[0].copies[0]) for variable in model.variables if variable.parts):
        return EagerWriter()
    default = tf.compat.v1.get_default_session()
    if default is None:
        raise SessInitError(
            "These variables belong to a graph, and there is no default session. Pass the session as the "
            "target, or load inside `with sess.as_default():`."
        )
    return session.SessionWriter(default)
