"""Five real sites under a secure sum give the simulation's bits, whoever drops out or is killed, and when."""

import json
import shutil
import signal

import numpy as np
import pytest
import safetensors.torch
import torch
from scipy import stats
from test_federation import same_figures

from covey.deploy.aggregator.answers import StoredAnswer

OWN = """
import os, pathlib, time, torch
from torch import nn
import covey
from covey.deploy.secure.masking import Masker

def normed():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 200), nn.BatchNorm1d(200), nn.Linear(200, 10))

def by_site():
    def some(size):
        return torch.randn(size, 1, 8, 8), torch.randint(10, (size,))
    return {split: {at: some(18 + 2 * at) for at in range(5)} for split in ("train", "test")}

class Absent(covey.client.LocalSGD):
    def train(self, model, batches, context):
        if f"{context.client}-{context.round}" in os.environ.get("ABSENT", "").split():
            model[1].bias.data *= torch.nan
        return super().train(model, batches, context)

def late(self, task, *more, answer=Masker.answer):
    while pathlib.Path(f"late-{self._site}-{task.name}").exists():
        if f'"closed", "task": "{task.name}"' in pathlib.Path("run/audit.jsonl").read_text():
            break
        time.sleep(0.02)
    return answer(self, task, *more)

if Masker.answer.__name__ == "answer" and list(pathlib.Path().glob("late-*")):
    Masker.answer = late
"""
FIVE = {
    "federation": {"sites": [0, 1, 2, 3, 4]},
    "data": {"source": "own:by_site"},
    "model": {"kind": "own:normed"},
    "aggregator": {"kind": "secure-mean", "threshold": 3},
    "client": {"kind": "scaffold", "lr": 0.02, "batch_size": 13},
    "server": {"kind": "sgd", "momentum": 0.5},
}
AUROC = {"roc": {"kind": "auroc", "bins": 512}}
THREE = {"aggregator": {"kind": "secure-mean"}}


def assert_near_the_plain_mean(trial):
    shutil.rmtree(trial.folder / "simulated")
    plain = trial.simulated("aggregator={kind='mean'}")[0]
    torch.testing.assert_close(safetensors.torch.load(trial.model), safetensors.torch.load(plain), atol=1e-4, rtol=0)


DEATHS = {
    "within": [("deploy.aggregator.inbox:Inbox.keep", "after", count) for count in (2, 5, 5, 5, 5)],
    "after": [("deploy.secure.unmasking:Unmasker._phase", "after", count) for count in range(1, 6)],
}


@pytest.mark.parametrize("when", ["within", pytest.param("after", marks=pytest.mark.soak)])
def test_the_aggregator_and_a_site_are_killed_in_each_phase(when, federation):
    trial, sites = federation(OWN, **FIVE, rounds=4, metrics=AUROC, evaluation={"every": 2}), []
    for fate in DEATHS[when]:
        aggregator = trial.serve(fate=fate)
        sites = sites or [trial.join(site) for site in trial.sites]
        aggregator.ends(-signal.SIGKILL)
    aggregator = trial.serve()
    sites.pop().process.kill()
    for count in (1, 2, 2, 2, 2, 2):  # each has written down its answer to one more phase, and not sent it
        trial.join(4, fate=("deploy.site.folder:SiteFolder.write_journal", "after", count)).ends(-signal.SIGKILL)
    for party in (trial.join(4), aggregator, *sites):
        party.ends()
    model, history = trial.simulated()
    assert trial.model == model
    same_figures(trial.history, history)
    assert "test_auroc" in trial.history[3]
    assert_near_the_plain_mean(trial)
    assert "secret" not in json.loads((trial.folder / "site-0/secure_sum.json").read_text())


