"""Recording a run of a Keras model."""

from collections.abc import Iterator, Mapping

from sessinit.backends.graph import Replaced
from sessinit.backends.keras import layer_calls
from sessinit.conventions.leaf_names import role_of
from sessinit.core import dtypes
from sessinit.core.entries import Entry
from sessinit.core.errors import SessInitError, require
from sessinit.core.live import Layer, Variable
from sessinit.core.value import Value
from sessinit.derived.live_models import of_target
from sessinit.loading.commit import write_values
from sessinit.originals.inputs import Inputs, padding_of
from sessinit.originals.recording import Operation, Recording, Use
from sessinit.originals.runner import Runner
from sessinit.originals.trace import LayerTrace, Trace
from sessinit.originals.trial import Trial

_KNOWN_ROLES = {"weight", "bias", "mean", "variance", "recurrent_kernel", "pointwise_kernel"}


def record(model: object, inputs: Inputs, replaced: Replaced) -> Recording:
    runner = Runner(model, inputs, padding_of(inputs), "original")
    if dtype := runner.narrow_dtype:
        runner = _in_float32(runner, dtype, inputs)
    source, entries = of_target(runner.target, model)
    recording = Recording(source, padding=runner.padding, replaced=replaced)
    recording.integers = {v.name: entry for v, entry in entries.items() if dtypes.kind(v.dtype) == "int" and v.sizes}
    with Trial(runner.target, recording) as trial:
        trial.fill({variable: entry for variable, entry in entries.items() if entry.name in replaced})
        trace = Trace(runner)
        recording.outputs, owned = trace.outputs, trace.variables_by_layer()
        for layer in trace.layers:
            _add_uses(layer, owned.get(layer.call.node, []), entries, recording)
        for layer in sorted(trace.layers, key=lambda layer: (layer.end, -layer.index)):  # as they returned
            _add_values(layer, layer.call.node in owned, recording)
    called = {operation.name for operation in recording.operations}
    recording.dropouts = [(name, rate) for name, rate in runner.dropout_rates().items() if name not in called]
    reached = {variable for variables in owned.values() for variable in variables}
    recording.idle = [Use(v.shown, {"weight": entries[v]}, 0, False) for v in entries if v not in reached]
    return recording


def _add_uses(
    layer: LayerTrace, variables: list[Variable], entries: Mapping[Variable, Entry], recording: Recording
) -> None:
    runner, node = layer.runner, layer.call.node
    groups = list(_groups(runner, node, variables, entries))
    is_plain = len(groups) == 1 and runner.is_leaf(node) and node not in runner.cells
    for owner, name, values in groups:
        is_called = owner is node or owner in runner.cells.get(node, ())
        inputs, output = layer.inputs if is_called else [], layer.plain if is_plain else None
        settings = runner.settings_of(node if is_called else owner)
        recording.uses.append(Use(name, values, len(recording.uses), False, inputs, output, settings))
    if groups and layer_calls.is_traced(layer.call.layer):
        recording.hidden_in = "a SavedModel"


def _add_values(layer: LayerTrace, has_weights: bool, recording: Recording) -> None:
    """The call's steps without weights, and its values that can stand in for an output."""
    name, node = layer.name, layer.call.node
    if not layer.plain or not layer.output:
        return
    if layer.given and not has_weights and not node.layers:
        recording.operations.append(Operation(name, layer.runner.settings_of(node), layer.given, layer.plain))
    if layer.activates:
        bounds = {side: bound for side, bound in layer.settings.items() if side in ("floor", "ceiling")}
        recording.operations.append(Operation(f"the activation of {name}", bounds, layer.plain, layer.output))
        recording.inner[f"{name} before its activation"] = layer.plain
    recording.inner[name] = layer.output
    if layer.given:
        recording.inner[f"the input of {name}"] = layer.given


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
