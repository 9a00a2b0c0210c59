"""Real processes that are forked, so none waits for torch to load: scripts, and a federation's parties on loopback."""

import gc
import importlib
import inspect
import json
import multiprocessing
import os
import runpy
import select
import signal
import socket
import socketserver
import sys
import tempfile
import threading
from contextlib import suppress
from functools import reduce
from pathlib import Path

import networks
import tomli_w
from support import wait_until

import covey
from covey.deploy import pki

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(
    [
        *("covey.cli", "covey.deploy.rehearsal", "covey.deploy.site.joining", "covey.sweeps.running"),
        *("covey.deploy.statistics.exchange", "matplotlib.figure"),
        *("dp_accounting", "pytest", "torch._dynamo", "sklearn.datasets"),
    ]
)


def die_at(target, when, count):
    """Be killed before or after that call of `module:Class.method`."""
    module, _, path = target.partition(":")
    *owners, name = path.split(".")
    owner, calls = reduce(getattr, owners, importlib.import_module(f"covey.{module}")), iter(range(1, 10**6))
    original = getattr(owner, name)
    assert not inspect.iscoroutinefunction(original) or when == "before"

    def fatal(*arguments, **options):
        is_time = next(calls) == count
        result = None if is_time and when == "before" else original(*arguments, **options)
        if is_time:
            os.kill(os.getpid(), signal.SIGKILL)
        return result

    setattr(owner, name, fatal)


def _main(arguments, folder, log, fate, gpus, space):
    from covey.cli import main

    gc.freeze()  # or a full collection would copy every page of the parent
    os.chdir(folder)
    if space:
        networks.enter(space)
    os.environ.update(COVEY_CACHE=str(folder / "cache"), CUDA_VISIBLE_DEVICES=gpus)
    with log.open("w") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    if fate:
        die_at(*fate)
    if isinstance(arguments[0], Path):
        sys.argv = list(map(str, arguments))
        runpy.run_path(sys.argv[0], run_name="__main__")
    else:
        sys.argv = ["covey", *map(str, arguments)]
        main()


class Party:
    """A `covey` command, or a script if the first argument is a `Path`."""

    def __init__(self, arguments, folder, log, fate=None, space=None):
        gpus = os.environ["CUDA_VISIBLE_DEVICES"]
        self._log, self.process = log, FORKS.Process(target=_main, args=(arguments, folder, log, fate, gpus, space))
        self.process.start()

    @property
    def said(self):
        return self._log.read_text() if self._log.exists() else ""

    def ends(self, status=0):
        self.process.join(90)
        assert self.process.exitcode == status, self.said
        return self.said


def _python(arguments, environment, folder):
    gc.freeze()
    os.environ.update(environment)
    for stream in (1, 2):
        with (folder / str(stream)).open("w") as file:
            os.dup2(file.fileno(), stream)
    is_module = arguments[0] == "-m"
    sys.argv = arguments[is_module:]
    (runpy.run_module if is_module else runpy.run_path)(sys.argv[0], run_name="__main__")


class ForkedPython:
    """Stands for `start_python` with a script or `-m`, where a new interpreter and its exit are not the point."""

    def __init__(self, *arguments, env=()):
        self._folder = tempfile.TemporaryDirectory()
        setting = list(map(str, arguments)), os.environ | dict(env), Path(self._folder.name)
        self._process = FORKS.Process(target=_python, args=setting)
        self._process.start()
        self.pid, self.kill = self._process.pid, self._process.kill

    def communicate(self, timeout):
        self._process.join(timeout)
        self.returncode = self._process.exitcode
        with self._folder as folder:
            return [Path(folder, stream).read_text() for stream in "12"]


