"""Whether a value fits a variable."""

import functools
import itertools
import operator
from typing import NamedTuple

from sessinit.core import dtypes
from sessinit.core.entries import Shape

Wanted = tuple[int | None, ...] | None


class Fit(NamedTuple):
    problem: str = ""
    steps: tuple[str, ...] = ()
    warning: str = ""
    reshapes: bool = False


@functools.lru_cache(maxsize=4096)
def fit(shape: Shape, dtype: str, wanted_shape: Wanted, wanted_dtype: str, exact: bool, untyped: bool) -> Fit:
    steps, warnings = [], []
    if not _compatible(shape, wanted_shape):
        regroups = wanted_shape is not None and _regroups(shape, wanted_shape)
        if exact or not regroups:
            aside = " (SaverRestoreRelaxed would reshape it)" if regroups else ""
            return Fit(f"the stored shape {shape} does not fit {wanted_shape}{aside}")
        steps.append(f"reshape {shape} to {wanted_shape}")
        warnings.append(steps[-1])
    if dtype != wanted_dtype:
        have, want = dtypes.kind(dtype), dtypes.kind(wanted_dtype)
        steps.append(f"cast {dtype} to {wanted_dtype}")
        if not dtypes.widens(dtype, wanted_dtype):
            narrows = have == want or (untyped and (have, want) in (("int", "float"), ("float", "complex")))
            if exact or not narrows:
                aside = " (SaverRestoreRelaxed would narrow it)" if narrows else ""
                return Fit(f"the stored dtype {dtype} does not fit {wanted_dtype}{aside}")
            if not untyped:
                warnings.append(f"narrow {dtype} to {wanted_dtype}")
    return Fit("", tuple(steps), " and ".join(warnings), not _compatible(shape, wanted_shape))


def _compatible(shape: Shape, wanted: Wanted) -> bool:
    if wanted is None or shape == wanted:
        return True
    return len(shape) == len(wanted) and all(b in (a, None) for a, b in zip(shape, wanted, strict=True))


def _regroups(shape: Shape, wanted: tuple[int | None, ...]) -> bool:
    """Whether one shape is the other with neighbouring axes merged, axes of length 1 aside.

    With as many axes on both sides, each axis has another meaning: a 1x7 kernel is no 7x1 kernel.
    """
    if None in wanted or len(shape) == len(wanted):
        return False
    old, new = ([1, *itertools.accumulate(sizes, operator.mul)] for sizes in (shape, wanted))
    return old[-1] == new[-1] and (set(old) <= set(new) or set(new) <= set(old))
