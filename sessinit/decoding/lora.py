"""Keras's LoRA factors: they go into the model's own factors where those are alike, and otherwise into the weight.

This is for the factors whose scale the source records. PEFT's are merged before any load, by `derived/peft_merge.py`.
"""

from collections.abc import Iterator
from dataclasses import replace

from sessinit.core.entries import Entry
from sessinit.core.errors import SessInitError, some
from sessinit.core.faults import Fault, Kind
from sessinit.core.live import Adapter, Layer, Variable
from sessinit.core.stored import SavedAdapter
from sessinit.core.value import Derived, Value, convert
from sessinit.matching.pairing import PLACE, Pair, Pairing
from sessinit.matching.request import Request
from sessinit.transforms.surgery import MergeLora


def pair_adapters(request: Request, pairing: Pairing) -> None:
    if not request.listing.adapters:
        return
    saved = [each for each in _to_apply(request, pairing) if not request.ignores(each.a)]
    factors = {entry for each in saved for entry in (each.a, each.b)}
    pairing.pairs = [pair for pair in pairing.pairs if factors.isdisjoint(pair.value.entries)]
    by_base = {each.base: each for each in saved}
    found = {}
    for pair in pairing.pairs:
        for entry in by_base.keys() & pair.value.entries[:1]:
            if _weight(pair) == pair.variable.identity:
                found[pair.variable] = by_base[entry]
    if numbered := [each for each in saved if isinstance(each.base, int)]:
        found.update(_by_numbers(request, numbered, pairing))
    live = {adapter.base: adapter for adapter in request.model.adapters}
    merged = {}
    for variable, each in found.items():
        if variable in live and _is_alike(live[variable], each):
            pairing.pairs += [Pair(live[variable].a, each.a, PLACE), Pair(live[variable].b, each.b, PLACE)]
        else:
            merged[variable] = each
    _require_weights_wanted(request, merged, live, pairing)
    _merge(request, merged, pairing)


def _to_apply(request: Request, pairing: Pairing) -> list[SavedAdapter]:
    """The source's factors, but for those that go into plain variables, as in a list, whose scale nobody knows."""
    live = {adapter.b for adapter in request.model.adapters}
    plain = {pair.value for pair in pairing.pairs if pair.variable not in live}
    return [each for each in request.listing.adapters if each.b not in plain and not request.ignores(each.b)]


def check_mapped(request: Request, pairing: Pairing) -> None:
    """A mapping repeats its steps as they are, so it must have been made for factors like the source's."""
    scales = {found: scale for pair in pairing.pairs for found, scale in _merges(pair.value)}
    live = {adapter.b: adapter.scale for adapter in request.model.adapters}
    for pair in pairing.pairs:
        if pair.variable in live:
            scales.update(dict.fromkeys(pair.value.entries, live[pair.variable]))
    used = {entry for pair in pairing.pairs for entry in pair.value.entries}
    lost = [
        each.b.label
        for each in _to_apply(request, pairing)
        if (isinstance(each.base, int) or each.base in used) and scales.get(each.b) != each.scale
    ]
    if lost and pairing.pairs:
        cause = f"the mapping would drop the update of its LoRA factors, or give it another alpha: {some(lost, 3)}"
        remedy = 'Load it without the mapping. For the weights from before the tuning, pass ignore="*lora_*".'
        pairing.faults.append(Fault(Kind.MEANING, cause, remedy))


def _merges(value: Value) -> Iterator[tuple[Entry, float]]:
    """Each factor that is merged on the way to the value, with its scale."""
    if isinstance(value, Derived):
        if isinstance(value.conversion, MergeLora):
            yield from ((entry, value.conversion.scale) for entry in value.entries)
        for inner in value.inputs:
            yield from _merges(inner)


def _weight(pair: Pair) -> int:
    """The identity of the weight that the pair fills. A quantised one is filled by several pairs."""
    return (pair.in_floats or pair).variable.identity


def _is_alike(live: Adapter, saved: SavedAdapter) -> bool:
    return (live.a.shape, live.b.shape, live.scale) == (saved.a.shape, saved.b.shape, saved.scale)


