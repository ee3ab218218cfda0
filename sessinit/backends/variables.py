"""From any kind of TensorFlow or Keras variable to the plain ones that hold its memory.

On JAX and PyTorch, the plain variable is Keras's own.
"""

import functools
import itertools
import sys
from collections.abc import Iterable, Iterator

import numpy as np

from sessinit.backends import callers, frameworks, libraries
from sessinit.core import roles
from sessinit.core.entries import Region
from sessinit.core.errors import SessInitError, some
from sessinit.core.live import Model, Native, Part, Variable

_USUAL = "ResourceVariable"
_VARIABLE_CLASSES = ("Variable", "KerasVariable", "ShardedVariableMixin", "PartitionedVariable")


def is_variable(obj: object) -> bool:
    return libraries.descends(type(obj), ("tensorflow", "keras"), *_VARIABLE_CLASSES)


def _is_sharded(obj: object) -> bool:
    return libraries.is_tensorflow(obj, "ShardedVariableMixin", "PartitionedVariable")


def unwrap(variable: Native) -> Native:
    """The variable inside Keras's and tf.distribute's wrappers. None if Keras has yet to create it."""
    while type(variable).__name__ != _USUAL:
        if libraries.is_keras_variable(variable):
            if peek(variable) is None and variable._initializer is None:
                _take_back_from_fit(variable)
            value = peek(variable)
            if value is not None and not is_variable(value):
                break
            variable = value
        elif type(variable).__name__.startswith("AutoCast"):
            variable = variable._variable
        elif libraries.is_tensorflow(variable, "AggregatingVariable", "CachingVariable"):
            variable = variable._v
        else:
            break
    return variable


def peek(variable: Native) -> Native:
    """What a Keras variable holds, for its shape or its place. `build` does not take this for a use of the values."""
    try:
        return vars(variable)["_value"]
    except KeyError:  # with Flax's NNX it is a property
        return variable._value


def take_back_state(model: Native) -> None:
    """On JAX, `fit`, `evaluate` and `predict` take the values out of the variables for as long as they run."""
    if vars(model).get("_jax_state_synced") is not False:
        return
    if model.variables and all(variable._value is not None for variable in model.variables):
        model._jax_state_synced = True  # a failed call took nothing, and its record of an earlier step may be outdated
    else:
        model.jax_state_sync()


def renew_state(objects: Iterable[Native]) -> None:
    """On JAX a model keeps the results of its last step, and returns to them when the data ends or a step fails.

    Give it the present values, whether it is among these objects or is calling us.
    """
    if frameworks.of_keras() != frameworks.JAX:
        return
    candidates: list[Native] = [*objects, *(frame.get("self") for frame in callers.frames())]
    for model in candidates:
        if libraries.is_keras(model, "Model") and vars(model).get("_jax_state"):
            take_back_state(model)
            model._jax_state = {group: model._get_jax_state(**{group: True})[0] for group in model._jax_state}


def _take_back_from_fit(variable: Native) -> None:
    for caller in (frame.get("self") for frame in callers.frames()):
        if libraries.is_keras(caller, "Model"):
            take_back_state(caller)
    if variable._value is None:
        raise SessInitError(
            f"{variable.path} has no value, since a fit, evaluate or predict on JAX holds it or was interrupted. "
            "Pass the whole model that was running. If that does not help, build the model again."
        )


def require_held_here(listed: Iterable[Variable]) -> None:
    if spread := [variable.shown for variable in listed if variable.is_spread]:
        raise SessInitError(
            f"Cannot read or save {some(spread)}: each process holds only a part. "
            "Save such a model with Keras's own OrbaxCheckpoint or save_weights."
        )


def copies_of(listed: Iterable[Variable]) -> list[Native]:
    """The plain variables behind these."""
    return [copy for variable in listed for part in variable.parts for copy in part.copies]


def first_copies(model: Model) -> Iterator[Native]:
    """One plain variable for each of the model's."""
    for variable in model.variables:
        if not isinstance(variable.storage, tuple):
            yield variable.storage
        elif variable.storage:
            yield variable.storage[0].copies[0]


def identity_of(inner: Native) -> int:
    """Two objects with one handle, or with one of PyTorch's tensors, are one variable."""
    fields = getattr(inner, "__dict__", {})
    if "_handle" in fields:
        return id(fields["_handle"])
    return id(fields["_value"] if libraries.is_torch_tensor(fields.get("_value")) else inner)


def find(model: Model, given: Iterable[Native]) -> Iterator[tuple[Native, Variable | None]]:
    """Each of the user's own variables, with the model's that it is or is a part of."""
    listed = {identity_of(copy): v for v in model.variables for part in v.parts for copy in part.copies}
    names = {name: variable for variable in model.variables for name in variable.aliases()} if model.is_session else {}
    for variable in given:
        copies = plain_variables(variable) if is_variable(variable) and unwrap(variable) is not None else []
        found = listed.get(identity_of(copies[0])) if copies else None
        if found is None and copies and is_in_graph(copies[0]):
            found = names.get(own_name(variable))  # a collection may hold another object for the same op
        yield variable, found


