"""Which of the original's uses, and which parts of them, the model's layers have claimed so far."""

import functools
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from sessinit.core.value import Value
from sessinit.originals.activations import LOOSE, Activation
from sessinit.originals.recording import Recording, Use
from sessinit.porting.layouts import Candidate, Claim, Piece

RIVALS = 8  # how many uses may share one input
_HORIZON = 64  # how far ahead a use may be, where its input does not show it


@functools.lru_cache(maxsize=4096)
def without_numbers(name: str) -> str:
    """A name that is the same in every block."""
    return re.sub(r"\d+", "#", name)


class Claims:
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
        return [other for other in self.recording.uses[start : start + RIVALS] if _share_input(use, other)]

    def rank(self, use: Use) -> int:
        """How many uses just before it were given the same input."""
        if use not in self._ranks:
            index = self._index.get(use, 0)
            before = self.recording.uses[max(index - RIVALS, 0) : index]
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
