"""The walker for files that list layers and their variables' names: Keras 2's HDF5, and Keras 3's exports.

The outermost layers are recorded in order. Below them there are only names, and which scopes a name includes
depends on the Keras that made it.
"""

import re
from collections.abc import Iterator

from sessinit.core.errors import some
from sessinit.core.faults import Fault, Kind
from sessinit.core.layer_names import automatic_kind, split_counter
from sessinit.core.live import VARIABLE_NAMES, Holder, Layer, Optimizer, Style, Variable
from sessinit.core.stored import KERAS_3, Naming, Saved, SavedScopes
from sessinit.core.value import Value
from sessinit.matching.branches import Branch, Leaf, Survey, live_branch, plain_label, shape_of
from sessinit.matching.meaning import cells
from sessinit.matching.pairing import ORDER, Pair, Pairing, Request
from sessinit.matching.structure import keras_optimizers
from sessinit.matching.structure.walker import Walker, layers_as_listed, values_in, variables_in
from sessinit.matching.tries import Part, Path, trie
from sessinit.matching.walk import Meeting, Walk

_UNNAMED = re.compile(r"([Vv]ariable|param)(_\d+)?(#\d+)?")
_KERAS_1 = re.compile(r".+_(W|b|U|gamma|beta|running_mean|running_std|alphas)(_[a-z])?(_\d+)?")

Scopes = dict[Path, dict[str, Leaf]]


class KerasNames(Walker):
    def __init__(self, request: Request, tree: Saved) -> None:
        super().__init__(request, tree)
        self._order = {entry: index for index, entry in enumerate(request.listing.entries.values())}

    def saved_names(self) -> Iterator[str]:
        return (label.replace("/", "_") for _, node in self.tree.descend() for label, _ in node.objects())

    def saved_view(self) -> Branch:
        return self.survey(self._saved(self.tree, ""))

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
        yield self.survey(self._live(node, "", set()))

    def _live(self, node: Holder, key: str, seen: set[Holder]) -> Branch:
        seen.add(node)
        branch = live_branch(node, key, self.request.partial)
        for label, child in node.children.items():
            if isinstance(child, Holder if not isinstance(node, Layer) else Optimizer) and child not in seen:
                branch.keyed[label] = self._live(child, label, seen)
        if isinstance(node, Layer):
            branch.leaves = dict(_by_leaf(node.own))
            branch.items = [self._whole(layer) for layer in self._layers(node)]
        return branch

    def _whole(self, layer: Layer) -> Branch:
        """A layer as the file lists it: all its weights, the trainable ones first."""
        branch = live_branch(layer, layer.name, self.request.partial)
        owners = self.owners_in(layer)
        weights = [("/".join((*path, leaf)), v) for path, owner in owners for leaf, v in _by_leaf(owner.own).items()]
        branch.leaves = dict(sorted(weights, key=lambda weight: not weight[1].trainable))
        branch.opaque, branch.unbuilt = True, self.request.partial and any(owner.unbuilt for _, owner in owners)
        return branch

    def _layers(self, layer: Layer) -> list[Layer]:
        return layers_as_listed(layer, self.request.listing.written_by == KERAS_3)

    def owners_in(self, root: Layer) -> list[tuple[Path, Layer]]:
        """Each layer below, once, depth first."""
        found: dict[Layer, Path] = {}
        stack: list[tuple[Path, Layer]] = [((), root)]
        while stack:
            path, layer = stack.pop()
            if layer not in found:
                found[layer] = path
                stack += [((*path, *inner.name.split("/")), inner) for inner in reversed(self._layers(layer))]
        return [(path, layer) for layer, path in found.items()]

    def pair_leaves(self, meeting: Meeting, pairing: Pairing) -> None:
        saved, layer = meeting.saved.origin, meeting.live.origin
        if not isinstance(layer, Layer) or not isinstance(saved, Saved):
            return
        if not isinstance(saved, SavedScopes) and not (meeting.live.opaque and saved.naming is Naming.STATED):
            if meeting.live.opaque:
                return
            _pair_variables(values_in(meeting.saved), _by_leaf(layer.own), meeting.reason, pairing)
            return
        best = _Inside(self, saved, layer, meeting).best()
        pairing.pairs += best.pairs
        pairing.doubts += best.doubts
        pairing.warnings += best.warnings

    def finish(self, meetings: list[Meeting], pairing: Pairing) -> None:
        keras_optimizers.finish(self.request, meetings, pairing)


