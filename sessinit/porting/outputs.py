"""Which of the original's values each output of the model must equal: by key or position, or as `outputs=` says."""

import itertools
import math
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from sessinit.core.errors import SessInitError, some
from sessinit.core.live import Layer
from sessinit.core.value import known_shape
from sessinit.originals.activations import LOOSE, Activation, fits, output_error
from sessinit.originals.inputs import plain_key
from sessinit.originals.recording import Outputs, Recording, Use, is_table
from sessinit.originals.runner import Runner
from sessinit.originals.trace import Trace
from sessinit.report.comparison import OutputError

_STAND_IN = "a value within the original stands in for its outputs"


class Check(NamedTuple):
    """One output of the model, and what it was compared with."""

    key: str
    name: str  # as shown
    ours: Activation | None
    counterpart: str | None = None
    theirs: Activation | None = None
    error: float | None = None
    remark: str = ""
    is_excused: bool = False

    def sentence(self) -> str:
        if self.error is None:
            return f"The model's output '{self.name}' is not compared: {self.remark}."
        remark = f"; {self.remark}" if self.remark else ""
        return f"The model's output '{self.name}' is within {self.error:.1e} of '{self.counterpart}'{remark}."


def largest_error(checks: Sequence[Check]) -> float:
    """It is infinite if an output is neither compared nor excused."""
    errors = (math.inf if check.error is None else check.error for check in checks if not check.is_excused)
    return max(errors, default=0)


def are_permuted(checks: Sequence[Check]) -> bool:
    """Whether each output has the values of one of the counterparts, if not of its own."""
    theirs = [check.theirs for check in checks if check.theirs]
    return all(any(check.ours.distance(other) < LOOSE for other in theirs) for check in checks if check.ours)


