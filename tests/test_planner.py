import dataclasses
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import experiment, make_clients

import covey
from covey import Resources
from covey.runtime.machine import Machine
from covey.runtime.planner import MemoryEstimate, plan_resources

MB, GB = 10**6, 10**9


def plan(machine=None, needs=None, **asked):
    sizes = {"resident": 300 * MB, "server": 10 * MB, "worker": 100 * MB, "reading": 0, "objects": 0, "shared": 0}
    return plan_resources(
        Resources(**asked),
        Machine(**{"cores": 8, "memory": 64 * GB, "free_memory": 60 * GB} | (machine or {})),
        MemoryEstimate(**{"cohort": 100, "blocks": 20, "result": 0, **sizes} | (needs or {})),
    )


def sometimes(strategy):
    return st.one_of(st.none(), st.none(), strategy)


sizes = st.sampled_from([0, MB, 50 * MB, GB])
machines = st.builds(
    lambda cores, memory, free, gpus, has_processes: Machine(
        cores, memory, int(memory * free), {f"cuda:{index}": own for index, own in enumerate(gpus)}, has_processes
    ),
    st.integers(1, 256),
    st.sampled_from([GB // 4, 2 * GB, 16 * GB, 1000 * GB]),
    st.floats(0, 1),
    st.lists(st.sampled_from([0, 2 * GB, 80 * GB]), max_size=3),
    st.sampled_from([True, True, True, False]),
)
experiments = st.builds(
    lambda blocks, each, **rest: MemoryEstimate(cohort=blocks * each, blocks=blocks, **rest),
    blocks=st.integers(1, 400),
    each=st.integers(1, 25),
    **dict.fromkeys(["resident", "server", "worker", "reading", "objects", "result", "shared"], sizes),
)
requests = st.builds(
    Resources,
    threads=sometimes(st.integers(1, 300)),
    workers=sometimes(st.integers(1, 20)),
    threads_per_worker=sometimes(st.integers(1, 9)),
    memory=sometimes(st.sampled_from(["100MB", "3GB", "40GB", "5TB"])),
    device=st.sampled_from(["auto", "auto", "cpu", "cpu", "cuda", "cuda:all", "cuda:1", "cuda:0,cuda:2"]),
    ray=sometimes(st.sampled_from(["local", "head:6379"])),
)


@settings(max_examples=1500)
@given(requests, machines, experiments, st.booleans())
def test_any_machine_and_request_give_a_working_plan_or_a_clear_refusal(asked, machine, needs, killable):
    try:
        found = plan_resources(asked, machine, needs, killable=killable)
    except covey.SettingsError as error:
        found = str(error)
    if isinstance(found, str):
        assert re.search(r"\. (Raise|Get|Choose|Use) .*\.$", found)
        assert re.search(r"threads|workers|memory|device|this machine grants", found)
        return
    threads = found.workers * found.threads_per_worker
    assert 1 <= found.workers <= needs.blocks
    assert found.threads_per_worker == (asked.threads_per_worker or 1)
    assert found.workers == min(asked.workers or found.workers, needs.blocks)
    assert threads <= (asked.threads or threads)
    assert found.in_process == (found.workers == 1 and not killable and not asked.ray)
    assert found.in_process or asked.ray or machine.has_processes
    assert needs.resident <= found.memory <= min(asked.memory or machine.memory, machine.memory)
    if asked.ray != "head:6379":
        assert threads <= machine.cores or "will share" in found.warnings[0]
        assert (threads < machine.cores and found.devices[0] == "cpu") == bool(found.advice)
        caches = found.state_bytes + found.workers * found.cache_bytes
        assert found.memory + caches <= found.budget or (found.warnings and not caches)
        assert found.memory >= needs.resident + found.workers * needs.worker * (found.devices[0] == "cpu")
    for device in {*found.devices} - {"cpu", "cuda"}:
        assert found.devices.count(device) * needs.worker <= machine.gpus[device]


@given(machines, experiments)
def test_saying_nothing_works_wherever_the_experiment_fits(machine, needs):
    gpus = dict.fromkeys(machine.gpus, 80 * GB)
    machine = dataclasses.replace(machine, memory=max(machine.memory, 16 * GB), gpus=gpus)
    found = plan_resources(Resources(), machine, needs)
    assert found.workers <= machine.cores
    assert found.server_device == found.devices[0] == ("cuda:0" if machine.gpus else "cpu")


@pytest.mark.parametrize(
    ("asked", "workers"),
    [
        ({}, 8),
        ({"threads": 1}, 1),
        ({"threads": 64}, 8),
        ({"threads": 7, "threads_per_worker": 2}, 3),
        ({"workers": 50}, 20),
        ({"memory": "1.2GB"}, 5),  # 310 MB for the server, 210 MB for the fork server, 125 MB for each worker
        ({"memory": "450MB"}, 1),
        ({"ray": "head:6379"}, 20),
        ({"ray": "head:6379", "threads": 12}, 12),
    ],
)
def test_worker_counts(asked, workers):
    assert plan(**asked).workers == workers


def test_clients_workers_and_gpus_are_independent_numbers():
    one, three = ({"gpus": {f"cuda:{index}": 8 * GB for index in range(count)}} for count in (1, 3))
    assert (plan(one).devices, plan(one).server_device, plan(one).in_process) == (("cuda:0",), "cuda:0", True)
    assert plan(one, workers=3).devices == ("cuda:0",) * 3
    assert plan(three).devices == ("cuda:0",)
    assert plan(three, device="cuda:all").devices == ("cuda:0", "cuda:1", "cuda:2")
    assert plan(three, device=["cuda:2", "cuda:1"], workers=3).devices == ("cuda:2", "cuda:1", "cuda:2")
    assert plan(three, {"blocks": 1}, device="cuda:all").devices == ("cuda:0",)
    assert plan(three, device="cpu").workers == 8


@pytest.mark.parametrize(
    ("machine", "asked", "message"),
    [
        ({}, {"threads": 2, "workers": 3}, "exceed threads=2"),
        ({}, {"memory": "400MB"}, "1 worker this run needs about 410.0 MB, but memory is 400.0 MB"),
        ({}, {"memory": "800MB", "workers": 4}, "4 workers this run needs about 1.0 GB.*fewer workers"),
        ({"memory": 256 * MB}, {}, "this machine grants 256.0 MB"),
        ({}, {"device": "cuda"}, "absent: torch finds no GPU"),
        ({"gpus": {"cuda:0": GB}}, {"device": "cuda:1"}, "absent: torch finds cuda:0"),
        ({"gpus": {"cuda:0": GB}}, {"workers": 2}, "1.4 GB on cuda:0, which has 1.0 GB free"),
    ],
)
def test_refusals_say_what_is_needed(machine, asked, message):
    with pytest.raises(covey.SettingsError, match=message):
        plan(machine, **asked)


@pytest.mark.parametrize(
    ("needs", "asked", "advice"),
    [
        ({}, {"threads": 3}, "5 of 8 cores would idle: threads=8"),
        ({}, {"workers": 2}, "6 of 8 cores would idle: workers=8"),
        ({"blocks": 4}, {}, "only 4 blocks, and block=12"),
        ({"blocks": 2, "cohort": 2}, {}, "threads_per_worker=4"),
        ({}, {"memory": "1.2GB"}, "memory=1.6GB would allow 8 workers"),
    ],
)
def test_idle_cores_come_with_the_setting_that_would_use_them(needs, asked, advice):
    assert advice in plan(needs=needs, **asked).advice


@pytest.mark.parametrize(
    ("size", "count"), [("4GB", 4 * GB), ("1.5 g", 1500 * MB), ("512MiB", 2**29), (2 * GB, 2 * GB), (3e9, 3 * GB)]
)
def test_sizes(size, count):
    assert Resources(memory=size).memory == count


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("threads", [0, -1, 1.5, "two", True]),
        ("workers", [0, -3]),
        ("threads_per_worker", [0]),
        ("memory", ["lots", "4", 4, -GB, "0GB", "4 GB each", "4,5GB", float("nan"), float("inf"), ""]),
        ("device", ["gpu", "cuda:-1", "cpu,cuda", 0, [], ""]),
        ("ray", ["head", "head:99999", "http://head:6379", "", True]),
    ],
)
def test_bad_resources_are_named(name, values):
    for value in values:
        with pytest.raises(covey.SettingsError, match=f"Resources: {name} should"):
            Resources(**{name: value})


