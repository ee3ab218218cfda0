"""The back end for Keras 3 on JAX. Arrays never change there, so a variable is given a new one with the old layout."""

import contextlib
import functools
import inspect
import traceback
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax.experimental import multihost_utils

from sessinit.backends import variables
from sessinit.backends.keras import nests
from sessinit.backends.keras.initialiser_hook import KerasPlaceholders, Listener
from sessinit.backends.target import Buffer, F, Writer, aligned_array
from sessinit.core import dtypes
from sessinit.core.entries import Region, Shape
from sessinit.core.errors import SessInitError
from sessinit.core.live import Model, Native, Part, Variable

NAME = "jax"
_LISTENER = "_sessinit_listener"
_LOST = "an interrupted step has used up its value"


class _JaxWriter(Writer):
    def obstacle(self, variable: Variable) -> str:
        is_lost = variable.is_split and variable.parts[0].copies[0]._value.is_deleted()
        return f"{_LOST}; build the model again" if is_lost else ""

    def allocate(self, part: Part, shape: Shape, dtype: str, in_place: bool) -> Buffer:
        return Buffer(part, aligned_array(shape, dtype))

    def assign(self, batch: Sequence[Buffer], touching: Callable[[int], object]) -> None:
        for index, (part, array, _) in enumerate(batch):
            value = _with_part(part.copies[0]._value, part.region, array)
            touching(index)
            part.copies[0]._value = value
        # Or every batch would wait in memory for its turn.
        jax.block_until_ready([buffer.part.copies[0]._value for buffer in batch])

    def read(self, variable: Variable) -> np.ndarray:
        return to_host(variable.parts[0].copies[0])

    def snapshot(self, variable: Variable) -> Callable[[], np.ndarray]:
        return functools.partial(_gathered, variable.parts[0].copies[0]._value, variable.shown)


def writer_for(model: Model) -> _JaxWriter:
    return _JaxWriter()


def _regions(value: jax.Array) -> dict[Native, Region | None]:
    """What each of this process's devices holds. None stands for the whole."""
    if value.sharding.is_fully_replicated:
        return dict.fromkeys(value.sharding.addressable_devices)
    return {
        device: tuple(slice(*axis.indices(size)[:2]) for axis, size in zip(index or (), value.shape, strict=True))
        for device, index in value.sharding.addressable_devices_indices_map(value.shape).items()
    }


def storage_of(inner: Native) -> tuple[str, tuple[Part, ...]]:
    value = variables.peek(inner)
    regions = {str(region): region for region in _regions(value).values()}.values()
    if not regions:
        raise SessInitError(f"{inner.path} lies only on the devices of other processes, which is not supported.")
    # The array's dtype, since JAX holds a variable of 64 bits in 32 unless it is told otherwise.
    return value.dtype.name, tuple(Part(region, (inner,)) for region in regions)


def _with_part(old: jax.Array, region: Region | None, array: np.ndarray) -> jax.Array:
    """`old` with a new value on each device that holds this region. The result may keep `array`."""
    sharding = old.sharding
    piece = jax.numpy.asarray(array, array.dtype) if array.itemsize >= 8 else array  # or it would be narrowed
    if isinstance(sharding, jax.sharding.SingleDeviceSharding):
        if old.committed:
            return jax.device_put(piece, sharding)
        with jax.default_device(next(iter(sharding.device_set))):  # so that it stays free to move
            return jax.device_put(piece)
    shards = {shard.device: shard.data for shard in old.addressable_shards} if region else {}
    for device, held in _regions(old).items():
        if held == region:
            place = jax.sharding.SingleDeviceSharding(device, memory_kind=sharding.memory_kind)
            shards[device] = jax.device_put(piece, place)
    return jax.make_array_from_single_device_arrays(old.shape, sharding, list(shards.values()))


def _gathered(value: jax.Array, name: str) -> np.ndarray:
    if value.is_deleted():
        raise SessInitError(f"Cannot read {name}: {_LOST}.")
    whole = np.empty(value.shape, value.dtype)
    for shard in {str(shard.index): shard for shard in value.addressable_shards}.values():
        # An accelerator's array keeps the copy that it makes for the host, so a short-lived one is asked.
        whole[shard.index] = np.asarray(shard.data if shard.device.platform == "cpu" else shard.data.copy())
    return whole


