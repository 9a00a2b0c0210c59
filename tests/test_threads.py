"""The thread budget, flatness over a long run, and the watchdog and the profile that show when it is not so."""

import gc
import json
import math
import mmap
import random
import time

import psutil
import pytest
import torch
from support import ROOT, bits, experiment, finish, make_clients, run, start_python

import covey
from covey import client
from covey.runs.client_states import ClientStates
from covey.runtime.watchdog import Watchdog

POOLS = """if True:
    import json, os, sys, pyarrow, threadpoolctl, torch
    import covey, support

    def pools():
        found = {f"{own['prefix']} {own['filepath']}": own["num_threads"] for own in threadpoolctl.threadpool_info()}
        return found | {"torch": torch.get_num_threads(), "arrow": pyarrow.cpu_count()}

    def train(model, batches, context):
        import scipy.linalg  # a library that loads in mid-run
        return {"most": max(pools().values()), "least": min(pools().values())}

    torch.set_num_threads(7), pyarrow.set_cpu_count(9), threadpoolctl.threadpool_limits(5, "blas")
    before, variables, seen = pools(), dict(os.environ), []
    for asked in ({"threads": 1}, {"threads": 4, "workers": 2, "threads_per_worker": 2}):
        done = support.experiment(client=train).run(1, resources=covey.Resources(**asked), progress=False)
        seen.append([done.metrics["client_least"], done.metrics["client_most"]])
    print(json.dumps([before, seen, pools(), variables == dict(os.environ)]))
"""


def test_the_budget_covers_every_pool_and_the_callers_settings_come_back():
    variables = {"OMP_NUM_THREADS": "64", "MKL_NUM_THREADS": "64", "OPENBLAS_NUM_THREADS": "64"}
    before, seen, after, same_variables = json.loads(finish(start_python("-c", POOLS, env=variables))[0])
    assert seen == [[1, 1], [2, 2]]
    assert set(before.values()) == {5, 7, 9}
    assert {name: after[name] for name in before} == before
    assert {after[name] for name in after.keys() - before.keys()} == {7}
    assert same_variables


FLAT = """if True:
    import gc, json, pathlib, time, psutil, covey, support

    def state():
        time.sleep(0.2)  # the system lists a thread for a moment after it was joined
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        threads = sorted(f"{own.pid} {comm.parent.name} {comm.read_text()}" for own in processes
                         for comm in pathlib.Path(f"/proc/{own.pid}/task").glob("*/comm"))
        return threads, sum(own.num_fds() for own in processes), sum(own.memory_info().rss for own in processes) / 1e6

    trial = support.experiment(test=support.make_clients([50]), local="2.bias")
    during = {}
    note = lambda run: run.round in (5, 500) and during.update({run.round: state()})
    support.run(trial, 500, workers=2, callbacks=[note])
    between = [state()]
    for index in range(5):
        support.run(trial, 20, f"run-{index}", workers=2 if index == 4 else 1)
    gc.collect()
    print(json.dumps([list(during.values()), [*between, state()]]))
"""


@pytest.mark.soak
def test_500_rounds_and_five_more_runs_leave_memory_threads_and_files_flat(tmp_path):
    output, errors = finish(start_python("-c", FLAT, cwd=tmp_path))
    for (threads, files, memory), (later_threads, later_files, later_memory) in json.loads(output):
        assert (later_threads, later_files) == (threads, files)
        assert later_memory - memory < 20
    assert errors == ""


def test_more_workers_than_clients_and_no_settings_at_all():
    trial = experiment(data=make_clients([5]))
    before = psutil.Process().children()
    assert bits(run(trial, 2, workers=8).model) == bits(run(trial, 2).model)
    assert trial.run(2, progress=False).metrics["clients"] == 1
    assert set(psutil.Process().children()) <= set(before)


def watched(rounds, **series):
    watchdog, noise = Watchdog(), random.Random(0)
    for round in range(1, rounds + 1):
        usual = {"memory_mb": 900 + noise.uniform(0, 60), "threads": 7, "seconds": noise.lognormvariate(0, 0.3)}
        watchdog.review(round, usual | {name: own(round, usual[name]) for name, own in series.items()})


