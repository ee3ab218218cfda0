"""Filling a model layer by layer while it runs, each from the parameters that were given the same input.

Layers that share an input, such as query and key, cannot be told apart until a later layer's input agrees. So each
choice is kept open. When an input is off, the smallest layer that holds the open choices is called again with others.
What worked in one block is tried first in the next, so the work grows with the depth and no faster.

A wrong model has no right combination, and must be refused soon. So only the choices that nothing has confirmed yet
get the full budget. Older choices and unusual layouts get a small one.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from sessinit.core.entries import Shape
from sessinit.core.errors import SessInitError
from sessinit.core.live import Layer, Variable
from sessinit.originals.activations import LOOSE, Activation
from sessinit.originals.recording import Outputs
from sessinit.originals.runner import LayerCall, Runner
from sessinit.originals.trace import Trace
from sessinit.originals.trial import Trial
from sessinit.porting.candidates import Visit
from sessinit.porting.claims import Candidate, Claims
from sessinit.porting.decisions import Assessment, BlockPosition, Choices, Decision, Decisions, Evidence
from sessinit.porting.outputs import OutputMatcher, are_permuted, largest_error

_PATIENCE = 8  # so many layers in a row without a counterpart end the search
_ROUNDING = 1e-4  # an error of the outputs that needs no wrong choice to explain it
_AS_HOPELESS = 10  # where no choice helped in one block, up to so many times that error is accepted in the next
_SLACK = 1.5  # on the best error, which a repeated run must not exceed by rounding
# Budgets in layer calls, as a base and a number for each layer. They grow as the time of a successful port does.
_FULL_BUDGET = 200, 6
_SMALL_BUDGET = 20, 1
_PERMUTED_BUDGET = 5000, 30  # the outputs are right but for their order, so some combination will pass


class _Again(BaseException):
    """Unwinds to the call that holds the choice which has changed. Keras would wrap an Exception."""

    def __init__(self, number: int) -> None:
        self.number = number


@dataclass
class _Stage:
    """A range of decisions to try other choices for."""

    first: int  # the earliest decision that may change
    budget: int
    unusual: bool = False  # whether it tries the unusual layouts in place of the usual ones


@dataclass
class _Backtracking:
    """The search for choices under which one call gets the right input."""

    number: int
    position: BlockPosition | None  # None: the model's outputs
    stages: list[_Stage]  # those that are left
    first: int  # the earliest decision of any stage
    best: float
    best_decisions: list[Decision]


class Search:
    def __init__(
        self, runner: Runner, claims: Claims, trial: Trial, outputs: OutputMatcher, ignores: Callable[[Variable], bool]
    ) -> None:
        self._runner, self._claims, self._trial, self._outputs, self._ignores = runner, claims, trial, outputs, ignores
        self._decisions = Decisions(claims, trial)
        untouched = Trace(runner)
        self._owned, self._likely = untouched.variables_by_layer(), outputs.likely_heads(untouched)
        self._calls = 0
        self._passing = False  # calls go straight through
        self._backtracking: _Backtracking | None = None
        self._excused: dict[int, float] = {}  # calls whose input is as good as it gets
        self._hopeless: dict[BlockPosition | None, float] = {}  # how far off an input stayed with every choice
        self._reached: dict[int, list[Variable]] = {}
        self._channels: dict[int, Shape] = {}  # by call: those of the last image that any layer was given
        self._visited: set[Layer] = set()
        self._output_budget = _SMALL_BUDGET
        self.excused_outputs: set[str] = set()  # those that depend on an ignored layer

    def run(self) -> list[Decision]:
        with self._runner.watched(self._handle):
            while True:
                self._calls = 0
                try:
                    self._judge(self._runner.run())
                    return self._decisions.taken
                except _Again:
                    continue

    def _judge(self, outputs: Outputs) -> None:
        """The outputs are the last test of the choices that are still open."""
        taken = self._decisions.taken
        if ignored := [v for each in taken if each.evidence is Evidence.IGNORED for v in each.visit.variables]:
            self.excused_outputs = self._depending_on(ignored, outputs)
        if not self._decisions.have_parted:
            checks = self._outputs.check(outputs, self.excused_outputs)
            compared = [check for check in checks if check.theirs]
            self._output_budget = _SMALL_BUDGET
            if len(compared) > 1:
                self._output_budget = _PERMUTED_BUDGET if are_permuted(compared) else _FULL_BUDGET
            self._backtrack_if_off(self._calls, largest_error(compared), None)
        elif self._backtracking:
            self._backtrack_if_off(self._calls, math.inf, None)

    def _depending_on(self, variables: list[Variable], usual: Outputs) -> set[str]:
        with self._trial.poisoned(variables), self._passing_through():
            try:
                return usual.differing_from(self._runner.run())
            except SessInitError:  # an index computed from NaN, say
                return set(usual.tensors)

    def _handle(self, call: LayerCall) -> object:
        """Decide on the layer if that is still to do, and call it until no choice within it changes."""
        if self._passing:
            return call.proceed()
        number, taken = self._calls, self._decisions.taken
        self._calls += 1
        if self._backtracking and call.node in self._owned:
            self._backtracking.stages[0].budget -= 1
        if not taken or number > taken[-1].number:
            shape = call.input_shape
            self._channels[number] = shape[-1:] if len(shape) > 2 else self._channels.get(number - 1, ())
            if call.node in self._owned and not self._is_lost():
                self._decide(number, call)
        while True:
            try:
                return call.proceed()
            except _Again as again:
                if again.number < number:
                    raise
                self._calls = number + 1

    def _is_lost(self) -> bool:
        """Whether the last layers all failed or had no counterpart, so that later ones need not be tried."""
        recent = self._decisions.taken[-_PATIENCE:]
        counted = [each for each in recent if each.has_failed or each.evidence is Evidence.NONE]
        return len(counted) == _PATIENCE and any(each.has_failed for each in recent) and not self._backtracking

    @contextlib.contextmanager
    def _passing_through(self) -> Iterator[None]:
        self._passing = True
        try:
            yield
        finally:
            self._passing = False

    def _quietly(self, run: Callable[[], object]) -> list[Activation]:
        with self._passing_through():
            return self._runner.activations_in(run())

    def _decide(self, number: int, call: LayerCall) -> None:
        visit, decisions = self._visit(number, call), self._decisions
        if visit.variables:
            position, assessment = decisions.position_of(visit), self._assess(call, visit)
            if assessment.evidence not in (Evidence.LATER, Evidence.NONE):  # these say nothing of its input
                # The right values at other places are a sign of a wrong choice, though some layouts look the same.
                self._backtrack_if_off(number, assessment.distance + LOOSE / 2 * assessment.is_reordered, position)
            candidate = assessment.choices.first()
            if self._backtracking and self._backtracking.stages[0].unusual:
                candidate = assessment.choices.after(None, unusual=True) or candidate
            decisions.push(Decision(number, call.node, visit, position, assessment, candidate))
        elif earlier := next(filter(None, map(decisions.filled.get, self._owned[call.node])), None):
            visit.variables = list(earlier.values)
            again = Candidate({}, tuple(self._claims.again(earlier.claims)))
            assessment = Assessment(Evidence.AGAIN, Choices([again]))
            decisions.push(Decision(number, call.node, visit, decisions.position_of(visit), assessment, again))

    def _visit(self, number: int, call: LayerCall) -> Visit:
        """The layer with those of its variables that are unfilled and that this call reads."""
        unfilled = [variable for variable in self._owned[call.node] if variable not in self._decisions.filled]
        inputs = self._runner.activations_in(call.arguments)
        is_leaf = not any(inner in self._owned for inner in call.node.inner_layers())
        visit = Visit(unfilled, inputs, is_leaf, self._flattened_channels(number, inputs))
        is_plain = is_leaf and len(unfilled) == 1 and call.node not in self._visited
        self._visited.add(call.node)
        if not unfilled or visit.is_standard or is_plain or call.node in self._runner.cells:
            return visit
        if number not in self._reached:
            self._reached[number] = self._trial.reached(unfilled, lambda: self._quietly(call.proceed))
        return Visit([v for v in unfilled if v in self._reached[number]], inputs, is_leaf, visit.channels)

    def _flattened_channels(self, number: int, inputs: list[Activation]) -> Shape:
        """A Dense on a flat input may follow a Flatten, or a reshape of the last layer's output."""
        if not inputs or inputs[0].array.ndim != 2:
            return ()
        widths = [size for last in self._decisions.taken[-1:] for size in last.visit.variables[0].sizes[-1:]]
        return tuple(dict.fromkeys(size for size in (*self._channels[number], *widths) if size))

    def _assess(self, call: LayerCall, visit: Visit) -> Assessment:
        def try_out(candidate: Candidate) -> list[Activation]:
            self._trial.fill(candidate.values)
            return self._quietly(lambda: call.before_activation()[0])

        if not all(map(self._ignores, visit.variables)):
            likely = self._likely.get(call.node, ())
            assessment = self._decisions.assess(visit, try_out, likely, is_repeated=self._backtracking is not None)
            if assessment.choices.first():
                return assessment
            self._trial.restore(visit.variables)
            if not self._claims.is_input_of_an_ignored_use(visit.given):
                return assessment
        # What a new head is given may still decide the last choices before it.
        nearest = self._claims.recording.nearest_input(visit.given)
        return Assessment(Evidence.IGNORED, Choices(), 0 if self._decisions.first_unconfirmed() is None else nearest)

    def _backtrack_if_off(self, number: int, distance: float, position: BlockPosition | None) -> None:
        """Go on if the input is right, or as right as it gets. Otherwise try the next combination of choices."""
        state, decisions = self._backtracking, self._decisions
        if distance <= max(decisions.tight, self._excused.get(number, 0)):
            if state and number >= state.number:
                self._backtracking = None
            return
        if state is None:
            if position and distance <= _AS_HOPELESS * self._hopeless.get(position, 0):
                return
            stages = self._stages(distance, at_outputs=position is None)
            if not stages:
                return
            first = min(stage.first for stage in stages)
            state = self._backtracking = _Backtracking(
                number, position, stages, first, distance, decisions.taken[first:]
            )
        elif number >= state.number and distance < min(state.best / 2, LOOSE):  # a small gain may be chance
            state.best, state.best_decisions = distance, decisions.taken[state.first :]
        self._advance(state)

    def _stages(self, distance: float, at_outputs: bool) -> list[_Stage]:
        """First the unconfirmed decisions, then older ones, and last the unusual layouts."""
        unconfirmed, recent = self._decisions.first_unconfirmed(), self._decisions.first_recent()
        if recent is None:
            return []
        budgets = (_FULL_BUDGET, _SMALL_BUDGET, self._output_budget)
        full, small, for_outputs = (base + each * len(self._owned) for base, each in budgets)
        if distance < (_ROUNDING if at_outputs else LOOSE / 2):  # only a choice of little effect can be wrong
            return [] if unconfirmed is None else [_Stage(unconfirmed, 2 * small)]
        if max(self._hopeless.values(), default=0) > _ROUNDING:
            full = for_outputs = small
        older = _Stage(recent, for_outputs if at_outputs else small)
        if unconfirmed is None:
            return [older, _Stage(recent, small, unusual=True)]
        first = _Stage(unconfirmed, max(full, older.budget))
        return [first, older, _Stage(unconfirmed, small, unusual=True)]

    def _advance(self, state: _Backtracking) -> None:
        """Change the latest decision that has another choice, and call its layer again."""
        decisions = self._decisions
        while state.stages:
            stage = state.stages[0]
            while len(decisions.taken) > stage.first and stage.budget > 0:
                decision = decisions.pop()
                if candidate := decision.assessment.choices.after(decision.candidate, stage.unusual):
                    decisions.push(decision._replace(candidate=candidate))
                    raise _Again(decision.number)
            del state.stages[0]
            if state.stages and state.stages[0].unusual:
                self._start_unusual(state)
        # No combination was right. Take the best, and leave the verdict to the proof.
        self._go_back(state, len(state.best_decisions))
        self._backtracking, self._excused[state.number] = None, _SLACK * state.best
        self._hopeless[state.position] = math.inf if state.best >= LOOSE / 2 else state.best
        raise _Again(state.best_decisions[0].number)

    def _start_unusual(self, state: _Backtracking) -> None:
        """Start again from the first layer that has an unusual layout, if there is one."""
        stage = state.stages[0]
        for index, decision in enumerate(state.best_decisions):
            choices = decision.assessment.choices
            if state.first + index >= stage.first and any(candidate.is_unusual for candidate in choices.all):
                self._go_back(state, index)
                stage.first = state.first + index
                self._decisions.push(
                    decision._replace(candidate=choices.after(None, unusual=True) or decision.candidate)
                )
                raise _Again(state.best_decisions[0].number)
        stage.budget = 0

    def _go_back(self, state: _Backtracking, count: int) -> None:
        """To the first `count` of the best decisions so far."""
        while len(self._decisions.taken) > state.first:
            self._decisions.pop()
        for decision in state.best_decisions[:count]:
            self._decisions.push(decision)
