import csv
import os
import re
import signal

import psutil
import pytest
from parties import ForkedPython
from support import experiment, finish, make_clients, run, wait_until

import covey
from covey import aggregate, optim
from covey.storage import csv_table

OWN = """
import os, pathlib, signal, time, torch

def clients():
    def some():
        inputs = torch.randn(12, 4)
        return inputs, (inputs[:, 0] > 0).long()
    return {"train": {at: some() for at in range(5)}, "test": some()}

def fated(model, batches, context, fate):
    here = pathlib.Path(__file__).parent
    if fate == "raises":
        raise ValueError("no luck")
    if fate == "dies" and not (here / "go").exists():
        os.kill(os.getpid(), signal.SIGKILL)
    if fate == "waits" and context.round == 2 and not (here / "go").exists():
        (here / "waiting").touch()
        time.sleep(100)
    next(model.parameters()).data += 0.1
"""
BASE = """
rounds = 3
data.source = "own:clients"
model = { kind = "mlp", hidden = [] }
client = { kind = "local-sgd", lr = 0.1 }
"""


@pytest.fixture
def sweep_file(tmp_path):
    (tmp_path / "own.py").write_text(OWN)
    (tmp_path / "base.toml").write_text(BASE)

    def write(grid, head=""):
        (tmp_path / "sweep.toml").write_text(f'base = "base.toml"\n{head}\n[grid]\n{grid}')
        return tmp_path / "sweep.toml"

    return write


def swept(file, **options):
    return covey.sweep(file, file.parent / "out", resources=covey.Resources(workers=1), progress=False, **options)


def test_each_cell_is_the_run_that_its_settings_give(sweep_file, tmp_path):
    rules = '["none", { kind = "krum", f = 0 }, { kind = "krum", f = 1 }]'
    grid = f"client.lr = [0.1, 0.5]\nseed = [0, 1]\naggregator = {rules}"
    results = swept(sweep_file(grid, head="rounds = 2\nclient.batch_size = 5"))
    assert len({own["test_loss"] for own in results}) > 8
    assert [own["aggregator"] for own in results[:3]] == ["none", "krum(f=0)", "krum(f=1)"]
    last = results[-1]
    settings = ["seed=1", "client.lr=0.5", "client.batch_size=5", "aggregator={kind='krum', f=1}"]
    alone = run(covey.load(tmp_path / "base.toml", settings).experiment, 2)
    assert (last["seed"], last["client.lr"], last["rounds"], last["test_loss"]) == (
        1,
        0.5,
        2,
        alone.metrics["test_loss"],
    )
    assert last["bytes_up"] == 2 * 5 * 10 * 4
    with (tmp_path / "out/results.csv").open() as file:
        assert [float(own["test_loss"]) for own in csv.DictReader(file)] == [own["test_loss"] for own in results]
    pair = [own["test_accuracy"] for own in results if (own["client.lr"], own["aggregator"]) == (0.5, "krum(f=1)")]
    line = str(covey.Results(tmp_path / "out")).splitlines()[-1].split()
    assert (line[:2], line[-2:]) == (["0.5", "krum(f=1)"], ["2", "done"])
    assert [float(line[2]), float(line[4])] == pytest.approx([sum(pair) / 2, abs(pair[0] - pair[1]) / 2**0.5], rel=0.05)


def test_a_grid_grows_and_a_sweep_extends_but_its_base_cannot_change(sweep_file, tmp_path):
    [first] = swept(sweep_file("seed = [1]"))
    written = (tmp_path / "out" / first["folder"] / "experiment.json").stat().st_mtime_ns
    file = sweep_file("seed = [0, 1]")
    assert swept(file)[1] == first
    assert (tmp_path / "out" / first["folder"] / "experiment.json").stat().st_mtime_ns == written
    assert [own["rounds"] for own in swept(file, rounds=5)] == [5, 5]
    with pytest.raises(covey.SettingsError, match=r"client\.lr was 0\.1 and is 0\.2"):
        swept(file, overrides=["client.lr=0.2"])
    again = swept(file, overrides=["client.lr=0.2"], overwrite=True)[1]
    assert (again["status"], again["rounds"], again["test_loss"] != first["test_loss"]) == ("done", 3, True)


