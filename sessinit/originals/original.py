"""A port's original with its example: choosing its recorder, and checking that its run can prove anything."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Sequence

import numpy as np

from sessinit.backends import libraries
from sessinit.backends.graph import Replaced
from sessinit.core.errors import SessInitError, some
from sessinit.loading import signals
from sessinit.originals import keras_original
from sessinit.originals.graphs.original import GraphOriginal
from sessinit.originals.inputs import Inputs, require_variety
from sessinit.originals.recording import Recording


class Original:
    """A PyTorch module, a Keras model or a graph. `cleanup` closes the files of a graph."""

    def __init__(
        self, original: object, inputs: object, outputs: Sequence[str] | None, cleanup: contextlib.ExitStack
    ) -> None:
        self._recorder: Callable[[Replaced], Recording]
        if libraries.is_torch_module(original):
            from sessinit.originals import torch_original

            self.example = Inputs.of(inputs, _names_of_arguments(original))
            self._recorder = functools.partial(torch_original.record, original, self.example)
        elif libraries.is_layer(original):
            self.example = Inputs.of(inputs)
            self._recorder = functools.partial(keras_original.record, original, self.example)
        else:
            graph = GraphOriginal(original, inputs, outputs, cleanup)
            self.example, self._recorder = graph.example, graph.record
        require_variety(self.example)

    def record(self, replaced: Replaced) -> Recording:
        """Run it, with these values in the place of its own."""
        with signals.postponed():
            try:
                recording = self._recorder(replaced)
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


def _names_of_arguments(module: object) -> tuple[str, ...]:
    forward = getattr(module, "forward", None)
    return tuple(inspect.signature(forward).parameters) if inspect.ismethod(forward) else ()