class Federation:
    def __init__(self, folder, table, code=""):
        self.folder, self.plan, self.authority = folder, folder / "plan.toml", folder / "authority"
        self.plan.write_text(tomli_w.dumps(table))
        (folder / "own.py").write_text(code)
        self.sites, self._parties = table["federation"]["sites"], []
        pki.init(self.authority, ["localhost", "127.0.0.1"])
        for site in self.sites:
            self.certify(site)
        # Bound and not listening, it keeps the port for the aggregator through its restarts.
        self._reserved = socket.socket()
        self._reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._reserved.bind(("127.0.0.1", 0))
        self.port = self._reserved.getsockname()[1]
        self.url = f"https://127.0.0.1:{self.port}"

    def certify(self, site, authority=None, folder=None):
        request = pki.request(site, folder := folder or self.identity(site))
        signed = pki.sign(authority or self.authority, request, pki.fingerprint(request)[1])
        pki.install(folder, signed, pki.fingerprint(signed)[1])
        return folder

    def identity(self, site):
        return self.folder / f"identity-{site}"

    def start(self, *arguments, fate=None):
        self._parties.append(Party(arguments, self.folder, self.folder / f"{len(self._parties)}.log", fate))
        return self._parties[-1]

    def serve(self, *more, fate=None):
        party = self.start("serve", self.plan, "--out=run", "--host=127.0.0.1", "--port", self.port, *more, fate=fate)
        wait_until(lambda: "Listening" in party.said or party.process.exitcode is not None)
        return party

    def join(self, site, *more, url=None, fate=None):
        return self.start(
            "join", url or self.url, "--identity", self.identity(site), f"--out=site-{site}", *more, fate=fate
        )

    def run(self, *more):
        alike = [own for own in more if own == "--overwrite"]
        parties = [self.serve(*more), *(self.join(site, *alike) for site in self.sites)]
        return [party.ends() for party in parties]

    def status(self):
        return covey.deploy.status(self.url, identity=self.authority / "aggregator")

    @property
    def history(self):
        return covey.History(self.folder / "run/metrics.jsonl")

    @property
    def model(self):
        return (self.folder / "run/model.safetensors").read_bytes()

    def audit(self, event):
        lines = map(json.loads, (self.folder / "run/audit.jsonl").read_text().splitlines())
        return [line for line in lines if line["event"] == event]

    def simulated(self, *overrides):
        """The model's file, and the history."""
        file, out = covey.load(self.plan, overrides), self.folder / "simulated"
        alone = file.resources.replace(workers=1)
        done = file.experiment.run(file.rounds, out, engine="sequential", block=1, resources=alone, progress=False)
        return (out / "model.safetensors").read_bytes(), done.history

    def close(self):
        self._reserved.close()
        for party in self._parties:
            party.process.kill()
            party.process.join()


class Proxy(socketserver.ThreadingTCPServer):
    """It tunnels to one port of this machine, drops what is idle, and cuts each direction once, after so many bytes."""

    daemon_threads = True

    def __init__(self, port, idle=60, cuts=None):
        super().__init__(("127.0.0.1", 0), _Tunnel)
        self.port, self.idle, self.cuts, self.dropped, self.asked = port, idle, dict(cuts or {}), 0, []
        self.carried, self.url = {"up": 0, "down": 0}, f"http://user:p%40ss@127.0.0.1:{self.server_address[1]}"
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Tunnel(socketserver.StreamRequestHandler):
    def handle(self):
        proxy = self.server
        proxy.asked.append(b"".join(iter(self.rfile.readline, b"\r\n")).decode())
        with suppress(OSError), socket.create_connection(("127.0.0.1", proxy.port)) as far:
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            ways = {self.request: (far, "up"), far: (self.request, "down")}
            while ready := select.select(list(ways), [], [], proxy.idle)[0]:
                (target, way), content = ways[ready[0]], ready[0].recv(2**18)
                proxy.carried[way] += len(content)
                if not content or (proxy.carried[way] > proxy.cuts.get(way, 2**62) and proxy.cuts.pop(way)):
                    return
                target.sendall(content)
            proxy.dropped += 1
