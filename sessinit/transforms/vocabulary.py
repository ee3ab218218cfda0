"""Moving rows from one vocabulary's order to another's."""

import os
from collections import Counter
from collections.abc import Iterable

from sessinit.core import limits
from sessinit.core.conversions import Conversion
from sessinit.core.entries import Shape
from sessinit.core.errors import file_error, require, some
from sessinit.core.text import decode_text
from sessinit.sources import files
from sessinit.transforms.steps import BuiltIn, Step
from sessinit.transforms.surgery import RemapRows

Vocabulary = files.PathLike | Iterable[object]


def remap_vocabulary(
    old: Vocabulary, new: Vocabulary, axis: int = 0, *, num_oov_buckets: int = 0, old_num_oov_buckets: int | None = None
) -> Step:
    """Give each token of `new` the row that it had in `old`. New tokens keep their initial values.

    Args:
        old: The stored vocabulary: a list of tokens, or the path of a text file with one token on each line.
        new: The model's vocabulary, in either form.
        axis: The axis that counts tokens.
        num_oov_buckets: How many rows for unknown tokens follow the model's vocabulary. They keep their initial
            values, as in TensorFlow's warm_start.
        old_num_oov_buckets: How many follow the stored vocabulary. By default as many, or none.

    >>> step = transforms.remap_vocabulary(["a", "b", "c"], ["c", "a"])
    >>> _ = SmartInit({"fc/bias": [1.0, 2.0, 3.0]}, transform={"fc/bias": step}).init(model)
    >>> model.get_weights()[1].tolist()
    [3.0, 1.0]
    """
    before, after = _tokens(old, "the old vocabulary"), _tokens(new, "the new vocabulary")
    position = {token: row for row, token in enumerate(before)}
    remap = RemapRows(axis, (*(position.get(token, -1) for token in after), *[-1] * num_oov_buckets))
    shared = any(row >= 0 for row in remap.rows)
    require(shared, "The two vocabularies share no token. Check that each has one token on a line.")
    buckets = (0, num_oov_buckets) if old_num_oov_buckets is None else (old_num_oov_buckets,)
    return BuiltIn(remap.describe(), _checked, remap, (len(before), len(after)), buckets)


def _checked(remap: RemapRows, tokens: tuple[int, int], old_buckets: Shape, shape: Shape, target: Shape) -> Conversion:
    stored, wanted = shape[remap.axis], target[remap.axis]
    way_out = "count rows for unknown tokens with"
    require(
        stored - tokens[0] in old_buckets,
        f"the old vocabulary has {tokens[0]:,} tokens for {stored:,} rows; {way_out} old_num_oov_buckets",
    )
    require(
        wanted == len(remap.rows),
        f"the new vocabulary has {tokens[1]:,} tokens for {wanted:,} rows; {way_out} num_oov_buckets",
    )
    return remap


def _tokens(given: Vocabulary, name: str) -> list[object]:
    tokens: list[object]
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
        tokens = [token.decode(errors="surrogateescape") if isinstance(token, bytes) else token for token in given]
    if repeated := [repr(token) for token, count in Counter(tokens).items() if count > 1]:
        raise file_error(name, f"has duplicate tokens: {some(repeated)}", "Each row needs a token of its own.")
    return tokens
