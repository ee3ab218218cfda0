"""Guessing the rename rules that would turn stored names into wanted ones."""

import functools
import os
import re
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping

Rules = tuple[tuple[str, str], ...]
Names = Mapping[str, Hashable]  # each name with its shape

_MOST_ROUNDS = 16
_SAMPLE = 600
_SYNONYMS = {
    word: group.split()[0]
    for group in (
        "kernel w weight weights kernels filter filters",
        "bias b biases",
        "gamma scale g gain",
        "beta offset shift",
        "mean mu",
        "variance var",
        "embeddings embedding table",
    )
    for word in group.split()
}
_NUMBER = re.compile("[0-9]+")


def infer(stored: Names, wanted: Names, free: set[str]) -> Rules:
    """Rules that bring more of `stored` onto `wanted`. `free` are the wanted names that have no value yet."""
    names = _sample(stored, wanted)
    buckets = _Buckets({name: wanted[name] for name in free})
    rules: dict[str, str] = {}

    def hits(current: list[tuple[str, Hashable]]) -> set[int]:
        uses = Counter(name for name, _ in current)
        return {i for i, (name, shape) in enumerate(current) if wanted.get(name) == shape and uses[name] == 1}

    stored_start = _common_start(list(stored))
    for _ in range(_MOST_ROUNDS):
        matched = hits(names)
        taken = {names[i][0] for i in matched}
        left = [item for i, item in enumerate(names) if i not in matched and item[0] not in wanted]
        start = stored_start if all(name.startswith(stored_start) for name, _ in names) else buckets.start
        best: tuple[int, Rules, list] = (len(matched), (), names)
        for candidate in _candidates(left, buckets, taken, start):
            if any(pattern in rules for pattern, _ in candidate):
                continue
            after = names
            for pattern, replacement in candidate:
                substitute = re.compile(pattern).sub
                after = [(substitute(replacement, name), shape) for name, shape in after]
            now = hits(after)
            if len(now) > best[0] and all(after[i] == names[i] and i in now for i in matched):
                best = len(now), candidate, after
        if not best[1]:
            break
        rules.update(best[1])
        names = best[2]
    return tuple(rules.items())


