"""Giving variables that the source never had, such as a new head's, a place among its tensors."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from sessinit.conventions.writers import LIKE_TORCH, TORCH
from sessinit.core.conversions import Transpose
from sessinit.core.entries import Entry
from sessinit.core.errors import SessInitError, require, some
from sessinit.core.live import Model, Variable
from sessinit.core.value import Value, conversions_in
from sessinit.mappings.mapping import Item, Section, WeightMapping
from sessinit.transforms import torch_layout
from sessinit.transforms.torch_values import AS_STORED, BY_LAYER, Turn


def with_new_tensors(
    mapping: WeightMapping, model: Model, names: Mapping[str, str], layout: str | None
) -> WeightMapping:
    """The mapping with a tensor for each variable that `names` names, alone or by its layer.

    The mapping must have one section, and the model's own variable names.
    """
    is_sound = isinstance(names, Mapping) and all(isinstance(n, str) and n for pair in names.items() for n in pair)
    require(is_sound, 'names must be {a layer or variable: its name in the file}, such as {"head": "classifier"}.')
    require(layout in (None, BY_LAYER, AS_STORED), f'layout must be "{BY_LAYER}" or "{AS_STORED}", not {layout!r}.')
    (section,) = mapping.sections
    new = _new_items(model, names, layout or _layout_of(section))
    added = _entries_in(new.values())
    taken = {entry.name: entry for entry in added}
    kept = [item for item in section.items if item.variable not in new]
    used_before, used = set(_entries_in(section.items)), set(_entries_in(kept))
    # A new tensor takes the place of an unused one of its name, such as the old head's. Export refuses other clashes.
    entries = [entry for entry in section.entries if entry in used or entry.name not in taken]
    # A table that has grown keeps its further names.
    grown = {entry: taken[entry.name] for entry in used_before - used if entry.name in taken}
    ties = {name: grown.get(entry, entry) for name, entry in section.ties.items() if name not in taken}
    extended = replace(section, items=[*kept, *new.values()], entries=[*entries, *added], ties=ties)
    return WeightMapping([extended], [name for name in mapping.others if name not in new])


def _new_items(model: Model, names: Mapping[str, str], layout: str) -> dict[str, Item]:
    new: dict[str, Item] = {}
    for key, name in names.items():
        for variable, is_whole_name in _named(model, key):
            require(variable.name not in new, f"names= has two names for {variable.shown}.")
            if layout == BY_LAYER:
                value = _as_torch(variable, name, is_whole_name)
            else:
                value = _entry(name if is_whole_name else f"{name}/{variable.leaf}", variable.sizes, variable)
            new[variable.name] = Item(variable.name, variable.sizes, value)
    return new


def _entries_in(items: Iterable[Item]) -> list[Entry]:
    return [entry for item in items if item.value for entry in item.value.entries]


def _layout_of(section: Section) -> str:
    steps = [step for item in section.items if item.value for step in conversions_in(item.value)]
    transposes = [step for step in steps if isinstance(step, Transpose)]
    if section.written_by in (TORCH, LIKE_TORCH) or any(step.layer for step in transposes):
        return BY_LAYER
    require(
        not transposes and not any("." in e.label and "/" not in e.label for e in section.entries),
        f'The mapping does not show the layout for new tensors. Pass layout="{BY_LAYER}" or layout="{AS_STORED}".',
    )
    return AS_STORED


def _named(model: Model, key: str) -> list[tuple[Variable, bool]]:
    """The variable of that name, or else those of that layer. The flag says which."""
    weights = [variable for variable in model.weights() if variable.is_tensor]
    found = [variable for variable in weights if key in variable.aliases()]
    require(len(found) < 2, f"'{key}' in names= could be {some(v.name for v in found)}. Use one of these names.")
    if found:
        return [(found[0], True)]
    found = [v for v in weights if any(alias.rpartition("/")[0] == key for alias in v.aliases())]
    require(
        bool(found),
        f"'{key}' in names= is no weight of the model, nor a layer with weights of its own. "
        f"Its last weights are {some(variable.shown for variable in weights[-4:])}.",
    )
    return [(variable, False) for variable in found]


def _entry(name: str, shape: tuple[int, ...], variable: Variable) -> Entry:
    return Entry(name, shape, variable.dtype, label=name)


def _as_torch(variable: Variable, name: str, is_whole_name: bool) -> Value:
    """The load's own recipe for this kind of layer, on a tensor of the shape that PyTorch gives it."""
    recipes = [recipe for recipe in torch_layout.recipes(variable) if recipe.up == 1 and len(recipe.leaves) == 1]
    if recipes:
        recipe = recipes[-1]  # the one with PyTorch's word for it, where there is one
        name, sizes = name if is_whole_name else f"{name}.{recipe.leaves[0]}", variable.sizes
        if recipe.convert is None and not torch_layout.is_matrix(sizes):
            return _entry(name, sizes, variable)
        if recipe.convert and (value := _turned(recipe.convert, name, variable)):
            return value
    raise SessInitError(
        f"{variable.shown} cannot be exported under a new name: its layout in PyTorch is not known. "
        f'Pass layout="{AS_STORED}" to write it as the model has it, or port a model that has this layer.'
    )


def _turned(turn: Turn, name: str, variable: Variable) -> Value | None:
    """Only a transposition is undone here: anything more needs facts that the variable's shape does not give."""
    sizes = variable.sizes
    for shape in (sizes, (*sizes[:-3:-1], *sizes[:-2])):
        try:
            value = turn(sizes, _entry(name, shape, variable))
        except (ValueError, IndexError):
            continue
        if value.shape == sizes and all(isinstance(step, Transpose) for step in conversions_in(value)):
            return value
    return None
