"""Hints: options that would mend a load.

Each holds the user's earlier value of its option too, so that it can be pasted. It is given only if the planner,
run again with it, does better. None is ever applied.
"""

import json
import math
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

from sessinit.advice import surgery
from sessinit.advice.moved_layers import Size
from sessinit.advice.renames import Inference
from sessinit.conventions import state_names
from sessinit.conventions.leaf_names import looks_like_torch
from sessinit.conventions.writers import BACKBONE, Structure
from sessinit.core import live, roles
from sessinit.core.conversions import Average, Transpose
from sessinit.core.entries import Entry, Shape
from sessinit.core.faults import Kind
from sessinit.core.hint import Hint
from sessinit.core.live import Layer, Model, Variable
from sessinit.core.value import conversions_in
from sessinit.matching.patterns import Patterns
from sessinit.planning.plan import Assignment, Plan
from sessinit.planning.planner import make_plan
from sessinit.planning.whole_model import is_positional
from sessinit.transforms import torch_layout
from sessinit.transforms.dialects import dialect_of
from sessinit.transforms.steps import Step, transpose

Changes = dict[str, Any]

_TURN = transpose()
_LONGEST = 1200  # nobody can check a longer hint


def suggest(plan: Plan, model: Model, missing: Collection[Variable]) -> list[Hint]:
    """`missing`: the weights that nothing in the whole chain fills."""
    if plan.is_stated or not (missing or plan.faults or plan.skipped or plan.listing.averages):
        return []
    advisor = _Advisor(plan, model, set(missing) - plan.vacated(model))
    found = [*advisor.for_names(), *advisor.for_layout()]
    found += [*(list(advisor.for_surgery()) or advisor.for_shapes()), *advisor.for_averages()]
    return [hint for hint in found if len(hint) <= _LONGEST]


def size_of(shape: Shape) -> Size:
    return Size(math.prod(shape), torch_layout.is_matrix(shape))


