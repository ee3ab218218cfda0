"""From any kind of TensorFlow or Keras variable to the plain ones that hold its memory."""

import functools
import itertools
import sys
from collections.abc import Iterable, Iterator

import numpy as np
import tensorflow as tf
from tensorflow.python.framework.ops import SymbolicTensor
from tensorflow.python.ops.resource_variable_ops import ResourceVariable

from sessinit.core import roles
from sessinit.core.errors import SessInitError
from sessinit.core.live import Model, Part, Variable
from sessinit.core.stored import Region
from sessinit.targets import libraries


def is_variable(obj: object) -> bool:
    if type(obj) is ResourceVariable:  # the usual case, and the checks below are slow
        return True
    return isinstance(obj, tf.Variable) or libraries.is_keras_variable(obj) or _is_sharded(obj)


def _is_sharded(obj: object) -> bool:
    return libraries.is_tensorflow(obj, "ShardedVariableMixin", "PartitionedVariable")


def unwrap(variable: tf.Variable) -> tf.Variable:
    """The variable inside Keras's and tf.distribute's wrappers. None if Keras has yet to create it."""
    while type(variable) is not ResourceVariable:
        if libraries.is_keras_variable(variable):
            variable = variable._value
            if variable is not None and not is_variable(variable):
                raise SessInitError("This Keras model does not run on TensorFlow. Set KERAS_BACKEND=tensorflow.")
        elif type(variable).__name__.startswith("AutoCast"):
            variable = variable._variable
        elif libraries.is_tensorflow(variable, "AggregatingVariable", "CachingVariable"):
            variable = variable._v
        else:
            break
    return variable


def identity_of(inner: tf.Variable) -> int:
    """Two objects with one handle are one variable."""
    fields = getattr(inner, "__dict__", {})
    return id(fields.get("_handle", inner))


def find(model: Model, given: Iterable[tf.Variable]) -> Iterator[tuple[tf.Variable, Variable | None]]:
    """Each of the user's own variables, with the model's that it is or is a part of."""
    listed = {identity_of(copy): v for v in model.variables for part in v.parts for copy in part.copies}
    names = {name: variable for variable in model.variables for name in variable.aliases()} if model.is_session else {}
    for variable in given:
        copies = plain_variables(variable) if is_variable(variable) and unwrap(variable) is not None else []
        found = listed.get(identity_of(copies[0])) if copies else None
        if found is None and copies and is_in_graph(copies[0]):
            found = names.get(own_name(variable))  # a collection may hold another object for the same op
        yield variable, found


def own_name(variable: tf.Variable) -> str:
    if libraries.is_keras_variable(variable):
        return str(variable.path)
    return roles.bare(str(variable.name))


def is_in_graph(copy: tf.Variable) -> bool:
    return isinstance(vars(copy).get("_handle", vars(copy).get("_variable")), SymbolicTensor)


def _part(variable: tf.Variable, region: Region | None = None) -> Part:
    variable = unwrap(variable)
    if not libraries.is_tensorflow(variable, "DistributedVariable"):
        return Part(region, (variable,))
    strategy = variable.distribute_strategy
    summed = variable.synchronization == tf.VariableSynchronization.ON_READ and variable.aggregation.name == "SUM"
    has_first = getattr(strategy.extended, "_id_in_cluster", 0) == 0
    return Part(region, tuple(map(unwrap, variable.values)), summed, has_first, strategy)


def plain_variables(variable: tf.Variable) -> list[tf.Variable]:
    inner = unwrap(variable)
    return [copy for shard in _shards(inner) for copy in _part(shard).copies]


def _shards(variable: tf.Variable) -> list[tf.Variable]:
    if not _is_sharded(variable):
        return [variable]
    return list(variable.variables if hasattr(variable, "variables") else variable)


def region_of(shard: tf.Variable) -> Region:
    info = unwrap(shard)._save_slice_info
    return tuple(slice(start, start + size) for start, size in zip(info.var_offset, info.var_shape, strict=True))


def _parts(inner: tf.Variable) -> tuple[Part, ...]:
    if libraries.is_tensorflow(inner, "ShardedVariableMixin"):
        stops = itertools.accumulate(shard.shape[0] for shard in inner.variables)
        columns = [slice(0, size) for size in inner.shape[1:]]
        shards = zip(inner.variables, stops, strict=True)
        return tuple(_part(shard, (slice(stop - shard.shape[0], stop), *columns)) for shard, stop in shards)
    if _is_sharded(inner):
        return tuple(_part(shard, region_of(shard)) for shard in _shards(inner))
    return (_part(inner),)


def describe(variable: tf.Variable) -> Variable:
    inner = first = storage = unwrap(variable)
    name = own_name(variable)
    if type(inner) is not ResourceVariable:
        storage = _parts(inner)
        first = storage[0].copies[0]
        name = name.removesuffix("/part_0") if storage[0].region else name
    shape = inner.shape
    return Variable(
        name,
        None if shape.rank is None else _shared(tuple(shape.as_list())),
        _dtype_name(inner.dtype),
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
def _dtype_name(dtype: tf.DType) -> str:
    return str(dtype.base_dtype.name)


def merge_partitions(variables: list[tf.Variable]) -> list[Variable]:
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
            dtype, leaf = _dtype_name(variable.dtype), name.rpartition("/")[2]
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
