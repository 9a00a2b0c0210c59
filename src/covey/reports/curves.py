"""Lines over rounds, time or bytes, each the mean over seeds with their range as a band."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from covey.core.metrics import PERSONALIZED
from covey.reports.panel import COLOURS, Panel, legend_below, wording
from covey.reports.traces import Series, Study, Trace
from covey.runs.history import evaluated_prefixes

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Line = tuple[NDArray[Any], NDArray[Any], NDArray[Any], NDArray[Any]]
"""x, y, and the band's lower and upper edge."""

_DASHES = ("-", "--", "-.", ":")  # which keep lines apart in grey print
_MOST_POINTS, _MOST_LINES, _MOST_METRICS = 400, 7, 6


def learning(study: Study, metric: str) -> Iterator[Panel]:
    splits = evaluated_prefixes(study.metrics)
    plain = (name for name in study.metrics if name.startswith(splits) and "_client_" not in name)
    others = [name for name in plain if name != metric and not name.endswith(f"_{PERSONALIZED}")]
    for name in [metric, *others][: _MOST_METRICS if len(_facets(study)) == 1 else 2]:
        yield from _panels(study, name, name, "round", functools.partial(_over_seeds, name))


def communication(study: Study, metric: str) -> Iterator[Panel]:
    first_rounds = [trace.series["bytes_up"][1][0] for trace in filter(_sends, study.traces)]
    sizes_differ = max(first_rounds, default=0) > 1.5 * min(first_rounds, default=0)
    if sizes_differ or any(trace.settings.get("compressor") for trace in study.traces):
        totals = {"uploaded": ["bytes_up"], "uploaded and downloaded": ["bytes_up", "bytes_down"]}
        for name, directions in totals.items():
            line = functools.partial(_against_bytes, metric, directions)
            yield from _panels(study, f"{metric} by bytes {name}", metric, f"MB {name}", line, xscale="log")


def timing(study: Study, metric: str) -> Iterator[Panel]:
    """Plots the metric against simulated time and client trips, since rounds of different timings differ in cost."""
    for name, label in {"simulated_seconds": "simulated seconds", "client_trips": "client trips"}.items():
        yield from _panels(study, f"{metric} by {label}", metric, label, functools.partial(_against, name, metric))


def _against(name: str, metric: str, traces: Sequence[Trace]) -> Line | None:
    traces = [trace for trace in traces if name in trace.series]
    if not (line := _over_seeds(metric, traces)):
        return None
    return np.mean([np.interp(line[0], *trace.series[name]) for trace in traces], axis=0), *line[1:]


def _sends(trace: Trace) -> bool:
    """Whether the run uploads updates, which the local-only and centralized baselines do not."""
    return "bytes_up" in trace.series and not (trace.settings.get("alone") or trace.settings.get("pooled"))


def clients(study: Study, metric: str) -> Iterator[Panel]:
    def line(traces: Sequence[Trace]) -> Line | None:
        median, low, high = (_over_seeds(f"{metric}_client_p{percent}", traces) for percent in (50, 10, 90))
        return (median[0], median[1], low[1], high[1]) if median and low and high else None

    yield from _panels(study, f"{metric} over clients", metric, "round", line)


def privacy(study: Study, metric: str) -> Iterator[Panel]:
    for name in ("epsilon", "clip"):
        yield from _panels(study, name, name, "round", functools.partial(_over_seeds, name), ylim=(0, None))


def resources(study: Study, metric: str) -> Iterator[Panel]:
    """Plots memory, threads and time, grouped by the first axis only, since the others hardly affect them."""
    for name, label in {"memory_mb": "memory, MB", "threads": "threads", "seconds": "seconds a round"}.items():
        groups = study.grouped(study.axes[:1])
        if lines := _lines(groups, functools.partial(_over_seeds, name)):
            settings = {"xlabel": "round", "ylabel": label, "ylim": (0, None)}
            yield Panel(name, "", functools.partial(_draw, lines, settings))


def _facets(study: Study) -> dict[str, dict[str, list[Trace]]]:
    """Groups the runs into a panel for each value of the later axes, unless all lines fit in one."""
    split = len(study.axes) if len(study.grouped(study.axes)) <= _MOST_LINES else 1
    return {title: study.grouped(study.axes[:split], runs) for title, runs in study.grouped(study.axes[split:]).items()}


