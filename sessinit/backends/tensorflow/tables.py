"""Lookup tables, dataset iterators and PythonState: what TensorFlow restores beside variables."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from sessinit.core import roles
from sessinit.core.errors import SessInitError, require
from sessinit.core.live import State, Variable


class _Saved(NamedTuple):
    name: str
    tensor: tf.Tensor


def list_saveables(session: tf.compat.v1.Session) -> list[State]:
    """Those that a Saver would restore in this session."""
    listed = session.graph.get_collection(tf.compat.v1.GraphKeys.SAVEABLE_OBJECTS)
    groups = [[_Saved(spec.name, spec.tensor) for spec in getattr(saveable, "specs", ())] for saveable in listed]
    found = []
    for specs in [group for group in groups if group] or _by_save_ops(session.graph):
        names = tuple(spec.name for spec in specs)
        is_table = [name.rpartition("-")[2] for name in names] == ["keys", "values"]
        role, loader = roles.WEIGHT if is_table else roles.STATE, _SessionLoader(session, specs, is_table)
        name, op = names[0].rpartition("-")[0] or names[0], specs[0].tensor.op
        state = State(name, None, "state", (), id(op), role, own_name=name, optional=True, original=op)
        state.loader, state.stored_as = loader, names
        found.append(state)
    return found


def _by_save_ops(graph: tf.Graph) -> list[list[_Saved]]:
    """An imported graph lists no saveables, but its Saver's ops show them."""
    found: dict[tf.Operation, dict[str, _Saved]] = {}
    for save in (op for op in graph.get_operations() if op.type == "SaveV2"):
        names = tf.get_static_value(save.inputs[1])
        for name, tensor in zip(() if names is None else names, list(save.inputs)[3:], strict=False):
            if tensor.op.type in ("LookupTableExportV2", "SerializeIterator"):
                found.setdefault(tensor.op, {})[name] = _Saved(name.decode(), tensor)
    return [list(specs.values()) for specs in found.values()]


class _SessionLoader:
    """A load adds no op, so it feeds the one with which the graph's Saver imports a table."""

    def __init__(self, session: tf.compat.v1.Session, specs: list[_Saved], is_table: bool) -> None:
        self._session, self._specs, self._is_table = session, specs, is_table

    def _import_op(self) -> tf.Operation | None:
        users = self._specs[0].tensor.op.inputs[0].consumers()
        return next((op for op in users if op.type.startswith("LookupTableImport") and not op.control_inputs), None)

    def load(self, values: Mapping[str, np.ndarray], spare: Sequence[Variable], trial: bool) -> None:
        require(self._is_table, "only a tf.train.Saver can restore it. Resume with Saver.restore, or use SmartInit")
        op = self._import_op()
        require(
            op is not None,
            "the graph has no op that imports a table. Make a tf.train.Saver before the load, or ignore= it",
        )
        assert op is not None
        keys, rows = (values[spec.name] for spec in self._specs)
        for spec, value in zip(self._specs, (keys, rows), strict=True):
            dtype = tf.string if value.dtype.hasobject else tf.as_dtype(value.dtype)
            wanted = spec.tensor.dtype
            require(dtype == wanted, f"{spec.name} is stored as {dtype.name}, and it needs {wanted.name}")
        table = op.inputs[0].op
        row = (
            tf.TensorShape(table.get_attr("value_shape")).num_elements() if "value_shape" in table.node_def.attr else 1
        )
        require(rows.size == len(keys) * row, f"its stored values {rows.shape} are no rows of {row} for each key")
        if not trial:
            self._session.run(op, {op.inputs[1]: keys, op.inputs[2]: rows})

    def dump(self) -> dict[str, np.ndarray]:
        tensors = {spec.name: spec.tensor for spec in self._specs}
        return {name: np.asarray(value) for name, value in self._session.run(tensors).items()} if self._is_table else {}


class StateLoader:
    """For an eager object, which saves and restores itself."""

    def __init__(self, obj: tf.__internal__.tracking.Trackable) -> None:
        self._obj = obj

    def load(self, values: Mapping[str, np.ndarray], spare: Sequence[Variable], trial: bool) -> None:
        before = self._obj._serialize_to_tensors()
        tensors = {}
        for key, present in before.items():
            # The stored name is the attribute's with the key's suffix: "table-keys" for "-keys".
            stored = [name for name in values if name.endswith(key)]
            if len(stored) != 1:
                raise SessInitError(f"the file has {', '.join(values)} for it, and it needs {', '.join(before)}")
            tensors[key] = _tensor(values[stored[0]], tf.convert_to_tensor(present).dtype == tf.variant)
        try:
            self._obj._restore_from_tensors(tensors)
        finally:
            if trial:
                self._obj._restore_from_tensors({key: tf.convert_to_tensor(v) for key, v in before.items()})

    def dump(self) -> dict[str, np.ndarray]:
        tensors = {key: tf.convert_to_tensor(value) for key, value in self._obj._serialize_to_tensors().items()}
        is_readable = all(tensor.dtype != tf.variant for tensor in tensors.values())  # unlike an iterator's state
        return {key: np.asarray(tensor.numpy()) for key, tensor in tensors.items()} if is_readable else {}


def _tensor(value: np.ndarray, is_variant: bool) -> tf.Tensor:
    if not is_variant:
        return tf.constant(value)
    proto = tf.make_tensor_proto([], tf.float32)
    proto.dtype = tf.variant.as_datatype_enum
    proto.tensor_shape.CopyFrom(tf.TensorShape(value.shape).as_proto())
    for item in value.flat:
        proto.variant_val.add().ParseFromString(item)
    return tf.io.parse_tensor(proto.SerializeToString(), tf.variant)
