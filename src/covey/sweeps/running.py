"""Runs a sweep: prepares its folder, divides the machine among the cells, and starts the workers."""

import functools
import logging
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from covey.config.build import ExperimentFile, located
from covey.errors import SettingsError, printable
from covey.experiment import Experiment
from covey.runs.history import after_fine_tuning, headline
from covey.runtime.allowance import ProcessLimits
from covey.runtime.cluster.executor import Cluster
from covey.runtime.executor import Work
from covey.runtime.interrupts import Interrupts
from covey.runtime.machine import Machine
from covey.runtime.planner import choose_devices
from covey.runtime.pool import Pool
from covey.runtime.processes import expect_no_pool, expect_pool
from covey.runtime.resources import Faults, Resources
from covey.storage.csv_table import CsvTable
from covey.sweeps.cell import Runner
from covey.sweeps.grid import Cell, FromFile, FromPython, cells_of
from covey.sweeps.results import TABLE, Results, SweepFolder
from covey.sweeps.resuming import begin, refuse_stale
from covey.trainer.progress import show

logger = logging.getLogger("covey")


def sweep(
    base: str | os.PathLike[str] | Experiment,
    out: str | os.PathLike[str],
    *,
    grid: Mapping[str, Any] | None = None,
    variants: Mapping[str, Mapping[str, Any]] | None = None,
    rounds: int | None = None,
    overrides: Iterable[str] = (),
    callbacks: Iterable[Any] = (),
    resources: Resources | None = None,
    overwrite: bool = False,
    progress: bool = True,
) -> Results:
    """Run or resume every cell of a grid. `base` is a sweep file; or an experiment or its file, with a `grid`.

    Each of the `variants` has a name and changes several settings together. It is run under the whole grid.
    `resources` is the budget that all cells share, and its `workers` is how many run at once.
    """
    source: FromFile | FromPython
    if isinstance(base, Experiment):
        if overrides:
            raise SettingsError("overrides are for a file. Change an experiment with its `replace`.")
        source = FromPython(ExperimentFile(base, rounds, callbacks=tuple(callbacks)))
    else:
        if callbacks:
            raise SettingsError("A file lists its own callbacks, as [[callbacks]].")
        if rounds is not None:
            overrides = [*overrides, f"rounds={rounds}"]
        source, file_grid, file_variants = FromFile.read(Path(base).expanduser(), overrides)
        grid = file_grid if grid is None else grid
        variants = file_variants if variants is None else variants
        with located(f"{source.name}, [resources]"):
            stated = source.table.get("resources", {})
            given = {name: getattr(resources, name) for name in resources.model_fields_set} if resources else {}
            resources = Resources(**stated if isinstance(stated, dict) else {}).replace(**given)
    cells, folder, resources = cells_of(grid, variants), SweepFolder(out), resources or Resources()
    expect_pool(dict(resources))
    with ExitStack() as stack:
        stack.callback(expect_no_pool)
        stack.enter_context(Interrupts().handled())
        stack.enter_context(folder.locked())
        stamp, generation = begin(folder, source, cells, overwrite=overwrite, is_remote=resources._is_remote)
        results = Results(folder.path)
        # What failed or was invalid is tried again, since its cause may lie outside the file.
        waiting = [cell_index for cell_index, row in enumerate(results) if row["status"] not in ("done", "diverged")]
        kept = sorted(set(range(len(cells))) - set(waiting))
        table = CsvTable(folder.path / TABLE, map(results.shared_row, kept))
        stack.callback(results.write_csv)
        runner = Runner(source, folder, {}, stamp, generation)
        ends = _run_cells(runner, [cells[cell_index] for cell_index in waiting], resources, stack)
        for count, index in enumerate(ends, 1 + len(kept)):
            row = results.refresh(waiting[index])
            table.append(results.shared_row(waiting[index]))
            if progress:
                line = _progress_line(cells[waiting[index]], row)
                print(f"{count}/{len(cells)}  {line}", file=sys.stderr, flush=True)
        if waiting and not resources._is_remote:  # the data may have changed meanwhile
            refuse_stale(folder, source, cells[:1])
    return results


def _run_cells(runner: Runner, cells: list[Cell], asked: Resources, stack: ExitStack) -> Iterator[int]:
    """Run the cells, and give the index of each as it ends."""
    if not cells:
        return
    machine, run_threads = Machine.detect(), asked.threads_per_worker or 1
    devices, is_remote = choose_devices(asked, machine), asked._is_remote
    slots = max(1, (asked.threads or (len(cells) * run_threads if is_remote else machine.cores)) // run_threads)
    if asked.workers and asked.threads and asked.workers > slots:
        raise SettingsError(
            f"{asked.workers} runs of {run_threads} threads each exceed threads={asked.threads}. Lower workers."
        )
    gpu_slots = slots if devices == ("cpu",) or is_remote else len(machine.gpus if asked.ray else devices)
    count = min(len(cells), asked.workers or min(slots, gpu_slots))
    share: dict[str, Any] = {"ray": None, "workers": 1, "threads": None, "memory": None}
    if not is_remote:
        budget = asked.memory or machine.free_memory
        if count > 1 and not asked.workers and (fits := budget // _memory_per_run(runner, cells) - 1) < count:
            logger.warning("There is memory for only %d of %d runs at once.", max(1, fits), count)
            count = max(1, fits)
        share["memory"] = asked.memory and asked.memory // count
        if not asked.workers and not asked.ray and slots >= 2 * count:  # too few cells to fill the machine
            share |= {"workers": None, "threads": slots // count * run_threads}
    setup = functools.partial(_worker, replace(runner, resources=share))
    if asked.workers == 1 and not asked.ray:
        work = setup(device=devices[0])
        for index, cell in enumerate(cells):
            work(None, cell)
            yield index
        return
    places, limits = [devices[i % len(devices)] for i in range(count)], ProcessLimits(run_threads)
    faults = Faults(retries=1)  # the timeout is for a block, and a task here is a whole run
    pool = (
        Cluster(asked.ray, places, limits, faults, bool(asked.workers), _timeout(runner.source))
        if asked.ray
        else Pool(places, limits, faults)
    )
    stack.callback(pool.close)
    pool.start(setup)
    for index, lost in pool.as_completed(cells):
        if lost:
            runner.conclude(cells[index], "failed", str(lost))
        yield index


def _timeout(source: FromFile | FromPython) -> float | None:
    """Returns the base's timeout, without loading its data, which may be out of reach here."""
    stated = source.table.get("faults") if isinstance(source, FromFile) else None
    return Faults(**stated).timeout if isinstance(stated, dict) else None


def _worker(runner: Runner, *, device: str = "cpu") -> Work:
    return replace(runner, resources=runner.resources | {"device": device})


def _memory_per_run(runner: Runner, cells: list[Cell]) -> int:
    """Estimates one run's memory from the first valid cell. This also downloads the data once for all cells."""
    for cell in cells[:10]:
        with suppress(Exception):  # its own run says why
            file = runner.source.build(cell)
            alone = Resources(workers=1, device="cpu")
            return file.experiment.explain(**replace(file, resources=alone).how).resources.memory
    return 1


def _progress_line(cell: Cell, row: Mapping[str, Any]) -> str:
    metric, lines = headline(row), row["reason"].splitlines()
    metric = metric and after_fine_tuning(row)[metric]
    reason = " ".join([*lines[:1], *lines[1:][-1:]])
    ending = f"{show({metric: row[metric]})}  {reason}".rstrip() if metric else reason
    return printable(f"{str(cell).removeprefix('running ')}: {row['status']}  {ending}")