def _code(value: object) -> str:
    """Python source for an option's value."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_code(key)}: {_code(item)}" for key, item in value.items()) + "}"
    if isinstance(value, tuple):
        return _code(value[0]) if len(value) == 1 else "[" + ", ".join(map(_code, value)) + "]"
    if value is _TURN:
        return "lambda value: value.T"
    if not isinstance(value, str):
        return getattr(value, "code", "") or ("..." if isinstance(value, Step) or callable(value) else repr(value))
    if not value.isprintable():
        return ascii(value)
    raw = "\\" in value and '"' not in value and not value.endswith("\\")
    return f'r"{value}"' if raw else json.dumps(value, ensure_ascii=False)


def _hint(changes: Changes, effect: str, lead: str = "") -> Hint:
    return Hint(
        lead + ", ".join(f"{option}={_code(value)}" for option, value in changes.items()) + " " + effect, changes
    )


def _entries(plan: Plan) -> dict[Variable, tuple[Entry, ...]]:
    return {a.variable: a.value.entries for a in plan.assignments if a.variable.role == roles.WEIGHT}


class _Advisor:
    def __init__(self, plan: Plan, model: Model, missing: set[Variable]) -> None:
        self.plan, self.model, self.missing = plan, model, missing
        self.options, self.listing = plan.options, plan.listing
        self.unused = [entry for entry in plan.unused if entry.role == roles.WEIGHT]
        self.torch = _has_dialect(plan, model)

    def trial(self, changes: Changes) -> Plan:
        return make_plan(self.listing, self.model, replace(self.options, **changes))

    def for_names(self) -> Iterator[Hint]:
        if not self.missing or not self.unused or is_positional(self.unused):
            return
        before, filled = _entries(self.plan), self.plan.filled()
        best: tuple[int, bool, Changes] = (0, True, {})
        for changes in self._name_changes():
            trial = self.trial(changes)
            if turn := self._layout(trial):
                changes = {**changes, **turn}
                trial = self.trial(changes)
            gain, keeps_state = len(trial.filled() & self.missing), filled <= trial.filled()
            sound = turn is not None and not any(fault.kind in (Kind.OPTION, Kind.AMBIGUOUS) for fault in trial.faults)
            if (
                sound
                and not self._undoes_a_rule(trial)
                and (gain, keeps_state) > best[:2]
                and before.items() <= _entries(trial).items()
            ):
                best = gain, keeps_state, changes
            if best[:2] >= (min(len(self.missing), len(self.unused)), True):
                break
        if best[0]:
            yield _hint(best[2], f"would match {best[0]:,} more")

    def _undoes_a_rule(self, trial: Plan) -> bool:
        """Whether it takes back a name that the user's rules gave, or fills a variable that they left empty."""
        plan, before = self.plan, self.plan.filled()
        gained = [assignment for assignment in trial.assignments if assignment.variable not in before]
        if not plan.vacated(self.model).isdisjoint(assignment.variable for assignment in gained):
            return True
        entries = (entry for assignment in gained for entry in assignment.value.entries)
        return any(not plan.written_for(entry) <= trial.written_for(entry) for entry in entries)

    def _name_changes(self) -> Iterator[Changes]:
        base: Changes = {}
        if self.options.layout is None and not self.torch and any(looks_like_torch(e.label) for e in self.unused):
            base = {"layout": "torch"}
            yield base
        if not self.options.ema and any(state_names.shadowed(entry.label) for entry in self.unused):
            yield {**base, "ema": True}
        if len(self.plan.prefixes) == 1:
            yield {"prefix": self.plan.prefixes[0]}
        if len(self.plan.prefixes) <= 1 and isinstance(self.options.rename or {}, Mapping):
            dotted = self.torch or bool(base)
            for names in self._wanted_names(dotted):
                yield from ({**base, **changes} for changes in self._inferred(names, dotted))

    def _wanted_names(self, dotted: bool) -> Iterator[dict[str, Variable]]:
        """The model's weights under each spelling that a stored name could aim for."""
        if self.listing.structure is Structure.KERAS_GROUPS and self.model.root:
            layers = ((path, node) for path, node in self.model.root.descend() if isinstance(node, Layer))
            yield {f"{path}/vars/{index}": variable for path, node in layers for index, variable in enumerate(node.own)}
            return
        weights = self.model.weights()
        spellings = [{variable.name: variable for variable in weights}]
        if len(weights) < 3000:
            for scheme in (live.LAYER_NAMES, live.FULL_LAYER_NAMES):
                spellings.append({name: variable for variable in weights if (name := variable.name_in(scheme))})
        for position, names in enumerate(spellings):
            if names and names not in spellings[:position]:
                yield {_torch_name(name, v): v for name, v in names.items()} if dotted else names

    def _current_name(self, entry: Entry, dotted: bool) -> str:
        name = self.plan.current_name(entry)
        return name.replace(".", "/") if dotted else name

    def _inferred(self, names: dict[str, Variable], dotted: bool) -> Iterator[Changes]:
        prefix = self.options.prefix_with_slash
        names = {name.removeprefix(prefix): variable for name, variable in names.items() if name.startswith(prefix)}
        wanted = {name: size_of(variable.sizes) for name, variable in names.items() if variable in self.missing}
        stored = {self._current_name(entry, dotted): size_of(entry.shape) for entry in self.unused}
        paired = [self._current_name(e, dotted) for entries in _entries(self.plan).values() for e in entries]
        found = Inference(stored, wanted, frozenset(paired), dotted).run()
        earlier = dict(self.options.rename) if isinstance(self.options.rename, Mapping) else {}
        if found.prefix:
            rest = {pattern: replacement for pattern, replacement in found.rules.items() if pattern != "^"}
            yield {"prefix": (prefix + found.prefix).strip("/"), **({"rename": earlier | rest} if rest else {})}
        if found.rules and earlier.keys().isdisjoint(found.rules):
            yield {"rename": earlier | found.rules}

    def _layout(self, plan: Plan) -> Changes | None:
        """The option that turns the matrices which came transposed, and the square ones of their kind.

        None if that is unsafe, since others of their kind fit as they are.
        """
        layouts = plan.options.layout if isinstance(plan.options.layout, Mapping) else {}
        turned = _transposed(plan, Patterns([*plan.options.steps, *layouts]))
        if not turned:
            return {}
        if not self.torch and any(variable.flattened for variable in turned):
            return None  # its rows may be in another order too
        alike = _matrices_like(turned, plan)
        square = [a.variable for a in alike if a.variable.sizes[0] == a.variable.sizes[1]]
        if square and len(square) < len(alike):
            return None
        patterns = self._patterns([*turned, *square])
        by_layer = any(isinstance(step, Transpose) for a in alike for step in conversions_in(a.value))
        if _has_dialect(plan, self.model) and (by_layer or not alike):
            return {"layout": {**layouts, **dict.fromkeys(patterns, "tensorflow")}}
        return {"transform": {**plan.options.transform, **dict.fromkeys(patterns, _TURN)}}

    def _patterns(self, variables: list[Variable]) -> list[str]:
        """Few patterns that hit these variables and no others."""
        for masks in ({"*" + _leaf(v) for v in variables}, {re.sub(r"\d+", "*", _pattern(v)) for v in variables}):
            patterns = Patterns(sorted(masks))
            hit = (variable for variable in self.model.variables if patterns.matching(variable.aliases()))
            if len(masks) < len(variables) and set(hit) == set(variables):
                return patterns.all
        return list(map(_pattern, variables))

    def for_layout(self) -> Iterator[Hint]:
        if changes := self._layout(self.plan):
            gain = self.trial(changes).filled() - self.plan.filled()
            if gain:
                yield _hint(changes, f"would fit {len(gain):,} more", "this looks transposed: ")

    def for_surgery(self) -> Iterator[Hint]:
        """Steps that keep what was learnt. Whatever else has changed shape, such as a head, is left out beside them."""
        found: dict[Variable, surgery.Surgery] = {}
        shapes: dict[Variable, Shape] = {}
        for fault in (*self.plan.faults, *self.plan.skipped):
            variable = fault.variable
            if variable is None or variable.role != roles.WEIGHT:
                continue
            if fault.kind is Kind.LAYOUT and variable.flattened and variable.flattened.channels and self.torch:
                found[variable] = surgery.for_flatten(variable.flattened.channels)
            elif fault.shape:
                shapes[variable] = fault.shape
        found |= surgery.for_shapes(shapes, self.model)
        if not found:
            return
        changes = {"transform": {**self.options.transform, **{_pattern(v): each.step for v, each in found.items()}}}
        trial = self.trial(changes)
        if found.keys() <= trial.filled():
            effects = dict.fromkeys(each.effect for each in found.values())
            rest = next(_Advisor(trial, self.model, self.missing).for_shapes(), None)
            effect = " and ".join([*effects, "leave out the rest that changed shape"] if rest else effects)
            yield _hint({**changes, **(rest.options if rest else {})}, f"would {effect}")

    def for_shapes(self) -> Iterator[Hint]:
        """Ignore the weights whose size has changed, which no conversion could mend."""
        resized = _resized(self.plan)
        names = list(map(_pattern, resized))
        scopes = dict.fromkeys(name.rpartition("/")[0] + "/*" if "/" in name else name for name in names)
        if not 0 < len(scopes) <= 8:
            return
        kept = self.plan.filled()
        for patterns in (scopes, names):
            in_use = (pattern for pattern in self.options.ignore if ("ignore", pattern) not in self.plan.idle_patterns)
            changes = {"ignore": (*in_use, *patterns)}
            trial = self.trial(changes)
            lost = [variable for variable in kept - trial.filled() if variable.role == roles.WEIGHT]
            if (
                trial.refused().isdisjoint(resized)
                and len(lost) <= len(resized)
                and not any(fault.kind is Kind.OPTION for fault in trial.faults)
            ):
                yield _hint(changes, f"would leave out the {len(resized):,} that changed shape")
                return

    def for_averages(self) -> Iterator[Hint]:
        averages, assignments = self.listing.averages, self.plan.assignments
        if self.options.ema or not any(entry in averages for a in assignments for entry in a.value.entries):
            return
        if not any(assignment.variable.role in (roles.AVERAGE, roles.OPTIMIZER) for assignment in assignments):
            averaged = [a for a in self.trial({"ema": True}).assignments if Average() in conversions_in(a.value)]
            if averaged:
                yield _hint({"ema": True}, f"would take the moving averages of {len(averaged):,}")


