"""Telling weights from training state where there is no structure to go by, only names.

A name alone is a guess: a model may well have a part called `opt` or `scaler`. So each guess needs support.
"""

import re
from collections.abc import Container, Iterable
from typing import NamedTuple

from sessinit.core.roles import AVERAGE, COUNTER, OPTIMIZER, STATE, WEIGHT, bare

_SHADOW = re.compile(r"/ExponentialMovingAverage(_\d+)?$")  # a second average of the same weight gets a number

_OPTIMIZERS = (
    "Adam|AdamW|Adamax|AdaMax|Nadam|Adagrad|AdagradDA|Adadelta|Adafactor|Momentum|RMSProp|RMSprop|Ftrl|SGD|"
    "ProximalAdagrad|LAMB|LARS|Lion|AccumGrad"
)
_SLOT = re.compile(rf"/({_OPTIMIZERS}|adam_[mv]|[A-Za-z]*Optimizer)(_\d+)?$")
_OPTIMIZER_SCOPE = re.compile(
    rf"((training(_\d+)?/)?({_OPTIMIZERS})(_\d+)?|opt|optim|opt_state|(\w+_)?optimizers?(_\w+)?|"
    r"(lr_)?schedulers?(_\w+)?|(amp_|grad_|loss_)?scaler)/"
)
# What only an optimizer, a schedule or a loss scaler keeps.
_OPTIMIZER_PART = re.compile(
    r"_?(beta_?[12](_power)?|learning_rate|lr|(current_)?loss_scale|good_steps|iter|iterations?|step|step_count|"
    r"count|last_epoch|growth_\w+|exp_avg(_sq)?|momentum_buffer|square_avg|momentums|velocities|param_groups)"
)
_STATE_SCOPE = re.compile(r"(EMA|metrics|callbacks|loops|hyper_parameters)/")
_STATE_LEAF = re.compile(r"seed_generator_state|state_var")
_RANDOM_STATE = re.compile(r"\w*rng(_states?)?/|\w*rng_states?$")
_OPTIMIZER_SCALAR = re.compile(r"(beta[12]_power|learning_rate|(current_)?loss_scale|good_steps)(_\d+)?")
_COUNTER = re.compile(r"(global_|train_|current_)?(steps?|epochs?|iter|iterations?)(_\d+)?")
_ACCUMULATION_COUNTER = re.compile(r"(^|/)AccumGrad(_\d+)?/counter$")  # tensorpack's
_KNOWN_COUNTER = re.compile(r"global_step\w*|save_counter|num_batches_tracked")
_AVERAGE_SCOPE = re.compile(
    r"(ema|(model|state_dict|params|net|generator)_ema|ema_(model|state_dict|params|net|model_state_dict))"
    r"(/|\.)(module\.|ema_model\.)?"
)
_HOMES = ("state_dict/", "model/", "model_state_dict/", "params/", "net/", "generator/", "model.", "")


class Named(NamedTuple):
    name: str
    shape: tuple[int | None, ...] | None
    dtype: str


def role_by_leaf(name: str, shape: tuple[int | None, ...] | None, dtype: str) -> str:
    """The role that a name's last part shows, where the shape and dtype bear it out."""
    leaf = name.rpartition("/")[2].rpartition(".")[2].lstrip("_")
    if _STATE_LEAF.fullmatch(leaf) and "int" in dtype:
        return STATE
    if shape not in ((), (1,)):
        return WEIGHT
    if _ACCUMULATION_COUNTER.search(name):
        return OPTIMIZER
    unscoped = leaf == name
    if _KNOWN_COUNTER.fullmatch(leaf) or (_COUNTER.fullmatch(leaf) and (unscoped or "int" in dtype)):
        return COUNTER
    return OPTIMIZER if _OPTIMIZER_SCALAR.fullmatch(leaf) or name == "lr" else WEIGHT


def names_training_state(pattern: str) -> bool:
    """Whether a name or a glob is plainly meant for training state, which a source may well lack."""
    parts = [part.strip("_") for part in re.split(r"[/.*?]", bare(pattern)) if part]
    if not parts:
        return False
    scopes = (_OPTIMIZER_SCOPE, _STATE_SCOPE, _RANDOM_STATE, _AVERAGE_SCOPE)
    leaves = (_OPTIMIZER_SCALAR, _COUNTER, _KNOWN_COUNTER, _OPTIMIZER_PART, _STATE_LEAF)
    is_slot = any(_SLOT.match("/" + part) or _SHADOW.match("/" + part) or part == "OPTIMIZER_SLOT" for part in parts)
    return is_slot or any(s.match(parts[0] + "/") for s in scopes) or any(leaf.fullmatch(parts[-1]) for leaf in leaves)


