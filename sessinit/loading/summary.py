"""From the plans of a chain to one report."""

import math
from collections import Counter
from dataclasses import dataclass

from sessinit.core import roles
from sessinit.core.errors import some
from sessinit.core.hint import Hint
from sessinit.core.live import Variable
from sessinit.core.text import counted
from sessinit.loading.chain import Chain, Foreign
from sessinit.matching import hints
from sessinit.matching.plan import Plan
from sessinit.report.folding import fold
from sessinit.report.outcome import Loaded, SourceUse
from sessinit.report.report import Report
from sessinit.report.sections import fold_faults
from sessinit.targets.target import Target


@dataclass(slots=True)
class Win:
    """The last word on a variable."""

    variable: Variable
    link: int
    entries: tuple[str, ...]
    loaded: Loaded
    warning: str = ""


def _size(variable: Variable) -> int:
    return math.prod(size or 0 for size in variable.shape or ()) if variable.role == roles.WEIGHT else 0


def _names(names: list[str]) -> str:
    return ", ".join(name for name, _ in fold(names))


def summarise(chain: Chain, plans: dict[int, Plan], wins: dict[int, Win], target: Target, final: bool) -> Report:
    """`final`: the model is complete, so what is still missing is known."""
    report = Report(faults=list(chain.faults), warnings=list(chain.warnings), notes=list(chain.notes))
    missing = _sort_variables(report, plans, wins, target, final)
    counts = Counter(win.link for win in wins.values())
    for link, plan in plans.items():
        _add_source(report, plan, counts[link], f"{plan.listing.path}: " if len(chain.links) > 1 else "")
    by_warning: dict[str, list[str]] = {}
    for variable in target.model.variables:
        if (win := wins.get(variable.identity)) and win.warning:
            by_warning.setdefault(win.warning, []).append(variable.name)
    report.warnings += [f"Had to {warning}: {_names(names)}" for warning, names in by_warning.items()]
    foreign = [link.name for link in chain.links if isinstance(link, Foreign)]
    if foreign:
        report.notes.append(f"What {some(foreign)} sets is not known to this report.")
    if not final:
        return report
    _judge_patterns(report, list(plans.values()))
    unfilled = missing + [
        variable
        for plan in plans.values()
        for variable in plan.misfits
        if variable.role == roles.WEIGHT
        and variable.identity not in wins
        and not any(variable in p.left_alone for p in plans.values())
    ]
    hopeless = chain.faults or any(plan.faults and not plan.assignments and not plan.refused for plan in plans.values())
    if chain.strict and unfilled and not hopeless:
        report.faults.append(
            f"strict is set, and {counted(len(unfilled), 'weight')} would keep the initial value: "
            f"{_names([variable.name for variable in unfilled])}. Give them a source, or name them in ignore=."
        )
    for plan in plans.values():
        origin = f" (for {plan.listing.path})" if len(plans) > 1 else ""
        report.hints += [Hint(hint + origin, hint.options) for hint in hints.suggest(plan, target.model, missing)]
    return report


def _sort_variables(
    report: Report, plans: dict[int, Plan], wins: dict[int, Win], target: Target, final: bool
) -> list[Variable]:
    """Enter each variable as loaded, skipped or missing, and return the missing weights."""
    misfits = {variable: cause for plan in plans.values() for variable, cause in plan.misfits.items()}
    reasons = {variable: cause for plan in plans.values() for variable, cause in plan.left_alone.items()} | misfits
    causes = {variable: cause for plan in plans.values() for variable, cause in plan.pairing.causes.items()}
    refused = {variable for plan in plans.values() for variable in plan.refused}
    missing, stale = [], []
    for variable in target.model.variables:
        win = wins.get(variable.identity)
        if variable.optional and not win:
            continue
        report.variables += 1
        report.parameters += _size(variable)
        if variable.role != roles.WEIGHT:
            report.training_state.add(variable.name)
        if win:
            report.loaded[variable.name] = win.loaded
            report.parameters_loaded += _size(variable)
        elif variable in reasons:
            report.skipped[variable.name] = reasons[variable]
        elif variable not in refused and plans:
            report.missing.append(variable.name)
            missing += [variable] * (variable.role == roles.WEIGHT)
        if final and plans and not win and variable not in refused:
            follows = target.writer.why_stale(variable)
            stale += [variable.name] * bool(follows)
            if cause := causes.get(variable) or follows:
                report.causes[variable.name] = cause
    if stale:
        report.warnings.append(
            f"The initialisers of {_names(stale)} read other variables, but they keep their old values from before "
            "the load. Run those initialisers again to make them follow."
        )
    skipped = [(variable, cause) for variable, cause in misfits.items() if variable.role == roles.WEIGHT]
    report.warnings += ["Skipped " + line for line in fold_faults(f"{v.name}: {cause}" for v, cause in skipped)]
    if state := len(misfits) - len(skipped):
        report.warnings.append(f"Skipped {counted(state, 'variable')} of training state that did not fit.")
    return missing


def _add_source(report: Report, plan: Plan, count: int, origin: str) -> None:
    listing = plan.listing
    report.sources.append(SourceUse(listing.path, listing.format, plan.pairing.scheme, count))
    report.faults += [fault if fault.startswith(origin) else origin + fault for fault in dict.fromkeys(plan.faults)]
    report.warnings += listing.warnings + [origin + warning for warning in dict.fromkeys(plan.warnings)]
    report.notes += listing.notes + [origin + note for note in plan.pairing.notes]
    if waiting := sum(map(len, plan.waiting.values())):
        report.notes.append(f"{origin}{counted(waiting, 'value')} will be set when the optimizer creates its slots.")
    for name in [*plan.unused, *plan.ignored_entries]:
        entry = listing.entries[name]
        if name not in plan.ignored_entries:
            report.unused.append(entry.label)
        elif entry.label not in report.loaded:
            report.skipped.setdefault(entry.label, plan.ignored_entries[name])
        if entry.role != roles.WEIGHT:
            report.training_state.add(entry.label)


def _judge_patterns(report: Report, plans: list[Plan]) -> None:
    """A pattern that several sources share has done its job if it hit in any of them."""
    for option, pattern in sorted({idle for plan in plans for idle in plan.idle_patterns}):
        given = [plan for plan in plans if pattern in (getattr(plan.options, option) or ())]
        if not all((option, pattern) in plan.idle_patterns for plan in given):
            continue
        message = f"The {option} pattern '{pattern}' hits nothing"
        if option == "ignore":
            report.warnings.append(f"{message}. A pattern matches whole names, as in 'head/*'.")
        elif not any(plan.faults for plan in given):
            report.faults.append(f"{message} that is loaded. Mend or remove it; a pattern matches whole names.")
