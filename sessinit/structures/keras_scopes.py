"""Within one outermost layer of a Keras 2 HDF5 file or a Keras 3 export, where only the variables' names were saved."""

import re
from collections import Counter
from collections.abc import Iterable

from sessinit.conventions.layer_names import Path, automatic_kind, split_counter, without_counters
from sessinit.conventions.leaf_names import plain_label
from sessinit.conventions.saved_layers import layers_as_listed
from sessinit.conventions.writers import KERAS_3
from sessinit.core.errors import some
from sessinit.core.faults import Fault, Kind
from sessinit.core.live import VARIABLE_NAMES, Layer, Style, Variable
from sessinit.core.stored import Naming, Saved
from sessinit.core.value import Value
from sessinit.decoding import recurrent_cells
from sessinit.matching.branches import Branch, Leaf, shape_of
from sessinit.matching.name_tree import NamePart, name_tree, walk_name_trees
from sessinit.matching.pairing import ORDER, Pair, Pairing
from sessinit.matching.request import Request
from sessinit.matching.tree_view import values_in, variables_in
from sessinit.matching.walk import BranchMatch, Walk

_UNNAMED = re.compile(r"([Vv]ariable|param)(_\d+)?(#\d+)?")
_KERAS_1 = re.compile(r".+_(W|b|U|gamma|beta|running_mean|running_std|alphas)(_[a-z])?(_\d+)?")

Scopes = dict[Path, dict[str, Leaf]]


def owners_in(root: Layer, request: Request) -> list[tuple[Path, Layer]]:
    """Each layer below, once, depth first."""
    found: dict[Layer, Path] = {}
    stack: list[tuple[Path, Layer]] = [((), root)]
    while stack:
        path, layer = stack.pop()
        if layer not in found:
            found[layer] = path
            listed = layers_as_listed(layer, request.listing.written_by == KERAS_3)
            stack += [((*path, *inner.name.split("/")), inner) for inner in reversed(listed)]
    return [(path, layer) for layer, path in found.items()]


