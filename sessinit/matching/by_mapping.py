"""Pairing as a saved mapping says."""

import math

from sessinit.core.conversions import Reshape
from sessinit.core.errors import SessInitError, some
from sessinit.core.faults import Fault, Kind
from sessinit.core.live import Variable
from sessinit.core.stored import Entry
from sessinit.core.value import convert, substitute
from sessinit.mappings import addresses
from sessinit.mappings.mapping import Item, Section
from sessinit.matching import renaming
from sessinit.matching.pairing import STATED, Pair, Pairing, Request

_OTHER_MODEL = "Build the model that the mapping was made for, or ignore= what has changed."
_OTHER_FILE = "Pass a file of the architecture that the mapping was made from."


def pair_by_mapping(request: Request) -> Pairing | None:
    mapping = request.options.mapping
    if mapping is None:
        return None
    pairing = Pairing("a mapping", final=True, interpreted=True)
    variables = addresses.find_variables(mapping, request.model, request.options.prefix)
    entries = list(request.listing.entries.values())
    names, pairing.faults = renaming.renamed([entry.label for entry in entries], request.options.rename)
    for section in mapping.sections:
        items = [item for item in section.items if not request.ignore.matching([item.variable])]
        items = [item for item in items if item.variable in variables or not request.only]
        if absent := [item.variable for item in items if item.variable not in variables and not request.partial]:
            cause = (
                f"the mapping is for another model: this one lacks {len(absent):,} of its variables, {some(absent, 3)}"
            )
            pairing.faults.append(Fault(Kind.MODEL, cause, _OTHER_MODEL))
            continue
        wanted = {variables[item.variable]: item for item in items if item.variable in variables}
        wanted = {variable: item for variable, item in wanted.items() if not request.ignores(variable)}
        _replay(request, section, wanted, dict(zip(entries, names, strict=True)), pairing)
    return pairing


def _replay(
    request: Request, section: Section, wanted: dict[Variable, Item], names: dict[Entry, str], pairing: Pairing
) -> None:
    needed = dict.fromkeys(entry for item in wanted.values() if item.value for entry in item.value.entries)
    try:
        found = addresses.find_entries(section, needed, request.listing, names, request.model.layer_kinds)
    except SessInitError as error:
        pairing.faults.append(Fault(Kind.NO_MATCH, str(error), _OTHER_FILE))
        return
    for variable, item in wanted.items():
        if item.value is None:
            cause = "its layer loaded it itself, which a mapping cannot repeat"
            pairing.faults.append(Fault(Kind.MODEL, cause, "Load it without the mapping.", variable))
        elif fault := _difference(request, variable, item, found):
            pairing.doubts.append(fault)
        else:
            value = substitute(item.value, found.__getitem__)
            if (
                value.shape is not None
                and value.shape != item.shape
                and math.prod(value.shape) == math.prod(item.shape)
            ):
                value = convert(Reshape(item.shape), value)  # a mapping states its last reshape by the shape alone
            pairing.pairs.append(Pair(variable, value, STATED))


def _difference(request: Request, variable: Variable, item: Item, found: dict[Entry, Entry]) -> Fault | None:
    assert item.value
    entries = tuple(found[entry] for entry in item.value.entries)
    for old, new in zip(item.value.entries, entries, strict=True):
        is_other_kind = old.dtype.startswith(("float", "bfloat")) and new.dtype.startswith(("int", "uint", "float8"))
        if old.shape != new.shape or (is_other_kind and old.dtype != new.dtype):
            cause = f"the mapping takes {old.dtype} {old.shape}, and the file has {new.dtype} {new.shape}"
            return Fault(Kind.MISFIT, cause, _OTHER_FILE, variable, entries, skippable=True)
    if item.shape != variable.sizes and not request.options.steps:
        cause = f"the mapping is for the shape {item.shape}, and this has {variable.shape}"
        return Fault(Kind.MISFIT, cause, _OTHER_MODEL, variable, entries, skippable=True)
    return None
