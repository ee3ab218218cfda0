"""Which tensors of a graph are fed and which are its outputs, from what the user has said and the graph declares."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from sessinit.backends.graph import Graph, SignatureDef
from sessinit.core.errors import SessInitError, file_error, some
from sessinit.sources.python.in_memory import as_array

_DEFAULT_SIGNATURES = ("serving_default", "default")
_MOST_LISTED = 8


class Endpoints(NamedTuple):
    feeds: dict[str, np.ndarray]  # by tensor
    keys: dict[str, str]  # what the user or the signature calls each of those
    outputs: dict[str, str]  # the tensors, by their keys


class EndpointChooser:
    def __init__(self, graph: Graph, shown: str, stated: Sequence[str] | None) -> None:
        """`shown`: the original as it would be written in a call. `stated`: the user's `outputs=`."""
        self._graph, self._shown, self._stated = graph, shown, stated
        self._keys: dict[str, str] = {}
        self._signature = self._chosen_signature()
        self._keys = {tensor: key for key, tensor in self._signature.inputs.items()}

    def _chosen_signature(self) -> SignatureDef:
        signatures, stated = self._graph.signatures, self._stated or ()
        having = [name for name, each in signatures.items() if stated and each.outputs.keys() >= set(stated)]
        names = having or list(signatures)
        names = [name for name in _DEFAULT_SIGNATURES if name in names] or names
        if len(names) > 1 and not stated:
            listed = (f"{name} gives {self._listed(signatures[name].outputs)}" for name in names)
            first = signatures[names[0]]
            call = self._call(first.inputs, list(first.outputs))
            cause = f"it has several signatures: {'; '.join(listed)}"
            raise file_error(self._graph.source.path, cause, f"Choose one by its outputs, as in {call}")
        return signatures[names[0]] if having or len(names) == 1 else SignatureDef({}, {})

    def endpoints(self, inputs: object) -> Endpoints:
        graph, outputs = self._graph, self._outputs(inputs)
        tensors = list(outputs.values())
        if isinstance(inputs, Mapping):
            given = {self._fed_tensor(str(key), outputs): value for key, value in inputs.items()}
            self._keys.update(zip(given, map(str, inputs), strict=False))
            if lacking := graph.inputs_of(tensors, given):
                raise self._unclear(f"its outputs also need {self._listed(self._by_key(lacking))}", outputs, given)
        else:
            values = inputs if isinstance(inputs, tuple) else (inputs,)
            needed, declared = graph.inputs_of(tensors, ()), list(self._signature.inputs.values())
            if len(values) == len(declared) and not graph.inputs_of(tensors, declared):
                needed = declared
            if len(needed) != len(values):
                raise self._unclear(
                    f"its outputs need {len(needed)} inputs, and the example has {len(values)}", outputs
                )
            needed.sort(key=lambda tensor: declared.index(tensor) if tensor in declared else len(declared))
            given = dict(zip(needed, values, strict=True))
        feeds = {tensor: self._as_declared(tensor, value, outputs) for tensor, value in given.items()}
        return Endpoints(feeds, {tensor: self._keys.get(tensor, tensor) for tensor in feeds}, outputs)

    def _outputs(self, inputs: object) -> dict[str, str]:
        declared = self._signature.outputs
        if self._stated:
            known = {**{str(position): tensor for position, tensor in enumerate(declared.values())}, **declared}
            found = {name: declared.get(name) or self._graph.find(name) or known.get(name, "") for name in self._stated}
            if unknown := [repr(name) for name, tensor in found.items() if not tensor]:
                raise self._unclear(f"outputs= names {some(unknown)}, which it does not compute", {})
            return found
        if declared:
            return declared
        likely = self._graph.likely_outputs()
        if len(likely) > 1:
            likely = [tensor for tensor in likely if self._suffices(inputs, tensor)]
        if len(likely) != 1:
            raise self._unclear("it does not say which tensor is its output", {})
        return self._by_key(likely)

    def _suffices(self, inputs: object, output: str) -> bool:
        """Whether the example has just what this output needs. A loss, for one, also needs labels."""
        if isinstance(inputs, Mapping):
            return not self._graph.inputs_of([output], [self._fed_tensor(str(key), {}) for key in inputs])
        return len(self._graph.inputs_of([output], ())) == (len(inputs) if isinstance(inputs, tuple) else 1)

    def _fed_tensor(self, key: str, outputs: Mapping[str, str]) -> str:
        tensor = self._signature.inputs.get(key) or self._graph.find(key)
        if tensor is None:
            raise self._unclear(f"the example names {key!r}, which is none of its tensors", outputs)
        return tensor

    def _as_declared(self, tensor: str, value: object, outputs: Mapping[str, str]) -> np.ndarray:
        array, (shape, dtype) = as_array(value), self._graph.spec(tensor)
        path, key = self._graph.source.path, self._keys.get(tensor, tensor)
        if dtype is not None and dtype.hasobject and array.dtype.kind in "fiub":
            parsed = self._graph.parsed_from(tensor, list(outputs.values()))
            call = self._call(
                [*parsed, *self._by_key(self._graph.inputs_of(list(outputs.values()), parsed))], list(outputs)
            )
            cause = f"{key!r} takes strings, and the example has numbers"
            raise file_error(path, cause, f"Feed the numbers that the graph makes of them, as in {call}")
        if shape is not None:
            differing = [
                axis for axis, (a, b) in enumerate(zip(shape, array.shape, strict=False)) if a not in (b, None)
            ]
            if differing == [0] and len(shape) == array.ndim:
                cause = f"{key!r} has a fixed batch size of {shape[0]}, and the example has {len(array)}"
                raise file_error(path, cause, f"Pass an example of the shape {(shape[0], *array.shape[1:])}.")
            if differing or len(shape) != array.ndim:
                cause = f"{key!r} has the shape {shape}, and the example has {array.shape}"
                raise file_error(path, cause, "Pass it as the graph takes it, and the model's own as model_inputs=.")
        if dtype is None:
            return array
        if dtype.kind in "iub" and not np.array_equal(array.astype(dtype), array):
            raise file_error(path, f"{key!r} takes {dtype}, which cannot hold the example's values", "Convert them.")
        return array.astype(dtype)

    def _by_key(self, tensors: Collection[str]) -> dict[str, str]:
        return {self._keys.get(tensor, tensor): tensor for tensor in tensors}

    def _listed(self, tensors: Mapping[str, str]) -> str:
        def described(key: str) -> str:
            shape = self._graph.spec(tensors[key]).shape
            return f"{key!r} {'of unknown shape' if shape is None else shape}"

        shown = [described(key) for key in list(tensors)[:_MOST_LISTED]]
        return some([*shown, *list(tensors)[_MOST_LISTED:]], _MOST_LISTED) or "none"

    def _call(self, inputs: Collection[str], outputs: Sequence[str]) -> str:
        example = "{" + ", ".join(f"{key!r}: ..." for key in inputs) + "}"
        return f"PortFrom({self._shown}, {example}, outputs={outputs[0] if len(outputs) == 1 else list(outputs)!r})"

    def _unclear(self, cause: str, outputs: Mapping[str, str], fed: Collection[str] = ()) -> SessInitError:
        graph = self._graph
        candidates = dict(outputs or self._signature.outputs)
        if not outputs:
            candidates.update(
                {tensor: tensor for tensor in graph.likely_outputs() if tensor not in candidates.values()}
            )
        if not candidates:
            return file_error(graph.source.path, f"{cause}, and it computes nothing from an input", "Use SmartInit.")
        chosen = list(outputs) or list(candidates)[:1]
        inputs = self._by_key([*fed, *graph.inputs_of(list(candidates.values()), fed)])
        needed = self._by_key([*fed, *graph.inputs_of([candidates[key] for key in chosen], fed)])
        return file_error(
            graph.source.path,
            f"{cause}. Its inputs are {self._listed(inputs)}, and its likely outputs {self._listed(candidates)}",
            f"Name them, as in {self._call(needed, chosen)}",
        )
