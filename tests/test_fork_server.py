"""Workers are forked from one server, and yet start as if the caller had spawned them."""

import os
import signal
import subprocess
import sys
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from support import ROOT, experiment, finish, make_clients, run, start_python, wait_until

import covey
from covey.runtime import processes
from covey.runtime.allowance import ProcessLimits
from covey.runtime.child import is_alive
from covey.runtime.machine import Machine
from covey.runtime.pool import Pool

DEMO = ROOT / "src/covey/cli/demo.toml"


@contextmanager
def workers(count=1, threads=1):
    """Yields a function that calls its argument once in each worker, and returns the results."""
    with closing(Pool(["cpu"] * count, ProcessLimits(threads), covey.Faults(retries=0))) as pool:
        pool.start(lambda device: lambda shared, task: task())
        yield lambda task: list(pool.map(None, [task] * count))


def in_worker(task, **options):
    with workers(**options) as call:
        return call(task)[0]


@pytest.fixture
def own_servers(monkeypatch):
    """Sets aside the server that other tests share, on a machine of four cores."""
    servers, machine = processes._ForkServers(), replace(Machine.detect(), cores=4)
    monkeypatch.setattr(processes, "_servers", servers)
    monkeypatch.setattr(Machine, "detect", lambda: machine)
    yield servers
    servers.kill()


def test_pools_share_one_server_that_has_one_thread_and_none_of_the_callers_files():
    with workers(2) as call:
        server = psutil.Process(in_worker(os.getppid))
        assert call(os.getppid) == [server.pid] * 2
    assert (server.ppid(), server.num_threads(), server.children(), server.cwd()) == (os.getpid(), 1, [], "/")
    wait_until(lambda: server.num_fds() <= 4, 5)  # it closes a status socket just after it has answered on it
    files = [str(link.readlink()).partition(":")[0] for link in Path(f"/proc/{server.pid}/fd").iterdir()]
    assert sorted(files) == ["/dev/null"] * 3 + ["socket"]


def test_a_worker_gets_the_callers_present_context(tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("EARLIER", "1")
    server = in_worker(os.getppid)
    monkeypatch.delenv("EARLIER")
    monkeypatch.setenv("LATER", "2")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)

    def look():
        print("out")
        print("error", file=sys.stderr)
        variables = subprocess.check_output(["sh", "-c", "echo $EARLIER,$LATER,$OMP_NUM_THREADS"], text=True)
        return os.getppid(), variables, Path.cwd(), os.umask(0), torch.get_num_threads(), __import__("edited").VALUE

    umask = os.umask(0o027)
    try:
        for value in (1, 22):
            (tmp_path / "edited.py").write_text(f"VALUE = {value}")
            assert in_worker(look, threads=3) == (server, ",2,3\n", tmp_path, 0o027, 3, value)
            assert capfd.readouterr() == ("out\n", "error\n")
    finally:
        os.umask(umask)


def test_workers_do_not_share_their_global_generators():
    with workers(2) as call:
        first, second = call(lambda: (os.getpid(), np.random.rand(), torch.rand(1, dtype=torch.float64).item()))
    assert all(one != other for one, other in zip(first, second, strict=True))


def test_a_variable_that_torch_reads_once_brings_a_new_server_and_the_old_one_ends_with_its_workers(monkeypatch):
    with workers() as call:
        [old] = call(os.getppid)
        monkeypatch.setenv("ATEN_CPU_CAPABILITY", "default")
        new, capability = in_worker(lambda: (os.getppid(), torch.backends.cpu.get_cpu_capability()))
        assert (new != old, capability) == (True, "DEFAULT")
        assert call(os.getppid) == [old]
        old_server = psutil.Process(old)
    wait_until(lambda: not is_alive(old_server), 10)


def test_workers_outlive_a_killed_server_and_another_is_started():
    with workers() as call:
        worker = psutil.Process(call(os.getpid)[0])
        os.kill(server := worker.ppid(), signal.SIGKILL)
        assert in_worker(os.getppid) != server
        assert call(os.getpid) == [worker.pid]
    wait_until(lambda: not is_alive(worker), 10)


@pytest.mark.parametrize(
    ("task", "reason"),
    [(lambda: sys.exit(3), "exited with status 3"), (lambda: os.kill(os.getpid(), signal.SIGUSR1), "ended by SIGUSR1")],
)
def test_how_a_worker_ended_is_reported(task, reason):
    with pytest.raises(covey.RunError, match=reason):
        in_worker(task)


def test_an_idle_server_ends(own_servers, monkeypatch):
    monkeypatch.setattr(processes, "_IDLE_SECONDS", 0.5)
    with workers() as call:
        server = psutil.Process(call(os.getppid)[0])
        with pytest.raises(psutil.TimeoutExpired):
            server.wait(1)
    wait_until(lambda: not is_alive(server), 10)


def test_a_server_that_cannot_start_is_reported(own_servers, monkeypatch):
    monkeypatch.setattr(sys, "executable", "false")
    with pytest.raises(covey.RunError, match="No worker process could be started"):
        in_worker(os.getpid)


def test_memory_and_threads_include_the_server():
    with closing(Pool(["cpu"] * 2, ProcessLimits(), covey.Faults())) as pool:
        pool.start(lambda device: max)
        *forked, server = pool.pids
        assert [psutil.Process(pid).ppid() for pid in forked] == [server] * 2


@pytest.mark.parametrize(
    ("resources", "timeout", "starts"),
    [
        ({}, None, True),
        ({"workers": 2, "device": "cuda"}, None, True),
        ({"workers": 1}, 5, True),
        ({"workers": 1}, None, False),
        ({"threads": 1}, None, False),
        ({"threads_per_worker": 3}, None, False),
        ({"device": "cuda"}, None, False),
        ({"ray": "local"}, 5, False),
    ],
)
def test_the_server_starts_early_only_if_a_pool_may_follow(own_servers, resources, timeout, starts):
    processes.expect_pool(resources, timeout)
    assert len(own_servers.started) == starts


def test_a_run_that_stays_in_process_stops_the_server_that_it_started(own_servers):
    run(experiment(data=make_clients([5])), workers=2)
    [server] = own_servers.started
    assert server.process.returncode == -signal.SIGKILL


def test_the_command_starts_the_server_before_it_imports_torch():
    script = f"""if True:
        import os, psutil, sys, covey, covey.cli
        from covey.runtime.machine import Machine
        Machine.detect = lambda: Machine(4, 10**10, 10**10)
        covey.load = lambda *_: print(len(psutil.Process().children()), "torch" in sys.modules)
        covey.cli.commands.train = covey.cli.commands.print_outcome = lambda *_, **__: None
        for flags in ([], ["--set", "resources.workers=none"]):  # the file has workers = 1
            covey.cli.app(["run", {str(DEMO)!r}, *flags], standalone_mode=False)"""
    assert finish(start_python("-c", script)) == ("0 False\n1 False\n", "")
