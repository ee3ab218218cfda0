"""Notes on the settings that no proof can see, because they matter only in training."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from sessinit.core.errors import some
from sessinit.originals.activations import Activation
from sessinit.originals.recording import Recording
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


class _Dropout(NamedTuple):
    name: str
    rate: float
    given: Activation | None

    def shares_its_input(self, other: "_Dropout") -> bool:
        if not self.given or not other.given or self.given.array.size != other.given.array.size:
            return False
        return self.given.distance(other.given) < _SAME_VALUE


def _dropouts(trace: Trace, recording: Recording) -> Iterator[tuple[str, str]]:
    """Two that are given the same value are counterparts. Of the rest, only the rates can be compared."""
    given = {layer.name: layer.given for layer in trace.layers if layer.settings.get("kind") == "dropout"}
    theirs = [_Dropout(op.name, rate, op.given) for op in recording.operations if (rate := op.settings.get("dropout"))]
    theirs += [_Dropout(name, rate, None) for name, rate in recording.dropouts]
    unpaired = []
    for name, rate in trace.runner.dropout_rates().items():
        own = _Dropout(name, rate, given.get(name))
        other = next(filter(own.shares_its_input, theirs), None)
        if other is None:
            unpaired.append(own)
            continue
        theirs.remove(other)
        if not math.isclose(rate, other.rate):
            yield f"the model has the dropout rate {rate:g}, and the original {other.rate:g}", name
    for side, dropouts, others in (("model", unpaired, theirs), ("original", theirs, unpaired)):
        rates = {round(other.rate, 6) for other in others}
        for name, rate, _ in dropouts:
            if round(rate, 6) not in rates:
                yield f"only the {side} has dropout at the rate {rate:g} here", name
