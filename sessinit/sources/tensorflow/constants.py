"""The constants of a TensorFlow graph. A Dequantize of constants counts as one, in the place of its codes."""

import contextlib
import functools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from sessinit.core import dtypes, roles
from sessinit.core.entries import Entry, Shape
from sessinit.core.errors import SessInitError
from sessinit.sources.source import Source, parsing
from sessinit.sources.tensorflow import graph_files, messages, protos
from sessinit.sources.tensorflow.messages import Message
from sessinit.sources.tensors import Computed, Tensor

UNLISTED = "constants/"  # in front of the name of one that the file's listing lacks, as it does beside variables


class DequantizeOp(NamedTuple):
    """The attributes of a Dequantize."""

    mode: bytes
    axis: int  # -1: one range serves the whole tensor
    is_narrow: bool


class Constant(NamedTuple):
    stored: tuple[Message, ...]  # its tensor, or else the codes with the least and the greatest value
    quantisation: DequantizeOp | None = None

    @property
    def dtype(self) -> str:
        return "float32" if self.quantisation else protos.DTYPES.get(self.stored[0].dtype, "")

    @property
    def may_be_a_weight(self) -> bool:
        shape = [axis.size for axis in self.stored[0].tensor_shape.dim]
        least_rank = {"float": 1, "complex": 1, "int": 2}.get(dtypes.kind(self.dtype))
        return least_rank is not None and len(shape) >= least_rank and bool(math.prod(shape))

    def tensor(self, path: str, name: str) -> Tensor:
        parts = []
        for message in self.stored:
            shape, dtype = protos.shape_of(path, name, message.tensor_shape), protos.dtype_of(path, name, message.dtype)
            parts.append(protos.tensor_of(path, name, message, shape, dtype, in_graph=True))
        if not self.quantisation:
            return parts[0]
        return Computed(parts[0].shape, "float32", functools.partial(_read, path, name, self.quantisation, parts))


def among(nodes: Sequence[Message]) -> dict[str, Constant]:
    """Those of a graph without its functions, or of one function, by the names of their nodes."""
    plain = {node.name: _attributes(node)[b"value"].tensor for node in nodes if node.op == b"Const"}
    found = {name: Constant((tensor,)) for name, tensor in plain.items()}
    for node in nodes:
        if node.op != b"Dequantize":
            continue
        inputs = [tensor.partition(b":")[0] for tensor in node.input[:3]]
        if len(inputs) == 3 and all(name in plain for name in inputs):
            given = {b"mode": messages.make("AttrValue", s=b"MIN_COMBINED"), **_attributes(node)}
            axis = given[b"axis"].i if b"axis" in given else -1
            quantisation = DequantizeOp(given[b"mode"].s, axis, b"narrow_range" in given and given[b"narrow_range"].b)
            found[node.name] = Constant(tuple(plain[name] for name in inputs), quantisation)
            for name in inputs:
                found.pop(name, None)
    return {messages.text(name): constant for name, constant in found.items()}


def weights_in(graph: Message) -> dict[str, Constant]:
    """Those that may be weights, also within functions. If a name is taken, that of the function goes in front."""
    bodies = [(f"{messages.text(each.signature.name)}/", each.node_def) for each in graph.library.function]
    found: dict[str, Constant] = {}
    for function, nodes in [("", graph.node), *bodies]:
        for name, constant in among(nodes).items():
            if constant.may_be_a_weight and found.get(name) != constant:  # each trace repeats its constants
                found[function + name if name in found else name] = constant
    return found


def add_unlisted(source: Source, name: str, constant: Constant) -> Entry:
    entry = source.entries.get(UNLISTED + name) or source.add(UNLISTED + name, constant.tensor(source.path, name))
    entry.role = roles.STATE  # no model is expected to have it
    return entry


def add_named(source: Source, names: Iterable[str]) -> None:
    """Add the unlisted constants that a port's mapping names. Of those that stay absent, the replay tells."""
    wanted = [name.removeprefix(UNLISTED) for name in names if name.startswith(UNLISTED) and name not in source.entries]
    if not wanted or not (path := source.find_graph()):
        return
    with contextlib.suppress(SessInitError), parsing(path, "the graph"):
        found = weights_in(graph_files.read(source.open(path)))
        for name in filter(found.__contains__, wanted):
            add_unlisted(source, name, found[name])


def _attributes(node: Message) -> dict[bytes, Message]:
    return {attribute.key: attribute.value for attribute in node.attr}


def _read(path: str, name: str, quantisation: DequantizeOp, parts: list[Tensor]) -> np.ndarray:
    with parsing(path, f"'{name}'"), np.errstate(all="ignore"):
        codes, least, greatest = (part.read() for part in parts)
        shape: Shape = tuple(size if axis == quantisation.axis else 1 for axis, size in enumerate(codes.shape))
        return _dequantised(codes, least.reshape(shape), greatest.reshape(shape), quantisation)


def _dequantised(codes: np.ndarray, least: np.ndarray, greatest: np.ndarray, how: DequantizeOp) -> np.ndarray:
    first, last = np.float32(np.iinfo(codes.dtype).min), np.float32(np.iinfo(codes.dtype).max)
    values, step = codes.astype(np.float32), (greatest - least) / (last - first)
    if how.mode == b"SCALED":
        return values * (np.maximum(least / (first + how.is_narrow), greatest / last) if first else greatest / last)
    if how.mode == b"MIN_FIRST":  # it moves the range, so that a code stands for exactly zero
        least = np.where(step, np.copysign(np.floor(np.abs(least / step) + 0.5), least) * step, least)
    elif how.mode != b"MIN_COMBINED":
        raise ValueError(f"Dequantize has no mode {messages.text(how.mode)}")
    return (values - first) * step + least
