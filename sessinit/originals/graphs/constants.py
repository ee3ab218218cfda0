"""Constants that stand beside variables. The file's listing lacks them, so a mapping that took one would not replay."""

from collections.abc import Collection

import numpy as np

from sessinit.core.stored import Entry
from sessinit.originals.graphs.dataflow import size_of
from sessinit.originals.graphs.graph import Op, Run
from sessinit.sources import registry
from sessinit.sources.source import Source
from sessinit.transforms.torch_values import reshaped


def avoid_unlisted(run: Run, source: Source, listed: Collection[str]) -> None:
    """Take such constants out of the run's parameters, where that loses nothing."""
    neutral = _neutral_numbers(run)
    used = {entry for value in run.stored.values() for entry in value.entries}
    for tensor, value in list(run.stored.items()):
        if not isinstance(value, Entry) or value.name in listed:
            continue
        array = source.read(value.name)
        if tensor in neutral and (array == neutral[tensor]).all():
            del run.stored[tensor]
            run.arrays[tensor] = array
        elif (variable := _copied_variable(array, source)) and variable not in used:
            run.stored[tensor] = reshaped(variable, array.shape)


def _neutral_numbers(run: Run) -> dict[str, int]:
    """A fused batch norm that has no scale is given ones for it, and one that has no offset zeros."""
    origins: dict[str, str] = {}
    neutral: dict[str, int] = {}
    for node in run.nodes:
        inputs = [origins.get(tensor, tensor) for tensor in node.inputs]
        if node.op is Op.IDENTITY:
            origins.update(zip(node.outputs, inputs, strict=False))
        elif node.op is Op.NORM and node.settings.get("norm") == "batch":
            neutral.update(zip(inputs[1:], (1, 0), strict=False))
    return neutral


def _copied_variable(array: np.ndarray, source: Source) -> Entry | None:
    """Keras's Normalization computes with copies of its variables. Zeros and ones could be equal by chance."""
    if source.format != registry.SAVED_MODEL or np.isin(array, (0, 1)).all():
        return None
    alike = (entry for entry in source.weights() if entry.shape and size_of(entry) == array.size)
    equal = [entry for entry in alike if np.array_equal(source.read(entry.name).ravel(), array.ravel())]
    return equal[0] if len(equal) == 1 else None
