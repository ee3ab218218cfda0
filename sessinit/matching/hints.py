"""Options that would mend a load. Each is tried against the planner before it is offered, and none is applied."""

import json
import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

from sessinit.core import roles
from sessinit.core.hint import Hint
from sessinit.core.live import Model, Variable
from sessinit.core.stored import KERAS_GROUPS
from sessinit.matching import rule_inference
from sessinit.matching.plan import Context, Plan
from sessinit.matching.planner import match
from sessinit.transforms import torch_layout
from sessinit.transforms.steps import transpose


def suggest(plan: Plan, model: Model, missing: Collection[Variable]) -> list[Hint]:
    """`missing`: the weights that nothing in the whole chain fills."""
    advisor = _Advisor(plan, model, set(missing))
    return [*advisor.for_names(), *advisor.for_shapes(), *advisor.for_averages()]


def _code(value: Any) -> str:
    """Python source for an option's value."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_code(key)}: {_code(item)}" for key, item in value.items()) + "}"
    if isinstance(value, tuple):
        return _code(value[0]) if len(value) == 1 else "[" + ", ".join(map(_code, value)) + "]"
    if not isinstance(value, str):
        return repr(value)
    if not value.isprintable():
        return ascii(value)
    raw = "\\" in value and '"' not in value and not value.endswith("\\")
    return f'r"{value}"' if raw else json.dumps(value, ensure_ascii=False)


def _hint(changes: dict[str, Any], effect: str) -> Hint:
    return Hint(", ".join(f"{option}={_code(value)}" for option, value in changes.items()) + " " + effect, changes)


def _filled(plan: Plan) -> set[Variable]:
    return {a.variable for a in plan.assignments} | {v for handover in plan.handovers for v in handover.variables}


class _Advisor:
    def __init__(self, plan: Plan, model: Model, missing: set[Variable]) -> None:
        self.plan, self.model, self.missing = plan, model, missing
        self.options, self.listing = plan.options, plan.listing
        self.torch = Context(plan.listing, model, plan.options).torch
        self.unused = [name for name in plan.unused if self.listing.entries[name].role == roles.WEIGHT]

    def trial(self, changes: dict[str, Any]) -> Plan:
        return match(self.listing, self.model, replace(self.options, **changes))

    def for_names(self) -> Iterator[Hint]:
        if not self.missing or not self.unused:
            return
        most = min(len(self.missing), len(self.unused))
        kept = {variable for variable in _filled(self.plan) if variable.role == roles.WEIGHT}
        best: tuple[int, bool, dict[str, Any]] = (0, True, {})
        tried = []
        for changes in self.name_changes():
            if changes in tried:
                continue
            tried.append(changes)
            trial = self.trial(changes)
            gain = len(_filled(trial) & self.missing)
            keeps_state = _filled(self.plan) <= _filled(trial)
            if (gain, keeps_state) > best[:2] and kept <= _filled(trial) and not trial.pairing.faults:
                best = gain, keeps_state, changes
            if best[:2] >= (most, True) or len(tried) * len(self.model.variables) > 25_000:
                break
        if best[0]:
            yield _hint(best[2], f"would match {best[0]:,} more")

    def name_changes(self) -> Iterator[dict[str, Any]]:
        options = self.options
        if not self.torch and options.layout is None and any(".weight" in name for name in self.unused):
            yield {"layout": "torch"}
        if not options.ema and any(name.endswith(roles.EMA_SUFFIX) for name in self.unused):
            yield {"ema": True}
        if options.prefix:
            yield {"prefix": ""}
        if self.listing.tree and self.model.root:
            places = [
                path for path, node in self.model.root.descend() if path and node.members + list(node.children.values())
            ]
            holders = {"/".join(v.name.split("/")[:depth]) for v in self.missing for depth in (1, 2)}
            yield from ({"prefix": path} for path in [path for path in places if path in holders][:4])
        for wanted in self.wanted_names():
            yield from self.inferred(wanted)

    def wanted_names(self) -> Iterator[dict[str, Variable]]:
        """The model's weights under each spelling that a stored name could aim for."""
        weights = [variable for variable in self.model.variables if variable.role == roles.WEIGHT]
        if self.listing.structure == KERAS_GROUPS and self.model.root:
            layers = self.model.root.descend()
            yield {f"{path}/vars/{i}": variable for path, node in layers for i, variable in enumerate(node.own)}
            return
        spellings = [{variable.name: variable for variable in weights}]
        for scheme in self.model.schemes[: 3 if len(weights) < 3000 else 0]:
            spellings.append({v.names[scheme][0]: v for v in weights if scheme in v.names})
        for position, names in enumerate(spellings):
            if names not in spellings[:position]:
                yield {self.torch_name(name, v): v for name, v in names.items()} if self.torch else names

    def torch_name(self, name: str, variable: Variable) -> str:
        recipes = torch_layout.recipes(variable)
        usual = [r for r in recipes if r.leaves[0].startswith(("weight", "bias", "running"))] or recipes
        return ".".join([*name.split("/")[: -usual[-1].up], usual[-1].leaves[0]])

    def inferred(self, wanted: dict[str, Variable]) -> Iterator[dict[str, Any]]:
        def size(shape: tuple | None) -> Any:
            return math.prod(n or 0 for n in shape or ()) if self.torch else shape

        prefix = self.options.prefix and self.options.prefix + ("." if self.torch else "/")
        wanted = {name.removeprefix(prefix): v for name, v in wanted.items() if name.startswith(prefix)}
        stored = {}
        for name, entry in self.listing.entries.items():
            if entry.role == roles.WEIGHT and name not in self.plan.ignored_entries:
                current = self.plan.pairing.names.get(name, [entry.label])[-1]
                stored[current.removeprefix(self.options.prefix + "/")] = size(entry.shape)
        free = {name for name, variable in wanted.items() if variable in self.missing}
        rules = dict(rule_inference.infer(stored, {name: size(v.shape) for name, v in wanted.items()}, free))
        earlier = self.options.rename or {}
        changes: dict[str, Any] = {}
        if list(rules)[:1] == ["^"] and not any(pattern.startswith("^") for pattern in list(rules)[1:]):
            added = rules["^"].replace(".", "/") if self.torch else rules["^"]
            rest = {pattern: replacement for pattern, replacement in rules.items() if pattern != "^"}
            changes["prefix"] = f"{self.options.prefix}/{added}".strip("/")
            if not rest or isinstance(earlier, Mapping):
                yield ({**changes, "rename": {**earlier, **rest}} if rest and isinstance(earlier, Mapping) else changes)
        if rules and isinstance(earlier, Mapping):
            yield {"rename": {**earlier, **rules}}

    def for_shapes(self) -> Iterator[Hint]:
        wrong = {v: shape for v, shape in self.plan.wrong_shapes.items() if v.role == roles.WEIGHT}
        if not wrong:
            return
        turned = [v for v, shape in wrong.items() if len(shape) == 2 and shape[::-1] == v.shape]
        if turned:
            transform = {variable.name: transpose() for variable in turned}
            if set(turned) <= _filled(self.trial({"transform": {**self.options.transform, **transform}})):
                shown = ", ".join(f"{_code(variable.name)}: lambda value: value.T" for variable in turned)
                text = (
                    f"this looks transposed: transform={{{shown}}} would fit {len(turned):,} more; "
                    "square matrices fit either way, so check those too"
                )
                yield Hint(text, {"transform": {**self.options.transform, **transform}})
        resized = [variable for variable in wrong if variable not in turned and variable in self.plan.refused]
        scopes = dict.fromkeys(v.name.rpartition("/")[0] + "/*" if "/" in v.name else v.name for v in resized)
        kept = _filled(self.plan)
        for patterns in (scopes, [variable.name for variable in resized]) if 0 < len(scopes) <= 8 else ():
            changes = {"ignore": (*self.options.ignore, *patterns)}
            trial = self.trial(changes)
            lost = [variable for variable in kept - _filled(trial) if variable.role == roles.WEIGHT]
            if not trial.refused.intersection(resized) and len(lost) <= len(resized):
                yield _hint(changes, f"would leave out the {len(resized):,} that changed shape")
                return

    def for_averages(self) -> Iterator[Hint]:
        used = (
            [a for a in self.plan.assignments if a.value.entries[0] in self.listing.averages]
            if self.listing.averages
            else []
        )
        resumes = any(a.variable.role in (roles.AVERAGE, roles.OPTIMIZER) for a in self.plan.assignments)
        if used and not self.options.ema and not resumes:
            averaged = [a for a in self.trial({"ema": True}).assignments if "moving average" in a.value.steps]
            if averaged:
                yield _hint({"ema": True}, f"would take the moving averages of {len(averaged):,}")
