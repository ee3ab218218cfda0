"""From the plans of a chain to one report."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from sessinit.advice import hints, sides
from sessinit.backends.keras.freezing import Freezer
from sessinit.backends.target import Target
from sessinit.conventions import state_names
from sessinit.conventions.leaf_names import scope_of
from sessinit.core import roles
from sessinit.core.errors import some
from sessinit.core.faults import Fault, Kind
from sessinit.core.hint import Hint
from sessinit.core.live import Model, Variable
from sessinit.core.stored import Entry, Listing
from sessinit.core.text import counted
from sessinit.core.urls import redacted
from sessinit.core.value import conversions_in, label_of
from sessinit.core.warnings import Warn
from sessinit.loading import half_loaded, missing_state
from sessinit.loading.chain import OpenChain
from sessinit.loading.match import Plans
from sessinit.mappings.mapping import Item, Section, WeightMapping
from sessinit.matching.pairing import Handover
from sessinit.matching.patterns import with_scopes
from sessinit.planning.plan import Assignment, Plan
from sessinit.report.folding import folded
from sessinit.report.outcome import Loaded, Problem, SourceUse
from sessinit.report.report import Report
from sessinit.report.sections import fold_faults


@dataclass(slots=True)
class Result:
    """The last word on a variable."""

    variable: Variable
    position: int
    how: Assignment | Handover
    earlier: "Result | None" = None  # what it overrides

    @property
    def is_whole(self) -> bool:
        """Whether all its numbers come from sources, unlike those of a table with new rows."""
        if not isinstance(self.how, Assignment) or isinstance(self.how.value, Entry):
            return True
        if any(step.keeps_values and not step.only_moves() for step in conversions_in(self.how.value)):
            return self.earlier is not None and self.earlier.is_whole
        return True

    @property
    def entries(self) -> tuple[Entry, ...]:
        return self.how.value.entries if isinstance(self.how, Assignment) else tuple(self.how.entries.values())


def results(plans: Plans) -> dict[int, Result]:
    """By the variable's identity."""
    found: dict[int, Result] = {}
    for position, plan in plans.items():
        given: list[tuple[Variable, Assignment | Handover]] = [(a.variable, a) for a in plan.assignments]
        given += [(variable, handover) for handover in plan.handovers for variable in handover.variables]
        found.update({v.identity: Result(v, position, how, found.get(v.identity)) for v, how in given})
    return found


def summarise(
    opened: OpenChain, plans: Plans, loaded: dict[int, Result], target: Target, faults: list[Fault], final: bool
) -> Report:
    """`final`: the model is complete, so what is still missing is known."""
    chain = opened.chain
    report = Report(warnings=list(chain.warnings), notes=list(map(redacted, chain.notes)), resumed=chain.resumed)
    report.add_faults(faults)
    _add_loaded(report, opened, loaded, target)
    report._make_mapping = _mapping_maker(plans, loaded, target.model)
    if final:
        report._freezer = Freezer(target.objects, (i for i, result in loaded.items() if result.is_whole))
    missing = _add_others(report, plans, loaded, target) if plans else []
    counts = Counter(result.position for result in loaded.values())
    underlying = _underlying(loaded)
    for position, plan in plans.items():
        if plan.filled() and not counts[position] and position not in underlying:
            report.warnings.append(Warn.OVERRIDDEN(path=plan.listing.path))
        _add_source(report, plan, counts[position], f"{plan.listing.path}: " if len(chain.links) > 1 else "")
    report.warnings += missing_state.warnings(plans.values(), target.model, loaded.keys())
    if chain.resumed:
        for plan in plans.values():
            report.add_faults(missing_state.unresumed(plan, target.model, loaded.keys(), chain.resumed.step, final))
    if chain.foreign:
        report.notes.append(f"What {some(chain.foreign)} sets is not known to this report.")
    if final and plans:
        _add_causes(report, plans, target)
        _judge_patterns(report, list(plans.values()))
        if chain.strict and not faults:
            report.add_faults(_unfilled(plans, loaded, missing, target.model))
        for position, plan in plans.items():
            origin = plan.listing.path if len(chain.links) > 1 else ""
            report.add_faults(_half_loaded(position, plan, loaded, target.model), origin)
        for plan in plans.values():
            origin = f" (for {plan.listing.path})" if len(plans) > 1 else ""
            report.hints += [Hint(hint + origin, hint.options) for hint in hints.suggest(plan, target.model, missing)]
        if not report.hints:
            report.sides = sides.table(plans.values(), missing)
    return report


def _half_loaded(position: int, plan: Plan, loaded: dict[int, Result], model: Model) -> list[Fault]:
    if not plan.unused:
        return []
    accounted = {*plan.left_alone, *plan.refused(), *(v for fault in plan.skipped for v in fault.variables)}
    filled, unfilled = {}, []
    accounted.update(factor for adapter in model.adapters for factor in (adapter.a, adapter.b))
    for variable in model.weights():
        result = loaded.get(variable.identity)
        if result and result.position == position:
            filled[variable] = result.entries
        elif (not result or result.position < position) and variable not in accounted and not variable.optional:
            unfilled.append(variable)
    return half_loaded.faults(plan, model, filled, unfilled)


