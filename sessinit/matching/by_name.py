"""Pairing by name: each view of the source against each way to address the model."""

import functools
import re
from collections.abc import Iterator

from sessinit.core import live, roles
from sessinit.core.errors import SessInitError, some
from sessinit.core.layer_names import automatic_kind
from sessinit.core.live import Variable
from sessinit.core.value import Value
from sessinit.matching.plan import Context, Doubt, Pair, Pairing
from sessinit.matching.views import View, spelling, views
from sessinit.transforms import torch_layout
from sessinit.transforms.regroup import join_values, known_shape
from sessinit.transforms.torch_layout import Recipe

Found = list[tuple[Variable, str, tuple[str, ...], Recipe | None]]


def pair_by_name(context: Context) -> Pairing:
    everything = list(views(context))
    usable = [view for view in everything if not view.rule_faults]
    usable = usable or [min(reversed(everything), key=lambda view: (len(view.rule_faults), bool(view.naming)))]
    schemes = context.model.schemes
    if context.torch:  # a torch name is a path of attributes
        schemes = sorted(schemes, key=lambda scheme: scheme not in (live.KEYS, live.ATTRIBUTES))
    recipes = {variable: torch_layout.recipes(variable) for variable in context.model.variables if context.torch}
    tried = [(view, scheme, list(_find(context, view, scheme, recipes))) for scheme in schemes for view in usable]
    scores = [_score(found) for _, _, found in tried]
    best = [attempt for attempt, score in zip(tried, scores, strict=True) if score == max(scores)]
    view, scheme, found = best[0]
    if not found:
        view = next((view for view in reversed(usable) if not view.naming), view)
    pairing = Pairing(f"{view.naming} and {scheme}" if view.naming else scheme, names=view.names)
    pairing.faults = view.rule_faults + view.faults
    if view.wrapper:
        pairing.notes.append(f"Stepped through '{view.wrapper}', which wraps all the weights.")
    _fill(context, pairing, view, found)
    chosen = {variable: view.values[keys[0]][0].entries for variable, _, keys, _ in found} if len(best) > 1 else {}
    for other_view, other, rival in best[1:]:
        if crossed := [
            v.name for v, _, keys, _ in rival if chosen.get(v) not in (None, other_view.values[keys[0]][0].entries)
        ]:
            pairing.warnings.append(f"Matched by {scheme}; by {other}, {some(crossed)} would get other values.")
            break
    return pairing


def _score(found: Found) -> tuple[int, int]:
    # Counting entries as well as variables keeps a name that many variables share from looking like many matches.
    weights = [(variable, name) for variable, name, _, _ in found if variable.role == roles.WEIGHT]
    return min(len({variable for variable, _ in weights}), len({name for _, name in weights})), len(found)


def _find(
    context: Context, view: View, scheme: str, recipes: dict[Variable, list[Recipe]]
) -> Iterator[tuple[Variable, str, tuple[str, ...], Recipe | None]]:
    wary = bool(context.listing.tree and context.model.root and not context.options.rename)
    for variable in context.model.variables:
        for name in variable.names.get(scheme, ()):
            if (wary or (context.torch and "/" not in name and scheme == live.VARIABLE_NAMES)) and _says_nothing(name):
                continue
            if not context.torch:
                if name in view.values or _join_partitions(view, name, variable):
                    yield variable, name, (name,), None
                continue
            for recipe in recipes[variable]:
                parts = name.split("/")
                module = parts[: -recipe.up]
                keys = tuple(spelling(context, "/".join([*module, leaf])) for leaf in recipe.leaves)
                if len(parts) >= recipe.up and all(key in view.values for key in keys):
                    yield variable, name, keys, recipe
                    break


def _says_nothing(name: str) -> bool:
    """Whether a name is all defaults, so that sharing it with a saved object would be chance."""
    *scopes, leaf = name.split("/")
    return all(map(automatic_kind, scopes)) if scopes else bool(re.fullmatch(r"[Vv]ariable(_\d+)?", leaf))


def _join_partitions(view: View, name: str, variable: Variable) -> bool:
    """A dict that was dumped from a session has a partitioned variable as name/part_0, name/part_1, ..."""
    pieces: list[Value] = []
    while (key := f"{name}/part_{len(pieces)}") in view.values:
        pieces.append(view.values[key][0])
    if not pieces:
        return False
    differing = [
        a for a, (x, y) in enumerate(zip(known_shape(pieces[0]), variable.shape or (), strict=False)) if x != y
    ]
    try:
        view.values[name] = [join_values(pieces, differing[0] if differing else 0)]
    except SessInitError:
        return False
    return True


def _fill(context: Context, pairing: Pairing, view: View, found: Found) -> None:
    sharing: dict[str, dict[Variable, None]] = {}
    for variable, name, _, _ in found:
        sharing.setdefault(name, {})[variable] = None

    @functools.cache
    def unignored_values(key: str) -> list[Value]:
        values = view.values[key]
        return [value for value in values if not context.ignores_entry(value.entries[0])] or values[:1]

    @functools.cache
    def unignored_variables(name: str) -> list[Variable]:
        return [variable for variable in sharing[name] if not context.ignores_variable(variable)]

    doubted = set()
    for variable, name, keys, recipe in found:
        options = [view.values[key] for key in keys]
        if len(sharing[name]) == 1 and all(len(values) == 1 for values in options):
            pairing.pairs.append(Pair(variable, tuple(values[0] for values in options), keys, recipe))
            continue
        wanted, rivals = [unignored_values(key) for key in keys], unignored_variables(name)
        if context.ignores_variable(variable) or (len(rivals) == 1 and all(len(values) == 1 for values in wanted)):
            pairing.pairs.append(Pair(variable, tuple(values[0] for values in wanted), keys, recipe))
        elif name not in doubted:
            doubted.add(name)
            entries = [entry for values in wanted for value in values for entry in value.entries]
            if len(rivals) > 1:
                message = (
                    f"'{name}' is the name of {len(rivals)} variables ({some(v.name for v in rivals)}). Give them "
                    "distinct names, pass a dict of variables, or rename= to their attribute paths."
                )
            else:
                message = (
                    f"'{name}' is the name of {len(entries)} stored entries ({some(entries)}). ignore= all but one."
                )
            pairing.doubts.append(Doubt(message, rivals, entries, skippable=False))
