import re

import numpy as np
import pytest
import torch
from support import ROOT, run

import covey
from covey import data, models

COMMAND = ["paper", "zeno"]
README_FLAGS = "--lr 0.05 --nworkers 20 --nepochs 200 --nbyz 8 --byz_type bitflip --rho 200 --b 12 --aggregation zeno"
EPOCH = r"\[Epoch (\d+)\] validation: acc-top1=(\d\.\d{6}) acc-top5=(\S+), loss=(\S+), epoch_time=\S+, elapsed=\S+"


def test_the_published_cnn():
    model = models.ZenoCNN(input_shape=(3, 32, 32), outputs=10)()
    assert sum(parameter.numel() for parameter in model.parameters()) == 1_310_922
    assert sum(buffer.numel() for buffer in model.buffers() if buffer.is_floating_point()) == 768
    assert [type(layer).__name__ for layer in model[:3]] == ["Conv2d", "ReLU", "BatchNorm2d"]


def test_the_scripts_own_command(config):
    table, errors = config(README_FLAGS + " --gpu 1 --seed 337")
    assert not errors
    assert table["rounds"] == 200 * 25
    assert table["evaluation"]["at"] == [*range(25, 5000, 125), 5000]
    assert table["attack"] == {"kind": "bit-flip", "ids": [0, 1, 2, 3, 4, 5, 6, 7]}
    assert table["aggregator"] == {
        "kind": "zeno",
        "discard": 12,
        "batch_size": 4,
        "rho": pytest.approx(1.907e-8, rel=1e-3),
    }
    assert (table["seed"], table["server"]["lr"], table["resources"]["device"]) == (337, 0.05, "cuda:1")


@pytest.mark.parametrize(("faulty", "neighbors", "is_capped"), [(8, 10, False), (9, 9, False), (12, 9, True)])
def test_krum_counts_the_scripts_neighbours(config, faulty, neighbors, is_capped):
    table, errors = config(f"--lr 1 --nworkers 20 --nepochs 1 --nbyz {faulty} --byz_type label --aggregation krum")
    rule = table["aggregator"]
    assert rule.get("neighbors", 20 - rule["f"] - 2) == neighbors
    assert covey.aggregate.Krum(f=rule["f"], neighbors=rule.get("neighbors")).objection(20) is None
    assert ("it runs with f=9" in errors) == is_capped


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--aggregation zen0", "'mean', 'median', 'krum', 'zeno'"),
        ("--byz_type gaussian", "'bitflip', 'label'"),
        ("--aggregation zeno", "needs --b"),
        ("--aggregation zeno --b 4 --rho 1", "needs at least 5 updates"),
        ("--aggregation krum --nworkers 2 --print-config", "needs at least 3 updates"),
        ("--nbyz 5", "more than --nworkers"),
        ("--batch_size 400", "cannot give 4 workers a batch"),
        ("--lr 0", "lr should be greater than 0"),
        ("--gpu 63", "is absent"),
    ],
)
def test_bad_flags(covey_cli, flags, message):
    status, _, errors = covey_cli(*f"paper zeno --dataset digits --lr 1 --nworkers 4 --nepochs 1 {flags}".split())
    assert status == 2
    assert message in errors


@pytest.mark.soak
def test_it_learns_against_a_faulty_majority_and_its_printed_file_gives_the_same(covey_cli, tmp_path):
    flags = "--dataset digits --lr 0.1 --nworkers 5 --nepochs 4 --interval 4 --batch_size 20 --nbyz 3 --byz_type label"
    command = f"paper zeno {flags} --aggregation zeno --b 3 --rho_ratio 200 --zeno_size 8 --workers 1 --gpu -1".split()
    status, output, _ = covey_cli(*command, "--out", tmp_path / "run")
    echo, *lines = output.splitlines()
    epochs = [re.fullmatch(EPOCH, line).groups() for line in lines]
    assert (status, [epoch[0] for epoch in epochs]) == (0, ["0", "3"])
    assert echo.startswith("covey paper zeno --dataset digits")
    assert 0.6 < float(epochs[-1][1]) < float(epochs[-1][2])
    assert re.findall(EPOCH, covey_cli(*command, "--out", tmp_path / "run")[1]) == epochs
    (tmp_path / "zeno.toml").write_text(covey_cli(*command, "--print-config")[1])
    again = run(covey.load(tmp_path / "zeno.toml").experiment, 14)
    assert f"{again.metrics['train_pooled_loss']:f}" == epochs[0][3]


def test_cifar_batches(covey_cli, tmp_path):
    for name in ("data_batch_1.bin", "test_batch.bin"):
        records = np.random.default_rng(0).integers(10, size=(8, 3073), dtype=np.uint8)
        (tmp_path / name).write_bytes(records.tobytes())
    flags = "paper zeno --lr 0.1 --nworkers 2 --batch_size 2 --nepochs 1 --workers 1 --data"
    status, output, errors = covey_cli(*flags.split(), tmp_path)
    assert status == 0, errors
    assert re.search(EPOCH, output)


def hands(how, rounds):
    pool = data.partition((torch.zeros(23, 1), torch.arange(23)), how).map(lambda batch: batch[1])
    return [next(pool.in_round(round).batches(at, 99)).tolist() for round in rounds for at in range(how.clients)]


def test_batches_are_dealt_in_turn_across_passes():
    in_order = hands(data.Dealt(clients=3, batch_size=5, shuffle=False), [1, 2])
    assert in_order == [list(range(start, start + 5)) for start in (0, 5, 10, 15, 0, 5)]
    first, second, _ = np.reshape(hands(data.Dealt(clients=3, batch_size=5), [1, 2, 3, 4]), (3, 20))
    assert len(set(first)) == len(set(second)) == 20
    assert set(first) != set(second)


@pytest.mark.falls_back  # as the median's model diverges
def test_the_example_file_learns_where_the_median_fails():
    def accuracy(*settings):
        file = covey.load(ROOT / "examples/byzantine.toml", settings)
        return run(file.experiment, file.rounds).metrics["test_accuracy"]

    assert accuracy() > 0.8
    with pytest.raises(covey.RunError, match="The attack may have made the model diverge"):
        accuracy("aggregator.kind=median")
