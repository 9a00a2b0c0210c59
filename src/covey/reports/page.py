"""Writes a report as one self-contained HTML page, with no script."""

import base64
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from datetime import datetime
from html import escape
from importlib.resources import files
from itertools import islice, starmap
from pathlib import Path
from typing import TYPE_CHECKING

from covey.core.metrics import PERSONALIZED
from covey.errors import SettingsError
from covey.reports.figures import MOST_PANELS, SECTIONS, marked
from covey.reports.panel import Panel, figure_of, rendered
from covey.reports.tables import Cell, Table
from covey.reports.traces import Source, Study, last_values
from covey.runs.fingerprint import dotted
from covey.runs.history import evaluated_prefixes
from covey.runs.labels import shown
from covey.storage.folders import SIGNATURE, write_signed
from covey.sweeps.results import tally

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_MOST_COLUMNS, _MOST_OPEN_ROWS = 24, 24


def report(
    source: Source | Iterable[Source],
    out: str | os.PathLike[str] = "report.html",
    *,
    metric: str | None = None,
    figures: str | os.PathLike[str] | None = None,
    unprotected: bool = False,
) -> Path:
    """Write the page of runs, sweeps or their folders, finished or not. The folder `figures` gets
    each figure as PNG and PDF, and each table as CSV and LaTeX.

    Of a private run it shows only what epsilon covers, unless asked for the `unprotected` metrics too.
    """
    page, study = Path(out).expanduser(), Study(source, unprotected=unprotected)
    if page.suffix.lower() not in (".html", ".htm"):
        raise SettingsError(f"{page} should end in .html. For PNG and PDF files, name a folder for the figures.")
    metric = study.headline(metric)
    exported: dict[Path, bytes] = {}

    def picture(panel: Panel, number: str) -> str:
        figure = marked(figure_of([panel]), study)
        name = re.sub(r"[^a-z0-9]+", "-", f"{number} {panel.name}".lower()).strip("-")[:100]
        if figures:
            for suffix in ("png", "pdf"):
                exported[Path(figures).expanduser() / f"{name}.{suffix}"] = rendered(figure, suffix)
        return html_picture(figure, panel.name)

    def table(name: str, content: Table) -> str:
        forms = {"CSV": ("csv", "text/csv", content.csv()), "LaTeX": ("tex", "text/x-tex", content.latex())}
        links = []
        for form, (suffix, media_type, encoded) in forms.items():
            if figures:
                exported[Path(figures).expanduser() / f"table-{name}.{suffix}"] = encoded
            address = f"data:{media_type};base64,{base64.b64encode(encoded).decode()}"
            links.append(f'<a download="table-{name}.{suffix}" href="{address}">{form}</a>')
        text = f'{content.html()}<p class="note">{" · ".join(links)}</p>'
        is_long = name != "results" and len(content.rows) > _MOST_OPEN_ROWS
        return f"<details><summary>{name.replace('-', ' ').capitalize()}</summary>{text}</details>" if is_long else text

    results, note = _results(study, metric)
    sections = {"results": ("Results", f'<p class="note">{escape(note)}</p>{table("results", results)}')}
    for kind, section in SECTIONS.items():
        if panels := list(islice(section.panels(study, metric or ""), MOST_PANELS + 1)):
            note = section.note
            if len(panels) > MOST_PANELS:
                note += f" Only the first {MOST_PANELS} are shown."
            pictures = (picture(panel, f"{kind}-{number}") for number, panel in enumerate(panels[:MOST_PANELS], 1))
            body = f'<p class="note">{escape(note)}</p><div class="figures">{"".join(pictures)}</div>'
            sections[kind] = section.title, body + "".join(starmap(table, section.tables(study, metric or "").items()))
    if problems := _problems(study):
        sections["problems"] = "What went wrong", problems
    if settings := _settings(study):
        sections["settings"] = "Settings", settings
    status = f"{tally(run.status for run in study.traces)}, as of {datetime.now():%F %R}"
    text = html_page(study.title, status, sections, study.caution)
    twins = {path: path.with_suffix(".tex") for path in exported if path.suffix == ".csv"}
    write_signed({page: text, **exported}, also_ours=_POLICY.encode(), signed_by=twins)
    return page


def html_picture(figure: "Figure", name: str) -> str:
    source = f"data:image/svg+xml;base64,{base64.b64encode(rendered(figure, 'svg')).decode()}"
    return f'<img alt="{escape(name.strip())}" width="440" height="340" src="{source}">'


