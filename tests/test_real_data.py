"""Files that other programs wrote, against the values that those programs' own readers gave."""

import hashlib
import json
import shutil

import numpy as np
import pytest
import torch
from support import ROOT, run
from test_store import whole

import covey
from covey import data


def sha256(content):
    return hashlib.sha256(content.numpy().tobytes() if isinstance(content, torch.Tensor) else content).hexdigest()


def expected_clients(path, splits, **options):
    for split, clients in splits.items():
        source = data.open(path, split, **options)
        assert list(zip(source.client_ids, source.sizes, strict=True)) == [
            (name, reference["num_examples"]) for name, reference in clients.items()
        ]
        yield from (
            (whole(source, name), reference) for name, reference in clients.items() if reference["num_examples"]
        )


@pytest.fixture
def tff(real_data):
    folder = real_data / "fixtures/tff-sqlite"
    return folder, json.loads((folder / "expected.json").read_text())


def test_tff_emnist_and_celeba(tff):
    folder, expected = tff
    for batch, reference in expected_clients(folder / "emnist.sqlite.lzma", expected["emnist.sqlite.lzma"]["splits"]):
        assert (batch["pixels"].shape[1:], sha256(batch["pixels"]), batch["label"].sum()) == (
            (28, 28),
            reference["pixels_sha256"],
            reference["label_sum"],
        )
    celeba = expected["celeba.sqlite.lzma"]
    for batch, reference in expected_clients(folder / "celeba.sqlite.lzma", celeba["splits"]):
        assert (batch["image"].shape[1:], sha256(batch["image"]), batch["smiling"].dtype) == (
            (84, 84, 3),
            reference["pixels_sha256"],
            torch.bool,
        )
        bits = torch.stack([batch[name] for name in celeba["attribute_names"]], 1).int().tolist()
        assert ["".join(map(str, row)) for row in bits] == reference["attribute_bits"]


def test_tff_stack_overflow(tff):
    folder, expected = tff
    for batch, reference in expected_clients(
        folder / "stackoverflow.sqlite", expected["stackoverflow.sqlite"]["splits"]
    ):
        assert (sha256("\n".join(batch["tokens"]).encode()), batch["score"].sum()) == (
            reference["tokens_sha256"],
            reference["score_sum"],
        )
        assert {name: column.tolist()[0] for name, column in batch.items()} == reference["first_examples"][0]
    words, tags = (data.read_counts(folder / f"stackoverflow.{name}_count") for name in ("word", "tag"))
    reference = expected["stackoverflow.word_count"]
    assert (len(words), sum(words.values()), list(words)[:200]) == (
        reference["num_words"],
        reference["count_sum"],
        reference["first_200_words"],
    )
    assert {"tags": list(tags), "counts": list(tags.values())} == expected["stackoverflow.tag_count"]


def test_tff_export_with_no_index(tff):
    folder, expected = tff
    for batch, reference in expected_clients(
        folder / "exported.sqlite", expected["exported.sqlite"]["splits"], shapes={"grid": [2, 3]}
    ):
        assert {name: column.tolist() for name, column in batch.items()} == {
            name: [row[name] for row in reference["examples"]] for name in reference["examples"][0]
        }


@pytest.mark.parametrize(("form", "fine_classes"), [("raw", 60), ("tff", 1628), ("mlflair", 60)])
def test_flair(real_data, form, fine_classes):
    folder = real_data / f"fixtures/flair-{form}"
    for batch, reference in expected_clients(folder, json.loads((folder / "expected.json").read_text())["splits"]):
        assert [column.shape[1:] for column in batch.values()] == [(256, 256, 3), (17,), (fine_classes,)]
        assert batch["image"].sum((1, 2, 3)).tolist() == reference["pixel_sums_accurate"]
        for name in ("label", "fine_grained_label"):
            assert [row.nonzero()[:, 0].tolist() for row in batch[f"{name}s"]] == reference[f"{name}_ids"]


def test_tfrecords_that_tensorflow_wrote(real_data):
    mnist = whole(data.open(real_data / "tfrecord/mnist.tfrecord", shapes={"image_floats": [28, 28]}), "mnist")
    assert (mnist["image_floats"].shape, mnist["image_floats"].min(), mnist["image_class"][:8].tolist()) == (
        (1000, 28, 28),
        -0.5,
        [9, 3, 6, 1, 8, 2, 2, 3],
    )
    for name, labels in {"cifar10_train": [7, 8, 4, 4, 6, 5, 2, 9], "cifar10_test": [7, 0, 6, 9, 5, 1, 7, 0]}.items():
        batch = whole(data.open(real_data / f"tfrecord/{name}.tfrecord"), name)
        assert (batch["image"].shape, batch["label"][:8].tolist(), len(batch["id"])) == ((128, 32, 32, 3), labels, 128)


def test_idx_leaf_and_a_play(real_data):
    mnist = whole(data.open(real_data / "mnist-idx"), "all")
    assert (mnist["image"].shape, mnist["label"][:10].tolist()) == ((10_000, 28, 28), [7, 2, 1, 0, 4, 1, 4, 9, 5, 9])
    synthetic = data.open(real_data / "leaf-synthetic/synthetic_1_1_test.json")
    assert (len(synthetic.client_ids), synthetic.sizes.sum(), synthetic.columns) == (
        30,
        1084,
        {"x": "float32[60]", "y": "float64"},
    )
    play = data.open(real_data / "tiny-shakespeare/input.txt")
    speeches = next(play.pooled(10**4))["snippets"].tolist()
    assert (len(play.client_ids), len(speeches), speeches.count(""), play.size("GLOUCESTER")) == (309, 7222, 125, 229)


def beside(real_data, tmp_path, example, name):
    (tmp_path / name).symlink_to(real_data / name)
    return covey.load(shutil.copy(ROOT / "examples/files" / example, tmp_path))


@pytest.mark.soak
def test_femnist_by_writer_trains_from_a_file(real_data, tmp_path):
    file = beside(real_data, tmp_path, "femnist.toml", "femnist-leaf-gz")
    train, test = file.experiment.data, file.experiment.test
    assert (len(train.client_ids), train.sizes.sum(), test.sizes.sum(), train.sizes.min(), train.sizes.max()) == (
        105,
        14_708,
        1685,
        4,
        165,
    )
    metrics = run(file.experiment, 30).metrics
    assert metrics["test_accuracy"] > 0.45
    assert metrics["test_accuracy_client_p10"] < metrics["test_accuracy"] < metrics["test_accuracy_client_p90"]


def test_the_four_hospitals_train_from_a_file(real_data, tmp_path):
    file = beside(real_data, tmp_path, "heart.toml", "uci-heart-disease")
    assert (file.experiment.data.sizes + file.experiment.test.sizes).tolist() == [303, 261, 46, 130]
    assert run(file.experiment, file.rounds, tmp_path / "run").metrics["test_accuracy"] > 0.75
    recorded = json.loads((tmp_path / "run/experiment.json").read_text())["file"]["preprocessing"]
    assert 50 < recorded["moments"]["age"][0][0] < 56
    sites = data.open(real_data / "uci-heart-disease", names=list("abcdefghijklmn"))
    batches = [whole(sites, site) for site in sites.client_ids]
    assert [int((batch["n"] > 0).sum()) for batch in batches] == [139, 106, 115, 149]
    assert [int(np.isnan(np.stack(list(batch.values()))).any(0).sum()) for batch in batches] == [6, 293, 123, 199]
