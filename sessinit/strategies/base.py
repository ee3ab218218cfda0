"""SessionInit: the protocol, and everything that a strategy can be asked to do."""

import copyreg
import functools
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from sessinit.core.errors import require
from sessinit.loading.chain import Chain, Foreign
from sessinit.report.report import Report
from sessinit.targets import libraries

M = TypeVar("M")


def tensorpack_base() -> type | None:
    return getattr(sys.modules.get("tensorpack.tfutils.sessinit"), "SessionInit", None)


class SessionInit:
    """A way to give a model its values.

    To write your own, override `_setup_graph()` if you need ops, and `_run_init(sess)`.
    """

    def init(self, sess: Any) -> Report:
        """Load into a session, a model, a tf.train.Checkpoint, or a list or dict of variables."""
        from sessinit.targets import backends

        with backends.outside_traces(sess):
            self._setup_graph()
            report = self._run_init(sess)
        if isinstance(report, Report):
            return report
        return Report(applied=True, notes=[f"What {type(self).__name__} sets is not known to this report."])

    def plan(self, target: Any) -> Report:
        """The report that `init` would give, with nothing assigned. Faults are listed in it, not raised."""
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
        from sessinit.loading import building

        require(
            callable(make_model) and not libraries.is_layer(make_model),
            "build takes a function that makes the model. For a model that exists, use init.",
        )
        return building.build(self._prepared_chain, make_model)

    def deferred(self, target: Any) -> AbstractContextManager[Report]:
        """A block in which each of the target's variables gets its value as it is created."""
        from sessinit.loading.deferred import restore_on_creation

        return restore_on_creation(chain_of(self), target)

    def as_callback(self) -> Any:
        """A callback for `fit` in Keras 3 or tf_keras, which loads before the first batch of a fresh run."""
        from sessinit.trainers.keras_callback import LoadWeights

        return LoadWeights(self, self._prepared_chain)

    def as_init_fn(self) -> Callable[[Any, Any], Any]:
        """For `Scaffold(init_fn=...)`. Call it once the model's graph is built."""
        self._setup_graph()  # the graph is final by the time init_fn runs
        return lambda scaffold, sess: self._run_init(sess)

    def as_hook(self) -> Any:
        """A hook for monitored sessions, which loads on the chief, on a fresh start."""
        from sessinit.trainers.monitored import LoadHook

        return LoadHook(self)

    def _prepared_chain(self) -> Chain:
        if type(self).init is not SessionInit.init:
            return Chain([Foreign(type(self).__name__, self.init)])
        self._setup_graph()
        return chain_of(self)

    def _setup_graph(self) -> None:
        pass

    def _run_init(self, sess: Any) -> Any:
        from sessinit.loading import immediate

        return immediate.load_newest(self._chain(), self._chain, sess)[0]

    def _chain(self) -> Chain:
        return Chain()

    # tensorpack checks isinstance against its own class, and isinstance also asks __class__.
    @property  # type: ignore[misc]
    def __class__(self) -> type:
        theirs = tensorpack_base()
        ours: Any = type(self)
        return _also(ours, theirs) if theirs else ours

    def __reduce_ex__(self, protocol: Any) -> tuple:
        return copyreg._reconstructor, (type(self), object, None), vars(self)  # type: ignore[attr-defined]


@functools.cache
def _also(ours: Any, theirs: type) -> type:
    return (
        ours if issubclass(ours, theirs) else type(ours)(ours.__name__, (ours, theirs), {"__module__": ours.__module__})
    )


def is_session_init(obj: Any) -> bool:
    theirs = tensorpack_base()
    return issubclass(type(obj), (SessionInit, theirs or SessionInit))


def chain_of(init: Any) -> Chain:
    """What the engine should do for `init`. Code of the user's own stays a closed box."""
    if issubclass(type(init), SessionInit) and getattr(init._run_init, "__func__", None) is SessionInit._run_init:
        return init._chain()
    return Chain([Foreign(type(init).__name__, init._run_init)])