def _left_alone(plans: Plans, loaded: dict[int, Result]) -> dict[Variable, str]:
    """Why each variable may stay unloaded. Where a later source fills a part of what one ignores, it must fill all."""
    reasons: dict[Variable, str] = {}
    for position, plan in plans.items():
        later = (v for v in plan.left_alone if v.identity in loaded and loaded[v.identity].position > position)
        begun = {group for v in later if v.role == roles.WEIGHT for group in _groups(v, plan)}
        for variable, why in plan.left_alone.items():
            if not begun or variable.role != roles.WEIGHT or begun.isdisjoint(_groups(variable, plan)):
                reasons[variable] = why
    return reasons


def _groups(variable: Variable, plan: Plan) -> list[object]:
    """Its layer, and the larger ones that the source's `ignore` names."""
    ignored = {pattern.removesuffix("/*") for pattern in plan.options.ignore}
    scopes = (scope for name in variable.aliases() for scope in with_scopes(name)[1:] if scope in ignored)
    return [half_loaded.layer_of(variable), *scopes] if scope_of(variable.name) else []


def _mapping_maker(plans: Plans, loaded: dict[int, Result], model: Model) -> Callable[[], WeightMapping]:
    """The function holds nothing of the model."""
    items: dict[int, list[Item]] = {position: [] for position in plans}
    others = []
    for variable in model.variables:
        if variable.is_tensor and (result := loaded.get(variable.identity)):
            for position, item in _items(variable, result):
                items[position].append(item)
        elif variable.is_tensor and variable.role == roles.WEIGHT:
            others.append(variable.name)
    return functools.partial(_mapping, [(plans[position].listing, items[position]) for position in plans], others)


def _items(variable: Variable, last: Result) -> Iterator[tuple[int, Item]]:
    """What each source gave the variable. Code is left out where it has no effect, since it cannot be saved."""
    result: Result | None = last
    has_effect = True
    while result:
        item = Item(variable.name, variable.sizes, result.how.value if isinstance(result.how, Assignment) else None)
        if has_effect or item.is_data:
            yield result.position, item
        result = result.earlier
        has_effect = has_effect and result is not None and item.keeps_values


def _mapping(sources: list[tuple[Listing, list[Item]]], others: list[str]) -> WeightMapping:
    sections = [
        Section(items, list(listing.entries.values()), listing.aliases, listing.written_by, listing.digests)
        for listing, items in sources
    ]
    return WeightMapping(sections, others)


def _size(variable: Variable) -> int:
    return math.prod(variable.sizes) if variable.role == roles.WEIGHT else 0


def _add_loaded(report: Report, opened: OpenChain, loaded: dict[int, Result], target: Target) -> None:
    by_warning: dict[str, list[str]] = {}
    for variable in target.model.variables:
        result = loaded.get(variable.identity)
        if variable.optional and not result:
            continue
        report.variables += 1
        size = _size(variable)
        report.parameters += size
        if variable.role != roles.WEIGHT:
            report.training_state.add(variable.name)
        if variable.shown != variable.name:
            report.shown[variable.name] = variable.shown
        if result:
            report.loaded[variable.name] = _record(variable, result, opened.sources[result.position].path)
            report.parameters_loaded += size
            if isinstance(result.how, Assignment) and result.how.fit and result.how.fit.warning:
                by_warning.setdefault(result.how.fit.warning, []).append(variable.shown)
    for average, weight in target.model.averages.items():
        if average.name not in report.loaded and (its := report.loaded.get(weight.name)):
            steps = (*its.steps, "start from the loaded weight")
            report.loaded[average.name] = Loaded.of(average.original, its.source, its.entry, steps, its.reason)
    report.warnings += [Warn.FITTED(step=warning, names=folded(names)) for warning, names in by_warning.items()]


def _record(variable: Variable, result: Result, path: str) -> Loaded:
    how = result.how
    if isinstance(how, Assignment):
        label, steps = label_of(how.value), how.value.steps + (how.fit.steps if how.fit else ())
    else:
        label = " + ".join(entry.label for entry in result.entries)
        steps = ("through its layer's load_own_variables",) if variable.is_tensor else ()
    return Loaded.of(variable.original, path, label, steps, how.reason)


def _add_others(report: Report, plans: Plans, loaded: dict[int, Result], target: Target) -> list[Variable]:
    """Enter each other variable as skipped or missing, and return the missing weights."""
    skipped = [fault for plan in plans.values() for fault in plan.skipped]
    reasons = _left_alone(plans, loaded)
    reasons.update({variable: fault.reason() for fault in skipped for variable in fault.variables})
    refused = {variable for plan in plans.values() for variable in plan.refused()}
    missing = []
    for variable in _unloaded(report, target):
        if variable in reasons:
            report.skipped[variable.name] = reasons[variable]
        elif variable not in refused:
            report.missing.append(variable.name)
            missing.append(variable)
    state = {fault for fault in skipped if fault.variables and all(v.role != roles.WEIGHT for v in fault.variables)}
    weights = [Problem.of(replace(fault, remedy="")) for fault in skipped if fault not in state]
    report.warnings += [Warn.SKIPPED(what=line) for line in fold_faults(weights)]
    if state:
        report.warnings.append(
            Warn.SKIPPED(what=f"{counted(len(state), 'variable')} of training state that did not fit.")
        )
    return [variable for variable in missing if variable.role == roles.WEIGHT]


