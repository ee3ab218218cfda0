"""Refusing a load because of entries that it would leave unused.

An unused LoRA factor or scale shows that the weight beside it is not what its layer computed with. Unused codes or
factors of a kind that is not decoded explain why a variable got no value.
"""

import re

from sessinit.conventions.lora_names import as_factor, layer_of_weight
from sessinit.core import dtypes
from sessinit.core.entries import Entry
from sessinit.core.errors import some
from sessinit.core.faults import Fault, Kind
from sessinit.core.live import Variable
from sessinit.decoding.quantisation import schemes
from sessinit.decoding.quantisation.codes import is_code
from sessinit.matching.pairing import Pairing
from sessinit.matching.patterns import with_scopes
from sessinit.matching.request import Request

_TF1_GRU = re.compile(r"gru_cell/(gates|candidate)/")
_PARAMETRISED = re.compile(r"(.*?)[./]?parametrizations[./]\w+[./]original\d*")
_SCALE = re.compile(r"((?:.*[./])?)(weight_scale(_inv)?|scale_weight|weights_scaling_factor|SCB)")
# Most sources have none of the above, which one search shows.
_TELLING = re.compile(r"(?i:lora)|gru_cell/|parametrizations|quantized_kernel|weights?_scal|scale_weight|SCB")


def add_faults(request: Request, pairing: Pairing) -> None:
    telling = [e for e in request.listing.weights() if _TELLING.search(e.label) or schemes.refusal_for(e.label)]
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
    factors = [factor for entry in unused if entry not in known and (factor := as_factor(entry.label))]
    if not factors:
        return None
    adapted = {factor.layer for factor in factors}
    matrices = (entry for entry in request.listing.weights() if len(entry.shape) > 1 and not as_factor(entry.label))
    bases = (entry for entry in matrices if not adapted.isdisjoint(("", *with_scopes(entry.label))))
    if not any(base in used or (unfilled and ".base_layer." in base.label) for base in bases):
        return None
    layers = some(sorted(layer or "the model" for layer in adapted), 3)
    cause = f"it has LoRA factors beside the weights of {layers}, and no record of their alpha"
    remedy = (
        "Merge them with merge_lora(base, adapter) or with the library that trained them, or enable LoRA in "
        f'the model. For the weights from before the tuning, pass ignore="*{factors[0].word}*".'
    )
    return Fault(Kind.MEANING, cause, remedy)


def _tf1_gru(unused: list[Entry], unfilled: list[Variable]) -> Fault | None:
    lacks_a_gru = any(variable.layer and variable.layer.kind == "grucell" for variable in unfilled)
    if not lacks_a_gru or not any(_TF1_GRU.search(entry.label) for entry in unused):
        return None
    cause = "it has TensorFlow 1 GRU cells, whose gates and candidate are fused with the recurrent kernel"
    remedy = "Split them with transform=, into a GRU with reset_after=False; their gates are in the order r,z."
    return Fault(Kind.MEANING, cause, remedy)


def _quantised(unused: list[Entry], wanted: set[Entry], unfilled: list[Variable]) -> Fault | None:
    by_layer = dict(filter(None, (schemes.refusal_for(entry.label) for entry in unused)))
    for entry in unused:
        if entry.label.endswith("/quantized_kernel"):
            by_layer[entry.label.rpartition("/")[0]] = "Keras's GPTQ or AWQ outside a .keras or .weights.h5 file"
    takes_codes = any(len(e.shape) > 1 and layer_of_weight(e.label).replace(".", "/") in by_layer for e in wanted)
    if not by_layer or not (takes_codes or any(len(variable.sizes) > 1 for variable in unfilled)):
        return None
    cause = (
        f"the weights of {some(by_layer, 3)} are quantised with {some(dict.fromkeys(by_layer.values()))}, "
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
