"""The nodes and tensors of an ONNX file.

`onnx.load` would hold all values in memory. So this walks the protobuf fields to find where each tensor lies, and
`onnx` parses only the small messages around them.
"""

import functools
import math
from collections import ChainMap
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from sessinit.core import dtypes, limits
from sessinit.core.entries import Shape
from sessinit.core.errors import damaged
from sessinit.sources import extras, files
from sessinit.sources.files import File
from sessinit.sources.source import Source, parsing
from sessinit.sources.spans import Span
from sessinit.sources.tensorflow.table import encode_varint, varint
from sessinit.sources.tensors import Computed, Joined, Raw, Tensor, valid_shape

# The numbers of fields in onnx.proto, by message.
_MODEL_GRAPH, _MODEL_TRAINING, _MODEL_FUNCTION = 7, 20, 25
_GRAPH_NODE, _GRAPH_DENSE, _GRAPH_SPARSE = 1, 5, 15
_FUNCTION_NODE = 7
_NODE_ATTRIBUTE = 5
_ATTRIBUTE_DENSE, _ATTRIBUTE_SPARSE, _ATTRIBUTE_GRAPHS = 5, 22, (6, 11)
_SPARSE_VALUES, _SPARSE_INDICES = 1, 2
_FIXED_DATA, _STRING_DATA = (4, 9, 10), 6  # floats, raw bytes and doubles all lie as NumPy's
_VARINT_DATA = {5: "int32_data", 7: "int64_data", 11: "uint64_data"}

