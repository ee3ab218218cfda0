"""Pairing where a file has only variable names such as `encoder/dense_3/kernel`: Keras 2 HDF5, Keras 3 exports.

Which scopes a name includes differs between Keras versions, so names are compared from their ends.
"""

import re
from collections.abc import Iterator

from sessinit.core.errors import some
from sessinit.core.layer_names import automatic_kind, split_counter
from sessinit.core.live import Live, Variable
from sessinit.core.stored import Saved
from sessinit.matching.layer_order import Alignment, Layer, in_order, plain
from sessinit.matching.layers import Layers
from sessinit.matching.plan import Doubt

Path = tuple[str, ...]
LEAF_ALIASES = {"kernel": "depthwise_kernel", "depthwise_kernel": "kernel"}
_UNNAMED = re.compile(r"([Vv]ariable|param)(_\d+)?(#\d+)?")
_KERAS_1 = re.compile(r".+_(W|b|U|gamma|beta|running_mean|running_std)(_[a-z])?(_\d+)?")


def pair_scoped(
    layers: Layers, saved: Saved, live: Live, same_layer: bool
) -> tuple[list[tuple[str, Variable]], list[Doubt]]:
    """`same_layer`: the two are already known to be one layer."""
    owners = list(_live_owners(live, ()))
    kinds = {node.kind for _, node in owners} | {node.kind for _, node in live.descend()}
    stored = {
        layers.of_entries(leaves, "/".join(path) or saved.name, list(leaves.values())): path
        for path, leaves in _saved_owners(saved, ())
    }
    wanted = {}
    for path, node in owners:
        if node.own or (node.unbuilt and layers.context.partial and not node.members):
            layer = layers.of_variables(node, "/".join(path) or node.name, node.own)
            layer.unbuilt = node.unbuilt and layers.context.partial
            wanted[layer] = path
    result = Alignment()
    if same_layer and len(stored) == len(wanted) == 1 and not any(_is_chosen(p, kinds) for p in stored.values()):
        result.pairs = list(zip(stored, wanted, strict=True))
    else:
        _pair_by_endings(stored, wanted, kinds, result)
    pairs: list[tuple[str, Variable]] = []
    for saved_layer, live_layer in result.pairs:
        pairs += _pair_leaves(saved_layer, live_layer, result)
    return pairs, result.doubts


def pair_own_weights(layers: Layers, saved: Saved, live: Live) -> tuple[list[tuple[str, Variable]], list[Doubt]]:
    """A model's own weights, beside its layers."""
    leaves = {label: child.entry for label, child in saved.children.items() if child.entry}
    result = Alignment()
    stored = layers.of_entries(leaves, live.name, list(leaves.values()))
    return _pair_leaves(stored, layers.of_variables(live, live.name, live.own), result), result.doubts


def _saved_owners(node: Saved, path: Path) -> Iterator[tuple[Path, dict[str, str]]]:
    if leaves := {label: child.entry for label, child in node.children.items() if child.entry}:
        yield path, leaves
    for label, child in node.children.items():
        yield from _saved_owners(child, (*path, label))


def _live_owners(root: Live, start: Path) -> Iterator[tuple[Path, Live]]:
    queue, seen = [(start, root)], {root}
    for path, node in queue:
        yield path, node
        fresh = [member for member in node.members if member not in seen and member.is_layer]
        seen.update(fresh)
        queue += [((*path, *member.name.split("/")), member) for member in fresh]


def _is_chosen(path: Path, kinds: set[str]) -> bool:
    return bool(path) and not automatic_kind(path[-1], kinds) and not automatic_kind(split_counter(path[-1])[0], kinds)


