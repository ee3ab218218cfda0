"""What a `tf.data` pipeline is made of, and the state of its iterator where that is all of the pipeline's state."""

import functools
import math
import re
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from sessinit.backends import libraries
from sessinit.backends.keras import nests
from sessinit.core.errors import SessInitError

_MOST_BYTES = 256 << 20  # of buffered elements. Training stands still while they are copied.
_UNKNOWN_BYTES = 16 << 10  # a guess for a string, or an element of unknown shape
_INFINITE, _UNKNOWN = -1, -2  # tf.data's cardinalities
_SEEDED = ("_ShuffleDataset", "_ShuffleAndRepeatDataset", "_RandomDataset")
_SEED_STATE = b"epoch_num_random_samples"
_PYTHON_OPS = {"PyFunc", "PyFuncStateless", "EagerPyFunc"}
_STATE_OPS = re.compile(r"(?!Stateless).*(Variable|Rng|Random|TruncatedNormal|Multinomial|SampleDistorted|PyFunc)")
_INNER_SEEDS = re.compile(r"(Shuffle|Random).*Dataset")  # of a dataset that a function makes


class Pipeline:
    def __init__(self, iterator: Any) -> None:
        self._is_local = type(iterator).__name__ == "OwnedIterator" and vars(iterator).get("_dataset") is not None
        self._datasets = list(_datasets(vars(iterator)["_dataset"])) if self._is_local else []
        self._functions = [wrapper.function for dataset in self._datasets for wrapper in dataset._functions()]
        operations = {name for function in self._functions for name in operations_in(function)}
        captured = [tensor for function in self._functions for tensor in function.captured_inputs]
        self.captured = set(map(id, captured))  # which are the identities of its variables
        self.runs_python = not self._is_local or bool(operations & _PYTHON_OPS)
        self.cardinality = int(self._datasets[0].cardinality()) if self._is_local else _UNKNOWN
        hides_state = any(tensor.dtype.name == "variant" for tensor in captured) or any(
            map(_INNER_SEEDS.match, operations)
        )
        self.can_be_saved = self._is_local and not hides_state
        # tf.data sees such state only in the parts that have begun, and so not in the second half of a concatenation.
        self._has_outside_state = any(map(_STATE_OPS.match, operations))

    @functools.cached_property
    def _repeats_itself(self) -> bool:
        is_stateful = any(op._is_stateful for function in self._functions for op in function.graph.get_operations())
        is_opaque = any("Variant" in type(d).__name__ or "Adapter" in type(d).__name__ for d in self._datasets)
        return not (is_stateful or is_opaque or self._seeded())

    @property
    def is_endless(self) -> bool:
        return bool(self.cardinality == _INFINITE)

    @property
    def has_unseeded_shuffle(self) -> bool:
        return self._is_local and is_shuffled_without_seed(self._datasets[0])

    def _seeded(self) -> list[Any]:
        return [dataset for dataset in self._datasets if type(dataset).__name__ in _SEEDED]

    def _buffered_bytes(self) -> float:
        total = 0.0
        for dataset in self._datasets:
            count = 0
            if type(dataset).__name__ == "CacheDataset":
                count = -1 if dataset._filename.numpy() else int(dataset.cardinality())
            elif "Shuffle" in type(dataset).__name__ and self.is_endless:  # otherwise it is saved while still empty
                count = int(dataset._buffer_size)
                if (length := int(dataset.cardinality())) >= 0 and "Repeat" not in type(dataset).__name__:
                    count = min(count, length) if count >= 0 else length
            total += math.inf if count < 0 else count * sum(map(_bytes, nests.flatten(dataset.element_spec)))
        return total

    def state(self, iterator: Any, is_new: bool) -> np.ndarray | None:
        """None if it cannot be had now, and empty if a new iterator needs none. `is_new`: it has given no batch."""
        self.can_be_saved = self.can_be_saved and not self._has_outside_state
        if self.can_be_saved and self._repeats_itself and is_new:
            return np.zeros(0, np.uint8)
        self.can_be_saved = self.can_be_saved and self._buffered_bytes() <= _MOST_BYTES
        if not self.can_be_saved:
            return None
        import tensorflow as tf

        policy = tf.data.experimental.ExternalStatePolicy.FAIL.value
        try:
            state = tf.raw_ops.SerializeIterator(
                resource_handle=iterator._iterator_resource, external_state_policy=policy
            )
            data = tf.io.serialize_tensor(state).numpy()
        except tf.errors.OpError:  # it runs Python, or has random operations or variables
            self.can_be_saved = False
            return None
        self.can_be_saved = len(data) <= _MOST_BYTES
        # A shuffle that has not begun, or has run to its end, leaves out the seeds of its later rounds.
        return np.frombuffer(data, np.uint8) if data.count(_SEED_STATE) == len(self._seeded()) else None


def operations_in(function: Any) -> set[str]:
    """The kinds of operation in a traced function, and in those that it calls."""
    graph = function.graph.as_graph_def()
    return {node.op for nodes in (graph.node, *(inner.node_def for inner in graph.library.function)) for node in nodes}


def is_shuffled_without_seed(data: Any) -> bool:
    seeded = (dataset for dataset in _datasets(data) if type(dataset).__name__ in _SEEDED)
    return any(not int(dataset._seed) and not int(dataset._seed2) for dataset in seeded)


def outline(data: object) -> list[str]:
    """What the data is made of, to tell whether a saved state is of this pipeline."""
    parts = []
    for item in nests.flatten(data):
        if libraries.is_tensorflow(item, "DatasetV2"):
            parts += [f"{type(dataset).__name__} {int(dataset.cardinality())}" for dataset in _datasets(item)]
        else:
            parts.append(str(item if isinstance(item, (int, float)) else getattr(item, "shape", type(item).__name__)))
    return [getattr(sys.modules.get("tensorflow"), "__version__", ""), *parts[:1000]]


def restore(iterator: Any, state: np.ndarray) -> None:
    if not state.size:
        return
    import tensorflow as tf

    try:
        serialized = tf.io.parse_tensor(state.tobytes(), tf.variant)
        tf.raw_ops.DeserializeIterator(resource_handle=iterator._iterator_resource, serialized=serialized)
    except tf.errors.OpError as error:
        raise SessInitError(
            f"The saved position does not fit the dataset ({error.message[:200]}). Build the dataset as it was, or "
            "pass rewind_data=False to start it afresh."
        ) from error


def _datasets(dataset: Any) -> Iterator[Any]:
    yield dataset
    for source in dataset._inputs():
        yield from _datasets(source)


def _bytes(spec: Any) -> int:
    if (
        not libraries.is_tensorflow(spec, "TensorSpec")
        or spec.dtype.name == "string"
        or not spec.shape.is_fully_defined()
    ):
        return _UNKNOWN_BYTES
    return int(spec.shape.num_elements() * spec.dtype.size)
