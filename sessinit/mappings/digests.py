"""Knowing a ported model's tensors by their values, in a file that has other names for them."""

from collections import Counter

import numpy as np

from sessinit.core import dtypes
from sessinit.core.stored import Entry
from sessinit.mappings.mapping import WeightMapping
from sessinit.sources.source import Source
from sessinit.sources.spans import crc32c


def digest(array: np.ndarray) -> int:
    """The same for a value in a narrow type and in the float32 that a library widens it to."""
    return crc32c(dtypes.as_bytes(np.ascontiguousarray(array, "<f4")))


def names_by_value(source: Source, mapping: WeightMapping) -> dict[str, str]:
    """The mapping's name for each stored name. Values that occur twice on either side are left out."""
    known = [((e.shape, crc), e) for section in mapping.sections for e, crc in section.digests.items()]
    shapes = {entry.shape for _, entry in known}
    alike = (e for e in source.entries.values() if e.shape in shapes and dtypes.kind(e.dtype) == "float")
    stored = [((entry.shape, digest(source.value_of(entry))), entry) for entry in alike]
    theirs, ours = _unique(known), _unique(stored)
    return {ours[key].label: theirs[key].label for key in ours.keys() & theirs.keys()}


def _unique(keyed: list[tuple[tuple[tuple[int, ...], int], Entry]]) -> dict[object, Entry]:
    counts = Counter(key for key, _ in keyed)
    return {key: entry for key, entry in keyed if counts[key] == 1}