def copy_of(plain: Native) -> jax.Array:
    return plain._value.copy()  # a step uses up the arrays that it is given, so no two variables may share one


def set_value(plain: Native, tensor: jax.Array) -> None:
    plain._direct_assign(tensor)


def to_host(plain: Native) -> np.ndarray:
    variables.require_held_here([variables.describe(plain)])
    return _gathered(plain._value, plain.path)


def from_host(plain: Native, array: np.ndarray) -> None:
    dtype, parts = storage_of(plain)
    for part in parts:
        piece = np.array(array[part.region or ...], dtypes.to_numpy(dtype))
        plain._value = _with_part(plain._value, part.region, piece)


def as_tensor(array: np.ndarray) -> jax.Array:
    return jax.numpy.array(array)


def as_array(value: object) -> np.ndarray | None:
    return np.asarray(value) if is_tensor(value) else None


def reshape(tensor: jax.Array, shape: Shape) -> jax.Array:
    return tensor.reshape(shape)


def is_tensor(value: object) -> bool:
    return isinstance(value, jax.Array)


def is_tracing(arguments: object) -> bool:
    return any(isinstance(item, jax.core.Tracer) for item in nests.flatten(arguments))


def outside_traces(subject: object) -> contextlib.AbstractContextManager[object]:
    return jax.core.eval_context()


def running_eagerly() -> contextlib.AbstractContextManager[object]:
    return jax.core.eval_context()


def untraced(function: F) -> F:
    return function


def forget_traces() -> None:
    jax.clear_caches()  # they go by the step's method, which stays the same


def new_placeholders() -> KerasPlaceholders:
    return _JaxPlaceholders()


class _JaxPlaceholders(KerasPlaceholders):
    def _watch(self, variable: Native, listener: Listener) -> None:
        variable.__dict__[_LISTENER] = listener
        variable.__class__ = _watched_class(variable.__class__)

    def _release(self, variable: Native) -> None:
        if variable.__dict__.pop(_LISTENER, None):
            variable.__class__ = variable.__class__.__base__


@functools.cache
def _watched_class(cls: type) -> type:
    """A subclass that reports each access to `_value`, which every use of a variable goes through."""

    def used(self: Native) -> Native:
        if _LISTENER in vars(self) and not _only_finds_shapes():
            vars(self)[_LISTENER]()
        return vars(self)

    def reduce(self: Native, protocol: int) -> object:  # a copy takes the attributes without asking for each
        vars(self)[_LISTENER]()
        return self.__reduce_ex__(protocol)

    value = property(lambda self: used(self)["_value"], lambda self, value: used(self).update(_value=value))
    return type(cls.__name__, (cls,), {"_value": value, "__reduce_ex__": reduce, "__module__": cls.__module__})


def _only_finds_shapes() -> bool:
    """Keras traces a layer to find its output's shape, and never runs that trace. A `build` within it does run."""
    calls = (frame.f_code.co_name for frame, _ in traceback.walk_stack(inspect.currentframe()))
    deciding = (name for name in calls if name in ("compute_output_spec", "build", "__array__"))
    return next(deciding, "") == "compute_output_spec"


class _Processes:
    def __init__(self) -> None:
        self.size = self.replicas = jax.process_count()
        self.index = jax.process_index()

    def gather_numbers(self, numbers: np.ndarray) -> np.ndarray:
        halves = np.array(numbers, np.int64).view(np.uint32)
        return np.array(multihost_utils.process_allgather(halves)).view(np.int64)

    def totals(self, numbers: list[int]) -> list[int]:
        try:
            return self.gather_numbers(np.array(numbers)).sum(0).tolist()
        except (RuntimeError, ValueError) as error:
            raise ConnectionError(str(error)) from error


def cluster_of(parts: Sequence[Part], model: Native = None) -> _Processes | None:
    held = [part.copies[0] for part in parts] if model is None else model.variables
    is_shared = any(value is not None and not value.is_fully_addressable for value in map(variables.peek, held))
    return _Processes() if is_shared else None
