"""How far a run had come when it saved."""

import re

from sessinit.conventions.slots import INNER_OPTIMIZER
from sessinit.core import dtypes, roles
from sessinit.core.entries import Entry
from sessinit.core.errors import SessInitError
from sessinit.core.stored import SavedOptimizer
from sessinit.resuming import soundness
from sessinit.sources.save_names import SaveName
from sessinit.sources.source import Source

_STEP = re.compile(r"(.*/)?(_?iterations|iter)|(global_|train_)?step")
_SAVE_COUNTER = re.compile(r".*-[0-9]+")


def step_in(source: Source) -> int | None:
    """The optimizer's step, or else a counter of steps."""
    counters = [e for e in source.entries.values() if e.role != roles.WEIGHT and _STEP.fullmatch(e.label)]
    found = [entry for entry in (*_first_variables(source), *counters) if _is_count(entry)]
    try:
        return max((int(source.value_of(entry)) for entry in found), default=None)
    except SessInitError as error:
        soundness.require_damage(error)
        return None  # the check of the whole file will name the damage


def _first_variables(source: Source) -> list[Entry]:
    nodes = [node for _, node in source.tree.descend()] if source.tree else []
    return [
        node.loose[0]
        for node in nodes
        if isinstance(node, SavedOptimizer) and node.loose and INNER_OPTIMIZER not in node.children and not node.listed
    ]


def _is_count(entry: Entry) -> bool:
    return entry.shape == () and dtypes.kind(entry.dtype) == "int"


def epoch_in(name: SaveName, step: int | None, is_checkpoint: bool) -> int | None:
    """The epoch that a name states. A lone number is one, unless it may count steps or saves."""
    if name.epoch is not None or name.names_a_step or len(name.counts) != 1:
        return name.epoch
    counts_saves = is_checkpoint and _SAVE_COUNTER.fullmatch(name.text)
    return None if counts_saves or (step and name.counts[0] >= step) else name.counts[0]
