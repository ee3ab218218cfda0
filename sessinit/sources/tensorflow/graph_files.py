"""Where a checkpoint or a SavedModel keeps its graph."""

import re

from sessinit.sources import files

SAVED_MODEL = "saved_model.pb"


def beside(prefix: str) -> str:
    """The file that would hold the graph of the checkpoint at this prefix."""
    folder, name = files.split(prefix)
    outer, inner = files.split(folder)
    if name == inner == "variables":
        return files.join(outer, SAVED_MODEL)
    return re.sub(r"-[0-9?]{5}-of-[0-9]{5}$", "", prefix) + ".meta"


def find(prefix: str) -> str:
    """That file, if it is there."""
    return path if files.is_available(path := beside(prefix)) else ""
