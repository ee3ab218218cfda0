"""Notes on the settings that no proof can see, because they matter only in training."""

import math
from collections.abc import Iterator, Sequence

from sessinit.core.errors import some
from sessinit.originals.activations import Activation
from sessinit.originals.recording import Operation, Recording
from sessinit.originals.trace import Trace
from sessinit.porting.decisions import Decision

_SAME_VALUE = 1e-3


def notes(trace: Trace, recording: Recording, decisions: Sequence[Decision]) -> list[str]:
    layers: dict[str, list[str]] = {}
    for difference, name in (*_dropouts(trace, recording), *_momenta(trace, decisions)):
        layers.setdefault(difference, []).append(name)
    return [f"In training, {what}: {some(dict.fromkeys(names), 3)}." for what, names in layers.items()]


def _momenta(trace: Trace, decisions: Sequence[Decision]) -> Iterator[tuple[str, str]]:
    for decision in decisions:
        if use := decision.use:
            layer = trace.layers[decision.number]
            ours, theirs = layer.settings.get("momentum"), use.settings.get("momentum")
            if ours is not None and theirs is not None and "mean" in use.values and not math.isclose(ours, theirs):
                its_own = f" ({use.settings['momentum_as_stated']})" if "momentum_as_stated" in use.settings else ""
                yield f"the model has the momentum {ours:g}, and the original {theirs:g}{its_own}", layer.name


def _dropouts(trace: Trace, recording: Recording) -> Iterator[tuple[str, str]]:
    """Two that are given the same value are counterparts. Of the rest, only the rates can be compared."""
    given = {layer.name: layer.given for layer in trace.layers if layer.settings.get("kind") == "dropout"}
    theirs = [operation for operation in recording.operations if operation.settings.get("dropout")]
    unpaired = {}
    for name, rate in trace.runner.dropout_rates().items():
        other = _given_the_same(given.get(name), theirs)
        if other is None:
            unpaired[name] = rate
            continue
        theirs.remove(other)
        if not math.isclose(rate, other.settings["dropout"]):
            yield f"the model has the dropout rate {rate:g}, and the original {other.settings['dropout']:g}", name
    ours = {round(rate, 6) for rate in unpaired.values()}
    its = {round(operation.settings["dropout"], 6) for operation in theirs}
    for name, rate in unpaired.items():
        if round(rate, 6) not in its:
            yield f"only the model has dropout at the rate {rate:g} here", name
    for operation in theirs:
        if round(operation.settings["dropout"], 6) not in ours:
            yield f"only the original has dropout at the rate {operation.settings['dropout']:g} here", operation.name


def _given_the_same(given: Activation | None, operations: list[Operation]) -> Operation | None:
    for operation in operations:
        is_alike = given and operation.given and given.array.size == operation.given.array.size
        if is_alike and given and operation.given and given.distance(operation.given) < _SAME_VALUE:
            return operation
    return None
