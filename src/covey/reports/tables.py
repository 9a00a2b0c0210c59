"""A report's tables, as HTML, CSV and LaTeX."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from html import escape
from statistics import fmean, stdev
from typing import Any, TypeAlias

from covey.errors import printable
from covey.storage.csv_table import encode_csv
from covey.storage.folders import SIGNATURE
from covey.sweeps.results import spread

Cell: TypeAlias = str | list[float]
"""Text, or a value for each seed."""

_TEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}", "*": "{*}"}
)


@dataclass(frozen=True)
class Table:
    head: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    labels: int = 1
    """How many of the first columns name the row."""

    def html(self) -> str:
        def cells(row: Sequence[Cell]) -> Iterator[str]:
            for index, cell in enumerate(row):
                tag = "th" if index < self.labels else "td"
                yield f"<{tag}>{escape(cell if isinstance(cell, str) else spread(cell))}</{tag}>"

        body = "".join(f"<tr>{''.join(cells(row))}</tr>" for row in self.rows)
        head = "".join(f"<th>{escape(text)}</th>" for text in self.head)
        return (
            f'<div class="table" tabindex="0"><table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table></div>'
        )

    def csv(self) -> bytes:
        """Each column of values becomes two: their mean, and their standard deviation as `<name>_sd`."""
        columns: list[list[Any]] = []
        for name, *cells in zip(self.head, *self.rows, strict=True):
            if isinstance(cells[0], str):
                columns.append([name, *cells])
            else:
                columns.append([name, *(fmean(values) if values else None for values in cells)])
                columns.append([f"{name}_sd", *(stdev(values) if values[1:] else None for values in cells)])
        return encode_csv(zip(*columns, strict=True))

    def latex(self) -> bytes:
        """Returns a `tabular` for the package booktabs."""

        def text(cell: Cell) -> str:
            if isinstance(cell, str):
                return printable(cell).translate(_TEX)
            return "$" + spread(cell).replace("±", r"\pm") + "$" if cell else "--"

        head, *rows = (" & ".join(map(text, row)) + r" \\" for row in (self.head, *self.rows))
        begin = rf"\begin{{tabular}}{{{'l' * self.labels}{'r' * (len(self.head) - self.labels)}}}"
        lines = [f"% {SIGNATURE}", begin, r"\toprule", head, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}", ""]
        return "\n".join(lines).encode(errors="replace")
