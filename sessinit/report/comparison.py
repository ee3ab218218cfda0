"""How a model compares with its original, as data, as a table and as a plot."""

import html
import math
from dataclasses import asdict, dataclass

from sessinit.core.text import printable

_AROUND = 3
_MOST_OUTPUTS = 8


@dataclass(frozen=True)
class LayerError:
    name: str
    counterpart: str | None  # None: nothing in the original is like it
    error: float | None  # of its output, each value measured by its own size. None: the original does not show it.


@dataclass(frozen=True)
class OutputError:
    name: str | None  # the model's output. None: only the original has this one.
    counterpart: str | None  # the original's output, or the value within it that stands in
    error: float | None  # None: it was not compared
    remark: str  # why it was not, or what else to know


@dataclass(frozen=True, repr=False)
class Comparison:
    """What `compare` returns. It prints as a short table, and a notebook also plots the error by layer.

    >>> compare(model, model, np.random.rand(3, 4)).to_dict()["ok"]
    True
    """

    error: float  # the largest difference over the largest ordinary output; infinite if one cannot be compared
    tolerance: float
    first: str | None  # the first layer that differs
    cause: str
    layers: tuple[LayerError, ...]
    outputs: tuple[OutputError, ...] = ()  # every output of both models
    remedy: str = ""

    @property
    def ok(self) -> bool:
        return self.error <= self.tolerance

    def to_dict(self) -> dict[str, object]:
        """Everything, in types that JSON holds. An error that is no finite number is None."""

        def plain(record: "Comparison | LayerError | OutputError") -> dict[str, object]:
            is_finite = record.error is not None and math.isfinite(record.error)
            return {**asdict(record), "error": record.error if is_finite else None}

        lists = {"layers": list(map(plain, self.layers)), "outputs": list(map(plain, self.outputs))}
        return {"ok": self.ok, **plain(self), **lists}

    def headline(self) -> str:
        if any(output.name is not None and output.error is None for output in self.outputs) and self.error == math.inf:
            return "The outputs differ, and not all can be compared."
        verdict = "agree" if self.ok else "differ"
        return f"The outputs {verdict}: the error is {self.error:.1e}, and the tolerance {self.tolerance:.0e}."

    def _rows(self) -> list[list[str]]:
        """The layers around the first that differs, or the last few, and then the outputs."""
        at = next((index for index, layer in enumerate(self.layers) if layer.name == self.first), len(self.layers))
        rows = [["", "Layer", "Counterpart", "Error"]]
        for layer in self.layers[max(at - _AROUND, 0) : at + _AROUND]:
            error = "-" if layer.error is None else f"{layer.error:.1e}"
            rows.append([">" if layer.name == self.first else "", layer.name, layer.counterpart or "none", error])
        rows.append(["", "Output", "Counterpart", "Error"])
        for output in self.outputs[:_MOST_OUTPUTS]:
            error = "-" if output.error is None else f"{output.error:.1e}"
            error += f" ({output.remark})" if output.remark else ""
            rows.append(["", output.name or "none", output.counterpart or "none", error])
        return [[printable(cell) for cell in row] for row in rows]

    def table(self) -> list[str]:
        rows = self._rows()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows]

    def __repr__(self) -> str:
        return "\n".join(
            [self.headline(), *([] if self.ok else [printable(f"{self.cause} {self.remedy}")]), *self.table()]
        )

    def _repr_html_(self) -> str:
        cell = '<td style="text-align:left;padding:0 1em;font-family:monospace">{}</td>'
        table = "".join(
            "<tr>" + "".join(cell.format(html.escape(text)) for text in row) + "</tr>" for row in self._rows()
        )
        cause = "" if self.ok else f"<div>{html.escape(self.cause)} {html.escape(self.remedy)}</div>"
        return f'<div class="mathjax_ignore"><b>{self.headline()}</b>{cause}{self._plot()}<table>{table}</table></div>'

    def _plot(self) -> str:
        """The error by layer, on a logarithmic scale from 1e-8 to 10."""

        def height(error: float) -> float:
            return 10 + 15 * (1 - min(max(math.log10(error or 1e-8), -8), 1))

        parts = [
            f'<line x1="45" x2="595" y1="{height(10.0**power)}" y2="{height(10.0**power)}" stroke="#8884"/>'
            f'<text x="2" y="{height(10.0**power) + 4}" font-size="11" fill="currentColor">1e{power}</text>'
            for power in (0, -2, -4, -6, -8)
        ]
        for index, layer in enumerate(self.layers):
            if layer.error is not None:
                colour, radius = ("#d32f2f", 5) if layer.name == self.first else ("#1565c0", 2.5)
                x = 50 + 540 * index / max(len(self.layers) - 1, 1)
                title = f"<title>{html.escape(layer.name)}: {layer.error:.1e}</title>"
                parts.append(
                    f'<circle cx="{x:.1f}" cy="{height(layer.error):.1f}" r="{radius}" fill="{colour}">{title}</circle>'
                )
        caption = '<text x="45" y="165" font-size="11" fill="currentColor">error by layer, in order of use</text>'
        return f'<div><svg width="600" height="170" role="img">{"".join(parts)}{caption}</svg></div>'
