import json
import string
import tarfile

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as sk
from support import ROOT, experiment, make_clients, run
from torch import nn

import covey
from covey import client, data, metrics, models, tasks
from covey.config.kinds import PARTS
from covey.core import Key
from covey.core.part import describe
from covey.tasks.images import cropped
from covey.tasks.shakespeare import CHARACTERS
from covey.tasks.stackoverflow_tag import precision, recall_at_5

RANDOM = np.random.default_rng(0)


def pictures(count, size):
    return (
        RANDOM.integers(50, size=(count, size, size, 3), dtype=np.uint8)
        + 200 * np.eye(3, dtype=np.uint8)[:count, None, None]
    )


POSTS = {"tokens": ["a b zz", "b"], "title": ["b b", ""], "tags": ["y|other", "x y|y"]}
COLUMNS = {
    "stackoverflow": POSTS,
    "shakespeare": {"snippets": ["To be,", "or not"]},
    "emnist": {"pixels": RANDOM.random((2, 28, 28), np.float32), "label": [0, 61]},
    "celeba": {"image": pictures(2, 84), "smiling": [True, False]},
    "cifar10": {"image": pictures(2, 32), "label": [0, 9]},
    "cifar100": {"image": pictures(2, 32), "label": [0, 99]},
    "flair": {"image": pictures(2, 40), "labels": np.eye(2, 17, dtype=np.float32)},
}
SMALL = {"stackoverflow-word": {"words": 50, "hidden": 8}, "flair": {"crop": 32}}


def stored(folder, columns):
    (folder / "stackoverflow.word_count").write_text("b\t9\na\t5\n")
    (folder / "stackoverflow.tag_count").write_text('{"x y": 1, "y": 3}')
    return data.write(folder / "store", {"one": columns}, overwrite=True)


def whole(prepared, client="one"):
    [batch] = prepared.batches(client, 1000)
    return batch


@pytest.mark.parametrize("kind", [kind for kind in PARTS["task"].kinds.values() if kind.dataset])
class TestEveryTask:
    def test_it_learns_from_its_columns_and_only_the_seed_keys_its_batches(self, kind, tmp_path):
        task = kind(**SMALL.get(kind.kind, {}))
        source = stored(tmp_path, COLUMNS[task.dataset])
        for training in (True, False):
            prepared = task.prepare(source, training=training)
            first, again, other = (next(prepared.batches("one", 2, seed=seed))[0] for seed in (1, 1, 2))
            assert first.equal(again)
            assert first.equal(other) != (training and kind.kind in ("flair", "cifar10", "cifar100"))
        trial = covey.Experiment(task=task, data=source, test=source, client=client.LocalSGD(lr=1e-4, epochs=2))
        done = run(trial, engine="sequential")
        assert done.metrics["test_loss"] < done.metrics["train_loss"]

    def test_missing_columns_are_named_with_how_to_get_them(self, kind, tmp_path):
        for source in (stored(tmp_path, {"text": ["a"]}), make_clients([2])):
            with pytest.raises(covey.DataError, match=f"needs the columns? '.*`covey data download {kind.dataset}`"):
                experiment(task=kind(), data=source)

    def test_it_has_an_example_file(self, kind, tmp_path):
        columns = {
            name: column * 250 if isinstance(column, list) else column.repeat(250, 0)
            for name, column in COLUMNS[kind.dataset].items()
        }
        stored(tmp_path, columns if kind is tasks.Cifar10 else COLUMNS[kind.dataset])
        settings = [f"data.source={tmp_path / 'store'}", "sampler.cohort=1", "evaluation.on=train"]
        files = list(ROOT.glob(f"examples/tasks/{kind.kind}[.-]*"))
        assert {type(covey.load(file, settings).experiment.task) for file in files} == {kind}


