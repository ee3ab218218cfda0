"""The tree view for files that list layers and their variables' names: Keras 2's HDF5, and Keras 3's exports.

The outermost layers are recorded in order. Below them there are only names, and which scopes a name includes
depends on the Keras that made it.
"""

from collections.abc import Iterator

from sessinit.conventions.saved_layers import layers_as_listed
from sessinit.conventions.writers import KERAS_3
from sessinit.core.live import Holder, Layer, Optimizer
from sessinit.core.stored import Naming, Saved, SavedScopes
from sessinit.decoding.quantisation import quantising
from sessinit.matching.branches import Branch, live_branch
from sessinit.matching.pairing import Pairing
from sessinit.matching.request import Request
from sessinit.matching.tree_view import TreeView, values_in
from sessinit.matching.walk import BranchMatch
from sessinit.structures import keras_optimizers
from sessinit.structures.keras_scopes import LayerScopes, by_leaf, listed_for, owners_in, pair_variables


class KerasNames(TreeView):
    filled_by = staticmethod(quantising.filled_by)

    def __init__(self, request: Request, tree: Saved) -> None:
        super().__init__(request, tree)
        self._order = {entry: index for index, entry in enumerate(request.listing.entries.values())}

    def saved_names(self) -> Iterator[str]:
        return (label for inner in self.objects.values() for label in inner)

    def saved_view(self) -> Branch:
        return self.outlined(self._saved(self.tree, ""))

    def _saved(self, node: Saved, key: str) -> Branch:
        branch = self.saved_branch(node)
        branch.key = key
        if isinstance(node, SavedScopes):
            leaves = [(f"{path}/{leaf}", v) for path, inner in node.descend() for leaf, v in inner.values().items()]
            branch.leaves = dict(sorted(leaves, key=lambda leaf: self._order[leaf[1].entries[0]]))
            branch.opaque = True
            return branch
        inner = {label: self._saved(child, label) for label, child in node.objects()}
        branch.items = [inner.pop(label) for label in node.members if label in inner]
        branch.keyed = inner
        return branch

    def live_views(self, node: Holder) -> Iterator[Branch]:
        yield self.outlined(self._live(node, "", set()))

    def _live(self, node: Holder, key: str, seen: set[Holder]) -> Branch:
        seen.add(node)
        branch = live_branch(node, key, self.request.partial)
        for label, child in node.children.items():
            if isinstance(child, Holder if not isinstance(node, Layer) else Optimizer) and child not in seen:
                branch.keyed[label] = self._live(child, label, seen)
        if isinstance(node, Layer):
            branch.leaves = dict(by_leaf(listed_for(node, self.request)))
            listed = layers_as_listed(node, self.request.listing.written_by == KERAS_3)
            branch.items = [self._whole(layer) for layer in listed]
        return branch

    def _whole(self, layer: Layer) -> Branch:
        """A layer as the file lists it: all its weights, the trainable ones first."""
        branch = live_branch(layer, layer.name, self.request.partial)
        owners = owners_in(layer, self.request)
        own = [(path, by_leaf(listed_for(owner, self.request))) for path, owner in owners]
        weights = [("/".join((*path, leaf)), v) for path, leaves in own for leaf, v in leaves.items()]
        branch.leaves = dict(sorted(weights, key=lambda weight: not weight[1].trainable))
        branch.opaque, branch.unbuilt = True, self.request.partial and any(owner.unbuilt for _, owner in owners)
        return branch

    def pair_leaves(self, match: BranchMatch, pairing: Pairing) -> None:
        saved, layer = match.saved.origin, match.live.origin
        if not isinstance(layer, Layer) or not isinstance(saved, Saved):
            return
        if not isinstance(saved, SavedScopes) and not (match.live.opaque and saved.naming is Naming.STATED):
            if match.live.opaque:
                return
            pair_variables(values_in(match.saved), by_leaf(listed_for(layer, self.request)), match.reason, pairing)
            return
        best = LayerScopes(self.request, saved, layer, match, saved is self.tree).best()
        pairing.pairs += best.pairs
        pairing.doubts += best.doubts
        pairing.warnings += best.warnings

    def finish(self, matches: list[BranchMatch], pairing: Pairing) -> None:
        keras_optimizers.pair_optimizers(self.request, matches, pairing)
