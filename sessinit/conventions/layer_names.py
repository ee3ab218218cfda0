"""Keras's automatic layer names, such as `dense_3`, which say a layer's class and creation order and nothing else.

The counter differs from process to process, so names are compared without it, or by its rank among its like.
"""

import functools
import re
from collections.abc import Callable, Container, Iterable, Mapping

Path = tuple[str, ...]  # the parts of a name

_NUMBERED = re.compile(r"(.*?)(?:_([0-9]{1,9}))?", re.DOTALL)
_BUILT_IN = re.compile(
    r"(forward|backward)?(functional|sequential|dense|einsumdense|embedding|(separable|depthwise)?conv[123]d"
    r"(transpose)?|(batch|layer|group|rms|spectral)?normalization|(lstm|gru|simplernn|convlstm[123]d)(cell)?|rnn|"
    r"stackedrnncells|bidirectional|timedistributed|prelu|(multihead|groupedquery|additive)?attention|"
    r"locallyconnected[12]d|container)"
)
# What earlier generations of Keras called today's classes.
_FORMER = {
    "model": "functional",
    "deconvolution2d": "conv2dtranspose",
    "timedistributeddense": "timedistributed",
    "separableconvolution2d": "separableconv2d",
    **{f"{atrous}convolution{rank}d": f"conv{rank}d" for atrous in ("", "atrous") for rank in (1, 2, 3)},
    **{f"{way}cudnn{cell}": way + cell for way in ("", "forward", "backward") for cell in ("gru", "lstm")},
}


def split_counter(name: str) -> tuple[str, int]:
    match = _NUMBERED.fullmatch(name)
    assert match
    return match[1], int(match[2] or 0)


@functools.lru_cache(maxsize=4096)
def kind_of(class_or_stem: str) -> str:
    """One spelling for a class name and its snake-cased form, in every Keras generation."""
    kind = class_or_stem.replace("_", "").lower()
    return _FORMER.get(kind, kind)


def family_of(kind: str) -> str:
    """A Sequential may be written again as a Functional model and stay the same network."""
    return "functional" if kind == "sequential" else kind


def automatic_kind(name: str, kinds: Container[str] = ()) -> str:
    """The kind of layer that Keras would give this name, or "" for a name that somebody chose."""
    stem = split_counter(name)[0]
    kind = kind_of(stem)
    return kind if stem.islower() and (kind in kinds or _BUILT_IN.fullmatch(kind)) else ""


def without_counters(parts: Iterable[str], kinds: Container[str] = ()) -> Path:
    """The parts of a name as any process would have them: each automatic one is replaced by its kind."""
    return tuple(automatic_kind(part, kinds) or part for part in parts)


def has_counters(parts: Iterable[str], kinds: Container[str]) -> bool:
    return any(automatic_kind(part, kinds) for part in parts)


def has_a_chosen_name(parts: Iterable[str]) -> bool:
    """Whether any part says more than a position, as a counter or an index does."""
    return any(not automatic_kind(part) and not part.isdecimal() for part in parts)


def ranks(kind_by_scope: Mapping[Path, str], order: Callable[[Path], tuple]) -> dict[Path, tuple[int, int]]:
    """For each automatically named scope: its place among those of its kind beside it, from 1, and their number."""
    series: dict[tuple[Path, str], list[Path]] = {}
    for scope in sorted(kind_by_scope, key=order):
        series.setdefault((scope[:-1], kind_by_scope[scope]), []).append(scope)
    return {scope: (rank, len(alike)) for alike in series.values() for rank, scope in enumerate(alike, 1)}
