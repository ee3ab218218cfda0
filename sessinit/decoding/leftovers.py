"""Entries that no pair uses, and that show the paired ones to mean something else, or a weight to be encoded."""

import re

from sessinit.core import dtypes
from sessinit.core.entries import Entry
from sessinit.core.errors import some
from sessinit.core.faults import Fault, Kind
from sessinit.core.live import Variable
from sessinit.decoding import table
from sessinit.decoding.codes import is_code
from sessinit.matching.pairing import Pairing
from sessinit.matching.request import Request

_LORA = re.compile(r"(.*?)[./]lora_(?:[AB]|embedding_[AB]|(?:kernel|embeddings)_[ab]|down|up)(?:[./]\w+){0,2}")
_TF1_GRU = re.compile(r"gru_cell/(gates|candidate)/")
_PARAMETRISED = re.compile(r"(.*?)[./]?parametrizations[./]\w+[./]original\d*")
_SCALE = re.compile(r"((?:.*[./])?)(weight_scale(_inv)?|scale_weight|weights_scaling_factor|SCB)")
_TELLING = re.compile(r"lora_|gru_cell/|parametrizations|quantized_kernel|weights?_scal|scale_weight|SCB")


def explain(request: Request, pairing: Pairing) -> None:
    """Adds a fault for each kind of them."""
    telling = [e for e in request.listing.weights() if _TELLING.search(e.label) or table.refusal_for(e.label)]
    if not telling:
        return
    used = {entry for pair in pairing.pairs for entry in pair.value.entries}
    handed = {entry for handover in pairing.handovers for entry in handover.entries.values()}
    unused = [entry for entry in telling if entry not in used and entry not in handed and not request.ignores(entry)]
    filled = pairing.weights()
    unfilled = [v for v in request.model.weights() if v not in filled and not request.ignores(v)]
    wanted = {e for pair in pairing.pairs if not request.ignores(pair.variable) for e in pair.value.entries}
    faults = (
        _lora(request, unused, used, unfilled),
        _tf1_gru(unused, unfilled),
        _quantised(unused, wanted, unfilled),
        _scales_of_floats(unused, wanted),
        _parametrised(pairing, unused, unfilled),
    )
    pairing.faults += filter(None, faults)


def _lora(request: Request, unused: list[Entry], used: set[Entry], unfilled: list[Variable]) -> Fault | None:
    known = {entry for adapter in request.listing.adapters for entry in (adapter.a, adapter.b)}
    adapted = {match[1] for entry in unused if entry not in known and (match := _LORA.fullmatch(entry.label))}
    bases = [e for e in request.listing.weights() if len(e.shape) > 1 and _base_scope(e.label) in adapted]
    if not any(base in used or (unfilled and ".base_layer." in base.label) for base in bases):
        return None
    cause = f"it has LoRA factors beside the weights of {some(sorted(adapted), 3)}, and no record of their alpha"
    remedy = (
        "Merge them with merge_lora(base, adapter) or with the library that trained them, or enable LoRA in "
        'the model. For the weights from before the tuning, pass ignore="*lora_*".'
    )
    return Fault(Kind.MEANING, cause, remedy)


def _base_scope(label: str) -> str:
    return re.sub(r"([./]base_layer)?[./](weight|kernel|embeddings)$", "", label)


def _tf1_gru(unused: list[Entry], unfilled: list[Variable]) -> Fault | None:
    if not any(_TF1_GRU.search(e.label) for e in unused) or not any(
        v.layer and v.layer.kind == "grucell" for v in unfilled
    ):
        return None
    cause = "it has TensorFlow 1 GRU cells, whose gates and candidate are fused with the recurrent kernel"
    remedy = "Split them with transform=, into a GRU with reset_after=False; their gates are in the order r,z."
    return Fault(Kind.MEANING, cause, remedy)


def _quantised(unused: list[Entry], wanted: set[Entry], unfilled: list[Variable]) -> Fault | None:
    schemes = {found[0]: found[1].name for entry in unused if (found := table.refusal_for(entry.label))}
    for entry in unused:
        if entry.label.endswith("/quantized_kernel"):
            schemes[entry.label.rpartition("/")[0]] = "Keras's GPTQ or AWQ outside a .keras or .weights.h5 file"
    takes_codes = any(len(e.shape) > 1 and _base_scope(e.label).replace(".", "/") in schemes for e in wanted)
    if not schemes or not (takes_codes or any(len(variable.sizes) > 1 for variable in unfilled)):
        return None
    cause = (
        f"the weights of {some(schemes, 3)} are quantised with {some(dict.fromkeys(schemes.values()))}, "
        "which sessinit does not decode"
    )
    remedy = "Dequantise them with the library that wrote them, load the float model's weights, or ignore= them."
    return Fault(Kind.MEANING, cause, remedy)


def _scales_of_floats(unused: list[Entry], wanted: set[Entry]) -> Fault | None:
    """BitNet keeps codes in floats, as does a file that was cast. compressed-tensors keeps the weight itself so."""
    floats = {entry.label for entry in wanted if dtypes.kind(entry.dtype) == "float" and not is_code(entry.dtype)}
    doubtful = (entry for entry in unused if (entry.settings or {}).get("method") != "compressed-tensors")
    scales = [match for entry in doubtful if (match := _SCALE.fullmatch(entry.label)) and match[1] + "weight" in floats]
    if not scales:
        return None
    cause = (
        f"it has {some((match[0] for match in scales), 3)} beside float weights, which may be codes yet to be scaled"
    )
    remedy = (
        "Dequantise them with the library that wrote them. If they are the weights themselves, "
        f'pass ignore="*{scales[0][2]}".'
    )
    return Fault(Kind.MEANING, cause, remedy)


def _parametrised(pairing: Pairing, unused: list[Entry], unfilled: list[Variable]) -> Fault | None:
    names = (pairing.names[entry].after if entry in pairing.names else entry.label for entry in unused)
    layers = {match[1].replace(".", "/") for name in names if (match := _PARAMETRISED.fullmatch(name))}
    lacking = {name.rpartition("/")[0] for variable in unfilled for name in variable.aliases()}
    if not (found := sorted(name for name in layers if name.removeprefix(pairing.wrapper) in lacking)):
        return None
    cause = f"{some(found, 3)} has a parametrisation that is no weight norm or spectral norm, and only its code tells"
    return Fault(Kind.MEANING, cause, "Call torch.nn.utils.parametrize.remove_parametrizations before saving.")
