"""What could fill one layer, given what it is called with and what has been taken."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sessinit.core.live import Variable
from sessinit.core.stored import Shape
from sessinit.porting import candidates, free_parameters
from sessinit.porting.activations import LOOSE, Activation, is_reordered
from sessinit.porting.candidates import Candidate, Kernel
from sessinit.porting.pool import RIVALS, Pool, masked
from sessinit.porting.recording import Use

_MOST_JOINED = 6


@dataclass
class Visit:
    """One call of a layer that has variables to fill."""

    variables: list[Variable]
    inputs: list[Activation]
    is_leaf: bool  # no layer within it has variables
    channels: Shape = ()  # those that its input may have had, if it is a flattened image

    @functools.cached_property
    def kernel(self) -> Kernel | None:
        return candidates.as_kernel(self.variables, self.channels) if self.is_leaf else None

    @property
    def leaves(self) -> set[str]:
        return {variable.leaf for variable in self.variables}

    @property
    def is_standard(self) -> bool:
        """Whether any counterpart must compute the same output from the same input."""
        layer = self.variables[0].layer
        is_norm = layer is not None and "normalization" in layer.kind and bool(self.leaves & {"gamma", "moving_mean"})
        return self.kernel is not None or (self.is_leaf and is_norm)


class Near(NamedTuple):
    distance: float = math.inf
    uses: Sequence[Use] = ()
    is_reordered: bool = False  # they were given the same values in the same shape, but at other places


class Offers:
    def __init__(self, visit: Visit, pool: Pool) -> None:
        self._visit, self._pool = visit, pool

    def near(self, tight: float) -> Near:
        """The uses that were given what this layer is given, from the nearest one that could fill it."""
        given = self._visit.inputs[:1]
        close = self._pool.by_distance(given, LOOSE)
        distance = next((distance for distance, use in close if self._could_serve(use)), None)
        if distance is None:
            return Near()
        uses = self._pool.in_order(use for other, use in close if other <= max(tight, 2 * distance))[: 4 * RIVALS]
        in_place = [use for use in uses if not is_reordered(given[0], use.inputs)]
        if len(in_place) < len(uses) and not any(map(self._could_serve, in_place)):
            return Near(distance, uses, is_reordered=True)
        return Near(distance, in_place)

    def _could_serve(self, use: Use) -> bool:
        return any(self._of_use(use)) or any(self._joined(self._pool.beside(use)))

    def _of_use(self, use: Use) -> Iterator[Candidate]:
        visit, taken = self._visit, self._pool.taken(use)
        plain: list[Candidate] = []
        if visit.is_leaf and not taken:
            plain = [*candidates.for_recurrent(visit.variables, use), *candidates.by_role(visit.variables, use)]
        both_convolve = "stride" in use.settings and len(visit.variables[0].sizes) > 2
        if not visit.kernel or (plain and both_convolve):
            return iter(plain)
        return candidates.for_kernel(visit.kernel, use, taken)

    def _joined(self, uses: Sequence[Use]) -> Iterator[Candidate]:
        whole = [use for use in uses if not self._pool.taken(use)][:_MOST_JOINED]
        if self._visit.kernel and len(whole) > 1:
            yield from candidates.joined(self._visit.kernel, whole)

    def of(self, uses: Sequence[Use]) -> list[Candidate]:
        """The candidates from each of the uses, the likeliest first."""
        each = itertools.islice(filter(None, (list(self._of_use(use)) for use in uses)), RIVALS)
        # The keys of all cross-attention layers share one input, and the first block's come first.
        firsts = {masked(use.name): use for use in reversed(uses)}.values()
        name = self._visit.variables[0].name.rpartition("/")[0]

        def unlikeliness(candidate: Candidate) -> tuple[int, ...]:
            use, piece = candidate.claims[0]
            return not piece.is_whole, piece.groups > 1, use not in firsts, -free_parameters.affinity(name, use.name)

        return sorted(itertools.chain.from_iterable(each), key=unlikeliness)

    def of_near(self, near: Near) -> list[Candidate]:
        return [*self.of(near.uses), *self._joined(near.uses)]

    def of_upcoming(self) -> list[Candidate]:
        """The candidates that fit by their shapes, whatever they were given."""
        return self.of(self._pool.upcoming())

    def blind(self, near: Sequence[Use]) -> list[Candidate]:
        """The candidates that only a later layer can prove."""
        visit, pool = self._visit, self._pool
        upcoming = [use for use in pool.upcoming() if use not in near]
        if visit.is_standard:
            return self.of([use for use in upcoming if not use.inputs])
        if "recurrent_kernel" in visit.leaves:
            return self.of([use for use in upcoming if use.output is None])
        tiers = [near, [use for use in upcoming if use.is_bare]]
        found = list(free_parameters.candidates(visit.variables, tiers, pool))
        is_complete = any(len(candidate.values) == len(visit.variables) for candidate in found)
        if is_complete or (visit.is_leaf and all(len(variable.sizes) < 2 for variable in visit.variables)):
            return found
        # Its matrices may be layers in the original, as stacked experts are.
        return list(
            free_parameters.candidates(visit.variables, [*tiers, [use for use in upcoming if not use.is_bare]], pool)
        )


def expected_output(candidate: Candidate) -> Activation | None:
    """What the layer must put out if the candidate is right, in some layout. None if the original does not show it."""
    arrays = []
    for use, piece in candidate.claims:
        if use.output is None:
            return None
        if piece.is_whole and len(candidate.claims) == 1:
            return use.output
        array = use.output.array
        if not piece.is_whole:
            array = np.moveaxis(array, 1, -1) if use.is_torch and "stride" in use.settings else array
            if array.size % piece.total:
                return None
            array = array.reshape(-1, piece.groups, piece.total // piece.groups)[..., piece.start : piece.stop]
        arrays.append(array.ravel())
    return Activation(np.concatenate(arrays)) if arrays else None