class _Inside:
    """The weights within one saved layer and one live layer."""

    def __init__(self, walker: KerasNames, saved: Saved, layer: Layer, meeting: Meeting) -> None:
        self.request, self.layer, self.reason = walker.request, layer, meeting.reason
        self.kinds = self.request.model.layer_kinds
        self.same_layer = meeting.live.opaque
        self.stored: Scopes = {}
        for name, value in meeting.saved.leaves.items() if meeting.saved.opaque else saved.leaves():
            *scopes, leaf = name.lstrip("/").split("/")
            self.stored.setdefault(tuple(scopes), {})[leaf] = value
        self.stated = {label for _, node in saved.descend() for label, c in node.objects() if c.naming is Naming.STATED}
        everything = walker.owners_in(layer)
        self.paths = dict(everything)
        self.owners = [(path, o) for path, o in everything if o.own or (self.request.partial and o.unbuilt)]
        if saved is walker.tree:
            self._drop_the_models_name()

    def _drop_the_models_name(self) -> None:
        tops = {path[:1] for path in self.stored}
        if len(tops) == 1 and not any(self._stems(path[:1]) == self._stems(*tops) for path in self.paths):
            self.stored = {path[1:]: leaves for path, leaves in self.stored.items()}

    def best(self) -> Pairing:
        """The first reading that pairs everything, or else the one that pairs most."""
        wanted = sum(len(owner.own) for _, owner in self.owners)
        tried = []
        for reading in (self._by_own_names, self._by_layer_names, self._in_order):
            pairing = reading()
            if pairing and len(pairing.pairs) == wanted == sum(map(len, self.stored.values())):
                return pairing
            if pairing and reading != self._in_order:
                tried.append(pairing)
        return max(tried, key=lambda pairing: len(pairing.pairs) + pairing.in_doubt())

    def _stems(self, path: Path) -> Path:
        return tuple(automatic_kind(part, self.kinds) or part for part in path)

    def _by_own_names(self) -> Pairing | None:
        """The same Keras gives the model's variables the names that it gave the saved ones."""
        if self.layer.keras_3 != (self.request.listing.written_by == KERAS_3) or self.request.partial or self.stated:
            return None
        scopes: dict[Path, Layer] = {}
        for _, owner in self.owners:
            name = "/" + owner.own[0].name_in(VARIABLE_NAMES)
            path = tuple(name.split(f"/{self.layer.name}/", 1)[-1].strip("/").split("/")[:-1])
            if scopes.setdefault(path, owner) is not owner:
                return None
        return self._walk(scopes)

    def _by_layer_names(self) -> Pairing:
        """Each layer's path, without the scopes that the file's names leave out."""
        known = sorted({self._stems(path) for path in self.stored}, key=len, reverse=True)
        by_last: dict[Path, list[Path]] = {}
        for stems in known:
            by_last.setdefault(stems[-1:], []).append(stems)
        rivals: dict[Path, list[tuple[Path, Layer]]] = {}
        for path, owner in self.owners:
            parent = self.paths.get(path[:-1])
            # Older files leave out the scope of a cell or of a wrapped layer.
            is_wrapped = path and parent and parent.style is Style.LAYER and len(parent.layers) == 1 and not parent.own
            ways = [path, path[:-1]] if is_wrapped else [path]
            fits = (self._project(way, stems) for way in ways for stems in by_last.get(self._stems(way[-1:]), ()))
            rivals.setdefault(next((fit for fit in fits if fit is not None), path), []).append((path, owner))
        scopes = {}
        for short, owners in rivals.items():
            scopes.update({short: owners[0][1]} if len(owners) == 1 else dict(owners))
        return self._walk(scopes)

    def _project(self, path: Path, stems: Path) -> Path | None:
        """The parts of `path` that spell `stems`, taken from its end."""
        kept: list[str] = []
        for part in reversed(path):
            if len(kept) < len(stems) and self._stems((part,))[0] == stems[-1 - len(kept)]:
                kept.append(part)
        return tuple(reversed(kept)) if len(kept) == len(stems) else None

    def _walk(self, scopes: dict[Path, Layer]) -> Pairing:
        def sort(path: Path, stated: set[str]) -> Part:
            if path[-1] in stated:
                return Part.STATED
            return Part.COUNTER if automatic_kind(path[-1], self.kinds) else Part.CHOSEN

        saved = trie(self.stored.items(), lambda path: sort(path, self.stated), self.kinds)
        live = trie(((p, dict(_by_leaf(o.own))) for p, o in scopes.items()), lambda p: sort(p, set()), self.kinds)
        for path, owner in scopes.items():
            live[path].unbuilt = self.request.partial and owner.unbuilt
        for branch in (*saved.values(), *live.values()):
            branch.opaque = not branch.keyed and not branch.items
        survey = Survey(kinds=True)
        walk = Walk(self.request).run(survey(saved[()]), survey(live[()]), self.reason).doubt_reshuffles()
        pairing = Pairing("", doubts=walk.doubts)
        for old, new, reason in walk.meetings:
            _pair_variables(values_in(old), variables_in(new), reason, pairing)
        return pairing

    def _in_order(self) -> Pairing | None:
        """As Keras's own loader pairs them, provided that no name or shape speaks against it."""
        owners = sorted(self.owners, key=lambda item: not any(variable.trainable for variable in item[1].own))
        if len(owners) != len(self.stored) or not self.same_layer:
            return None
        pairing, counters = Pairing(""), []
        chosen = {part for path in self.paths for part in path if not automatic_kind(part, self.kinds)}
        for (stored_path, leaves), (path, owner) in zip(self.stored.items(), owners, strict=True):
            whole = self._stems((self.layer.name, *path))
            last = stored_path[-1] if stored_path else self.layer.name
            if self._stems((last,))[0] not in whole and self._stems((split_counter(last)[0],))[0] not in whole:
                return None
            if chosen.intersection(stored_path).difference(whole):
                return None
            if len(owners) > 1 and sorted(map(shape_of, leaves.values())) != sorted(v.sizes for v in owner.own):
                return None
            if automatic_kind(last, self.kinds) == owner.kind:
                counters.append((owner.kind, split_counter(last)[1], split_counter(owner.name)[1]))
            _pair_variables(values_in(Branch(leaves=leaves)), _by_leaf(owner.own), ORDER, pairing)
        same_creation = sorted(counters) == sorted(counters, key=lambda item: (item[0], item[2]))
        return pairing if same_creation else None


