"""From the plans of a chain to one report."""

import math
from collections import Counter
from dataclasses import replace

from sessinit.advice import hints, side_by_side
from sessinit.backends.freezing import Freezer
from sessinit.backends.target import Target
from sessinit.conventions import state_names
from sessinit.conventions.leaf_names import scope_of
from sessinit.core import roles
from sessinit.core.errors import some
from sessinit.core.faults import Fault, Kind
from sessinit.core.hint import Hint
from sessinit.core.live import Variable
from sessinit.core.text import counted
from sessinit.core.urls import redacted
from sessinit.core.value import label_of
from sessinit.core.warnings import Warn, WarningText
from sessinit.loading import half_loaded, missing_state, provenance
from sessinit.loading.chain import OpenChain
from sessinit.loading.match import Plans
from sessinit.loading.provenance import Provenance, Provenances
from sessinit.matching.patterns import with_scopes
from sessinit.planning.plan import Assignment, Plan
from sessinit.report.name_lists import folded
from sessinit.report.outcome import Loaded, Problem, SourceUse
from sessinit.report.paragraphs import fold_faults
from sessinit.report.report import Report


def summarise(
    opened: OpenChain, plans: Plans, loaded: Provenances, target: Target, faults: list[Fault], final: bool
) -> Report:
    """`faults`: those that belong to no plan. `final`: the model is complete, so what is still missing is known."""
    summary = _Summary(opened, plans, loaded, target)
    chain, report = opened.chain, summary.report
    report.add_faults(faults)
    report._make_mapping = provenance.mapping_maker(plans, loaded, target.model)
    summary.add_loaded()
    if plans:
        summary.add_unloaded()
        summary.add_sources()
        summary.add_missing_state(final)
    if chain.foreign:
        report.notes.append(f"What {some(chain.foreign)} sets is not known to this report.")
    if final:
        report._freezer = Freezer(target.objects, (identity for identity, last in loaded.items() if last.is_whole))
    if final and plans:
        summary.add_causes()
        _judge_patterns(report, list(plans.values()))
        if chain.strict and not faults:
            summary.judge_strictly()
        summary.judge_half_loads()
        summary.add_advice()
    return report


class _Summary:
    """A report in the making. `summarise` calls the methods in the order in which they stand."""

    def __init__(self, opened: OpenChain, plans: Plans, loaded: Provenances, target: Target) -> None:
        self.chain, self.plans, self.loaded = opened.chain, plans, loaded
        self.model, self.writer = target.model, target.writer
        self.paths = {position: source.path for position, source in opened.sources.items()}
        notes = list(map(redacted, self.chain.notes))
        self.report = Report(warnings=list(self.chain.warnings), notes=notes, resumed=self.chain.resumed)
        self.without_value = [variable for variable in self.model.variables if variable.identity not in loaded]
        self.skipped = [fault for plan in plans.values() for fault in plan.skipped]
        self.left_alone = _left_alone(plans, loaded)
        self.missing: list[Variable] = []  # the weights that are neither loaded, skipped nor refused

    def _unloaded(self) -> list[Variable]:
        """Those of the variables without a value that the report must account for."""
        return [v for v in self.without_value if not v.optional and v.name not in self.report.loaded]

    def _origin(self, plan: Plan) -> str:
        return plan.listing.path if len(self.chain.links) > 1 else ""

    def add_loaded(self) -> None:
        """Count all variables, and enter those that get a value."""
        report = self.report
        by_warning: dict[str, list[str]] = {}
        for variable in self.model.variables:
            name, last = variable.name, self.loaded.get(variable.identity)
            if variable.optional and not last:
                continue
            size = math.prod(variable.sizes) if variable.role == roles.WEIGHT else 0
            report.variables += 1
            report.parameters += size
            if variable.role != roles.WEIGHT:
                report.training_state.add(name)
            if (shown := variable.shown) != name:
                report.shown[name] = shown
            if last:
                report.loaded[name] = _record(variable, last, self.paths[last.position])
                report.parameters_loaded += size
                if isinstance(last.how, Assignment) and last.how.fit and last.how.fit.warning:
                    by_warning.setdefault(last.how.fit.warning, []).append(shown)
        for average, weight in self.model.averages.items():
            if average.name not in report.loaded and (its := report.loaded.get(weight.name)):
                steps = (*its.steps, "start from the loaded weight")
                report.loaded[average.name] = Loaded.of(average.original, its.source, its.entry, steps, its.reason)
        report.warnings += [Warn.FITTED(step=warning, names=folded(names)) for warning, names in by_warning.items()]

    def add_unloaded(self) -> None:
        """Enter each other variable as skipped or missing."""
        reasons = self.left_alone | {v: fault.reason() for fault in self.skipped for v in fault.variables}
        refused = {variable for plan in self.plans.values() for variable in plan.refused()}
        for variable in self._unloaded():
            if variable in reasons:
                self.report.skipped[variable.name] = reasons[variable]
            elif variable not in refused:
                self.report.missing.append(variable.name)
                if variable.role == roles.WEIGHT:
                    self.missing.append(variable)
        self.report.warnings += _warnings_of(self.skipped)

    def add_sources(self) -> None:
        counts = Counter(last.position for last in self.loaded.values())
        beneath = {position for last in self.loaded.values() if last.earlier for position in last.positions()}
        for position, plan in self.plans.items():
            if not counts[position] and position not in beneath and plan.filled():
                self.report.warnings.append(Warn.OVERRIDDEN(path=plan.listing.path))
            _add_source(self.report, plan, counts[position], self._origin(plan))

    def add_missing_state(self, final: bool) -> None:
        self.report.warnings += missing_state.warnings(self.plans.values(), self.without_value, self.loaded.keys())
        if resumed := self.chain.resumed:
            for plan in self.plans.values():
                faults = missing_state.unresumed(plan, self.model, self.without_value, resumed.step, final)
                self.report.add_faults(faults)

    def add_causes(self) -> None:
        """Say what more is known of the variables that stay as they are."""
        report = self.report
        causes = {variable: cause for plan in self.plans.values() for variable, cause in plan.causes.items()}
        unloaded = [v for v in self._unloaded() if report.ok or v in causes]
        stale = self.writer.stale(unloaded, (v for v in self.model.variables if v.name in report.loaded))
        report.causes = {v.name: cause for v in unloaded if (cause := causes.get(v) or stale.get(v))}
        empty = self.writer.uninitialised(unloaded) if report.ok else []
        if behind := [variable.shown for variable in stale if variable not in empty]:
            report.warnings.append(Warn.STALE(names=folded(behind)))
        if empty:
            report.warnings.append(Warn.UNINITIALISED(names=folded(variable.shown for variable in empty)))

    def judge_strictly(self) -> None:
        if any(plan.faults and not plan.assignments and not plan.refused() for plan in self.plans.values()):
            return  # that fault says more
        skipped = (v for fault in self.skipped for v in fault.variables if v.role == roles.WEIGHT)
        unfilled = self.missing + [v for v in skipped if v.identity not in self.loaded and v not in self.left_alone]
        if unfilled:
            others = [
                name for variable in set(self.model.weights()).difference(unfilled) for name in variable.aliases()
            ]
            names = folded([variable.shown for variable in unfilled], among=[*others, ""])
            cause = f"strict is set, and {counted(len(unfilled), 'weight')} would keep the initial value: {names}"
            self.report.add_faults([Fault(Kind.UNFILLED, cause, "Give them a source, or name them in ignore=.")])

    def judge_half_loads(self) -> None:
        for position, plan in self.plans.items():
            self.report.add_faults(half_loaded.faults(position, plan, self.loaded, self.model), self._origin(plan))

    def add_advice(self) -> None:
        for plan in self.plans.values():
            origin = f" (for {plan.listing.path})" if len(self.plans) > 1 else ""
            found = hints.suggest(plan, self.model, self.missing)
            self.report.hints += [Hint(hint + origin, hint.options) for hint in found]
        if not self.report.hints:
            self.report.sides = side_by_side.table(self.plans.values(), self.missing)


