"""Which of a port's choices the example cannot have decided, because nothing that was compared depends on them."""

import contextlib
import math
from collections.abc import Set

import numpy as np

from sessinit.porting.activations import Activation
from sessinit.porting.recording import Recording
from sessinit.porting.running import Runner, activations_in
from sessinit.porting.steps import Evidence, Habit, Step
from sessinit.porting.trial import Trial
from sessinit.targets.layer_calls import LayerCall


class _Changed(BaseException):
    """Ends a run as soon as it has shown a difference."""


class Effects:
    """`compared`: the positions of those outputs that have a counterpart. `is_all`: whether every output has."""

    def __init__(self, runner: Runner, trial: Trial, recording: Recording, compared: Set[int], is_all: bool) -> None:
        self._runner, self._trial, self._recording = runner, trial, recording
        self._compared, self._is_all = compared, is_all

    def idle(self, steps: list[Step]) -> set[int]:
        """The numbers of such steps as query and key with a single token, or a guess that feeds an unchecked output."""
        witnesses = {step.layer for step in steps if step.evidence in (Evidence.OUTPUT, Evidence.INPUT)}
        usual: list[float] | None = None
        effective: set[Habit] = set()  # what shows in one block shows in the next
        idle = set()
        for step in steps:
            is_guess = step.evidence is not Evidence.OUTPUT and not self._is_all
            if step.candidate and (is_guess or (step.verdict.choices.has_rivals and step.habit not in effective)):
                usual = usual or self._signs(witnesses, None)
                if self._shows(step, witnesses, usual):
                    effective.add(step.habit)
                else:
                    idle.add(step.number)
        return idle

    def _shows(self, step: Step, witnesses: Set[object], usual: list[float]) -> bool:
        assert step.candidate
        values = step.candidate.values
        largest = max(values, key=lambda variable: math.prod(variable.sizes))
        value = self._recording.compute(values[largest]).astype(np.float32)
        self._trial.assign(largest, 2 * np.roll(value, 1) + np.float32(0.01))
        shows = True
        with contextlib.suppress(_Changed):
            self._signs(witnesses, usual)
            shows = False
        self._trial.fill(values)
        return shows

    def _signs(self, witnesses: Set[object], usual: list[float] | None) -> list[float]:
        """A number for each input and output that was compared. Raises at the first unusual one."""
        signs: list[float] = []

        def note(activations: list[Activation]) -> None:
            for activation in activations:
                signs.append(float(np.abs(activation.array).sum(dtype=np.float64)))
                is_known = usual is not None and len(signs) <= len(usual)
                if usual and not (is_known and math.isclose(signs[-1], usual[len(signs) - 1], rel_tol=3e-7)):
                    raise _Changed

        def handle(call: LayerCall) -> object:
            if call.node in witnesses:
                note(activations_in(call.arguments)[:1])
            return call.proceed()

        with self._runner.watched(handle):
            note([output for index, output in enumerate(self._runner.run()) if index in self._compared])
        return signs
