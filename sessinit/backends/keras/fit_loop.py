"""Calling Keras's own `fit`, and intercepting its callbacks' events and its steps."""

import contextlib
import functools
import inspect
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

    if frameworks.name_of(model) == frameworks.TORCH:
        return lambda iterator: function(list(iterator))
    return on_jax if frameworks.name_of(model) == frameworks.JAX else function


def _as_keras_calls_it(model: Model, job: str, function: StepFunction) -> Callable[..., Any]:
    def on_jax(state: Any, iterator: Any) -> Any:
        _put_state(model, job, state)
        logs, state = function(iterator), _state_of(model, job)
        for variable in nests.flatten(_groups(model, job)):
            variable._value = None  # as Keras leaves them, since the next step uses the arrays up
        model._jax_state_synced = False
        return logs, state

    if frameworks.name_of(model) == frameworks.TORCH:
        return lambda batches: function(batch for batch in batches)
    return on_jax if frameworks.name_of(model) == frameworks.JAX else function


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