def _pair_by_endings(stored: dict[Layer, Path], wanted: dict[Layer, Path], kinds: set[str], result: Alignment) -> None:
    def stem(part: str) -> str:
        return automatic_kind(part, kinds) or plain(part)

    def by_ending(paths: dict[Layer, Path], length: int) -> dict[Path, list[Layer]]:
        groups: dict[Path, list[Layer]] = {}
        for layer in sorted(paths, key=lambda layer: [split_counter(part)[1] for part in paths[layer][::-1]]):
            if len(paths[layer]) >= length and (length or not paths[layer]):
                groups.setdefault(tuple(map(stem, paths[layer][len(paths[layer]) - length :])), []).append(layer)
        return groups

    def clash(saved: Layer, live: Layer, length: int) -> bool:
        outer = stored[saved][:-length], wanted[live][:-length]
        return (
            bool(length)
            and all(_is_chosen(path, kinds) for path in outer)
            and outer[0][-1] not in outer[1]
            and outer[1][-1] not in outer[0]
        )

    def take(pairs: list[tuple[Layer, Layer]]) -> None:
        result.pairs += pairs
        for saved, live in pairs:
            del stored[saved], wanted[live]

    def sweep() -> None:
        for length in range(max(map(len, wanted.values()), default=0), -1, -1):
            live_groups = by_ending(wanted, length)
            for ending, group in by_ending(stored, length).items():
                others = live_groups.get(ending, [])
                if len(group) == len(others) and _distinct(group, stored, kinds) and _distinct(others, wanted, kinds):
                    take([pair for pair in zip(group, others, strict=True) if not clash(*pair, length)])

    # A model's own weights are under its name, which the live paths leave out.
    tops = {path[:1] for path in stored.values()}
    if (
        len(tops) == 1
        and () in wanted.values()
        and not any(tuple(map(stem, p[:1])) == tuple(map(stem, *tops)) for p in wanted.values())
    ):
        stored.update({layer: path[1:] for layer, path in stored.items()})
    sweep()
    # Older files leave out the scope of a cell or of a wrapped layer.
    whole = dict(wanted)
    wanted.update({layer: path[:-1] for layer, path in whole.items() if len(path) > 1 and not _is_chosen(path, kinds)})
    sweep()
    wanted.update({layer: whole[layer] for layer in wanted})
    sweep()
    live_groups = by_ending(wanted, 1)
    for ending, group in by_ending(stored, 1).items():
        others = [m for m in live_groups.get(ending, []) if any(not clash(s, m, 1) for s in group)]
        if len(group) != len(others):
            in_order(group, others, result, renumbered=True)
        elif others:
            result.doubt(group, others, "their saved names do not say which is which")


def _distinct(group: list[Layer], paths: dict[Layer, Path], kinds: set[str]) -> bool:
    """Whether counters alone tell the group's layers apart, so that their order means something."""
    numbered = {tuple(part for part in paths[layer] if automatic_kind(part, kinds)) for layer in group}
    return len(numbered) == len(group)


def _pair_leaves(saved: Layer, live: Layer, result: Alignment) -> list[tuple[str, Variable]]:
    leaves: dict[str, str] = dict(saved.node)
    repeated = {label.partition("#")[0] for label in leaves if "#" in label and not _UNNAMED.fullmatch(label)}
    if repeated:
        message = (
            f"several saved weights in '{saved.label}' are all called {some(sorted(repeated))}, so the file does "
            "not say whose they are. Save the model with save_weights() instead."
        )
        result.doubts.append(Doubt(message, live.variables, saved.entries))
        return []
    pairs, rest = [], []
    for variable in live.variables:
        spellings = [variable.leaf, LEAF_ALIASES.get(variable.leaf, "")]
        # In graph mode a second "kernel" became "kernel_1".
        spellings += [
            label for label in leaves if split_counter(label)[0] == variable.leaf and len(leaves) == len(live.variables)
        ]
        label = next((label for label in spellings if label in leaves and not _UNNAMED.fullmatch(label)), None)
        if label:
            pairs.append((leaves.pop(label), variable))
        else:
            rest.append(variable)
    nameless = all(_UNNAMED.fullmatch(label) or _KERAS_1.fullmatch(label) for label in leaves)
    if nameless and len(leaves) == len(rest):
        return pairs + list(zip(leaves.values(), rest, strict=True))
    return pairs