def _unloaded(report: Report, target: Target) -> list[Variable]:
    return [v for v in target.model.variables if v.name not in report.loaded and not v.optional]


def _add_causes(report: Report, plans: Plans, target: Target) -> None:
    """What more is known of the variables that stay as they are."""
    causes = {variable: cause for plan in plans.values() for variable, cause in plan.causes.items()}
    unloaded = [v for v in _unloaded(report, target) if report.ok or v in causes]
    stale = target.writer.stale(unloaded, (v for v in target.model.variables if v.name in report.loaded))
    report.causes = {v.name: cause for v in unloaded if (cause := causes.get(v) or stale.get(v))}
    empty = target.writer.uninitialised(unloaded) if report.ok else []
    if behind := [variable.shown for variable in stale if variable not in empty]:
        report.warnings.append(Warn.STALE(names=folded(behind)))
    if empty:
        report.warnings.append(Warn.UNINITIALISED(names=folded(variable.shown for variable in empty)))


def _underlying(loaded: dict[int, Result]) -> set[int]:
    """The positions of the sources whose values a later one keeps in part."""
    found = set()
    for result in loaded.values():
        while result.earlier and isinstance(result.how, Assignment):
            if not any(step.keeps_values for step in conversions_in(result.how.value)):
                break
            result = result.earlier
            found.add(result.position)
    return found


def _add_source(report: Report, plan: Plan, count: int, origin: str) -> None:
    listing = plan.listing
    report.sources.append(SourceUse(listing.path, listing.format, plan.scheme, count))
    report.add_faults(plan.faults, listing.path if origin else "")
    report.warnings += listing.warnings + [
        Warn.IN_SOURCE(path=listing.path, warning=warning) if origin else warning
        for warning in dict.fromkeys(plan.warnings)
    ]
    report.notes += listing.notes + [origin + note for note in plan.notes]
    if waiting := sum(map(len, plan.waiting.values())):
        report.notes.append(f"{origin}{counted(waiting, 'value')} will be set when the optimizer creates its slots.")
    report.unused += [entry.label for entry in plan.unused]
    report.shown.update({entry.label: entry.shown() for entry in (*plan.unused, *plan.ignored) if entry.leaf})
    for entry, why in plan.ignored.items():
        if entry.label not in report.loaded:
            report.skipped.setdefault(entry.label, why)
    report.training_state.update(entry.label for entry in (*plan.unused, *plan.ignored) if entry.role != roles.WEIGHT)


def _judge_patterns(report: Report, plans: list[Plan]) -> None:
    """A pattern that several sources share has done its job if it hit in any of them."""
    given = Counter(pattern for plan in plans for pattern in plan.options.patterns())
    idle = Counter(pattern for plan in plans for pattern in plan.idle_patterns)
    has_faults = any(plan.faults for plan in plans)
    for option, pattern in sorted(pattern for pattern, count in idle.items() if count == given[pattern]):
        cause = f"The {option} pattern '{pattern}' hits nothing"
        if option not in ("ignore", "only"):
            if not has_faults:  # which may be why its variable is not loaded
                remedy = "Mend or remove it; a pattern matches whole names."
                report.add_faults([Fault(Kind.OPTION, f"{cause} that is loaded", remedy)])
        elif option == "ignore" and state_names.names_training_state(pattern):
            continue
        elif option == "ignore" and all(pattern in p.options.may_be_idle for p in plans if pattern in p.options.ignore):
            report.warnings.append(Warn.IDLE_NAME(name=pattern))
        else:
            remedy = "Mend or remove it; a pattern matches whole names or whole scopes."
            report.add_faults([Fault(Kind.OPTION, cause, remedy)])


def _unfilled(plans: Plans, loaded: dict[int, Result], missing: list[Variable], model: Model) -> list[Fault]:
    if any(plan.faults and not plan.assignments and not plan.refused() for plan in plans.values()):
        return []  # that fault says more
    left_alone = _left_alone(plans, loaded)
    skipped = (variable for plan in plans.values() for fault in plan.skipped for variable in fault.variables)
    unfilled = missing + [
        v for v in skipped if v.role == roles.WEIGHT and v.identity not in loaded and v not in left_alone
    ]
    if not unfilled:
        return []
    strangers = set(model.variables).difference(unfilled)
    others = [name for variable in strangers if variable.role == roles.WEIGHT for name in variable.aliases()]
    names = folded([variable.shown for variable in unfilled], among=[*others, ""])
    cause = f"strict is set, and {counted(len(unfilled), 'weight')} would keep the initial value: {names}"
    return [Fault(Kind.UNFILLED, cause, "Give them a source, or name them in ignore=.")]
