"""Agreement between the processes that hold one model: TensorFlow's mirrored workers, or JAX's hosts."""

import contextlib
from collections.abc import Callable, Iterator

import numpy as np

from sessinit.backends import frameworks
from sessinit.backends.target import Cluster
from sessinit.core.errors import SessInitError
from sessinit.core.live import Model

Agree = Callable[[bool, Callable[[], int]], str]


@contextlib.contextmanager
def agreement(model: Model, together: bool) -> Iterator[Agree]:
    """Yields a function of our outcome and our values' digest, which returns why not to go on, or "".

    If the block fails before it asks, the others hear of that, and do not wait in vain.
    """
    cluster = _cluster_of(model) if together else None
    asked = False

    def agree(ok: bool, digest: Callable[[], int]) -> str:
        nonlocal asked
        if cluster is None:
            return ""
        ours = digest() if ok else 0
        asked = True
        objection = _exchange(cluster, not ok, ours)
        return objection if ok else ""

    try:
        yield agree
    except Exception:
        if cluster and not asked:
            _exchange(cluster, True, 0)
        raise


def _cluster_of(model: Model) -> Cluster | None:
    tensors = [variable for variable in model.variables if variable.is_tensor]
    # A plain variable is never shared between processes. The first one still shows the back end.
    parts = [v.parts[0] for v in tensors if isinstance(v.storage, tuple) or v is tensors[0]]
    backend = frameworks.of(parts[0].copies[0]) if parts else frameworks.in_use()
    cluster = backend.cluster_of(parts) if backend else None
    return cluster if cluster and cluster.size > 1 else None


def _exchange(cluster: Cluster, failed: bool, digest: int) -> str:
    """Tell the others how our check went. Returns why not to go on, or ""."""
    try:
        failures, digests = cluster.totals([int(failed), digest])
    except ConnectionError as error:
        raise SessInitError(
            f"Nothing was loaded: another worker did not answer ({error!s:.300}). "
            "Every worker must make the same call; see that worker's log."
        ) from error
    if failures:
        return "another worker could not load its weights; see its log for the cause."
    if digests != digest * cluster.replicas:
        return "the workers would load different weights. Give each of them the same file and options."
    return ""


class Team:
    """The workers of a training job, which may be just this one. All of them must make the same calls."""

    def __init__(self, model: object) -> None:
        cluster = self._cluster = frameworks.of(model).cluster_of([], model)
        self.size, self.index, self.replicas = (cluster.size, cluster.index, cluster.replicas) if cluster else (1, 0, 1)
        self.is_chief = not self.index

    def gather_numbers(self, numbers: np.ndarray | list[int]) -> np.ndarray:
        """A row for each worker. All must give equally many."""
        row = np.asarray(numbers, np.int64)
        return self._cluster.gather_numbers(row) if self._cluster and self.size > 1 else row[None]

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