def roles_by_name(items: Iterable[Named]) -> dict[str, str]:
    """The role of each name that is no weight."""
    listed = list(items)
    names = {item.name for item in listed}
    scopes = [(item, _OPTIMIZER_SCOPE.match(item.name)) for item in listed]
    proven = {scope[0] for item, scope in scopes if scope and _is_optimizers(item.name[scope.end() :], names)}
    # An optimizer of Keras 2 may have any name, in any scope. It always keeps these two.
    homes = tuple(n.removesuffix("iter") for n in names if n.endswith("/iter") and n[:-4] + "decay" in names)
    found = ((item.name, _role(item, names, homes, bool(scope and scope[0] in proven))) for item, scope in scopes)
    return {name: role for name, role in found if role != WEIGHT}


def _role(item: Named, names: Container[str], homes: tuple[str, ...], in_optimizer_scope: bool) -> str:
    if averaged_name(item.name, names):
        return AVERAGE
    if (role := role_by_leaf(*item)) != WEIGHT:
        return role
    is_kept = any(item.name.startswith(home) and _is_kept_in(home, item, names) for home in homes)
    if is_kept or in_optimizer_scope or _is_slot(item.name, names):
        return OPTIMIZER
    return STATE if _is_state(item) else WEIGHT


def _is_optimizers(rest: str, names: Container[str]) -> bool:
    """Whether a name within a scope is an optimizer's own word, or names a weight that stands outside."""
    parts = rest.split("/")
    if _OPTIMIZER_PART.fullmatch(parts[-1]) or any(map(_OPTIMIZER_PART.fullmatch, parts[:1])):
        return True
    # The slot's own name stands before or after the weight's: m/fc/kernel, fc/kernel/m, fc_kernel_momentum.
    return "/".join(parts[1:]) in names or "/".join(parts[:-1]) in names or rest.endswith(("_momentum", "_velocity"))


def _is_kept_in(home: str, item: Named, names: Container[str]) -> bool:
    rest = item.name.removeprefix(home)
    return (item.shape == () and "/" not in rest) or rest.rpartition("/")[0] in names


def _is_slot(name: str, names: Container[str]) -> bool:
    slot = _SLOT.search(name)
    return bool(slot and _without_scopes(name[: slot.start()], names))


def _is_state(item: Named) -> bool:
    if _RANDOM_STATE.match(item.name):
        return not item.dtype.startswith(("float", "bfloat")) or item.shape == ()
    return item.shape in ((), (1,)) and bool(_STATE_SCOPE.match(item.name))


def _without_scopes(name: str, names: Container[str]) -> str | None:
    """Inside a variable scope TensorFlow repeats the scope for a slot or an average: a/a/w/Adam."""
    parts = name.split("/")
    return next((rest for start in range(len(parts)) if (rest := "/".join(parts[start:])) in names), None)


def optimizer_named_in(slot_name: str) -> str:
    """The kind of optimizer that a class or a slot is named after, in lower case, or ""."""
    parts = (re.sub(r"_\d+$|_|Optimizer$", "", part).lower() for part in slot_name.split("/"))
    parts = ("sgd" if part == "gradientdescent" else part for part in parts)
    return next((part for part in parts if part in _OPTIMIZERS.lower().split("|")), "")


def shadowed(name: str) -> str:
    """What a shadow of TensorFlow's ExponentialMovingAverage is named after, or "" for any other name."""
    suffix = _SHADOW.search(name)
    return name[: suffix.start()] if suffix else ""


def averaged_name(name: str, names: Container[str]) -> str | None:
    """Which of `names` this is the moving average of.

    An average of something that is no variable, as in hand-made batch norm, is itself a weight.
    """
    if weight := shadowed(name):
        return _without_scopes(weight, names)
    if "ema" not in name:
        return None
    for outer in ("", "state_dict/"):
        if name.startswith(outer) and (scope := _AVERAGE_SCOPE.match(name, len(outer))):
            homes = (outer + home + inner for home in _HOMES for inner in ("", "module."))
            return next((home + name[scope.end() :] for home in homes if home + name[scope.end() :] in names), None)
    return None


def mentions_an_average(name: str) -> bool:
    return bool(re.search(r"(?i)(?<![a-z])(ema|shadow_params|swa)(?![a-z])", name))