def _by_leaf(variables: list[Variable]) -> dict[str, Variable]:
    found: dict[str, Variable] = {}
    for variable in variables:
        found[variable.leaf if variable.leaf not in found else f"{variable.leaf}#{len(found)}"] = variable
    return found


def _pair_variables(values: dict[str, Value], variables: dict[str, Variable], reason: str, pairing: Pairing) -> None:
    """Within one layer: by name, and in order where the saved ones have no names to speak of."""
    repeated = {label.partition("#")[0] for label in values if "#" in label and not _UNNAMED.fullmatch(label)}
    if repeated and variables:
        cause = (
            f"several saved weights are all called {some(sorted(repeated))}, so the file does not say whose they are"
        )
        entries = tuple(entry for value in values.values() for entry in value.entries)
        remedy = "Save the model with save_weights() instead."
        pairing.doubts.append(Fault(Kind.AMBIGUOUS, cause, remedy, None, entries, tuple(variables.values()), True))
        return
    if "recurrent_kernel" in variables and (joined := cells.joined_gates(values)):
        values = joined
        pairing.warnings.append(cells.KERAS_1_WARNING)
    left, rest = dict(values), []
    for variable in variables.values():
        # In graph mode a second "kernel" became "kernel_1".
        spellings = [label for label in left if plain_label(label) == plain_label(variable.leaf)]
        if len(values) == len(variables):
            spellings += [label for label in left if split_counter(label)[0] == variable.leaf]
        if label := next((label for label in spellings if not _UNNAMED.fullmatch(label)), None):
            pairing.pairs.append(Pair(variable, left.pop(label), reason))
        else:
            rest.append(variable)
    if len(left) == len(rest) and all(_UNNAMED.fullmatch(label) or _KERAS_1.fullmatch(label) for label in left):
        pairing.pairs += [Pair(variable, value, ORDER) for variable, value in zip(rest, left.values(), strict=True)]
