"""Agreement between the workers of a MultiWorkerMirroredStrategy, before any of them writes."""

import contextlib
from collections.abc import Callable, Iterator

import tensorflow as tf

from sessinit.core.errors import SessInitError
from sessinit.core.live import Model

TIMEOUT_SECONDS = 600


Agree = Callable[[bool, Callable[[], int]], str]


@contextlib.contextmanager
def agreement(model: Model, together: bool) -> Iterator[Agree]:
    """Yields a function of our outcome and our values' digest, which returns why not to go on, or "".

    If the block fails before it asks, the others hear of that, and do not wait in vain.
    """
    strategy = _multi_worker_strategy(model) if together else None
    asked = False

    def agree(ok: bool, digest: Callable[[], int]) -> str:
        nonlocal asked
        if strategy is None:
            return ""
        ours = digest() if ok else 0
        asked = True
        objection = _exchange(strategy, not ok, ours)
        return objection if ok else ""

    try:
        yield agree
    except Exception:
        if strategy and not asked:
            _exchange(strategy, True, 0)
        raise


def _multi_worker_strategy(model: Model) -> tf.distribute.Strategy | None:
    strategies = [variable.parts[0].strategy for variable in model.variables if variable.is_tensor]
    strategy = next(filter(None, strategies), None) if strategies else tf.distribute.get_strategy()
    if not strategy or type(strategy.extended).__name__ != "CollectiveAllReduceExtended":
        return None
    return strategy if strategy.extended._num_workers > 1 and tf.executing_eagerly() else None


def _exchange(strategy: tf.distribute.Strategy, failed: bool, digest: int) -> str:
    """Tell the others how our check went. Returns why not to go on, or ""."""
    options = tf.distribute.experimental.CommunicationOptions(timeout_seconds=TIMEOUT_SECONDS)

    def exchange() -> tf.Tensor:
        mine = tf.constant([int(failed), digest], tf.int64)
        return tf.distribute.get_replica_context().all_reduce("SUM", mine, options)

    try:
        totals = strategy.experimental_local_results(strategy.run(tf.function(exchange, autograph=False)))[0]
        failures, digests = totals.numpy()
    except tf.errors.OpError as error:
        raise SessInitError(
            f"Nothing was loaded: another worker did not answer ({error.message[:300]}). "
            "Every worker must make the same call; see that worker's log."
        ) from error
    if failures:
        return "another worker could not load its weights; see its log for the cause."
    if digests != digest * strategy.num_replicas_in_sync:
        return "the workers would load different weights. Give each of them the same file and options."
    return ""
