"""A real federation gives what its simulation gives, whatever befalls its processes and connections."""

import shutil
import signal
import tomllib

import pytest
import safetensors.torch
from parties import Proxy
from support import ROOT, wait_until

import covey

SEVERAL = {"source": "digits", "partition": {"kind": "dirichlet", "clients": 3, "alpha": 1.0}, "max_examples": 80}
OWN = """
import pathlib, time, torch
from torch import nn

def normed():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 9), nn.BatchNorm1d(9), nn.Dropout(0.2), nn.Linear(9, 10))

def by_site():
    def some(size):
        return torch.randn(size, 1, 8, 8), torch.randint(10, (size,))
    return {split: {at: some(9 + at) for at in range(3)} for split in ("train", "test")}

def waiting(model, batches, context):
    next(model.parameters()).data += 0.01
    if (file := pathlib.Path(f"wait-{context.client}-{context.round}")).exists():
        time.sleep(float(file.read_text()))
"""
STATEFUL = {
    "data": {"source": "own:by_site"},
    "model": {"kind": "own:normed"},
    "local": "4.bias",
    "client": {"kind": "scaffold", "lr": 0.1, "batch_size": 4},
    "compressor": {"kind": "top-k", "k": 50, "error_feedback": True},
    "server": {"kind": "yogi", "lr": 0.01},
    "evaluation": {"every": 1},
}
METHODS = {
    "fedavg": {"evaluation": {"every": 2, "on": ["train", "test"]}},
    "convolutions": {
        "model": {"kind": "cnn", "input_shape": [1, 8, 8], "outputs": 10},
        "resources": {"threads_per_worker": 2},
    },
    "krum": {"data": SEVERAL, "aggregator": {"kind": "krum", "f": 0}},
    "fetchsgd": {
        "client": {"kind": "gradient"},
        "compressor": {"kind": "fetchsgd", "k": 30, "rows": 3, "columns": 200},
    },
    "zeno": {"aggregator": {"kind": "zeno", "discard": 1}, "attack": {"kind": "label-flip", "count": 1}},
    "stateful": STATEFUL
    | {"sampler": {"kind": "uniform", "cohort": 2}, "evaluation": {"examples": 12, "per_client": True}},
    "ditto": {
        "data": {"source": "own:by_site"},
        "model": {"kind": "own:normed"},
        "client": {"kind": "ditto", "lr": 0.1, "mu": 0.3, "batch_size": 4},
        "metrics": ["auroc", "auprc"],
        "evaluation": {"every": 2, "per_client": True, "fine_tune": {"lr": 0.2}},
    },
    "alone": {"data": {"source": "own:by_site"}, "model": {"kind": "own:normed"}, "local_only": True},
    "private": {
        "sampler": {"kind": "poisson", "rate": 0.5},
        "privacy": {"kind": "adaptive-gaussian", "noise_multiplier": 1.0, "delta": 1e-5},
        "server": {"kind": "adam", "lr": 0.01},
    },
}


def same_figures(found, expected):
    for one, other in zip(found, expected, strict=True):
        for name in (one.keys() | other.keys()) - {"seconds", "memory_mb", "threads"}:
            assert (name, one[name]) == (name, other[name] and pytest.approx(other[name], rel=1e-5))


@pytest.mark.parametrize("method", METHODS)
def test_three_sites_give_the_simulations_bits(method, device, federation):
    resources = METHODS[method].get("resources", {}) | {"device": device}  # "auto" might differ between the processes
    trial = federation(OWN, **METHODS[method] | {"resources": resources})
    trial.run()
    if method == "private":
        (trial.folder / "simulated").mkdir()
        shutil.copy(trial.folder / "run/privacy.key", trial.folder / "simulated")
    model, history = trial.simulated()
    assert trial.model == model
    same_figures(trial.history, history)
    at_site = safetensors.torch.load_file(trial.folder / "site-0/model.safetensors")
    own = [name for name, tensor in safetensors.torch.load(model).items() if not tensor.equal(at_site[name])]
    assert len(own) > 1 if method in ("ditto", "alone") else own == ["4.bias"] * (method == "stateful")
    assert not (trial.folder / "run/inbox").exists()


def test_a_finished_run_is_extended(federation):
    trial = federation(OWN, **STATEFUL)
    trial.run("--rounds=1")
    trial.run()
    assert trial.model == trial.simulated()[0]
    assert "Done after round 3" in trial.run()[0]
    assert [line["round"] for line in trial.audit("started")] == [0, 1, 3]


