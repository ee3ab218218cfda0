"""Choosing the recorder for an original, and checking that its run can prove anything."""

import contextlib
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from sessinit.backends import libraries
from sessinit.core.errors import SessInitError, some
from sessinit.loading import signals
from sessinit.originals import keras_original, torch_original
from sessinit.originals.activations import Padding
from sessinit.originals.graphs.original import GraphOriginal
from sessinit.originals.inputs import Inputs, padding_of, require_variety
from sessinit.originals.recording import Recording, Replaced

Recorder = Callable[[Any, Inputs, Padding, Replaced], Recording]

# A test for each kind of original, and what records it.
RECORDERS: list[tuple[Callable[[object], bool], Recorder]] = [
    (libraries.is_torch_module, torch_original.record),
    (libraries.is_layer, keras_original.record),
    (lambda original: isinstance(original, GraphOriginal), GraphOriginal.record),
]


def opened(
    original: object, inputs: object, outputs: Sequence[str] | None, cleanup: contextlib.ExitStack
) -> tuple[object, Inputs]:
    """The original as its recorder takes it, and the inputs with the names that it has for them."""
    if not libraries.is_torch_module(original) and not libraries.is_layer(original):
        graph = GraphOriginal(original, inputs, outputs, cleanup)
        return graph, graph.example
    forward = getattr(original, "forward", None)
    names = tuple(inspect.signature(forward).parameters) if inspect.ismethod(forward) else ()
    return original, Inputs.of(inputs, names)


def record(original: object, example: Inputs, replaced: Replaced | None = None) -> Recording:
    require_variety(example)
    recorder = next(recorder for recognises, recorder in RECORDERS if recognises(original))
    with signals.postponed():
        try:
            recording = recorder(original, example, padding_of(example), replaced or {})
        except SessInitError:
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {error!s:.600}"
            raise SessInitError(f"The original cannot run on the example: {cause}") from error
    arrays = [output.array for output in recording.outputs.tensors.values()]
    if not arrays:
        returned = some(recording.outputs.others.values()) or "nothing"
        raise SessInitError(f"The original returns {returned}. Wrap it so that it returns tensors of numbers.")
    if all(np.isnan(array).any() or not np.isfinite(array).any() for array in arrays):
        raise SessInitError("The example is too poor to prove anything: the original's outputs hold NaN.")
    if not any(array.any() and (array.size == 1 or array.min() < array.max()) for array in arrays):
        raise SessInitError("The example is too poor to prove anything: the original's outputs do not vary.")
    return recording