@pytest.mark.parametrize(
    ("rounds", "series", "message"),
    [
        (500, {"memory_mb": lambda round, _: 900 + 100 * round}, "1,700 MB around round 8 to 3,700 MB around round 28"),
        (9000, {"memory_mb": lambda round, usual: usual + round / 30}, "Memory keeps growing"),
        (100, {"threads": lambda round, _: 7 + round}, "from 15 around round 8 to 35 around round 28"),
        (100, {"seconds": lambda round, usual: usual * (180 + 16 * round)}, "Rounds keep slowing"),
    ],
)
def test_the_watchdog_warns_once_with_figures(rounds, series, message, warned):
    watched(rounds, **series)
    [warning] = warned()
    assert message in warning


def test_the_watchdog_is_quiet_about_noise_a_jump_and_a_cache_that_fills(warned):
    watched(3000, seconds=lambda round, usual: usual * (3 if round > 700 else 1))
    watched(3000, memory_mb=lambda round, usual: usual + 400 * (1 - math.exp(-round / 4)))
    assert warned() == []


def test_the_watchdog_sees_a_leak_in_the_users_own_code(warned, monkeypatch):
    monkeypatch.setattr("covey.runtime.watchdog._SPACING", 0)
    kept = []

    def leak(run):  # of new pages, since the allocator may have hundreds of megabytes left from earlier tests
        kept.append(torch.frombuffer(mmap.mmap(-1, 16_000_000), dtype=torch.uint8).fill_(1))

    gc.collect()
    run(experiment(), 35, callbacks=[leak])
    assert [warning[:20] for warning in warned()] == ["Memory keeps growing"]


def test_the_profile_charges_each_stage_with_its_own_time(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr("covey.core.stopwatch.perf_counter", lambda: clock[0])

    def taking(seconds, result=None):
        clock[0] += seconds
        return result

    trial = experiment(
        data=covey.data.from_clients(make_clients([4, 4])).map(lambda batch: taking(1, batch)),
        client=lambda model, batches, context: taking(10 * len(list(batches))),
        aggregator=lambda matrix: taking(300, matrix.mean(0)),
        test=make_clients([4])[0],
        metrics={"slow": lambda output, target: taking(5000, target)},
    )
    expected = {"data": 2, "training": 20, "aggregation": 300, "evaluation": 2500}
    assert dict(run(trial, 2).profile) == {"encoding": 0, "checkpoint": 0, "waiting": 0} | expected


def test_the_profile_is_printed_on_request(covey_cli):
    began = time.perf_counter()
    status, output, _ = covey_cli("run", ROOT / "examples/digits.toml", "--rounds", 4, "--workers", 1, "--profile")
    table = {line.split()[0]: float(line.split()[1]) for line in output.partition("share\n")[2].splitlines()}
    assert status == 0
    assert list(table)[:6] == ["data", "training", "encoding", "aggregation", "checkpoint", "waiting"]
    assert 0 < table["encoding"] < table["total"] < 250 * (time.perf_counter() - began)


@pytest.mark.parametrize(("capacity", "files"), [(0, 4), (2 * 5200, 2), (10**6, 0)])
def test_client_states_stay_in_memory_as_far_as_they_fit(capacity, files, tmp_path):
    states = ClientStates(tmp_path)
    states.capacity = capacity
    for name in range(4):
        states.stage(name, 1, {"rule": {"m": torch.full([1000], float(name))}})
    states.commit()
    assert len(list(tmp_path.iterdir())) == files
    assert states.held_bytes <= capacity
    states.get(1)["rule"]["m"].zero_()  # as an optimiser would, in a round that then does not count
    states.stage(0, 2, {"rule": {"m": torch.full([1000], 9.0)}})
    states.commit()
    reopened = ClientStates(tmp_path)
    reopened.restore(states.index())
    for store in (states, reopened):
        assert [int(store.get(name)["rule"]["m"][7]) for name in range(4)] == [9, 1, 2, 3]
    assert len(list(tmp_path.iterdir())) == 4


def test_the_bits_do_not_depend_on_where_client_states_are_kept(monkeypatch):
    trial = experiment(client=client.LocalSGD(lr=0.01, optimizer="adam", keep_state=True), local="2.bias")
    in_memory = run(trial, 4)
    monkeypatch.setattr("covey.runtime.planner._USUAL_STATE_BYTES", 0)
    assert bits(run(trial, 4).model) == bits(in_memory.model)
