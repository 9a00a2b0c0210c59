import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import ROOT, experiment, make_clients, run

import covey
from covey import data, models, sample

COMMAND = ["paper", "fetchsgd"]


def test_resnet9():
    for batch_norm, count in ((False, 6_568_640), (True, 6_573_120)):
        model = models.ResNet9(input_shape=(3, 32, 32), outputs=10, batch_norm=batch_norm)()
        assert sum(parameter.numel() for parameter in model.parameters()) == count


def test_the_defaults_are_the_papers_experiment(config):
    table, errors = config("")
    assert not errors
    assert (table["rounds"], table["sampler"]["cohort"], table["evaluation"]["every"]) == (2400, 100, 100)
    assert table["data"]["partition"] == {"kind": "one-class", "clients": 10_000}
    assert table["compressor"] == {"kind": "fetchsgd", "rows": 5, "columns": 500_000, "k": 50_000, "momentum": 0.9}
    assert table["server"]["lr"] == {"kind": "triangular", "peak": 0.3, "peak_round": 500, "end_round": 2401}


@pytest.mark.parametrize(
    ("flags", "compressor", "momentum"),
    [
        ("--mode true_topk --k 7", {"kind": "true-top-k", "k": 7, "momentum": 0.9}, 0),
        ("--mode local_topk --k 7", {"kind": "top-k", "k": 7, "error_feedback": True, "momentum": 0.9}, 0),
        (
            "--mode local_topk --k 7 --error_type none --virtual_momentum 0.5",
            {"kind": "top-k", "k": 7, "error_feedback": False, "momentum": 0},
            0.5,
        ),
        ("--mode uncompressed --error_type virtual", {"kind": "uncompressed", "momentum": 0}, 0.9),
        ("--mode fedavg --num_fedavg_epochs 2", {"kind": "uncompressed", "momentum": 0}, 0),
    ],
)
def test_each_mode(config, flags, compressor, momentum):
    table, _ = config(flags)
    assert (table["compressor"], table["server"]["momentum"]) == (compressor, momentum)
    assert (table["server"]["lr"] == 1) == (table["client"].get("epochs") == 2) == ("fedavg" in flags)


def test_an_epoch_of_small_batches(config):
    assert config("--num_clients 20 --num_workers 3 --local_batch_size 8")[0]["evaluation"]["every"] == 2084


def test_needless_flags_say_so(config):
    _, errors = config("--share_ps_gpu --port 5315 --num_blocks 20 --fedavg_lr_decay 0.9 --device cpu --num_devices 2")
    assert re.findall(r"(?:need for|not use) --(\w+)", errors) == [
        *("num_blocks", "port", "share_ps_gpu", "fedavg_lr_decay", "num_devices")
    ]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--error_type none", "needs --error_type virtual"),
        ("--local_momentum 0.9", "clients keep no momentum"),
        ("--mode fedavg --local_batch_size 8", "--fedavg_batch_size"),
        ("--num_clients 25", "multiple of CIFAR10's 10 classes"),
        ("--num_clients 20 --num_workers 21", "clients per round"),
        ("--num_epochs 2 --pivot_epoch 5", "--pivot_epoch"),
        ("--num_epochs nan", "--num_epochs"),
        ("--local_batch_size 0", "batch_size"),
        ("--dataset_name PERSONA", "not ResNet9 on PERSONA"),
        ("--k 7000000", "has only 6,568,640"),
        ("--topk_down", "has no --topk_down"),
        ("--mode sketchy", "'sketch', 'true_topk'"),
    ],
)
def test_bad_flags(covey_cli, flags, message):
    status, _, errors = covey_cli("paper", "fetchsgd", *flags.split(), "--print-config")
    assert status == 2
    assert message in errors


def test_the_command_that_crashes_the_original(covey_cli, tmp_path):
    for name, count in (("data_batch_1.bin", 20), ("test_batch.bin", 4)):
        records = np.random.default_rng(0).integers(256, size=(count, 3073), dtype=np.uint8)
        records[:, 0] = np.arange(count) % 10
        (tmp_path / name).write_bytes(records.tobytes())
    flags = "paper fetchsgd --mode sketch --num_clients 20 --num_workers 20 --num_devices 1 --share_ps_gpu --workers 1"
    status, output, errors = covey_cli(*flags.split(), "--num_epochs", 2, "--dataset_dir", tmp_path)
    assert status == 0, errors
    # 20 tables of 10 MB go up. First 20 models come down, and then 20 steps of 50,000 values and their indices.
    assert re.findall(r"(?m)^epoch (\d) .* up=(\S+) down=(\S+) MiB", output) == [
        ("1", "190.7", "501.1"),
        ("2", "190.7", "7.6"),
    ]


def test_one_class_for_each_client():
    labels = torch.tensor([0] * 7 + [1] * 12 + [2] * 3)
    clients = data.partition((torch.zeros(22, 1), labels), data.OneClass(clients=9))
    held = [next(clients.batches(at, 99))[1].tolist() for at in range(9)]
    assert sorted(held) == [[0, 0], [0, 0], [0, 0, 0], *[[1] * 4] * 3, *[[2]] * 3]
    with pytest.raises(covey.SettingsError, match="multiple of the 3 classes, and 9 at most"):
        data.partition((torch.zeros(22, 1), labels), data.OneClass(clients=12)).size(0)


def test_in_a_pass_no_client_comes_twice():
    trial = experiment(data=make_clients([1] * 11), sampler=sample.Passes(cohort=3))
    first, second = np.reshape([trial.cohort(round) for round in range(1, 7)], (2, 9))
    assert len(set(first)) == len(set(second)) == 9
    assert list(first) != list(second)


def test_crop_and_flip_gives_every_shift_of_the_reflected_image():
    image = torch.arange(84.0).view(2, 6, 7)
    padded = F.pad(image, [4] * 4, mode="reflect")
    crops = [padded[:, top : top + 6, left : left + 7] for top in range(9) for left in range(9)]
    found, _ = data.crop_and_flip((image.expand(3000, -1, -1, -1), None), torch.Generator().manual_seed(0))
    assert found.unique(dim=0).equal(torch.stack(crops + [crop.flip(2) for crop in crops]).unique(dim=0))


def test_the_example_file_learns_with_a_tenth_of_the_upload():
    file = covey.load(ROOT / "examples/fetchsgd.toml")
    last = run(file.experiment, file.rounds).metrics
    assert last["test_accuracy"] > 0.9
    assert last["test_loss"] < 0.3
    assert 10 * last["bytes_up"] < file.experiment.replace(compressor=None).explain().bytes_up
