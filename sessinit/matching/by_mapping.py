"""Pairing as a saved mapping says."""

import math
from collections.abc import Sequence

from sessinit.core.conversions import Average, Fill, Reshape
from sessinit.core.entries import Entry
from sessinit.core.errors import SessInitError, require, some
from sessinit.core.faults import Fault, Kind
from sessinit.core.live import Variable
from sessinit.core.value import Value, conversions_in, convert, substitute
from sessinit.mappings import addresses
from sessinit.mappings.mapping import Item, WeightMapping, repeated_names
from sessinit.matching import renaming
from sessinit.matching.pairing import STATED, Pair, Pairing
from sessinit.matching.request import Request

_FLOATS = ("float", "bfloat")
_OTHER_MODEL = "Build the model that the mapping was made for, or ignore= what has changed."
_OTHER_FILE = "Pass a file of the architecture that the mapping was made from."
_OTHER_NAMES = "Pass a file of the architecture that the mapping was made from, or state its names with rename=."


def pair_by_mapping(request: Request) -> Pairing | None:
    mapping = request.options.mapping
    if mapping is None:
        return None
    pairing = Pairing("a mapping", final=True, interpreted=True)
    section = mapping.merged()
    wanted = _wanted(request, mapping, section.items)
    if isinstance(wanted, Fault):
        pairing.faults.append(wanted)
        return pairing
    needed = list(dict.fromkeys(entry for item in wanted.values() if item.value for entry in item.value.entries))
    if fault := _needs_the_chain(mapping, list(wanted.values()), needed):
        pairing.faults.append(fault)
        return pairing
    entries = list(request.listing.entries.values())
    labels, pairing.faults = renaming.renamed([entry.label for entry in entries], request.options.rename)
    names = dict(zip(entries, labels, strict=True))
    try:
        found = addresses.find_entries(section, needed, request.listing, names, request.model.layer_kinds)
    except SessInitError as error:
        pairing.faults.append(Fault(Kind.NO_MATCH, str(error), _OTHER_NAMES))
        return pairing
    for variable, item in wanted.items():
        _replay(request, variable, item, found, pairing)
    return pairing


def _wanted(request: Request, mapping: WeightMapping, items: Sequence[Item]) -> dict[Variable, Item] | Fault:
    """The mapping's items by their variables, without those that the options leave out."""
    variables = addresses.find_variables(mapping, request.model, request.options.prefix)
    items = [item for item in items if not request.ignore.matching([item.variable])]
    absent = [item.variable for item in items if item.variable not in variables]
    if absent and not request.partial and not request.only:
        cause = f"the mapping is for another model: this one lacks {len(absent):,} of its variables, {some(absent, 3)}"
        return Fault(Kind.MODEL, cause, _OTHER_MODEL)
    found = {variables[item.variable]: item for item in items if item.variable in variables}
    return {variable: item for variable, item in found.items() if not request.ignores(variable)}


def _needs_the_chain(mapping: WeightMapping, items: list[Item], needed: list[Entry]) -> Fault | None:
    """One file, such as an export, can stand for a chain's sources unless a variable or a name needs two of them."""
    if len(mapping.sections) < 2:
        return None
    if layered := mapping.layered().intersection(item.variable for item in items):
        cause = f"{some(sorted(layered), 3)} got parts from several"
    elif shared := repeated_names(needed):
        cause = f"several of them gave {some(shared, 3)}"
    else:
        return None
    cause = f"the mapping is of a chain of {len(mapping.sections)} sources, and {cause}"
    return Fault(Kind.OPTION, cause, "Pass them all as a list, in their order.")


def _replay(request: Request, variable: Variable, item: Item, found: addresses.Found, pairing: Pairing) -> None:
    if item.value is None:
        pairing.faults.append(Fault(Kind.MODEL, item.obstacle, "Load it without the mapping.", variable))
        return
    # Where the file holds tied tensors apart, each gives a pair, and the load requires them to be equal.
    copies = max((len(found[entry]) for entry in item.value.entries), default=1)
    for copy in range(copies):
        chosen = {entry: found[entry][copy % len(found[entry])] for entry in item.value.entries}
        try:
            value = _on(item.value, chosen)
            require(
                item.shape == variable.sizes or bool(request.options.steps),
                f"the mapping is for the shape {item.shape}, and this has {variable.shape}",
            )
        except SessInitError as error:
            remedy = _OTHER_FILE if item.shape == variable.sizes else _OTHER_MODEL
            entries = tuple(chosen.values())
            pairing.doubts.append(Fault(Kind.MISFIT, str(error), remedy, variable, entries, skippable=True))
            return
        if value.shape is not None and value.shape != item.shape and math.prod(value.shape) == math.prod(item.shape):
            value = convert(Reshape(item.shape), value)  # a mapping states its last reshape by the shape alone
        pairing.pairs.append(Pair(variable, value, STATED))


def _on(value: Value, chosen: dict[Entry, Entry]) -> Value:
    """The same steps on the file's tensors, which must be of the shape and the kind that the steps were made for."""
    computes = not all(step.only_moves() or isinstance(step, (Average, Fill)) for step in conversions_in(value))
    for old, new in chosen.items():
        # Codes are no weights, and the steps that decode them suit no other type.
        is_other_kind = (_holds_codes(old) and computes) or (_holds_codes(new) and old.dtype.startswith(_FLOATS))
        require(
            old.shape == new.shape and (old.dtype == new.dtype or not is_other_kind),
            f"the mapping takes {old.dtype} {old.shape}, and the file has {new.dtype} {new.shape}",
        )
    return substitute(value, chosen.__getitem__)


def _holds_codes(entry: Entry) -> bool:
    return entry.dtype.startswith(("int", "uint", "float8", "float4"))
