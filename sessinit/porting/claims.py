"""What the model's layers claim of the original's parameters: whole uses, or pieces of a fused projection."""

import functools
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from sessinit.core.conversions import Fill, Reshape, Slice
from sessinit.core.live import Variable
from sessinit.core.value import Value, chain, conversions_in, convert, known_shape
from sessinit.originals.activations import LOOSE, Activation
from sessinit.originals.recording import Recording, Use

MOST_SHARING = 8  # how many uses may share one input
_HORIZON = 64  # how far ahead a use may be, where its input does not show it


@functools.lru_cache(maxsize=4096)
def without_numbers(name: str) -> str:
    """A name that is the same in every block."""
    return re.sub(r"\d+", "#", name)


class Piece(NamedTuple):
    """Part of a fused projection: `start:stop` of each of the `groups` equal runs of its `total` outputs."""

    total: int = 1
    groups: int = 1
    start: int = 0
    stop: int = 1

    @property
    def share(self) -> Fraction:
        return Fraction(self.groups * (self.stop - self.start), self.total)

    @property
    def is_whole(self) -> bool:
        return self.groups * (self.stop - self.start) == self.total

    def take(self, value: Value, axis: int = -1) -> Value:
        if self.is_whole:
            return value
        if self.groups == 1:
            return convert(Slice(axis, self.start, self.stop), value)
        shape = known_shape(value)
        before, after = shape[: axis % len(shape)], shape[axis % len(shape) + 1 :]
        grouped = Reshape((*before, self.groups, self.total // self.groups, *after))
        flat = Reshape((*before, self.groups * (self.stop - self.start), *after))
        return chain(value, grouped, Slice(len(before) + 1, self.start, self.stop), flat)

    def collides(self, other: "Piece") -> bool:
        if (self.total, self.groups) != (other.total, other.groups):
            return True
        return self.start < other.stop and other.start < self.stop


class Claim(NamedTuple):
    """The part of a use that one layer takes."""

    use: Use
    piece: Piece = Piece()


@dataclass(frozen=True)
class Candidate:
    """One way to fill a layer: a value for each variable, and what that takes of the original."""

    values: dict[Variable, Value]
    claims: tuple[Claim, ...]
    is_unusual: bool = False  # an EinsumDense's axes in another order, or a part where a whole projection fits

    @property
    def use(self) -> Use:
        """The counterpart, or the first of those that it joins."""
        return self.claims[0].use

    @property
    def largest(self) -> Variable:
        return max(self.values, key=lambda variable: math.prod(variable.sizes))

    @property
    def is_whole(self) -> bool:
        return all(claim.piece.is_whole for claim in self.claims)

    @functools.cached_property
    def steps(self) -> tuple[object, ...]:
        """Its conversions, without the shapes that may differ from block to block."""
        steps = (step for value in self.values.values() for step in conversions_in(value))
        return tuple(type(step) if isinstance(step, (Reshape, Fill)) else step for step in steps)

    @functools.cached_property
    def origin(self) -> tuple[Claim, ...]:
        """Equal for two candidates that differ only in their layout."""
        return tuple(Claim(claim.use) if claim.piece.is_whole else claim for claim in self.claims)

    def expected_output(self) -> Activation | None:
        """What the layer must put out if it is right, in some layout. None if the original does not show it."""
        arrays = []
        for use, piece in self.claims:
            if use.output is None:
                return None
            if piece.is_whole and len(self.claims) == 1:
                return use.output
            array = use.output.array
            if not piece.is_whole:
                array = np.moveaxis(array, 1, -1) if use.has_outputs_first and use.is_convolution else array
                if array.size % piece.total:
                    return None
                array = array.reshape(-1, piece.groups, piece.total // piece.groups)[..., piece.start : piece.stop]
            arrays.append(array.ravel())
        return Activation(np.concatenate(arrays)) if arrays else None


class Claims:
    """The claims that stand, and the uses that are still free."""

    def __init__(self, recording: Recording, ignored: Iterable[Use] = ()) -> None:
        self.recording = recording
        self._taken: dict[Use, list[Piece]] = {use: [Piece()] for use in ignored}
        self._ignored = np.array([use in self._taken for use in recording.uses], bool)
        self._index = {use: index for index, use in enumerate(recording.uses)}
        self._free = ~self._ignored
        self._ranks: dict[Use, int] = {}
        self.candidates: dict[object, list[Candidate]] = {}  # made once, since backtracking asks for them again
        self._by_values: dict[tuple[Value, ...], list[Use]] = {}
        for use in recording.uses:
            self._by_values.setdefault(tuple(use.values.values()), []).append(use)

    def taken(self, use: Use) -> Sequence[Piece]:
        return self._taken.get(use, ())

    def take(self, claims: Iterable[Claim]) -> None:
        for use, piece in claims:
            self._taken.setdefault(use, []).append(piece)
            self._update(use)

    def give_back(self, claims: Iterable[Claim]) -> None:
        for use, piece in claims:
            self._taken[use].remove(piece)
            self._update(use)

    def _update(self, use: Use) -> None:
        if use in self._index:
            self._free[self._index[use]] = sum(piece.share for piece in self._taken[use]) < 1

    def is_free(self, use: Use) -> bool:
        """Whether any part of it is left."""
        return use in self._index and bool(self._free[self._index[use]])

    def upcoming(self) -> list[Use]:
        """The next uses that are not wholly taken."""
        return [self.recording.uses[index] for index in np.flatnonzero(self._free)[:_HORIZON]]

    def by_distance(self, given: Activation | None, limit: float) -> list[tuple[float, Use]]:
        """The free uses that had such an input, nearest first."""
        distances = self.recording.input_distances(given)
        close = np.flatnonzero((distances <= limit) & self._free)
        return [(float(distances[i]), self.recording.uses[i]) for i in sorted(close, key=distances.__getitem__)]

    def is_input_of_an_ignored_use(self, given: Activation | None) -> bool:
        return bool(self._ignored.any() and (self.recording.input_distances(given)[self._ignored] <= LOOSE).any())

    def in_order(self, uses: Iterable[Use]) -> list[Use]:
        return sorted(uses, key=self._index.__getitem__)

    def following(self, use: Use, count: int) -> list[Use]:
        """The use and the next free ones, `count` in all."""
        start = self._index[use]
        return [self.recording.uses[start + index] for index in np.flatnonzero(self._free[start:])[:count]]

    def beside(self, use: Use) -> list[Use]:
        """The use, and those just after it that were given the same input."""
        start = self._index[use]
        return [other for other in self.recording.uses[start : start + MOST_SHARING] if _share_input(use, other)]

    def rank(self, use: Use) -> int:
        """How many uses just before it were given the same input."""
        if use not in self._ranks:
            index = self._index.get(use, 0)
            before = self.recording.uses[max(index - MOST_SHARING, 0) : index]
            self._ranks[use] = sum(_share_input(use, other) for other in before)
        return self._ranks[use]

    def is_repeat(self, use: Use) -> bool:
        """Whether the original only computes again here what it does at a use that is taken."""
        same = self._by_values.get(tuple(use.values.values()), ())
        return any(other is not use and self.taken(other) and _share_input(use, other) for other in same)

    def again(self, claims: Iterable[Claim]) -> Iterator[Claim]:
        """The same parts of the same parameters at their next use, for a layer that is called once more."""
        for use, piece in claims:
            same = self._by_values.get(tuple(use.values.values()), ())
            later = (other for other in same if not any(map(piece.collides, self.taken(other))))
            yield from (Claim(other, piece) for other in itertools.islice(later, 1))


def _share_input(use: Use, other: Use) -> bool:
    return use.given is not None and use.given.matches(other.given)
