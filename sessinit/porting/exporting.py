"""Running a mapping backwards: a model's values under its source's names and layouts."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from sessinit.backends.target import Target
from sessinit.conventions.layer_names import without_counters
from sessinit.core import dtypes, roles
from sessinit.core.conversions import Conversion, Fill, Shift, SkipRows, Slice, Sum
from sessinit.core.entries import Entry
from sessinit.core.errors import SessInitError, file_error, require, some
from sessinit.core.live import Adapter, Model, Variable
from sessinit.core.trees import descend
from sessinit.core.value import Derived, Value, conversions_in
from sessinit.core.warnings import Warn, WarningText
from sessinit.derived import live_models
from sessinit.mappings import addresses, steps_json
from sessinit.mappings.mapping import Item, Section, WeightMapping, repeated_names
from sessinit.mappings.new_tensors import with_new_tensors
from sessinit.matching.patterns import with_scopes
from sessinit.originals import runner
from sessinit.report.name_lists import folded
from sessinit.report.outcome import Exported
from sessinit.sources import files, writers
from sessinit.sources.locate import locate
from sessinit.sources.tensors import Computed, Tensor
from sessinit.transforms.surgery import MergeLora


def export_as_named(target: Target, model: object, path: str) -> Exported:
    """LoRA's factors go into their weights, as in Keras's own files, since the file could not record their alpha."""
    source, entries = live_models.of_target(target, model)
    tensors, factors = dict(source.tensors), set()
    for adapter in target.model.adapters:
        if dtypes.kind(adapter.base.dtype) == "float":
            merged = functools.partial(_merged, target, adapter)
            tensors[adapter.base.name] = Computed(adapter.base.sizes, adapter.base.dtype, merged)
            factors |= {adapter.a, adapter.b}
    for variable in entries:
        if not factors.isdisjoint((variable, *variable.follows)):
            del tensors[variable.name]
    _require_no_loss(path, tensors)
    writers.write(path, tensors)
    return Exported(path, list(tensors), [], _unwritten_state(target.model))


def _merged(target: Target, adapter: Adapter) -> np.ndarray:
    base, a, b = target.writer.read_all([adapter.base, adapter.a, adapter.b])
    return MergeLora(adapter.scale).apply(base, a, b).astype(base.dtype, copy=False)


def _unwritten_state(model: Model) -> list[WarningText]:
    names = [variable.name for variable in model.variables if not variable.is_tensor and not variable.optional]
    return [Warn.NOT_WRITTEN(names=some(names))] if names else []


def _require_no_loss(path: str, tensors: Mapping[str, Tensor]) -> None:
    """The file may be the one that the model was loaded from, and the only copy of what the model never held."""
    existing, way_out = writers.existing_outputs(path), "Export to another path, or remove the file first."
    if not existing or all(map(files.is_empty, existing)):
        return
    try:
        old = locate(path).open()
    except SessInitError as error:
        raise file_error(path, "exists, and cannot be read as weights", way_out) from error
    with old:
        stored = {name: entry.shape for name, entry in {**old.entries, **old.aliases}.items()}
    new = {name: tensor.shape for name, tensor in tensors.items()}
    before, after = (Counter((_in_any_process(name), shape) for name, shape in side.items()) for side in (stored, new))
    fewer = before - after
    if lost := [n for n, shape in stored.items() if new.get(n) != shape and (_in_any_process(n), shape) in fewer]:
        raise file_error(path, f"holds {folded(lost)}, which this export would not write again in that shape", way_out)


def _in_any_process(name: str) -> tuple[str, ...]:
    """The same model has other automatic names each time that it is made."""
    return without_counters(roles.bare(name).split("/"))


def export(
    target: Target, mapping: WeightMapping, path: str, names: Mapping[str, str] | None = None, layout: str | None = None
) -> Exported:
    """`names` and `layout` are for variables that the source has no place for."""
    mapping = _for_this_model(mapping, target.model)
    if names is not None:
        mapping = with_new_tensors(mapping, target.model, names, layout)
    (section,) = mapping.sections
    exporter = _Exporter(target, section.items)
    if shared := repeated_names(exporter.holders):
        raise SessInitError(
            f"Two tensors would have the name {some(shared)}. Export from the mapping of one source, or give one of "
            "the layers another name with names=."
        )
    made = exporter.tensors()
    tensors = {entry.name: made[entry] for entry in section.entries if entry in made}
    ties = {name: entry for name, entry in section.ties.items() if entry in made and name not in tensors}
    tensors.update({name: made[entry] for name, entry in ties.items()})
    listed = {**{entry.name: entry for entry in section.entries}, **section.ties}
    missing = [name for name, entry in listed.items() if name not in tensors and entry.role == roles.WEIGHT]
    warnings = exporter.warnings() + _unwritten_state(target.model)
    if missing:
        warnings.append(Warn.NOT_HELD(names=folded(missing), path=path))
    if mapping.others:
        warnings.append(Warn.NO_PLACE(names=folded(mapping.others), path=path))
    _require_no_loss(path, tensors)
    section.write(path, tensors)
    entries = [entry for entry in section.entries if entry in made]
    of_the_file = WeightMapping([Section(section.items, entries, ties, section.written_by)], mapping.others)
    return Exported(path, list(tensors), missing, warnings, of_the_file)


def _for_this_model(mapping: WeightMapping, model: Model) -> WeightMapping:
    """The mapping as one section, under the names that the model's variables have now."""
    section = mapping.merged()
    found = _find_variables(mapping, section.items, model)
    items = [replace(item, variable=found[item.variable].name) for item in section.items]
    mapped = {item.variable for item in items}
    mapped.update(f.name for each in model.adapters if each.base.name in mapped for f in (each.a, each.b))  # merged
    others = [variable.name for variable in model.weights() if variable.is_tensor and variable.name not in mapped]
    return WeightMapping([replace(section, items=items)], others)


