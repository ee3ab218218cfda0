"""Reading the names of a run's saves: their numbers, and which belong to one run."""

import itertools
import re
import string
from collections.abc import Sequence
from typing import NamedTuple

from sessinit.core.errors import SessInitError, file_error, some
from sessinit.core.text import natural_key

NUMBER = r"[-+]?(?:(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?|inf|nan)"
ASK_FOR_A_PATTERN = 'Say which are the saves with pattern=, as in pattern="{epoch:02d}-{val_loss:.2f}.keras".'
_DECIMAL = r"[0-9]+\.[0-9]+(?!\.?[0-9])(?:e[-+]?[0-9]+)?|[0-9]e-[0-9]+"
_METRIC = rf"(?:(?<=[-_=])-)?(?:{_DECIMAL}|(?<![a-z])(?:nan|inf)(?![a-z]))"
_FIELD = re.compile(rf"(?P<metric>{_METRIC})|(?P<count>[0-9]+)")
_SUFFIX = re.compile(r"(\.weights)?\.(h5|hdf5)$")
_INNER_SUFFIX = re.compile(r"(\.h|\.hdf)5(?=[-_.])")  # the 5 in "weights.h5.4" is no number
_EPOCH_WORD = re.compile(r"(epoch|(?<![a-z])ep?)[-_=.]?$", re.IGNORECASE)
_STEP_WORD = re.compile(r"(step|iter|iteration|batch)s?[-_=.]?$", re.IGNORECASE)
_STEP = re.compile(
    r"-[0-9]+(?=(-\?{5}-of-[0-9]{5})?$)|(epoch|step|iter|batch|(?<![a-z])ep?)s?[-_=.]?[0-9]+|(model|ckpt)[0-9]+", re.I
)
_LONE_NUMBER = re.compile(r"(?<![a-zA-Z0-9])(?<![0-9]\.)[0-9]+(?![0-9a-zA-Z]|\.[0-9])")
_NAMED_METRIC = re.compile(r"((?:loss|acc|accuracy|score)[-_=]?)[0-9]+\.[0-9]+")


class SaveName(NamedTuple):
    text: str
    series: str  # what the saves of one run have in common
    counts: tuple[int, ...]  # its whole numbers, the most telling first
    epoch: int | None = None  # the number that it calls an epoch
    names_a_step: bool = False
    fields: tuple[tuple[str, str], ...] = ()  # those of the pattern that it fits, with their text

    @property
    def states_progress(self) -> bool:
        return self.epoch is not None or self.names_a_step


def read(text: str) -> SaveName:
    plain = _INNER_SUFFIX.sub(r"\1", text)
    stem = _SUFFIX.sub("", plain)
    found = [(stem[: field.start()], int(field[0][:30])) for field in _FIELD.finditer(stem) if field["count"]]
    epochs = [count for before, count in found if _EPOCH_WORD.search(before)]
    steps = [count for before, count in found if _STEP_WORD.search(before)]
    counts = (*epochs, *steps) or tuple(count for _, count in found)
    return SaveName(text, _FIELD.sub("#", stem) + plain[len(stem) :], counts, next(iter(epochs), None), bool(steps))


def is_other_step(name: str, saved: str) -> bool:
    """Whether the two differ only in their step and their metrics. "resnet101-200" is no step of "resnet50-100"."""
    return _without_progress(name) == _without_progress(saved)


def _without_progress(name: str) -> str:
    """The name without the numbers that change from save to save. Any other number may tell two runs apart."""
    name = _INNER_SUFFIX.sub(r"\1", name)
    masked = _STEP.sub("#", name)
    if masked == name:
        masked = _LONE_NUMBER.sub("#", name, count=1)
    before, mark, after = _NAMED_METRIC.sub(r"\1#", masked).partition("#")
    return before + mark + re.sub(r"[0-9]+\.[0-9]+", "#", after)


def order_is_clear(names: Sequence[SaveName]) -> bool:
    """Whether their numbers put them in one order. In "resnet50-100" and "resnet101-200" they tell two runs apart."""
    if len({name.counts for name in names}) < len(names):
        return False
    if all(name.states_progress for name in names):
        return True
    columns = [column for column in zip(*sorted(name.counts for name in names), strict=False) if len(set(column)) > 1]
    return len(columns) < 2 or all(list(column) == sorted(column) for column in columns)


def require_one_run(folder: str, names: Sequence[SaveName], way_out: str = ASK_FOR_A_PATTERN) -> None:
    glued = {tuple(re.findall(r"[a-z]{3,}[0-9]+(?=[-_][0-9])", name.text)) for name in names if name.epoch is None}
    if len({name.series for name in names}) > 1 or (len(glued) > 1 and not names[0].names_a_step):
        raise unrelated(folder, names, way_out)
    # Two saves of one epoch that differ in another number, as two folds or two learning rates do.
    first_of: dict[tuple[int, ...], SaveName] = {}
    for name in names:
        if not is_other_step(name.text, first_of.setdefault(name.counts, name).text):
            raise unrelated(folder, names, way_out)


def unrelated(folder: str, names: Sequence[SaveName], way_out: str) -> SessInitError:
    listed = sorted((name.text for name in names), key=natural_key)
    return file_error(folder, f"holds several unrelated checkpoints: {some(listed, 20)}", way_out)


class Pattern:
    """A format string, such as ModelCheckpoint's `filepath`, as a test of names."""

    def __init__(self, text: str) -> None:
        try:
            pieces = [(literal, field) for literal, field, _, _ in string.Formatter().parse(text)]
        except (ValueError, TypeError) as error:
            raise SessInitError(f"The pattern {text!r} is no format string: {error}.") from error
        self.text = text
        self.fields = [field for _, field in pieces if field is not None]
        self.literal = " ".join(literal for literal, _ in pieces)
        for (_, first), (between, second) in itertools.pairwise(pieces):
            if first and second and not between and not TEXT_FIELD.search(f"{first} {second}"):
                raise SessInitError(
                    f"The pattern {text!r} has nothing between {{{first}}} and {{{second}}}, so a name cannot be taken "
                    "apart. Put a separator there."
                )
        expression = ""
        for position, (literal, field) in enumerate(pieces):
            following = pieces[position + 1][0][:1] if position + 1 < len(pieces) else ""
            is_text = field is not None and (TEXT_FIELD.search(field) or not (position or literal))
            expression += re.escape(literal) + ("" if field is None else _expression(field, bool(is_text), following))
        self._expression = re.compile(expression)

    def read(self, text: str) -> SaveName | None:
        match = self._expression.fullmatch(text)
        if match is None:
            return None
        values = dict(zip(self.fields, match.groups(), strict=True))
        counts = {field: int(values[field]) for field in _COUNTS if field in values}
        words = [value for value in values.values() if not re.fullmatch(f" *{NUMBER}", value)]
        series = " ".join([self.text, *words])  # saves that differ in a word are of different runs
        return SaveName(
            text, series, tuple(counts.values()), counts.get("epoch"), "epoch" not in counts, tuple(values.items())
        )


_COUNTS = ("epoch", "step", "batch")
TEXT_FIELD = re.compile("name|model|tag")


def _expression(field: str, is_text: bool, following: str) -> str:
    if field in _COUNTS:
        return "( *[0-9]{1,30})"
    # Stopping at the next separator keeps "net_{lr}_{acc}" off another model's "net_big_3_0.9".
    word = "[^/]+?" if is_text or not following else f"[^/{re.escape(following)}]+?"
    return f"( *{NUMBER}|{word})"
