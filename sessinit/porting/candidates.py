"""The candidates for filling one layer, given what it is called with and which uses are still free."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from sessinit.core.entries import Shape
from sessinit.core.live import Variable
from sessinit.originals import runner
from sessinit.originals.activations import LOOSE, Activation, is_reordered
from sessinit.originals.recording import Use
from sessinit.porting import free_parameters, layouts
from sessinit.porting.claims import MOST_SHARING, Candidate, Claims, Piece, without_numbers
from sessinit.porting.layouts import Kernel
from sessinit.transforms import idioms

_MOST_JOINED = 6  # the uses among which those of a fused layer are sought


@dataclass
class Visit:
    """One call of a layer that has variables to fill."""

    variables: list[Variable]
    inputs: list[Activation]
    is_leaf: bool  # no layer within it has variables
    channels: Shape = ()  # those that its input may have had, if it is a flattened image

    @property
    def given(self) -> Activation | None:
        return self.inputs[0] if self.inputs else None

    @functools.cached_property
    def kernel(self) -> Kernel | None:
        return layouts.as_kernel(self.variables, self.channels) if self.is_leaf else None

    @property
    def is_recurrent(self) -> bool:
        return bool(layouts.cells_of(self.variables))

    @property
    def is_standard(self) -> bool:
        """Whether it is the library's own product or norm, so that any counterpart must compute the same output."""
        layer = self.variables[0].layer
        if layer is None or not self.is_leaf or not runner.has_stock_call(layer):
            return False
        return self.kernel is not None or runner.is_norm(layer, self.variables)


class Near(NamedTuple):
    """The uses whose input is nearest to a layer's."""

    distance: float = math.inf
    uses: Sequence[Use] = ()
    is_reordered: bool = False  # they were given the same values in the same shape, but at other places


class CandidateFinder:
    def __init__(self, visit: Visit, claims: Claims) -> None:
        self._visit, self._claims = visit, claims

    def near(self, tight: float) -> Near:
        """The uses that were given what this layer is given, from the nearest one that could fill it."""
        given = self._visit.given
        close = self._claims.by_distance(given, LOOSE)
        distance = next((distance for distance, use in close if self._could_serve(use)), None)
        if given is None or distance is None:
            return Near()
        uses = self._claims.in_order(use for other, use in close if other <= max(tight, 2 * distance))[
            : 4 * MOST_SHARING
        ]
        in_place = [use for use in uses if not is_reordered(given, use.inputs)]
        if len(in_place) < len(uses) and not any(map(self._could_serve, in_place)):
            return Near(distance, uses, is_reordered=True)
        return Near(distance, in_place)

    def _could_serve(self, use: Use) -> bool:
        return any(self._of_use(use)) or any(self._joined(self._claims.beside(use)))

    def _of_use(self, use: Use) -> list[Candidate]:
        visit, claims = self._visit, self._claims
        if len(cells := layouts.cells_of(visit.variables)) > 1:
            return list(layouts.for_stacked_cells(cells, claims.following(use, len(cells))))
        key = use, tuple(claims.taken(use)), tuple(visit.variables), visit.is_leaf, visit.channels
        if key not in claims.candidates:
            claims.candidates[key] = self._layouts_of(use, claims.taken(use))
        return claims.candidates[key]

    def _layouts_of(self, use: Use, taken: Sequence[Piece]) -> list[Candidate]:
        visit = self._visit
        plain: list[Candidate] = []
        if visit.is_leaf and not taken:
            plain = [*layouts.for_recurrent(visit.variables, use), *layouts.by_role(visit.variables, use)]
            plain += layouts.with_another_bias(visit.variables, use)
        both_convolve = use.is_convolution and len(visit.variables[0].sizes) > 2
        if not visit.kernel or (plain and both_convolve):
            return plain
        products = list(layouts.for_kernel(visit.kernel, use, taken))
        return plain + products if any(map(idioms.registered, visit.variables)) else products

    def _joined(self, uses: Sequence[Use]) -> Iterator[Candidate]:
        whole = [use for use in uses if not self._claims.taken(use)][:_MOST_JOINED]
        if self._visit.kernel and len(whole) > 1:
            yield from layouts.joined(self._visit.kernel, whole)

    def of(self, uses: Sequence[Use]) -> list[Candidate]:
        """The candidates from each of the uses, the likeliest first."""
        each = itertools.islice(filter(None, map(self._of_use, uses)), MOST_SHARING)
        # The keys of all cross-attention layers share one input, and the first block's come first.
        firsts = {without_numbers(use.name): use for use in reversed(uses)}.values()
        name = self._visit.variables[0].name.rpartition("/")[0]

        def unlikeliness(candidate: Candidate) -> tuple[int, ...]:
            use, piece = candidate.claims[0]
            return not piece.is_whole, piece.groups > 1, use not in firsts, -free_parameters.affinity(name, use.name)

        return sorted(itertools.chain.from_iterable(each), key=unlikeliness)

    def of_near(self, near: Near) -> list[Candidate]:
        return [*self.of(near.uses), *self._joined(near.uses)]

    def of_upcoming(self) -> list[Candidate]:
        """The candidates that fit by their shapes, whatever they were given."""
        return self.of(self._claims.upcoming())

    def blind(self, near: Sequence[Use]) -> list[Candidate]:
        """The candidates that only a later layer can prove."""
        visit = self._visit
        upcoming = [use for use in self._claims.upcoming() if use not in near]
        if visit.is_standard:
            return self._unseen(upcoming) or self._on_other_positions(upcoming)
        if visit.is_recurrent:
            return self.of([use for use in upcoming if use.output is None])
        return self._free(near, upcoming)

    def _unseen(self, upcoming: Sequence[Use]) -> list[Candidate]:
        """From the parameters that the original uses outside their own module, once their turn has come."""
        is_free = self._claims.is_free
        return self.of([use for use in upcoming if not use.inputs and not (use.follows and is_free(use.follows))])

    def _free(self, near: Sequence[Use], upcoming: Sequence[Use]) -> list[Candidate]:
        """For a layer of the author's own, each variable by itself."""
        visit, tiers = self._visit, [near, [use for use in upcoming if use.is_bare]]
        found = self._unseen(upcoming) if visit.kernel else []
        found += free_parameters.candidates(visit.variables, tiers, self._claims)
        is_complete = any(len(candidate.values) == len(visit.variables) for candidate in found)
        if is_complete or (visit.is_leaf and all(len(variable.sizes) < 2 for variable in visit.variables)):
            return found
        # Its matrices may be layers in the original, as stacked experts are.
        tiers.append([use for use in upcoming if not use.is_bare])
        return list(free_parameters.candidates(visit.variables, tiers, self._claims))

    def _on_other_positions(self, upcoming: Sequence[Use]) -> list[Candidate]:
        """A layer that acts on each position alone may come before a pooling on one side, and after it on the other."""
        fitting = ([c for c in self._of_use(use) if c.is_whole] for use in upcoming)
        found = next(filter(None, fitting), [])
        ours, theirs = self._visit.given, found[0].use.given if found else None
        if not ours or not theirs or len(self._visit.variables[0].sizes) > 2:
            return []
        return found[:1] if theirs.array.size != ours.array.size else []
