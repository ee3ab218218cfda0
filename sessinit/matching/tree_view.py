"""What the search by structure needs to know of a file format. `sessinit.structures` has a subclass for each."""

import copy
import functools
from collections.abc import Iterator
from typing import cast

from sessinit.core.live import Holder, Layer, Module, Variable
from sessinit.core.stored import Naming, Saved, SavedOptimizer
from sessinit.core.value import Value
from sessinit.matching.branches import Branch, Outliner
from sessinit.matching.pairing import Expected, Pair, Pairing
from sessinit.matching.request import Request
from sessinit.matching.walk import BranchMatch, Walk


class TreeView:
    """Shows a saved tree and a live model as branches, and pairs the leaves of those that meet."""

    knows_kinds = False  # the file says which class each layer has
    by_attributes = False  # it names each object by its attribute, which the user chose

    def __init__(self, request: Request, tree: Saved) -> None:
        self.request, self.tree = request, tree
        assert request.model.root
        self.root = request.model.root
        self.objects = {node: dict(node.objects()) for _, node in tree.descend()}  # each with those that it holds
        self.layers = [node for _, node in self.root.descend() if isinstance(node, Layer)]
        live_names = {layer.name.replace("/", "_") for layer in self.layers if _is_chosen(layer)}
        shared = live_names & {name.replace("/", "_") for name in self.saved_names()}
        self.outlined = Outliner(shared, self.knows_kinds and not request.listing.names_only)

    def within(self, wrapper: str) -> "TreeView":
        """The same view, for a model that is stored under `wrapper`."""
        inner = copy.copy(self)
        inner.request = self.request.within(wrapper)
        return inner

    def saved_names(self) -> Iterator[str]:
        return (node.name for node in self.objects)

    def saved_view(self) -> Branch:
        branches = {node: self.saved_branch(node) for node in self.objects}
        for node, branch in branches.items():
            inner, positional = self.objects[node], self.positional(node)
            for label, child in inner.items():
                branches[child].key = branches[child].key or label
                if label not in positional:
                    branch.keyed[label] = branches[child]
            for label in positional:
                if label in inner:
                    branches[inner[label]].key = label
                    branch.items.append(branches[inner[label]])
        return self.outlined(branches[self.tree])

    def saved_branch(self, node: Saved) -> Branch:
        branch = Branch(node, leaves=dict(node.values()), naming=node.naming)
        if self.knows_kinds and node.naming is not Naming.STATED and not isinstance(node, SavedOptimizer):
            branch.kind = node.kind
        return branch.set_name(node.name, self.request.model.layer_kinds)

    def positional(self, node: Saved) -> dict[str, None]:
        """The labels of the children that are known by position, in order."""
        return dict.fromkeys(node.members)

    def live_views(self, node: Holder) -> Iterator[Branch]:
        """The model as this format would save it. There are several where its writers differ."""
        raise NotImplementedError

    def pair_leaves(self, match: BranchMatch, pairing: Pairing) -> None:
        raise NotImplementedError

    def filled_by(self, pair: Pair) -> tuple[list[Variable], bool]:
        """The variables that a pair would fill, and whether its shape suits them."""
        raise NotImplementedError

    def finish(self, matches: list[BranchMatch], pairing: Pairing) -> None:
        """Pair what follows from the weights, such as the slots of optimizers."""

    def pair(self, saved: Branch, live: Branch, reason: str) -> Pairing:
        walk = Walk(self.request).run(saved, live, reason)
        assert self.request.listing.structure
        pairing = Pairing(self.request.listing.structure.value, doubts=walk.doubts)
        for match in walk.matches:
            self.pair_leaves(match, pairing)
        self.finish(walk.matches, pairing)
        if self.request.partial and not self.request.options.ema and not self.request.listing.orphans:
            for match in walk.matches[1:]:
                if isinstance(module := match.live.origin, Module) and module.unbuilt:
                    leaves = (leaf for branch in match.saved.below() for leaf in values_in(branch).values())
                    entries = [entry for leaf in leaves for entry in leaf.entries]
                    pairing.expected[module] = Expected(entries, functools.partial(self._pair_part, match))
        return pairing

    def _pair_part(self, match: BranchMatch, request: Request) -> Pairing:
        assert request.model.root
        view = copy.copy(self)
        view.request, view.root = request, request.model.root
        return view.pair(match.saved, next(view.live_views(view.root)), match.reason)


def _is_chosen(node: Layer) -> bool:
    return Branch(kind=node.kind).set_name(node.name, ()).chosen


def values_in(saved: Branch) -> dict[str, Value]:
    return cast("dict[str, Value]", saved.leaves)


def variables_in(live: Branch) -> dict[str, Variable]:
    return cast("dict[str, Variable]", live.leaves)