@pytest.mark.soak
def test_each_hospital_sees_only_its_own_file(federation, real_data):
    table = tomllib.loads((ROOT / "examples/federation/plan.toml").read_text())
    trial = federation(**table)
    parties = [trial.serve()]
    for site in trial.sites:
        (folder := trial.folder / site).mkdir()
        shutil.copy(real_data / f"uci-heart-disease/processed.{site}.data", folder / "patients.csv")
        parties.append(trial.join(site, "--data", folder / "patients.csv"))
    said = [party.ends() for party in parties]
    assert "Joined as 'switzerland', with 31 train, 15 test examples" in said[3]
    assert trial.history[-1]["test_accuracy"] > 0.72
    (trial.folder / "hospitals").mkdir()  # only now is there a place with all four
    for site in trial.sites:
        shutil.copy(trial.folder / site / "patients.csv", trial.folder / f"hospitals/{site}.csv")
    assert trial.model == trial.simulated()[0]


def test_a_rehearsal_takes_a_simulations_file_as_it_is(tmp_path, covey_cli):
    rows = (f"{['A/b', 'a.b'][at % 2]},{at % 7},{'xyz'[at % 3]},{['no', 'yes'][at % 7 > 3]}\n" for at in range(40))
    (tmp_path / "table.csv").write_text("ward,dose,kind,cured\n" + "".join(rows))
    (file := tmp_path / "run.toml").write_text(
        'rounds = 2\nmodel.kind = "mlp"\nclient = { kind = "local-sgd", lr = 0.1 }\n[data]\nsource = "table.csv"\n'
        'client = "ward"\nlabel = "cured"\ncategories = ["kind"]\nstandardize = true\ntest = 0.2\n'
    )
    status, output, errors = covey_cli("rehearse", file, "--out", tmp_path / "real")
    assert (status, "test_accuracy" in output) == (0, True), errors
    assert {path.name for path in (tmp_path / "real/sites").iterdir()} == {"0", "0-A_b.log", "1", "1-a_b.log"}
    covey_cli("run", file, "--out", tmp_path / "simulated", "--engine=sequential", "--block=1", "--workers=1")
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("real", "simulated")}) == 1
    plan = tomllib.loads(covey_cli("plan", file)[1])
    assert (plan["federation"], plan["model"]["outputs"]) == ({"sites": ["A/b", "a.b"]}, 2)
    assert (plan["data"]["classes"], plan["data"]["categories"]) == (["no", "yes"], {"kind": ["x", "y", "z"]})


AGGREGATOR_DEATHS = [
    ("deploy.aggregator.inbox:Inbox.enrol", "after", 2),
    ("deploy.aggregator.downloads:ModelSnapshot.message", "before", 2),
    ("deploy.wire:Parser.chunk", "after", 3),
    ("deploy.aggregator.inbox:Inbox.flush", "after", 1),
    ("deploy.aggregator.inbox:Inbox.keep", "after", 2),
    ("round.server:Server.step", "after", 1),
    ("runs.history:HistoryWriter.append", "before", 2),
    ("runs.checkpoints:Checkpoints.save", "before", 3),
    ("runs.checkpoints:Checkpoints.save", "after", 2),
    ("deploy.aggregator.remote:SiteExecutor.dismiss", "before", 1),
]


@pytest.mark.parametrize("checkpoint_seconds", [0, 1000])
def test_the_aggregator_is_killed_in_each_phase(checkpoint_seconds, federation):
    trial = federation(OWN, rounds=7, **STATEFUL)
    sites = []
    for fate in AGGREGATOR_DEATHS:
        if "Checkpoints" not in fate[0] or not checkpoint_seconds:
            aggregator = trial.serve("--checkpoint-seconds", checkpoint_seconds, fate=fate)
            sites = sites or [trial.join(site) for site in trial.sites]
            aggregator.ends(-signal.SIGKILL)
    for party in (trial.serve(), *sites):
        party.ends()
    model, history = trial.simulated()
    assert trial.model == model
    same_figures(trial.history, history)
    accepted = [(line["site"], line["task"]) for line in trial.audit("accepted")]
    assert len(accepted) == len(set(accepted))


def test_a_site_is_killed_in_each_phase(federation):
    trial = federation(OWN, rounds=5, **STATEFUL)
    others = [trial.serve(), trial.join(0), trial.join(2)]
    for fate in [
        ("deploy.wire:Parser.chunk", "after", 2),
        ("engine.sequential:Sequential.train", "after", 1),
        ("deploy.site.work:TaskRunner._train", "after", 2),
        ("deploy.site.joining:_Site._send", "after", 1),
        ("deploy.site.work:TaskRunner._evaluate", "before", 2),
        ("deploy.site.work:TaskRunner._save_model", "before", 1),
    ]:
        trial.join(1, fate=fate).ends(-signal.SIGKILL)
    for party in (trial.join(1), *others):
        party.ends()
    assert trial.model == trial.simulated()[0]