@pytest.mark.parametrize(
    ("model", "count"),
    [
        (tasks.Cifar100().model, 11_227_812),
        (tasks.Emnist().model, 1_206_590),
        (tasks.Emnist(network="fedavg-cnn", classes=10).model, 1_663_370),
        (tasks.Emnist(network="2nn").model, 209_662),
        (tasks.Emnist(network="autoencoder").model, 2_837_314),
        (tasks.Shakespeare().model, 820_522),
        (tasks.StackOverflowWord().model, 4_050_748),
        (tasks.StackOverflowWord(tied=True).model, 4_050_748 - 97 * 10_004),
        (tasks.StackOverflowTag().model, 5_000_500),
        (tasks.CelebA().model, 31_202),
        (models.ResNet18(input_shape=(3, 224, 224), outputs=1000), 11_689_512),
    ],
    ids=lambda value: value if isinstance(value, int) else "",
)
def test_parameter_counts_are_the_published_ones(model, count):
    with torch.device("meta"):
        assert sum(parameter.numel() for parameter in model().parameters() if parameter.requires_grad) == count


def test_shakespeares_lstms_have_truncated_he_normal_input_weights():
    lstm = tasks.Shakespeare().model().lstm
    for weight, deviation in ((lstm.weight_ih_l0, 0.5), (lstm.weight_ih_l1, 0.0884)):
        assert weight.std().item() == pytest.approx(deviation, rel=0.02)
        assert weight.abs().max().item() == pytest.approx(2 * deviation / 0.8796, rel=0.01)


def test_only_cifars_group_norm_has_the_eps_of_keras():
    for model, eps in ((tasks.Cifar10().model, 1e-3), (models.ResNet18(input_shape=(3, 9, 9), outputs=2), 1e-5)):
        with torch.device("meta"):
            assert {layer.eps for layer in model().modules() if isinstance(layer, nn.GroupNorm)} == {eps}
    assert describe(tasks.Cifar10().model)["eps"] == 1e-3  # so that a run stored without it is refused


def test_token_ids_equal_tensorflow_federateds(real_data):
    folder = real_data / "fixtures/tff-sqlite"
    expected = json.loads((folder / "expected.json").read_text())["word_prediction"]
    prepared = tasks.StackOverflowWord(words=200).prepare(data.open(folder / "stackoverflow.sqlite"), training=True)
    assert len(expected["clients"]) == 2
    for name, reference in expected["clients"].items():
        assert [ids.tolist() for ids in whole(prepared, name)] == [reference["inputs"], reference["targets"]]


@given(sentences=st.lists(st.text("abz é", max_size=14), min_size=1, max_size=5), buckets=st.integers(1, 3))
def test_any_sentences_become_what_a_naive_loop_makes_of_them(tmp_path_factory, sentences, buckets):
    (file := tmp_path_factory.getbasetemp() / "words").write_text("b 9\na 5\né 2\nz 1\n")
    source = data.from_clients({"one": (np.array(sentences, object), np.zeros(len(sentences)))})
    task = tasks.StackOverflowWord(words=3, length=4, buckets=buckets, word_counts=file)
    inputs, targets = whole(task.prepare(source.map(lambda batch: {"tokens": batch[0]}), training=True))
    for sentence, input_ids, shifted in zip(sentences, inputs.tolist(), targets.tolist(), strict=True):
        ids = [{"b": 1, "a": 2, "é": 3}.get(word, "?") for word in sentence.split(" ")]
        row = [4 + buckets, *ids, 5 + buckets, 0, 0, 0][:5]
        assert input_ids[1:] == shifted[:-1]
        assert ["?" if 3 < token <= 3 + buckets else token for token in (*input_ids, shifted[-1])] == row


@pytest.mark.parametrize("wrap", [lambda scores: scores, lambda scores: {"logits": scores}], ids=["tensor", "dict"])
def test_the_word_accuracies_leave_out_what_they_say(wrap):
    target = torch.tensor([[1, 2, 3, 3, 5, 0]])  # two words, unknown ones, the end and padding
    output = wrap(nn.functional.one_hot(torch.tensor([[1, 1, 3, 3, 5, 0]])).mT)
    scores = {
        name: metric(output, target).tolist() for name, metric in tasks.StackOverflowWord(words=2).metrics.items()
    }
    assert scores == {"accuracy_no_oov": [True, False, True], "accuracy_no_oov_or_eos": [True, False]}


