"""How far a run had come when it saved."""

import contextlib
import re
from typing import NamedTuple

from sessinit.core import dtypes, roles
from sessinit.core.errors import SessInitError
from sessinit.core.slots import INNER_OPTIMIZER
from sessinit.core.stored import Entry, SavedOptimizer
from sessinit.core.warnings import Warn, WarningText
from sessinit.resuming.names import Name
from sessinit.sources.source import Source

_STEP = re.compile(r"(.*/)?(_?iterations|iter)|(global_|train_)?step")
_SAVE_COUNTER = re.compile(r".*-[0-9]+")


def step_in(source: Source) -> int | None:
    """The optimizer's step, or else a counter of steps."""
    counters = [e for e in source.entries.values() if e.role != roles.WEIGHT and _STEP.fullmatch(e.label)]
    found = [entry for entry in (*_first_variables(source), *counters) if _is_count(entry)]
    with contextlib.suppress(SessInitError):  # the check of the whole file will name the damage
        return max((int(source.value_of(entry)) for entry in found), default=None)
    return None


def _first_variables(source: Source) -> list[Entry]:
    nodes = [node for _, node in source.tree.descend()] if source.tree else []
    return [
        node.loose[0]
        for node in nodes
        if isinstance(node, SavedOptimizer) and node.loose and INNER_OPTIMIZER not in node.children and not node.listed
    ]


def _is_count(entry: Entry) -> bool:
    return entry.shape == () and dtypes.kind(entry.dtype) == "int"


class Position(NamedTuple):
    """Where a save stands in its run."""

    name: Name
    step: int | None
    is_checkpoint: bool

    def _named_epoch(self) -> int | None:
        name = self.name
        if name.epoch is not None or name.names_a_step or len(name.counts) != 1:
            return name.epoch
        counts_saves = self.is_checkpoint and _SAVE_COUNTER.fullmatch(name.text) and self.step
        return None if counts_saves or name.counts[0] == self.step else name.counts[0]

    def next_epoch(self, steps_per_epoch: int | None, skips_steps: bool) -> tuple[int, WarningText | None]:
        """The number of finished epochs, and a warning if there is one. Under a loss scale some steps do not count."""
        named, step = self._named_epoch(), self.step
        if not step or not steps_per_epoch:
            if named is None and len(self.name.counts) == 1 and self.name.counts[0] != step:
                named = None if self.name.names_a_step else self.name.counts[0]
            return (0, Warn.EPOCH_UNKNOWN(name=self.name.text)) if named is None else (named, None)
        finished, rest = divmod(step, steps_per_epoch)
        if skips_steps:
            return finished + bool(rest) if named is None else named, None
        # The name wins where the run had another number of steps in each epoch.
        if named and step % named == 0 and not (rest and finished == named - 1):
            return named, None
        return finished, Warn.EPOCH_REPEATED(name=self.name.text, steps=rest, epoch=finished + 1) if rest else None
