"""A sweep's folder (`sweep.json`, `results.csv` and a run folder for each cell), and its results as a table."""

import json
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, overload

from covey.core import ClientId
from covey.errors import SettingsError, StorageError, aligned, printable
from covey.runs.client_metrics import FEW_CLIENTS, ClientMetrics, values_by_client
from covey.runs.files import FORMAT_VERSION, is_coveys_json, read_manifest
from covey.runs.folder import RunFolder
from covey.runs.history import after_fine_tuning, headline
from covey.runs.protection import WITHHELD, PrivacyScope
from covey.storage.csv_table import CsvTable
from covey.storage.folders import OwnedFolder, write_whole

MANIFEST, TABLE, OUTCOME = "sweep.json", "results.csv", "outcome.json"


class SweepFolder(OwnedFolder):
    """A sweep's folder. Overwriting starts a new generation, which hides old runs until new ones replace them."""

    kind = "sweep"

    def read_manifest(self) -> dict[str, Any] | None:
        return read_manifest(self.path / MANIFEST, "Restore it, or start over with --overwrite.")

    def write_manifest(self, manifest: Mapping[str, Any]) -> None:
        self.claim(MANIFEST)
        write_whole(self.path / MANIFEST, json.dumps({"format_version": FORMAT_VERSION, **manifest}, indent=1).encode())

    def read_outcome(self, cell: str) -> dict[str, Any]:
        outcome = read_manifest(self.path / cell / OUTCOME, "Delete it, and run the sweep again.")
        return {"stamp": None, "generation": "", **(outcome or {})}

    def write_outcome(self, cell: str, outcome: Mapping[str, Any]) -> None:
        text = json.dumps({"format_version": FORMAT_VERSION, **outcome}, indent=2)
        write_whole(self.path / cell / OUTCOME, text.encode(), private=True)

    def _unmarked(self) -> set[str]:
        if not is_coveys_json(self.path / MANIFEST):
            return set()
        files = (path for name in (OUTCOME, "experiment.json") for path in self.path.glob(f"*/{name}"))
        return {MANIFEST, TABLE, *(path.parent.name for path in files if is_coveys_json(path))}


