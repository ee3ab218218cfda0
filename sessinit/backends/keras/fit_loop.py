"""Running Keras's own `fit` with its events and its steps in our hands."""

import contextlib
import functools
import inspect
import itertools
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from sessinit.backends import frameworks, libraries, variables
from sessinit.backends.keras import callback_state, layer_internals, nests
from sessinit.backends.keras.callback_state import CallbackList
from sessinit.backends.tensorflow import pipelines
from sessinit.core.errors import SessInitError, require

Model = Any  # of Keras 3 or tf_keras
StepFunction = Callable[[Any], Any]  # takes an iterator, and returns logs
_EVENTS = [
    f"on_{stage}_{edge}"
    for stage in ("train", "epoch", "train_batch", "test", "test_batch")
    for edge in ("begin", "end")
]
_SHAPES_TRACED = 8
_RANDOM_OPS = re.compile(r"(?!Stateless).*(Random|TruncatedNormal|Multinomial|CandidateSampler|SampleDistorted).*")


def arguments_by_name(model: Model, arguments: tuple[object, ...], keywords: Mapping[str, object]) -> dict[str, Any]:
    """The arguments of a call of `fit`, with the epochs filled in. The data is always called x."""
    require(libraries.is_keras(model, "Model"), f"fit takes a Keras model first, not a {type(model).__name__}.")
    if frameworks.name_of(model) == frameworks.TENSORFLOW and model.distribute_strategy._should_use_with_coordinator:
        raise SessInitError("fit cannot save a job under ParameterServerStrategy. Use as_callback() there.")
    if frameworks.name_of(model) == frameworks.JAX:
        variables.take_back_state(model)
        variables.require_held_here(variables.describe(v) for v in model.variables if variables.unwrap(v) is not None)
    signatures = [inspect.signature(vars(cls)["fit"]) for cls in type(model).__mro__ if "fit" in vars(cls)]
    parameters = next(
        signature.parameters
        for signature in signatures
        if not any(each.kind is each.VAR_POSITIONAL for each in signature.parameters.values())
    )
    named = dict(zip(["x", *list(parameters)[2:]], arguments, strict=False))
    if len(named) < len(arguments) or named.keys() & keywords.keys():
        raise TypeError("fit() got too many arguments, or two values for one.")
    defaults = {"epochs": 1, "initial_epoch": 0}
    defaults.update({name: parameters[name].default for name in defaults if name in parameters})
    return {**defaults, **named, **keywords}


def version(model: Model) -> str:
    return str(getattr(libraries.keras_of(model), "__version__", "3" if layer_internals.is_keras_3(model) else "2"))


def given_callbacks(arguments: Mapping[str, Any]) -> list[Any]:
    given: Any = arguments.get("callbacks")
    return list(given.callbacks) if libraries.is_keras(given, "CallbackList") else nests.flatten(given or [])


def has_only_arrays(arguments: Mapping[str, Any]) -> bool:
    """Whether the data has no state that outlasts the call."""
    items = nests.flatten([arguments.get("x"), arguments.get("validation_data")])
    return all(item is None or hasattr(item, "__array__") or isinstance(item, (int, float, str)) for item in items)


def fit(model: Model, arguments: Mapping[str, Any], listener: Any, first: list[object]) -> Any:
    """Call `fit`, with the callbacks in `first` before the user's.

    Each event goes to `listener.handle`, with its name, a function that passes it on to the callbacks, and its own
    arguments. `listener.callbacks` is set to their list.
    """
    keywords = dict(arguments)
    data = [keywords.pop("x")] if "x" in keywords else []
    with contextlib.ExitStack() as undo:

        def take_over(callbacks: CallbackList) -> None:
            listener.callbacks = callbacks
            for event in _EVENTS:
                callbacks.__dict__[event] = functools.partial(listener.handle, event, getattr(callbacks, event))
                undo.callback(callbacks.__dict__.pop, event)

        if libraries.is_keras(given := keywords.get("callbacks"), "CallbackList"):
            require(not first, "With a CallbackList, the model must be built before fit.")
            take_over(given)
        else:
            # Keras makes the list, so that it is the one that a plain fit has.
            finder = libraries.keras_of(model).callbacks.Callback()
            finder.set_params = lambda params: take_over(callback_state.calling_list())
            finder._supports_tf_logs = True
            keywords["callbacks"] = [*first, *given_callbacks(arguments), finder]
        return model.fit(*data, **keywords)


