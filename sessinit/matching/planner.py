"""From a source's listing, a model's listing and the options to a plan that holds every fault at once."""

import functools
from dataclasses import replace

from sessinit.core import roles
from sessinit.core.errors import some
from sessinit.core.live import Model, Variable
from sessinit.core.stored import OBJECT_GRAPH, Listing
from sessinit.core.value import Value
from sessinit.matching.by_name import pair_by_name
from sessinit.matching.conversion import Converter
from sessinit.matching.fit import fit
from sessinit.matching.options import Options
from sessinit.matching.places import pair_by_structure
from sessinit.matching.plan import Assignment, Context, Pair, Pairing, Plan
from sessinit.transforms.regroup import Regroup

TRAINING_STATE = "training state, and weights_only is set"


def match(listing: Listing, model: Model, options: Options, partial: bool = False) -> Plan:
    """`partial`: the model is still being built, so what is absent is no fault yet."""
    context = Context(listing, model, options, partial)
    return _Planner(context, _pairing(context)).run()


def _pairing(context: Context) -> Pairing:
    regroups = any(isinstance(how, Regroup) for how in context.options.transform.values())
    walked = None if context.torch or regroups else pair_by_structure(context)
    if walked is None:
        return pair_by_name(context)
    found = walked.weights()
    complete = len(found) >= sum(variable.role == roles.WEIGHT for variable in context.model.variables)
    # Two checkpoints' labels are the user's own words; variable names must not paper over a difference.
    labels_bind = context.model.is_bundle and context.listing.structure == OBJECT_GRAPH and not context.options.rename
    if complete or walked.doubts or walked.faults or (labels_bind and (walked.pairs or context.model.is_checkpoint)):
        return walked
    named = pair_by_name(context)
    entries = {pair.variable: pair.values[0].entries for pair in named.pairs}
    agrees = all(entries.get(pair.variable) == pair.values[0].entries for pair in walked.pairs)
    better = len(named.weights()) > len(found) or (not found and bool(named.doubts))
    return named if better and agrees and not walked.handovers and not walked.waiting else walked


