"""Telling weights from training state by name."""

import re
from collections.abc import Container

WEIGHT = "weight"
OPTIMIZER = "optimizer"
COUNTER = "counter"
AVERAGE = "average"
STATE = "state"  # metrics, random generators, dataset iterators
METADATA = "metadata"

EMA_SUFFIX = "/ExponentialMovingAverage"

_OPTIMIZERS = (
    "Adam|AdamW|Adamax|AdaMax|Nadam|Adagrad|AdagradDA|Adadelta|Adafactor|Momentum|RMSProp|RMSprop|Ftrl|SGD|"
    "ProximalAdagrad|LAMB|LARS|Lion|AccumGrad"
)
_SLOT = re.compile(rf"/({_OPTIMIZERS}|adam_[mv]|[A-Za-z]*Optimizer)(_\d+)?$")
_OPTIMIZER_SCOPE = re.compile(
    rf"((training(_\d+)?/)?({_OPTIMIZERS})(_\d+)?|opt|optim|(\w+_)?optimizers?(_\w+)?|"
    r"(lr_)?schedulers?(_\w+)?|(amp_|grad_|loss_)?scaler)/"
)
_STATE_SCOPE = re.compile(r"(EMA|metrics|callbacks|loops|hyper_parameters|\w*rng(_states?)?)/|\w*rng_states?$")
_OPTIMIZER_SCALAR = re.compile(r"(beta[12]_power|learning_rate|lr|(current_)?loss_scale|good_steps)(_\d+)?")
_COUNTER = re.compile(
    r"global_step\w*|(global_|train_|current_)?(steps?|epochs?|iter|iterations?)(_\d+)?|"
    r"save_counter|num_batches_tracked"
)
_AVERAGE_SCOPE = re.compile(r"(ema|ema_model|model_ema|state_dict_ema|ema_state_dict)/(module\.)?")


def bare(name: str) -> str:
    return name[:-2] if name.endswith(":0") else name


def role_by_name(name: str, shape: tuple | None) -> str:
    name = bare(name)
    leaf = name.rpartition("/")[2].rpartition(".")[2].lstrip("_")
    if shape in ((), (1,)):
        if _COUNTER.fullmatch(leaf):
            return COUNTER
        if _OPTIMIZER_SCALAR.fullmatch(leaf):
            return OPTIMIZER
    if _SLOT.search(name) or _OPTIMIZER_SCOPE.match(name):
        return OPTIMIZER
    if leaf in ("seed_generator_state", "state_var") or _STATE_SCOPE.match(name):
        return STATE
    return WEIGHT


def optimizer_named_in(slot_name: str) -> str:
    """The kind of optimizer that made a slot, in lower case, if it kept its default name."""
    parts = (re.sub(r"_\d+$|_", "", part).lower() for part in slot_name.split("/"))
    return next((part for part in parts if part in _OPTIMIZERS.lower().split("|")), "")


def averaged_name(name: str, names: Container[str]) -> str | None:
    """Which of `names` this is the moving average of.

    An average of something that is no variable, as in hand-made batch norm, is itself a weight.
    """
    if name.endswith(EMA_SUFFIX):
        # Inside a variable scope TensorFlow repeats the scope: a/a/w/ExponentialMovingAverage.
        parts = name.removesuffix(EMA_SUFFIX).split("/")
        candidates = ["/".join(parts[start:]) for start in range(len(parts))]
    elif scope := _AVERAGE_SCOPE.match(name):
        rest = name[scope.end() :]
        homes = ("state_dict/", "model/", "model_state_dict/", "")
        candidates = [home + inner + rest for home in homes for inner in ("", "module.")]
    else:
        return None
    return next((candidate for candidate in candidates if candidate in names), None)