def finish_batch_events(callbacks: CallbackList) -> None:
    """Keras 3 may still be passing on the ends of batches, on other threads."""
    if hasattr(callbacks, "_flush_futures"):
        callbacks._flush_futures()


@contextlib.contextmanager
def replaced(model: Model, job: str, replacement: Callable[[StepFunction, Any], Any]) -> Iterator[None]:
    """A block in which the model's "train" or "test" steps go to `replacement`, with the real function.

    tf_keras picks up its test function before `on_test_begin`, so the block must begin earlier than that.
    """
    name = f"{job}_function"
    getattr(model, f"make_{name}")()
    function = getattr(model, name)
    ours = _as_keras_calls_it(model, job, functools.partial(replacement, _as_step_function(model, job, function)))
    model.__dict__[name] = ours
    try:
        yield
    finally:
        if model.__dict__[name] is ours:
            model.__dict__[name] = function


def train_step(model: Model, iterator: Any) -> Any:
    return _as_step_function(model, "train", model.train_function)(iterator)


def _as_step_function(model: Model, job: str, function: Callable[..., Any]) -> StepFunction:
    """Keras's function takes an iterator on TensorFlow, a list on PyTorch, and the state and an iterator on JAX."""

    def on_jax(iterator: Any) -> Any:
        logs, state = function(_state_of(model, job), iterator)
        _put_state(model, job, state)
        return logs

    ways = {frameworks.JAX: on_jax, frameworks.TORCH: lambda iterator: function(list(iterator))}
    return ways.get(frameworks.name_of(model), function)


def _as_keras_calls_it(model: Model, job: str, function: StepFunction) -> Callable[..., Any]:
    def on_jax(state: Any, iterator: Any) -> Any:
        _put_state(model, job, state)
        logs, state = function(iterator), _state_of(model, job)
        for variable in nests.flatten(_groups(model, job)):
            variable._value = None  # as Keras leaves them, since the next step uses the arrays up
        model._jax_state_synced = False
        return logs, state

    ways: dict[str, Callable[..., Any]] = {
        frameworks.JAX: on_jax,
        frameworks.TORCH: lambda batches: function(batch for batch in batches),
    }
    return ways.get(frameworks.name_of(model), function)


def _groups(model: Model, job: str) -> list[list[Any]]:
    """The variables behind the state of a step on JAX."""
    slots = [model.optimizer.variables] if job == "train" else []
    return [model.trainable_variables, model.non_trainable_variables, *slots, model.metrics_variables]


def _state_of(model: Model, job: str) -> tuple[list[Any], ...]:
    return tuple([variable.value for variable in group] for group in _groups(model, job))


def _put_state(model: Model, job: str, state: Any) -> None:
    for group, values in zip(_groups(model, job), state, strict=True):
        for variable, value in zip(group, values, strict=True):
            variable._direct_assign(value)
    model._jax_state_synced = True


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


def sources_of_chance(model: Model, arguments: Mapping[str, Any]) -> list[str]:
    """What may draw other random numbers after a restart, apart from the training step."""
    causes = []
    data = arguments.get("x")
    settings = vars(data) if libraries.is_keras(data, "PyDataset") else {f"_{k}": v for k, v in arguments.items()}
    if settings.get("_use_multiprocessing") or settings.get("_workers", 1) > 1 or getattr(data, "num_workers", 0):
        causes.append("the data loader has worker processes or threads, whose random draws no save can hold")
    if frameworks.name_of(model) != frameworks.TENSORFLOW:
        if libraries.is_tensorflow(data, "DatasetV2") and pipelines.is_shuffled_without_seed(data):
            causes.append("the dataset is shuffled without a seed")
        if any(_is_on_accelerator(variable.value) for variable in model.weights):
            causes.append("some operations on accelerators are nondeterministic")
    elif _has_nondeterministic_gpu():
        causes.append("some GPU operations are nondeterministic without tf.config.experimental.enable_op_determinism()")
    return causes


def _has_nondeterministic_gpu() -> bool:
    import tensorflow as tf
    from tensorflow.python.framework.config import is_op_determinism_enabled

    return bool(tf.config.get_visible_devices("GPU")) and not is_op_determinism_enabled()


def _is_on_accelerator(value: Any) -> bool:
    return not value.is_cpu if hasattr(value, "is_cpu") else any(each.platform != "cpu" for each in value.devices())