# By the number of TensorProto.DataType. onnx's own table differs from release to release.
_DTYPES = {
    **dict(enumerate(("float32", "uint8", "int8", "uint16", "int16", "int32", "int64", "string", "bool"), 1)),
    **dict(enumerate(("float16", "float64", "uint32", "uint64", "complex64", "complex128", "bfloat16"), 10)),
    **dict(enumerate(("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "uint4", "int4"), 17)),
    24: "float8_e8m0fnu",
}
_MESSAGE_BYTES = 32 * limits.MIB  # of a message without its tensors
_BUFFER = 1 << 12


class _Field(NamedTuple):
    number: int
    start: int  # of its tag
    content: int
    stop: int


@dataclass
class OnnxNode:
    operator: str
    name: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]  # those that are numbers or lists of integers


@dataclass
class OnnxFile:
    """A model with its subgraphs. A value within a subgraph has a key that starts with the way to it."""

    nodes: list[OnnxNode] = field(default_factory=list)
    tensors: dict[str, Tensor] = field(default_factory=dict)
    names: dict[str, str] = field(default_factory=dict)  # of each tensor, as the file has it
    constants: set[str] = field(default_factory=set)  # the tensors that are no initialisers
    passed_over: list[str] = field(default_factory=list)
    external: set[str] = field(default_factory=set)  # the files that hold data


def read_graph(source: Source, path: str, opens_data: bool = True) -> OnnxFile:
    return _GraphReader(source, path, opens_data).model()


def _fields(file: File, whole: _Field) -> Iterator[_Field]:
    position, buffer, buffered_at = whole.content, b"", whole.content
    for _ in range(limits.ENTRIES):
        if position == whole.stop:
            return
        if position + 20 > buffered_at + len(buffer) < whole.stop:
            buffer, buffered_at = file.read(position, min(_BUFFER // 8, whole.stop - position)), position
        tag, content = varint(buffer, position - buffered_at)
        if tag < 8 or tag & 7 not in (0, 1, 2, 5):
            raise file.damaged(f"what lies at byte {position:,} is no ONNX field, as in an unfinished download")
        if tag & 7 == 2:
            size, content = varint(buffer, content)
        else:
            size = varint(buffer, content)[1] - content if tag & 7 == 0 else {1: 8, 5: 4}[tag & 7]
        found = _Field(tag >> 3, position, buffered_at + content, buffered_at + content + size)
        if found.stop > whole.stop:
            raise file.damaged("it is cut short within an ONNX message")
        yield found
        position = found.stop
    limits.require(file.path, "number of entries", limits.ENTRIES + 1, limits.ENTRIES)


def _parsed(message_class: Any, data: bytes) -> Any:
    from google.protobuf.message import DecodeError

    try:
        return message_class.FromString(data)
    except DecodeError as error:
        raise ValueError(str(error)) from error


class _GraphReader:
    def __init__(self, source: Source, path: str, opens_data: bool) -> None:
        # Release 1.19.0 needs a newer ml_dtypes than it declares, which TensorFlow 2.15 does not allow.
        self._onnx = extras.library("onnx", path, "an ONNX model", "'onnx!=1.19.0'")
        self._path, self._file, self._graph = path, source.open(path), OnnxFile()
        self._open = functools.cache(source.open) if opens_data else None

    def model(self) -> OnnxFile:
        for part in _fields(self._file, _Field(0, 0, 0, self._file.size)):
            if part.number == _MODEL_GRAPH:
                self._read_graph(part, "", ChainMap())
            elif part.number == _MODEL_FUNCTION:
                function, nodes = self._split(self._onnx.FunctionProto, part, [_FUNCTION_NODE])
                prefix, scope = f"{function.name}/", ChainMap[str, str]()
                scope.update({name: prefix + name for name in function.input})
                for node in nodes:
                    self._read_node(node, prefix, scope)
            elif part.number == _MODEL_TRAINING:
                self._graph.passed_over.append("the training state")
        return self._graph

    def _split(self, message_class: Any, whole: _Field, large: Collection[int]) -> tuple[Any, list[_Field]]:
        """The message without the fields of these numbers, and those fields."""
        apart, kept = [], [[whole.content, whole.content]]
        for inner in _fields(self._file, whole):
            if inner.number in large:
                apart.append(inner)
                kept.append([inner.stop, inner.stop])
            else:
                kept[-1][1] = inner.stop
        limits.require(self._path, "message size", sum(stop - start for start, stop in kept), _MESSAGE_BYTES)
        data = b"".join(self._file.read(start, stop - start) for start, stop in kept if start < stop)
        return _parsed(message_class, data), apart

    def _read_graph(self, whole: _Field, prefix: str, scope: ChainMap[str, str]) -> None:
        limits.require(self._path, "nesting depth", len(scope.maps), limits.DEPTH)
        nodes = []
        for part in _fields(self._file, whole):
            if part.number == _GRAPH_NODE:
                nodes.append(part)
            elif part.number in (_GRAPH_DENSE, _GRAPH_SPARSE):
                name, tensor = self._dense(part) if part.number == _GRAPH_DENSE else self._sparse(part)
                scope[name] = prefix + name
                self._add(prefix, name, tensor)
        for node in nodes:
            self._read_node(node, prefix, scope)

    def _add(self, prefix: str, name: str, tensor: Tensor | None) -> None:
        graph = self._graph
        if tensor is None:
            graph.passed_over.append(f"{name} (of a dtype that is unknown or packed)")
        elif prefix + name in graph.tensors:
            raise damaged(self._path, f"two of its tensors are called '{name}'")
        else:
            graph.tensors[prefix + name], graph.names[prefix + name] = tensor, name

    def _read_node(self, whole: _Field, prefix: str, scope: ChainMap[str, str]) -> None:
        message, attributes = self._split(self._onnx.NodeProto, whole, [_NODE_ATTRIBUTE])
        is_standard = message.domain in ("", "ai.onnx", "com.microsoft")
        operator = message.op_type if is_standard else f"{message.domain}.{message.op_type}"
        inputs = [scope.get(name, name) for name in message.input]
        scope.update({name: prefix + name for name in message.output if name})
        node = OnnxNode(operator, message.name, inputs, [scope.get(name, name) for name in message.output], {})
        self._graph.nodes.append(node)
        label = message.name or f"{operator}_{len(self._graph.nodes)}"
        for inner in attributes:
            large = (_ATTRIBUTE_DENSE, _ATTRIBUTE_SPARSE, *_ATTRIBUTE_GRAPHS)
            attribute, parts = self._split(self._onnx.AttributeProto, inner, large)
            node.attributes[attribute.name] = list(attribute.ints) or attribute.f or attribute.i
            if graphs := [part for part in parts if part.number in _ATTRIBUTE_GRAPHS]:
                for graph in graphs:
                    self._read_graph(graph, f"{prefix}{label}/{attribute.name}/", scope.new_child())
            elif operator == "Constant":
                self._add(prefix, message.output[0], self._constant(attribute, parts))
                self._graph.constants.add(node.outputs[0])
            elif (parts and operator != "ConstantOfShape") or len(attribute.floats) > limits.RANK:
                self._graph.passed_over.append(f"the attribute {attribute.name} of {label}")

    def _constant(self, attribute: Any, parts: list[_Field]) -> Tensor | None:
        if parts:
            return (self._dense if parts[0].number == _ATTRIBUTE_DENSE else self._sparse)(parts[0])[1]
        dtype = {"float": "float32", "int": "int64"}.get(attribute.name.removeprefix("value_").rstrip("s"), "string")
        value = np.array(self._onnx.helper.get_attribute_value(attribute), dtypes.to_numpy(dtype))
        return Computed(value.shape, dtype, lambda: value)

    def _dense(self, whole: _Field) -> tuple[str, Tensor | None]:
        message, data = self._split(self._onnx.TensorProto, whole, (*_FIXED_DATA, _STRING_DATA, *_VARINT_DATA))
        name, dtype = message.name, _DTYPES.get(message.data_type)
        shape = valid_shape(self._path, name, list(message.dims))
        if not message.data_type:
            raise damaged(self._path, f"'{name}' has no dtype")
        place = {item.key: item.value for item in message.external_data} if message.data_location else {}
        if place:
            self._graph.external.add(files.require_within(self._path, place["location"]))
        if dtype is None or self._open is None:
            return name, None
        if dtype in ("int4", "uint4"):
            packed = self._values(name, (-(-math.prod(shape) // 2),), "uint8", place, data)
            unpack = functools.partial(_nibbles, packed, shape, dtype == "int4")
            return name, Computed(shape, dtype.replace("4", "8"), unpack, spans=packed.spans())
        return name, self._values(name, shape, dtype, place, data)

    def _values(self, name: str, shape: Shape, dtype: str, place: dict[str, str], data: list[_Field]) -> Tensor:
        count = math.prod(shape)
        size = count * dtypes.itemsize(dtype)
        spans = [Span(self._file, part.content, part.stop - part.content, name) for part in data]
        numbers = {part.number for part in data}
        if dtype == dtypes.STRING:
            if len(spans) != count:
                raise damaged(self._path, f"'{name}' has {len(spans):,} strings for {shape}")
            return Computed(shape, dtype, functools.partial(_strings, spans, shape), spans=spans)
        if place and self._open:
            holder = self._open(files.beside(self._path, place["location"]))
            spans = [Span(holder, int(place.get("offset", 0)), int(place.get("length", size)), name)]
        elif len(numbers) == 1 and data[0].number in _VARINT_DATA and count <= sum(span.size for span in spans):
            decode = functools.partial(_varints, self._onnx.TensorProto, data[0].number, spans, shape, dtype)
            return Computed(shape, dtype, decode, spans=spans)
        stored = sum(span.size for span in spans)
        if stored != size or len(numbers) > 1:
            raise damaged(self._path, f"'{name}' has {stored:,} bytes for {dtype} {shape}")
        return Raw(spans[0], shape, dtype) if len(spans) == 1 else Joined(self._path, spans, shape, dtype)

    def _sparse(self, whole: _Field) -> tuple[str, Tensor | None]:
        message, parts = self._split(self._onnx.SparseTensorProto, whole, (_SPARSE_VALUES, _SPARSE_INDICES))
        (name, values), (_, indices) = map(self._dense, sorted(parts))
        if values is None or indices is None:
            return name, None
        shape = valid_shape(self._path, name, list(message.dims))
        size = math.prod(shape) * dtypes.itemsize(values.dtype)
        limits.require_plausible_expansion(self._path, name, sum(span.size for span in values.spans()), size)
        fill = functools.partial(_filled, self._path, name, values, indices, shape)
        return name, Computed(shape, values.dtype, fill, spans=[*values.spans(), *indices.spans()])


def _strings(spans: list[Span], shape: Shape) -> np.ndarray:
    return np.array([bytes(span.read()) for span in spans], object).reshape(shape)


def _nibbles(packed: Tensor, shape: Shape, is_signed: bool) -> np.ndarray:
    pairs = packed.read().view(np.int8 if is_signed else np.uint8)
    return np.stack([(pairs << 4) >> 4, pairs >> 4], -1).reshape(-1)[: math.prod(shape)].reshape(shape)


def _varints(message_class: Any, number: int, spans: list[Span], shape: Shape, dtype: str) -> np.ndarray:
    """Parsed a piece at a time, since protobuf's copy takes up to eight times the value's memory."""
    bits = np.empty(math.prod(shape), f"u{dtypes.itemsize(dtype)}")
    done, rest = 0, b""
    with parsing(spans[0].file.path, f"'{spans[0].name}'"):
        for chunk in (chunk for span in spans for chunk in span.chunks()):
            data = rest + bytes(chunk)
            whole = data.rstrip(bytes(range(0x80, 0x100)))  # without the start of the next number
            rest = data[len(whole) :]
            message = _parsed(message_class, bytes([number << 3 | 2]) + encode_varint(len(whole)) + whole)
            values = np.array(getattr(message, _VARINT_DATA[number]), np.uint64 if number == 11 else np.int64)
            if done + len(values) > len(bits) or len(rest) > 10:
                raise ValueError(f"it has more values than {shape}")
            bits[done : done + len(values)] = values.astype(bits.dtype)
            done += len(values)
        if done < len(bits) or rest:
            raise ValueError(f"it has {done:,} values for {shape}")
    return bits.view(dtypes.to_numpy(dtype)).reshape(shape)


def _filled(path: str, name: str, values: Tensor, indices: Tensor, shape: Shape) -> np.ndarray:
    dense = np.full(shape, b"" if values.dtype == dtypes.STRING else 0, dtypes.to_numpy(values.dtype))
    with parsing(path, f"the sparse tensor '{name}'"):
        places = indices.read()
        dense.reshape(-1)[places if places.ndim == 1 else np.ravel_multi_index(tuple(places.T), shape)] = values.read()
    return dense
