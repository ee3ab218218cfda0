"""Loads that would stop halfway although the source has the rest.

A partial load is fine where the source has nothing for a layer, as for a new head. It is refused in two cases that
nobody wants: a layer is filled in part while its other values lie unused, or layers stay unfilled only because their
names have another prefix in the source.
"""

import itertools
import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping

from sessinit.conventions.layer_names import has_a_chosen_name, without_counters
from sessinit.conventions.leaf_names import is_parameter, leaf_of, scope_of
from sessinit.core import live, roles
from sessinit.core.entries import Entry
from sessinit.core.faults import Fault, Kind
from sessinit.core.live import Holder, Model, Variable
from sessinit.loading.provenance import Provenances
from sessinit.matching.patterns import with_scopes
from sessinit.planning.plan import Plan
from sessinit.report.name_lists import folded

Path = tuple[str, ...]
Layers = Counter[tuple[Path, tuple[int, ...]]]  # each layer's path, and the sizes of its values
Gaps = dict[Variable, list[Entry]]  # an unfilled weight, and the unused values of its layer
_DEEPEST_PREFIX = 6
_OTHER_HALF = {"gamma": "beta", "beta": "gamma"}


def faults(position: int, plan: Plan, loaded: Provenances, model: Model) -> list[Fault]:
    """`plan` is that of the source at this position in the chain."""
    unused = [entry for entry in plan.unused if entry.role == roles.WEIGHT]
    if plan.is_stated or not unused:
        return []
    filled, unfilled = _filled_and_unfilled(position, plan, loaded, model)
    if not filled or not unfilled:
        return []
    gaps = _spelled_otherwise(plan, unfilled, unused) | _beside_the_filled(model, filled, unfilled, unused)
    gaps |= _other_half_of_a_norm(unfilled, unused)
    return _half_layers(gaps) + _under_a_prefix(plan, model, unfilled, unused)


def _filled_and_unfilled(
    position: int, plan: Plan, loaded: Provenances, model: Model
) -> tuple[dict[Variable, tuple[Entry, ...]], list[Variable]]:
    """The weights that get their final value from this source, and those that it could still fill."""
    accounted = {*plan.left_alone, *plan.refused(), *(v for fault in plan.skipped for v in fault.variables)}
    accounted.update(factor for adapter in model.adapters for factor in (adapter.a, adapter.b))
    filled, unfilled = {}, []
    for variable in model.weights():
        last = loaded.get(variable.identity)
        if last and last.position == position:
            filled[variable] = last.entries
        elif (not last or last.position < position) and variable not in accounted and not variable.optional:
            unfilled.append(variable)
    return filled, unfilled


def layer_of(variable: Variable) -> Holder | str:
    """The object that holds it, or else the scope in its name."""
    if variable.scope and not isinstance(variable.scope.node, live.Container):
        return variable.scope.node
    return scope_of(variable.name)


def _spelled_otherwise(plan: Plan, unfilled: list[Variable], unused: list[Entry]) -> Gaps:
    """The layers that are in place, and whose parameters all have other names, such as W for kernel."""
    prefix = plan.options.prefix_with_slash
    names = {variable: variable.name.removeprefix(prefix) for variable in unfilled}
    leaves = {(without_counters(_path(name)), leaf_of(name)) for name in names.values()}
    alike: dict[tuple[Path, int], list[Entry]] = {}
    for entry in unused:
        name = plan.current_name(entry)
        path, leaf = without_counters(_path(name)), leaf_of(name)
        is_position = leaf.rpartition("/")[2].isdecimal()  # which is no other spelling
        if path and is_parameter(name) and (path, leaf) not in leaves and not is_position:
            alike.setdefault((path, math.prod(entry.shape)), []).append(entry)
    found = {v: alike.get((without_counters(_path(name)), math.prod(v.sizes))) for v, name in names.items()}
    return {variable: entries for variable, entries in found.items() if entries and is_parameter(variable.name)}


def _beside_the_filled(
    model: Model, filled: Mapping[Variable, tuple[Entry, ...]], unfilled: list[Variable], unused: list[Entry]
) -> Gaps:
    """The layers that are filled in part, and whose stored scope has values left over."""
    stored_scopes: dict[Holder | str, set[str]] = {}
    for variable, entries in filled.items():
        stored_scopes.setdefault(layer_of(variable), set()).update(scope_of(entry.label) for entry in entries)
    # By the scope that they lie in: all of its own, those with a parameter's name, and deeper ones by size.
    spare: dict[tuple[str, object], list[Entry]] = {}
    for entry in unused:
        own, *outer = with_scopes(scope_of(entry.label))
        keys: list[tuple[str, object]] = [(own, "any"), *((scope, math.prod(entry.shape)) for scope in outer)]
        for key in [*keys, (own, "parameter")] if is_parameter(entry.label) else keys:
            spare.setdefault(key, []).append(entry)
    innermost = _innermost_scopes(model)
    gaps: Gaps = {}
    for variable in unfilled:
        own = scope_of(variable.name)
        if is_parameter(variable.name) or own in innermost:
            wanted = ("any" if own else "parameter", math.prod(variable.sizes))
            for place in itertools.product(stored_scopes.get(layer_of(variable), ()), wanted):
                if place in spare:
                    gaps[variable] = spare[place]
    return gaps


def _other_half_of_a_norm(unfilled: list[Variable], unused: list[Entry]) -> Gaps:
    """The norms that have only gamma where the source's has only beta, or the reverse, under any names."""
    stored = {(scope_of(entry.label), leaf_of(entry.label)): entry for entry in unused}
    live = {(layer_of(variable), variable.leaf) for variable in unfilled}
    lone = {
        (_OTHER_HALF[leaf], entry.shape): entry
        for (scope, leaf), entry in stored.items()
        if leaf in _OTHER_HALF and (scope, _OTHER_HALF[leaf]) not in stored
    }
    halves = (v for v in unfilled if (v.leaf, v.sizes) in lone and (layer_of(v), _OTHER_HALF[v.leaf]) not in live)
    return {variable: [lone[variable.leaf, variable.sizes]] for variable in halves}


