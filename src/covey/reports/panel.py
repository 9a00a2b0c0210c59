"""One set of axes, which can stand alone on a page or beside others in a figure."""

import io
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

from covey.errors import printable
from covey.storage.folders import SIGNATURE

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
"""Okabe and Ito's, which stay apart for the colour-blind."""
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # names are users' text
    "text.usetex": False,
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "lines.linewidth": 1.4,
    "pdf.fonttype": 42,  # journals refuse Type 3 fonts
    "svg.fonttype": "none",  # the browser has more glyphs than matplotlib
    "svg.hashsalt": "covey",
}


class Panel(NamedTuple):
    name: str
    title: str
    draw: Callable[["Axes"], None]


def wording(text: str, *, plain: bool = True, most: int = 48) -> str:
    """Makes text fit for an axis label. With `plain`, as for a metric's name, underscores become spaces."""
    text = printable(
        re.sub(r"\bau(roc|prc)\b", lambda word: word[0].upper(), text.replace("_", " ")) if plain else text
    )
    return text if len(text) <= most else f"{text[: most - 1]}…"


def legend_below(axes: "Axes", handles: Mapping[str, Any]) -> None:
    if any(handles):
        labels = [wording(label, plain=False) for label in handles][: 3 * len(COLOURS)]
        columns = max(1, min(4, 52 // (max(map(len, labels)) + 6)))
        place: dict[str, Any] = {"loc": "upper center", "bbox_to_anchor": (0.45, -0.19), "columnspacing": 1.2}
        axes.legend([*handles.values()][: len(labels)], labels, frameon=False, ncols=columns, **place)


@contextmanager
def styled() -> Iterator[None]:
    import matplotlib

    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|constrained_layout|Data has no positive")
        yield


def figure_of(panels: Sequence[Panel]) -> "Figure":
    from matplotlib.figure import Figure

    class NotebookFigure(Figure):
        """A figure that a notebook can show without pyplot, which would keep every figure alive."""

        def _repr_png_(self) -> bytes:
            return rendered(self, "png", dpi=110)

        def savefig(self, *arguments: Any, **options: Any) -> None:
            with styled():
                super().savefig(*arguments, **options)

    columns = 2 if len(panels) == 4 else min(3, len(panels))
    rows = -(-len(panels) // columns)
    with styled():
        figure = NotebookFigure(figsize=(4.4 * columns, 3.4 * rows), layout="constrained")
        for number, panel in enumerate(panels, 1):
            panel.draw(axes := figure.add_subplot(rows, columns, number))
            axes.set_title(wording(panel.title, plain=False))
    return figure


def rendered(figure: "Figure", format: str, dpi: int = 300) -> bytes:
    stream, undated = io.BytesIO(), {"svg": {"Date": None}, "pdf": {"CreationDate": None}}
    figure.savefig(stream, format=format, dpi=dpi, metadata={"Creator": SIGNATURE, **undated.get(format, {})})
    return stream.getvalue()
