"""The first step of a load: a plan for each source."""

from dataclasses import replace

import numpy as np

from sessinit.backends import variables
from sessinit.backends.target import Target
from sessinit.core.conversions import computable
from sessinit.core.errors import SessInitError, some
from sessinit.core.faults import Fault, Kind, unreadable
from sessinit.core.live import Model
from sessinit.core.stored import Averages
from sessinit.loading.chain import OpenChain
from sessinit.mappings import addresses
from sessinit.matching.options import Identities, Options
from sessinit.matching.request import Request
from sessinit.planning.narrowing import Narrowing
from sessinit.planning.plan import Plan
from sessinit.planning.planner import make_plan, plan_for
from sessinit.sources.source import Source

Plans = dict[int, Plan]  # by position in the chain
_LONG_CHAIN = 4
_LEAST_COSINE = 0.6


def match(opened: OpenChain, target: Target, partial: bool = False, resumes_optimizer: bool = False) -> Plans:
    """`partial`: the model is still being built. `resumes_optimizer`: only the run's own save may set it."""
    plans, narrowing = {}, Narrowing(target.model)
    for position, source in opened.sources.items():
        link = opened.link(position)
        options = (
            replace(link.options, weights_only=True) if resumes_optimizer and not link.options.resumes else link.options
        )
        options, strangers = _with_identities(options, target.model)
        if link.matcher is None:
            is_long = len(opened.sources) >= _LONG_CHAIN
            plan = make_plan(
                source, narrowing.for_source(source, options) if is_long else target.model, options, partial
            )
            plan = _by_values(plan, source, target.model, partial) or plan
            plans[position] = _with_its_averages(plan, source, target.model, partial)
        else:
            request = Request(source, target.model, options, partial)
            plans[position] = plan_for(request, link.matcher.pair(request))
        if not partial:
            plans[position] = plans[position].with_faults(strangers)
    return plans


def _with_identities(options: Options, model: Model) -> tuple[Options, list[Fault]]:
    """Find the variables in `ignore` and `only`. One that the target lacks is a fault, as an idle pattern is."""
    if not options.ignore_variables and not options.only_variables:
        return options, []
    identities, faults = [], []
    for option, given in (("ignore", options.ignore_variables), ("only", options.only_variables)):
        found = list(variables.find(model, given))
        identities.append(frozenset(listed.identity for _, listed in found if listed))
        if strangers := [variables.own_name(variable) for variable, listed in found if listed is None]:
            cause = f"{option}= has variables that the target does not: {some(strangers)}"
            faults.append(Fault(Kind.OPTION, cause, "Pass the target's own variables, or their names."))
    return replace(options, named=Identities(*identities)), faults


def _by_values(plan: Plan, source: Source, model: Model, partial: bool) -> Plan | None:
    """Where no name fits a port's mapping, find its tensors by their checksums. Libraries rename some on loading."""
    mapping = plan.options.mapping
    if mapping is None or not any(fault.kind is Kind.NO_MATCH for fault in plan.faults):
        return None
    try:
        names = addresses.names_by_value(source, mapping)
    except SessInitError as error:
        return replace(plan, faults=(unreadable(error),))
    second = make_plan(source, model, replace(plan.options, rename=lambda name: names.get(name, name)), partial)
    note = (
        "Its names are not the mapping's, and its tensors were known by their values. "
        "Save this report's mapping for fine-tuned files with these names."
    )
    return None if second.faults else replace(second, notes=(*second.notes, note))


def _with_its_averages(plan: Plan, source: Source, model: Model, partial: bool) -> Plan:
    """Where a file does not say which slots are its weights' averages, tell that by their values and match again."""
    try:
        found = next((each for each in plan.possible_averages if _are_averages(each, source)), None)
    except SessInitError as error:
        return replace(plan, faults=(unreadable(error),))
    return plan if found is None else make_plan(replace(source, averages=found), model, plan.options, partial)


def _are_averages(averages: Averages, source: Source) -> bool:
    """Whether each has about its weight's direction, unlike a momentum. Vectors count only if there is no matrix."""
    for entry in [entry for entry in averages if len(entry.shape) > 1] or averages:
        weight, average = (computable(source.value_of(each)).ravel() for each in (entry, *averages[entry]))
        length, its_length = float(np.linalg.norm(weight)), float(np.linalg.norm(average))
        if not (its_length >= length / 10 and np.dot(weight, average) >= length * its_length * _LEAST_COSINE):
            return False
    return True
