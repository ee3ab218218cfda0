"""The slots of each family of optimizer, and the moment when it creates them."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import tensorflow as tf

from sessinit.core.live import Variable
from sessinit.core.slots import OwnersByName
from sessinit.targets import libraries, variables

_BOOKKEEPING = {"_variables", "_trainable_variables", "_weights", "_slots", "_non_slot_dict", "_hyper"}
_HOOKS = "_sessinit_unhook"


def _keeps_slots_by_name(optimizer: Any) -> bool:
    """Legacy Keras and v1 optimizers."""
    return isinstance(getattr(optimizer, "_slots", None), Mapping) and "_slots" in vars(optimizer)


def _creating_method(optimizer: Any) -> str:
    if _keeps_slots_by_name(optimizer):
        return "_create_slots"
    return "_initialize" if libraries.is_sonnet(optimizer) else "build"


def may_create_slots(optimizer: Any) -> bool:
    if _keeps_slots_by_name(optimizer):
        return True
    if libraries.is_sonnet(optimizer):
        return libraries.awaits_sonnet_initialize(optimizer)
    return hasattr(optimizer, "build") and not (vars(optimizer).get("built") or vars(optimizer).get("_built"))


def _slot_lists(optimizer: Any) -> dict[str, list]:
    return {
        label: value
        for label, value in vars(optimizer).items()
        if isinstance(value, list) and label not in _BOOKKEEPING and any(map(variables.is_variable, value))
    }


def other_children(optimizer: Any, attributes: dict[str, Any]) -> dict[str, Any]:
    """Everything but the slots: counters, rates and inner optimizers."""
    if _keeps_slots_by_name(optimizer):
        if hasattr(optimizer, "_create_hypers"):
            optimizer._create_hypers()  # made on first use, like `iterations`
            _ = optimizer.iterations
        return dict(optimizer._trackable_children())
    slots = _slot_lists(optimizer)
    return {label: value for label, value in attributes.items() if label not in slots and label not in _BOOKKEEPING}


def slots_of(optimizer: Any, weights: list[tuple[Any, Variable]]) -> Iterator[tuple[str, Any, tuple[Variable, ...]]]:
    """Each slot's label, the slot, and the weights that it may belong to."""
    if _keeps_slots_by_name(optimizer):
        for label in optimizer.get_slot_names():
            for original, weight in weights:
                try:
                    slot = optimizer.get_slot(variables.unwrap(original), label)
                except (KeyError, AttributeError):
                    continue
                if slot is not None:
                    yield label, slot, (weight,)
        return
    lists = _slot_lists(optimizer)
    if not lists:
        return
    positions = getattr(optimizer, "_trainable_variables_indices", None) or getattr(optimizer, "_index_dict", {})
    owners = {}
    for original, weight in weights if positions else ():
        for candidate in (original, *variables.plain_variables(original)[:1]):
            if hasattr(variables.unwrap(candidate), "_unique_id") and optimizer._var_key(candidate) in positions:
                owners[positions[optimizer._var_key(candidate)]] = weight
                break
    by_name = OwnersByName((variables.own_name(original), weight.shape, weight) for original, weight in weights)
    for label, slots in lists.items():
        for position, slot in enumerate(slots):
            if not variables.is_variable(slot) or variables.unwrap(slot) is None:
                continue
            if positions:
                yield label, slot, (owners[position],) if position in owners else ()
            else:
                yield label, slot, by_name.find(variables.own_name(slot), tuple(slot.shape))


def after_slot_creation(
    optimizer: Any, owner: object, callback: Callable[[Any], bool], release: Callable[[], None]
) -> None:
    """Call `callback` whenever the optimizer has made slots, until it returns False; then call `release`."""
    unhook(optimizer)
    method = _creating_method(optimizer)
    original = getattr(optimizer, method)
    replaced = vars(optimizer).get(method)
    count = [-1]

    def undo() -> None:
        del vars(optimizer)[method], vars(optimizer)[_HOOKS]
        if replaced:
            vars(optimizer)[method] = replaced
        release()

    @tf.autograph.experimental.do_not_convert
    def hooked(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        # Legacy optimizers come here at every step, mostly without making anything.
        made = sum(map(len, optimizer._slots.values())) if _keeps_slots_by_name(optimizer) else 0
        if made != count[0]:
            count[0] = made
            if not callback(optimizer) or not may_create_slots(optimizer):
                unhook(optimizer)
        return result

    vars(optimizer).update({method: hooked, _HOOKS: (owner, undo)})


def unhook(optimizer: Any, unless: object = None) -> None:
    owner, undo = vars(optimizer).get(_HOOKS, (unless, None))
    if undo and owner is not unless:
        undo()
