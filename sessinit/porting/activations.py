"""The values that flow between layers, and how far apart two of them are."""

import functools
import math
from collections.abc import Iterator

import numpy as np

_EXTREMES = 16
PRINT_SIZE = 2 * _EXTREMES + 3
TIGHT = 1e-5  # fingerprints of equal values are about this near
LOOSE = 3e-2  # and nothing further apart than this counts as the same value


class Activation:
    def __init__(self, array: np.ndarray) -> None:
        self.is_float = array.dtype.kind not in "iub"
        self.array = array if array.dtype in (np.float32, np.float64) else array.astype(np.float32)

    @functools.cached_property
    def fingerprint(self) -> np.ndarray:
        """Its largest and smallest values and a few sums, which neither its layout nor padding with zeros changes."""
        flat = np.concatenate([self.array.ravel(), np.zeros(2 * _EXTREMES, self.array.dtype)])
        with np.errstate(all="ignore"):
            total, size = flat.sum(dtype=np.float64), np.abs(flat).sum(dtype=np.float64)
            sums = [size + total, size - total, math.sqrt(np.square(flat).sum(dtype=np.float64))]
        flat.partition(_EXTREMES)
        smallest = np.sort(flat[:_EXTREMES])
        flat.partition(-_EXTREMES)
        return np.nan_to_num(np.concatenate([smallest, np.sort(flat[-_EXTREMES:]), sums]), nan=1e30)

    def distance(self, other: "Activation") -> float:
        return float(distances(self.fingerprint, other.fingerprint[None])[0])


def distances(fingerprint: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Each value is compared by its own size, since trained models have a few huge ones that would hide the rest."""
    sizes = np.maximum(np.abs(fingerprint), np.abs(others))
    # A value near zero has no size of its own to go by.
    extremes = np.sort(sizes[:, : 2 * _EXTREMES], axis=1)
    floor = np.empty_like(sizes)
    floor[:, : 2 * _EXTREMES] = (0.02 * extremes[:, -_EXTREMES // 2] + 1e-3 * extremes[:, -1])[:, None]
    floor[:, 2 * _EXTREMES :] = 0.02 * sizes[:, 2 * _EXTREMES :].max(axis=1, keepdims=True)
    with np.errstate(all="ignore"):
        return np.nan_to_num((np.abs(fingerprint - others) / (sizes + floor + 1e-30)).max(axis=1), nan=1.0)


def aligned(ours: np.ndarray, theirs: np.ndarray) -> Iterator[np.ndarray]:
    """`theirs` in our shape: as it is, with its channels moved last, or with other axes of length 1."""
    for layout in (theirs, np.moveaxis(theirs, 1, -1)) if theirs.ndim > 2 else (theirs,):
        if layout.squeeze().shape == ours.squeeze().shape:
            yield layout.reshape(ours.shape)


def output_error(ours: np.ndarray, theirs: np.ndarray) -> float | None:
    """The largest difference over the largest output. None if the two cannot be laid over each other."""
    if not ours.size:
        return None
    with np.errstate(all="ignore"):
        errors = [np.abs(ours - layout).max() / (np.abs(layout).max() or 1) for layout in aligned(ours, theirs)]
    return min(float(np.nan_to_num(error, nan=math.inf, posinf=math.inf)) for error in errors) if errors else None


def value_error(ours: Activation, theirs: Activation) -> float | None:
    """The largest difference, with each value measured by its own size or else by the typical one."""
    layouts = list(aligned(ours.array, theirs.array))
    if not layouts and ours.array.size == theirs.array.size:
        layouts = [theirs.array.reshape(ours.array.shape)]
    if not layouts or not ours.array.size:
        return None
    typical = float(np.abs(theirs.array).mean()) or 1.0
    with np.errstate(all="ignore"):
        errors = [(np.abs(ours.array - layout) / (np.abs(layout) + typical)).max() for layout in layouts]
    return min(float(np.nan_to_num(error, nan=1e30)) for error in errors)


def layer_error(ours: Activation, theirs: Activation) -> float:
    """Value by value, unless the fingerprints show the same values in a layout that we cannot follow."""
    exact, rough = value_error(ours, theirs), ours.distance(theirs)
    return rough if exact is None or (exact > 0.3 and exact > 300 * rough) else exact


def is_reordered(ours: Activation, theirs: list[Activation]) -> bool:
    """Whether those of `theirs` that have our values and our shape all have them at other places."""
    alike = [other for other in theirs if ours.distance(other) <= LOOSE]
    laid_over = [other for other in alike if next(aligned(ours.array, other.array), None) is not None]
    return bool(alike) and len(laid_over) == len(alike) and all((value_error(ours, o) or 0) > 0.3 for o in laid_over)