V2 = {
    "proc/self/cgroup": "0::/jobs/mine\n",
    "proc/self/mountinfo": "30 24 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n",
    "sys/fs/cgroup/jobs/cpu.max": "150000 100000\n",
    "sys/fs/cgroup/jobs/memory.max": "max\n",
    "sys/fs/cgroup/jobs/mine/cpu.max": "max 100000\n",
    "sys/fs/cgroup/jobs/mine/memory.max": "500000000\n",
    "sys/fs/cgroup/jobs/mine/memory.stat": "anon 100000000\nfile 390000000\nanon_thp 7\n",
}
V1_IN_A_CONTAINER = {
    "proc/self/cgroup": "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n2:cpuset:/docker/abc\n",
    "proc/self/mountinfo": "40 36 0:36 /docker/abc /sys/fs/cgroup/memory ro master:9 - cgroup cgroup rw,memory\n"
    "41 36 0:37 /docker/abc /sys/fs/cgroup/cpu,cpuacct ro - cgroup cgroup rw,cpu,cpuacct\n",
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "200000\n",
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "500000000\n",
    "sys/fs/cgroup/memory/memory.stat": "rss 5\ntotal_rss 100000000\ntotal_rss_huge 7\n",
}


def detected(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return Machine.detect(root)


CGROUPS = {
    "v2": V2,
    "v2 high": V2
    | {"sys/fs/cgroup/jobs/mine/memory.max": "max\n", "sys/fs/cgroup/jobs/mine/memory.high": "500000000\n"},
    "v2 high on the parent": V2
    | {
        "sys/fs/cgroup/jobs/mine/memory.max": "900000000\n",
        "sys/fs/cgroup/jobs/memory.high": "500000000\n",
        "sys/fs/cgroup/jobs/memory.stat": "anon 100000000\n",
    },
    "v1": V1_IN_A_CONTAINER,
    "v1 on a hidden parent": V1_IN_A_CONTAINER
    | {
        "sys/fs/cgroup/memory/memory.limit_in_bytes": "9223372036854771712\n",
        "sys/fs/cgroup/memory/memory.stat": "hierarchical_memory_limit 500000000\ntotal_rss 100000000\n",
    },
}


@pytest.mark.parametrize("files", CGROUPS.values(), ids=CGROUPS)
def test_a_quota_of_two_cpus_on_a_larger_host(files, tmp_path, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: set(range(96)))
    machine = detected(tmp_path, files)
    assert (machine.cores, machine.memory, machine.free_memory) == (2, 500 * MB, 400 * MB)
    assert plan({"cores": machine.cores}).workers == 2


def test_without_a_quota_the_affinity_counts(tmp_path, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: {3, 4, 9})
    assert Machine.detect(tmp_path).cores == 3
    assert detected(tmp_path, V1_IN_A_CONTAINER | {"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "-1\n"}).cores == 3


def test_explain_prints_the_plan_and_a_run_that_cannot_fit_touches_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(Machine, "detect", lambda: Machine(16, 64 * GB, 60 * GB))
    trial = experiment(data=make_clients([6] * 40))
    text = str(trial.explain(resources=Resources(memory="30GB"), block=10))
    assert "4 on cpu, each in a process of its own" in text
    assert "of 30.0 GB" in text
    assert "12 of 16 cores would idle: a round has only 4 blocks, and block=2 would" in text
    assert trial.explain(block=2).resources.advice is None
    with pytest.raises(covey.SettingsError, match=r"needs about .*, but memory is 20\.0 MB"):
        trial.run(1, tmp_path, resources=Resources(memory="20MB"))
    assert not (tmp_path / "experiment.json").exists()
