"""Session runs that feed values to assign ops, prepared without TensorFlow's graph optimiser where that is possible.

The optimiser works through every initialiser behind the fed tensors, though none of them will run. That takes ten
times as long as the rest of the preparation, and a session has no option to turn it off for one run.
"""

import contextlib
from collections.abc import Callable, Sequence

import tensorflow as tf
from tensorflow.core.protobuf import config_pb2

from sessinit.backends import fast_paths


def is_available() -> bool:
    return fast_paths.allowed() and hasattr(tf.compat.v1.Session, "_make_callable_from_options")


def works() -> bool:
    """Whether this TensorFlow takes a run that passes its optimiser by. `prepare` finds that out for each run."""
    with (
        tf.Graph().as_default(),
        tf.compat.v1.Session(config=config_pb2.ConfigProto(device_count={"GPU": 0})) as session,
    ):
        assign = tf.compat.v1.Variable(0.0).initializer
        options = {"feed": [assign.inputs[1].name], "target": [assign.name, _entrance(session, assign.inputs[1])]}
        with contextlib.suppress(tf.errors.OpError):
            return is_available() and bool(session._make_callable_from_options(config_pb2.CallableOptions(**options)))
    return False


def prepare(session: tf.compat.v1.Session, assign_ops: Sequence[tf.Operation]) -> Callable[..., object]:
    """A function that takes a value for each op, and runs them all. No two ops may have the same input."""
    fed = [op.inputs[1] for op in assign_ops]
    # Unlike Session.run, a callable may feed a constant that somebody has looked at, and is freed after use.
    make = getattr(session, "_make_callable_from_options", None)
    if make is None or (not is_available() and all(map(session.graph.is_feedable, fed))):
        return lambda *values: session.run(assign_ops, dict(zip(fed, values, strict=True)))
    options = config_pb2.CallableOptions(feed=[tensor.name for tensor in fed], target=[op.name for op in assign_ops])
    if is_available():
        with contextlib.suppress(tf.errors.OpError):  # a real fault shows again below
            entrance = _entrance(session, fed[0])
            return make(config_pb2.CallableOptions(feed=options.feed, target=[*options.target, entrance]))
    return make(options)


def _entrance(session: tf.compat.v1.Session, tensor: tf.Tensor) -> str:
    """The node by which the session passes in its first feed: received on a cluster, an argument locally.

    It is made after the optimiser's turn. So the optimiser declines a run that names it, and the session goes on
    with the graph as it is.
    """
    name = f"{tensor.op.name}_{tensor.value_index}"
    return f"_recv_{name}" if session.sess_str else f"_arg_{name}_0"
