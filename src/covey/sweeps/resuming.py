"""Decides which of a sweep folder's results are still valid, and what may replace them."""

import hashlib
import json
import logging
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from covey.core.part import describe
from covey.errors import CoveyError, SettingsError
from covey.experiment.preparation import prepare, with_start
from covey.runs.fingerprint import dotted
from covey.runs.folder import START_OVER, RunFolder
from covey.sweeps.grid import Cell, FromFile, FromPython
from covey.sweeps.results import MANIFEST, TABLE, Results, SweepFolder
from covey.trainer.prepared import RunOptions

_MAY_CHANGE = ("rounds", "resources.", "faults.", "federation.", "callbacks", "evaluation.every", "evaluation.at")
_MOST_TRIED = 20


def begin(
    folder: SweepFolder, source: FromFile | FromPython, cells: Sequence[Cell], *, overwrite: bool, is_remote: bool
) -> tuple[str, str]:
    """Check and write the manifest. Returns the stamp of the outcomes that hold, and the generation of the runs.

    A remote cluster's data may be out of reach here. Then no outcome holds, and each cell's own run checks it.
    """
    names = [TABLE, *(cell.name for cell in cells)]
    folder.check([MANIFEST, *names])
    before, base = None if overwrite else folder.read_manifest(), source.recorded()
    generation = before.get("generation", "") if before else ""
    if overwrite and MANIFEST in folder.owned():
        if not is_remote:
            _require_valid_cell(source, cells)
        generation = secrets.token_hex(8)
    if before and before["base"] and base:
        if any(row["status"] == "done" for row in Results(folder.path)):
            _refuse_other_settings(folder, before["base"], base)
        if not is_remote:
            refuse_stale(folder, source, cells)
    stamp = secrets.token_hex(8)
    if base and not is_remote:
        lasting = {key: value for key, value in base.items() if key not in ("resources", "faults")}
        stamp = hashlib.sha256((json.dumps(lasting, sort_keys=True) + generation).encode()).hexdigest()[:16]
    listed = [
        {"name": cell.name, "values": describe(cell.values, defaults=False), "labels": cell.labels}
        | ({"variant": describe(cell.variant, defaults=False)} if cell.variant else {})
        for cell in cells
    ]
    folder.write_manifest({"stamp": stamp, "generation": generation, "base": base, "cells": listed})
    folder.claim(*names)
    return stamp, generation


def refuse_stale(folder: SweepFolder, source: FromFile | FromPython, cells: Sequence[Cell]) -> None:
    """Refuse if the data or code behind a finished cell has changed. Cells that differ only in numbers share those."""
    results, checked = Results(folder.path), set()
    done = {row["folder"] for row in results if row["status"] in ("done", "diverged")}
    for cell in filter(lambda cell: cell.name in done, cells):
        naming = {
            key: value for key, value in cell.values.items() if "data" in key or not isinstance(value, int | float)
        }
        if (kind := json.dumps(describe(naming))) in checked:
            continue
        checked.add(kind)
        manifest = RunFolder(folder.path / cell.name).read_manifest()
        with _without_warnings():  # each cell's log has them
            experiment = with_start(source.build(cell).experiment, RunOptions(rounds=1, out=folder.path / cell.name))
            changes = prepare(experiment).identity.changes(manifest) if manifest else []
        if changes:
            raise SettingsError(
                f"{folder.path} would mix old results with new ones: since the cell {cell.name} ran, {changes[0]}. "
                f"Undo the change to go on. {START_OVER}"
            )


@contextmanager
def _without_warnings() -> Iterator[None]:
    logger = logging.getLogger("covey")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled


def _refuse_other_settings(folder: SweepFolder, before: dict[str, Any], base: dict[str, Any]) -> None:
    old, new = dict(dotted(before)), dict(dotted(base))
    for name in {**old, **new}:
        if old.get(name) != new.get(name) and not name.startswith(_MAY_CHANGE):
            was, now = (json.dumps(table.get(name)) for table in (old, new))
            raise SettingsError(
                f"Cannot resume {folder.path}: {name} was {was} and is {now}. Undo the change to go on. {START_OVER}"
            )


def _require_valid_cell(source: FromFile | FromPython, cells: Sequence[Cell]) -> None:
    """Raises unless some cell is valid, so that a typo that breaks all cells does not discard the old results."""
    errors = []
    for cell in cells[:: max(1, len(cells) // _MOST_TRIED)]:
        try:
            prepare(source.build(cell).experiment)
            return
        except CoveyError as error:
            errors.append(error)
    raise errors[0]
