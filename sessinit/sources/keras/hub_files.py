"""What KerasHub writes beside Keras's own files: a task's preset folder, and .lora.h5."""

import re
from collections.abc import Callable

from sessinit.conventions.writers import BACKBONE
from sessinit.core import roles
from sessinit.core.errors import damaged
from sessinit.core.stored import Saved, SavedAdapter
from sessinit.sources.source import Source

TASK_FILE = "task.weights.h5"
_RANK = "lora/vars/rank"
_FIRST_FACTOR = re.compile(r"lora/([0-9]{1,9})/vars/lora_kernel_a")


def is_lora(source: Source) -> bool:
    return _RANK in source.entries


def describe_lora(source: Source) -> None:
    """A backbone's factors, each under the number of its layer. KerasHub's alpha is always the rank."""
    source.tree = Saved()  # its names say nothing of the model
    source.entries[_RANK].role = roles.METADATA
    for name, a in source.entries.items():
        if found := _FIRST_FACTOR.fullmatch(name):
            b = source.entries.get(name[:-1] + "b")
            if b is None or len(b.shape) != 2:
                raise damaged(source.path, f"'{name}' lacks its second factor")
            source.adapters.append(SavedAdapter(int(found[1]), a, b))


def add_task(source: Source, path: str, read: Callable[[Source, str], None]) -> None:
    """Put the backbone that `source` holds into its task, whose file has all the other layers."""
    task = Source(path, source.format)
    source.cleanup.enter_context(task)
    read(task, path)
    source.files += task.files
    if not source.tree or not task.tree:
        raise damaged(path, "it or the backbone's file beside it holds no Keras model")
    for entry in source.entries.values():
        entry.label = f"{BACKBONE}/{entry.label}"
    for name, entry in task.entries.items():
        entry.name = f"task/{name}"
        source.entries[entry.name], source.tensors[entry.name] = entry, task.tensors[name]
    task.tree.children[BACKBONE], source.tree = source.tree, task.tree
