"""Workers that die, hang or run out of memory, and clients that raise or drop out."""

import os
import re
import signal
import time

import psutil
import pytest
import torch
from support import assert_same_weights, bits, experiment, make_clients, mlp, naive_fedavg, run
from torch import nn

import covey
from covey import Faults, client, data, sample

CLIENTS = make_clients([5, 9, 12, 7])


def misbehaving(act):
    """Ordinary training, except that `act(context)` comes first."""

    class Rule(client.LocalSGD):
        def train(self, model, batches, context):
            act(context)
            return super().train(model, batches, context)

    return experiment(client=Rule(lr=0.1, batch_size=4, shuffle=False))


def first_time(marker):
    try:
        marker.touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def test_blocks_run_again_with_the_same_result_whatever_befalls_their_workers(tmp_path, warned):
    def act(context):
        if context.client == 1 and first_time(tmp_path / f"{context.round}"):
            if context.round == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            if context.round == 2:
                raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB")
            if context.round == 3:
                time.sleep(100)

    before = set(psutil.Process().children(recursive=True))
    done = run(misbehaving(act), 4, workers=2, faults=Faults(timeout=4, stall=1, on_error="skip"))
    assert bits(done.model) == bits(run(misbehaving(id), 4).model)
    assert [line["clients"] for line in done.history] == [4] * 4
    said = "\n".join(warned())
    assert re.search(r"While training client 1, worker process \d+ was ended by SIGKILL", said)
    assert re.search(r"Memory on cpu ran out for worker process \d+\. Going on with the other 1", said)
    assert re.search(r"While training client 1, worker process \d+ was ended after timeout=4 seconds", said)
    left = set(psutil.Process().children(recursive=True)) - before
    assert [process.ppid() for process in left] in ([], [os.getpid()])  # at most the fork server


def test_a_block_that_always_kills_its_worker_ends_the_run_with_the_rounds_before_it_saved(tmp_path):
    def act(context):
        if (context.round, context.client) == (2, 3):
            (tmp_path / f"attempt-{os.getpid()}").touch()
            os._exit(7)

    with pytest.raises(covey.RunError, match=r"training client 3, worker .* status 7\. That was attempt 2"):
        run(misbehaving(act), 3, tmp_path / "run", workers=2, faults=Faults(retries=1))
    assert len(list(tmp_path.glob("attempt-*"))) == 2
    assert (tmp_path / "run/checkpoints/round-000001.safetensors").exists()


@pytest.mark.parametrize("engine", ["sequential", "stacked"])
def test_with_one_worker_out_of_memory_is_a_message_and_never_a_skipped_client(engine):
    class Greedy(nn.Linear):
        def forward(self, inputs):
            torch.empty(2**60 if len(inputs) == 12 else 0, dtype=torch.uint8)
            return super().forward(inputs)

    trial = experiment(
        model=lambda: Greedy(6, 3), data=make_clients([4, 4, 12, 12]), client=client.LocalSGD(lr=0.1, batch_size=16)
    )
    with pytest.raises(covey.OutOfMemoryError, match=r"Memory on cpu ran out while training clients 2, 3.*batch size"):
        run(trial, engine=engine, block=4, faults=Faults(on_error="skip"))


def test_slow_work_is_reported_and_left_to_finish(warned):
    done = run(misbehaving(lambda context: context.client == 2 and time.sleep(0.7)), faults=Faults(stall=0.2))
    assert done.metrics["clients"] == 4
    assert re.match(r"Round 1 has taken \d+ seconds so far: this process is training client 2", warned()[-1])


def spoilt(batch):
    if (batch[0][:, 0, None] == CLIENTS[2][0][:, 0]).any():
        raise ValueError("a damaged record")
    return batch


@pytest.mark.parametrize("engine", ["sequential", "stacked"])
def test_a_client_that_raises_stops_the_run_or_is_skipped_as_asked(engine, tmp_path, warned):
    trial = experiment(data=data.from_clients(CLIENTS).map(spoilt))
    with pytest.raises(covey.ClientError, match=r"(?s)client 2 failed.*in spoilt.*a damaged record"):
        run(trial, 5, tmp_path, engine=engine, block=4)
    done = run(trial, 5, tmp_path, engine=engine, block=4, faults=Faults(on_error="skip"))
    others = {name: own for name, own in CLIENTS.items() if name != 2}
    assert_same_weights(done.model, naive_fedavg(trial.initial_model(), others, rounds=5))
    assert [(line["clients"], line["failed"], line["rejected"]) for line in done.history] == [(3, 1, 0)] * 5
    assert len(warned()) == 3
    assert re.match(r"(?s)Round 1: skipped a client.*client 2 failed.*in spoilt", warned()[0])


def test_skipping_every_client_does_not_go_on_for_ever():
    with pytest.raises(covey.RunError, match=r"5 rounds in a row.*clients raised errors"):
        run(misbehaving(lambda context: 1 / 0), 9, faults=Faults(on_error="skip"))


def test_the_command_line_gives_the_client_its_traceback_and_a_choice(covey_cli, tmp_path):
    (tmp_path / "unlucky.py").write_text("def train(model, batches, context):\n    1 / (context.client - 3)\n")
    (tmp_path / "run.toml").write_text(
        'rounds = 1\nmodel = "mlp"\nclient = "unlucky:train"\n'
        '[data]\nsource = "digits"\npartition = {kind = "iid", clients = 5}'
    )
    status, _, errors = covey_cli("run", tmp_path / "run.toml", "--threads", 1)
    assert status == 1
    assert re.search(r"(?s)client 3 failed.*unlucky.py.*ZeroDivisionError", errors)
    assert covey_cli("run", tmp_path / "run.toml", "--threads", 1, "--on-error", "skip")[0] == 0
    for flags in (("--memory", "much"), ("--device", "cuda:99"), ("--threads", 0), ("--timeout", -1), ("--ray", "x")):
        status, _, errors = covey_cli("run", tmp_path / "run.toml", *flags)
        assert (status, flags[0][2:] in errors) == (2, True)


def test_dropout_follows_the_seed_and_leaves_the_mean_of_those_who_answer():
    def seen_by(seed, clients=CLIENTS, rounds=150):
        seen = []
        trial = misbehaving(lambda context: seen.append((context.round, context.client)))
        done = run(trial.replace(data=clients, sampler=sample.All(dropout=0.6), seed=seed), rounds)
        return seen, done

    seen, done = seen_by(0)
    assert len(seen) / 600 == pytest.approx(0.4, abs=0.06)
    assert all(line["clients"] + line["dropped"] == 4 for line in done.history)
    assert {line["clients"] for line in done.history} >= {0, 1, 2, 3}
    assert all(line["bytes_down"] * line["clients"] == 4 * line["bytes_up"] for line in done.history)
    early = [own for own in seen if own[0] <= 20]
    assert seen_by(1, rounds=20)[0] != early
    assert seen_by(0, {1: CLIENTS[1]}, 20)[0] == [own for own in early if own[1] == 1]

    model = experiment(model=mlp).initial_model()
    for round in range(1, 4):
        if answering := {name: CLIENTS[name] for at, name in seen if at == round}:
            model = naive_fedavg(model, answering)
    assert_same_weights(seen_by(0, rounds=3)[1].model, model)