def test_no_cells_fate_stops_another_and_a_killed_sweep_resumes(sweep_file, tmp_path):
    fates = ", ".join(f'{{ kind = "own:fated", fate = "{own}" }}' for own in ("dies", "raises", "waits", "=1+1"))
    file = sweep_file(f'client = [{fates}, {{ kind = "local-sgd", lr = 1e30 }}, {{ kind = "sdg" }}]', "rounds = 6")
    command = ["-m", "covey", "sweep", file, "--out", tmp_path / "out", "--workers", 2]
    process = ForkedPython(*command)
    try:
        ended = ["failed", "failed", "pending", "done", "diverged", "invalid"]
        wait_until(
            lambda: (
                (tmp_path / "waiting").exists() and [own["status"] for own in covey.Results(tmp_path / "out")] == ended
            )
        )
        wait_until(lambda: "invalid" in (tmp_path / "out/results.csv").read_text())
        assert "1 unfinished" in covey.report(tmp_path / "out", tmp_path / "going.html").read_text()
        children = psutil.Process(process.pid).children(recursive=True)
        os.kill(process.pid, signal.SIGKILL)
        finish(process, -signal.SIGKILL)
    finally:
        process.kill()
    wait_until(lambda: not [own for own in children if own.is_running() and own.status() != "zombie"], 10)
    with (tmp_path / "out/results.csv").open() as table:
        written = {row["folder"]: (row["status"], row["test_loss"]) for row in csv.DictReader(table)}
    rows = [row for row in covey.Results(tmp_path / "out") if row["status"] != "pending"]
    assert written == {row["folder"]: (row["status"], str(row.get("test_loss", ""))) for row in rows}
    reasons = [own["reason"] for own in covey.Results(tmp_path / "out")]
    for words, reason in zip(["SIGKILL", "no luck", "", "", "not finite", "no kind 'sdg'"], reasons, strict=True):
        assert words in reason
    (tmp_path / "go").touch()
    finish(ForkedPython(*command[:-1], 1))
    results = covey.Results(tmp_path / "out")
    assert [own["status"] for own in results] == ["done", "failed", "done", "done", "diverged", "invalid"]
    assert results[0]["test_loss"] == results[2]["test_loss"] == results[3]["test_loss"]


def test_the_csv_is_written_whole_only_for_new_columns_and_at_the_ends(sweep_file, monkeypatch):
    written, write = [], csv_table.write_whole
    monkeypatch.setattr(csv_table, "write_whole", lambda path, text: (written.append(text), write(path, text)))
    swept(sweep_file(f"seed = {list(range(6))}", head="rounds = 1"))
    assert [text.count(b",done,") for text in written] == [0, 1, 6]


def test_an_experiment_in_python_is_swept_with_whole_parts(tmp_path):
    trial = experiment(test=make_clients([9])[0])
    grid = {"server": [optim.SGD(), optim.Adam(lr=0.1)], "client.lr": (0.2,), "aggregator": [aggregate.Median()]}
    results = covey.sweep(trial, tmp_path, grid=grid, rounds=2, resources=covey.Resources(workers=1))
    alone = trial.replace(server=grid["server"][1], aggregator=aggregate.Median(), client=trial.client.replace(lr=0.2))
    assert (results[1]["server"], results[1]["test_loss"]) == ("adam", run(alone, 2).metrics["test_loss"])


