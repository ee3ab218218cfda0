"""Moving rows from one vocabulary's order to another's."""

import os
from collections import Counter
from typing import Any

import numpy as np
import six

from sessinit.core import limits
from sessinit.core.errors import file_error, some
from sessinit.core.stored import Shape
from sessinit.core.text import decode_text
from sessinit.sources import files
from sessinit.transforms.steps import Current, Step, holding_both, require, with_axis


def remap_vocabulary(old: Any, new: Any, axis: int = 0) -> Step:
    """Give each token of `new` the row that it had in `old`. New tokens keep their initial values.

    Each vocabulary is a list of tokens, or the path of a text file with one token on each line.
    """
    before, after = _tokens(old, "the old vocabulary"), _tokens(new, "the new vocabulary")
    position = {token: row for row, token in enumerate(before)}
    kept = [row for row, token in enumerate(after) if token in position]
    rows = np.array([position[after[row]] for row in kept], int)
    require(bool(kept), "The two vocabularies share no token. Check that each has one token on a line.")

    def shape_of(shape: Shape, target: Shape) -> Shape:
        require(
            shape[axis] == len(before),
            f"the old vocabulary has {len(before):,} tokens for {shape[axis]:,} rows",
        )
        require(
            target[axis] == len(after),
            f"the new vocabulary has {len(after):,} tokens for {target[axis]:,} rows",
        )
        return with_axis(shape, axis, len(after))

    def remap(value: np.ndarray, _: Shape, current: Current) -> np.ndarray:
        out = holding_both(current(), value)
        for start in range(0, len(kept), 1024):
            block = slice(start, start + 1024)
            np.moveaxis(out, axis, 0)[kept[block]] = np.moveaxis(value, axis, 0)[rows[block]]
        return out

    return Step(f"remap by vocabulary ({len(kept):,} of {len(after):,} tokens kept)", shape_of, remap)


def _tokens(given: Any, name: str) -> list[Any]:
    if isinstance(given, (str, os.PathLike)):
        name = files.as_path(given)
        with files.File(name) as file:
            limits.require(name, "size in bytes", file.size, limits.HEADER_BYTES)
            try:
                text = decode_text(file.read(0, file.size))
            except UnicodeError as error:
                raise file_error(name, f"is not UTF-8 or UTF-16 text ({error})", "Save it as UTF-8.") from error
        # Only "\n" ends a line, since tokens may be spaces or Unicode separators. Blank lines are no tokens.
        tokens = [line for line in text.split("\n") if line]
    else:
        require(not isinstance(given, (dict, set)), f"Give {name} as a list in row order, or as a file.")
        tokens = [
            six.ensure_str(token, errors="surrogateescape") if isinstance(token, bytes) else token for token in given
        ]
    if repeated := [repr(token) for token, count in Counter(tokens).items() if count > 1]:
        raise file_error(name, f"has duplicate tokens: {some(repeated)}", "Each row needs a token of its own.")
    return tokens
