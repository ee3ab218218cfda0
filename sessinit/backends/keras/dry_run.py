"""Steps that take their batches and do not train, for winding the data forward."""

import itertools
import re
import sys
from typing import Any

from sessinit.backends import frameworks, libraries
from sessinit.backends.keras import layer_internals
from sessinit.backends.keras.fit_loop import Model, StepFunction
from sessinit.backends.tensorflow import pipelines

_SHAPES_TRACED = 8
_RANDOM_OPS = re.compile(r"(?!Stateless).*(Random|TruncatedNormal|Multinomial|CandidateSampler|SampleDistorted).*")


class DryRun:
    """Takes a step's batches and traces its function, which creates its variables, but does not run it."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._is_keras_3 = layer_internals.is_keras_3(model)
        self._backend = frameworks.name_of(model)
        self._is_eager = self._backend != frameworks.TENSORFLOW or _runs_eagerly(model)
        self._traced: set[tuple[str, str]] = set()
        self._held: list[object] = []
        self.random_operations: set[str] = set()

    def _steps(self) -> int:
        """How many items one call takes from its iterator."""
        trainer = sys.modules.get("keras.src.backend.jax.trainer") if self._backend == frameworks.JAX else None
        if hasattr(trainer, "_build_multi_step_scan"):  # since then, the batches come stacked
            return 1
        steps = self._model.steps_per_execution if self._is_keras_3 else self._model._steps_per_execution.numpy()
        return int(steps)

    def consume(self, job: str, function: StepFunction, iterator: Any) -> None:
        """Take as many batches as the function would. At the end of the data, raise as it would."""
        steps = self._steps()
        batches = list(itertools.islice(iterator, steps))
        if len(batches) < (1 if self._is_keras_3 else steps):
            raise StopIteration
        self._trace(job, function, iterator, batches[0])

    def peek(self, function: StepFunction, iterator: Any) -> None:
        """Trace the training step, and leave the data where it is for `rest_of`."""
        if self._backend == frameworks.TORCH:  # there Keras's loop takes the batches, so none waits for a later step
            self._held = list(iterator)
            self._trace("train", function, iterator, self._held[0])
        elif not self._traced:
            self._held = [next(iterator)] if self._is_keras_3 or self._is_eager else []
            self._trace("train", function, iterator, next(iter(self._held), None))

    def rest_of(self, iterator: Any) -> Any:
        held, self._held = self._held, []
        if self._backend == frameworks.TORCH:
            return iter(list(iterator) or held)
        return itertools.chain(held, iterator) if held else iterator

    def _trace(self, job: str, function: Any, iterator: Any, batch: object) -> None:
        # Keras 3 traces the first batch's shape as a constant and later ones as unknown. The two round differently.
        is_by_shape = self._is_keras_3 and not self._is_eager
        shapes = str([getattr(item, "shape", None) for item in _tensors(batch)]) if is_by_shape else ""
        if (job, shapes) in self._traced or len(self._traced) > _SHAPES_TRACED:
            return
        self._traced.add((job, shapes))
        if self._is_eager:
            self._build_eagerly(job, function, batch)
            return
        import tensorflow as tf

        if self._is_keras_3:
            traced = tf.function(lambda data: function(iter([data])), autograph=False).get_concrete_function(batch)
        else:
            traced = function.get_concrete_function(iterator)
        self.random_operations.update(filter(_RANDOM_OPS.fullmatch, pipelines.operations_in(traced)))

    def _build_eagerly(self, job: str, function: StepFunction, batch: object) -> None:
        if not self._is_keras_3:
            layers = self._model._flatten_layers()
            if any(
                getattr(vars(layer).get("_random_generator"), "_rng_type", "") == "legacy_stateful" for layer in layers
            ):
                self.random_operations.add("Dropout")
        if job != "train" or self._backend == frameworks.JAX:  # whose steps cannot make variables
            return
        if not self._is_keras_3 or not libraries.defined_by_keras(self._model, "train_step"):
            # Only running it makes its variables, and the save overwrites them all.
            function(itertools.repeat(batch, self._steps()))
        elif self._backend == frameworks.TENSORFLOW and self._model._distribute_strategy is None:  # or fit has done it
            self._model._symbolic_build(data_batch=batch)


def _runs_eagerly(model: Model) -> bool:
    import tensorflow as tf

    return bool(model.run_eagerly or tf.config.functions_run_eagerly())


def _tensors(batch: object) -> list[object]:
    import tensorflow as tf

    return list(tf.nest.flatten(batch, expand_composites=True))
