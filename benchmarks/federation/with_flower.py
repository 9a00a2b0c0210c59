"""A Flower deployment over TLS that does no training. Run it under `scripts/loopback-only`.

`--api superlink` is the current runtime: a SuperLink, one SuperNode per site, and `flwr run`. In Flower's favour:

- The app needs NumPy alone, no dependencies are installed, and the state stays in memory.
- Isolation is `subprocess`. `process` runs the same SuperExec, and starts the same process for every message.
- Each site's SuperExec looks for work every 0.01 s, the least that Flower accepts, instead of every second.
  That takes processor time, so where cores are few, try `FLWR_SUPEREXEC_TASK_POLL_INTERVAL=0.1` as well.
- The ServerApp polls through `Grid.pull_messages` every 0.05 s. `FedAvg.start` would poll every 3 s.
- The hop from a SuperNode to its own ClientApp is not encrypted, and sites are not authenticated.

No option shortens a SuperNode's sleeps: 3 s when it finds no message, and 0.5 s while it waits for its ClientApp.

`--api legacy` is the deprecated `start_server` and `start_client`: one gRPC stream per site, with no polling.
"""

import argparse
import ctypes
import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

APP = Path(__file__).resolve().parent / "flower_app"
HOST = "127.0.0.1"
VALUES_PER_MEGABYTE = 250_000
PR_SET_CHILD_SUBREAPER = 36
TAIL_LINES = 20


class Deployment:
    """Flower's processes, with their logs, their home and their time limit."""

    def __init__(self, folder: Path, timeout: float) -> None:
        self.folder, self.result = folder, folder / "result.json"
        self.deadline = time.monotonic() + timeout
        self.processes: dict[str, subprocess.Popen] = {}
        # Flower detaches some of its processes. This makes them our children once their parents die.
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)

    def start(self, name: str, *command: object, **variables: str) -> subprocess.Popen:
        home = self.folder / name
        home.mkdir(exist_ok=True)
        variables |= dict.fromkeys(("HOME", "FLWR_HOME", "TMPDIR"), str(home))
        variables["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        with (home / "log").open("wb") as log:
            self.processes[name] = subprocess.Popen(
                list(map(str, command)),
                cwd=APP,
                env=os.environ | variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        return self.processes[name]

    def wait(self, done: Callable[[], bool]) -> None:
        while not done():
            for name, process in self.processes.items():
                if process.poll():
                    raise self.failure(f"{name} ended with status {process.returncode}")
            if time.monotonic() > self.deadline:
                raise self.failure("Flower ran out of time")
            time.sleep(0.2)

    def failure(self, reason: str) -> SystemExit:
        lines = []
        for name in self.processes:
            tail = (self.folder / name / "log").read_text(errors="replace").splitlines()[-TAIL_LINES:]
            lines += [f"{name}: {line}" for line in tail]
        return SystemExit("\n".join([*lines, reason]))

    def stop(self) -> None:
        while pids := children():
            for pid in pids:
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)


def children() -> list[int]:
    found = []
    for status in Path("/proc").glob("[0-9]*/status"):
        with suppress(OSError):
            if f"\nPPid:\t{os.getpid()}\n" in status.read_text(errors="replace"):
                found.append(int(status.parent.name))
    return found


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server((HOST, 0))).getsockname()[1] for _ in range(count)]


def listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


def superlink(deployment: Deployment, certificates: Path, values: int, sites: int, rounds: int) -> subprocess.Popen:
    port, *site_ports = free_ports(1 + sites)
    authority = certificates / "authority.pem"
    deployment.start(
        "superlink",
        "flower-superlink",
        f"--host={HOST}",
        f"--port={port}",
        f"--ssl-ca-certfile={authority}",
        f"--ssl-certfile={certificates / 'certificate.pem'}",
        f"--ssl-keyfile={certificates / 'key.pem'}",
        "--disable-runtime-dependency-installation",
    )
    deployment.wait(lambda: listening(port))
    for site, site_port in enumerate(site_ports):
        deployment.start(
            f"site-{site}",
            "flower-supernode",
            f"--superlink={HOST}:{port}",
            f"--root-certificates={authority}",
            f"--host={HOST}",
            f"--port={site_port}",
            f"--node-config=site={site}",
            FLWR_SUPEREXEC_TASK_POLL_INTERVAL=os.environ.get("FLWR_SUPEREXEC_TASK_POLL_INTERVAL", "0.01"),
        )
    home = deployment.folder / "run"
    home.mkdir()
    (home / "config.toml").write_text(
        f'[superlink.benchmark]\naddress = "{HOST}:{port}"\nroot-certificates = {json.dumps(str(authority))}\n'
    )
    config = f"values={values} sites={sites} rounds={rounds} result='{deployment.result}'"
    return deployment.start("run", "flwr", "run", APP, "benchmark", "--stream", "--run-config", config)


def legacy(deployment: Deployment, certificates: Path, values: int, sites: int, rounds: int) -> subprocess.Popen:
    [port] = free_ports(1)
    program, where = (sys.executable, "-m", "echo.legacy"), (f"{HOST}:{port}", certificates)
    server = deployment.start("server", *program, "server", *where, values, sites, rounds, deployment.result)
    deployment.wait(lambda: listening(port))
    for site in range(sites):
        deployment.start(f"site-{site}", *program, "site", *where, site)
    return server


def main() -> None:
    apis = {"superlink": superlink, "legacy": legacy}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=float, required=True)
    parser.add_argument("--sites", type=int, required=True)
    parser.add_argument("--rounds", type=int, required=True)
    parser.add_argument("--certificates", type=Path, required=True)
    parser.add_argument("--api", choices=apis, default="superlink")
    parser.add_argument("--timeout", type=float, default=900, help="seconds for the whole run")
    options = parser.parse_args()
    values = round(options.megabytes * VALUES_PER_MEGABYTE)
    if min(values, options.sites, options.rounds) < 1:
        parser.error("--megabytes, --sites and --rounds must be positive")

    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
    with TemporaryDirectory() as folder:
        deployment = Deployment(Path(folder), options.timeout)
        try:
            run = apis[options.api](deployment, options.certificates.resolve(), values, options.sites, options.rounds)
            deployment.wait(lambda: run.poll() is not None)
            if not deployment.result.exists():  # `flwr run` ends with status 0 even when the ServerApp fails
                raise deployment.failure("Flower ended without a result")
            print(deployment.result.read_text())
        finally:
            deployment.stop()


if __name__ == "__main__":
    main()
