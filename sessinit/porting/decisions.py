"""What a port decides for each layer, on what evidence, and which of those decisions are still open.

The look-backs and the order of the candidates only decide what is tried first. The proof decides what is right.
"""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import NamedTuple

from sessinit.core.live import Layer, Variable
from sessinit.originals.activations import LOOSE, TIGHT, Activation, value_error
from sessinit.originals.recording import Use
from sessinit.originals.trial import Trial
from sessinit.porting.candidates import CandidateFinder, Near, Visit
from sessinit.porting.claims import Candidate, Claims, without_numbers

_NOISIEST = 3e-3  # rounding errors never put fingerprints further apart
_LOOK_BACK = 80  # decisions
_WINDOW = 10  # open decisions
_UNCONFIRMED = 30  # decisions, of which no more than the last so many count as unconfirmed
_NEIGHBOURS = 4  # the layers just before one, whose values it may simply share
_NOISE_SAMPLE = 6  # the decisions whose errors show the present level of rounding
_MOST_FAR = 8  # candidates that are tried although their input is not the layer's

TryOut = Callable[[Candidate], list[Activation]]  # fills the layer and calls it


class Evidence(Enum):
    """Why a layer was filled, or why not."""

    OUTPUT = "its output agrees with its counterpart's"
    INPUT = "its input agrees, and its output cannot be compared"
    DIFFERS = "its input agrees, and its output does not"
    LATER = "only a later layer can show it"
    AGAIN = "it was filled at an earlier call"
    NONE = "it has no counterpart"
    OTHER_INPUT = "something fits its shape, but was given another input"
    IGNORED = "it is ignored"


class Choices:
    """Candidates that are checked only when they are needed."""

    def __init__(self, candidates: Sequence[Candidate] = (), is_sound: Callable[[Candidate], bool] = bool) -> None:
        self.all, self._test = candidates, is_sound
        self.has_rivals = len({candidate.origin for candidate in candidates}) > 1
        self._tested: dict[int, bool] = {}

    def is_sound(self, candidate: Candidate) -> bool:
        if id(candidate) not in self._tested:
            self._tested[id(candidate)] = self._test(candidate)
        return self._tested[id(candidate)]

    def first(self) -> Candidate | None:
        return next(filter(self.is_sound, self.all), None)

    def after(self, last: Candidate | None, unusual: bool) -> Candidate | None:
        """The next sound candidate of the usual kind, or of the unusual kind if the layer has any."""
        wanted = unusual and any(candidate.is_unusual for candidate in self.all)
        start = next((index + 1 for index, candidate in enumerate(self.all) if candidate is last), 0)
        return next((each for each in self.all[start:] if each.is_unusual == wanted and self.is_sound(each)), None)


class Assessment(NamedTuple):
    """A layer's candidates, and the evidence that they have."""

    evidence: Evidence
    choices: Choices
    distance: float = 0  # how far off the layer's input is
    is_reordered: bool = False


class BlockPosition(NamedTuple):
    """A layer's place in a block. It is the same in each of a model's repeated blocks."""

    name: str
    rank: int  # among the layers that share its input


class Decision(NamedTuple):
    """What was decided at one call of one layer."""

    number: int  # of the call: its index in a Trace
    layer: Layer
    visit: Visit
    position: BlockPosition
    assessment: Assessment
    candidate: Candidate | None

    @property
    def evidence(self) -> Evidence:
        return self.assessment.evidence

    @property
    def use(self) -> Use | None:
        """Its counterpart."""
        return self.candidate.use if self.candidate and self.candidate.claims else None

    @property
    def is_open(self) -> bool:
        choices = self.assessment.choices
        return choices.has_rivals or (len(choices.all) > 1 and self.evidence is not Evidence.OUTPUT)

    @property
    def has_failed(self) -> bool:
        return self.evidence in (Evidence.DIFFERS, Evidence.OTHER_INPUT)


@dataclass
class _OutputTest:
    """Whether a candidate gives its counterpart's output, as far as the original shows one."""

    try_out: TryOut
    distance: float = 0  # at the last try

    def __call__(self, candidate: Candidate) -> bool:
        expected = candidate.expected_output()
        if expected is None:
            return True
        self.distance = min((output.distance(expected) for output in self.try_out(candidate)), default=1)
        return self.distance <= LOOSE


def _by_its_input(visit: Visit, near: Near, close: list[Candidate], test: _OutputTest) -> Assessment | None:
    """`close`: the candidates of the uses that were given the layer's input."""
    whole = [candidate for candidate in close if candidate.is_whole]
    if visit.is_standard and 0 < len(whole) < len(close):
        # A kernel of the right shape that gives another output has another setting. Part of a wider one would hide it.
        with_parts = [each if each.is_whole else replace(each, is_unusual=True) for each in close]
        close = with_parts if any(map(test, whole)) else whole
    choices = Choices(close, test)
    if first := choices.first():
        evidence = Evidence.OUTPUT if first.expected_output() else Evidence.INPUT
        return Assessment(evidence, choices, near.distance, near.is_reordered)
    if not close or not visit.is_standard:
        return None
    # An earlier choice can be to blame only if the input's values may be in another order.
    errors = (value_error(visit.inputs[0], given) for given in close[0].use.inputs)
    is_in_place = any(error is not None and error < LOOSE for error in errors)
    return Assessment(Evidence.DIFFERS, Choices(close[:1]), near.distance if is_in_place else math.inf)


