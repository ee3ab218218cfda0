"""From any kind of TensorFlow or Keras variable to the plain ones that hold its memory."""

import functools
import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.ops.resource_variable_ops import ResourceVariable

from sessinit.core import roles
from sessinit.core.errors import SessInitError
from sessinit.core.live import Part, Variable
from sessinit.core.stored import Region
from sessinit.targets import libraries


@dataclass(slots=True)
class Replicas:
    """The copies of one part."""

    variables: list[Any]
    summed: bool = False  # reading adds the copies up
    has_first: bool = True  # the first copy of all is in this process
    strategy: Any = None


def is_variable(obj: Any) -> bool:
    if type(obj) is ResourceVariable:  # the usual case, and the checks below are slow
        return True
    return isinstance(obj, tf.Variable) or libraries.is_keras_variable(obj) or _is_sharded(obj)


def _is_sharded(obj: Any) -> bool:
    return libraries.is_tensorflow(obj, "ShardedVariableMixin", "PartitionedVariable")


def unwrap(variable: Any) -> Any:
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


def own_name(variable: Any) -> str:
    if libraries.is_keras_variable(variable):
        return str(variable.path)
    return roles.bare(str(variable.name))


def replicas_of(variable: Any) -> Replicas:
    variable = unwrap(variable)
    if not libraries.is_tensorflow(variable, "DistributedVariable"):
        return Replicas([variable])
    strategy = variable.distribute_strategy
    summed = variable.synchronization == tf.VariableSynchronization.ON_READ and variable.aggregation.name == "SUM"
    has_first = getattr(strategy.extended, "_id_in_cluster", 0) == 0
    return Replicas([unwrap(copy) for copy in variable.values], summed, has_first, strategy)


def plain_variables(variable: Any) -> list[Any]:
    inner = unwrap(variable)
    return [copy for shard in _shards(inner) for copy in replicas_of(shard).variables]


def _shards(variable: Any) -> list[Any]:
    if not _is_sharded(variable):
        return [variable]
    return list(variable.variables if hasattr(variable, "variables") else variable)


def region_of(shard: Any) -> Region:
    info = unwrap(shard)._save_slice_info
    return tuple(slice(start, start + size) for start, size in zip(info.var_offset, info.var_shape, strict=True))


def describe(variable: Any) -> Variable:
    inner = unwrap(variable)
    if type(inner) is ResourceVariable:
        parts = [Part(None, Replicas([inner]))]
    elif libraries.is_tensorflow(inner, "ShardedVariableMixin"):
        stops = list(itertools.accumulate(shard.shape[0] for shard in inner.variables))
        columns = [slice(0, size) for size in inner.shape[1:]]
        parts = [
            Part((slice(stop - shard.shape[0], stop), *columns), replicas_of(shard))
            for shard, stop in zip(inner.variables, stops, strict=True)
        ]
    elif _is_sharded(inner):
        parts = [Part(region_of(shard), replicas_of(shard)) for shard in _shards(inner)]
    else:
        parts = [Part(None, replicas_of(inner))]
    name = own_name(variable)
    if parts[0].region:
        name = name.removesuffix("/part_0")
    shape = inner.shape
    shape = None if shape.rank is None else tuple(shape.as_list())
    return Variable(name, shape, _dtype_name(inner.dtype), parts, id(inner), leaf=name.rpartition("/")[2])


@functools.cache
def _dtype_name(dtype: Any) -> str:
    return str(dtype.base_dtype.name)


def merge_partitions(variables: list[Any]) -> list[Variable]:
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
            wholes[name] = Variable(name, tuple(map(int, info.full_shape)), dtype, [], id(variable), leaf=leaf)
            described.append(wholes[name])
        wholes[name].parts.append(Part(region_of(variable), replicas_of(variable)))
    return described


def assign_roles(variables: list[Variable]) -> None:
    """Roles for variables that have only their names to go by."""
    names = {variable.name for variable in variables}
    for variable in variables:
        role = roles.role_by_name(variable.name, variable.shape)
        if roles.averaged_name(variable.name, names):
            role = roles.AVERAGE
        # A scalar is trainable unless its maker said otherwise, so that alone does not make it a weight.
        if variable.shape == () or not variable.parts[0].handle.variables[0].trainable:
            variable.role = role


def assemble(variable: Variable, pieces: list[list[np.ndarray]]) -> np.ndarray:
    """The whole value, in a new array, from each part's copies."""
    values = [
        np.sum(copies, axis=0, dtype=copies[0].dtype) if part.handle.summed else copies[0]
        for part, copies in zip(variable.parts, pieces, strict=True)
    ]
    if variable.parts[0].region is None:
        return np.array(values[0])
    whole = np.zeros([size or 0 for size in variable.shape or ()], values[0].dtype)
    for part, value in zip(variable.parts, values, strict=True):
        whole[part.region] = value
    return whole
