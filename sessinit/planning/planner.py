"""From two listings and the options to a plan that holds every fault at once.

1. `matchers.choose` gives the pairs.
2. `decode` turns stored codes and factors into weights, and `lora` and `vocabularies` pair what is no plain weight.
3. `Exemptions` applies `ignore` and `only`, the `Converter` applies `ema`, `layout` and `transform`, and `fit` compares
   shapes and dtypes. A slot is converted as its weight is.
4. `whole_model` adds the faults that no single pair shows.
"""

from collections import defaultdict
from dataclasses import replace

from sessinit.core import roles
from sessinit.core.conversions import Average
from sessinit.core.entries import Entry, Shape
from sessinit.core.faults import Fault, Kind, misfit
from sessinit.core.live import Model, Optimizer, Variable
from sessinit.core.stored import Listing
from sessinit.core.value import Value, conversions_in, known_shape, substitute
from sessinit.decoding import lora
from sessinit.decoding.conversion_options import Converter
from sessinit.decoding.decode import decode
from sessinit.matching.options import Options
from sessinit.matching.pairing import Handover, Pair, Pairing
from sessinit.matching.request import Request
from sessinit.planning import matchers, vocabularies, whole_model
from sessinit.planning.exemptions import Exemptions
from sessinit.planning.fit import Fit, fit
from sessinit.planning.plan import Assignment, Plan

_WITH_ITS_WEIGHT = "its weight was not loaded as stored"


def make_plan(listing: Listing, model: Model, options: Options, partial: bool = False) -> Plan:
    """`partial`: the model is still being built, so what is absent is no fault yet."""
    request = Request(listing, model, options, partial)
    pairing = matchers.choose(request)
    if not pairing.interpreted:
        decode(request, pairing)
        lora.pair_adapters(request, pairing)
    elif listing.adapters:
        lora.check_mapped(request, pairing)
    vocabularies.pair_the_rest(request, pairing)
    return plan_for(request, pairing)


def plan_for(request: Request, pairing: Pairing) -> Plan:
    planner = _Planner(request, pairing)
    plan = planner.plan()
    if not request.partial:  # until then an embedding may be yet to come
        plan = vocabularies.consistent_with_embeddings(plan, request.model)
        plan = whole_model.checked(plan, request, pairing, planner.exemptions)
    return whole_model.with_averages_required(plan, request, pairing)


def fitted(
    variable: Variable, value: Value, shape: Shape, dtype: str, options: Options, listing: Listing
) -> Fit | Fault:
    """How a value of this shape and dtype goes into the variable, or why it does not."""
    by_user = value.runs_user_code
    outcome = fit(shape, dtype, variable.shape, variable.dtype, options.exact and not by_user, value.untyped)
    if by_user and (outcome.problem or outcome.reshapes):
        cause = f"its transform returned {dtype} {shape}, and it needs {variable.dtype} {variable.shape}"
        return Fault(Kind.TRANSFORM, cause, variable=variable)
    if outcome.problem:
        after = f", after {', '.join(value.steps)}" if value.steps else ""
        return misfit(
            variable, outcome.problem + after, value.entries, shape if shape != variable.shape else None, listing
        )
    return outcome


