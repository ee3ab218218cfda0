"""The slots of each family of optimizer, and the moment when it creates them."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import TypeAlias

from sessinit.backends import frameworks, libraries, variables
from sessinit.conventions.slots import AVERAGE_SLOTS, INNER_OPTIMIZER, OwnersByName
from sessinit.core import roles
from sessinit.core.live import Native, Variable

_BOOKKEEPING = {"_variables", "_trainable_variables", "_weights", "_slots", "_non_slot_dict", "_hyper"}
Optimizer: TypeAlias = Native  # of any of the families, which share no base class
Slots = Iterator[tuple[str, Native, tuple[Variable, ...]]]
_HOOKS = "_sessinit_unhook"


def _keeps_slots_by_name(optimizer: Optimizer) -> bool:
    """Whether it is a legacy Keras or a v1 optimizer."""
    return isinstance(getattr(optimizer, "_slots", None), Mapping) and "_slots" in vars(optimizer)


def _creating_method(optimizer: Optimizer) -> str:
    if _keeps_slots_by_name(optimizer):
        return "_create_slots"
    return "_initialize" if libraries.is_sonnet(optimizer) else "build"


def may_create_slots(optimizer: Optimizer) -> bool:
    if _keeps_slots_by_name(optimizer):
        return True
    if libraries.is_sonnet(optimizer):
        return libraries.awaits_sonnet_initialize(optimizer)
    return hasattr(optimizer, "build") and not _is_built(optimizer)


def _is_built(optimizer: Optimizer) -> bool:
    return bool(vars(optimizer).get("built") or vars(optimizer).get("_built"))


def is_compiled(model: object) -> bool:
    return libraries.is_layer(model) and libraries.is_optimizer(getattr(model, "optimizer", None))


def create_slots(model: Native) -> None:
    """Build the model's optimizer as the first step would, unless a custom `train_step` may train other variables."""
    if model.optimizer is None or not libraries.defined_by_keras(model, "train_step"):
        return
    if frameworks.name_of(model) != frameworks.TENSORFLOW:
        if not _is_built(model.optimizer):
            model.optimizer.build(model.trainable_variables)
        return
    import tensorflow as tf

    optimizer = vars(model.optimizer).get("_trackable", model.optimizer)  # Keras 2's loss scale delegates
    with model.distribute_strategy.scope():
        if hasattr(optimizer, "_create_all_weights"):
            optimizer._create_all_weights(model.trainable_variables)
        elif not _is_built(optimizer):
            with tf.name_scope(optimizer.name):
                optimizer.build(model.trainable_variables)


def _slot_lists(optimizer: Optimizer) -> dict[str, list[Native]]:
    return {
        label: value
        for label, value in vars(optimizer).items()
        if isinstance(value, list) and label not in _BOOKKEEPING and any(map(variables.is_variable, value))
    }


def other_children(optimizer: Optimizer, attributes: dict[str, object]) -> dict[str, object]:
    """Everything but the slots: counters, rates and inner optimizers."""
    if _keeps_slots_by_name(optimizer):
        if hasattr(optimizer, "_create_hypers"):
            optimizer._create_hypers()  # made on first use, like `iterations`
            _ = optimizer.iterations
        return dict(optimizer._trackable_children())
    slots = _slot_lists(optimizer)
    return {label: value for label, value in attributes.items() if label not in slots and label not in _BOOKKEEPING}


def slots_of(optimizer: Optimizer, weights: list[Variable]) -> Slots:
    """Each slot's label, the slot, and the weights that it may belong to."""
    return _named_slots(optimizer, weights) if _keeps_slots_by_name(optimizer) else _listed_slots(optimizer, weights)


def _named_slots(optimizer: Optimizer, weights: list[Variable]) -> Slots:
    for label in optimizer.get_slot_names():
        for weight in weights:
            with contextlib.suppress(KeyError, AttributeError):
                if (slot := optimizer.get_slot(variables.unwrap(weight.original), label)) is not None:
                    yield label, slot, (weight,)


