"""The back end for Keras 3 on PyTorch. Each variable keeps its Parameter, which optimizers and wrappers also hold."""

import bisect
import contextlib
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import torch

from sessinit.backends import fast_paths
from sessinit.backends.keras import nests
from sessinit.backends.keras.placeholders import KerasPlaceholders, Listener
from sessinit.backends.target import Buffer, EagerWrites, F
from sessinit.core import dtypes
from sessinit.core.entries import Shape
from sessinit.core.errors import SessInitError, some
from sessinit.core.live import Model, Native, Part, Variable

NAME = "torch"
_LISTENER = "_sessinit_listener"
_METADATA = ("shape", "ndim", "dtype", "device", "is_meta", "is_cpu", "is_leaf", "requires_grad", "grad_fn")
_NO_USE = {getattr(torch.Tensor, name).__get__ for name in _METADATA} | {torch.Tensor.requires_grad.__set__}
_NO_USE |= {torch.Tensor.numel, torch.Tensor.data_ptr, torch.Tensor.untyped_storage}


class _Writer(EagerWrites):
    def __init__(self, model: Model) -> None:
        self._by_address: dict[int, list[Variable]] = defaultdict(list)
        for variable, value in _in_memory(model.variables):
            self._by_address[value.data_ptr()].append(variable)

    def obstacle(self, variable: Variable) -> str:
        for _, value in _in_memory([variable]):
            sharing = self._by_address[value.data_ptr()]
            if others := [other.shown for other in sharing if other.identity != variable.identity]:
                return f"it shares its memory with {some(others)}; make each variable from a clone of the tensor"
        return _obstacle(variable.parts[0].copies[0]._value)

    def addresses_within(self, written: Iterable[Variable], addresses: Iterable[int]) -> set[int]:
        ordered, found = sorted(addresses), set()
        for _, value in _in_memory(written):
            storage = value.untyped_storage()
            start, stop = storage.data_ptr(), storage.data_ptr() + storage.nbytes()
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

    def snapshot(self, variable: Variable) -> None:
        return None


def writer_for(model: Model) -> _Writer:
    return _Writer(model)


def _in_memory(listed: Iterable[Variable]) -> list[tuple[Variable, torch.Tensor]]:
    """Those that take up memory, with their Parameters."""
    values = ((variable, variable.parts[0].copies[0]._value) for variable in listed if variable.is_tensor)
    return [(variable, value) for variable, value in values if not _obstacle(value) and value.numel()]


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
    return _Placeholders(_watch, _release)


class _Placeholders(KerasPlaceholders):
    @contextlib.contextmanager
    def creations(self) -> Iterator[None]:
        with super().creations(), _Watching():
            yield


class _Watching(torch.overrides.TorchFunctionMode):
    """Calls such as `torch.tensor(parameter)` and `other.data = parameter` do not ask their argument's class."""

    def __torch_function__(
        self, function: Native, types: object, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        _announce(function, [*args, *(kwargs or {}).values()])
        return function(*args, **kwargs or {})


class _Watched(torch.nn.Parameter):
    """The Parameter is watched and not its variable, since `model.parameters()` leads past that."""

    @classmethod
    def __torch_function__(
        cls, function: Native, types: object, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        _announce(function, nests.flatten([args, kwargs]))
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs or {})

    def __deepcopy__(self, memo: dict) -> object:
        vars(self)[_LISTENER]()
        return self.__deepcopy__(memo)

    def detach(self) -> torch.Tensor:
        """`Parameter(self)` requires this to have the class of `self`, which is a plain Parameter after that use."""
        is_rewrapped = sys._getframe(1).f_code is torch.nn.Parameter.__new__.__code__
        plain = torch.Tensor.detach(self)
        return torch.nn.Parameter(plain, requires_grad=False) if is_rewrapped else plain


def _announce(function: Native, arguments: Iterable[object]) -> None:
    for argument in arguments:
        if isinstance(argument, _Watched) and function not in _NO_USE and _LISTENER in vars(argument):
            vars(argument)[_LISTENER]()


def _watch(plain: Native, listener: Listener) -> None:
    vars(plain._value)[_LISTENER] = listener
    plain._value.__class__ = _Watched


def _release(plain: Native) -> None:
    if vars(plain._value).pop(_LISTENER, None):
        plain._value.__class__ = torch.nn.Parameter


def cluster_of(parts: Sequence[Part], model: Native = None) -> None:
    """A load is each process's own affair, since DistributedDataParallel sends the first one's weights to all."""
    is_joined = torch.distributed.is_available() and torch.distributed.is_initialized()
    if model is not None and is_joined and torch.distributed.get_world_size() > 1:
        raise SessInitError("fit cannot save a job that runs under torch.distributed. Use as_callback() there.")