def _half_layers(gaps: Gaps) -> list[Fault]:
    if not gaps:
        return []
    lists = {id(entries): entries for entries in gaps.values()}  # many variables may share one
    spare = dict.fromkeys(entry.label for entries in lists.values() for entry in entries)
    cause = (
        f"layers would be filled only in part: {folded(variable.shown for variable in gaps)} would get no value, "
        f"while {folded(spare)} of the same layers would lie unused"
    )
    remedy = "Bring those names together with rename=. If they are not meant to be, ignore= them."
    return [Fault(Kind.UNFILLED, cause, remedy)]


def _innermost_scopes(model: Model) -> set[str]:
    """The scopes that hold no other scope. Each is a layer, unless it is the only one."""
    scopes = {scope_of(variable.name) for variable in model.weights()}
    outer = {outer for scope in scopes for outer in with_scopes(scope)[1:]}
    return scopes - outer - {""} if len(scopes) > 1 else set()


def _under_a_prefix(plan: Plan, model: Model, unfilled: list[Variable], unused: list[Entry]) -> list[Fault]:
    set_aside = {part for entry in unused if entry in plan.names for part in plan.written_for(entry)}
    stored = _by_prefix((plan.current_name(entry), entry.shape) for entry in unused)
    stored = {prefix: layers for prefix, layers in stored.items() if set_aside.isdisjoint(prefix)}
    vacated, first, own = plan.vacated(model), _first_weight(model), plan.options.prefix_with_slash
    for scheme in dict.fromkeys(("", live.LAYER_NAMES if live.LAYER_NAMES in model.schemes else "")):
        names = {v: (scheme and v.name_in(scheme)) or v.name for v in unfilled if v not in vacated}
        names = {variable: name.removeprefix(own) for variable, name in names.items() if name.startswith(own)}
        wanted = _by_prefix((name, variable.sizes) for variable, name in names.items())
        start = _path(names[first]) if first in names else None
        for old, new in _moves(stored, wanted, start):
            if _are_the_same_layers(stored[old], wanted[new], old, new, start):
                return [_prefix_fault("/".join(old), "/".join(new), (stored[old] & wanted[new]).total())]
    return []


def _moves(stored: Collection[Path], wanted: Collection[Path], start: Path | None) -> list[tuple[Path, Path]]:
    """The changes of prefix to try, as (old, new).

    Any prefix may be dropped or added. One is exchanged for another only around the model's first layer, since heads
    are often renamed on purpose.
    """
    moves: list[tuple[Path, Path]] = [(old, ()) for old in stored if old]
    moves += [((), new) for new in wanted if new]
    if start:
        moves += [(old, new) for new in wanted if new and new == start[: len(new)] for old in stored if old]
    return [(old, new) for old, new in moves if old != new and old in stored and new in wanted]


def _are_the_same_layers(stored: Layers, wanted: Layers, old: Path, new: Path, start: Path | None) -> bool:
    """Whether the unused layers under `old` are the unfilled ones under `new`.

    A single such layer is taken for a head that was renamed on purpose, unless it is the model's first, at `start`.
    """
    common = stored & wanted if len(stored) < len(wanted) else wanted & stored  # it goes through the left one
    named = [path for path, _ in common if has_a_chosen_name(path)]
    begins = (
        start is not None
        and start[: len(new)] == new
        and any(without_counters(start[len(new) :]) == path for path in named)
    )
    if old and new:
        return bool(named) and common in (stored, wanted) and (begins or common.total() > 1)
    return begins or common.total() > 1


def _by_prefix(values: Iterable[tuple[str, tuple[int, ...]]]) -> dict[Path, Layers]:
    """For each prefix, the layers below it. Keras's counters are left out, since they differ between processes."""
    sizes: dict[Path, list[int]] = {}
    for name, shape in values:
        sizes.setdefault(_path(name), []).append(math.prod(shape))
    found: dict[Path, Layers] = {}
    for path, held in sizes.items():
        for depth in range(min(len(path), _DEEPEST_PREFIX)):
            found.setdefault(path[:depth], Counter())[without_counters(path[depth:]), tuple(sorted(held))] += 1
    return found


def _path(name: str) -> Path:
    return tuple(filter(None, scope_of(name).replace(".", "/").split("/")))


def _first_weight(model: Model) -> Variable | None:
    """The weight that was made first, which mostly belongs to the model's first layer."""
    stack: list[Holder | Variable] = [model.root] if model.root else list(reversed(model.variables))
    seen: set[Holder] = set()
    while stack:
        item = stack.pop()
        if isinstance(item, Variable):
            if item.role == roles.WEIGHT and item.is_tensor:
                return item
        elif item not in seen and not isinstance(item, live.Optimizer):
            seen.add(item)
            stack += reversed([child for _, child in item.edges()])
    return None


def _prefix_fault(old: str, new: str, count: int) -> Fault:
    source, model = (f"under '{prefix}'" if prefix else "without that prefix" for prefix in (old, new))
    cause = f"{count:,} of the model's layers would get no value, while their like lie unused: the "
    cause += (
        f"source has them {source}, and the model {model}"
        if old
        else f"model has them {model}, and the source {source}"
    )
    remedy = f"If they are the same, bring the names together with rename=. If not, pass ignore={old or new!r}."
    return Fault(Kind.UNFILLED, cause, remedy)
