"""An aggregator and its sites as processes of the `covey` command."""

import os
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import psutil
import tomli_w

from covey.deploy import pki

WORKLOADS = "benchmarks.federation.workloads"


class Local(NamedTuple):
    folder: Path
    aggregator: psutil.Popen
    sites: list[psutil.Popen]

    def wait(self) -> None:
        for process in (*self.sites, self.aggregator):
            if process.wait(3600):
                raise SystemExit(f"{process.args} failed:\n{(self.folder / 'log').read_text()[-3000:]}")


def idle_plan(megabytes: int, sites: int, rounds: int) -> dict[str, Any]:
    return {
        "rounds": rounds,
        "federation": {"sites": list(range(sites))},
        "data": {"source": f"{WORKLOADS}:one_example"},
        "model": {"kind": f"{WORKLOADS}:Vector", "megabytes": megabytes},
        "client": {"kind": f"{WORKLOADS}:nudge"},
    }


def certified(folder: Path, sites: Sequence[int]) -> None:
    """The authority is in `authority`, and each site's folder has its name."""
    pki.init(folder / "authority", ["127.0.0.1", "localhost"])
    for site in sites:
        request = pki.request(site, folder / str(site))
        signed = pki.sign(folder / "authority", request, pki.fingerprint(request)[1])
        pki.install(folder / str(site), signed, pki.fingerprint(signed)[1])


@contextmanager
def running(
    plan: Mapping[str, Any], *flags: str, variables: Mapping[str, str] | None = None, serving: Sequence[str] = ()
) -> Iterator[Local]:
    with TemporaryDirectory(prefix="covey-benchmark-") as scratch, (Path(scratch) / "log").open("w") as log:
        folder, sites, processes = Path(scratch), plan["federation"]["sites"], []
        (folder / "plan.toml").write_text(tomli_w.dumps(plan))
        certified(folder, sites)
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        path = os.pathsep.join(filter(None, [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]))
        environment = {**os.environ, **(variables or {}), "PYTHONPATH": path}
        commands = [["serve", "plan.toml", "--out=run", "--host=127.0.0.1", f"--port={port}", *serving]]
        commands += [["join", f"127.0.0.1:{port}", f"--identity={site}", f"--out=site-{site}"] for site in sites]
        try:
            for command in commands:
                arguments = [sys.executable, "-m", "covey", *command, *flags]
                processes.append(
                    psutil.Popen(arguments, cwd=folder, env=environment, stdout=log, stderr=subprocess.STDOUT)
                )
            yield Local(folder, processes[0], processes[1:])
        finally:
            for process in processes:
                if process.poll() is None:
                    process.kill()