def _find_variables(mapping: WeightMapping, items: Sequence[Item], model: Model) -> dict[str, Variable]:
    """In the model itself, or else in the one part of it that has them all, such as a classifier's backbone."""

    def lacking(found: dict[str, Variable]) -> list[str]:
        return [item.variable for item in items if item.variable not in found]

    found = addresses.find_variables(mapping, model)
    if not lacking(found):
        return found
    sizes = Counter(scope for variable in model.variables for scope in with_scopes(variable.name)[1:])
    parts = {s: addresses.find_variables(mapping, model, s) for s, size in sizes.items() if size >= len(items)}
    whole = [scope for scope, inside in parts.items() if not lacking(inside)]
    require(bool(whole), f"The mapping is for another model: this one lacks {some(lacking(found))}.")
    require(len(whole) == 1, f"The mapping fits several parts of the model: {some(whole)}. Export the one you mean.")
    return parts[whole[0]]


class _Exporter:
    def __init__(self, target: Target, items: Sequence[Item]) -> None:
        self._target = target
        variables = {variable.name: variable for variable in target.model.variables}
        if wrong := [item.variable for item in items if variables[item.variable].sizes != item.shape]:
            raise SessInitError(
                f"The mapping is for another model: this one has other shapes in {some(wrong)}. "
                "For a new head, say with names= what to call it."
            )
        self._values = {variables[item.variable]: _value_of(item) for item in items}
        self.holders: dict[Entry, list[Variable]] = {}
        self._absorbed: dict[Variable, Variable] = {}  # a batch norm's mean, and the bias that goes into it
        self._widened: list[str] = []
        self._merged = {each.base: each for each in target.model.adapters if each.b not in self._values}
        for variable, value in self._values.items():
            if not _is_made_up(value):
                for entry in value.entries:
                    self.holders.setdefault(entry, []).append(variable)
        for entry, holders in self.holders.items():  # before any tensor is made, since its shape may be anything
            held = sum(math.prod(self._values[variable].shape or variable.sizes) for variable in holders)
            if math.prod(entry.shape) > max(steps_json.FREE_NUMBERS, steps_json.GROWTH * held):
                raise self._cut(entry, held / math.prod(entry.shape))
        for variable, value in self._values.items():
            if not value.entries:
                self._place_constant(variable, value)

    def _place_constant(self, variable: Variable, value: Value) -> None:
        """A bias that the original lacks must still be zero, unless a batch norm follows and can take it in."""
        try:
            list(_undone(value, self._read(variable), _undo))
        except SessInitError as error:
            mean = self._mean_after(variable)
            if mean is None:
                raise SessInitError(
                    f"{variable.shown} cannot be exported: {error}. Build its layer without it, or keep it frozen."
                ) from error
            self._absorbed[mean] = variable

    def _mean_after(self, bias: Variable) -> Variable | None:
        if bias.layer is None or bias.leaf != "bias":
            return None
        mean = runner.mean_after(self._target.objects[bias.layer])
        return next((v for v in self._values if v.original is mean and v.sizes == bias.sizes), None)

    def _read(self, variable: Variable) -> np.ndarray:
        value = self._target.writer.read(variable)
        if adapter := self._merged.get(variable):
            if dtypes.kind(variable.dtype) != "float":
                raise SessInitError(f"{variable.shown} is quantised, so its LoRA factors cannot be merged into it.")
            value = MergeLora(adapter.scale).apply(value, *self._target.writer.read_all([adapter.a, adapter.b]))
        return value - self._target.writer.read(self._absorbed[variable]) if variable in self._absorbed else value

    def tensors(self) -> dict[Entry, Tensor]:
        """In the source's dtypes, unless that would round what training has changed."""
        rounded = [entry for entry in self.holders if not self._fits(entry)]
        wide = dict.fromkeys(other for entry in rounded for _, other in descend(entry, self._narrow_partners))
        self._widened = [entry.name for entry in wide]
        chosen = {entry: self.holders[entry][0].dtype for entry in wide}
        return {
            entry: Computed(entry.shape, chosen.get(entry, entry.dtype), functools.partial(self._assemble, entry))
            for entry in self.holders
        }

    def _narrow_partners(self, entry: Entry) -> Iterator[tuple[str, Entry]]:
        """The tensors of one variable are joined again, so they need one dtype."""
        for variable in self.holders[entry]:
            for other in self._values[variable].entries:
                if not dtypes.widens(variable.dtype, other.dtype):
                    yield other.name, other

    def _fits(self, entry: Entry) -> bool:
        dtype = self.holders[entry][0].dtype
        if dtypes.kind(dtype) != dtypes.kind(entry.dtype):  # as after a list of integers, which no file may hold
            return False
        return dtypes.widens(dtype, entry.dtype) or _survives(self._assemble(entry), entry.dtype)

    def _cut(self, entry: Entry, share: float) -> SessInitError:
        return SessInitError(
            f"'{entry.name}' cannot be exported: the model holds only {share:.0%} of it, in "
            f"{some(v.shown for v in self.holders[entry])}. The rest was cut off in the load."
        )

    def _assemble(self, entry: Entry) -> np.ndarray:
        whole, known = None, np.zeros((), bool)
        for variable in self.holders[entry]:
            for array, mask in self._shares(variable, entry):
                both = np.broadcast_to(known & mask, entry.shape)
                if whole is not None and not np.array_equal(whole[both], array[both]):
                    holders = some(v.shown for v in self.holders[entry])
                    raise SessInitError(
                        f"'{entry.name}' cannot be exported: {holders} share it, and have come to differ."
                    )
                whole, known = array if whole is None else np.where(mask, array, whole), known | mask
        if whole is None or not known.all():
            raise self._cut(entry, float(known.mean()))
        return whole

    def _shares(self, variable: Variable, entry: Entry) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """What the variable says of the entry, and where it says anything."""
        value = self._values[variable]
        shape = variable.sizes if value.shape is None else value.shape
        try:
            arrays = [array for of, array in _undone(value, self._read(variable).reshape(shape), _undo) if of is entry]
        except ValueError as error:
            way_out = "Write it as a new tensor with names=, or export without the mapping."
            raise SessInitError(f"{variable.shown} cannot be exported: {error}. {way_out}") from error
        if not any(type(step) is Slice for step in conversions_in(value)):
            return ((array, np.ones((), bool)) for array in arrays)
        masks = [mask for of, mask in _undone(value, np.ones(shape, bool), _undo_mask) if of is entry]
        return zip(arrays, masks, strict=True)

    def warnings(self) -> list[WarningText]:
        inexact: dict[str, list[str]] = {}
        for value in self._values.values():
            for why in {step.inexact for step in conversions_in(value)} - {""}:
                inexact.setdefault(why, []).extend(entry.name for entry in value.entries)
        found = [Warn.SAME_FUNCTION(names=folded(names), why=why) for why, names in inexact.items()]
        if self._absorbed:
            found.append(Warn.ABSORBED(names=folded(bias.shown for bias in self._absorbed.values())))
        if self._widened:
            found.append(Warn.WIDER(names=folded(self._widened)))
        return found


