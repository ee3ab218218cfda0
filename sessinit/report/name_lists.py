"""Long lists of names as a few lines: `block{0..23}/attn/*`."""

import re
from collections import Counter
from collections.abc import Collection, Iterable

from sessinit.core.text import natural_key

_NUMBER = re.compile(r"(?<![0-9])(0|[1-9][0-9]{0,8})(?![0-9])")


def fold(names: Iterable[str], most: int = 8, among: Collection[str] = ()) -> list[tuple[str, int]]:
    """At most about `most` patterns, each with the number of names that it stands for.

    People paste them into `ignore`. So a star is only written where it covers no other name of those in `among`.
    """
    listed = list(names)
    if len(listed) <= most:
        return [(name, 1) for name in listed]
    depth = max(len(re.split(r"[/.]", name)) for name in listed)
    rows = _fold_numbers(dict.fromkeys(listed, 1))
    if len(rows) > most and among:
        others = set(among).difference(listed)
        taken = {name[: cut.end()] for name in others for cut in re.finditer(r"[/.]", name)}
        while len(rows) > most and depth > 1:
            depth -= 1
            rows = _fold_numbers(_cut(listed, depth, taken))
        if len(rows) > most:
            rows = min(rows, _fold_numbers(_by_ending(listed, others)), key=len)
    ordered = sorted(rows.items(), key=lambda row: natural_key(row[0]))
    if len(ordered) > most:
        return [*ordered[: most - 1], ("... and more", sum(count for _, count in ordered[most - 1 :]))]
    return ordered


def folded(names: Iterable[str], most: int = 8, among: Collection[str] = ()) -> str:
    return ", ".join(name for name, _ in fold(names, most, among))


def _cut(names: list[str], depth: int, taken: set[str]) -> dict[str, int]:
    """Star what lies below `depth` parts, or below the next scope that is not `taken`, where that merges names."""
    groups: dict[str, list[str]] = {}
    for name in names:
        scopes = [name[: cut.end()] for cut in re.finditer(r"[/.]", name)]
        free = (scope for scope in scopes[min(depth, len(scopes)) - 1 :] if scope not in taken)
        groups.setdefault(next((scope + "*" for scope in free), name), []).append(name)
    return {
        group[0] if len(group) == 1 and key.count("/") + key.count(".") < depth else key: len(group)
        for key, group in groups.items()
    }


def _by_ending(names: list[str], others: set[str]) -> dict[str, int]:
    taken = {name.rpartition("/")[2] for name in others}
    ends = ((name, name.rpartition("/")[2]) for name in names)
    return Counter(name if end in taken or end == name else f"*/{end}" for name, end in ends)


def _fold_numbers(counts: dict[str, int]) -> dict[str, int]:
    rows = {tuple(_NUMBER.split(name)): count for name, count in counts.items()}
    for position in reversed(range(1, min(max(map(len, rows)), 20), 2)):
        groups: dict[tuple, dict[int, int]] = {}
        folded = {}
        for parts, count in rows.items():
            if position < len(parts):
                groups.setdefault((parts[:position], parts[position + 1 :]), {})[int(parts[position])] = count
            else:
                folded[parts] = count
        for (before, after), numbers in groups.items():
            folded[(*before, _ranges(sorted(numbers)), *after)] = sum(numbers.values())
        rows = folded
    return {"".join(parts): count for parts, count in rows.items()}


def _ranges(numbers: list[int]) -> str:
    runs: list[list[int]] = []
    for number in numbers:
        if runs and number == runs[-1][1] + 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    texts = [str(first) if first == last else f"{first}..{last}" for first, last in runs]
    shown = ",".join(texts if len(texts) <= 6 else [*texts[:3], "…", texts[-1]])
    return shown if len(numbers) == 1 else "{" + shown + "}"