def own_name(variable: Native) -> str:
    if libraries.is_keras_variable(variable):
        return str(variable.path)
    return roles.bare(str(variable.name))


def is_in_graph(copy: Native) -> bool:
    fields = vars(copy)
    return type(fields.get("_handle", fields.get("_variable"))).__name__ == "SymbolicTensor"


def _part(variable: Native, region: Region | None = None) -> Part:
    variable = unwrap(variable)
    if not libraries.is_tensorflow(variable, "DistributedVariable"):
        return Part(region, (variable,))
    strategy = variable.distribute_strategy
    summed = variable.synchronization.name == "ON_READ" and variable.aggregation.name == "SUM"
    has_first = getattr(strategy.extended, "_id_in_cluster", 0) == 0
    return Part(region, tuple(map(unwrap, variable.values)), summed, has_first, strategy)


def plain_variables(variable: Native) -> list[Native]:
    inner = unwrap(variable)
    return [copy for shard in _shards(inner) for copy in _part(shard).copies]


def _shards(variable: Native) -> list[Native]:
    if not _is_sharded(variable):
        return [variable]
    return list(variable.variables if hasattr(variable, "variables") else variable)


def region_of(shard: Native) -> Region:
    info = unwrap(shard)._save_slice_info
    return tuple(slice(start, start + size) for start, size in zip(info.var_offset, info.var_shape, strict=True))


def parts_of(inner: Native) -> tuple[Part, ...]:
    if libraries.is_tensorflow(inner, "ShardedVariableMixin"):
        stops = itertools.accumulate(shard.shape[0] for shard in inner.variables)
        columns = [slice(0, size) for size in inner.shape[1:]]
        shards = zip(inner.variables, stops, strict=True)
        return tuple(_part(shard, (slice(stop - shard.shape[0], stop), *columns)) for shard, stop in shards)
    if _is_sharded(inner):
        return tuple(_part(shard, region_of(shard)) for shard in _shards(inner))
    return (_part(inner),)


def describe(variable: Native) -> Variable:
    inner = first = storage = unwrap(variable)
    name = own_name(variable)
    if type(inner).__name__ == _USUAL:
        dtype = dtype_name(inner.dtype)
    else:
        dtype, storage = frameworks.of(inner).storage_of(inner)
        first = storage[0].copies[0]
        name = name.removesuffix("/part_0") if storage[0].region else name
    shape = inner.shape
    if not isinstance(shape, tuple):
        shape = None if shape.rank is None else tuple(shape.as_list())
    return Variable(
        name,
        shape and _shared(shape),
        dtype,
        storage,
        identity=identity_of(inner),
        leaf=sys.intern(name.rpartition("/")[2]),
        trainable=bool(getattr(variable, "trainable", first.trainable)),
        original=variable,
    )


@functools.lru_cache(maxsize=1024)
def _shared(shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
    """One tuple for all variables of a shape."""
    return shape


@functools.cache
def dtype_name(dtype: Native) -> str:
    return str(dtype.base_dtype.name)


def merge_partitions(variables: list[Native]) -> list[Variable]:
    """Describe plain variables, with the partitions of one as one."""
    described: list[Variable] = []
    wholes: dict[str, Variable] = {}
    for variable in variables:
        info = getattr(variable, "_save_slice_info", None)
        if not info:
            described.append(describe(variable))
            continue
        name = roles.bare(info.full_name)
        if name not in wholes:
            dtype, leaf = dtype_name(variable.dtype), name.rpartition("/")[2]
            wholes[name] = Variable(name, tuple(map(int, info.full_shape)), dtype, (), id(variable), leaf=leaf)
            wholes[name].trainable = variable.trainable
            described.append(wholes[name])
        wholes[name].storage = (*wholes[name].parts, _part(variable, region_of(variable)))
        wholes[name].original = [part.copies[0] for part in wholes[name].parts]
    return described


def assemble(variable: Variable, pieces: list[list[np.ndarray]]) -> np.ndarray:
    """The whole value, in a new array, from each part's copies."""
    values = [
        np.sum(copies, axis=0, dtype=copies[0].dtype) if part.summed else copies[0]
        for part, copies in zip(variable.parts, pieces, strict=True)
    ]
    if variable.parts[0].region is None:
        return np.array(values[0])
    whole = np.zeros(variable.sizes, values[0].dtype)
    for part, value in zip(variable.parts, values, strict=True):
        whole[part.region] = value
    return whole
