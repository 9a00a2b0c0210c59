"""Lines over rounds or bytes, each the mean over seeds with their range as a band."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from covey.reports.panel import Panel, wording
from covey.reports.traces import Series, Study, Trace

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Line = tuple[NDArray[Any], NDArray[Any], NDArray[Any], NDArray[Any]]
"""x, y, and the band's lower and upper edge."""

# Okabe and Ito's colours, which stay apart for the colour-blind. The dashes do so in grey print.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_DASHES = ("-", "--", "-.", ":")
_MOST_POINTS, _MOST_LINES, _MOST_METRICS = 400, 7, 6
_SPLITS = ("test_", "validation_", "train_")


def learning(study: Study, metric: str) -> Iterator[Panel]:
    plain = (name for name in study.metrics if name.startswith(_SPLITS) and "_client_" not in name)
    others = [name for name in plain if name != metric and not name.endswith("_personalized")]
    for name in [metric, *others][: _MOST_METRICS if len(_facets(study)) == 1 else 2]:
        yield from _panels(study, name, name, "round", functools.partial(_over_seeds, name))


def traffic(study: Study, metric: str) -> Iterator[Panel]:
    first_rounds = {own.series["bytes_up"][1][0] for own in study.traces if "bytes_up" in own.series}
    if any(own.settings.get("compressor") for own in study.traces) or max(first_rounds, default=0) > 1.5 * min(
        first_rounds, default=0
    ):
        for name, directions in {
            "uploaded": ["bytes_up"],
            "uploaded and downloaded": ["bytes_up", "bytes_down"],
        }.items():
            line = functools.partial(_against_bytes, metric, directions)
            yield from _panels(study, f"{metric} by bytes {name}", metric, f"MB {name}", line, xscale="log")


def clients(study: Study, metric: str) -> Iterator[Panel]:
    def line(traces: Sequence[Trace]) -> Line | None:
        found = [_over_seeds(f"{metric}_client_p{percent}", traces) for percent in (50, 10, 90)]
        return (found[0][0], found[0][1], found[1][1], found[2][1]) if found[0] and found[1] and found[2] else None

    yield from _panels(study, f"{metric} over clients", metric, "round", line)


def privacy(study: Study, metric: str) -> Iterator[Panel]:
    for name in ("epsilon", "clip"):
        yield from _panels(study, name, name, "round", functools.partial(_over_seeds, name), ylim=(0, None))


def resources(study: Study, metric: str) -> Iterator[Panel]:
    """Over all but the first axis too, since these hardly depend on the others."""
    for name, label in {"memory_mb": "memory, MB", "threads": "threads", "seconds": "seconds a round"}.items():
        groups = study.grouped(study.axes[:1])
        if lines := _lines(groups, functools.partial(_over_seeds, name)):
            yield Panel(
                name, "", functools.partial(_draw, lines, {"xlabel": "round", "ylabel": label, "ylim": (0, None)})
            )


def _facets(study: Study) -> dict[str, dict[str, list[Trace]]]:
    """A panel for each value of the later axes, unless all lines fit in one."""
    split = len(study.axes) if len(study.grouped(study.axes)) <= _MOST_LINES else 1
    return {title: study.grouped(study.axes[:split], own) for title, own in study.grouped(study.axes[split:]).items()}


def _panels(
    study: Study, name: str, y: str, x: str, line: Callable[[Sequence[Trace]], Line | None], **more: Any
) -> Iterator[Panel]:
    drawn = {title: _lines(groups, line) for title, groups in _facets(study).items()}
    every = [own for lines in drawn.values() for own in lines.values() if own]
    settings = {"xlabel": x, "ylabel": wording(y), **(_common_scale(every) if every else {}), **more}
    for title, lines in drawn.items():
        if lines:
            yield Panel(f"{name} {title}", title, functools.partial(_draw, lines, settings))