def _has_dialect(plan: Plan, model: Model) -> bool:
    return dialect_of(plan.listing.written_by, plan.options.layout, bool(model.layer_kinds)) is not None


def _transposed(plan: Plan, stated: Patterns) -> list[Variable]:
    """The matrices that would fit if they were turned. `stated`: those whose conversion the user has given."""
    shapes = {fault.variable: fault.shape for fault in (*plan.faults, *plan.skipped) if fault.variable and fault.shape}
    turned = (variable for variable, shape in shapes.items() if len(shape) == 2 and shape[::-1] == variable.shape)
    return [variable for variable in turned if not stated.matching(variable.aliases())]


def _matrices_like(variables: list[Variable], plan: Plan) -> list[Assignment]:
    """The assignments of other matrices with the same leaves."""

    def leaf(variable: Variable) -> str:
        return variable.leaf if variable.layer else _leaf(variable)

    leaves = set(map(leaf, variables))
    matrices = (a for a in plan.assignments if len(a.variable.sizes) == 2 and not a.transformed)
    return [assignment for assignment in matrices if leaf(assignment.variable) in leaves]


def _resized(plan: Plan) -> list[Variable]:
    misfits = (
        (f.variable, f.shape) for f in plan.faults if f.kind is Kind.MISFIT and f.variable and f.shape is not None
    )
    return [v for v, shape in misfits if v.role == roles.WEIGHT and math.prod(shape) != math.prod(v.sizes)]


def _pattern(variable: Variable) -> str:
    """The name to write into an option. A KerasHub backbone's own has a counter, which differs between processes."""
    if f"_{BACKBONE}" not in variable.name.split("/"):
        return variable.shown
    public = (name for name in variable.aliases() if BACKBONE in name.split("/"))
    return min(public, key=lambda name: name.count("/_"), default=variable.shown)


def _leaf(variable: Variable) -> str:
    return variable.name.rpartition("/")[2]


def _torch_name(name: str, variable: Variable) -> str:
    recipes = torch_layout.recipes(variable)
    usual = [recipe for recipe in recipes if recipe.leaves[0].startswith(("weight", "bias", "running"))] or recipes
    return "/".join([*name.split("/")[: -usual[-1].up], usual[-1].leaves[0]]).replace(".", "/")
