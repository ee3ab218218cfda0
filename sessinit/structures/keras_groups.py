"""The tree view for .keras and .weights.h5 files.

Keras saves each layer once, where it first meets it: under an attribute, or by class and position in a list. Its
generations go through the attributes in different orders, so the model is laid out as each of them would save it.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from sessinit.conventions.layer_names import automatic_kind
from sessinit.conventions.saved_layers import layers_as_listed
from sessinit.conventions.writers import BACKBONE, KERAS_2, KERAS_3
from sessinit.core.entries import Entry, Shape
from sessinit.core.faults import Fault, Kind
from sessinit.core.live import ASSETS, Container, Holder, Layer, Optimizer, State, Style
from sessinit.core.stored import Naming, Saved
from sessinit.decoding.quantisation import keras_modes, quantising
from sessinit.matching.branches import Branch, is_weight, live_branch
from sessinit.matching.pairing import Handover, Pair, Pairing
from sessinit.matching.request import Request
from sessinit.matching.tree_view import TreeView, values_in
from sessinit.matching.walk import BranchMatch
from sessinit.structures import keras_optimizers

_LAYERS = "layers"
_AS_SAVED = "Build the layer as it was saved (use_bias, scale, center), or ignore= it."


@dataclass(frozen=True)
class _KerasRelease:
    is_keras_3: bool
    sort: Callable[[list[str]], list[str]]


_WRITERS = {
    KERAS_3: [_KerasRelease(True, lambda labels: sorted(labels, key=lambda label: (label.startswith("_"), label)))],
    KERAS_2: [_KerasRelease(False, sorted)],  # 2.13
}
_WRITERS[""] = [_KerasRelease(False, lambda labels: sorted(labels, reverse=True)), *_WRITERS[KERAS_3]]


class KerasGroups(TreeView):
    knows_kinds = True
    filled_by = staticmethod(quantising.filled_by)

    def __init__(self, request: Request, tree: Saved) -> None:
        super().__init__(request, tree)
        self.labels = {label for node in self.objects for label in node.children}
        self.has_backbone_apart = BACKBONE in tree.children and BACKBONE not in tree.members  # as in a preset
        self.has_codes = any(map(keras_modes.is_packed, request.listing.weights()))
        self._is_in_floats = not any(map(quantising.holds_codes, request.model.variables))
        self.kinds_with_values = {node.kind for node in self.objects if any(map(is_weight, node.values().values()))}

    def saved_branch(self, node: Saved) -> Branch:
        branch = super().saved_branch(node)
        branch.by_kind = True
        if self.has_codes and self._is_in_floats:
            branch.scales = keras_modes.count_scales([v for v in node.values().values() if isinstance(v, Entry)])
        return branch

    def positional(self, node: Saved) -> dict[str, None]:
        if node.kind != "container":
            return super().positional(node)
        items = ((label, child) for label, child in node.objects() if child.naming is not Naming.STATED)
        return {label: None for label, _ in items if automatic_kind(label, self.request.model.layer_kinds)}

    def saved_view(self) -> Branch:
        root = super().saved_view()
        for branch in root.below():
            for child in branch.keyed.values():
                if child.naming is not Naming.LABEL:
                    child.kind = ""  # an attribute's name says nothing of the class
                    child.set_name(child.name, self.request.model.layer_kinds)
        return root

    def live_views(self, node: Holder) -> Iterator[Branch]:
        for writer in _WRITERS.get(self.request.listing.written_by, _WRITERS[""]):
            yield self.outlined(_AsSaved(self, writer).branch(node, ""))

    def pair_leaves(self, match: BranchMatch, pairing: Pairing) -> None:
        layer = match.live.origin
        stored = {key[5:]: value for key, value in values_in(match.saved).items() if key.startswith("vars/")}
        if not stored or not isinstance(layer, Layer):
            return
        entries = {key: value for key, value in stored.items() if isinstance(value, Entry)}
        if encoded := _encoded_otherwise(entries, layer):
            pairing.pairs += [Pair(v, encoded[v.leaf], match.reason) for v in layer.own if v.leaf in encoded]
        elif layer.loader:
            if not layer.unbuilt:
                pairing.handovers.append(Handover(layer.loader, entries, tuple(layer.own), match.reason))
        elif other := _other_switches(match.saved.origin, layer):
            cause = f"the layer '{layer.name}' was saved with {other}, so its stored values mean something else"
            held = tuple(entries.values())
            pairing.doubts.append(Fault(Kind.MEANING, cause, _AS_SAVED, None, held, tuple(layer.own), skippable=True))
        elif stored.keys() == set(map(str, range(len(layer.own)))):
            pairing.pairs += [Pair(v, stored[str(index)], match.reason) for index, v in enumerate(layer.own)]
        elif layer.own and not layer.unbuilt:
            cause = (
                f"the layer '{layer.name}' has {len(layer.own)} variables ({', '.join(v.leaf for v in layer.own)}), "
                f"and the file has {len(stored)} for it, by position only"
            )
            held = tuple(entries.values())
            pairing.doubts.append(Fault(Kind.AMBIGUOUS, cause, _AS_SAVED, None, held, tuple(layer.own), skippable=True))

    def finish(self, matches: list[BranchMatch], pairing: Pairing) -> None:
        keras_optimizers.pair_optimizers(self.request, matches, pairing)
        for saved, live, reason in matches:
            entries = {key: leaf for key, leaf in saved.leaves.items() if isinstance(leaf, Entry)}
            has_files = any(key.startswith(ASSETS + "/") for key in entries)
            if has_files and isinstance(assets := live.leaves.get(ASSETS), State) and assets.loader:
                pairing.handovers.append(Handover(assets.loader, entries, (assets,), reason))


def _other_switches(saved: object, layer: Layer) -> str:
    """With one of gamma and beta on each side, the count of values cannot show that it is the other one."""
    switches = saved.switches if isinstance(saved, Saved) and not layer.unbuilt else {}
    return ", ".join(f"{name}={then}" for name, then in switches.items() if layer.settings.get(name, then) != then)


def _encoded_otherwise(entries: dict[str, Entry], layer: Layer) -> dict[str, Entry]:
    """The entries by their leaves, if the file or the layer is quantised, unless both are plainly so in one way."""
    if layer.quantisation is None:
        has_own_format = layer.loader and not layer.settings.get("lora_enabled")
        if has_own_format or len(entries) <= len(keras_modes.float_leaves(layer)):
            return {}
    if entries.keys() != set(map(str, range(len(entries)))):
        return {}
    stored, leaves = [entries[str(index)] for index in range(len(entries))], keras_modes.float_leaves(layer)
    found = keras_modes.by_position(stored, leaves) or {}
    weights = {leaf: codes.entry for leaf, codes in found.items()}
    if _storage((v.sizes, v.dtype) for v in layer.own) == _storage((entry.shape, entry.dtype) for entry in stored):
        if not any(map(quantising.has_ambiguous_width, layer.own)):
            return {}
        scales = {f"{leaf}_scale": codes.beside["kernel_scale"] for leaf, codes in found.items() if codes.beside}
        return weights | scales
    return dict(zip(leaves, stored, strict=True)) if len(stored) == len(leaves) else weights


def _storage(tensors: Iterable[tuple[Shape, str]]) -> list[tuple[Shape, str]]:
    return sorted((shape, dtype if dtype in ("int8", "uint8") else "") for shape, dtype in tensors)


class _AsSaved:
    """One pass over a model, as one writer makes it."""

    def __init__(self, view: KerasGroups, writer: _KerasRelease) -> None:
        self._view, self._writer = view, writer
        self._seen: set[Holder] = set()

    def branch(self, node: Holder, key: str) -> Branch:
        self._seen.add(node)
        branch = live_branch(node, key, self._view.request.partial)
        branch.by_kind = True
        if isinstance(node, Layer):
            self._fill_layer(branch, node)
        elif isinstance(node, Container) and key:
            branch.kind = "container"
            nested = "container" in self._view.labels
            saved = (Layer, Container) if nested else Layer
            branch.items = self._fresh([item for item in node.children.values() if isinstance(item, saved)])
        else:
            for label, child in node.children.items():
                if isinstance(child, Holder) and child not in self._seen:
                    branch.keyed[label] = self.branch(child, label)
        return branch

    def _fresh(self, nodes: list[Layer] | list[Layer | Container]) -> list[Branch]:
        return [self.branch(node, "item") for node in nodes if node not in self._seen]

    def _fill_layer(self, branch: Branch, layer: Layer) -> None:
        own = layer.own if self._view.has_codes else quantising.own_in_floats(layer)
        branch.leaves = {f"vars/{index}": variable for index, variable in enumerate(own)}
        if isinstance(assets := layer.children.get(ASSETS), State):
            branch.leaves[ASSETS] = assets
        branch.wild = bool(layer.loader) and (bool(layer.own) or branch.kind in self._view.kinds_with_values)
        attributes = {self._spelled(label): child for label, child in layer.children.items()}
        labels = self._writer.sort([*attributes, _LAYERS] if layer.style is not Style.LAYER else list(attributes))
        if layer.is_graph and (self._writer.is_keras_3 or self._view.request.listing.written_by):
            labels.insert(0, _LAYERS)
        if BACKBONE in attributes and self._view.has_backbone_apart:
            labels.insert(0, BACKBONE)
        for label in dict.fromkeys(labels):
            child = attributes.get(label)
            if label == _LAYERS and (layer.style is not Style.LAYER or isinstance(child, Container)):
                branch.items = self._fresh(layers_as_listed(layer, self._writer.is_keras_3))
            elif isinstance(child, (Layer, Container, Optimizer)) and child not in self._seen:
                branch.keyed[label] = self.branch(child, label)

    def _spelled(self, label: str) -> str:
        """Keras also walks properties, so a private attribute may be saved under its public name."""
        labels = self._view.labels
        return next((other for other in (label, label.lstrip("_"), "_" + label) if other in labels), label)