def test_users_text_stays_text_in_the_csv_and_out_of_the_paths(sweep_file, tmp_path):
    results = swept(sweep_file('loss = ["=cmd|x!A0", "../../up", "-2+3"]\nserver.lr = [-1]'))
    with (tmp_path / "out/results.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [(own["loss"], own["server.lr"]) for own in rows] == [
        ("'=cmd|x!A0", "-1"),
        ("../../up", "-1"),
        ("'-2+3", "-1"),
    ]
    assert all((tmp_path / "out" / own["folder"]).resolve().parent == tmp_path / "out" for own in results)


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ("", "needs a \\[grid\\]"),
        ("seed = 3", "seed should be a list"),
        ("seed = []", "list of one value or more"),
        ("sead = [1]", "Did you mean 'seed'"),
        ("seed = [1, 1]", "has a value twice"),
        (f"seed = {list(range(101))}\nrounds = {list(range(1, 101))}", "10,100 cells"),
        ("client.lrr = [1]", "Did you mean 'lr'"),
    ],
    ids=list("abcdefg"),
)
def test_a_bad_grid_is_named(grid, message, sweep_file, tmp_path, covey_cli):
    status, _, errors = covey_cli("sweep", sweep_file(grid), "--out", tmp_path / "out", "--workers=1")
    assert status == 2
    assert re.search(message, errors), errors


def test_a_bad_setting_in_the_sweep_file_is_not_blamed_on_its_base_alone(sweep_file, tmp_path, covey_cli):
    file = sweep_file("seed = [0]", head='rounds = "1"')
    status, _, errors = covey_cli("sweep", file, "--out", tmp_path / "out", "--workers=1")
    assert (status, "sweep.toml or its base base.toml: rounds should be a number" in errors) == (2, True)


VARIANTS = """
[variants.plain]
[variants."two things"]
server.kind = "sgd"
client = { kind = "fedprox", lr = 0.2, mu = 1.0 }
server.momentum = 0.5
[variants.pooled]
centralized = true
"""


def test_a_variant_changes_several_settings_under_its_name(sweep_file, tmp_path):
    results = swept(sweep_file(f"client.batch_size = [3, 5]\n{VARIANTS}"))
    assert [row["variant"] for row in results] == ["plain"] * 2 + ["two things"] * 2 + ["pooled"] * 2
    changes = [[], ["client={kind='fedprox', lr=0.2, mu=1.0}", "server.momentum=0.5"], ["centralized=true"]]
    for row, settings in zip(results[1::2], changes, strict=True):
        settings = ["server.kind=sgd", *settings, "client.batch_size=5"]
        assert row["test_loss"] == run(covey.load(tmp_path / "base.toml", settings).experiment, 3).metrics["test_loss"]
    edited = swept(sweep_file(f"client.batch_size = [3, 5]\n{VARIANTS.replace('mu = 1.0', 'mu = 3.0')}"))
    assert [one == other for one, other in zip(results, edited, strict=True)] == [True, True, False, False, True, True]
    assert edited[3]["test_loss"] != results[3]["test_loss"]


def test_variants_from_python_need_no_grid_and_may_be_baselines(tmp_path):
    clients = make_clients([6, 7])
    trial = experiment(data=clients, test=clients, evaluation=covey.Evaluation(per_client=True))
    tune = covey.client.LocalSGD(lr=0.3)
    variants = {"alone": {"local_only": True, "client.lr": 0.3}, "tuned": {"evaluation.fine_tune": tune}}
    results = covey.sweep(trial, tmp_path, variants=variants, rounds=2, resources=covey.Resources(workers=1))
    alone = run(trial.replace(client=trial.client.replace(lr=0.3)).local_only(), 2)
    assert dict(results.client_metrics(0)) == dict(alone.client_metrics)
    tuned = results.client_metrics(1).column("test_accuracy_fine_tuned")
    assert str(results).splitlines()[-1].split() == ["tuned", *(f"{value:.4g}" for value in tuned.values())]
    assert "after fine-tuning" in str(results)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("client.lr = [1, 2]\n[variants.a]\nclient.lr = 3", "Both the grid and the variant 'a' set client.lr"),
        ('client = [{kind = "gradient"}]\n[variants.a]\nclient.lr = 3', "Both the grid and the variant 'a' set client"),
        ("[variants.a]\nlocall = []", "no setting. Did you mean 'local'"),
        ("[variants]\nlocal = []", "Each variant is a name with a table"),
    ],
)
def test_unclear_variants_are_refused(text, message, sweep_file):
    with pytest.raises(covey.SettingsError, match=message):
        swept(sweep_file(text))
