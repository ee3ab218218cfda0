"""Filling a model layer by layer while it runs, each from the parameters that were given the same input.

Layers that share an input, such as query and key, cannot be told apart until a later layer's input agrees. So each
choice is kept open. When an input is off, the smallest layer that holds the open choices is called again with others.
What worked in one block is tried first in the next, so the work grows with the depth and no faster.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from sessinit.core.live import Layer, Variable
from sessinit.core.stored import Shape
from sessinit.porting import proof
from sessinit.porting.activations import LOOSE, Activation
from sessinit.porting.candidates import Candidate
from sessinit.porting.offers import Visit
from sessinit.porting.pool import Pool
from sessinit.porting.running import Runner, activations_in
from sessinit.porting.steps import Choices, Evidence, Habit, Step, Steps, Verdict
from sessinit.porting.trial import Trial
from sessinit.porting.weighing import weigh
from sessinit.targets.layer_calls import LayerCall

_PATIENCE = 8  # so many layers in a row without a counterpart end the search


class _Again(BaseException):
    """Unwinds to the call that holds the choice which has changed. Keras would wrap an Exception."""

    def __init__(self, number: int) -> None:
        self.number = number


@dataclass
class _Episode:
    """The search for choices under which one call gets the right input."""

    number: int
    habit: Habit | None  # None: the model's outputs
    first: int  # the earliest step that may change
    best: float
    best_steps: list[Step]


class Search:
    def __init__(self, runner: Runner, pool: Pool, trial: Trial, is_ignored: Callable[[Variable], bool]) -> None:
        self._runner, self._pool, self._trial, self._is_ignored = runner, pool, trial, is_ignored
        self._steps = Steps(pool, trial)
        self._owned = runner.variables_by_called_layer()
        self._calls = 0
        self._passing = False  # calls go straight through
        self._episode: _Episode | None = None
        self._excused: dict[int, float] = {}  # calls whose input is as good as it gets
        self._excused_habits: set[Habit | None] = set()
        self._reached: dict[int, list[Variable]] = {}
        self._channels: dict[int, Shape] = {}  # by call: those of the last image that any layer was given
        self._visited: set[Layer] = set()
        self._budget = 6000 + 30 * len(self._owned)  # calls, over all episodes

    def run(self) -> list[Step]:
        with self._runner.watched(self._handle):
            while True:
                self._calls = 0
                try:
                    self._judge(self._runner.run())
                    return self._steps.taken
                except _Again:
                    continue

    def _judge(self, outputs: list[Activation]) -> None:
        if not any(step.has_failed or step.evidence is Evidence.IGNORED for step in self._steps.taken):
            self._checkpoint(self._calls + 1, proof.error_of(outputs, self._pool.recording) or 0, None)
        elif self._episode:
            self._checkpoint(self._calls + 1, math.inf, None)

    def _handle(self, call: LayerCall) -> object:
        if self._passing:
            return call.proceed()
        self._calls += 1
        number, taken = self._calls, self._steps.taken
        if self._episode and call.node in self._owned:
            self._budget -= 1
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
                self._calls = number

    def _is_lost(self) -> bool:
        recent = self._steps.taken[-_PATIENCE:]
        counted = [step for step in recent if step.has_failed or step.evidence is Evidence.NONE]
        return len(counted) == _PATIENCE and any(step.has_failed for step in recent) and not self._episode

    def _quietly(self, run: Callable[[], object]) -> list[Activation]:
        self._passing = True
        try:
            return activations_in(run())
        finally:
            self._passing = False

    def _decide(self, number: int, call: LayerCall) -> None:
        visit = self._visit(number, call)
        if visit.variables:
            habit, verdict = self._steps.habit_of(visit), self._weigh(call, visit)
            # The right values at other places are a sign of a wrong choice, though some layouts look the same.
            self._checkpoint(number, verdict.distance + LOOSE / 2 * verdict.is_reordered, habit)
            self._steps.push(Step(number, call.node, visit, habit, verdict))
        elif earlier := next(filter(None, map(self._steps.filled.get, self._owned[call.node])), None):
            visit.variables = list(earlier.values)
            verdict = Verdict(Evidence.AGAIN, Choices([Candidate({}, tuple(self._pool.again(earlier.claims)))]))
            self._steps.push(Step(number, call.node, visit, self._steps.habit_of(visit), verdict))

    def _visit(self, number: int, call: LayerCall) -> Visit:
        """The layer with those of its variables that are unfilled and that this call reads."""
        unfilled = [variable for variable in self._owned[call.node] if variable not in self._steps.filled]
        inputs = activations_in(call.arguments)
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
        widths = [size for step in self._steps.taken[-1:] for size in step.visit.variables[0].sizes[-1:]]
        return tuple(dict.fromkeys(size for size in (*self._channels[number], *widths) if size))

    def _weigh(self, call: LayerCall, visit: Visit) -> Verdict:
        def try_out(candidate: Candidate) -> list[Activation]:
            self._trial.fill(candidate.values)
            return self._quietly(lambda: call.before_activation()[0])

        if all(map(self._is_ignored, visit.variables)):
            # What a new head is given may still decide the last choices before it.
            nearest = float(self._pool.recording.input_distances(visit.inputs[:1]).min(initial=math.inf))
            return Verdict(Evidence.IGNORED, Choices(), 0 if self._steps.first_unconfirmed() is None else nearest)
        verdict = weigh(visit, self._pool, self._steps, try_out)
        if not verdict.choices.get(0):
            self._trial.restore(visit.variables)
        return verdict

    def _checkpoint(self, number: int, distance: float, habit: Habit | None) -> None:
        """Go on if the input is right, or as right as it gets. Otherwise try the next combination of choices."""
        episode, steps = self._episode, self._steps
        if distance <= max(steps.tight, self._excused.get(number, 0)):
            if episode and number >= episode.number:
                self._episode = None
            return
        if episode is None:
            is_slight = distance < LOOSE / 2
            first = steps.first_unconfirmed() if is_slight else steps.first_recent()
            if first is None or self._budget <= 0 or habit in self._excused_habits:
                return
            episode = self._episode = _Episode(number, habit, first, distance, steps.taken[first:])
        elif number >= episode.number and distance < episode.best:
            episode.best, episode.best_steps = distance, steps.taken[episode.first :]
        while len(steps.taken) > episode.first and self._budget > 0:
            step = steps.pop()
            if step.verdict.choices.get(step.choice + 1):
                steps.push(step._replace(choice=step.choice + 1))
                raise _Again(step.number)
        self._settle(episode)

    def _settle(self, episode: _Episode) -> None:
        """No combination was right. Take the best, and leave the verdict to the outputs."""
        while len(self._steps.taken) > episode.first:
            self._steps.pop()
        for step in episode.best_steps:
            self._steps.push(step)
        self._episode, self._excused[episode.number] = None, 1.5 * episode.best
        if episode.habit and episode.best >= LOOSE / 2:
            self._excused_habits.add(episode.habit)
        raise _Again(episode.best_steps[0].number)