class OutputMatcher:
    def __init__(self, runner: Runner, recording: Recording, stated: Sequence[str] | None) -> None:
        self._runner, self._recording, self._stated = runner, recording, stated
        self._theirs = recording.outputs.tensors

    def check(self, outputs: Outputs, excused: Collection[str] = ()) -> list[Check]:
        """`excused`: the keys of those that depend on ignored variables."""
        ours = {key: self._without_added_tokens(output) for key, output in outputs.tensors.items()}
        names = self._names(outputs)
        found = self._as_stated(list(ours)) if self._stated else self._by_key_or_position(ours, names, outputs.has_keys)
        left = [key for key in self._theirs if key not in found.values()]
        # A backbone has none of the original's outputs. Other models may have inner values beside all of them.
        may_stand_in = not found or len(left) <= len(set(excused) - found.keys())
        checks = []
        for key, output in ours.items():
            check = Check(key, names[key], output)
            if key in excused:
                check = check._replace(remark="it depends on ignored variables", is_excused=True)
            elif key in found:
                is_cut = output is not outputs.tensors[key]
                check = self._compared(check, found[key], "the added tokens are left out" if is_cut else "")
            elif alike := [other for other in left if fits(output, self._theirs[other])]:
                remark = f"neither key nor position says whether it is the original's {' or '.join(map(repr, alike))}"
                check = check._replace(remark=remark)
            else:
                check = self._with_an_inner_value(check, left, may_stand_in)
            checks.append(check)
        checks += [Check(key, key, None, remark=f"it is a {kind}") for key, kind in outputs.others.items()]
        return checks or [Check("", "", None, remark="the model returns no tensor")]

    def paired_by_position(self, outputs: Outputs) -> set[str]:
        """The keys of the model's outputs for which only their order says which of several they must equal."""
        if self._stated or len(self._theirs) < 2:
            return set()
        return outputs.tensors.keys() - self._by_key(self._names(outputs), outputs.has_keys).keys()

    def likely_heads(self, trace: Trace) -> dict[Layer, set[Use]]:
        """For a layer that gives an output, the uses that lead to its counterpart. Many heads have too many orders."""
        if len(self._theirs) < 3:
            return {}
        found = {}
        for check in self.check(trace.outputs):
            if check.ours and check.theirs:
                values = [check.theirs, *(o.given for o in self._recording.operations if o.output is check.theirs)]
                uses = {use for use in self._recording.uses if any(value.matches(use.output) for value in values)}
                for layer in trace.layers:
                    if layer.variables and layer.output and np.array_equal(layer.output.array, check.ours.array):
                        found[layer.call.node] = uses
        return found

    def records(self, checks: Sequence[Check]) -> tuple[OutputError, ...]:
        """The checks, and then the original's outputs that none of them used."""
        used = {check.counterpart for check in checks}
        extra = {key: "the model has no such output" for key in self._theirs if key not in used}
        extra |= {key: f"it is a {kind}" for key, kind in self._recording.outputs.others.items()}
        return (
            *(OutputError(check.name, check.counterpart, check.error, check.remark) for check in checks),
            *(OutputError(None, key, None, remark) for key, remark in extra.items()),
        )

    def _names(self, outputs: Outputs) -> dict[str, str]:
        """A Functional model's outputs without keys are known by their layers."""
        layers = self._runner.output_names
        is_named = not outputs.has_keys and len(layers) == len(outputs.tensors)
        return dict(zip(outputs.tensors, layers if is_named else outputs.tensors, strict=True))

    def _value(self, name: str) -> Activation:
        return self._theirs.get(name) or self._recording.inner[name]

    def _as_stated(self, keys: list[str]) -> dict[str, str]:
        assert self._stated
        if len(self._stated) != len(keys):
            raise SessInitError(f"outputs= has {len(self._stated)} names, and the model has the outputs {some(keys)}.")
        by_position = {str(position): key for position, key in enumerate(self._theirs)}
        names = [
            name if name in self._theirs or name in self._recording.inner else by_position.get(name, name)
            for name in self._stated
        ]
        if unknown := [name for name in names if name not in self._theirs and name not in self._recording.inner]:
            modules = [name for name in reversed(self._recording.inner) if " " not in name]
            raise SessInitError(
                f"outputs= names {some(map(repr, unknown))}, which the original does not compute. "
                f"Its outputs are {some(self._theirs, 8)}, and its last modules {some(modules, 8) or 'unknown'}."
            )
        return dict(zip(keys, names, strict=True))

    def _by_key_or_position(self, ours: dict[str, Activation], names: dict[str, str], has_keys: bool) -> dict[str, str]:
        found = self._by_key(names, has_keys)
        mine = [key for key in ours if key not in found]
        left = [key for key in self._theirs if key not in found.values()]
        alike = {key: [other for other in left if fits(ours[key], self._theirs[other])] for key in mine}
        if has_keys and self._recording.outputs.has_keys:
            return found | _by_shape(alike)
        if len(mine) == len(left):
            return found | {key: other for key, other in zip(mine, left, strict=True) if other in alike[key]}
        return _without_doubtful(found | _in_order(alike, left), alike, list(ours), list(self._theirs))

    def _by_key(self, names: dict[str, str], has_keys: bool) -> dict[str, str]:
        keys: dict[str, str] = {}
        if self._recording.outputs.has_keys:
            keys = {plain_key(key): key for key in self._theirs}
        elif has_keys or len(names) < len(self._theirs):  # positions say little, so a module's name serves as the key
            for module, value in self._recording.inner.items():
                for key, output in self._theirs.items():
                    if value.array.shape == output.array.shape and value.matches(output):
                        keys[plain_key(module.rpartition(".")[2])] = key
        return {key: keys.pop(plain_key(name)) for key, name in names.items() if plain_key(name) in keys}

    def _compared(self, check: Check, counterpart: str, remark: str) -> Check:
        assert check.ours
        theirs = self._value(counterpart)
        error = output_error(check.ours.array, theirs.array)
        if error is None:
            remark = f"it has the shape {check.ours.array.shape}, and '{counterpart}' has {theirs.array.shape}"
            return check._replace(counterpart=counterpart, remark=remark)
        return check._replace(counterpart=counterpart, theirs=theirs, error=error, remark=remark)

    def _with_an_inner_value(self, check: Check, left: list[str], may_stand_in: bool) -> Check:
        ours = check.ours
        assert ours
        near = [
            name for name, value in self._recording.inner.items() if fits(ours, value) and ours.distance(value) < LOOSE
        ]
        if may_stand_in and near:
            return min((self._compared(check, name, _STAND_IN) for name in near), key=lambda each: each.error or 0)
        shapes = some(f"'{key}' has {self._theirs[key].array.shape}" for key in left)
        theirs = f"the original's {shapes}" if left else "the original has no further output"
        return check._replace(remark=f"it has the shape {ours.array.shape}, and {theirs}")

    def _without_added_tokens(self, output: Activation) -> Activation:
        """A head that is tied to a grown table has more logits than the original's."""
        shape = output.array.shape
        tables = [v.sizes for v in self._runner.target.model.weights() if is_table(v) and v.sizes[:1] == shape[-1:]]
        for use in self._recording.uses:
            if tables and use.is_table and "weight" in use.values:
                rows, *width = known_shape(use.values["weight"])
                has_logits = any(theirs.array.shape == (*shape[:-1], rows) for theirs in self._theirs.values())
                if has_logits and rows < shape[-1] and (shape[-1], *width) in tables:
                    return Activation(output.array[..., :rows])
        return output


# `alike`: for each of the model's outputs that no key has paired, those of the original that have its shape.


def _by_shape(alike: dict[str, list[str]]) -> dict[str, str]:
    """The order of a dict says nothing, but a shape that only one output on each side has does."""
    wanted = Counter(other for others in alike.values() for other in others)
    return {key: others[0] for key, others in alike.items() if len(others) == 1 and wanted[others[0]] == 1}


def _in_order(alike: dict[str, list[str]], left: list[str]) -> dict[str, str]:
    """One side leaves some outputs out, and the rest keep their order."""
    found = {}
    for key, others in alike.items():
        if other := next((other for other in left if other in others), None):
            found[key], left = other, left[left.index(other) + 1 :]
    return found


def _without_doubtful(
    found: dict[str, str], alike: dict[str, list[str]], ours: list[str], theirs: list[str]
) -> dict[str, str]:
    """If an unpaired output of the same shape follows a counterpart, either of the two may be the one left out."""
    unused, doubtful = set(theirs) - set(found.values()), set()
    for key, following in itertools.pairwise(key for key in ours if key in found):
        between = theirs[theirs.index(found[key]) + 1 : theirs.index(found[following])]
        if unused.intersection(between, alike.get(key, ())):
            doubtful.add(key)
    return {key: other for key, other in found.items() if key not in doubtful}
