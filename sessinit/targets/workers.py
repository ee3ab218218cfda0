"""Agreement between the workers of a MultiWorkerMirroredStrategy."""

import contextlib
from collections.abc import Callable, Iterator

import numpy as np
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
    return strategy if strategy and _count(strategy) > 1 and tf.executing_eagerly() else None


def _count(strategy: tf.distribute.Strategy) -> int:
    return strategy.extended._num_workers if type(strategy.extended).__name__ == "CollectiveAllReduceExtended" else 1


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


class Team:
    """The workers of a training job, which may be just this one. All of them must make the same calls."""

    def __init__(self, strategy: tf.distribute.Strategy) -> None:
        self._strategy = strategy
        self.size = _count(strategy)
        self.index: int = strategy.extended._id_in_cluster if self.size > 1 else 0
        self.is_chief = not self.index
        self.replicas: int = strategy.num_replicas_in_sync

    def gather_numbers(self, numbers: np.ndarray | list[int]) -> np.ndarray:
        """A row for each worker. All must give equally many."""
        rows = np.zeros((self.size, len(numbers)), np.int64)
        rows[self.index] = numbers
        if self.size == 1:
            return rows
        local = self.replicas // self.size
        values = self._strategy.experimental_distribute_values_from_function(
            lambda context: tf.constant(rows * (context.replica_id_in_sync_group % local == 0))
        )
        return np.asarray(self._strategy.reduce("SUM", values, axis=None))

    def gather(self, data: bytes) -> list[bytes]:
        if self.size == 1:
            return [data]
        lengths = self.gather_numbers([len(data)])[:, 0]
        rows = self.gather_numbers(np.frombuffer(data.ljust((int(lengths.max()) // 8 + 1) * 8), np.int64))
        return [row.tobytes()[:length] for row, length in zip(rows, lengths, strict=True)]

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """All wait for each other at the end of the block, and an error in it is an error on all."""
        try:
            yield
        except Exception as error:
            self.gather(f"{type(error).__name__}: {error}".encode(errors="replace"))
            raise
        if failure := next(filter(None, self.gather(b"")), None):
            raise SessInitError(f"Another worker failed: {failure.decode()}")