def test_a_site_drops_out_in_each_phase_and_then_too_many_do(federation, monkeypatch):
    changes = {"client": {"kind": "own:Absent", "lr": 0.1, "batch_size": 8}}
    changes |= {"federation": FIVE["federation"] | {"deadline": 1.5}, "evaluation": {"on": []}}
    trial = federation(OWN, **FIVE | changes, rounds=4)
    late = {1: {0: "keys"}, 2: {1: "shares", 2: ""}, 3: {3: "confirm", 4: "unmask"}, 4: {0: "", 1: "", 2: ""}}
    for round, phases in late.items():
        for site, phase in phases.items():
            (trial.folder / f"late-{site}-{round}-update{phase}").touch()
    sites = [trial.join(site) for site in trial.sites]
    said = trial.serve("--set=federation.quorum=5", fate=("deploy.aggregator.inbox:Inbox.begin", "after", 1))
    said.ends(-signal.SIGKILL)  # all have joined, however slowly they started
    said, *_ = [party.ends() for party in (trial.serve(), *sites)]
    missed = [line.get("missed", []) for line in trial.history]
    assert missed == [[0], [1, 2], [], [0, 1, 2]]
    assert trial.history[3]["skipped"] == "only 2 of 5 clients are left, and the secure sum needs 3"
    assert "only 2 of 5" in said
    assert "4-updateconfirm" not in [line["task"] for line in trial.audit("closed")]
    monkeypatch.setenv("ABSENT", " ".join(f"{site}-{at + 1}" for at, sites in enumerate(missed) for site in sites))
    assert trial.model == trial.simulated()[0]


def test_what_the_aggregator_stores_of_a_site_is_uniform_noise(federation):
    trial = federation(OWN, **FIVE | {"client": {"kind": "local-sgd", "lr": 0.1}}, rounds=1, metrics=AUROC)
    aggregator = trial.serve(fate=("deploy.aggregator.remote:SiteExecutor.dismiss", "before", 1))
    sites = [trial.join(site) for site in trial.sites]
    aggregator.ends(-signal.SIGKILL)
    for name in ("1-update-3", "1-test-3"):
        answer = StoredAnswer(trial.folder / f"run/inbox/{name}.result")
        assert answer.result.model_fields_set == {"binding"}
        tensors = answer.tensors()
        assert {
            "tally",
            "metric/loss",
            "update/buffers" if "update" in name else "counts/whole/roc",
        } <= tensors.keys()
        assert all((tensor.abs() > 2**41).all() for tensor in tensors.values() if tensor.dtype is torch.int64)
        stored = np.concatenate([tensor.numpy().ravel().view(np.uint8) for tensor in tensors.values()])
        for column in stored.reshape(-1, 4).T:
            assert stats.chisquare(np.bincount(column, minlength=256)).pvalue > 1e-6
    assert json.loads((trial.folder / "run/sites.json").read_text())["sizes"]["3"] == {"train": 32, "test": 32}
    assert "Joined as 3, with 24 train, 24 test examples." in sites[3].said
    assert "the aggregator was told 32 train, 32 test." in sites[3].said


PRIVATE = {"clip": 0.5, "epsilon": 20, "delta": 1e-5}


@pytest.mark.parametrize(
    "tables",
    [
        {
            "compressor": {"kind": "fetchsgd", "k": 30, "rows": 3, "columns": 100},
            "privacy": {"kind": "blt", **PRIVATE},
            "sampler": {"kind": "cyclic", "cohort": 2},
        },
        {
            "privacy": {"kind": "adaptive-gaussian", "noise_multiplier": 1, "delta": 1e-5},
            "evaluation": {"per_client": True},
            "data": {"source": "own:by_site"},
        },
    ],
    ids=["a sketch with correlated noise", "an adaptive clip"],
)
def test_it_combines_with_central_noise(tables, federation):
    trial = federation(OWN.replace("range(5)", "range(3)"), **THREE, **tables)
    trial.run()
    (trial.folder / "simulated").mkdir()
    shutil.copy(trial.folder / "run/privacy.key", trial.folder / "simulated")
    model, history = trial.simulated()
    assert trial.model == model
    same_figures(trial.history, history)


def test_a_site_does_not_follow_an_aggregator_that_starts_over(federation):
    trial = federation(**THREE)
    aggregator = trial.serve(fate=("round.server:Server.step", "after", 1))
    sites = [trial.join(site, "--overwrite") for site in trial.sites]
    aggregator.ends(-signal.SIGKILL)
    trial.serve("--overwrite")
    assert all("results of another run" in site.ends(2) for site in sites)


def test_a_site_asks_for_the_same_sites_and_the_same_masking_of_metrics(federation):
    trial = federation(**THREE)
    assert "could single one out" in trial.serve("--set=evaluation.examples=9").ends(2)
    trial.serve("--set=evaluation.per_client=true")
    assert "evaluation.per_client is false at the site" in trial.join(0).ends(2)
    assert "federation.sites is" in trial.join(
        0, "--set=federation.sites=[0, 1]", "--set=evaluation.per_client=true"
    ).ends(2)
