"""Finding the few of many patterns that could match a name, by the text that each must contain."""

import re
from collections import Counter
from collections.abc import Sequence

_KEY_LENGTH = 6
_WORTH_AN_INDEX = 12
_REGEX_TOKEN = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]])*\]|\{[^}]*\}|.", re.DOTALL)


class Index:
    """`required[i]` are pieces of text that pattern i cannot match without."""

    def __init__(self, required: Sequence[list[str]]) -> None:
        pieces = [_pieces(texts) if len(required) >= _WORTH_AN_INDEX else [] for texts in required]
        uses = Counter(piece for own in pieces for piece in own)
        self._always = [number for number, own in enumerate(pieces) if not own]
        self._by_piece: dict[str, list[int]] = {}
        for number, own in enumerate(pieces):
            if own:
                rarest = min(own, key=lambda piece: (uses[piece], -len(piece)))
                self._by_piece.setdefault(rarest, []).append(number)
        self._lengths = set(map(len, self._by_piece))

    def candidates(self, name: str) -> list[int]:
        """In ascending order."""
        if not self._by_piece:
            return self._always
        found = set(self._always)
        for length in self._lengths:
            for start in range(len(name) - length + 1):
                found.update(self._by_piece.get(name[start : start + length], ()))
        return sorted(found)


def _pieces(texts: list[str]) -> list[str]:
    starts = ((text, start) for text in texts if text for start in range(max(1, len(text) - _KEY_LENGTH + 1)))
    return [text[start : start + _KEY_LENGTH] for text, start in starts]


def in_glob(pattern: str) -> list[str]:
    return re.split(r"[*?]", pattern.partition("[")[0])


def in_regex(pattern: re.Pattern[str]) -> list[str]:
    """The plain text outside groups. None if the expression is of a kind that this cannot judge."""
    if pattern.flags & (re.IGNORECASE | re.VERBOSE) or re.search(r"\\[0-9xuUN]|\(\?#", pattern.pattern):
        return []
    texts, depth = [""], 0
    for token in _REGEX_TOKEN.findall(pattern.pattern):
        depth += {"(": 1, ")": -1}.get(token, 0)
        if token == "|" and not depth:
            return []
        if token[0] in "*?{":
            texts[-1] = texts[-1][:-1]
        escaped = token[0] == "\\" and not token[-1].isalnum()
        if not depth and (escaped or (len(token) == 1 and token not in ".^$*+?{}()|")):
            texts[-1] += token[-1]
        else:
            texts.append("")
    return texts