def _value_of(item: Item) -> Value:
    if item.value is None:
        raise SessInitError(f"{item.variable} cannot be exported: {item.obstacle}. Export without the mapping.")
    return item.value


def _is_made_up(value: Value) -> bool:
    return isinstance(value, Derived) and isinstance(value.conversion, Fill)


def _survives(array: np.ndarray, dtype: str) -> bool:
    narrow = np.empty(array.shape, dtypes.to_numpy(dtype))
    dtypes.copy_into(narrow, array)
    return np.array_equal(narrow.astype(array.dtype), array)


Undo = Callable[[Conversion, np.ndarray, list[tuple[int, ...]]], list[np.ndarray]]


def _undone(value: Value, array: np.ndarray, undo: Undo) -> Iterator[tuple[Entry, np.ndarray]]:
    if isinstance(value, Entry):
        yield value, array
        return
    shapes = [inner.shape or () for inner in value.inputs]
    for inner, part in zip(value.inputs, undo(value.conversion, array, shapes), strict=False):
        yield from _undone(inner, part, undo)


def _undo(conversion: Conversion, array: np.ndarray, shapes: list[tuple[int, ...]]) -> list[np.ndarray]:
    return conversion.undo(array, shapes)


def _undo_mask(conversion: Conversion, mask: np.ndarray, shapes: list[tuple[int, ...]]) -> list[np.ndarray]:
    """Where the variable settles the inputs. Zeros that keep the function the same count as settled."""
    if isinstance(conversion, (Sum, Shift, Fill)):
        return [mask] * len(shapes)
    if isinstance(conversion, SkipRows):
        return [~part for part in conversion.undo(~mask, shapes)]
    return conversion.undo(mask, shapes)
