"""Recording a run of a Keras model."""

from collections.abc import Iterator, Mapping

from sessinit.backends.graph import Replaced
from sessinit.backends.keras import layer_calls
from sessinit.backends.keras.layer_calls import LayerCall
from sessinit.conventions.leaf_names import role_of
from sessinit.core import dtypes
from sessinit.core.entries import Entry
from sessinit.core.errors import SessInitError, require
from sessinit.core.live import Layer, Variable
from sessinit.core.value import Value
from sessinit.derived.live_models import of_target
from sessinit.loading.commit import write_values
from sessinit.originals.activations import Padding
from sessinit.originals.inputs import Inputs
from sessinit.originals.recording import Operation, Recording, Use
from sessinit.originals.runner import Runner
from sessinit.originals.trial import Trial

_KNOWN_ROLES = {"weight", "bias", "mean", "variance", "recurrent_kernel", "pointwise_kernel"}


def record(model: object, inputs: Inputs, padding: Padding, replaced: Replaced) -> Recording:
    runner = Runner(model, inputs, padding, "original")
    if dtype := runner.narrow_dtype:
        runner = _in_float32(runner, dtype, inputs)
    source, entries = of_target(runner.target, model)
    recording = Recording(source, padding=padding, replaced=replaced)
    recording.integers = {v.name: entry for v, entry in entries.items() if dtypes.kind(v.dtype) == "int" and v.sizes}
    owned = runner.variables_by_called_layer()

    def handle(call: LayerCall) -> object:
        node, given = call.node, runner.activations_in(call.arguments)
        name, settings = runner.name_of(node), runner.settings_of(node)
        uses = []
        for layer, label, group in _groups(runner, node, owned.get(node, []), entries):
            is_seen = layer is node or layer in runner.cells.get(node, ())
            stated = settings if is_seen else runner.settings_of(layer)
            uses.append(Use(label, group, len(recording.uses), False, given if is_seen else [], None, stated))
        recording.uses += uses
        plain, result = call.before_activation()
        outputs, results = runner.activations_in(plain), runner.activations_in(result)
        if layer_calls.is_traced(call.layer) and uses:
            recording.hidden_in = "a SavedModel"
        if not outputs or not results:
            return result
        if len(uses) == 1 and runner.is_leaf(node) and node not in runner.cells:
            uses[0].output = outputs[0]
        if given and not uses and not node.layers:
            recording.operations.append(Operation(name, settings, given[0], outputs[0]))
        if plain is not result:
            recording.operations.append(Operation(f"the activation of {name}", {}, outputs[0], results[0]))
            recording.inner[f"{name} before its activation"] = outputs[0]
        recording.inner[name] = results[0]
        if given:
            recording.inner[f"the input of {name}"] = given[0]
        return result

    with Trial(runner.target, recording) as trial, runner.watched(handle):
        trial.fill({variable: entry for variable, entry in entries.items() if entry.name in replaced})
        recording.outputs = runner.run()
    called = {operation.name for operation in recording.operations}
    recording.operations += [
        Operation(name, {"kind": "dropout", "dropout": rate})
        for name, rate in runner.dropout_rates().items()
        if name not in called
    ]
    reached = {variable for variables in owned.values() for variable in variables}
    recording.idle = [Use(v.shown, {"weight": entries[v]}, 0, False) for v in entries if v not in reached]
    return recording


def _in_float32(runner: Runner, dtype: str, inputs: Inputs) -> Runner:
    """A twin of the original with its values, since the rounding of 16 bits would be taken for a difference."""
    remedy = "Build it with the dtype float32, and load its weights into that."
    try:
        twin = Runner(layer_calls.float32_twin(runner.model), inputs, runner.padding, "original")
    except Exception as error:
        raise SessInitError(
            f"The original computes in {dtype}, and cannot be rebuilt from its config. {remedy}"
        ) from error
    own, new = runner.target.model.weights(), twin.target.model.weights()
    is_alike = [variable.sizes for variable in own] == [variable.sizes for variable in new]
    require(is_alike and not twin.narrow_dtype, f"The original computes in {dtype}. {remedy}")
    for variable, copy in zip(own, new, strict=True):
        write_values(twin.target.writer, {copy: runner.target.writer.read(variable)})
    twin.target.after_load(new, False)
    return twin


def _groups(
    runner: Runner, node: Layer, variables: list[Variable], entries: Mapping[Variable, Entry]
) -> Iterator[tuple[Layer, str, dict[str, Value]]]:
    """Each layer's variables as one group if each has a known role of its own, and otherwise one by one."""
    owners = {variable: layer for layer in (node, *node.inner_layers()) for variable in layer.own}
    by_layer: dict[Layer, list[Variable]] = {}
    for variable in variables:
        by_layer.setdefault(owners.get(variable, node), []).append(variable)
    for layer, own in by_layer.items():
        by_role: dict[str, Value] = {role_of(variable.leaf): entries[variable] for variable in own}
        if len(by_role) == len(own) and by_role.keys() <= _KNOWN_ROLES:
            yield layer, runner.name_of(node if len(by_layer) == 1 else layer), by_role
        else:
            for variable in own:
                yield node, variable.shown, {"weight": entries[variable]}
