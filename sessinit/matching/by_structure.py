"""Pairing by a saved structure: finding the place in the saved tree where the model is.

The model may be the whole file, or an object within it, as in `Checkpoint(model=...)`. The file may also be one part
of the model, such as a backbone. Each such place is walked, and the one where most weights fit is taken. If two fit
equally well with different pairs, the load is refused.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from sessinit.conventions.writers import BACKBONE
from sessinit.core import roles
from sessinit.core.errors import some
from sessinit.core.faults import Fault, Kind
from sessinit.core.live import Holder, Layer, Model, Module, Optimizer, Variable
from sessinit.core.stored import SavedOptimizer
from sessinit.core.value import Value
from sessinit.matching.branches import Branch, Leaf, Order, is_weight
from sessinit.matching.pairing import NAME, ORDER, PLACE, STATED, Pairing
from sessinit.matching.renamed_tree import RenamedTree, renamed_trees
from sessinit.matching.request import Request
from sessinit.matching.tree_view import TreeView


class _PlaceCoverage(NamedTuple):
    fitting: float  # weights that get a value of their shape
    paired: float  # weights that get any


@dataclass
class _Place:
    """The model, or one of a bundle's, at one place in the file."""

    saved_path: str
    live_path: str
    tree: RenamedTree
    pairing: Pairing
    coverage: _PlaceCoverage
    exact: bool  # the file holds just what its writer would save for the model
    saved: Branch
    live: Branch

    @property
    def rests_on_order(self) -> bool:
        return bool(self.pairing.doubts) or any(pair.reason == ORDER for pair in self.pairing.pairs)

    @property
    def has_the_same_layers(self) -> bool:
        """Whether each layer on either side has a counterpart, though it may be resized or quantised."""
        met: set[Leaf] = {*self.pairing.weights()}
        met.update(leaf for pair in self.pairing.pairs for leaf in (pair.value, *pair.value.entries))
        met.update(entry for handover in self.pairing.handovers for entry in handover.entries.values())
        return all(not met.isdisjoint(layer.leaves.values()) for layer in (*_layers(self.saved), *_layers(self.live)))


def _layers(top: Branch) -> list[Branch]:
    return [branch for branch in top.below() if any(map(is_weight, branch.leaves.values()))]


def pair_by_structure(request: Request, view: type[TreeView]) -> Pairing | None:
    """None if the file, the model or the options leave no structure to go by."""
    listing = request.listing
    start = _at_prefix(request.model, request.options.prefix)
    if not listing.tree or not start or request.dialect:
        return None
    searches = [_PlaceSearch(view(request, tree.root), tree, start) for tree in renamed_trees(request, listing.tree)]
    places = [place for search in searches for place in search.places()]
    if not places:
        return None
    best = max(places, key=lambda place: place.coverage)
    if rivals := [other for other in places if _is_rival(other, best)]:
        return _several_places([best, *rivals])
    if whole := next((other for other in places if _doubts_as_much(other, best)), None):
        _offer_the_part(whole.pairing, best.saved_path)
        return _with_its_place(request, view, whole)
    _add_neighbours(best, places)
    search = next(search for search in searches if search.tree is best.tree)
    if not best.exact and (parts := search.inner_places(best)):
        return _part_or_whole(request, view, parts, best)
    return _with_its_place(request, view, best)


def _offer_the_part(pairing: Pairing, path: str) -> None:
    """Add to each doubt's remedy how to load from `path` alone."""
    other_way = f'If the model is only the part \'{path}\' of it, pass rename={{"^{path}/": ""}}.'
    pairing.doubts = [replace(doubt, remedy=f"{doubt.remedy} {other_way}") for doubt in pairing.doubts]


def _part_or_whole(request: Request, view: type[TreeView], parts: list[_Place], whole: _Place) -> Pairing:
    """Choose between the whole model and the parts of it that the file fits at least as well, or refuse."""
    if len(parts) == 1 and _is_plainly_better(parts[0], whole):
        return _with_its_place(request, view, parts[0])
    prefixes = [request.options.prefix_with_slash + part.live_path for part in parts]
    if whole.rests_on_order:
        return _inside_the_model(whole, prefixes)
    whole.pairing.prefixes = prefixes
    return _with_its_place(request, view, whole)


def _fits_as_well(part: _Place, whole: _Place) -> bool:
    if part.saved_path == BACKBONE and _pairs_of(part) <= _pairs_of(whole):
        return False
    fitting = part.coverage.fitting
    if fitting > whole.coverage.fitting:
        return fitting > part.saved.weights / 2 or part.has_the_same_layers
    return part.exact and fitting == whole.coverage.fitting > 0


def _is_plainly_better(part: _Place, whole: _Place) -> bool:
    """Whether the file is what this part would save, and no name speaks for the whole model."""
    if part.pairing.doubts or part.coverage.fitting <= whole.coverage.fitting:
        return False
    pairs = _pairs_of(part)
    rivals = [pair for pair in whole.pairing.pairs if (pair.variable, pair.value) not in pairs]
    if any(pair.reason != ORDER for pair in rivals):
        return False
    # With other shapes, order speaks for the whole model as much as for the part.
    is_named = any(pair.reason == NAME for pair in part.pairing.pairs)
    return part.exact or (part.has_the_same_layers and (is_named or not (rivals or whole.pairing.doubts)))