class Decisions:
    """A stack. The model's variables and the claims always agree with it."""

    def __init__(self, claims: Claims, trial: Trial) -> None:
        self._claims, self._trial = claims, trial
        self.taken: list[Decision] = []
        self.filled: dict[Variable, Candidate] = {}
        self._usual: dict[BlockPosition, tuple[object, ...]] = {}

    def push(self, decision: Decision) -> None:
        self.taken.append(decision)
        if candidate := decision.candidate:
            self._claims.take(candidate.claims)
            if candidate.values:
                self._usual[decision.position] = self._pattern(candidate)
                self.filled.update(dict.fromkeys(candidate.values, candidate))
                self._trial.fill(candidate.values)

    def pop(self) -> Decision:
        decision = self.taken.pop()
        if candidate := decision.candidate:
            self._claims.give_back(candidate.claims)
            for variable in candidate.values:
                del self.filled[variable]
        return decision

    def position_of(self, visit: Visit) -> BlockPosition:
        last, rank = self.taken[-1] if self.taken else None, 0
        if last and visit.given and visit.given.matches(last.visit.given):
            rank = last.position.rank + 1
        return BlockPosition(without_numbers(visit.variables[0].name), rank)

    def assess(self, visit: Visit, try_out: TryOut, likely: Collection[Use], is_repeated: bool) -> Assessment:
        """The best evidence that there is for filling a layer, and the candidates that have it.

        Those of the `likely` uses come first. `is_repeated`: the call is made again with other choices before it.
        """
        finder, position, test = CandidateFinder(visit, self._claims), self.position_of(visit), _OutputTest(try_out)
        near = finder.near(self.tight)
        near = near._replace(uses=sorted(near.uses, key=lambda use: use not in likely))
        close = self._usual_first(finder.of_near(near), position)
        close.sort(key=lambda candidate: candidate.use not in likely)
        if found := _by_its_input(visit, near, close, test):
            return found

        # Its input may be one that the original never shows, such as an image cut into patches.
        upcoming = [] if close else self._usual_first(finder.of_upcoming(), position)
        far = [candidate for candidate in upcoming if candidate.is_whole and candidate.use.output]
        choices = Choices(far[: 1 if is_repeated else _MOST_FAR], test)
        if choices.first():
            return Assessment(Evidence.OUTPUT, choices, test.distance)

        nearest = (use for _, use in self._claims.by_distance(visit.given, self.tight))
        if blind := self._usual_first([*close, *finder.blind(near.uses or self._claims.in_order(nearest))], position):
            return Assessment(Evidence.LATER, Choices(blind))
        if upcoming:
            return Assessment(Evidence.OTHER_INPUT, Choices(), math.inf)
        return Assessment(Evidence.NONE, Choices())

    def _usual_first(self, candidates: list[Candidate], position: BlockPosition) -> list[Candidate]:
        """What worked in the block before is tried first."""
        usual = self._usual.get(position)
        if usual is None or len(candidates) < 2:
            return candidates
        return sorted(candidates, key=lambda c: [a != b for a, b in zip(self._pattern(c), usual, strict=True)])

    def _pattern(self, candidate: Candidate) -> tuple[object, ...]:
        """What a choice has in common with the same choice in another block."""
        uses = [claim.use for claim in candidate.claims]
        return tuple(without_numbers(use.name) for use in uses), candidate.steps, self._claims.rank(uses[0])

    @property
    def tight(self) -> float:
        """How near an input must be now. Rounding errors grow from layer to layer."""
        proven = (each.assessment.distance for each in self.taken[-_NOISE_SAMPLE:] if each.evidence is Evidence.OUTPUT)
        noise = max((distance for distance in proven if distance <= LOOSE), default=0)
        # Well above that level, but not above what rounding explains unless the level itself is.
        return min(max(TIGHT, 8 * noise), max(_NOISIEST, 1.5 * noise))

    @property
    def have_parted(self) -> bool:
        """Whether a layer has failed, and no later one has agreed again."""
        telling = (each for each in reversed(self.taken) if each.has_failed or each.evidence is Evidence.OUTPUT)
        return next((each.has_failed for each in telling), False)

    def first_unconfirmed(self) -> int | None:
        """The earliest open decision that no later input has confirmed."""
        first = None
        for index in reversed(range(len(self.taken))[-_UNCONFIRMED:]):
            if self.taken[index].is_open:
                first = index
            if self._confirms(index):
                break
        return first

    def first_recent(self) -> int | None:
        """The earliest of the last few open decisions, unless a layer has failed since."""
        found = [index for index in range(len(self.taken))[-_LOOK_BACK:] if self.taken[index].is_open]
        if not found or any(decision.has_failed for decision in self.taken[found[-1] :]):
            return None
        return found[-_WINDOW:][0]

    def _confirms(self, index: int) -> bool:
        """Whether its input is right, and is new: not simply the input or the output of a layer just before it."""
        decision = self.taken[index]
        given = decision.visit.given
        if decision.evidence not in (Evidence.OUTPUT, Evidence.INPUT) or not given or not given.is_float:
            return False
        known: list[Activation] = []
        for earlier in self.taken[max(index - _NEIGHBOURS, 0) : index]:
            known += earlier.visit.inputs[:1]
            if earlier.candidate and (output := earlier.candidate.expected_output()):
                known.append(output)
        return all(given.distance(other) > _NOISIEST for other in known)