class Results(Sequence[dict[str, Any]]):
    """One row for each cell: its settings, `status`, `reason`, last metrics and `folder`. Print it for a summary.

    A status is `done`, `diverged`, `failed`, `invalid`, or `pending` for a cell that has not ended.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._folder = SweepFolder(folder)
        self.folder = self._folder.path
        if not (manifest := self._folder.read_manifest()):
            raise SettingsError(
                f"{folder} is not a sweep's folder, as it has no {MANIFEST}. Name the one given to --out."
            )
        self.labels: list[dict[str, str]] = [cell["labels"] for cell in manifest["cells"]]
        self._cells, self._stamp = manifest["cells"], manifest["stamp"]
        self._generation = manifest.get("generation", "")
        self._base, self._protections = manifest["base"] or {}, dict[str, PrivacyScope]()
        self._rows = [self._row(cell) for cell in self._cells]

    def __len__(self) -> int:
        return len(self._rows)

    @overload
    def __getitem__(self, index: int) -> dict[str, Any]: ...
    @overload
    def __getitem__(self, index: slice) -> list[dict[str, Any]]: ...
    def __getitem__(self, index: int | slice) -> Any:
        return self._rows[index]

    def refresh(self, index: int) -> dict[str, Any]:
        self._rows[index] = self._row(self._cells[index])
        return self._rows[index]

    def is_current(self, cell: str) -> bool:
        """False if the run in that cell's folder is from before the sweep was overwritten."""
        return bool(self._folder.read_outcome(cell)["generation"] == self._generation)

    def protection_of(self, cell: str) -> PrivacyScope:
        return self._protections[cell]

    def write_csv(self, path: str | os.PathLike[str] | None = None, *, unprotected: bool = False) -> Path:
        """By default as `results.csv` in the sweep's folder.

        Of a private run it has only what epsilon covers. The `unprotected` metrics get columns that are named so.
        """
        if not path:
            self._folder.claim(TABLE)
        rows = [self.shared_row(index, unprotected) for index in range(len(self))]
        return CsvTable(Path(path or self.folder / TABLE), rows).path

    def client_metrics(self, index: int) -> ClientMetrics:
        """Returns the metrics of each client in that cell, which are empty unless it is done."""
        row = self[index]
        return (
            RunFolder(self.folder / row["folder"]).read_client_metrics() if row["status"] == "done" else ClientMetrics()
        )

    def __str__(self) -> str:
        done = [row for row in self if row["status"] == "done"]
        metric, axes = (
            headline({name for row in done for name in row}) or "",
            [key for key in self.labels[0] if key != "seed"],
        )
        metrics = [after_fine_tuning(row).get(metric, metric) for row in self]
        groups = defaultdict(list)
        for index, labels in enumerate(self.labels):
            groups[tuple(printable(labels[key]) for key in axes)].append(index)
        lines = [(*axes, metric, "runs")]
        for names, cells in groups.items():
            values = [value for index in cells if (value := self[index].get(metrics[index])) is not None]
            tuned = ", after fine-tuning" * any(metrics[index] != metric for index in cells)
            lines.append((*names, spread(values), tally(self[index]["status"] for index in cells) + tuned))
        columns, clients = [], dict[ClientId, None]()
        for index in range(len(self)):
            clients |= dict.fromkeys(of_cell := self.client_metrics(index))
            if len(clients) > FEW_CLIENTS:
                return aligned(lines)
            columns.append(of_cell.column(metrics[index]))
        by_client = {names: values_by_client(columns[index] for index in cells) for names, cells in groups.items()}
        rows = (
            (*names, *(spread(values.get(client, ())) for client in clients)) for names, values in by_client.items()
        )
        table = aligned([(*axes, *map(printable, clients)), *rows])
        return aligned(lines) + (f"\n\n{metric} by client\n{table}" if clients else "")

    __repr__ = __str__

    def shared_row(self, index: int, unprotected: bool = False) -> dict[str, Any]:
        """Returns a cell's row as the CSV has it."""
        row, labels = self[index], self.labels[index]
        protection, always = self._protections[row["folder"]], {*labels, "status", "reason", "folder"}
        shared = {name: value for name, value in row.items() if name in always or protection.covers(name)}
        if unprotected:
            return shared | {f"unprotected_{name}": value for name, value in row.items() if name not in shared}
        return shared | ({"reason": WITHHELD} if protection and row["reason"] and row["status"] != "done" else {})

    def _protection(self, cell: dict[str, Any]) -> PrivacyScope:
        """Returns the cell's privacy scope, from the sweep's settings if its run never began."""
        with suppress(StorageError):
            if self.is_current(cell["name"]) and (manifest := RunFolder(self.folder / cell["name"]).read_manifest()):
                return PrivacyScope.of(manifest["settings"])
        changed = [*cell["values"], *cell.get("variant", ())]
        is_private = self._base.get("privacy") or any(key.startswith("privacy") for key in changed)
        return PrivacyScope(() if is_private and cell["labels"].get("privacy") != "none" else None)

    def _row(self, cell: dict[str, Any]) -> dict[str, Any]:
        self._protections[cell["name"]] = self._protection(cell)
        outcome = self._folder.read_outcome(cell["name"])
        if outcome["stamp"] != self._stamp:
            outcome = {"status": "pending", "reason": "", "figures": {}}
        settings = {
            key: value if isinstance(value, int | float) else cell["labels"][key]
            for key, value in cell["values"].items()
        }
        metrics = {name: value for name, value in outcome["figures"].items() if name not in settings}
        return {**settings, "status": outcome["status"], **metrics, "reason": outcome["reason"], "folder": cell["name"]}


def spread(values: Sequence[float]) -> str:
    """Formats the mean and the sample standard deviation."""
    return f"{fmean(values):.4g}{f' ± {stdev(values):.2g}' if values[1:] else ''}" if values else "-"


def tally(statuses: Iterator[str]) -> str:
    return ", ".join(f"{count} {status}" for status, count in Counter(statuses).items())
