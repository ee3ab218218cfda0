"""Candidates for variables that no layer of a known kind explains: tables, class tokens, scales, stacked experts."""

import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence

from sessinit.core.conversions import Repeat, SkipRows, Slice, Stack, Sum, Transpose
from sessinit.core.live import Variable
from sessinit.core.stored import Shape
from sessinit.core.value import Value, conversions_in, convert, known_shape
from sessinit.porting.candidates import Candidate, Claim, Piece, pieces
from sessinit.porting.pool import Pool, masked
from sessinit.porting.recording import Use
from sessinit.transforms.torch_values import reshaped

Option = tuple[Value, tuple[Claim, ...]]
Taken = Callable[[Use], Sequence[Piece]]

_USES_EACH = 3  # how many of the next parameters that fit are tried for one variable
_MOST = 300
_UNREAD_ROWS = 2


def affinity(ours: str, theirs: str) -> int:
    """How much two names have in common. It orders the guesses, and proves nothing."""
    first, second = (re.findall(r"[a-z]+", name.lower())[-4:] for name in (ours, theirs))
    return sum(any(a.startswith(b) or b.startswith(a) for b in second) for a in set(first))


def candidates(variables: Sequence[Variable], tiers: Sequence[Sequence[Use]], pool: Pool) -> Iterator[Candidate]:
    """From the first few uses that fit in each of the tiers. A variable that nothing fits is left out."""
    options = {variable: _options(variable, tiers, pool, max(_USES_EACH, len(variables))) for variable in variables}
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


def _options(variable: Variable, tiers: Sequence[Sequence[Use]], pool: Pool, most: int) -> list[Option]:
    uses = [use for tier in tiers for use in tier]
    found: list[Option] = []
    for tier in tiers:
        by_use = (list(_from_use(variable, use, uses, pool.recording.idle, pool.taken)) for use in tier)
        for options in itertools.islice(filter(None, by_use), most):
            found += options
    firsts = {masked(claims[0].use.name): claims[0].use for _, claims in reversed(found)}.values()

    def unlikeliness(option: Option) -> tuple[int, ...]:
        """A later block's parameter comes after this block's, and a table that is cut short after one that fits."""
        value, ((use, piece), *_) = option
        is_cut_short = piece.is_whole and any(type(step) is Slice for step in conversions_in(value))
        return use not in firsts, is_cut_short, -affinity(variable.name, use.name)

    return sorted(found, key=unlikeliness)


def _from_use(variable: Variable, use: Use, uses: Sequence[Use], idle: Sequence[Use], taken: Taken) -> Iterator[Option]:
    shape = variable.sizes
    for role, stored in use.values.items():
        for value, piece in _shaped(stored, shape, taken(use)):
            yield value, (Claim(use, piece),)
            if role == "weight" and len(shape) == 2 and piece.is_whole:
                yield from _with_a_constant_row(value, use, uses, taken)
        if len(shape) == len(known_shape(stored)) + 1 and (experts := _siblings(use, role, [*uses, *idle], shape[0])):
            stacked = convert(Stack(), *(expert.values[role] for expert in experts))
            yield from (
                (value, tuple(map(Claim, experts))) for value, piece in _shaped(stacked, shape, ()) if piece.is_whole
            )


def _without_ones(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def _shaped(stored: Value, shape: Shape, taken: Sequence[Piece]) -> Iterator[tuple[Value, Piece]]:
    """The value in each likely order of its axes, whole or cut along one."""
    have, want = _without_ones(known_shape(stored)), _without_ones(shape)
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
            cuts = _cuts(value, differing[0], want[differing[0]], taken, is_table=rank == 2 and order == orders[0])
            yield from ((reshaped(cut, shape), piece) for cut, piece in cuts)


def _cuts(value: Value, axis: int, size: int, taken: Sequence[Piece], is_table: bool) -> Iterator[tuple[Value, Piece]]:
    total = known_shape(value)[axis]
    if is_table and axis == 0 and size < total and not taken:
        for skipped in range(min(_UNREAD_ROWS, total - size), -1, -1):
            rows = convert(SkipRows(0, skipped, total), value) if skipped else value
            yield (rows if skipped + size == total else convert(Slice(0, 0, size), rows)), Piece()
    if total in (2 * size, 3 * size):
        halves = (piece for piece in pieces(total, size, taken) if piece.groups in (1, size))
        yield from ((piece.take(value, axis), piece) for piece in halves)


def _with_a_constant_row(table: Value, use: Use, uses: Iterable[Use], taken: Taken) -> Iterator[Option]:
    """The original may add the one row of a table that the model lacks, such as that of a single token type."""
    shape = known_shape(table)
    for other in itertools.islice(uses, 2 * _USES_EACH):
        row = other.values.get("weight")
        if other is not use and row and row.shape == (1, shape[1]) and other.inputs and not taken(other):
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
