"""Shows the sites' summaries: one site's as text, and all of them side by side on a page."""

import functools
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Mapping
from datetime import datetime
from statistics import median
from typing import TYPE_CHECKING, Any

import numpy as np

from covey.data.spelling import folded
from covey.deploy.statistics.pooling import Summaries, column_at_each, disjoint_sites, moments_of_others, pooled_values
from covey.deploy.statistics.summary import Column, Summary
from covey.errors import printable
from covey.reports.page import html_page, html_picture
from covey.reports.panel import COLOURS, Panel, figure_of, legend_below, wording
from covey.reports.tables import Table

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_HELD_BACK = "held back"
_MOST_FIGURES, _MOST_ROWS, _MOST_VALUES = 36, 500, 20
_SHIFT = 1.0
"""A site's mean is flagged if it is over this many of the other sites' standard deviations from theirs."""
_MORE_MISSING, _OTHER_SHARES = 0.2, 0.3
"""A site's share of missing cells, or of one value, is flagged if it exceeds the other sites' by this much."""


def as_text(summary: Summary, label: str) -> str:
    """Lists all that the summary tells of the data."""
    sizes = "".join(f", {_count(size)} {split}" for split, size in summary.held_out.items())
    lines = [f"{summary.rows:,} training rows{sizes}. Counts below {summary.min_count} are held back."]
    lines += [f"inputs of shape {list(summary.input_shape)}"] if summary.input_shape else []
    for name, column in (summary.columns | ({label: summary.label} if summary.label else {})).items():
        parts = [f"missing {_count(column.missing)}", *[f"shape {list(column.shape)}"] * bool(column.shape)]
        if column.values is None:
            parts.append(
                ", ".join(f"{mean:.4g} ± {sd:.4g}" for mean, sd in column.moments or ()) or f"mean {_HELD_BACK}"
            )
            parts.append(", ".join(f"from {at * (column.width or 0):g}: {count:,}" for at, count in column.bins))
        parts.append(", ".join(f"{printable(value)}: {_count(count)}" for value, count in column.values or ()))
        lines.append(f"{printable(name)}: {'; '.join(filter(None, parts))}")
    return "\n".join(lines)


def _count(count: int | None) -> str:
    return _HELD_BACK if count is None else f"{count:,}"


def _named_columns(summaries: Summaries, label: str) -> dict[str, dict[str, Column]]:
    features = dict.fromkeys(name for summary in summaries.values() for name in summary.columns)
    columns = {label: column_at_each(summaries, None)} | {name: column_at_each(summaries, name) for name in features}
    return {name: each for name, each in columns.items() if each}


def differences(summaries: Summaries, label: str) -> list[tuple[str, str, str]]:
    """Returns the column, the site and the difference, for each that is large."""
    return [
        (name, site, what)
        for name, columns in _named_columns(summaries, label).items()
        for site, what in _differences(summaries, columns)
    ]


def _differences(summaries: Summaries, columns: Mapping[str, Column]) -> Iterator[tuple[str, str]]:
    yield from ((site, "is absent, so the plan leaves it out") for site in summaries if site not in columns)
    if len(columns) < 2:
        return
    if pair := disjoint_sites(columns):
        yield pair[1], f"shares no value with {pair[0]}: {pooled_values([columns[pair[1]]])[:8]}"
    missing = {site: (column.missing or 0) / summaries[site].rows for site, column in columns.items()}
    usual_missing, other_shares = _medians_of_others(missing), _shares_at_others(summaries, columns)
    other_moments = moments_of_others(summaries, columns)
    for site, column in columns.items():
        if missing[site] >= 1:
            yield site, "is empty, so this site cannot join with it"
        elif missing[site] > usual_missing[site] + _MORE_MISSING:
            yield site, f"is missing in {missing[site]:.0%} of rows, and elsewhere in {usual_missing[site]:.0%}"
        if column.moments and site in other_moments:
            (mean, deviation), (other_mean, other_deviation) = column.moments[0], other_moments[site]
            if not deviation and other_deviation:
                yield site, f"is always {mean:g}, and elsewhere {other_mean:.4g} ± {other_deviation:.3g}"
            elif abs(mean - other_mean) > _SHIFT * other_deviation:
                yield site, f"has the mean {mean:.4g}, and elsewhere {other_mean:.4g} ± {other_deviation:.3g}"
        if column.values is None and not column.moments and missing[site] < 1:
            yield site, "has its mean held back, so the plan's is that of the other sites"
        for value, count in column.values or ():
            share, elsewhere = (count or 0) / summaries[site].rows, other_shares.get((site, folded(value)))
            if elsewhere is not None and share > elsewhere + _OTHER_SHARES:
                yield site, f"is {printable(value)} in {share:.0%} of rows, and elsewhere in {elsewhere:.0%}"


