"""Whether two models' outputs agree."""

from typing import NamedTuple

from sessinit.porting.activations import Activation, output_error
from sessinit.porting.recording import Recording


class Couple(NamedTuple):
    error: float
    ours: Activation
    theirs: Activation


def couples(outputs: list[Activation], recording: Recording) -> list[Couple]:
    """Each output of the model with the original's of the same shape that is nearest, and the error.

    A backbone may be compared with a whole classifier. Then its outputs are looked for within the original.
    """
    ours = [output for output in outputs if output.is_float] or outputs
    found = _nearest(ours, recording.outputs)
    if not found:
        inner = [theirs for output in ours if (theirs := recording.nearest(output)[1])]
        found = _nearest(ours, inner)
    return found


def _nearest(ours: list[Activation], theirs: list[Activation]) -> list[Couple]:
    alike = [(a, b) for a in ours for b in theirs if a.is_float == b.is_float]
    every = [Couple(error, a, b) for a, b in alike if (error := output_error(a.array, b.array)) is not None]
    found: list[Couple] = []
    for couple in sorted(every, key=lambda couple: couple.error):
        if not any(couple.ours is other.ours or couple.theirs is other.theirs for other in found):
            found.append(couple)
    return found


def error_of(outputs: list[Activation], recording: Recording) -> float | None:
    """None if no output can be compared."""
    return max((couple.error for couple in couples(outputs, recording)), default=None)
