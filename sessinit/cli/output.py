"""What the commands share: their output, as JSON and as lines, and statistics of values."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sessinit.core import dtypes
from sessinit.core.text import printable
from sessinit.core.warnings import WarningText
from sessinit.report.render import YELLOW

FINE, FINDING, MISUSE = 0, 1, 2


@dataclass
class Output:
    data: dict[str, Any]
    lines: list[tuple[str, str]] = field(default_factory=list)  # text, and its colour
    status: int = FINE

    def say(self, text: str, colour: str = "") -> None:
        self.lines.append((text, colour))

    def say_remarks(self, notes: Sequence[str], warnings: Sequence[WarningText]) -> None:
        self.data.update(notes=list(notes), warnings=list(warnings))
        self.lines += [(f"Warning: {text}", YELLOW) for text in warnings] + [(f"Note: {text}", "") for text in notes]


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [min(90, max(map(len, column))) for column in zip(*cells, strict=True)]
    return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in cells]


def size_text(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024 or unit == "GiB":
            break
        count /= 1024
    return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"


def number_chunks(value: np.ndarray) -> Iterator[np.ndarray]:
    """A numeric array in flat pieces of a dtype that NumPy can compute with."""
    flat = value.reshape(-1)
    for start in range(0, flat.size, 1 << 20):
        with np.errstate(invalid="ignore"):
            yield flat[start : start + (1 << 20)].astype(np.complex128 if value.dtype.kind == "c" else np.float64)


def statistics(value: np.ndarray) -> dict[str, Any]:
    """The range and mean of the finite values (magnitudes, if complex), and how many are not finite."""
    stats: dict[str, Any] = {"min": None, "max": None, "mean": None, "nan": 0, "inf": 0}
    if dtypes.from_numpy(value.dtype) == dtypes.STRING:
        return stats
    low, high, total, count = math.inf, -math.inf, 0.0, 0
    for chunk in number_chunks(value):
        stats["nan"] += int(np.isnan(chunk).sum())
        stats["inf"] += int(np.isinf(chunk).sum())
        finite = chunk[np.isfinite(chunk)]
        if finite.size:
            finite = np.abs(finite) if finite.dtype.kind == "c" else finite
            low, high = min(low, float(finite.min())), max(high, float(finite.max()))
            total, count = total + float((finite / value.size).sum()), count + finite.size
    if count:
        stats.update(min=low, max=high, mean=total * (value.size / count))
    return stats