def _is_rival(other: _Place, best: _Place) -> bool:
    """Whether another place fits as well, with other pairs. The top wins a tie, unless it rests on order."""
    if other.coverage != best.coverage or not best.coverage.paired:
        return False
    if (other.saved_path, other.live_path) == (best.saved_path, best.live_path):
        return False
    if not best.saved_path and not best.live_path and (best.exact or not best.rests_on_order):
        return False
    return _pairs_of(other) != _pairs_of(best)


def _pairs_of(place: _Place) -> set[tuple[Variable, Value]]:
    return {(pair.variable, pair.value) for pair in place.pairing.pairs}


def _add_neighbours(best: _Place, places: list[_Place]) -> None:
    """A layer beside the place where the model was found, such as a head, still goes by its chosen name."""
    if not best.saved_path or best.live_path:
        return
    top = next(place for place in places if place.tree is best.tree)
    named = [pair for pair in top.pairing.pairs if pair.reason == NAME]
    if named:
        filled, taken = {pair.variable for pair in best.pairing.pairs}, {pair.value for pair in best.pairing.pairs}
        filled.update(variable for doubt in best.pairing.doubts for variable in doubt.variables)
        best.pairing.pairs += [pair for pair in named if pair.variable not in filled and pair.value not in taken]


def _doubts_as_much(outer: _Place, best: _Place) -> bool:
    """Whether `outer` lies around `best` and loses to it only by its doubts, which mere order must not settle."""
    is_around = (
        best.saved_path.startswith(outer.saved_path and outer.saved_path + "/") and best.saved_path != outer.saved_path
    )
    doubts = len(outer.pairing.doubts)
    at_most = outer.coverage.fitting + doubts / 2  # without what `in_doubt` takes off
    return is_around and best.rests_on_order and doubts > 0 and at_most >= best.coverage.fitting


def _shares_no_attribute(saved: Branch, live: Branch) -> bool:
    """A subclassed model is saved by its attributes, so an object without any of them was not saved from it."""
    return live.order is Order.CREATION and live.keyed.keys().isdisjoint(saved.keyed)


def _several_places(places: list[_Place]) -> Pairing:
    listed = ", ".join(
        dict.fromkeys(f"'{p.saved_path or p.live_path}'" if p.saved_path or p.live_path else "the top" for p in places)
    )
    example = next(place for place in places if place.saved_path or place.live_path)
    if example.live_path:
        remedy = f'Choose with prefix="{example.live_path}".'
    else:
        remedy = f'Choose with rename={{"^{example.saved_path}/": ""}}, or ignore= the others.'
    fault = Fault(Kind.AMBIGUOUS, f"several places fit equally well: {listed}", remedy)
    return Pairing(example.pairing.scheme, faults=[fault])


def _inside_the_model(best: _Place, prefixes: list[str]) -> Pairing:
    cause = f"the saved model fits the part {some(prefixes)} of this one as well as it fits the whole, or better"
    remedy = f'If it is that part, say so with prefix="{prefixes[0]}". If not, ignore= that part.'
    return Pairing(best.pairing.scheme, faults=[Fault(Kind.AMBIGUOUS, cause, remedy)], prefixes=prefixes)


def _with_its_place(request: Request, view: type[TreeView], best: _Place) -> Pairing:
    pairing = best.pairing
    pairing.names = dict(best.tree.names)
    pairing.faults += best.tree.faults
    if wrapper := best.tree.wrapper + (best.saved_path and best.saved_path + "/"):
        pairing.notes.append(f"Found the model at '{wrapper[:-1]}' in the file.")
        pairing.wrapper = wrapper
    if best.live_path:
        pairing.notes.append(f"Loaded into the target's '{best.live_path}'.")
    # Two checkpoints' labels are the user's own words; variable names must not paper over a difference.
    model, listing = request.model, request.listing
    if model.is_bundle and view.by_attributes and not listing.names_only:
        pairing.final = not request.options.rename and (bool(pairing.pairs) or model.is_checkpoint)
    return pairing


def _at_prefix(model: Model, prefix: str) -> Holder | None:
    if not model.root or not prefix:
        return model.root
    parts = prefix.split("/")
    starts = [(model.root, parts)]
    if model.is_bundle:
        starts += [(child, parts) for child in model.root.children.values() if isinstance(child, Holder)]
    starts += [(node, parts[1:]) for node, _ in starts if isinstance(node, Module) and node.name == parts[0]]
    return next(filter(None, (_follow(node, rest) for node, rest in starts)), None)