def _panels(
    study: Study, name: str, y: str, x: str, line: Callable[[Sequence[Trace]], Line | None], **more: Any
) -> Iterator[Panel]:
    drawn = {title: _lines(groups, line) for title, groups in _facets(study).items()}
    curves = [curve for lines in drawn.values() for curve in lines.values() if curve]
    settings = {"xlabel": x, "ylabel": wording(y), **(_common_scale(curves) if curves else {}), **more}
    for title, lines in drawn.items():
        if lines:
            yield Panel(f"{name} {title}", title, functools.partial(_draw, lines, settings))


def _common_scale(lines: list[Line]) -> dict[str, Any]:
    """Returns one y scale for all panels: logarithmic if a diverging loss would flatten the other lines."""
    values = np.concatenate([line[2:] for line in lines], axis=None)
    if not (values := values[np.isfinite(values)]).size:
        return {}
    low, high = float(values.min()), float(values.max())
    if low > 0 and high > 20 and high > 50 * low:
        return {"yscale": "log", "ylim": (low / 1.3, min(high, 1e4 * low) * 1.3)}
    margin = (high - low or abs(high) or 1) / 20
    return {"ylim": (low - margin, high + margin)}


def _lines(groups: Mapping[str, list[Trace]], line: Callable[[Sequence[Trace]], Line | None]) -> dict[str, Line | None]:
    """Computes each group's line. An empty group keeps its place, so that colours match across panels."""
    lines = {label: line(traces) for label, traces in groups.items()}
    return lines if any(curve and np.isfinite(curve[1]).any() for curve in lines.values()) else {}


def _over_seeds(metric: str, traces: Sequence[Trace]) -> Line | None:
    """Averages a metric over seeds, up to the first that stopped early, whose leaving would show as a jump."""
    traces = [trace for trace in traces if metric in trace.series]
    end = min((len(trace.history) for trace in traces if trace.status == "done"), default=np.inf)
    series = (trace.series[metric] for trace in traces)
    return _mean_and_range(
        [(rounds[rounds <= end], values[rounds <= end]) for rounds, values in series if rounds[0] <= end]
    )


def _against_bytes(metric: str, directions: list[str], traces: Sequence[Trace]) -> Line | None:
    if not (any(map(_sends, traces)) and (line := _over_seeds(metric, traces))):
        return None
    spent = [
        (trace.series["bytes_up"][0], np.sum([trace.series[name][1] for name in directions], 0).cumsum() / 1e6)
        for trace in traces
        if trace.series
    ]
    return np.mean([np.interp(line[0], *curve) for curve in spent], axis=0), *line[1:]


def _mean_and_range(series: list[Series]) -> Line | None:
    """Returns the mean and range of the finite values at each round. Long series are thinned by averaging."""
    if not series:
        return None
    rounds = np.unique(np.concatenate([xs for xs, _ in series]))
    table = np.ma.masked_invalid(np.full((len(series), len(rounds)), np.nan))
    for row, (xs, values) in zip(table, series, strict=True):
        row[rounds.searchsorted(xs)] = np.ma.masked_invalid(values)
    starts = np.arange(0, len(rounds), -(-len(rounds) // _MOST_POINTS))
    columns = (rounds, *(stat.filled(np.nan) for stat in (table.mean(0), table.min(0), table.max(0))))
    x, y, low, high = (np.add.reduceat(column, starts) / np.diff(starts, append=len(rounds)) for column in columns)
    return x, y, low, high


def _draw(lines: Mapping[str, Line | None], settings: Mapping[str, Any], axes: "Axes") -> None:
    from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

    handles = {}
    for index, (label, line) in enumerate(lines.items()):
        if line:
            colour, marker = COLOURS[index % len(COLOURS)], "o" if len(line[0]) < 12 else ""
            [handles[label]] = axes.plot(
                *line[:2], linestyle=_DASHES[index % len(_DASHES)], color=colour, marker=marker, markersize=3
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
        axes.set_xlim(left=0)
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    axes.grid(alpha=0.25)
    legend_below(axes, handles)