class LayerScopes:
    """The weights within one saved layer and one live layer."""

    def __init__(self, request: Request, saved: Saved, layer: Layer, match: BranchMatch, is_top: bool) -> None:
        self.request, self.layer, self.reason = request, layer, match.reason
        self.kinds = self.request.model.layer_kinds
        self.match, self.same_layer = match, match.live.opaque
        self.stored: Scopes = {}
        for name, value in match.saved.leaves.items() if match.saved.opaque else saved.leaves():
            *scopes, leaf = name.lstrip("/").split("/")
            self.stored.setdefault(tuple(scopes), {})[leaf] = value
        self.stated = {label for _, node in saved.descend() for label, c in node.objects() if c.naming is Naming.STATED}
        everything = owners_in(layer, request)
        self.paths = dict(everything)
        self.chosen = {part for path in self.paths for part in path if not automatic_kind(part, self.kinds)}
        self.owners = [(path, o) for path, o in everything if o.own or (self.request.partial and o.unbuilt)]
        if is_top:
            self._drop_the_models_name()

    def _drop_the_models_name(self) -> None:
        tops = {path[:1] for path in self.stored}
        if len(tops) == 1 and not any(self._stems(path[:1]) == self._stems(*tops) for path in self.paths):
            self.stored = {path[1:]: leaves for path, leaves in self.stored.items()}

    def best(self) -> Pairing:
        """The first reading that pairs everything, or else the one that pairs most."""
        wanted = sum(len(listed_for(owner, self.request)) for _, owner in self.owners)
        tried = []
        for reading in (self._by_own_names, self._by_layer_names, self._in_order, self._as_listed):
            pairing = reading()
            if pairing and len(pairing.pairs) == wanted == sum(map(len, self.stored.values())):
                return self._unless_scopes_cross(pairing)
            if pairing and reading != self._in_order:
                tried.append(pairing)
        return max(tried, key=lambda pairing: len(pairing.pairs) + pairing.in_doubt())

    def _unless_scopes_cross(self, pairing: Pairing) -> Pairing:
        """Refuse pairs by order that move values into or out of an inner Functional model.

        Its variables lack the scope of the layer around it, which shows where they belong.
        """
        scope = f"/{self.match.saved.name}/", f"/{self.layer.name}/"
        gained: list[Pair] = []
        lost: list[Pair] = []
        if self._has_the_same_keras():
            for pair in pairing.pairs:
                was_within = scope[0] in "/" + pair.value.entries[0].variable_name
                is_within = scope[1] in "/" + pair.variable.name_in(VARIABLE_NAMES)
                if pair.reason == ORDER and was_within != is_within:
                    (gained if is_within else lost).append(pair)
        if gained and lost:
            entries = tuple(entry for pair in gained + lost for entry in pair.value.entries)
            variables = tuple(pair.variable for pair in gained + lost)
            cause = f"by order, {some(v.shown for v in variables)} would get values from outside their own sub-model"
            remedy = "Give the layers the same names on both sides, or rename= the saved ones to the model's."
            pairing.doubts.append(Fault(Kind.AMBIGUOUS, cause, remedy, None, entries, variables, skippable=True))
            pairing.pairs = [pair for pair in pairing.pairs if pair.variable not in variables]
        return pairing

    def _has_the_same_keras(self) -> bool:
        return (self.layer.made_by == KERAS_3) == (self.request.listing.written_by == KERAS_3)

    def _stems(self, path: Path) -> Path:
        return without_counters(path, self.kinds)

    def _by_own_names(self) -> Pairing | None:
        """The same Keras gives the model's variables the names that it gave the saved ones."""
        if not self._has_the_same_keras() or self.request.partial or self.stated:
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
        def classify(path: Path, stated: set[str]) -> NamePart:
            if path[-1] in stated:
                return NamePart.STATED
            return NamePart.COUNTER if automatic_kind(path[-1], self.kinds) else NamePart.CHOSEN

        saved = name_tree(self.stored.items(), lambda path: classify(path, self.stated), self.kinds)
        live = name_tree(
            ((p, dict(by_leaf(listed_for(o, self.request)))) for p, o in scopes.items()),
            lambda p: classify(p, set()),
            self.kinds,
        )
        for path, owner in scopes.items():
            live[path].unbuilt = self.request.partial and owner.unbuilt
        for branch in (*saved.values(), *live.values()):
            branch.opaque = not branch.keyed and not branch.items
        walk = walk_name_trees(Walk(self.request), saved, live, self.reason)
        pairing = Pairing("", doubts=walk.doubts)
        for old, new, reason in walk.matches:
            pair_variables(values_in(old), variables_in(new), reason, pairing)
        return pairing

    def _in_order(self) -> Pairing | None:
        """As Keras's own loader pairs them, provided that no name or shape speaks against it."""
        own = {owner: listed_for(owner, self.request) for _, owner in self.owners}
        owners = sorted(self.owners, key=lambda item: not any(variable.trainable for variable in own[item[1]]))
        if len(owners) != len(self.stored) or not self.same_layer:
            return None
        pairing, counters = Pairing(""), []
        for (stored_path, leaves), (path, owner) in zip(self.stored.items(), owners, strict=True):
            last = stored_path[-1] if stored_path else self.layer.name
            if not self._names_allow(stored_path, path):
                return None
            if len(owners) > 1 and sorted(map(shape_of, leaves.values())) != sorted(v.sizes for v in own[owner]):
                return None
            if automatic_kind(last, self.kinds) == owner.kind:
                counters.append((owner.kind, split_counter(last)[1], split_counter(owner.name)[1]))
            pair_variables(values_in(Branch(leaves=leaves)), by_leaf(own[owner]), ORDER, pairing)
        same_creation = sorted(counters) == sorted(counters, key=lambda item: (item[0], item[2]))
        return pairing if same_creation else None

    def _names_allow(self, stored_path: Path, path: Path) -> bool:
        whole = self._stems((self.layer.name, *path))
        last = stored_path[-1] if stored_path else self.layer.name
        is_named_so = self._stems((last,))[0] in whole or self._stems((split_counter(last)[0],))[0] in whole
        return is_named_so and self.chosen.intersection(stored_path) <= set(whole)

    def _as_listed(self) -> Pairing | None:
        """Layers of one name share a scope in the file. Only its list of weights, if it is the model's, parts them."""
        values, variables = values_in(self.match.saved), variables_in(self.match.live)
        uses = Counter(owner.name for _, owner in self.owners)
        if not self.same_layer or self.stated or len(values) != len(variables) or set(uses.values()) <= {1}:
            return None
        pairing = Pairing("")
        for value, (name, variable) in zip(values.values(), variables.items(), strict=True):
            *scopes, leaf = value.entries[0].variable_name.split("/")
            path = tuple(name.split("/")[:-1])
            is_alike = leaf == variable.leaf and shape_of(value) == variable.sizes
            is_alike &= self._stems(tuple(scopes[-1:])) == self._stems(path[-1:])
            inner = tuple(scopes[scopes.index(self.layer.name) + 1 :] if self.layer.name in scopes else scopes)
            if not is_alike or not self._names_allow(inner, path):
                return None
            pairing.pairs.append(Pair(variable, value, ORDER))
        return pairing


def listed_for(layer: Layer, request: Request) -> list[Variable]:
    """The variables that the file would list for the layer. Unlike .keras files, these keep LoRA's factors apart."""
    if layer.adapter and any("lora_" in name for name in request.listing.entries):
        return [*layer.own, layer.adapter.a, layer.adapter.b]
    return layer.own


def by_leaf(variables: list[Variable]) -> dict[str, Variable]:
    found: dict[str, Variable] = {}
    for variable in variables:
        found[variable.leaf if variable.leaf not in found else f"{variable.leaf}#{len(found)}"] = variable
    return found


def pair_variables(values: dict[str, Value], variables: dict[str, Variable], reason: str, pairing: Pairing) -> None:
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
    if "recurrent_kernel" in variables and (joined := recurrent_cells.joined_gates(values)):
        values = joined
    left, rest = dict(values), []
    for variable in variables.values():
        if label := _label_for(variable, left, is_complete=len(values) == len(variables)):
            pairing.pairs.append(Pair(variable, left.pop(label), reason))
        else:
            rest.append(variable)
    if len(left) == len(rest) and all(_UNNAMED.fullmatch(label) or _KERAS_1.fullmatch(label) for label in left):
        pairing.pairs += [Pair(variable, value, ORDER) for variable, value in zip(rest, left.values(), strict=True)]


def _label_for(variable: Variable, labels: Iterable[str], is_complete: bool) -> str:
    spellings = [label for label in labels if plain_label(label) == plain_label(variable.leaf)]
    if is_complete:  # in graph mode a second "kernel" became "kernel_1"
        spellings += [label for label in labels if split_counter(label)[0] == variable.leaf]
    return next((label for label in spellings if not _UNNAMED.fullmatch(label)), "")