def _medians_of_others(values: Mapping[str, float]) -> dict[str, float]:
    """Returns, for each site, the median of the other sites' values. Only the middle three or four can matter."""
    trimmed = max(0, (len(values) - 3) // 2)
    middle = sorted(values.values())[trimmed : len(values) - trimmed]
    places = {site: min(bisect_left(middle, value), len(middle) - 1) for site, value in values.items()}
    return {site: median(middle[:place] + middle[place + 1 :]) for site, place in places.items()}


def _shares_at_others(summaries: Summaries, columns: Mapping[str, Column]) -> dict[tuple[str, str], float]:
    """Returns, by site and folded value, that value's share of the other sites' rows.

    Sites that hold its count back are left out. A site that does not list the value has few of it, and counts as 0.
    """
    counts = {site: {folded(value): count for value, count in column.values or ()} for site, column in columns.items()}
    all_rows, totals, held_back_rows = sum(summaries[site].rows for site in columns), Counter[str](), Counter[str]()
    for site in columns:
        for value, count in counts[site].items():
            totals[value] += count or 0
            held_back_rows[value] += summaries[site].rows if count is None else 0
    return {
        (site, value): (totals[value] - count) / rows
        for site in columns
        for value, count in counts[site].items()
        if count is not None and (rows := all_rows - held_back_rows[value] - summaries[site].rows)
    }


def as_page(
    summaries: Summaries, label: str, large: list[tuple[str, str, str]], title: str, absent: list[str]
) -> bytes:
    """Returns the HTML page. `large` is the result of `differences`."""
    columns, flagged = _named_columns(summaries, label), {name for name, *_ in large}
    names = sorted(columns, key=lambda name: name != label and name not in flagged)[:_MOST_ROWS]

    def by_site(cell: Any, chosen: list[str]) -> str:
        rows = [
            [name, *(cell(columns[name][site], summaries[site]) if site in columns[name] else "" for site in summaries)]
            for name in chosen
        ]
        return Table(["column", *summaries], rows).html()

    sizes = [
        [
            site,
            f"{each.rows:,}",
            ", ".join(f"{_count(size)} {split}" for split, size in each.held_out.items()),
            str(each.min_count),
            ", ".join(map(" ".join, each.versions.items())),
        ]
        for site, each in summaries.items()
    ]
    drawn = [name for name in names if any(column.bins or column.values for column in columns[name].values())]
    panels = (Panel(name, name, functools.partial(_draw, summaries, columns[name])) for name in drawn[:_MOST_FIGURES])
    numbers = [name for name in names if any(column.values is None for column in columns[name].values())]
    sections = {
        "differences": (
            "Where sites differ",
            Table(["column", "site", ""], large[:_MOST_ROWS], 2).html() if large else "<p>Nothing stands out.</p>",
        ),
        "sites": ("Sites", Table(["site", "training rows", "held out", "holds back below", "versions"], sizes).html()),
        "missing": ("Missing values", by_site(_missing_share, names)),
        "moments": ("Means and deviations", by_site(_mean_and_deviation, numbers)),
        "figures": (
            "Distributions",
            '<p class="note">What a site holds back is not drawn, so its shares may add up to less than 1.</p>'
            f'<div class="figures">{"".join(html_picture(figure_of([panel]), panel.name) for panel in panels)}</div>',
        ),
    }
    note = (
        f"The training rows of {len(summaries)} sites, before any with gaps are dropped, as of {datetime.now():%F %R}"
    )
    return html_page(title, note, sections, f"Nothing has come from {', '.join(absent)}." if absent else "")


def _missing_share(column: Column, summary: Summary) -> str:
    return "" if column.shape else _HELD_BACK if column.missing is None else f"{column.missing / summary.rows:.0%}"


def _mean_and_deviation(column: Column, summary: Summary) -> str:
    moments = column.moments or []
    return ", ".join(f"{mean:.4g} ± {sd:.3g}" for mean, sd in moments[:3]) + ", ..." * (len(moments) > 3) or _HELD_BACK


def _draw(summaries: Summaries, columns: Mapping[str, Column], axes: "Axes") -> None:
    values, handles = pooled_values(columns.values())[:_MOST_VALUES], dict[str, Any]()
    for index, (site, column) in enumerate(columns.items()):
        colour = COLOURS[list(summaries).index(site) % len(COLOURS)]
        rows = max(1, summaries[site].rows - (column.missing or 0))
        if values:
            counts, width = {folded(value): count for value, count in column.values or ()}, 0.8 / len(columns)
            shares = [(counts.get(folded(value)) or 0) / rows for value in values]
            handles[site] = axes.bar(
                np.arange(len(values)) - 0.4 + width * index, shares, width, align="edge", color=colour
            )
        elif column.bins and column.width:
            starts, amounts = np.array(column.bins, float).T
            is_constant = not (column.moments and column.moments[0][1])
            if is_constant:
                handles[site] = axes.axvline(starts[0] * column.width, color=colour, linewidth=2)
            else:
                heights = amounts / rows / column.width
                axes.bar(starts * column.width, heights, column.width, align="edge", color=colour, alpha=0.2)
                handles[site] = axes.hlines(heights, starts * column.width, (starts + 1) * column.width, colour)
    if values:
        axes.set_xticks(
            range(len(values)),
            [wording(printable(value), plain=False, most=12) for value in values],
            rotation=45 * (len(values) > 5),
        )
    axes.set_ylabel("share of the site's rows" if values else "density")
    legend_below(axes, handles)
