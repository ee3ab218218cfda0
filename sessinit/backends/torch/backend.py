"""The back end for Keras 3 on PyTorch. Each variable keeps its Parameter, which optimizers and wrappers also hold."""

import bisect
import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from sessinit.backends import fast_paths
from sessinit.backends.keras import nests
from sessinit.backends.keras.initialiser_hook import KerasPlaceholders
from sessinit.backends.target import Buffer, F, Writer
from sessinit.backends.torch.watched_parameters import TorchPlaceholders, unwatched
from sessinit.core import dtypes
from sessinit.core.entries import Shape
from sessinit.core.errors import SessInitError, some
from sessinit.core.live import Model, Native, Part, Variable

NAME = "torch"


class _TorchWriter(Writer):
    def __init__(self, model: Model) -> None:
        self._by_address: dict[int, list[Variable]] = defaultdict(list)
        for variable, memory in _memory_of(model.variables):
            self._by_address[memory.address].append(variable)

    def obstacle(self, variable: Variable) -> str:
        for _, memory in _memory_of([variable]):
            sharing = self._by_address[memory.address]
            if others := [other.shown for other in sharing if other.identity != variable.identity]:
                return f"it shares its memory with {some(others)}; make each variable from a clone of the tensor"
        return _obstacle(variable.parts[0].copies[0]._value)

    def addresses_within(self, written: Iterable[Variable], addresses: Iterable[int]) -> set[int]:
        ordered, found = sorted(addresses), set()
        for _, (_, start, stop) in _memory_of(written):
            found.update(ordered[bisect.bisect_left(ordered, start) : bisect.bisect_left(ordered, stop)])
        return found

    def allocate(self, part: Part, shape: Shape, dtype: str, in_place: bool) -> Buffer:
        value = part.copies[0]._value
        if in_place and value.is_cpu and value.is_contiguous() and value.numel() and fast_paths.allowed():
            return Buffer(part, _view(value), value)  # fresh memory would cost more than the read
        return Buffer(part, np.empty(shape, dtypes.to_numpy(dtype)))

    def assign(self, batch: Sequence[Buffer], touching: Callable[[int], object]) -> None:
        for index, (part, array, own) in enumerate(batch):
            touching(index)
            if own is None:
                set_value(part.copies[0], _over(array))
            else:
                torch.autograd.graph.increment_version(own)  # so that a pending backward pass fails, as after copy_

    def read(self, variable: Variable) -> np.ndarray:
        return to_host(variable.parts[0].copies[0])


def writer_for(model: Model) -> _TorchWriter:
    return _TorchWriter(model)


class _Memory(NamedTuple):
    address: int  # of the first element
    start: int  # of the storage that it lies in
    stop: int


def _memory_of(listed: Iterable[Variable]) -> list[tuple[Variable, _Memory]]:
    """Those that take up memory, and where that is."""
    found = []
    with unwatched():
        for variable in (variable for variable in listed if variable.is_tensor):
            value = variable.parts[0].copies[0]._value
            if not _obstacle(value) and value.numel():
                storage = value.untyped_storage()
                start = storage.data_ptr()
                found.append((variable, _Memory(value.data_ptr(), start, start + storage.nbytes())))
    return found


def _obstacle(value: torch.Tensor) -> str:
    if type(value).__name__ == "DTensor":
        return "it is a DTensor, and sharded variables are supported only on JAX and TensorFlow"
    return "it is on PyTorch's meta device, which holds no values" if value.is_meta else ""


def _dtype_name(value: torch.Tensor) -> str:
    return str(value.dtype).removeprefix("torch.")


# Both go by way of bytes, since PyTorch and NumPy share no bfloat16 or float8.
def _view(value: torch.Tensor) -> np.ndarray:
    dtype = dtypes.to_numpy(_dtype_name(value))
    if not value.numel():
        return np.empty(tuple(value.shape), dtype)
    return value.detach().contiguous().view(-1).view(torch.uint8).numpy().view(dtype).reshape(tuple(value.shape))


def _over(array: np.ndarray) -> torch.Tensor:
    dtype = getattr(torch, array.dtype.name)
    if not array.size:
        return torch.empty(array.shape, dtype=dtype)
    return torch.from_numpy(array.reshape(-1).view(np.uint8)).view(dtype).reshape(array.shape)


def storage_of(inner: Native) -> tuple[str, tuple[Part, ...]]:
    return _dtype_name(inner._value), (Part(None, (inner,)),)


def copy_of(plain: Native) -> torch.Tensor:
    return plain._value.detach().clone()


def set_value(plain: Native, tensor: torch.Tensor) -> None:
    with torch.no_grad():
        plain._value.copy_(tensor)


def to_host(plain: Native) -> np.ndarray:
    if obstacle := _obstacle(plain._value):
        raise SessInitError(f"Cannot read {plain.path}: {obstacle}.")
    return _copied(plain._value)


def _copied(value: torch.Tensor) -> np.ndarray:
    return _view(value).copy() if value.is_cpu else _view(value.detach().cpu())


def from_host(plain: Native, array: np.ndarray) -> None:
    set_value(plain, _over(np.array(array, order="C")))


def as_tensor(array: np.ndarray) -> torch.Tensor:
    import keras

    return keras.ops.convert_to_tensor(np.array(array))  # on Keras's device


def as_array(value: Native) -> np.ndarray | None:
    return _copied(value) if is_tensor(value) else None


def reshape(tensor: torch.Tensor, shape: Shape) -> torch.Tensor:
    return tensor.reshape(shape)


def is_tensor(value: object) -> bool:
    return isinstance(value, torch.Tensor)


def is_tracing(arguments: object) -> bool:
    return any(is_tensor(item) and item.is_meta for item in nests.flatten(arguments))


def outside_traces(subject: object) -> contextlib.AbstractContextManager[object]:
    return contextlib.nullcontext()


def running_eagerly() -> contextlib.AbstractContextManager[object]:
    return torch.no_grad()


def untraced(function: F) -> F:
    return function


def forget_traces() -> None:
    pass  # torch.compile checks its constants at each call


def new_placeholders() -> KerasPlaceholders:
    return TorchPlaceholders()


def cluster_of(parts: Sequence[Part], model: Native = None) -> None:
    """A load is each process's own affair, since DistributedDataParallel sends the first one's weights to all."""
    is_joined = torch.distributed.is_available() and torch.distributed.is_initialized()
    if model is not None and is_joined and torch.distributed.get_world_size() > 1:
        raise SessInitError("fit cannot save a job that runs under torch.distributed. Use as_callback() there.")
