"""Candidates for variables that no layer of a known kind explains: tables, class tokens, scales, stacked experts."""

import itertools
import math
import re
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from sessinit.core import dtypes
from sessinit.core.conversions import Repeat, Slice, Sum, Transpose
from sessinit.core.entries import Shape
from sessinit.core.live import Variable
from sessinit.core.value import Value, conversions_in, convert, known_shape
from sessinit.originals.recording import Recording, Use, is_table
from sessinit.porting.claims import Candidate, Claim, Claims, Piece, without_numbers
from sessinit.porting.layouts import pieces
from sessinit.transforms import idioms
from sessinit.transforms.regroup import reshaped, without_ones
from sessinit.transforms.surgery import Overlap

Option = tuple[Value, tuple[Claim, ...]]

_USES_EACH = 3  # how many of the next parameters that fit are tried for one variable
_MOST = 300  # combinations for one layer


def affinity(ours: str, theirs: str) -> int:
    """How much two names have in common. It orders the guesses, and proves nothing."""
    first, second = (re.findall(r"[a-z]+", name.lower())[-4:] for name in (ours, theirs))
    return sum(any(a.startswith(b) or b.startswith(a) for b in second) for a in set(first))


def candidates(variables: Sequence[Variable], tiers: Sequence[Sequence[Use]], claimed: Claims) -> Iterator[Candidate]:
    """From the first few uses that fit in each of the tiers. A variable that nothing fits is left out."""
    options = {variable: _options(variable, tiers, claimed, max(_USES_EACH, len(variables))) for variable in variables}
    wanted = [variable for variable in variables if options[variable]]

    def extend(values: dict[Variable, Value], claims: tuple[Claim, ...]) -> Iterator[Candidate]:
        if len(values) == len(wanted):
            yield Candidate(values, claims)
            return
        variable = wanted[len(values)]
        for value, own in options[variable]:
            if not any(_collide(value, a, other, b) for a in own for other in values.values() for b in claims):
                yield from extend({**values, variable: value}, claims + own)

    return itertools.islice(extend({}, ()), _MOST if wanted else 0)


def _collide(value: Value, claim: Claim, other: Value, earlier: Claim) -> bool:
    same_parameter = claim.use is earlier.use and not set(value.entries).isdisjoint(other.entries)
    return same_parameter and claim.piece.collides(earlier.piece)


def _options(variable: Variable, tiers: Sequence[Sequence[Use]], claimed: Claims, most: int) -> list[Option]:
    uses = [use for tier in tiers for use in tier]
    found: list[Option] = []
    for tier in tiers:
        by_use = (list(_from_use(variable, use, uses, claimed)) for use in tier)
        for options in itertools.islice(filter(None, by_use), most):
            found += options
    firsts = {without_numbers(claims[0].use.name): claims[0].use for _, claims in reversed(found)}.values()

    def unlikeliness(option: Option) -> tuple[int, ...]:
        """A later block's parameter comes after this block's, and a table of another length after one that fits."""
        value, ((use, piece), *_) = option
        is_cut_short = piece.is_whole and any(type(step) in (Slice, Overlap) for step in conversions_in(value))
        return use not in firsts, is_cut_short, -affinity(variable.name, use.name)

    return sorted(found, key=unlikeliness)


def _from_use(variable: Variable, use: Use, uses: Sequence[Use], claimed: Claims) -> Iterator[Option]:
    shape, taken = variable.sizes, claimed.taken(use)
    for role, stored in use.values.items():
        options = list(_shaped(stored, shape, taken))
        if not taken:
            options[:0] = [(value, Piece()) for value in idioms.as_registered(variable, stored)]
            options += [(table, Piece()) for table in _other_length(variable, use, stored, claimed.recording)]
        for value, piece in dict.fromkeys(options):
            yield value, (Claim(use, piece),)
            if role == "weight" and len(shape) == 2 and piece.is_whole:
                yield from _with_a_constant_row(value, use, uses, claimed)
        is_stack = len(shape) == len(known_shape(stored)) + 1
        if is_stack and (experts := _siblings(use, role, [*uses, *claimed.recording.idle], shape[0])):
            stacks = idioms.fitting(("stacked", "stacked_linear"), shape, *(each.values[role] for each in experts))
            yield from ((value, tuple(map(Claim, experts))) for value in stacks)


