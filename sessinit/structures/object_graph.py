"""The tree view for object checkpoints and SavedModels, which record attributes, keys and the order of layers."""

from collections.abc import Iterator

from sessinit.conventions.leaf_names import plain_label
from sessinit.conventions.writers import KERAS_3
from sessinit.core.live import Container, Holder, Layer, Optimizer, State, Variable, is_default_name
from sessinit.core.stored import Saved, SavedOptimizer, SavedState
from sessinit.core.value import Value
from sessinit.decoding.quantisation import quantising
from sessinit.matching.branches import Branch, Leaf, Order, live_branch
from sessinit.matching.pairing import Handover, Pair, Pairing
from sessinit.matching.request import Request
from sessinit.matching.tree_view import TreeView, values_in, variables_in
from sessinit.matching.walk import BranchMatch, Walk
from sessinit.structures import optimizers, orphans


class ObjectGraph(TreeView):
    by_attributes = True
    filled_by = staticmethod(quantising.filled_by)

    def __init__(self, request: Request, tree: Saved) -> None:
        super().__init__(request, tree)
        with_weights = {word for n in self.layers if n.own or n.unbuilt for word in (n.kind, n.name)}
        self._holders_only = {word for n in self.layers for word in (n.kind, n.name)} - with_weights
        holders = (edge for inner in self.objects.values() for edge in inner.items())
        self._saved_items = {(label, key) for label, holder in holders for key in self.objects[holder]}

    def saved_branch(self, node: Saved) -> Branch:
        branch = super().saved_branch(node)
        if branch.leaves and (branch.kind or branch.name) in self._holders_only:
            # A Keras 3 layer that is built on its first call may leave its own name out of its variables'.
            branch.name, branch.kind, branch.counter = "", "", None
        if isinstance(node, SavedState):
            branch.leaves = {}
        return branch

    def positional(self, node: Saved) -> dict[str, None]:
        if all(map(str.isdecimal, node.children)):
            return dict.fromkeys(sorted(self.objects[node], key=int))
        return super().positional(node)

    def live_views(self, node: Holder) -> Iterator[Branch]:
        branches = {node: live_branch(node, "", self.request.partial)}
        queue = [node]

        def branch_of(child: Holder, key: str) -> Branch:
            if child not in branches:
                branches[child] = live_branch(child, key, self.request.partial)
                queue.append(child)
            return branches[child]

        for holder in queue:
            branch = branches[holder]
            numbered = isinstance(holder, Container) and all(map(str.isdecimal, holder.children))
            if isinstance(holder, Container):
                branch.order = Order.INDEX if holder.by_position and numbered else Order.KEY
            for label, child in holder.children.items():
                if isinstance(child, Variable):
                    branch.leaves[label] = child
                elif numbered:
                    branch.items.append(branch_of(child, label))
                    branch.items[-1].key = label
                elif self._was_saved(holder, label, child):
                    branch.keyed[label] = branch_of(child, label)
            if isinstance(holder, Layer) and self._lists_its_layers(holder, holder is node):
                branch.items = [branch_of(layer, layer.name) for layer in holder.layers]
        yield self.outlined(branches[node])

    def _lists_its_layers(self, layer: Layer, is_root: bool) -> bool:
        # A subclass is saved by its attributes. Its layers still have names that a rule or another model may use.
        return layer.is_graph or is_root or self.request.options.rename is not None

    def _was_saved(self, holder: Holder, label: str, child: Holder) -> bool:
        """Keras 3 saves no layer in a list or dict, and what was never saved must not count as an edit."""
        if not isinstance(holder, Layer) or not isinstance(child, Container):
            return True
        if any(isinstance(item, Variable) for item in child.children.values()):
            return True
        spellings = {label, label.lstrip("_"), "_" + label}
        keys = [*child.children, "0"]
        return any((spelling, key) in self._saved_items for spelling in spellings for key in keys)

    def pair_leaves(self, match: BranchMatch, pairing: Pairing) -> None:
        saved, live, reason = match
        if not live.leaves:
            return
        values, variables = values_in(saved), variables_in(live)
        if live.order is Order.INDEX and not _same_list(values, variables):
            self._pair_list(match, pairing)
        else:
            for value, variable in _by_attribute(values, variables, isinstance(live.origin, Layer)):
                if not isinstance(variable, State):
                    pairing.pairs.append(Pair(variable, value, reason))
        if isinstance(saved.origin, Saved):
            for label, state in saved.origin.objects():
                table = variables.get(label)
                if isinstance(state, SavedState) and isinstance(table, State) and table.loader:
                    pairing.handovers.append(Handover(table.loader, dict(state.leaves()), (table,), reason))

    def _pair_list(self, match: BranchMatch, pairing: Pairing) -> None:
        """Variables in a list shift as layers do."""

        def row(branch: Branch) -> Branch:
            items = [Branch(key=key, leaves={"": leaf}, name=_own_name(leaf)) for key, leaf in branch.leaves.items()]
            return self.outlined(Branch(items=items, order=Order.INDEX))

        walk = Walk(self.request).run(row(match.saved), row(match.live), match.reason)
        pairing.doubts += walk.doubts
        for saved, live, reason in walk.matches[1:]:
            if not isinstance(variable := variables_in(live)[""], State):
                pairing.pairs.append(Pair(variable, values_in(saved)[""], reason))

    def finish(self, matches: list[BranchMatch], pairing: Pairing) -> None:
        root = matches[0].live.origin
        assert isinstance(root, Holder)
        layers = [match for match in matches if isinstance(match.live.origin, Layer)]
        if layers and (pairing.pairs or root.children):
            orphans.recover(self.request, root, pairing)
        if self.request.listing.written_by == KERAS_3:
            for saved, live, _ in layers:
                assert isinstance(saved.origin, Saved) and isinstance(live.origin, Layer)
                orphans.explain(saved.origin, live.origin, pairing)
        for saved, live, _ in matches:
            if isinstance(saved.origin, SavedOptimizer) and isinstance(live.origin, Optimizer):
                optimizers.pair_slots(saved.origin, live.origin, pairing)


def _own_name(leaf: Leaf) -> str:
    name = leaf.leaf if isinstance(leaf, Variable) else leaf.entries[0].variable_name.rpartition("/")[2]
    return "" if is_default_name(name) else name


def _same_list(values: dict[str, Value], variables: dict[str, Variable]) -> bool:
    """Whether the two have the same indices, and no variable's name stands at another index."""
    if values.keys() != variables.keys():
        return False
    moved = [(old, new) for key in values if (old := _own_name(values[key])) != (new := _own_name(variables[key]))]
    return not ({old for old, _ in moved} & {new for _, new in moved}) - {""}


def _by_attribute(
    values: dict[str, Value], variables: dict[str, Variable], in_layer: bool
) -> Iterator[tuple[Value, Variable]]:
    """Keras generations differ in underscores, and in whether a weight goes by its attribute or its name."""
    spare = {key: variable for key, variable in variables.items() if key not in values} if in_layer else {}
    taken = {variables[key] for key in values if key in variables} if spare else set()
    for key, value in values.items():
        if key in variables:
            yield value, variables[key]
            continue
        alike = {v for other, v in spare.items() if plain_label(other) == plain_label(key)}
        alike = alike or {variable for variable in spare.values() if variable.leaf == key} - taken
        if len(alike) == 1:
            yield value, alike.pop()
