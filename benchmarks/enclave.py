"""A federation under `gramine-direct` against the same on the host. It prints lines of JSON."""

import json
import shutil
import socket
import subprocess
import sys
import time
from argparse import ArgumentParser
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import psutil
import tomli_w
import torch
from PIL import Image

import covey
from benchmarks.federation import workloads
from benchmarks.federation.local import certified

SITES = [0, 1, 2]
PARTIES = ["aggregator", *(f"site {site}" for site in SITES)]


class Reading(NamedTuple):
    round: int
    thread_ids: list[set[int]]
    megabytes: list[float]
    fixed_seconds: float
    """What a matrix product takes, which shows how far the machine's own speed drifts."""


def write_study(folder: Path, rounds: int) -> None:
    """Each site has a third of the digits, as image files."""
    images, labels = next(covey.data.from_clients({0: covey.data.digits("train")}).pooled(2000, shuffle=False))
    for index, (image, label) in enumerate(zip(images, labels.tolist(), strict=True)):
        (place := folder / f"images-{index % len(SITES)}" / "site" / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray((255 * image[0].numpy()).astype(np.uint8)).save(place / f"{index}.png")
    shutil.copy(workloads.__file__, folder)
    plan = {
        "rounds": rounds,
        "federation": {"sites": SITES},
        "data": {"source": "images-0", "test": 0.2, "classes": list("0123456789")},
        "model": {"kind": "workloads:small_cnn"},
        "client": {"kind": "local-sgd", "lr": 0.05},
    }
    (folder / "plan.toml").write_text(tomli_w.dumps(plan))
    certified(folder, SITES)


def host_commands(folder: Path, port: int) -> Iterator[tuple[Path, list[str]]]:
    command = [sys.executable, "-m", "covey"]
    yield folder, [*command, "serve", "plan.toml", "--out=run", "--host=127.0.0.1", f"--port={port}"]
    for site in SITES:
        yield (
            folder,
            [
                *command,
                "join",
                f"127.0.0.1:{port}",
                f"--identity={site}",
                f"--out=site-{site}",
                f"--data=images-{site}",
            ],
        )


def enclave_commands(folder: Path, port: int) -> Iterator[tuple[Path, list[str]]]:
    for site in (None, *SITES):
        home, identity = folder / f"enclave-{site}", folder / ("authority/aggregator" if site is None else str(site))
        own: dict[str, Any] = {"join": f"127.0.0.1:{port}", "data": folder / f"images-{site}"}
        own = {"host": "127.0.0.1", "port": port} if site is None else own
        for template in covey.deploy.enclave.write(folder / "plan.toml", home, identity=identity, direct=True, **own):
            subprocess.run(["gramine-manifest", template, template.with_suffix("")], check=True)
        shutil.copytree(identity, home / "plain/identity")
        if site is not None:
            shutil.copytree(own["data"], home / "plain/data" / own["data"].name)
        run_courier(home)
        yield home, ["gramine-direct", "covey"]


def run_courier(home: Path) -> None:
    subprocess.run(["gramine-direct", "courier"], cwd=home, capture_output=True, check=True)


def watch(commands: list[tuple[Path, list[str]]], logs: Path) -> tuple[list[float], list[Reading]]:
    """Starts each party once the one before is ready. Returns those times, and readings until the run ends."""
    parties, ready, readings, matrix = list[psutil.Popen](), list[float](), list[Reading](), torch.randn(200, 200)
    logs.mkdir()
    with ExitStack() as stack:
        for name, (home, command) in zip(PARTIES, commands, strict=True):
            began, log = time.monotonic(), stack.enter_context((logs / name).open("w"))
            parties.append(party := psutil.Popen(command, cwd=home, stdout=log, stderr=log))
            stack.callback(lambda party=party: party.poll() is None and party.kill())
            while not any(word in (logs / name).read_text() for word in ("Listening", "Joined")):
                if party.poll() is not None:
                    raise SystemExit(f"{name} failed:\n{(logs / name).read_text()}")
                time.sleep(0.05)
            ready.append(time.monotonic() - began)
        while all(party.poll() is None for party in parties):
            with suppress(psutil.Error):
                ids = [{thread.id for thread in party.threads()} for party in parties]
                megabytes, began = [party.memory_info().rss / 1e6 for party in parties], time.thread_time()
                matrix @ matrix
                fixed = time.thread_time() - began
                readings.append(
                    Reading((logs / PARTIES[1]).read_text().count("sent the update"), ids, megabytes, fixed)
                )
            time.sleep(0.1)
        for name, party in zip(PARTIES, parties, strict=True):
            if party.wait(600):
                raise SystemExit(f"{name} failed:\n{(logs / name).read_text()[-3000:]}")
    return ready, readings


def figures(ready: list[float], readings: list[Reading], seconds: list[float]) -> Iterator[dict[str, Any]]:
    rounds = len(seconds)
    readings = [reading for reading in readings if reading.round < rounds]
    early, late = ([each for each in readings if first <= each.round < first + 50] for first in (10, rounds - 50))
    for at, name in enumerate(PARTIES):
        before, after = (
            set().union(*(each.thread_ids[at] for each in readings if (each.round > 5) == side)) for side in (0, 1)
        )
        yield {
            "party": name,
            "ready_s": round(ready[at], 1),
            "most_threads": max(len(each.thread_ids[at]) for each in readings),
            "new_thread_ids_after_round_5": len(after - before),
            "early_and_late_mb": [round(median(each.megabytes[at] for each in part)) for part in (early, late)],
        }
    yield {
        "round_ms": round(1000 * median(seconds[10:]), 1),
        "late_over_early": round(median(seconds[-50:]) / median(seconds[9:60]), 3),
        "the_same_for_fixed_work": round(
            median(each.fixed_seconds for each in late) / median(each.fixed_seconds for each in early), 3
        ),
    }


def main() -> None:
    parser = ArgumentParser(prog="python -m benchmarks.enclave", description=__doc__)
    parser.add_argument("--rounds", type=int, default=300)
    rounds = parser.parse_args().rounds
    if rounds < 110 or not shutil.which("gramine-direct"):
        parser.error("it needs at least 110 rounds, and gramine-direct on the PATH")
    torch.set_num_threads(1)
    with TemporaryDirectory(prefix="covey-benchmark-") as scratch, socket.create_server(("127.0.0.1", 0)) as free:
        folder, port, medians, models = Path(scratch), free.getsockname()[1], [], set()
        free.close()
        write_study(folder, rounds)
        for where, commands, results in (
            ("host", host_commands, "run"),
            ("gramine", enclave_commands, "enclave-None/plain"),
        ):
            ready, readings = watch(list(commands(folder, port)), folder / f"logs-{where}")
            if where == "gramine":
                run_courier((folder / results).parent)
            seconds = [line["seconds"] for line in covey.History(folder / results)]
            for line in figures(ready, readings, seconds):
                print(json.dumps({"where": where, **line}), flush=True)
            medians.append(median(seconds[10:]))
            models.add((folder / results / "model.safetensors").read_bytes())
        print(json.dumps({"round_over_the_hosts": round(medians[1] / medians[0], 2), "same_model": len(models) == 1}))


if __name__ == "__main__":
    main()
