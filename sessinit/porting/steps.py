"""What a port has decided so far, and which of those choices are still open."""

from collections.abc import Callable, Iterator, Sequence
from enum import Enum
from typing import NamedTuple

from sessinit.core.conversions import Fill, Reshape
from sessinit.core.live import Layer, Variable
from sessinit.core.value import conversions_in
from sessinit.porting.activations import LOOSE, TIGHT, Activation
from sessinit.porting.candidates import Candidate
from sessinit.porting.offers import Visit, expected_output
from sessinit.porting.pool import Pool, masked
from sessinit.porting.trial import Trial

_NOISIEST = 3e-3  # rounding errors never put fingerprints further apart
_LOOK_BACK = 80  # steps
_WINDOW = 10  # open choices


class Evidence(Enum):
    OUTPUT = "its output agrees with its counterpart's"
    INPUT = "its input agrees, and its output cannot be compared"
    DIFFERS = "its input agrees, and its output does not"
    LATER = "only a later layer can show it"
    AGAIN = "it was filled at an earlier call"
    NONE = "it has no counterpart"
    ASTRAY = "something fits its shape, but was given another input"
    IGNORED = "it is ignored"


class Choices:
    """Candidates that are checked only when they are needed."""

    def __init__(self, candidates: Sequence[Candidate] = (), is_sound: Callable[[Candidate], bool] = bool) -> None:
        self.has_rivals = len({candidate.origin for candidate in candidates}) > 1
        self.has_variants = len(candidates) > 1
        self._unchecked: Iterator[Candidate] = filter(is_sound, candidates)
        self._sound: list[Candidate] = []

    def get(self, index: int) -> Candidate | None:
        while len(self._sound) <= index and (candidate := next(self._unchecked, None)):
            self._sound.append(candidate)
        return self._sound[index] if index < len(self._sound) else None


class Verdict(NamedTuple):
    evidence: Evidence
    choices: Choices
    distance: float = 0  # how far off the layer's input is
    is_reordered: bool = False


class Habit(NamedTuple):
    """A layer, in whichever block."""

    name: str
    rank: int  # among the layers that share its input


class Step(NamedTuple):
    """What was decided at one call of one layer."""

    number: int  # of the call
    layer: Layer
    visit: Visit
    habit: Habit
    verdict: Verdict
    choice: int = 0

    @property
    def evidence(self) -> Evidence:
        return self.verdict.evidence

    @property
    def candidate(self) -> Candidate | None:
        return self.verdict.choices.get(self.choice)

    @property
    def is_open(self) -> bool:
        choices = self.verdict.choices
        return choices.has_rivals or (choices.has_variants and self.evidence is not Evidence.OUTPUT)

    @property
    def has_failed(self) -> bool:
        return self.evidence in (Evidence.DIFFERS, Evidence.ASTRAY)


class Steps:
    """A stack. The model's variables and the pool always agree with it."""

    def __init__(self, pool: Pool, trial: Trial) -> None:
        self._pool, self._trial = pool, trial
        self.taken: list[Step] = []
        self.filled: dict[Variable, Candidate] = {}
        self._usual: dict[Habit, tuple[object, ...]] = {}

    def push(self, step: Step) -> None:
        self.taken.append(step)
        if candidate := step.candidate:
            self._pool.take(candidate.claims)
            if candidate.values:
                self._usual[step.habit] = self._signature(candidate)
                self.filled.update(dict.fromkeys(candidate.values, candidate))
                self._trial.fill(candidate.values)

    def pop(self) -> Step:
        step = self.taken.pop()
        if candidate := step.candidate:
            self._pool.give_back(candidate.claims)
            for variable in candidate.values:
                del self.filled[variable]
        return step

    def habit_of(self, visit: Visit) -> Habit:
        last = self.taken[-1] if self.taken else None
        shares_input = (
            last and last.visit.inputs and visit.inputs and not visit.inputs[0].distance(last.visit.inputs[0])
        )
        return Habit(masked(visit.variables[0].name), last.habit.rank + 1 if last and shares_input else 0)

    def usual_first(self, candidates: list[Candidate], habit: Habit) -> list[Candidate]:
        """What worked in the block before is tried first."""
        usual = self._usual.get(habit)
        if usual is None or len(candidates) < 2:
            return candidates
        return sorted(candidates, key=lambda c: [a != b for a, b in zip(self._signature(c), usual, strict=True)])

    def _signature(self, candidate: Candidate) -> tuple[object, ...]:
        """What a choice has in common with the same choice in another block."""
        uses = [claim.use for claim in candidate.claims]
        steps = [step for value in candidate.values.values() for step in conversions_in(value)]
        without_shapes = tuple(type(step) if isinstance(step, (Reshape, Fill)) else step for step in steps)
        return tuple(masked(use.name) for use in uses), without_shapes, self._pool.rank(uses[0])

    @property
    def tight(self) -> float:
        """How near an input must be now. Rounding errors grow from layer to layer."""
        proven = (step.verdict.distance for step in self.taken[-6:] if step.evidence is Evidence.OUTPUT)
        noise = max((distance for distance in proven if distance <= LOOSE), default=0)
        return min(max(TIGHT, 8 * noise), max(_NOISIEST, 1.5 * noise))

    def first_unconfirmed(self) -> int | None:
        """The earliest open choice that no later input has borne out."""
        first = None
        for index in reversed(range(len(self.taken))[-3 * _WINDOW :]):
            if self.taken[index].is_open:
                first = index
            if self._bears_out(index):
                break
        return first

    def first_recent(self) -> int | None:
        """The earliest of the last few open choices, unless the runs had parted since."""
        found = [index for index in range(len(self.taken))[-_LOOK_BACK:] if self.taken[index].is_open]
        if not found or any(step.has_failed for step in self.taken[found[-1] :]):
            return None
        return found[-_WINDOW:][0]

    def _bears_out(self, index: int) -> bool:
        """Whether the step's input is more than the input or the output of a step just before it."""
        step = self.taken[index]
        if step.evidence is not Evidence.OUTPUT or not step.visit.inputs or not step.visit.inputs[0].is_float:
            return False
        known: list[Activation] = []
        for earlier in self.taken[max(index - 4, 0) : index]:
            known += earlier.visit.inputs[:1]
            if earlier.candidate and (output := expected_output(earlier.candidate)):
                known.append(output)
        return all(step.visit.inputs[0].distance(other) > _NOISIEST for other in known)
