"""Opening a file, a loaded SavedModel or a session as an original."""

import contextlib
import os
import re
from collections.abc import Sequence

import numpy as np

from sessinit.backends import libraries
from sessinit.backends.graph import Graph, GraphRun, Op, Replaced
from sessinit.backends.onnx_graph import OnnxGraph
from sessinit.core import dtypes, roles, urls
from sessinit.core.entries import Entry
from sessinit.core.errors import file_error
from sessinit.derived.live_models import LiveModel
from sessinit.originals.graphs import recorder
from sessinit.originals.graphs.endpoints import EndpointChooser
from sessinit.originals.inputs import Inputs, padding_of
from sessinit.originals.recording import Recording
from sessinit.sources import files, registry
from sessinit.sources.locate import locate
from sessinit.sources.source import Source, parsing
from sessinit.sources.tensorflow.constants import UNLISTED
from sessinit.transforms.regroup import reshaped, size_of

_WITH_GRAPH = ("ONNX", "frozen GraphDef", *registry.TENSORFLOW_CHECKPOINTS)


class GraphOriginal:
    """A graph with its example. `cleanup` closes its source."""

    def __init__(
        self, original: object, inputs: object, outputs: Sequence[str] | None, cleanup: contextlib.ExitStack
    ) -> None:
        self._graph, shown = _open(original, cleanup)
        self.source = self._graph.source
        with parsing(self.source.path, "the graph"):
            self._endpoints = EndpointChooser(self._graph, shown, outputs).endpoints(inputs)

    @property
    def example(self) -> Inputs:
        """What a model would take of it: the arrays, without a dropout rate or a flag."""
        feeds, keys, _ = self._endpoints
        named = {re.sub(r"^serving_default_|:0$", "", keys[name]): array for name, array in feeds.items() if array.ndim}
        return Inputs(tuple(named.values()), {}, tuple(named)) if len(named) == 1 else Inputs((), dict(named))

    def record(self, replaced: Replaced) -> Recording:
        feeds, _, outputs = self._endpoints
        run = self._graph.run(feeds, list(outputs.values()), replaced)
        _avoid_unlisted(run, self.source)
        parameters = {entry for value in run.stored.values() for entry in value.entries}
        for entry in self.source.weights():
            if entry not in parameters and (not entry.shape or dtypes.kind(entry.dtype) != "float"):
                entry.role = roles.STATE  # an epsilon, a size or a padding, which no model is expected to have
        return recorder.record(
            run, outputs, Recording(self.source, padding=padding_of(self.example), replaced=replaced)
        )


def _open(original: object, cleanup: contextlib.ExitStack) -> tuple[Graph, str]:
    """The graph, and how a call would name it. TensorFlow is imported only for a graph of its own."""
    if not isinstance(original, (str, os.PathLike)):
        from sessinit.backends.tensorflow import graph_opening

        if libraries.is_tensorflow(original, "Trackable"):
            return graph_opening.of_loaded(original, cleanup), "loaded"
        return graph_opening.of_session(original, lambda: cleanup.enter_context(LiveModel(original).open())), "session"
    location, shown = locate(original), repr(urls.redacted(files.as_path(original)))
    if location.format not in _WITH_GRAPH:
        raise file_error(
            location.shown or location.path,
            f"a file of the format {location.format} holds no graph that could be run",
            "Load it into its own model and pass that, or use SmartInit.",
        )
    source = cleanup.enter_context(location.open())
    with parsing(source.path, "the graph"):
        if location.format == "ONNX":
            return OnnxGraph(source, location.path), shown
        from sessinit.backends.tensorflow import graph_opening

        return graph_opening.of_file(source, location.path), shown


def _avoid_unlisted(run: GraphRun, source: Source) -> None:
    """Drop the graph's constants that are neutral or copy a variable, so that a replay needs only the checkpoint."""
    neutral = _neutral_numbers(run)
    used = {entry for value in run.stored.values() for entry in value.entries}
    for tensor, value in list(run.stored.items()):
        if not isinstance(value, Entry) or not value.name.startswith(UNLISTED):
            continue
        array = source.read(value.name)
        if tensor in neutral and (array == neutral[tensor]).all():
            del run.stored[tensor]
            run.arrays[tensor] = array
        elif (variable := _copied_variable(array, source)) and variable not in used:
            run.stored[tensor] = reshaped(variable, array.shape)


def _neutral_numbers(run: GraphRun) -> dict[str, int]:
    """A fused batch norm that has no scale is given ones for it, and one that has no offset zeros."""
    origins = run.origins()
    norms = (node for node in run.nodes if node.op is Op.NORM and node.settings.get("norm") == "batch")
    return {origins.get(t, t): number for node in norms for t, number in zip(node.inputs[1:], (1, 0), strict=False)}


def _copied_variable(array: np.ndarray, source: Source) -> Entry | None:
    """Keras's Normalization computes with copies of its variables. Zeros and ones could be equal by chance."""
    if source.format != registry.SAVED_MODEL or np.isin(array, (0, 1)).all():
        return None
    alike = (entry for entry in source.weights() if entry.shape and size_of(entry) == array.size)
    equal = [entry for entry in alike if np.array_equal(source.read(entry.name).ravel(), array.ravel())]
    return equal[0] if len(equal) == 1 else None