def _follow(node: Holder, parts: list[str]) -> Holder | None:
    for part in parts:
        inner = [*(node.layers if isinstance(node, Layer) else ()), *node.children.values()]
        held = node.children.get(part) or node.children.get("_" + part)
        found = held or next((n for n in inner if isinstance(n, Module) and n.name == part), None)
        if not isinstance(found, Holder):
            return None
        node = found
    return node


class _PlaceSearch:
    def __init__(self, view: TreeView, tree: RenamedTree, start: Holder) -> None:
        self.request, self.view, self.tree, self.start = view.request, view, tree, start
        self.saved = self.view.saved_view()

    def _place(self, saved_path: str, saved: Branch, live_path: str, live: Branch) -> _Place:
        view = self.view.within(self.tree.wrapper + (saved_path and saved_path + "/"))
        pairing = view.pair(saved, live, STATED if self.request.options.prefix else PLACE)
        fits: dict[Variable, bool] = {}
        for pair in pairing.pairs:
            if pair.variable.role == roles.WEIGHT and not self.request.ignores(pair.value):
                variables, has_their_shape = view.filled_by(pair)
                for variable in variables:
                    fits[variable] = has_their_shape or fits.get(variable, False)
        others = sum(len(handover.variables) for handover in pairing.handovers) + pairing.in_doubt()
        coverage = _PlaceCoverage(sum(fits.values()) + others, len(fits) + others)
        exact = saved.outline == live.outline or coverage.fitting == live.weights >= saved.weights
        return _Place(saved_path, live_path, self.tree, pairing, coverage, exact, saved, live)

    def places(self) -> Iterator[_Place]:
        for live in self.view.live_views(self.start):
            top = self._place("", self.saved, "", live)
            yield top
            complete = top.coverage.fitting >= live.weights
            if complete and (top.exact or not top.rests_on_order):
                return
            yield from self._below("", self.saved, "", live, top.coverage.fitting)
            if self.request.model.is_bundle and self.start is self.request.model.root:
                yield from self._in_bundle(live, top.coverage.fitting)

    def _in_bundle(self, bundle: Branch, best: float) -> Iterator[_Place]:
        """A model's file may go into Checkpoint(model=...). But net= never goes into model=: that is a guess."""
        for label, child in bundle.keyed.items():
            if isinstance(child.origin, Holder) and not isinstance(child.origin, Optimizer):
                for live in self.view.live_views(child.origin):
                    yield self._place("", self.saved, label, live)
                    if label in self.saved.keyed:
                        yield from self._below(label + "/", self.saved.keyed[label], label, live, best)

    def _below(self, above: str, top: Branch, live_path: str, live: Branch, best: float) -> Iterator[_Place]:
        by_attributes = self.view.by_attributes
        for path, saved in itertools.islice(top.descend(), 1, None):
            # A small model resembles many a corner of a large one, so away from the top most of it must match.
            at_top = by_attributes and not above and top.keyed.get(saved.key) is saved
            needed = max(best, 0 if at_top else live.weights / 2 + 0.1)
            held = saved.weights + len(self.request.listing.orphans)
            if held >= needed and not isinstance(saved.origin, SavedOptimizer):
                found = self._place(above + path, saved, live_path, live)
                by_chance = by_attributes and not at_top and found.rests_on_order and _shares_no_attribute(saved, live)
                if found.coverage.paired and found.coverage.paired >= needed and not by_chance:
                    best = max(best, found.coverage.fitting)
                    yield found

    def inner_places(self, best: _Place) -> list[_Place]:
        """The parts of the model that the saved one fits better than it fits the whole: a backbone under a head."""
        if self.request.partial or best.live_path:
            return []
        # The saved model may stand alone in a holder, as in Checkpoint(model=...), or be the backbone of a task.
        keyed = self.saved.keyed
        inner = [label for label in keyed if keyed[label].weights == self.saved.weights or label == BACKBONE][:1]
        starts = {**{label: keyed[label] for label in inner}, "": self.saved}
        found: dict[str, _Place] = {}
        for path, node in self._parts(min(len(_layers(start)) for start in starts.values())):
            for live in self.view.live_views(node):
                for label, start in starts.items():
                    place = self._place(label, start, path, live)
                    is_first_best = path not in found or place.coverage.fitting > found[path].coverage.fitting
                    if is_first_best and _fits_as_well(place, best):
                        found[path] = place
        most = max((place.coverage.fitting for place in found.values()), default=0)
        return [place for place in found.values() if place.coverage.fitting == most]

    def _parts(self, layers: int) -> Iterator[tuple[str, Holder]]:
        """The parts near the top of the model that are large enough to be the saved one, and are not ignored."""
        under: dict[Holder, int] = {}
        for variable in self.request.model.weights():
            if not self.request.ignores(variable):
                for owner in variable.owners:
                    under[owner.node] = under.get(owner.node, 0) + 1
        for path, node in self.start.descend():
            if path.count("/") > 2:
                return
            if path and isinstance(node, Module) and under.get(node, 0) > layers / 2:
                yield path.replace(f"_{BACKBONE}", BACKBONE) if f"_{BACKBONE}" in path.split("/") else path, node
