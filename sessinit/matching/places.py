"""Finding the place in a saved tree where the model is."""

from collections.abc import Iterator
from dataclasses import dataclass

from sessinit.core import roles
from sessinit.core.live import Live, Model, Variable
from sessinit.core.stored import OBJECT_GRAPH, Saved
from sessinit.matching.layers import Layers
from sessinit.matching.plan import Context, Pairing
from sessinit.matching.tree_rename import RenamedTree, renamed_trees
from sessinit.matching.walk import walk


@dataclass
class _Attempt:
    saved_path: str
    live_path: str
    tree: RenamedTree
    pairing: Pairing
    score: tuple[float, ...]

    def outcome(self) -> set[tuple[Variable, tuple[str, ...]]]:
        return {(pair.variable, pair.values[0].entries) for pair in self.pairing.pairs}


def pair_by_structure(context: Context) -> Pairing | None:
    """None if the file, the model or the options leave no structure to go by."""
    model, root = context.model, context.listing.tree
    start = root and _at_prefix(model, context.options.prefix)
    if not root or not start:
        return None
    layers = Layers(context)
    attempts = [a for tree in renamed_trees(context, root) for a in _attempts(layers, tree, start)]
    if not attempts:
        return None
    best = max(attempts, key=lambda attempt: attempt.score)
    pairing = best.pairing
    pairing.names = best.tree.names
    pairing.faults += best.tree.faults
    ties = [a for a in attempts if a is best or (a.score == best.score and a.outcome() != best.outcome())]
    if len(ties) > 1 and best.score[1] and (best.saved_path or best.live_path):
        places = ", ".join(f"'{a.saved_path or a.live_path}'" for a in ties)
        way_out = (
            f'rename={{"^{best.saved_path}/": ""}}, or ignore= the others'
            if best.saved_path and not best.live_path
            else f'prefix="{best.live_path}"'
        )
        return Pairing(pairing.scheme, faults=[f"several places fit equally well: {places}. Choose with {way_out}."])
    if place := best.tree.wrapper + (best.saved_path and best.saved_path + "/"):
        pairing.notes.append(f"Found the model at '{place[:-1]}' in the file.")
        for name, entry in context.listing.entries.items():
            if name not in pairing.names and entry.label.startswith(place):
                pairing.names[name] = [entry.label.removeprefix(place)]
    if best.live_path:
        pairing.notes.append(f"Loaded into the target's '{best.live_path}'.")
    return pairing


def _at_prefix(model: Model, prefix: str) -> Live | None:
    if not model.root or not prefix:
        return model.root
    parts = prefix.split("/")
    starts = [(model.root, parts)] + [(child, parts) for child in model.root.children.values() if model.is_bundle]
    starts += [(node, parts[1:]) for node, _ in starts if node.name == parts[0]]
    for node, rest in starts:
        found: Live | None = node
        for part in rest:
            inner = [*found.members, *found.children.values()] if found else []
            found = found and (found.children.get(part) or next((n for n in inner if n.name == part), None))
        if found:
            return found
    return None


def _attempts(layers: Layers, tree: RenamedTree, live: Live) -> Iterator[_Attempt]:
    context = layers.context

    def attempt(saved_path: str, saved: Saved, live_path: str, node: Live) -> _Attempt:
        pairing = walk(layers, saved, node)
        return _Attempt(saved_path, live_path, tree, pairing, _score(context, pairing))

    first = attempt("", tree.root, "", live)
    yield first
    best = first.score[0]
    if best >= len(layers.live_weights(live)):
        return
    searches = [("", live, "", tree.root)]
    if context.model.is_bundle and live is context.model.root:
        # A model's file may go into Checkpoint(model=...). But net= never goes into model=: that is a guess.
        for label, child in live.children.items():
            if not child.variable and not child.is_optimizer:
                yield attempt("", tree.root, label, child)
                if label in tree.root.children:
                    searches.append((label, child, label + "/", tree.root.children[label]))
    for live_path, node, above, top in searches:
        half = len(layers.live_weights(node)) / 2
        for path, saved in top.descend(lambda child: bool(child.children) and not child.slots):
            if not path or not _could_be(saved, node):
                continue
            # A small model resembles many a corner of a large one, so away from the top most of it must match.
            at_top = not above and path in top.children and path not in top.members
            needed = max(best, 0 if at_top and context.listing.structure == OBJECT_GRAPH else half + 0.1)
            if len(layers.weights_under(saved)) + len(context.listing.orphans) >= needed:
                found = attempt(above + path, saved, live_path, node)
                if found.score[1] and max(found.score[:2]) >= needed:
                    best = max(best, found.score[0])
                    yield found


def _could_be(saved: Saved, live: Live) -> bool:
    if live.is_layer:
        return True
    return not saved.children.keys().isdisjoint(live.children.keys())  # of two views, it walks the shorter


def _score(context: Context, pairing: Pairing) -> tuple[float, ...]:
    """Weights that fit, weights that pair at all, and the fewer warnings the better."""
    weights = [p for p in pairing.pairs if p.variable.role == roles.WEIGHT]
    if context.ignore:
        weights = [p for p in weights if not context.ignores_entry(p.values[0].entries[0])]
    handed = sum(len(handover.variables) for handover in pairing.handovers)
    doubted = sum(min(len(doubt.variables), len(doubt.entries)) - 0.5 for doubt in pairing.doubts)
    fitting = len({p.variable for p in weights if p.values[0].shape == p.variable.shape})
    return fitting + handed + doubted, len(weights) + handed + doubted, -len(pairing.warnings)
