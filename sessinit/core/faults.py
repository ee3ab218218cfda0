"""What is wrong with a load, as data. Sentences are made from these, and never read back."""

import math
from dataclasses import dataclass
from enum import Enum

from sessinit.core.entries import Entry, Shape
from sessinit.core.live import Variable
from sessinit.core.stored import Listing


class Kind(Enum):
    FILE = "the source cannot be read"
    OPTION = "an option does not apply"
    NO_MATCH = "nothing matches"
    AMBIGUOUS = "there are two answers"
    MISFIT = "the value does not fit"
    LAYOUT = "the layout is not known"
    MEANING = "the stored value is not the layer's weight"
    TRANSFORM = "a transform failed"
    MODEL = "the model cannot take it"
    UNFILLED = "strict is set"
    PROOF = "the outputs differ"


@dataclass(frozen=True, slots=True)
class Fault:
    kind: Kind
    cause: str
    remedy: str = ""
    variable: Variable | None = None  # whom it is about, if about one
    entries: tuple[Entry, ...] = ()
    affects: tuple[Variable, ...] = ()  # whom it is about, if about several
    skippable: bool = False  # by ignore_mismatch
    evidence: object = None  # the Comparison behind a failed proof
    shape: Shape | None = None  # what came, if that is what does not fit

    @property
    def variables(self) -> tuple[Variable, ...]:
        return (self.variable,) if self.variable else self.affects

    def reason(self) -> str:
        """The cause, with the entry that it arose from."""
        if self.variable and self.entries:
            return f"{self.cause} (from '{self.entries[0].shown(self.variable.leaf)}')"
        return self.cause


def misfit(
    variable: Variable,
    cause: str,
    entries: tuple[Entry, ...] = (),
    shape: Shape | None = None,
    listing: Listing | None = None,
) -> Fault:
    remedy = "Use ignore= or ignore_mismatch=True to skip it, or transform= to convert it."
    if listing and shape is not None and math.prod(shape) == math.prod(variable.sizes):
        remedy = (
            "It has the right size in another layout: convert it with layout= or transform=, or use "
            f"{listing.port_call}. If its numbers are already in the right order, transforms.reshape() says so."
        )
    return Fault(Kind.MISFIT, cause, remedy, variable, entries, skippable=True, shape=shape)


def unreadable(error: Exception, affects: tuple[Variable, ...] = ()) -> Fault:
    return Fault(Kind.FILE, str(error), affects=affects)