def _listed_slots(optimizer: Optimizer, weights: list[Variable]) -> Slots:
    lists = _slot_lists(optimizer)
    if not lists:
        return
    trained = trained_by(optimizer, weights)
    by_name = OwnersByName((variables.own_name(weight.original), weight.shape, weight) for weight in weights)
    for label, slots in lists.items():
        for position, slot in enumerate(slots):
            if not variables.is_variable(slot) or variables.unwrap(slot) is None:
                continue
            if trained is None:
                yield label, slot, by_name.find(variables.own_name(slot), tuple(slot.shape))
            else:
                yield label, slot, (trained[position],) if position in trained else ()


def trained_by(optimizer: Optimizer, weights: list[Variable]) -> dict[int, Variable] | None:
    """The weights by their place in the optimizer's lists, if it keeps a record of that."""
    positions = getattr(optimizer, "_trainable_variables_indices", None) or getattr(optimizer, "_index_dict", None)
    if not positions:
        return None
    trained = {}
    for weight in weights:
        for candidate in (weight.original, weight.parts[0].copies[0]):
            inner = variables.unwrap(candidate)
            has_key = hasattr(inner, "_unique_id") or libraries.is_keras_variable(inner)
            if has_key and optimizer._var_key(candidate) in positions:
                trained[positions[optimizer._var_key(candidate)]] = weight
                break
    return trained


def restart_averages(optimizer: Optimizer, loaded: Collection[Variable]) -> None:
    """Set the unloaded moving averages to their loaded weights, since Keras ends `fit` on the averages."""
    optimizer = vars(optimizer).get(INNER_OPTIMIZER, vars(optimizer).get("_optimizer", optimizer))
    if not getattr(optimizer, "use_ema", False):
        return
    identities = {variable.identity for variable in loaded}
    weights = [variable for variable in set(loaded) if variable.role == roles.WEIGHT and variable.is_tensor]
    for label, slot, owners in slots_of(optimizer, weights):
        if (
            label in AVERAGE_SLOTS
            and len(owners) == 1
            and variables.identity_of(variables.unwrap(slot)) not in identities
        ):
            slot.assign(frameworks.of(slot).copy_of(variables.unwrap(owners[0].original)))


def in_order(optimizer: Optimizer) -> list[Native]:
    """Its own variables, as a Keras file lists them."""
    return list(vars(optimizer).get("_weights" if _keeps_slots_by_name(optimizer) else "_variables", ()))


def after_slot_creation(
    optimizer: Optimizer, owner: object, callback: Callable[[object], bool], release: Callable[[], None]
) -> None:
    """Call `callback` whenever the optimizer has made slots, until it returns False; then call `release`."""
    unhook(optimizer)
    method = _creating_method(optimizer)
    original = getattr(optimizer, method)
    fields: Native = vars(optimizer)
    replaced = fields.get(method)
    count = [-1]

    def undo() -> None:
        del fields[method], fields[_HOOKS]
        if replaced:
            fields[method] = replaced
        release()

    def hooked(*args: object, **kwargs: object) -> object:
        result = original(*args, **kwargs)
        # Legacy optimizers come here at every step, mostly without making anything.
        made = sum(map(len, optimizer._slots.values())) if _keeps_slots_by_name(optimizer) else 0
        if made != count[0]:
            count[0] = made
            if not callback(optimizer) or not may_create_slots(optimizer):
                unhook(optimizer)
        return result

    fields.update({method: frameworks.of(optimizer).untraced(hooked), _HOOKS: (owner, undo)})


def unhook(optimizer: Optimizer, unless: object = None) -> None:
    """Undo `after_slot_creation`, unless its owner is this one."""
    owner, undo = vars(optimizer).get(_HOOKS, (unless, None))
    if undo and owner is not unless:
        undo()
