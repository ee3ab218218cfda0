"""Every warning that sessinit gives.

A warning may only tell of a result that the user asked for. Anything else is done right, or refused before a variable
changes. Lists of warnings hold `WarningText`, which only this table makes, so a new warning has to be added here.
"""

from enum import Enum
from typing import NewType

from sessinit.core.urls import redacted

WarningText = NewType("WarningText", str)


class Warn(Enum):
    """Call a row with its fields to get its text."""

    def __call__(self, **fields: object) -> WarningText:
        return WarningText(redacted(self.value.format(**fields)))

    # The user's option or strategy asked for it.
    SKIPPED = "Skipped {what}"
    FITTED = "Had to {step}: {names}"
    IDLE_NAME = "The ignore list names '{name}', which neither the source nor the model has."
    MISMATCH = "In the {exists} but not in the {nonexists}: {names}"
    ALREADY_TRAINED = "Not loading: this model has already trained for {steps} steps. init(model) loads anyway."
    OVERRIDDEN = "{path} sets nothing: later sources have a value for each of its variables."
    IN_SOURCE = "{path}: {warning}"

    # A partial load: the source lacks something, which stays as the model has it.
    NO_ASSETS = (
        "The source does not hold the vocabulary or other assets of {layers}, as a .keras file would. "
        "Adapt or set them as they were, or the weights will not mean the same."
    )
    STATE_ABSENT = "{path} has no value for {names}, so that starts afresh."
    OTHER_OPTIMIZER = "The optimizer was saved as '{then}' and is now '{now}', so it starts afresh."
    SLOTS_MISFIT = (
        "The optimizer's slots do not fit: {saved:,} were saved, and it has {live:,} of other shapes or in another "
        "order, so they start afresh. To resume them, compile the model as it was saved, with the same layers "
        "trainable."
    )
    SLOTS_MOVED = (
        "The optimizer's slots are stored in the order of layers that have moved, so they start afresh. "
        "To resume them, compile the model as it was saved."
    )
    NO_OBJECT_GRAPH = (
        "{path} has weights as optimizer/_trainable_variables/N, and only the entry {key} says whose they are. "
        "Keep that entry, or use average() to combine checkpoints."
    )
    STALE = (
        "The initialisers of {names} read other variables, but they keep their old values from before "
        "the load. Run those initialisers again to make them follow."
    )
    UNINITIALISED = "These have no value yet: {names}. Run their initialisers, and not the global one."

    # The user asked for a run's newest save, and this says which that is and where it stands.
    STEP_GONE = "{state} names {named}, which is gone; took {taken}, the newest that is there."
    PASSED_OVER = "Passed over {name}: {cause}"
    NO_SAVE = "{names} in {folder} is not taken for a save. pattern= can name it."
    LATER_STEP = "{taken} holds a later step than {other}, so it counts as newer."
    RESTART_REFUSED = "This job can train, but a restart of it will be refused: {cause}. {way_out}"
    EPOCH_REPEATED = "{name} may be from the middle of epoch {epoch}, which starts again. run.fit goes on at the batch."

    # What a written file holds.
    NOT_HELD = "The model never held {names}, so they are not in {path}."
    NO_PLACE = "The source has no place for {names}, so they are not in {path}."
    NOT_WRITTEN = "Tables and iterators are not written: {names}."
    SAME_FUNCTION = "Each of {names} {why}. The function is the same."
    ABSORBED = "The source has no {names}, so each went into the next batch norm's mean. The function is the same."
    WIDER = "{names} keep the model's dtype, since the source's would round them."
    NO_STRUCTURE = "The model's structure is not written, so the new file is matched by name alone."
    FLIPPED = "The kernels were flipped, because Theano convolves where TensorFlow correlates."

    # These rest on an assumption that sessinit does not check. docs/limits.md lists them.
    SLOTS_IN_ORDER = (
        "The slots {names} were paired in order, because their variables share names and shapes. That is right if "
        "the optimizer gets its variables in the same order as before. Distinct names remove the doubt."
    )
