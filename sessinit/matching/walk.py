"""Walking a saved object and a live one together."""

from collections import deque

from sessinit.core import roles
from sessinit.core.live import Live, Variable
from sessinit.core.stored import KERAS_GROUPS, KERAS_NAMES, OBJECT_GRAPH, Saved
from sessinit.matching import orphans
from sessinit.matching.layer_order import Layer, align, plain
from sessinit.matching.layers import Layers, variables_of
from sessinit.matching.plan import Doubt, Handover, Pair, Pairing
from sessinit.matching.scoped_names import LEAF_ALIASES, pair_own_weights, pair_scoped
from sessinit.matching.slots import other_kind, pair_slots


def walk(layers: Layers, saved: Saved, live: Live) -> Pairing:
    return _Walk(layers, saved, live).run()


def _in_writers_order(saved: Saved, live: Live) -> list[Live]:
    """A subclass's layers as a Keras file lists them. Keras 2 lists a dict's by key, and Keras 3 as inserted.

    Each saves the attributes on one side of the word "layers" under their own names, so an attribute that the
    file lacks shows which of them wrote it.
    """
    members = list(live.members)
    for label, child in live.children.items() if live.is_layer and not live.is_graph else ():
        keys = [key for key, item in child.children.items() if item in members] if child.is_container else []
        if label not in saved.children and not label.startswith("_") and not all(map(str.isdigit, keys)):
            items = list(dict.fromkeys(child.children[key] for key in (sorted(keys) if label < "layers" else keys)))
            for place, item in zip(sorted(map(members.index, items)), items, strict=True):
                members[place] = item
    return members