class _Planner:
    def __init__(self, context: Context, pairing: Pairing) -> None:
        self.context, self.pairing = context, pairing
        self.listing, self.options = context.listing, context.options
        self.plan = Plan(
            self.listing, self.options, pairing, faults=list(pairing.faults), warnings=list(pairing.warnings)
        )
        self.convert = Converter(self.plan)
        self.ignored: dict[str, str] = {}
        self.used: set[str] = set()
        self.taken_whole: set[Variable] = set()

    def run(self) -> Plan:
        self.leave_alone()
        by_variable: dict[Variable, list[Pair]] = {}
        for pair in self.pairing.pairs:
            by_variable.setdefault(pair.variable, []).append(pair)
            for value in pair.values:
                self.used.update(value.entries)
        for variable, pairs in by_variable.items():
            self.assign(variable, pairs)
        self.hand_over()
        self.settle_doubts()
        self.account_for_entries()
        if not self.context.partial:
            self.judge()
        return self.plan

    def entry_names(self, entry: str) -> list[str]:
        return self.context.stored_names(entry) + self.pairing.names.get(entry, [])

    def leave_alone(self) -> None:
        ignore = self.context.ignore
        for name in self.listing.entries if ignore else ():
            if hits := ignore.matching(self.entry_names(name)):
                self.ignored[name] = f"ignored by '{hits[0]}'"
        for variable in self.context.model.variables if ignore or self.options.weights_only else ():
            if ignore and (hits := ignore.matching(variable.aliases())):
                self.plan.left_alone[variable] = f"ignored by '{hits[0]}'"
            elif self.options.weights_only and variable.role != roles.WEIGHT:
                self.plan.left_alone[variable] = TRAINING_STATE

    def ignored_as(self, pair: Pair) -> str:
        names = [entry for value in pair.values for entry in value.entries]
        if self.options.ema:
            names += [weight for name in names if (weight := self.averaged.get(name))]
        return next((self.ignored[name] for name in names if name in self.ignored), "")

    @functools.cached_property
    def averaged(self) -> dict[str, str]:
        return {average: weight for weight, average in self.listing.averages.items()}

    def assign(self, variable: Variable, pairs: list[Pair]) -> None:
        plan = self.plan
        if len(pairs) > 1:
            pairs = list({tuple((v.entries, v.steps) for v in pair.values): pair for pair in pairs}.values())
        wanted = [pair for pair in pairs if not self.ignored_as(pair)] if self.ignored else pairs
        if not wanted:
            plan.left_alone.setdefault(variable, self.ignored_as(pairs[0]))
        elif len(wanted) < len(pairs) and plan.left_alone.get(variable) != TRAINING_STATE:
            plan.left_alone.pop(variable, None)  # the pattern chose between two entries for a tied variable
        if not self.taken_whole.issuperset(variable.follows):
            plan.left_alone.setdefault(variable, "its variable was not loaded as stored")
        if variable in plan.left_alone:
            return
        values = [self.converted(pair) for pair in wanted]
        value = values[0]
        if value is None or not all(values):
            return
        assignment = Assignment(variable, value, tuple(filter(None, values[1:])))
        if value.shape is None or value.runs_user_code or fit_assignment(plan, assignment, value.shape, value.dtype):
            plan.assignments.append(assignment)
            assignment.transformed = variable in self.convert.transformed
            if not assignment.transformed:
                self.taken_whole.add(variable)

    def converted(self, pair: Pair) -> Value | None:
        if not pair.recipe and not self.convert.transforms:
            return pair.values[0]
        stored = [name for entry in pair.values[0].entries for name in self.entry_names(entry)]
        return self.convert(pair, [*pair.variable.aliases(), *pair.names, *stored])

    def hand_over(self) -> None:
        for handover in self.pairing.handovers:
            self.used.update(handover.entries.values())
            if reason := next((self.ignored[name] for name in handover.entries.values() if name in self.ignored), ""):
                self.plan.left_alone.update(dict.fromkeys(handover.variables, reason))
                continue
            wanted = [variable for variable in handover.variables if variable not in self.plan.left_alone]
            for variable in wanted:
                if self.convert.transforms.matching(variable.aliases()):
                    self.plan.fault(variable, "its layer loads its values itself, so transform= cannot apply to it.")
            if wanted or not handover.variables:
                spare = [variable for variable in handover.variables if variable in self.plan.left_alone]
                self.plan.handovers.append(replace(handover, variables=wanted, spare=spare))

    def settle_doubts(self) -> None:
        for doubt in self.pairing.doubts:
            self.used.update(doubt.entries)
            variables = [variable for variable in doubt.variables if variable not in self.plan.left_alone]
            if not variables or all(entry in self.ignored for entry in doubt.entries):
                self.plan.left_alone.update(dict.fromkeys(variables, self.ignored[doubt.entries[0]]))
            elif doubt.skippable and self.options.ignore_mismatch:
                self.plan.misfits.update(dict.fromkeys(variables, doubt.message.partition(". ")[0]))
            else:
                self.plan.refused.update(variables)
                self.plan.faults.append(doubt.message)

    def account_for_entries(self) -> None:
        waiting = {} if self.options.weights_only else self.pairing.waiting
        self.plan.waiting = {
            optimizer: kept
            for optimizer, names in waiting.items()
            if (kept := [n for n in names if n not in self.ignored])
        }
        self.used.update(name for names in self.plan.waiting.values() for name in names)
        if self.options.ema:
            self.used.update([self.averaged[name] for name in self.used if name in self.averaged])
        for name, entry in self.listing.entries.items():
            if name in self.used or entry.role == roles.METADATA:
                continue
            if name in self.ignored:
                self.plan.ignored_entries[name] = self.ignored[name]
            else:
                self.plan.unused.append(name)

    def judge(self) -> None:
        """The faults that only the whole model shows."""
        plan, model = self.plan, self.context.model
        for variable in plan.left_alone:  # a pattern for something left alone is not idle
            self.convert.transforms.matching(variable.aliases())
            self.convert.layouts.matching(variable.aliases())
        patterns = {
            "ignore": self.context.ignore,
            "transform": self.convert.transforms,
            "layout": self.convert.layouts,
        }
        plan.idle_patterns = {(option, pattern) for option, given in patterns.items() for pattern in given.idle()}
        averages = self.listing.averages or any(roles.EMA_SUFFIX in name for name in self.listing.entries)
        if self.options.ema and not averages:
            plan.warnings.append("ema=True, but it holds no moving averages; the plain weights were taken.")
        unused = [e for name in plan.unused if (e := self.listing.entries[name]).role == roles.WEIGHT]
        ignore = self.context.ignore
        unbuilt = [names[0] for names in model.unbuilt if not ignore.matching([*names, *(f"{n}/" for n in names)])]
        plan.idle_patterns -= {("ignore", pattern) for pattern in ignore.hit}
        weightless = not any(variable.role == roles.WEIGHT for variable in model.variables)
        if not model.variables or (weightless and unused) or (unbuilt and (unused or self.pairing.doubts)):
            what = f"is not fully built: {some(unbuilt)} made no variables yet" if unbuilt else "has no weights"
            plan.faults[:] = [
                f"the model {what}. Build it first (call it once on a batch), or load inside "
                "`with init.deferred(model):`, which fills variables as they are created."
                + " To load counters alone, ignore= the stored weights."
                * (weightless and bool(model.variables))
            ]
            return
        if unbuilt:
            self.pairing.notes.append(f"Not built, so nothing is loaded into: {some(unbuilt)}.")
        if plan.faults:
            return
        wanted = [v for v in model.variables if v.role == roles.WEIGHT and v not in plan.left_alone and not v.optional]
        matched = self.pairing.pairs or self.pairing.handovers or self.pairing.doubts
        if not matched or (unused and wanted and not self.pairing.weights() and not self.pairing.doubts):
            stored = some((e.label for e in unused or self.listing.entries.values()), 3) or "nothing"
            what = "only counters and training state match, and none of its weights" if matched else "nothing matches"
            plan.faults.append(
                f"{what}. It has {stored}; the model has {some((v.name for v in wanted or model.variables), 3)}. "
                "Check the path, or bring the names together with prefix= or rename=."
            )


def fit_assignment(plan: Plan, assignment: Assignment, shape: tuple[int, ...], dtype: str) -> bool:
    """Record how the value fits its variable, or that it does not."""
    variable, value = assignment.variable, assignment.value
    exact = plan.options.exact and not value.runs_user_code
    outcome = fit(shape, dtype, variable.shape, variable.dtype, exact, value.untyped)
    if value.runs_user_code and (outcome.problem or any(step.startswith("reshape") for step in outcome.steps)):
        plan.fault(
            variable,
            f"its transform returned {dtype} {shape}, and it needs {variable.dtype} {variable.shape}.",
        )
    elif outcome.problem:
        if shape != variable.shape:
            plan.wrong_shapes[variable] = shape
        done = f", after {', '.join(value.steps)}" if value.steps else ""
        plan.misfit(variable, f"{outcome.problem} (from '{plan.listing.entries[value.entries[0]].label}'{done})")
    else:
        assignment.steps, assignment.warning = outcome.steps, outcome.warning
        return True
    return False
