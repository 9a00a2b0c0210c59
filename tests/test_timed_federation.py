"""A federation whose fastest sites make each round. A simulation of its log gives the same model."""

import signal

import pytest
from support import wait_until

OWN = """
import pathlib, time, torch, covey

def by_site():
    def some(size):
        return torch.randn(size, 1, 8, 8), torch.randint(10, (size,))
    return {split: {at: some(9 + at) for at in range(4)} for split in ("train", "test")}

class Paced(covey.client.Scaffold):
    '''A site with a file `slow` answers only once the others have made that many rounds without it.'''

    def train(self, model, batches, context):
        if (slow := pathlib.Path(f"slow-{context.client}")).exists():
            lag, last = map(int, slow.read_text().split())
            audit, until = pathlib.Path("run/audit.jsonl"), min(last, context.round - 1 + lag)
            while audit.read_text().count('-update", "accepted"') < until:
                time.sleep(0.01)
        return super().train(model, batches, context)
"""
FOUR = {
    "federation": {"sites": [0, 1, 2, 3]},
    "data": {"source": "own:by_site"},
    "client": {"kind": "own:Paced", "lr": 0.05, "batch_size": 5},
    "compressor": {"kind": "random-k", "k": 300, "error_feedback": True},
}


def assert_its_log_gives_its_model(trial):
    (trial.folder / "slow-3").unlink(missing_ok=True)
    model, history = trial.simulated("timing.replay=run")
    assert trial.model == model
    for name in ("staleness", "train_loss", "client_trips", "test_loss"):
        assert trial.history[-1].get(name) == pytest.approx(history[-1].get(name))


def versions_of(site, trial):
    return [(line["round"], version) for line in trial.history for each, version in line["arrivals"] if each == site]


def test_a_site_that_is_ten_times_slower_holds_up_no_round_and_no_evaluation(federation):
    trial = federation(OWN, **FOUR, rounds=40, timing={"kind": "buffered", "concurrency": 4, "buffer": 2})
    (trial.folder / "slow-3").write_text("15 40")  # a fast site takes a round and a half
    trial.run()
    assert all(line["clients"] == 2 for line in trial.history)
    assert 1 <= len(trips := versions_of(3, trial)) <= 2
    assert all(round - 1 - version >= 15 for round, version in trips)
    assert "test_loss" in trial.history[9]
    assert_its_log_gives_its_model(trial)


def test_the_status_of_a_buffered_run_shows_its_round(federation, covey_cli):
    timing = {"kind": "buffered", "concurrency": 1, "buffer": 1}
    trial = federation(OWN, **FOUR | {"federation": {"sites": [0]}}, rounds=3, timing=timing)
    (trial.folder / "slow-0").write_text("1 1")  # which keeps it in round 1
    trial.serve(), trial.join(0)
    wait_until(lambda: trial.status()["phase"] == "training")
    assert "round 1 of 3: training (no deadline)" in covey_cli("status", trial.url, "--identity", trial.identity(0))[1]


def test_a_restart_takes_the_same_arrivals(federation):
    timing = {"kind": "buffered", "concurrency": 3, "buffer": 2}
    trial, sites, logs = federation(OWN, **FOUR, rounds=24, timing=timing, evaluation={"every": 5}), [], []
    for seconds, fate in [
        (1000, ("round.server:Server.step", "after", 7)),
        (0, ("deploy.aggregator.inbox:Inbox.keep", "after", 5)),
        (0, ("runs.checkpoints:Checkpoints.save", "before", 4)),
    ]:
        aggregator = trial.serve("--checkpoint-seconds", seconds, fate=fate)
        if not sites:
            sites = [*map(trial.join, (0, 1, 2))]
            trial.join(3, fate=("deploy.site.work:TaskRunner._train", "after", 1))
        aggregator.ends(-signal.SIGKILL)
        sites += [] if logs else [trial.join(3)]
        logs.append([line["arrivals"] for line in trial.history])
    for party in (trial.serve(), *sites):
        party.ends()
    assert all(log == [line["arrivals"] for line in trial.history[: len(log)]] for log in logs)
    assert max(line["staleness"] for line in trial.history) > 0
    assert_its_log_gives_its_model(trial)


def test_a_site_past_the_staleness_limit_is_dropped_and_its_state_does_not_count(federation):
    timing = {"kind": "buffered", "concurrency": 4, "buffer": 1, "max_staleness": 4}
    trial = federation(OWN, **FOUR, rounds=20, timing=timing)
    (trial.folder / "slow-3").write_text("8 10")
    trial.run()
    assert 3 in [int(line["site"]) for line in trial.audit("dropped")]
    assert max(line["staleness"] for line in trial.history) <= 4
    assert_its_log_gives_its_model(trial)


def test_over_selection_closes_a_round_without_the_slowest(federation):
    tables = {"sampler": {"kind": "uniform", "cohort": 3}, "timing": {"kind": "synchronous", "over_selection": 0.3}}
    trial = federation(OWN, **FOUR, **tables, rounds=6)
    (trial.folder / "slow-3").write_text("3 3")
    said, *_ = trial.run()
    assert [line["arrivals"] for line in trial.history[:3]] == [[[site, at] for site in range(3)] for at in range(3)]
    assert ([line["clients"] for line in trial.history], "deadline" in said) == ([3] * 6, False)
    assert_its_log_gives_its_model(trial)