def _left_alone(plans: Plans, loaded: Provenances) -> dict[Variable, str]:
    """Why each variable may stay unloaded. An ignored layer that a later source fills in part has no such excuse."""
    reasons: dict[Variable, str] = {}
    for position, plan in plans.items():
        later = (v for v in plan.left_alone if v.identity in loaded and loaded[v.identity].position > position)
        begun = {group for v in later if v.role == roles.WEIGHT for group in _layers_around(v, plan)}
        for variable, why in plan.left_alone.items():
            if not begun or variable.role != roles.WEIGHT or begun.isdisjoint(_layers_around(variable, plan)):
                reasons[variable] = why
    return reasons


def _layers_around(variable: Variable, plan: Plan) -> list[object]:
    """Its own layer, and the enclosing ones that the source's `ignore` names."""
    ignored = {pattern.removesuffix("/*") for pattern in plan.options.ignore}
    scopes = (scope for name in variable.aliases() for scope in with_scopes(name)[1:] if scope in ignored)
    return [half_loaded.layer_of(variable), *scopes] if scope_of(variable.name) else []


def _record(variable: Variable, last: Provenance, path: str) -> Loaded:
    how = last.how
    if isinstance(how, Assignment):
        label, steps = label_of(how.value), how.value.steps + (how.fit.steps if how.fit else ())
    else:
        label = " + ".join(entry.label for entry in last.entries)
        steps = ("through its layer's load_own_variables",) if variable.is_tensor else ()
    return Loaded.of(variable.original, path, label, steps, how.reason)


def _warnings_of(skipped: list[Fault]) -> list[WarningText]:
    """Skipped weights are named, and skipped training state is only counted."""
    state = {fault for fault in skipped if fault.variables and all(v.role != roles.WEIGHT for v in fault.variables)}
    lines = fold_faults(Problem.of(replace(fault, remedy="")) for fault in skipped if fault not in state)
    if state:
        lines.append(f"{counted(len(state), 'variable')} of training state that did not fit.")
    return [Warn.SKIPPED(what=line) for line in lines]


def _add_source(report: Report, plan: Plan, count: int, origin: str) -> None:
    """`origin`: the source's path, if the chain has several."""
    listing, lead = plan.listing, origin and f"{origin}: "
    report.sources.append(SourceUse(listing.path, listing.format, plan.scheme, count))
    report.add_faults(plan.faults, origin)
    report.warnings += listing.warnings + [
        Warn.IN_SOURCE(path=listing.path, warning=warning) if origin else warning
        for warning in dict.fromkeys(plan.warnings)
    ]
    report.notes += listing.notes + [lead + note for note in plan.notes]
    if waiting := sum(map(len, plan.waiting.values())):
        report.notes.append(f"{lead}{counted(waiting, 'value')} will be set when the optimizer creates its slots.")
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