def test_a_site_keeps_the_states_that_a_restart_could_need_and_no_others(federation):
    trial = federation(OWN, rounds=6, **STATEFUL)
    trial.run("--rounds=1")
    trial.run("--overwrite", "--checkpoint-seconds=0")
    assert sorted(own.name[:12] for own in trial.folder.glob("site-1/states/*/*")) == [
        f"round-00000{at}" for at in (4, 5, 6)
    ]
    (trial.folder / "run/checkpoints/round-000006.safetensors").write_bytes(b"damaged")
    trial.run()
    assert trial.model == trial.simulated()[0]


def test_answers_to_other_initial_weights_are_not_replayed(federation):
    trial = federation(weights="start.safetensors")
    start = covey.load(trial.plan, ["weights=none"]).experiment.initial_model().state_dict()
    safetensors.torch.save_file(start, trial.folder / "start.safetensors")
    sites = [trial.join(site) for site in trial.sites]
    trial.serve(fate=("round.server:Server.step", "after", 2)).ends(-signal.SIGKILL)
    safetensors.torch.save_file({name: -own for name, own in start.items()}, trial.folder / "start.safetensors")
    for party in (trial.serve(), *sites):
        party.ends()
    assert trial.model == trial.simulated()[0]


def test_a_site_that_has_lost_its_state_says_so(federation):
    trial = federation(OWN, **STATEFUL)
    trial.run("--rounds=1")
    trial.serve()
    assert "state of round 1 is not in" in trial.join(0, "--out=elsewhere").ends(2)


def test_cut_transfers_of_five_megabytes_are_retried_and_count_once(federation):
    trial = federation(rounds=2, model={"kind": "mlp", "hidden": [17_000], "input_shape": [1, 8, 8], "outputs": 10})
    with Proxy(trial.port, cuts={"down": 3 * 10**6, "up": 3 * 10**6}) as proxy:
        for party in [trial.serve(), trial.join(0, "--proxy", proxy.url), trial.join(1), trial.join(2)]:
            party.ends()
    assert (proxy.cuts, trial.model) == ({}, trial.simulated()[0])
    assert "proxy-authorization: Basic dXNlcjpwQHNz" in proxy.asked[0]
    assert [line["task"] for line in trial.audit("accepted") if line["site"] == "0"] == [
        "1-update",
        "2-update",
        "2-test",
    ]


@pytest.mark.soak
def test_a_result_arrives_through_a_proxy_that_drops_idle_connections(federation):
    trial = federation(OWN, rounds=1, client={"kind": "own:waiting"})
    (trial.folder / "wait-0-1").write_text("10")
    with Proxy(trial.port, idle=2) as proxy:
        said = [party.ends() for party in [trial.serve(), *(trial.join(at, "--proxy", proxy.url) for at in range(3))]]
    assert (trial.history[0]["clients"], proxy.dropped) == (3, 1)  # those who wait are kept alive
    assert "warning" not in "".join(said)


def test_after_a_sparse_step_a_site_fetches_only_what_changed(federation):
    wide = {"kind": "mlp", "hidden": [4000], "input_shape": [1, 8, 8], "outputs": 10}
    sketch = {"kind": "fetchsgd", "k": 500, "columns": 9000}
    trial = federation(rounds=8, model=wide, compressor=sketch, sampler={"kind": "uniform", "cohort": 2})
    with Proxy(trial.port) as proxy:
        for party in [trial.serve(), *(trial.join(at, "--proxy", proxy.url) for at in range(3))]:
            party.ends()
    assert 3 < proxy.carried["down"] / len(trial.model) < 3.2
    assert trial.model == trial.simulated()[0] == (trial.folder / "site-2/model.safetensors").read_bytes()


def pair(make, **tables):
    source = {"source": "digits", "partition": {"kind": "iid", "clients": 2}}
    return make(OWN, data=source, client={"kind": "own:waiting"}, evaluation={"on": []}, **tables)


def test_when_one_of_two_sites_dies_a_timer_closes_the_round(federation):
    trial = pair(federation, federation={"sites": [0, 1], "quorum": 1, "deadline": 1.5})
    aggregator, _ = trial.serve(), trial.join(0)
    trial.join(1, fate=("deploy.site.work:TaskRunner._train", "before", 2))
    wait_until(lambda: trial.status()["phase"] == "done")
    assert [(own["clients"], own.get("missed")) for own in trial.history] == [(2, None), (1, [1]), (1, [1])]
    assert 1.5 <= trial.history[1]["seconds"] < 5
    aggregator.process.kill()
    aggregator.ends(-signal.SIGKILL)
    # Without its checkpoint it replays the rounds from disk, with no site there and the same outcome.
    model = trial.model
    shutil.rmtree(trial.folder / "run/checkpoints")
    (trial.folder / "run/model.safetensors").unlink()
    trial.serve()
    wait_until(lambda: trial.status()["phase"] == "done")
    assert (trial.model, trial.history[2]["missed"]) == (model, [1])


