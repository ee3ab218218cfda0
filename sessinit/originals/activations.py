"""The values that flow between layers, and how far apart two of them are."""

import functools
import math
from collections.abc import Iterator, Sequence

import numpy as np

_EXTREMES = 16
PRINT_SIZE = 2 * _EXTREMES + 3
TIGHT = 1e-5  # fingerprints of equal values are about this near
LOOSE = 3e-2  # and nothing further apart than this counts as the same value
MARGIN = 3  # a change of so many times the rounding error is a real one
_SAMPLE = 1 << 16
_HUGE = 1e3  # a larger value may be a mask or an outlier
# Values have moved to other places if they differ by so much, or by so many times what their fingerprints do.
_MOVED_ERROR, _MOVED_RATIO = 0.3, 300


class Activation:
    """A tensor between two layers. Its fingerprint finds the same tensor in the other model, in whatever layout."""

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
        # An infinity becomes a number small enough to be added to another.
        found = np.concatenate([smallest, np.sort(flat[-_EXTREMES:]), sums])
        return np.nan_to_num(found, nan=1e30, posinf=1e100, neginf=-1e100)

    @functools.cached_property
    def typical_size(self) -> float:
        sizes = np.abs(self.array)
        if sizes.max(initial=0) < _HUGE:
            return float(sizes.mean()) or 1.0
        return float(sizes[sizes <= _ordinary_size(sizes)].mean()) if np.isfinite(sizes).any() else 1.0

    def matches(self, other: "Activation | None") -> bool:
        """Whether it has the very same fingerprint, as one tensor does that two layers are given."""
        return other is not None and np.array_equal(self.fingerprint, other.fingerprint)

    def distance(self, other: "Activation") -> float:
        return float(distances(self.fingerprint, other.fingerprint[None])[0])


class Padding:
    """The positions that an example's attention masks leave out. Activations are recorded with zeros there."""

    def __init__(self, masks: Sequence[np.ndarray] = ()) -> None:
        self.masks = [mask != 0 for mask in masks if mask.ndim == 2 and mask.any() and not mask.all()]

    def activation(self, array: np.ndarray) -> Activation:
        for mask in self.masks:
            kept = _spread(mask, array.shape)
            if kept is not None:
                array = np.where(kept, array, np.zeros((), array.dtype))
        return Activation(array)


def _spread(mask: np.ndarray, shape: tuple[int, ...]) -> np.ndarray | None:
    """A mask of (batch, time) as it broadcasts over this shape. None if the shape lacks those axes."""
    if shape[:2] == mask.shape:
        return mask.reshape(mask.shape + (1,) * (len(shape) - 2))
    if len(shape) == 2 and shape[0] == mask.size:
        return mask.reshape(-1, 1)
    if len(shape) == 3 and shape[:2] == mask.shape[::-1]:
        return mask.T[:, :, None]
    if len(shape) == 3 and shape[::2] == mask.shape:
        return mask[:, None, :]
    return None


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


def fits(ours: Activation, theirs: Activation) -> bool:
    return next(aligned(ours.array, theirs.array), None) is not None


def output_error(ours: np.ndarray, theirs: np.ndarray) -> float | None:
    """The largest difference over the largest ordinary output. None if the shapes do not fit.

    A huge value, such as a mask's -1e9, is measured by its own size. An infinity must be met by the same one.
    """
    scale = _ordinary_size(theirs)
    errors = (_largest_error(ours, layout, np.maximum(np.abs(layout), scale)) for layout in aligned(ours, theirs))
    return min((math.inf if math.isnan(error) else error for error in errors), default=None)


def _largest_error(ours: np.ndarray, theirs: np.ndarray, sizes: np.ndarray) -> float:
    with np.errstate(all="ignore"):
        return float(np.where(ours == theirs, 0, np.abs(ours - theirs) / sizes).max())


def _ordinary_size(array: np.ndarray) -> float:
    """The largest magnitude, leaving out those that lie far above the rest."""
    sizes = np.abs(array[np.isfinite(array) & (array != 0)])
    if not sizes.size:
        return 1.0
    sample = np.random.default_rng(0).choice(sizes, _SAMPLE) if sizes.size > _SAMPLE else sizes
    sample = np.unique(np.append(sample, sizes.max())).astype(np.float64)
    if sample[0] > _HUGE and sample[-1] < 1.01 * sample[0]:  # a mask, beside which there are only zeros
        return 1.0
    # By chance, the k smallest values lie a factor r below the others once in r**k times.
    gaps = np.diff(np.log10(sample))
    is_break = (gaps > 1.5) & (gaps * np.arange(1, len(sample)) > 4) & (sample[1:] > 10)
    if is_break.any():
        sample = sample[: is_break.argmax() + 1]
    return float(min(sample[-1], max(1, 100 * np.median(sample))))


def value_error(ours: Activation, theirs: Activation) -> float | None:
    """The largest difference, with each value measured by its own size or else by the typical one."""
    layouts = list(aligned(ours.array, theirs.array))
    if not layouts and ours.array.size == theirs.array.size:
        layouts = [theirs.array.reshape(ours.array.shape)]
    if not layouts or not ours.array.size:
        return None
    errors = [_largest_error(ours.array, layout, np.abs(layout) + theirs.typical_size) for layout in layouts]
    return float(np.nan_to_num(errors, nan=1e30).min())


def layer_error(ours: Activation, theirs: Activation) -> float:
    """Value by value, unless the fingerprints show the same values in a layout that we cannot follow."""
    exact, rough = value_error(ours, theirs), ours.distance(theirs)
    return rough if exact is None or exact > max(_MOVED_ERROR, _MOVED_RATIO * rough) else exact


def is_reordered(ours: Activation, theirs: list[Activation]) -> bool:
    """Whether some of `theirs` have our values, and all those have them in our shape but at other places."""

    def is_moved(other: Activation) -> bool:
        limit = np.clip(_MOVED_RATIO * ours.distance(other), 0.02, _MOVED_ERROR)
        return fits(ours, other) and (value_error(ours, other) or 0) > limit

    alike = [other for other in theirs if ours.distance(other) <= LOOSE]
    return bool(alike) and all(map(is_moved, alike))
