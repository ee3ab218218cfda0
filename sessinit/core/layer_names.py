"""Keras's automatic layer names, which say a layer's class and creation order and nothing else."""

import functools
import re

_NUMBERED = re.compile(r"(.*?)(?:_([0-9]{1,9}))?", re.DOTALL)
_BUILT_IN = re.compile(
    r"(forward|backward)?(model|dense|einsumdense|embedding|(separable|depthwise)?conv(olution)?[123]d(transpose)?|"
    r"(batch|layer|group|rms|spectral)?normalization|(lstm|gru|simplernn|convlstm[123]d)(cell)?|rnn|"
    r"stackedrnncells|bidirectional|timedistributed|prelu|(multihead|groupedquery|additive)?attention|"
    r"locallyconnected[12]d|container)"
)


def split_counter(name: str) -> tuple[str, int]:
    match = _NUMBERED.fullmatch(name)
    assert match
    return match[1], int(match[2] or 0)


@functools.lru_cache(maxsize=4096)
def kind_of(class_or_stem: str) -> str:
    """One spelling for a class name and its snake-cased form, in every Keras generation."""
    kind = class_or_stem.replace("_", "").lower()
    return "model" if kind in ("functional", "sequential") else kind


def automatic_kind(name: str, kinds: frozenset[str] | set[str] | tuple[str, ...] = ()) -> str:
    """The kind of layer that Keras would give this name, or "" for a name that somebody chose."""
    stem = split_counter(name)[0]
    kind = kind_of(stem)
    return kind if stem.islower() and (kind in kinds or _BUILT_IN.fullmatch(kind)) else ""