def _by_numbers(request: Request, saved: list[SavedAdapter], pairing: Pairing) -> dict[Variable, SavedAdapter]:
    """The kernels that a .lora.h5 file means. Its numbers count the layers of one KerasHub backbone."""
    prefix, root = request.options.prefix, request.model.root
    backbones = [node for _, node in root.descend() if isinstance(node, Layer) and node.numbered] if root else []
    fitting = [kernels for node in backbones if (kernels := _kernels(node, saved))]
    fitting = [kernels for kernels in fitting if not all(map(request.ignores, kernels))]
    if prefix:
        fitting = [k for k in fitting if any(name.startswith(prefix + "/") for name in next(iter(k)).aliases())]
    if len(fitting) == 1:
        return fitting[0]
    if fitting:
        cause = f"its LoRA factors fit {len(fitting)} backbones of the model"
        pairing.faults.append(Fault(Kind.AMBIGUOUS, cause, "Choose one with prefix= or only=."))
    elif not request.partial:
        cause = "its LoRA factors are numbered by the layers of a KerasHub backbone, and the model has none that fits"
        pairing.faults.append(Fault(Kind.NO_MATCH, cause, "Load it into the kind of backbone that saved it."))
    return {}


def _kernels(backbone: Layer, saved: list[SavedAdapter]) -> dict[Variable, SavedAdapter]:
    layers = dict(enumerate(backbone.numbered or ()))
    found = {}
    for each in saved:
        kernel = (
            layers[each.base].children.get("kernel") if isinstance(each.base, int) and each.base in layers else None
        )
        if not isinstance(kernel, Variable):
            return {}
        is_packed = not kernel.dtype.endswith(("float16", "float32", "float64"))
        if not is_packed and kernel.shape != (*each.a.shape[:-1], *each.b.shape[1:]):
            return {}
        found[kernel] = each
    return found


def _require_weights_wanted(
    request: Request, merged: dict[Variable, SavedAdapter], live: dict[Variable, Adapter], pairing: Pairing
) -> None:
    """Factors that the model's own cannot take go into the weight, so they cannot be loaded without it."""
    lost = [
        variable
        for variable, each in merged.items()
        if variable in live
        and not (request.ignores(live[variable].a) and request.ignores(live[variable].b))
        and (request.ignores(variable) or (isinstance(each.base, Entry) and request.ignores(each.base)))
    ]
    if lost:
        saved = merged[lost[0]]
        rank = saved.b.shape[0]
        cause = (
            "its LoRA factors have another rank or alpha than the model's, so they can only be added to "
            f"{some(variable.shown for variable in lost)}, which ignore= or only= leaves out"
        )
        remedy = f"Load those weights too, or enable LoRA as it was saved: rank {rank}, alpha {saved.scale * rank:g}."
        pairing.faults.append(Fault(Kind.MEANING, cause, remedy))


def _merge(request: Request, merged: dict[Variable, SavedAdapter], pairing: Pairing) -> None:
    paired = {pair.variable for pair in pairing.pairs}
    if lone := [variable for variable in merged if variable not in paired and not request.ignores(variable)]:
        rank = merged[lone[0]].b.shape[0]
        cause = f"it has LoRA factors of rank {rank} for {some(v.shown for v in lone)}, where the model has none such"
        remedy = f"Call enable_lora({rank}) on those layers first, or load merge_lora(base, adapter)."
        factors = tuple(entry for variable in lone for entry in (merged[variable].a, merged[variable].b))
        pairing.faults.append(Fault(Kind.MEANING, cause, remedy, entries=factors, affects=tuple(lone)))
    pairs, by_weight = [], {variable.identity: each for variable, each in merged.items()}
    for pair in pairing.pairs:
        try:
            pairs.append(_with_factors(pair, by_weight[_weight(pair)]) if _weight(pair) in by_weight else pair)
        except SessInitError as error:
            cause, remedy = f"its LoRA factors cannot be merged: {error}", "Enable LoRA in the model as it was saved."
            pairing.faults.append(Fault(Kind.MEANING, cause, remedy, pair.variable))
    pairing.pairs = pairs


def _with_factors(pair: Pair, saved: SavedAdapter) -> Pair:
    if pair.in_floats:
        in_floats = _with_factors(pair.in_floats, saved)
        return replace(pair, in_floats=in_floats, value=in_floats.value)
    if pair.recipe or pair.value.dtype.startswith(("int", "uint")):
        raise SessInitError("the weight is not stored as the floats that Keras adds them to")
    return replace(pair, value=convert(MergeLora(saved.scale), pair.value, saved.a, saved.b))