def test_a_late_update_is_refused_and_its_sender_is_told(federation, covey_cli):
    trial = pair(federation, federation={"sites": [0, 1], "deadline": 1.0})
    (trial.folder / "wait-1-2").write_text("2.5")
    (trial.folder / "wait-0-3").write_text("4")
    parties = [trial.serve(), trial.join(0), trial.join(1)]
    wait_until(lambda: len(trial.history) == 2)
    status, shown, _ = covey_cli("status", trial.url, "--identity", trial.identity(1))
    assert (status, shown[:23], shown.count("awaited")) == (0, "round 3 of 3: training ", 2)
    said = [party.ends() for party in parties]
    assert "Round 2: the answer was refused (late)" in said[2]
    assert [own.get("missed") for own in trial.history] == [None, [1], [0]]


def test_status_flags_a_site_that_is_slowing_down(federation):
    trial = pair(federation, rounds=13, federation={"sites": [0, 1]})
    for round, seconds in {9: 0.7, 10: 0.7, 11: 0.7, 12: 60}.items():
        (trial.folder / f"wait-1-{round}").write_text(str(seconds))
    aggregator = trial.serve()
    assert (trial.status()["phase"], trial.status()["waiting_for"]) == ("joining", ["0", "1"])
    trial.join(0), trial.join(1)
    wait_until(lambda: len(trial.history) == 11 and trial.status()["waiting_for"] == ["1"])
    found = trial.status()
    assert (found["round"], found["sites"]["1"]["slowing"], found["sites"]["0"]["slowing"]) == (12, True, False)
    assert min(found["sites"]["1"]["recent_seconds"][-3:]) >= 0.7
    assert "'1' is slowing down" in aggregator.said


def test_a_site_that_joins_within_round_one_changes_no_bit(federation):
    source = {"source": "digits", "partition": {"kind": "log-normal", "clients": 3}}
    trial = federation(rounds=1, data=source, federation={"sites": [0, 1, 2], "deadline": 3, "quorum": 2})
    first, *others = (-covey.load(trial.plan).experiment.data.sizes).argsort().tolist()
    parties = [trial.serve(), *map(trial.join, others)]
    wait_until(lambda: trial.status()["phase"] == "training")
    for party in [trial.join(first), *parties]:
        party.ends()
    assert (trial.history[0]["clients"], trial.model) == (3, trial.simulated()[0])


def test_a_cohort_that_is_down_costs_one_deadline_and_a_revoked_site_none(federation):
    sampler = {"kind": "passes", "cohort": 1}
    trial = pair(federation, rounds=2, sampler=sampler, federation={"sites": [0, 1], "deadline": 0.5, "quorum": 1})
    for party in [trial.serve(), trial.join(0)]:
        party.ends()
    assert sorted(own.get("skipped", "") for own in trial.history) == [
        "",
        "only 0 of a quorum of 1 sent a valid update",
    ]
    endless = ["--overwrite", "--set", "federation={sites=[0, 1]}", "--set", "sampler.kind=all"]
    parties = [trial.serve(*endless), trial.join(0, *endless)]
    trial.join(1, *endless, fate=("deploy.site.work:TaskRunner._train", "before", 2)).ends(-signal.SIGKILL)
    covey.deploy.pki.revoke(trial.authority, 1)
    for party in parties:
        party.ends()
    assert [own.get("missed") for own in trial.history] == [None, [1]]


def test_a_site_may_join_after_the_first_rounds(federation):
    trial = pair(federation, rounds=30, federation={"sites": [0, 1], "deadline": 0.5})
    parties = [trial.serve(), trial.join(0)]
    wait_until(lambda: len(trial.history) > 0)
    for party in [trial.join(1), *parties]:
        party.ends()
    assert (trial.history[0]["missed"], trial.history[-1]["clients"]) == ([1], 2)


def test_a_rehearsal_ends_with_the_error_of_a_site(tmp_path):
    (tmp_path / "broken.py").write_text("def train(model, batches, context):\n    raise ValueError('no luck')\n")
    (tmp_path / "run.toml").write_text(
        'rounds = 1\nmodel.kind = "mlp"\nclient.kind = "broken:train"\n'
        'data = { source = "digits", partition = { kind = "iid", clients = 1 } }'
    )
    with pytest.raises(covey.RunError, match=r"(?s)site '0' ended with status 1.*no luck"):
        covey.deploy.rehearse(tmp_path / "run.toml", tmp_path / "out")