@pytest.mark.parametrize(
    ("among", "first", "second"), [("all", [3 / 5, 1 / 5], [1 / 2, 0]), ("known", [3 / 4, 1 / 4], [1, 0])]
)
def test_posts_become_frequencies_and_tags(among, first, second, tmp_path):
    task = tasks.StackOverflowTag(words=2, tags=2, among=among)
    inputs, targets = whole(task.prepare(stored(tmp_path, POSTS), training=True))
    torch.testing.assert_close(inputs, torch.tensor([first, second], dtype=torch.float32))
    assert targets.tolist() == [[1, 0], [1, 1]]
    assert task.loss(torch.zeros(2, 2), targets).item() == pytest.approx(2 * np.log(2))


def test_the_tag_metrics_by_hand():
    output, target = torch.tensor([[3.0, 2, 1, -1, -2, -3, -4]]), torch.tensor([[1.0, 0, 0, 1, 0, 1, 1]])
    assert (precision(output, target).tolist(), recall_at_5(output, target).tolist()) == ([1, 0, 0], [1, 1, 0, 0])


def test_a_vocabulary_is_found_in_its_archive_and_named_when_it_is_missing(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    source, file = stored(tmp_path, POSTS), tmp_path / "stackoverflow.word_count"
    with tarfile.open(archive := tmp_path / f"{file.name}.tar.bz2", "w:bz2") as packed:
        packed.add(file, file.name)
    file.unlink()
    assert whole(tasks.StackOverflowWord(words=2).prepare(source.head(1), training=True))[0][0, :4].tolist() == [
        4,
        2,
        1,
        3,
    ]
    archive.unlink()
    with pytest.raises(covey.DataError, match=r"stackoverflow\.word_count.*covey data download stackoverflow"):
        tasks.StackOverflowWord().prepare(source, training=True)


def test_snippets_become_rows(tmp_path):
    assert set(CHARACTERS.decode()) == set(string.printable[:95] + "\n\r") - set("`+<=>\\^{|}~")
    source = stored(tmp_path, {"snippets": ["dh+l", "dhl", ""]})
    inputs, targets = whole(tasks.Shakespeare(length=3).prepare(source, training=True))
    assert inputs.tolist() == [[88, 1, 2], [3, 89, 0], [88, 1, 2], [88, 89, 0]]
    assert targets.tolist() == [[1, 2, 87], [89, 0, 0], [1, 2, 3], [89, 0, 0]]


def test_a_random_crop_is_any_square_of_its_image_or_that_mirrored():
    image = torch.arange(4 * 5 * 3).view(4, 5, 3)
    squares = [image[top : top + 3, left : left + 3] for top in range(2) for left in range(3)]
    images = image.repeat(300, 1, 1, 1)
    crops = {str(crop.tolist()) for crop in cropped(images, 3, Key(0).generator())}
    assert crops == {str(crop.tolist()) for square in squares for crop in (square, square.flip(1))}
    assert cropped(images, 3, None)[299].equal(squares[1])


def test_images_are_scaled_as_published(tmp_path):
    def inputs(task):
        return whole(task.prepare(stored(tmp_path, COLUMNS[task.dataset]), training=False))[0].permute(0, 2, 3, 1)

    cifar = COLUMNS["cifar10"]["image"][1, 4:28, 4:28]
    assert inputs(tasks.Cifar10())[1].numpy() == pytest.approx((cifar - cifar.mean()) / cifar.std(), abs=1e-5)
    flair = (COLUMNS["flair"]["image"][:, 4:36, 4:36] / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    assert inputs(tasks.Flair(crop=32)).numpy() == pytest.approx(flair, abs=1e-5)
    assert (inputs(tasks.CelebA()).numpy() == COLUMNS["celeba"]["image"]).all()


def test_pretrained_weights_load_but_for_the_head_and_their_statistics_stay(tmp_path):
    published = models.ResNet18(norm="batch", input_shape=(3, 9, 9), outputs=1000)()
    published(torch.randn(2, 3, 33, 33))
    safetensors.torch.save_file(published.state_dict(), tmp_path / "net.safetensors")
    task = tasks.Flair(crop=32, pretrained=tmp_path / "net.safetensors")
    trial = covey.Experiment(task=task, data=stored(tmp_path, COLUMNS["flair"]), client=client.LocalSGD(lr=1e-6))
    model = run(trial, engine="sequential").model
    assert model.layer4[0].bn1.running_mean.equal(published.layer4[0].bn1.running_mean)
    torch.testing.assert_close(model.conv1.weight, published.conv1.weight, atol=1e-4, rtol=0)
    assert model.fc.out_features == 17


@pytest.mark.parametrize(("spread", "shift"), [(0.5, 0), (3, -6)])
def test_multi_label_metrics_are_scikit_learns(spread, shift):
    truth = (torch.rand(3000, 12) < torch.linspace(0, 0.6, 12)).float()
    scores = (torch.randn(3000, 12) + truth) * spread + shift
    trial = experiment(
        model=lambda: nn.PReLU(init=1),
        loss="binary_cross_entropy_with_logits",
        data=data.partition((scores, truth), data.LogNormal(clients=40)),
        metrics=[metrics.MultiLabel()],
    )
    results = trial.evaluate(trial.initial_model())
    for average, first in (("macro", 1), ("micro", 0)):  # no example has the first label
        y, x = truth[:, first:], scores[:, first:]
        exact = sk.precision_recall_fscore_support(y, x > 0, average=average, zero_division=0)[:3]
        assert [results[f"train_{average}_{name}"] for name in ("precision", "recall", "f1")] == pytest.approx(exact)
        binned = sk.average_precision_score(y, (x * 16).ceil().clamp(-255, 256), average=average)
        assert results[f"train_{average}_average_precision"] == pytest.approx(binned)
        assert binned == pytest.approx(sk.average_precision_score(y, x, average=average), abs=0.005 / spread)


@pytest.mark.parametrize(
    ("file", "source", "settings"),
    [
        ("emnist", "fixtures/tff-sqlite/emnist.sqlite.lzma", []),
        ("emnist-autoencoder", "fixtures/tff-sqlite/emnist.sqlite.lzma", []),
        ("celeba", "fixtures/tff-sqlite/celeba.sqlite.lzma", ["data.splits={train='split_by_clients_train'}"]),
        ("stackoverflow-tag", "fixtures/tff-sqlite/stackoverflow.sqlite", []),
        ("shakespeare", "tiny-shakespeare/input.txt", []),
        ("flair", "fixtures/flair-tff", ["task.crop=32", "task.labels=fine"]),
    ],
)
def test_the_example_files_train_on_the_published_formats(file, source, settings, real_data):
    small = ["sampler.cohort=1", "data.max_examples=4", "evaluation.on=train", "evaluation.examples=4"]
    trial = covey.load(
        ROOT / f"examples/tasks/{file}.toml", [f"data.source={real_data / source}", *small, *settings]
    ).experiment
    done = run(trial, engine="sequential")
    assert (done.metrics["rejected"], done.metrics["train_pooled_loss"] > 0) == (0, True)


@given(sizes=st.lists(st.integers(0, 9), min_size=1, max_size=6).filter(any), most=st.integers(1, 6))
def test_a_cap_keeps_each_clients_first_examples(sizes, most):
    clients = {client: (torch.zeros(size), 100 * client + torch.arange(size)) for client, size in enumerate(sizes)}
    capped, expected = (
        data.from_clients(clients).head(most),
        {client: examples[1][:most].tolist() for client, examples in clients.items()},
    )

    def read(batches):
        return sorted(value for _, targets in batches for value in targets.tolist())

    for view in (capped, capped.subset(list(clients)[::-1])):
        assert {client: read(view.batches(client, 2, shuffle=True)) for client in clients} == expected
        assert read(view.pooled(3)) == [value for targets in expected.values() for value in targets]