def _sample(stored: Names, wanted: Names) -> list[tuple[str, Hashable]]:
    """A few names of each pattern, since numbered layers repeat one another."""
    by_template: dict[tuple[str, bool], list[str]] = {}
    for name in stored:
        by_template.setdefault((_NUMBER.sub("#", name), name in wanted), []).append(name)
    each = max(1, _SAMPLE // len(by_template)) if by_template else 0
    chosen = [name for group in by_template.values() for name in group[:each]]
    return [(name, stored[name]) for name in chosen[: _SAMPLE * 2]]


def _common_start(names: list[str]) -> str:
    start = os.path.commonprefix(names) if len(names) > 1 else ""  # noqa: RUF071
    return start[: max(start.rfind("/"), start.rfind(".")) + 1]


class _Buckets:
    """The free names, by what a renaming leaves alone: the shape, and the numbers."""

    def __init__(self, free: Names) -> None:
        self.start = _common_start(list(free))
        self.by_shape: dict[Hashable, list[str]] = {}
        self.by_numbers: dict[tuple, list[str]] = {}
        for name, shape in free.items():
            self.by_shape.setdefault(shape, []).append(name)
            for numbers in {_numbers(name), _numbers(name[len(self.start) :])}:
                self.by_numbers.setdefault((shape, numbers), []).append(name)

    def like(self, name: str, shape: Hashable, start: str) -> list[str]:
        for text in (name.removeprefix(start), name, name.partition("/")[2]):
            if found := self.by_numbers.get((shape, _numbers(text))):
                return found
        return self.by_shape.get(shape, [])


def _numbers(name: str) -> tuple[str, ...]:
    return tuple(number.lstrip("0") for number in _NUMBER.findall(name))


@functools.lru_cache(maxsize=1 << 15)
def _words(name: str) -> frozenset[str]:
    return frozenset(_SYNONYMS.get(word, word) for word in re.findall(r"[^\W\d_]+|[0-9]+", name.lower()))


def _likeness(a: str, b: str) -> float:
    first, second = _words(a), _words(b)
    shared: float = len(first & second)
    if len(first) + len(second) < 24:
        shared += 0.5 * sum(
            (x in y or y in x) and not x.isdigit() and min(len(x), len(y)) > 1
            for x in first - second
            for y in second - first
        )
    return shared / (1 + len(first | second))


def _clear_best(name: str, others: list[str]) -> str | None:
    if len(others) > 40:
        others = sorted(others, key=lambda other: -len(_words(name) & _words(other)))[:40]
    ranked = sorted(((_likeness(name, other), other) for other in others), reverse=True)
    return ranked[0][1] if len(ranked) == 1 or (ranked and ranked[0][0] > ranked[1][0]) else None


def _candidates(left: list, buckets: _Buckets, taken: set[str], start: str) -> list[Rules]:
    votes: Counter[Rules] = Counter()
    rivals: dict[tuple, list[str]] = {}
    for name, shape in left:
        rivals.setdefault((shape, _numbers(name)), []).append(name)
    templates = {_NUMBER.sub("#", name): (name, shape) for name, shape in reversed(left)}
    for name, shape in list(templates.values())[-24:]:
        # Only a pair in which each is clearly the other's nearest may teach a rule.
        match = _clear_best(name, [other for other in buckets.like(name, shape, start) if other not in taken])
        if match and _clear_best(match, rivals[shape, _numbers(name)]) == name:
            votes.update(_explanations(name, match))
    return [rules for rules, _ in votes.most_common(8)]


def _explanations(old: str, new: str) -> Iterator[Rules]:
    """Rules that turn `old` into `new`: the most general first."""
    for separator in (".",) if "/" in old else (".", "__", "-", ":", "_"):
        if "/" in new and old.count(separator) > new.count(separator) and separator not in new:
            first = ((re.escape(separator), "/"),)
            yield from (first + rest for rest in _part_rules(old.replace(separator, "/"), new, "/"))
            return
    yield from _part_rules(old, new, "/" if "/" in old + new else ".")


def _part_rules(old: str, new: str, separator: str) -> Iterator[Rules]:
    a, b = old.split(separator), new.split(separator)
    aligned = _aligned(a, b) if len(a) + len(b) < 60 else [(a, b)]
    yield _rules(aligned, separator)
    if len(aligned) > 1 and aligned[-1][0] != aligned[-1][1]:
        yield _rules([*aligned[:-2], (aligned[-2][0] + aligned[-1][0], aligned[-2][1] + aligned[-1][1])], separator)
    yield _rules([(a, b)], separator)


def _aligned(a: list[str], b: list[str]) -> list[tuple[list[str], list[str]]]:
    """Which parts of one name stand for which of the other."""

    @functools.cache
    def best(i: int, j: int) -> tuple[float, tuple[tuple[int, int], ...]]:
        if not i or not j:
            return 0, ()
        x, y = a[i - 1], b[j - 1]
        score, pairs = best(i - 1, j - 1)
        paired = score + 0.05 + _likeness(x, y) + (x == y), (*pairs, (i - 1, j - 1))
        return max(paired, best(i - 1, j), best(i, j - 1), key=lambda option: round(option[0], 6))

    blocks: list[tuple[list[str], list[str]]] = []
    i = j = 0
    for next_i, next_j in (*best(len(a), len(b))[1], (len(a), len(b))):
        gap = a[i:next_i], b[j:next_j]
        if any(gap) and blocks and next_i < len(a):  # in the middle, it needs a neighbour to hold on to
            blocks[-1] = blocks[-1][0] + gap[0], blocks[-1][1] + gap[1]
        elif any(gap):
            blocks.append(gap)
        if next_i < len(a):
            blocks.append(([a[next_i]], [b[next_j]]))
        i, j = next_i + 1, next_j + 1
    return blocks


def _rules(aligned: list[tuple[list[str], list[str]]], separator: str) -> Rules:
    rules = []
    for position, (old, new) in enumerate(aligned):
        if old == new:
            continue
        at_start = not any(parts for _, parts in aligned[:position])
        at_end = position == len(aligned) - 1
        pattern, replacement = _generalised(separator.join(old), separator.join(new))
        before = ("^", "") if at_start else (_escape(separator) * bool(old), separator * bool(new))
        after = ("$", "") if at_end else (_escape(separator) * bool(old), separator * bool(new))
        rules.append((before[0] + pattern + after[0], before[1] + replacement + after[1]))
    return tuple(rules)


def _escape(text: str) -> str:
    return re.sub(r"[\\.^$*+?{}\[\]|()]", r"\\\g<0>", text)


def _generalised(old: str, new: str) -> tuple[str, str]:
    """A regex and its replacement, open in the numbers that carry over."""
    numbers = _NUMBER.findall(old)
    literal = new.replace("\\", "\\\\")
    if not numbers or numbers != _NUMBER.findall(new):
        return _escape(old), literal
    groups = iter(range(1, len(numbers) + 1))
    return _NUMBER.sub(lambda _: r"(\d+)", _escape(old)), _NUMBER.sub(lambda _: f"\\{next(groups)}", literal)