def _shaped(stored: Value, shape: Shape, taken: Sequence[Piece]) -> Iterator[tuple[Value, Piece]]:
    """The value in each likely order of its axes, whole or cut along one."""
    have, want = without_ones(known_shape(stored)), without_ones(shape)
    if len(have) != len(want) or math.prod(have) < math.prod(want):
        return
    plain, rank = reshaped(stored, have), len(have)
    orders = [tuple(range(rank))]
    if rank > 1:
        orders += [(*range(rank - 2), rank - 1, rank - 2), (*range(1, rank), 0), (*range(2, rank), 1, 0)]
    for order in dict.fromkeys(orders):
        value = plain if order == orders[0] else convert(Transpose(order), plain)
        differing = [axis for axis, (a, b) in enumerate(zip(known_shape(value), want, strict=True)) if a != b]
        if not differing and not taken:
            yield reshaped(stored if order == orders[0] else value, shape), Piece()
        elif len(differing) == 1 and rank > 1:
            axis = differing[0]
            total, size = known_shape(value)[axis], want[axis]
            for piece in pieces(total, size, taken):
                if total in (2 * size, 3 * size) and piece.groups in (1, size):
                    yield reshaped(piece.take(value, axis), shape), piece


def _other_length(variable: Variable, use: Use, stored: Value, recording: Recording) -> Iterator[Value]:
    """A table with fewer rows than the original's, or one with added tokens."""
    have, want = without_ones(known_shape(stored)), without_ones(variable.sizes)
    if len(have) != 2 or len(want) != 2 or have[1] != want[1]:
        return
    table, total, size = reshaped(stored, have), have[0], want[0]
    if size > total and use.is_table and is_table(variable):
        yield convert(Overlap(variable.sizes), table)
    if size >= total:
        return
    # A position table may start with rows that are never read. Without an output to show it, both ends are tried.
    for skipped in dict.fromkeys([*_first_rows_read(table, use, recording), total - size, 0]):
        if skipped + size <= total:
            yield reshaped(idioms.IDIOMS["offset_table"](want, table, skipped), variable.sizes)


def _first_rows_read(table: Value, use: Use, recording: Recording) -> list[int]:
    """The two lowest rows of the table that its recorded output holds. The lower may be that of the padding."""
    if use.output is None or use.output.array.shape[-1:] != known_shape(table)[-1:]:
        return []
    rows, shown = recording.compute(table)[:, :2].astype(np.float32), use.output.array[..., :2].astype(np.float32)
    is_read = np.isin(rows, shown).all(axis=1) & rows.any(axis=1)
    return [int(row) for row in np.flatnonzero(is_read)[:2]]


def _with_a_constant_row(table: Value, use: Use, uses: Iterable[Use], claimed: Claims) -> Iterator[Option]:
    """The original may add the one row of a table that the model lacks, such as that of a single token type."""
    shape = known_shape(table)
    for other in itertools.islice(uses, 2 * _USES_EACH):
        row = other.values.get("weight")
        if other is not use and row and row.shape == (1, shape[1]) and other.inputs and not claimed.taken(other):
            yield (
                convert(Sum("the table and a constant row"), table, convert(Repeat(shape), row)),
                (Claim(use), Claim(other)),
            )


def _siblings(use: Use, role: str, uses: Sequence[Use], count: int) -> list[Use]:
    """The modules whose names differ from this one's in its last number, if they are numbered up to `count`."""
    numbered = re.fullmatch(r"(.*\D)\d+(\D*)", use.name)
    if not numbered:
        return []
    by_name = {other.name: other for other in reversed(uses)}
    found = [by_name.get(f"{numbered[1]}{index}{numbered[2]}") for index in range(count + 1)]
    experts = [e for e in found[:-1] if e and role in e.values and e.values[role].shape == use.values[role].shape]
    return experts if len(experts) == count and not found[-1] else []


def for_integers(variables: Iterable[Variable], recording: Recording) -> dict[Variable, Value]:
    """Integer weights such as position ids, each from the original's tensor of that shape with the nearest name."""
    left, found = dict(recording.integers), {}
    for variable in variables:
        if dtypes.kind(variable.dtype) != "int" or math.prod(variable.sizes) < 2:
            continue
        alike = [name for name in left if without_ones(known_shape(left[name])) == without_ones(variable.sizes)]
        if alike:
            name = max(alike, key=lambda name: affinity(variable.shown + "/" + variable.leaf, name))
            found[variable] = reshaped(left.pop(name), variable.sizes)
    return found
