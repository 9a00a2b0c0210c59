"""`covey init` writes a file that runs as it is, and makes the choices that a person would."""

import csv
import json
import tomllib

import numpy as np
import pytest
from PIL import Image
from support import run

import covey

RNG = np.random.default_rng(0)
DOSE = RNG.normal(50, 10, 400).round(2)


@pytest.fixture
def init(covey_cli, tmp_path, monkeypatch):
    """Returns the table of the file that the command writes."""
    monkeypatch.chdir(tmp_path)

    def call(*arguments, out="experiment.toml"):
        status, _, errors = covey_cli("init", *arguments, "--out", out)
        assert status == 0, errors
        return tomllib.loads((tmp_path / out).read_text())

    return call


def save(path, **columns):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([list(columns), *zip(*columns.values(), strict=True)])


def trained(path, rounds=10, *overrides):
    return run(covey.load(path, overrides).experiment, rounds)


def test_a_hospitals_table(init, tmp_path):
    cured = np.where(DOSE > 50, "yes", "no").astype(object)
    cured[7] = ""
    save(
        tmp_path / "visits.csv",
        patient_id=range(400),
        hospital=RNG.choice(["north", "south", "east"], 400),
        dose=DOSE,
        weight=[*RNG.integers(50, 90, 399), ""],
        ward=RNG.choice(["a", "b"], 400),
        surname=[f"name{number}" for number in range(400)],
        stage=["about 3", *RNG.integers(9, size=399)],
        cured=cured,
    )
    table = init("visits.csv", "--label=Cured", "--client=hospital", out="plans/first.toml")
    assert table["data"] == {
        "source": "../visits.csv",
        "client": "hospital",
        "require": ["cured"],
        "label": "cured",
        "features": ["dose", "weight", "ward"],
        "categories": ["ward"],
        "missing": "mean",
        "standardize": True,
        "test": 0.2,
    }
    text = (tmp_path / "plans/first.toml").read_text()
    assert '# Left out: "surname"' in text
    assert '"stage", which has words among its numbers, such as "about 3"' in text
    done = trained(tmp_path / "plans/first.toml")
    assert done.metrics["test_auroc"] > 0.95
    assert set(done.client_metrics) == {"north", "south", "east"}


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (np.where(DOSE > 50, 1, -1), ["-1", "1"]),
        (1 + (DOSE > 50), ["1", "2"]),
        (1 * (DOSE > 50), None),
        (DOSE > 50, None),
    ],
)
def test_numbered_classes_without_clients(labels, classes, init, tmp_path):
    save(tmp_path / "rows.csv", dose=DOSE, label=labels)
    table = init("rows.csv")
    assert (table["data"].get("classes"), table["data"]["partition"]) == (classes, {"kind": "iid", "clients": 8})
    assert trained("experiment.toml").metrics["test_accuracy"] > 0.9


@pytest.mark.parametrize(
    "amounts", [DOSE / 1000, DOSE.astype(int), (DOSE * 8000).round()], ids=["small", "ages", "prices"]
)
def test_an_amount_is_regressed_in_its_own_unit(amounts, init, tmp_path):
    sold = [f"2024-{1 + at % 12:02}-{1 + at % 28:02}" for at in range(400)]
    save(tmp_path / "rows.csv", dose=DOSE, zipcode=RNG.integers(98001, 98060, 400), sold=sold, y=amounts)
    assert init("rows.csv")["data"]["features"] == ["dose"]
    done = run(covey.load("experiment.toml").experiment, 30, tmp_path / "run")
    assert done.metrics["test_loss"] < amounts.var() / 20
    assert done.metrics["test_r2"] > 0.9
    predicted = covey.open_run(tmp_path / "run").predict({"dose": DOSE[:5]})["prediction"]
    assert list(predicted) == pytest.approx(amounts[:5], abs=amounts.std() / 3)


def test_a_built_in_dataset(init):
    assert init("digits")["data"] == {"source": "digits", "partition": {"kind": "iid", "clients": 28}}
    assert trained("experiment.toml", 30).metrics["test_accuracy"] > 0.5


@pytest.mark.parametrize(("above", "folders"), [("site{}", None), ("", "classes"), ("wrapper/train", "classes")])
def test_pictures_of_many_sizes(above, folders, init, tmp_path):
    for number in range(40):
        folder = tmp_path / "photos" / above.format(number % 2) / ("dark", "light")[number // 20]
        folder.mkdir(0o700, True, True)
        Image.new("RGB", (12 + number, 12), (number * 6,) * 3).save(folder / f"{number}.png")
    table = init("photos")
    assert (table["model"], table["data"].get("folders")) == ({"kind": "cnn"}, folders)
    assert trained("experiment.toml", 20).metrics["test_accuracy"] > 0.7


@pytest.mark.parametrize(
    ("row", "kind", "model"),
    [
        (lambda text, number: {"text": text}, "causal-lm", "llama"),
        (lambda text, number: {"prompt": text, "completion": text}, "causal-lm", "llama"),
        (lambda text, number: {"review": text, "label": "ab"[number % 2]}, "text-classification", "bert"),
    ],
)
def test_text_gets_a_pretrained_model(row, kind, model, init, tiny, tmp_path):
    rows = [row(f"the cat sat {number} times", number) | {"user": number % 3} for number in range(60)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert init("rows.jsonl", "--client=user")["task"]["kind"] == kind
    assert trained("experiment.toml", 1, f"task.model={tiny(model)}", "task.max_length=64").metrics["test_loss"] > 0


def test_odd_names_stay_text(init, tmp_path):
    dose, note = 'dose "mg"\n[privacy]', "note\nrounds = 1\x7f"
    rows = [{dose: value, note: f"n{at}", "y": int(value > 50)} for at, value in enumerate(DOSE)]
    covey.data.write(tmp_path / "it's #1", {"all": {name: [row[name] for row in rows] for name in rows[0]}})
    table = init("it's #1")
    assert (table["rounds"], table["data"]["features"], "privacy" in table) == (30, [dose], False)
    assert trained("experiment.toml").metrics["test_accuracy"] > 0.9


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), "Name it with --label. The data has: dose, cured, same"),
        (("--label=curd",), "cured"),
        (("--label=price",), "save it as plain numbers"),
        (("--label=same",), "two values or more"),
        (("--label=cured", "--out=rows.csv"), "rows.csv exists"),
    ],
)
def test_what_cannot_be_known_is_asked(arguments, message, init, covey_cli, tmp_path):
    save(
        tmp_path / "rows.csv", dose=DOSE, cured=DOSE > 50, same=[1] * 400, price=[f"${int(dose)},000" for dose in DOSE]
    )
    before = (tmp_path / "rows.csv").read_bytes()
    status, _, errors = covey_cli("init", "rows.csv", *arguments)
    assert (status, message in errors) == (2, True), errors
    assert ((tmp_path / "rows.csv").read_bytes(), (tmp_path / "experiment.toml").exists()) == (before, False)


def test_femnist_by_writer(init, real_data):
    table = init(real_data / "femnist-leaf-gz")
    assert ("test" in table["data"], "regression" in table["data"], table["sampler"]["cohort"]) == (False, False, 20)
    assert trained("experiment.toml", 1, "data.max_examples=10").metrics["test_loss"] < 5
