"""Trying values in a model's variables, and putting back what was there."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from sessinit.backends.target import Target
from sessinit.core.live import Variable
from sessinit.core.value import Value
from sessinit.loading.commit import write_values
from sessinit.originals.activations import Activation
from sessinit.originals.recording import Recording
from sessinit.sources.spool import Spool
from sessinit.sources.tensors import Tensor


class Trial(contextlib.AbstractContextManager["Trial"]):
    """The old values wait in a temporary file, so that no second copy of the model is in memory.

    Use it with signals postponed, so that nothing stops it while it puts them back.
    """

    def __init__(self, target: Target, recording: Recording) -> None:
        self._target, self._recording = target, recording
        self._spool = Spool()
        self._before: dict[Variable, Tensor] = {}
        self._now: dict[Variable, Value] = {}

    def fill(self, values: Mapping[Variable, Value]) -> None:
        changed = {variable: value for variable, value in values.items() if self._now.get(variable) != value}
        for variable, value in changed.items():
            self.assign(variable, self.compute(variable, value))
            self._now[variable] = value
        self._target.after_load(changed, False)

    def compute(self, variable: Variable, value: Value) -> np.ndarray:
        return self._recording.compute(value, functools.partial(self._own_value, variable))

    def _own_value(self, variable: Variable) -> np.ndarray:
        """What it held before the trial, in a new array."""
        return (
            np.array(self._before[variable].read()) if variable in self._before else self._target.writer.read(variable)
        )

    def assign(self, variable: Variable, array: np.ndarray) -> None:
        writer = self._target.writer
        if variable not in self._before:
            self._before[variable] = self._spool.keep(writer.read(variable), variable.dtype)
        self._now.pop(variable, None)
        write_values(writer, {variable: array})

    def restore(self, variables: Sequence[Variable]) -> None:
        touched = [variable for variable in variables if variable in self._before]
        for variable in touched:
            self.assign(variable, self._before[variable].read())
        self._target.after_load(touched, False)

    @contextlib.contextmanager
    def poisoned(self, variables: Sequence[Variable]) -> Iterator[None]:
        """In the block these unfilled variables hold NaN, so whatever depends on them changes."""
        for variable in variables:
            self.assign(variable, np.broadcast_to(np.float32(math.nan), variable.sizes))
        self._target.after_load(variables, False)
        try:
            yield
        finally:
            self.restore(variables)

    def reached(self, variables: Sequence[Variable], run: Callable[[], list[Activation]]) -> list[Variable]:
        """Those of the unfilled variables that `run` reads."""
        self.restore(variables)
        usual = run()

        def among(group: Sequence[Variable]) -> list[Variable]:
            with self.poisoned(group):
                try:
                    same = all(np.array_equal(a.array, b.array) for a, b in zip(run(), usual, strict=True))
                except Exception:  # an index computed from NaN, say
                    same = False
            if same or len(group) == 1:
                return [] if same else list(group)
            return among(group[: len(group) // 2]) + among(group[len(group) // 2 :])

        return among(variables)

    def __exit__(self, *_: object) -> None:
        try:
            self.restore(list(self._before))
        finally:
            self._spool.close()
