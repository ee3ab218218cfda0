"""SessionInit: the protocol, and everything that a strategy can be asked to do."""

import copyreg
import functools
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, TypeVar

from sessinit.backends import frameworks, kinds, libraries
from sessinit.core.errors import require
from sessinit.loading.chain import Chain, Foreign
from sessinit.report.report import Report

if TYPE_CHECKING:
    from sessinit.backends.tensorflow.session_hook import LoadHook
    from sessinit.trainers.keras_callback import LoadWeights

M = TypeVar("M")


def tensorpack_base() -> type | None:
    return getattr(sys.modules.get("tensorpack.tfutils.sessinit"), "SessionInit", None)


class SessionInit:
    """A way to give a model its values.

    To write your own, override `_setup_graph()` if you need ops, and `_run_init(sess)`. It takes no arguments.

    >>> class Ones(SessionInit):
    ...     def _run_init(self, sess):
    ...         sess.layers[0].bias.assign([1.0, 1.0])
    >>> Ones().init(model).applied
    True
    """

    report: Report | None = None  # of the last load, also one that a trainer made or that was refused

    def init(self, sess: object) -> Report:
        """Load, and return the report. If there is a fault, raise SessInitError and change nothing.

        Args:
            sess: A session, a model, a tf.train.Checkpoint, or a list or dict of variables.

        >>> SmartInit({"fc/bias": [1.0, 2.0]}).init(model).missing
        ['fc/kernel']
        """

        with kinds.outside_traces(sess):
            self._setup_graph()
            report = self._run_init(sess)
        if not isinstance(report, Report):
            report = Report(applied=True, notes=[f"What {type(self).__name__} sets is not known to this report."])
        self.report = report
        return report

    def plan(self, target: object) -> Report:
        """The report that `init` would give, with nothing assigned. Faults are listed in it, not raised.

        Args:
            target: As for `init`.

        >>> SmartInit({"fc/bias": [1.0, 2.0, 3.0]}).plan(model).ok
        False
        """
        from sessinit.loading import immediate

        return immediate.load(chain_of(self), target, assign=False)

    def build(self, make_model: Callable[[], M]) -> tuple[M, Report]:
        """Make a model and load it, without drawing the random values that the load would overwrite.

        The result is that of `model = make_model()` and `init(model)`.

        Args:
            make_model: A function without arguments that returns a built model.

        >>> def make_model():
        ...     return keras.Sequential([keras.Input((4,)), keras.layers.Dense(2, name="fc")])
        >>> copy, report = SmartInit(model).build(make_model)
        >>> list(report.loaded)
        ['fc/kernel', 'fc/bias']
        """
        from sessinit.loading import immediate

        require(
            callable(make_model) and not libraries.is_layer(make_model),
            "build takes a function that makes the model. For a model that exists, use init.",
        )
        return immediate.build(self._prepared_chain, make_model)

    def deferred(self, target: object) -> AbstractContextManager[Report]:
        """A block in which each of the target's variables gets its value as it is created. It yields the report.

        Args:
            target: A model that need not be built, or a tf.train.Checkpoint or a dict that holds one.

        >>> lazy = keras.Sequential([keras.layers.Dense(2, name="fc")])
        >>> with SmartInit({"fc/bias": [1.0, 2.0]}).deferred(lazy):
        ...     lazy(tf.zeros((1, 4))).numpy().tolist()
        [[1.0, 2.0]]
        """
        frameworks.require_tensorflow(kinds.first_in(target), "deferred()", "Build the model, then call init().")
        from sessinit.loading.deferred import restore_on_creation

        return restore_on_creation(chain_of(self), target)

    def as_callback(self) -> "LoadWeights":
        """A callback for Keras 3 or tf_keras, which loads before `evaluate`, `predict` or a fresh model's `fit`.

        >>> callback = SmartInit({"fc/bias": [1.0, 2.0]}).as_callback()
        >>> model.predict(np.zeros((1, 4)), verbose=0, callbacks=[callback]).tolist()
        [[1.0, 2.0]]
        """
        from sessinit.trainers.keras_callback import LoadWeights

        return LoadWeights(self, self._prepared_chain)

    def as_init_fn(self) -> Callable[[object, object], object]:
        """For `Scaffold(init_fn=...)`. Call it once the model's graph is built.

        >>> with tf.Graph().as_default():
        ...     w = tf.compat.v1.get_variable("w", ())
        ...     scaffold = tf.compat.v1.train.Scaffold(init_fn=SmartInit({"w": 2.0}).as_init_fn())
        ...     with tf.compat.v1.train.MonitoredTrainingSession(scaffold=scaffold) as session:
        ...         float(session.run(w))
        2.0
        """
        self._setup_graph()  # the graph is final by the time init_fn runs
        return lambda scaffold, sess: self._run_init(sess)

    def as_hook(self) -> "LoadHook":
        """A hook for monitored sessions, which loads on the chief, on a fresh start.

        >>> with tf.Graph().as_default():
        ...     w = tf.compat.v1.get_variable("w", ())
        ...     with tf.compat.v1.train.MonitoredTrainingSession(hooks=[SmartInit({"w": 2.0}).as_hook()]) as session:
        ...         float(session.run(w))
        2.0
        """
        frameworks.require_installed("as_hook()")
        from sessinit.backends.tensorflow.session_hook import LoadHook

        return LoadHook(self)

    def _prepared_chain(self) -> Chain:
        if type(self).init is not SessionInit.init:
            return Chain([Foreign(type(self).__name__, self.init)])
        self._setup_graph()
        return chain_of(self)

    def _setup_graph(self) -> None:
        pass

    def _run_init(self, sess: Any) -> object:
        from sessinit.loading import immediate

        return immediate.load_newest(self._reporting_chain(), self._reporting_chain, sess)[0]

    def _reporting_chain(self) -> Chain:
        chain = self._chain()
        chain.listeners.append(functools.partial(setattr, self, "report"))
        return chain

    def _chain(self) -> Chain:
        return Chain()

    # tensorpack checks isinstance against its own class, and isinstance also asks __class__.
    @property  # type: ignore[misc]
    def __class__(self) -> type:
        theirs = tensorpack_base()
        ours: Any = type(self)
        return _with_base(ours, theirs) if theirs else ours

    def __reduce_ex__(self, protocol: object) -> tuple:
        state = {name: value for name, value in vars(self).items() if name != "report"}
        return copyreg._reconstructor, (type(self), object, None), state  # type: ignore[attr-defined]


@functools.cache
def _with_base(ours: Any, theirs: type) -> type:
    if issubclass(ours, theirs):
        return ours
    return type(ours)(ours.__name__, (ours, theirs), {"__module__": ours.__module__})


def is_session_init(obj: object) -> bool:
    theirs = tensorpack_base()
    return issubclass(type(obj), (SessionInit, theirs or SessionInit))


def chain_of(init: Any) -> Chain:
    """What the engine should do for `init`. A subclass with its own `_run_init` is simply run."""
    if issubclass(type(init), SessionInit) and getattr(init._run_init, "__func__", None) is SessionInit._run_init:
        return init._reporting_chain()
    return Chain([Foreign(type(init).__name__, init._run_init)])
