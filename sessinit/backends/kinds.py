"""The kinds of model, and the way from whatever the user passed to a Target."""

import contextlib
import functools
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, NamedTuple

from sessinit.backends import flat_state, frameworks, libraries, optimizers, variables
from sessinit.backends.keras import layer_internals
from sessinit.backends.naming import ModulePlace
from sessinit.backends.objects import Scan
from sessinit.backends.target import Target, Writer
from sessinit.core.errors import SessInitError
from sessinit.core.live import Container, Holder, Model, Native, Variable

if TYPE_CHECKING:
    from sessinit.backends.tensorflow.first_use import Watch


class WithOptimizer(NamedTuple):
    """A Keras model together with its compiled optimizer. By itself, a Keras model means its weights."""

    model: object


class _Kind(NamedTuple):
    description: str
    recognises: Callable[[object], bool]
    open: Callable[[object], Target]


def model_in(subject: object) -> object:
    """The Keras model that a port runs: the subject itself, or the only one in a checkpoint."""
    if not libraries.is_tensorflow(subject, "Checkpoint"):
        return subject
    layers = [item for item in vars(subject).values() if libraries.is_layer(item)]
    return layers[0] if len(layers) == 1 else subject


def is_session(subject: object) -> bool:
    if frameworks.name_of(subject) != frameworks.TENSORFLOW:
        return False
    from sessinit.backends.tensorflow import session

    return session.raw_session(subject) is not None


def _open_session(subject: object) -> Target:
    from sessinit.backends.tensorflow import graphs, session, tables

    raw = session.raw_session(subject)
    model = graphs.list_variables(graphs.graph_variables(raw.graph))
    model.variables += tables.list_saveables(raw)
    model.is_session = True
    return Target(model, session.SessionWriter(raw))


def _holds_partitions(subject: object) -> bool:
    return isinstance(subject, (list, tuple)) and any(getattr(item, "_save_slice_info", None) for item in subject)


def _open_partitions(subject: object) -> Target:
    from sessinit.backends.tensorflow import graphs

    assert isinstance(subject, (list, tuple))
    model = graphs.list_variables(list(subject))
    return Target(model, _writer_for(model, subject))


def _open_objects(subject: object, training_state: bool = True, within: ModulePlace | None = None) -> Target:
    scan = Scan(subject, training_state, within)
    objects, positions = scan.objects, scan.positions
    writer = _writer_for(scan.model, subject)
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
    layer_internals.refresh(objects, loaded, handed_over)
    variables.renew_state(objects.values())


def _open_keras(subject: object) -> Target:
    model = subject.model if isinstance(subject, WithOptimizer) else subject
    return _open_objects(model, training_state=model is not subject)


def _open_container(subject: object) -> Target:
    assert isinstance(subject, (list, tuple, Mapping))
    for item in subject.values() if isinstance(subject, Mapping) else subject:
        if not variables.is_variable(item) and (is_session(item) or not any(k.recognises(item) for k in _KINDS)):
            raise _wrong_type(item, f" in a {type(subject).__name__}")
    target = _open_objects(subject)
    # Names are all that says what a bare variable is for.
    bare = [v for v in target.model.variables if v.owners and all(isinstance(o.node, Container) for o in v.owners)]
    flat_state.describe(target.model, bare)
    target.model.steps += flat_state.steps_by_name(bare)
    return target


def _is_trackable(subject: object) -> bool:
    return libraries.is_tensorflow(subject, "Trackable") or libraries.is_optimizer(subject)


_KINDS = (
    _Kind("a session", is_session, _open_session),
    _Kind("a variable", variables.is_variable, lambda subject: open_target([subject])),
    _Kind("a Keras model or layer", lambda s: libraries.is_layer(s) or isinstance(s, WithOptimizer), _open_keras),
    _Kind("", _holds_partitions, _open_partitions),
    _Kind("a list or dict of variables", lambda s: isinstance(s, (list, tuple, Mapping)), _open_container),
    _Kind("a tf.Module or a tf.train.Checkpoint", _is_trackable, _open_objects),
)


def open_target(subject: object) -> Target:
    for kind in _KINDS:
        if kind.recognises(subject):
            return kind.open(subject)
    raise _wrong_type(subject, "")


def outside_traces(subject: object) -> contextlib.AbstractContextManager[object]:
    """Make the session's graph the default, or leave any traced function, so that no weight lands in a trace."""
    first = first_in(subject)
    return frameworks.of(first).outside_traces(subject) if frameworks.name_of(first) else contextlib.nullcontext()


def watch_first_uses(on_use: Callable[[Native], None]) -> "Watch":
    from sessinit.backends.tensorflow.first_use import Watch

    return Watch(on_use)


def first_in(subject: object) -> object:
    """The subject, or the first model or variable in a list or dict, which shows the back end."""
    while isinstance(subject, (list, tuple, Mapping)):
        items = subject.values() if isinstance(subject, Mapping) else subject
        subject = next((item for item in items if not isinstance(item, (list, tuple, Mapping)) or len(item)), None)
    return subject


def _wrong_type(subject: object, where: str) -> SessInitError:
    kinds = ", ".join(kind.description for kind in _KINDS if kind.description)
    return SessInitError(f"Cannot load into a {type(subject).__name__}{where}. Pass one of these: {kinds}.")


def _writer_for(model: Model, subject: object) -> Writer:
    one_of_each = {type(copy): copy for copy in variables.first_copies(model)}.values() or [first_in(subject)]
    found = {frameworks.of(copy) for copy in one_of_each}
    if len(found) > 1:
        names = " and ".join(sorted(backend.NAME for backend in found))
        raise SessInitError(f"The target has variables of {names}. Load those of each in a call of their own.")
    return found.pop().writer_for(model)
