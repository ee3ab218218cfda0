"""The best evidence that there is for filling one layer, and the candidates that have it."""

import math
from collections.abc import Callable

from sessinit.porting.activations import LOOSE, Activation, value_error
from sessinit.porting.candidates import Candidate
from sessinit.porting.offers import Offers, Visit, expected_output
from sessinit.porting.pool import Pool
from sessinit.porting.steps import Choices, Evidence, Steps, Verdict

_MOST_FAR = 8
TryOut = Callable[[Candidate], list[Activation]]  # fills the layer and calls it


def weigh(visit: Visit, pool: Pool, steps: Steps, try_out: TryOut) -> Verdict:
    offers, habit = Offers(visit, pool), steps.habit_of(visit)
    gaps: list[float] = []

    def gives_the_output(candidate: Candidate) -> bool:
        expected = expected_output(candidate)
        if expected is None:
            return True
        gaps.append(min((output.distance(expected) for output in try_out(candidate)), default=1))
        return gaps[-1] <= LOOSE

    near = offers.near(steps.tight)
    close = steps.usual_first(offers.of_near(near), habit)
    # A kernel of the right shape that gives another output has another setting. A part of a wider one would hide that.
    whole = [candidate for candidate in close if candidate.is_whole]
    if visit.is_standard and whole and len(whole) < len(close) and not any(map(gives_the_output, whole)):
        close = whole
    choices = Choices(close, gives_the_output)
    if first := choices.get(0):
        evidence = Evidence.OUTPUT if expected_output(first) else Evidence.INPUT
        return Verdict(evidence, choices, near.distance, near.is_reordered)
    if close and visit.is_standard:
        # An earlier choice can be to blame only if the input's values may be in another order.
        errors = (value_error(visit.inputs[0], given) for given in close[0].claims[0].use.inputs)
        is_in_place = any(error is not None and error < LOOSE for error in errors)
        return Verdict(Evidence.DIFFERS, Choices(close[:1]), near.distance if is_in_place else math.inf)

    # Its input may be one that the original never shows, such as an image cut into patches.
    upcoming = [] if close else steps.usual_first(offers.of_upcoming(), habit)
    far = [candidate for candidate in upcoming if candidate.is_whole and candidate.claims[0].use.output][:_MOST_FAR]
    choices = Choices(far, gives_the_output)
    if choices.get(0):
        return Verdict(Evidence.OUTPUT, choices, gaps[-1])

    beside = near.uses or pool.in_order(use for _, use in pool.by_distance(visit.inputs[:1], steps.tight))
    if blind := steps.usual_first([*close, *offers.blind(beside)], habit):
        return Verdict(Evidence.LATER, Choices(blind))
    return Verdict(Evidence.ASTRAY, Choices(), math.inf) if upcoming else Verdict(Evidence.NONE, Choices())