def html_page(title: str, note: str, sections: Mapping[str, tuple[str, str]], caution: str = "") -> bytes:
    """Each section has a heading and its HTML, under its anchor's name."""
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}"><link rel="icon" href="data:,">
<meta name="generator" content="{SIGNATURE}">
<title>{escape(title)}</title><style>{files("covey.reports").joinpath("page.css").read_text()}</style></head><body>
<header><h1>{escape(title)}</h1><p class="note">{escape(note)}</p>
{f"<p><strong>{escape(caution)}</strong></p>" if caution else ""}
<nav>{"".join(f'<a href="#{name}">{heading}</a>' for name, (heading, _) in sections.items())}</nav></header><main>
{"".join(f'<section id="{name}"><h2>{heading}</h2>{body}</section>' for name, (heading, body) in sections.items())}
</main></body></html>
""".encode(errors="replace")


def _results(study: Study, metric: str | None) -> tuple[Table, str]:
    """Returns the table of each method's last metrics and best round, and a note on how to read it."""
    held_out = tuple(prefix for prefix in evaluated_prefixes(study.metrics) if prefix != "train_")
    plain = [name for name in study.metrics if name.startswith(held_out) and "_client_" not in name]
    plain = [name for name in plain if not name.endswith(f"_{PERSONALIZED}")]
    metrics = [
        name for name in dict.fromkeys([metric, *plain[:8], "train_loss", "epsilon"]) if name and name in study.metrics
    ]
    note, best_columns = "Last values, as the mean ± the standard deviation over seeds.", []
    if metric:
        on_validation = metric.replace("test_", "validation_", 1)
        chosen_by = on_validation if on_validation in study.metrics else metric
        best_columns = ["best round", f"{metric} there"]
        note += f" The best round is each seed's by {chosen_by}"
        note += ", so the value there is optimistic." if chosen_by == metric else "."
    if study.compares_fine_tuning:
        note += " A run that fine-tunes is shown after its fine-tuning, here and below."
    rows = []
    for traces in study.grouped(study.axes).values():
        row: list[Cell] = [*(traces[0].labels[axis] for axis in study.axes)]
        row += (last_values(traces, name) for name in metrics)
        if metric:
            best = [pair for trace in traces if (pair := trace.best(metric, chosen_by))]
            row += [round for round, _ in best], [value for _, value in best]
        rounds = sorted({len(trace.history) for trace in traces})
        reached = " to ".join(dict.fromkeys(f"{count:,}" for count in (rounds[0], rounds[-1])))
        rows.append([*row, reached, tally(trace.status for trace in traces)])
    return Table([*study.axes, *metrics, *best_columns, "rounds", "runs"], rows, len(study.axes)), note


def _problems(study: Study) -> str:
    reasons = defaultdict(list)
    for trace in filter(lambda trace: trace.reason, study.traces):
        reasons[trace.status, trace.reason].append(", ".join(f"{key}={label}" for key, label in trace.labels.items()))
    return "".join(
        f"<details><summary>{escape(f'{status}: {cells[0]}')}{f' and {len(cells) - 1} more' if len(cells) > 1 else ''}"
        "</summary>"
        f"<pre>{escape(reason)}</pre><p class='note'>{escape('; '.join(cells[1:]))}</p></details>"
        for (status, reason), cells in reasons.items()
    )


def _settings(study: Study) -> str:
    groups = {
        label: next((trace for trace in traces if trace.settings), None)
        for label, traces in study.grouped(study.axes).items()
    }
    known = {
        label: dict(dotted({**trace.settings, "execution": trace.shown.get("execution")}))
        for label, trace in groups.items()
        if trace
    }
    names = [
        name
        for name in dict.fromkeys(name for values in known.values() for name in values)
        if name != "seed" or len(groups) == len(study.traces)
    ]
    differing = [name for name in names if len({shown(values.get(name)) for values in known.values()}) > 1]
    if not (first := next(iter(known.values()), None)):
        return ""
    shared = [name for name in names if name not in differing and first.get(name) not in (None, [])]
    common = Table(["setting", "value"], [[name, shown(first[name])] for name in shared]).html()
    rows = [
        [label, *(shown(values[name]) if name in values else "" for name in differing[:_MOST_COLUMNS])]
        for label, values in known.items()
    ]
    hidden = len(differing) - _MOST_COLUMNS
    more = f'<p class="note">{hidden} more differ.</p>' if hidden > 0 else ""
    different = Table(["", *differing[:_MOST_COLUMNS]], rows).html() + more if differing else ""
    summary = "Those that all share" if differing else "All settings"
    return f"{different}<details><summary>{summary}</summary>{common}</details>"
