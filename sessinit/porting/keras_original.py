"""Recording a run of a Keras model."""

from collections.abc import Mapping

from sessinit.core.live import Variable
from sessinit.core.stored import Entry
from sessinit.core.value import Value
from sessinit.derived.live_models import of_target
from sessinit.porting.inputs import Inputs
from sessinit.porting.recording import Recording, Use, role_of
from sessinit.porting.running import Runner, activations_in, settings_of
from sessinit.targets.layer_calls import LayerCall

_KNOWN_ROLES = {"weight", "bias", "mean", "variance", "recurrent_kernel", "pointwise_kernel"}


def record(model: object, inputs: Inputs) -> Recording:
    runner = Runner(model, inputs, "original")
    source, entries = of_target(runner.target, model)
    recording = Recording(source, [], [], [])
    owned = runner.variables_by_called_layer()

    def handle(call: LayerCall) -> object:
        given = activations_in(call.arguments)
        groups = _groups(runner.name_of(call.node), owned.get(call.node, []), entries)
        time, settings = len(recording.uses), settings_of(call.layer)
        uses = [Use(name, group, time, False, given, None, settings) for name, group in groups.items()]
        recording.uses += uses
        plain, result = call.before_activation()
        outputs = activations_in(plain)
        recording.activations += [*given, *outputs, *([] if plain is result else activations_in(result))]
        if len(uses) == 1 and outputs and runner.is_leaf(call.node) and call.node not in runner.cells:
            uses[0].output = outputs[0]
        return result

    with runner.watched(handle):
        recording.outputs = runner.run()
    return recording


def _groups(name: str, variables: list[Variable], entries: Mapping[Variable, Entry]) -> dict[str, dict[str, Value]]:
    """A layer's variables as one group if each has a known role of its own, and otherwise one by one."""
    by_role: dict[str, Value] = {role_of(variable.leaf): entries[variable] for variable in variables}
    if variables and len(by_role) == len(variables) and by_role.keys() <= _KNOWN_ROLES:
        return {name: by_role}
    return {variable.shown: {"weight": entries[variable]} for variable in variables}
