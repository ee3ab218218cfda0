"""Plain pickles of arrays, through the reader that runs nothing."""

import re

from sessinit.core.errors import file_error
from sessinit.sources.python import numpy_files
from sessinit.sources.source import Source
from sessinit.sources.spans import Span


def looks_like(head: bytes) -> bool:
    """Protocol 2 and later, or a dict or list in the two that Python 2 wrote by default."""
    return bool(re.match(rb"\x80[\x02-\x05]|\([dl]p[0-9]+\r?\n|[}\]]q[\0\1]", head))


def read(source: Source, path: str) -> None:
    file = source.open(path)
    numpy_files.add_pickled(source, "", Span(file, 0, file.size, "the pickle"), 0)
    if not any(entry.shape and not entry.untyped for entry in source.entries.values()):
        raise file_error(path, "is a plain pickle without arrays", "Pass the model's weights.")
    if "" in source.entries:
        raise file_error(path, "is a plain pickle of one array, without a name", "Pickle a dict of names and arrays.")
