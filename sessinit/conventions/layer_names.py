"""Keras's automatic layer names, which say a layer's class and creation order and nothing else."""

import functools
import re
from collections.abc import Container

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