def _common_scale(lines: list[Line]) -> dict[str, Any]:
    """One for all panels of a figure. A loss that runs away would flatten the others, so it gets a logarithmic one."""
    values = np.concatenate([own[2:] for own in lines], axis=None)
    if not (values := values[np.isfinite(values)]).size:
        return {}
    low, high = float(values.min()), float(values.max())
    if low > 0 and high > 20 and high > 50 * low:
        return {"yscale": "log", "ylim": (low / 1.3, min(high, 1e4 * low) * 1.3)}
    margin = (high - low or abs(high) or 1) / 20
    return {"ylim": (low - margin, high + margin)}


def _lines(groups: Mapping[str, list[Trace]], line: Callable[[Sequence[Trace]], Line | None]) -> dict[str, Line | None]:
    """A group with nothing to draw keeps its place, and so each its colour."""
    lines = {label: line(traces) for label, traces in groups.items()}
    return lines if any(own and np.isfinite(own[1]).any() for own in lines.values()) else {}


def _over_seeds(metric: str, traces: Sequence[Trace]) -> Line | None:
    """It ends with the first seed that was stopped early, or a jump would show only that this seed has left."""
    traces = [own for own in traces if metric in own.series]
    end = min((len(own.history) for own in traces if own.status == "done"), default=np.inf)
    series = (own.series[metric] for own in traces)
    return _merged([(rounds[rounds <= end], values[rounds <= end]) for rounds, values in series if rounds[0] <= end])


def _against_bytes(metric: str, directions: list[str], traces: Sequence[Trace]) -> Line | None:
    if not (line := _over_seeds(metric, traces)):
        return None
    spent = [
        (own.series["bytes_up"][0], np.sum([own.series[name][1] for name in directions], 0).cumsum() / 1e6)
        for own in traces
        if own.series
    ]
    return np.mean([np.interp(line[0], *own) for own in spent], axis=0), *line[1:]


def _merged(series: list[Series]) -> Line | None:
    """At each round, over the runs that have a finite value there. Long ones are thinned by averaging."""
    if not series:
        return None
    rounds = np.unique(np.concatenate([own[0] for own in series]))
    table = np.ma.masked_invalid(np.full((len(series), len(rounds)), np.nan))
    for row, (own, values) in zip(table, series, strict=True):
        row[rounds.searchsorted(own)] = np.ma.masked_invalid(values)
    starts = np.arange(0, len(rounds), -(-len(rounds) // _MOST_POINTS))
    columns = (rounds, *(own.filled(np.nan) for own in (table.mean(0), table.min(0), table.max(0))))
    x, y, low, high = (np.add.reduceat(own, starts) / np.diff(starts, append=len(rounds)) for own in columns)
    return x, y, low, high


def _draw(lines: Mapping[str, Line | None], settings: Mapping[str, Any], axes: "Axes") -> None:
    from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

    handles = {}
    for at, (label, line) in enumerate(lines.items()):
        if line:
            colour, marker = _COLOURS[at % len(_COLOURS)], "o" if len(line[0]) < 12 else ""
            [handles[label]] = axes.plot(
                *line[:2], linestyle=_DASHES[at % len(_DASHES)], color=colour, marker=marker, markersize=3
            )
            axes.fill_between(line[0], *line[2:], color=colour, alpha=0.15, linewidth=0)
    axes.set(**settings)
    for axis in (axes.xaxis, axes.yaxis):
        if axis.get_scale() == "log":  # its usual labels are TeX, which is off so that users' names stay text
            low, high = axis.get_view_interval()
            axis.set_major_locator(LogLocator(subs=(1,) if high > 100 * low else (1, 2, 5)))
            axis.set_major_formatter("{x:,g}")
            axis.set_minor_formatter(NullFormatter())
    if settings["xlabel"] == "round":
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    axes.grid(alpha=0.25)
    if any(handles):
        labels = [wording(own, plain=False) for own in handles][: 3 * _MOST_LINES]
        columns = max(1, min(4, 52 // (max(map(len, labels)) + 6)))
        place: dict[str, Any] = {
            "loc": "upper center",
            "bbox_to_anchor": (0.45, -0.19),
            "ncols": columns,
            "columnspacing": 1.2,
        }
        axes.legend([*handles.values()][: len(labels)], labels, frameon=False, **place)