class _Walk:
    def __init__(self, layers: Layers, saved: Saved, live: Live) -> None:
        self.layers, self.context = layers, layers.context
        self.structure = self.context.listing.structure
        self.result = Pairing(self.structure)
        self.root = live
        self.entry_of: dict[Variable, str] = {}
        self.seen: set[tuple[Saved, Live]] = set()
        self.placed: set[Saved | Live] = set()
        self.queue: deque[tuple[Saved, Live]] = deque()
        # Position is the last resort, so these wait until every attribute has been followed.
        self.containers: deque[tuple[Saved, Live]] = deque()
        self.models: deque[tuple[Saved, Live]] = deque()
        self.optimizers: list[tuple[Saved, Live]] = []
        self.meet(saved, live)

    def run(self) -> Pairing:
        while self.queue or self.containers or self.models:
            if self.queue:
                self.visit(*self.queue.popleft())
            else:
                self.pair_members(*(self.containers or self.models).popleft())
        if self.result.pairs or self.root.children:
            self.recover_orphans()
        for saved, live in self.optimizers:
            self.pair_optimizer(saved, live)
        return self.result

    def meet(self, saved: Saved, live: Live) -> None:
        if (saved, live) not in self.seen:
            self.seen.add((saved, live))
            self.placed.update((saved, live))
            self.queue.append((saved, live))

    def pair(self, entry: str, variable: Variable) -> None:
        self.entry_of.setdefault(variable, entry)
        self.result.pairs.append(Pair(variable, (self.context.value_of(self.context.listing.entries[entry]),)))

    def visit(self, saved: Saved, live: Live) -> None:
        if live.variable:
            if saved.entry and not live.restorer:
                self.pair(saved.entry, live.variable)
            elif saved.state and live.restorer:
                self.result.handovers.append(Handover(live.restorer, saved.state, [live.variable]))
            return
        by_names = self.structure == KERAS_NAMES and live.is_layer
        if by_names:
            pairs, doubts = (
                pair_scoped(self.layers, saved, live, same_layer=live is not self.root)
                if saved.flat
                else pair_own_weights(self.layers, saved, live)
            )
            for entry, variable in pairs:
                self.pair(entry, variable)
            self.result.doubts += doubts
        if saved.flat:
            return
        if self.structure == KERAS_GROUPS and live.is_container:
            self.containers.append((saved, live))
            return
        if self.structure == KERAS_GROUPS and live.is_layer:
            self.pair_own_variables(saved, live)
        if self.structure == OBJECT_GRAPH and live.is_container and self.pair_shifted_items(saved, live):
            return
        members = set(saved.members)
        for label, child in saved.children.items():
            followed = label not in members and not (by_names and child.entry)
            if followed and (counterpart := self.counterpart(saved, live, label)):
                self.meet(child, counterpart)
        if live.is_layer and live.members and (members or self.structure == KERAS_GROUPS):
            self.models.append((saved, live))
        if live.is_optimizer:
            self.optimizers.append((saved, live))

    def pair_shifted_items(self, saved: Saved, live: Live) -> bool:
        """Pair two lists whose items with weights are as many, but stand elsewhere because of items without."""
        if len(live.members) < len(live.children) or not all(map(str.isdigit, [*saved.children, *live.children])):
            return False
        stored = [label for label, node in saved.children.items() if self.layers.weights_under(node, saved)]
        layers = {label: self.layers.live(node) for label, node in live.children.items()}
        wanted = [label for label, layer in layers.items() if layer.variables or layer.unbuilt]
        if len(stored) != len(wanted) or set(stored) == set(wanted):
            return False
        for old, new in zip(sorted(stored, key=int), wanted, strict=True):
            self.meet(saved.children[old], live.children[new])
        return True

    def counterpart(self, saved: Saved, live: Live, label: str) -> Live | None:
        if found := live.children.get(label):
            return found
        if saved.children[label].renamed:
            for member in (*live.members, *live.children.values()):
                if member.name and plain(member.name) == plain(label):
                    return member
        if not live.is_layer:
            return None
        # Keras generations differ in underscores, and in whether a weight goes by its attribute or its name.
        others = [label.lstrip("_"), "_" + label, LEAF_ALIASES.get(label, "")]
        for other in others:
            if other in live.children and other not in saved.children:
                return live.children[other]
        named = [node for node in live.children.values() if node.variable and node.variable.leaf == label]
        if len(set(named)) != 1 or any(live.children.get(key) is named[0] for key in saved.children):
            return None
        return named[0]

    def pair_own_variables(self, saved: Saved, live: Live) -> None:
        stored = {label[5:]: child.entry for label, child in saved.children.items() if label.startswith("vars/")}
        if not stored:
            return
        if live.restorer:
            if not live.unbuilt:
                self.result.handovers.append(Handover(live.restorer, stored, list(live.own)))
        elif set(stored) == set(map(str, range(len(live.own)))):
            for position, variable in enumerate(live.own):
                self.pair(stored[str(position)], variable)
        elif live.own and not live.unbuilt:
            message = (
                f"the layer '{live.name}' has {len(live.own)} variables ({', '.join(v.leaf for v in live.own)}), and "
                f"the file has {len(stored)} for it, by position only. Build the layer as it was saved "
                "(use_bias, scale, center), or ignore= it."
            )
            self.result.doubts.append(Doubt(message, list(live.own), list(stored.values())))

    def pair_members(self, saved: Saved, live: Live) -> None:
        in_groups = self.structure == KERAS_GROUPS
        if in_groups and live.is_layer:
            self.pair_moved_layers(saved, live)
        kinds = {member.kind for member in live.members}
        labels = list(saved.children) if live.is_container else saved.members
        free = [(label, saved.children[label]) for label in labels if saved.children[label] not in self.placed]
        stored = [self.layers.saved(label, node, saved, kinds) for label, node in free]
        members = _in_writers_order(saved, live) if in_groups else live.members
        wanted = [self.layers.live(member) for member in members if member not in self.placed]
        with_weights = [layer for layer in stored if layer.entries]
        stored_kinds = {layer.kind for layer in with_weights}
        aligned = align(
            with_weights,
            [layer for layer in wanted if self.expects_values(layer, stored_kinds)],
            names_bind=self.structure != OBJECT_GRAPH,
            by_creation=live.is_layer and not live.is_graph and self.structure != OBJECT_GRAPH,
        )
        self.result.doubts += aligned.doubts
        self.result.warnings += aligned.warnings
        for saved_layer, live_layer in aligned.pairs:
            self.meet(saved_layer.node, live_layer.node)
        if self.structure == OBJECT_GRAPH:
            # Layers without weights may still have state to resume, such as a Dropout's generator.
            with_state = [s.node for s in stored if not s.entries and self.layers.entries_under(s.node, saved)]
            holders = [m.node for m in wanted if not m.variables and any(variables_of(n) for _, n in m.node.descend())]
            for pair in zip(with_state, holders, strict=True) if len(with_state) == len(holders) else ():
                self.meet(*pair)

    def pair_moved_layers(self, saved: Saved, live: Live) -> None:
        """A layer that was saved under an attribute which the model lacks still has its name."""
        named = {plain(m.name): m for m in live.members if m not in self.placed and self.layers.live(m).chosen}
        members = set(saved.members)
        for label, child in saved.children.items():
            if plain(child.name) in named and not (label in members or child in self.placed or child.renamed):
                self.meet(child, named[plain(child.name)])

    def expects_values(self, layer: Layer, stored_kinds: set[str]) -> bool:
        if layer.unbuilt or self.structure != KERAS_GROUPS:
            return bool(layer.unbuilt or layer.variables)
        # A Keras file holds a shared layer once, so a layer that only wraps such layers has nothing there.
        unfilled = any(variable not in self.entry_of for variable in layer.variables)
        return unfilled or bool(layer.node.restorer and layer.kind in stored_kinds)

    def recover_orphans(self) -> None:
        listing = self.context.listing
        if self.structure != OBJECT_GRAPH or not any(live.is_layer and not saved.entry for saved, live in self.seen):
            return
        unpaired = [v for v in self.layers.live_weights(self.root) if v not in self.entry_of and v.owners]
        for entry, variable in orphans.recover(listing, unpaired, self.context.partial) if listing.orphans else ():
            self.pair(entry, variable)
            self.result.notes[:] = [
                "Weights that only the optimizer's list holds were identified by their slots' names."
            ]
        for saved, live in self.seen if listing.from_keras_3 else ():
            for label, child in live.children.items():
                if live.is_layer and child.is_container and label not in saved.children:
                    lost = [v for v in self.layers.live_weights(child) if v not in self.entry_of]
                    self.result.causes.update(dict.fromkeys(lost, orphans.CAUSE))

    def pair_optimizer(self, saved: Saved, live: Live) -> None:
        pairs, waiting, warnings = pair_slots(saved, live, self.entry_of)
        for entry, variable in pairs:
            self.pair(entry, variable)
        self.result.warnings += warnings + other_kind(self.context.listing, pairs)
        if live.unbuilt:
            later = [child for child in saved.children.values() if child not in self.placed and not live.slots]
            waiting += [name for child in later for name in self.layers.entries_under(child, saved)]
            entries = self.context.listing.entries
            if waiting := [name for name in waiting if entries[name].role != roles.WEIGHT]:
                self.result.waiting[live] = waiting