class _Planner:
    def __init__(self, request: Request, pairing: Pairing) -> None:
        self.request, self.pairing = request, pairing
        self.exemptions, self.convert = Exemptions(request, pairing), Converter(request, pairing)
        self.left_alone: dict[Variable, str] = {}
        self.assignments: dict[Variable, Assignment] = {}
        self.first: dict[Variable, Pair] = {}  # of each variable's pairs
        self.faults: list[Fault] = []
        self.hit: set[str] = set()  # the patterns of layout and transform

    def plan(self) -> Plan:
        request, pairing = self.request, self.pairing
        unpaired = _unpaired(request.listing, pairing)
        first, several = self.first, defaultdict(list)
        for pair in pairing.pairs:
            if first.setdefault(pair.variable, pair) is not pair:
                several[pair.variable].append(pair)
        for variable in sorted(request.model.variables, key=lambda variable: bool(variable.follows)):
            self._assign(variable, [first[variable], *several.get(variable, ())] if variable in first else [])
        handovers = tuple(filter(None, map(self._hand_over, pairing.handovers)))
        self.faults += filter(None, map(self._unsettled, pairing.doubts))
        ignored, waiting = self.exemptions.entries, self._waiting()
        assigned = (entry for assignment in self.assignments.values() for entry in assignment.value.entries)
        left = set(unpaired).difference(assigned, *waiting.values())
        others = [entry for entry in unpaired if entry in left]
        patterns = {"transform": self.convert.transforms, "layout": self.convert.layouts}
        idle = {(option, pattern) for option, given in patterns.items() for pattern in set(given.all) - self.hit}
        return Plan(
            request.listing,
            request.options,
            pairing.scheme,
            tuple(self.assignments.values()),
            handovers,
            left_alone=self.left_alone,
            ignored={entry: ignored[entry] for entry in others if entry in ignored},
            unused=tuple(entry for entry in others if entry not in ignored),
            waiting=waiting,
            causes=pairing.causes,
            names=pairing.names,
            expected=pairing.expected,
            wrapper=pairing.wrapper,
            possible_averages=tuple(pairing.possible_averages),
            is_stated=pairing.interpreted,
            prefixes=tuple(pairing.prefixes),
            idle_patterns=frozenset(idle),
            warnings=tuple(pairing.warnings),
            notes=tuple(pairing.notes),
        ).with_faults([*pairing.faults, *self.faults])

    def _waiting(self) -> dict[Optimizer, list[Entry]]:
        """The wanted entries of slots that do not exist yet."""
        if self.request.options.weights_only:
            return {}
        ignored = self.exemptions.entries
        waiting = {o: [e for e in entries if e not in ignored] for o, entries in self.pairing.waiting.items()}
        return {optimizer: entries for optimizer, entries in waiting.items() if entries}

    def _note_patterns(self, names: list[str]) -> None:
        self.hit.update(self.convert.transforms.matching(names), self.convert.layouts.matching(names))

    def _assign(self, variable: Variable, pairs: list[Pair]) -> None:
        if len(pairs) > 1:
            pairs = list({(pair.value, pair.partners): pair for pair in reversed(pairs)}.values())[::-1]
        why = self.exemptions.of_variable(variable, pairs)
        if pairs and not why and variable.follows:
            why = self._follow(variable, pairs[0])
        if why:
            self.left_alone[variable] = why
        if why or variable in self.assignments:
            self._note_patterns(variable.aliases())  # a pattern for something left alone is not idle
        elif pairs:
            outcome = self._assignment(variable, self.exemptions.wanted(pairs))
            if isinstance(outcome, Fault):
                self.faults.append(outcome)
            else:
                self.assignments[variable] = outcome

    def _follow(self, slot: Variable, pair: Pair) -> str:
        """Convert a slot as its weight is converted, if that needs doing. Returns why it stays as it is, if it does."""
        (weight,) = slot.follows
        done, owners = self.assignments.get(weight), self.pairing.owners
        if done is None:
            holds_only_slots = owners is not None and pair.value not in owners and weight not in self.first
            only = self.request.only
            is_asked_for = only is not None and slot in only.named and weight not in only.named
            return "" if is_asked_for or (holds_only_slots and weight not in self.left_alone) else _WITH_ITS_WEIGHT
        steps = [step for step in conversions_in(done.value) if step != Average()]
        if not steps or self.pairing.interpreted:
            return ""
        own = dict(zip(self.first[weight].value.entries, (pair.value, *pair.partners), strict=False))
        fits = all(entry in own and own[entry].shape == entry.shape for entry in done.value.entries)
        if not fits or not all(step.only_moves() for step in steps):
            return _WITH_ITS_WEIGHT
        value = substitute(done.value, own.__getitem__)
        outcome = fitted(slot, value, known_shape(value), value.dtype, self.request.options, self.request.listing)
        if isinstance(outcome, Fault):
            return _WITH_ITS_WEIGHT
        self.assignments[slot] = Assignment(slot, value, pair.reason, outcome, (), done.transformed)
        return ""

    def _assignment(self, variable: Variable, pairs: list[Pair]) -> Assignment | Fault:
        values: list[Value] = []
        transformed = False
        for pair in pairs:
            if names := self.convert.names(pair):
                self._note_patterns(names)
                transformed |= bool(self.convert.transforms.matching(names))
            value = self.convert(pair)
            if isinstance(value, Fault):
                return value
            values.append(value)
        value, outcome = values[0], None
        if value.shape is not None and not value.runs_user_code:
            outcome = fitted(variable, value, value.shape, value.dtype, self.request.options, self.request.listing)
        if isinstance(outcome, Fault):
            return outcome
        return Assignment(variable, value, pairs[0].reason, outcome, tuple(values[1:]), transformed)

    def _hand_over(self, handover: Handover) -> Handover | None:
        ignored = self.exemptions.entries
        if why := next((ignored[entry] for entry in handover.entries.values() if entry in ignored), ""):
            self.left_alone.update(dict.fromkeys(handover.variables, why))
            return None
        wanted = tuple(variable for variable in handover.variables if variable not in self.left_alone)
        for variable in wanted:
            if patterns := self.convert.transforms.matching(variable.aliases()):
                self.hit.update(patterns)
                cause = "its layer loads its values itself, so transform= cannot apply to it"
                self.faults.append(Fault(Kind.TRANSFORM, cause, variable=variable))
        if handover.variables and not wanted:
            return None
        return replace(handover, variables=wanted, spare=tuple(v for v in handover.variables if v not in wanted))

    def _unsettled(self, doubt: Fault) -> Fault | None:
        """The doubt, unless `ignore` or another way to the same variables has made it needless."""
        ignored = self.exemptions.entries
        variables = tuple(v for v in doubt.variables if v not in self.left_alone and v not in self.assignments)
        if doubt.entries and all(entry in ignored for entry in doubt.entries):
            self.left_alone.update(dict.fromkeys(variables, ignored[doubt.entries[0]]))
            return None
        return replace(doubt, affects=variables) if variables else None


def _unpaired(listing: Listing, pairing: Pairing) -> list[Entry]:
    paired = {entry for pair in pairing.pairs for value in (pair.value, *pair.partners) for entry in value.entries}
    paired.update(entry for handover in pairing.handovers for entry in handover.entries.values())
    paired.update(entry for doubt in pairing.doubts for entry in doubt.entries)
    return [entry for entry in listing.entries.values() if entry not in paired and entry.role != roles.METADATA]
