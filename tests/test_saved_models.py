"""A model keeps what belongs to it: its preprocessing, held-out rows, clients' tensors and spent privacy."""

import shutil
from copy import deepcopy

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image
from support import bits, experiment, make_clients, mlp, run

import covey
from covey import callbacks, data, privacy, sample
from covey.core.base_model import Saving
from covey.runs.files import encode_model

FILE = """
rounds = 3
data = { source = "rows.csv", client = "site", features = ["id", "ward"], categories = ["ward"], standardize = true }
model = { kind = "mlp", hidden = [] }
client = { kind = "local-sgd", lr = 0.1 }
resources.workers = 1
"""


def write_rows(path, ids, sites=4):
    path.write_text("site,id,ward,label\n" + "".join(f"s{at % sites},{at},{'abc'[at % 3]},{at % 2}\n" for at in ids))


@pytest.fixture
def load(tmp_path):
    write_rows(tmp_path / "rows.csv", range(120))
    (tmp_path / "study.toml").write_text(FILE)
    return lambda *overrides: covey.load(tmp_path / "study.toml", overrides).experiment


def first_inputs(split):
    return {round(own, 6) for inputs, _ in split.pooled(64, shuffle=False) for own in inputs.flatten(1)[:, 0].tolist()}


def splits_of(trial):
    return covey.experiment.preparation.prepare(trial).job.splits


@pytest.mark.parametrize("form", ["folder", "file", "run", "module"])
def test_new_rows_are_prepared_as_the_runs_own_were(load, tmp_path, form):
    done = run(load(), 3, tmp_path / "run")
    (tmp_path / "new.csv").write_text("label,ward,id,site\n1,c,200,x\n0,c,300,x\n")
    ids = (torch.tensor([200.0, 300.0]) - 59.5) / np.arange(120).std()
    inputs = torch.cat([ids[:, None], torch.tensor([[0.0, 0, 1]] * 2)], 1)
    expected = torch.nn.functional.cross_entropy(done.model(inputs), torch.tensor([1, 0])).item()
    saved = {"folder": done.folder, "file": done.folder / "model.safetensors", "run": done, "module": done.model}[form]
    assert load("data.source=new.csv").evaluate(saved)["train_pooled_loss"] == pytest.approx(expected, rel=1e-5)
    [(trained_on, _)] = splits_of(load("data.source=new.csv").replace(weights=saved))["train"].batches("x", 2)
    torch.testing.assert_close(trained_on, inputs)


def test_the_command_evaluates_new_rows_with_the_runs_moments(load, tmp_path, covey_cli):
    done = run(load(), 3, tmp_path / "run")
    write_rows(tmp_path / "new.csv", range(100, 120))
    _, out, _ = covey_cli("evaluate", done.folder, "--set=data.source=new.csv", "--json")
    refitted = load("data.source=new.csv").evaluate(done.model.state_dict())["train_pooled_loss"]
    inherited = load("data.source=new.csv").evaluate(done)["train_pooled_loss"]
    assert f'"train_pooled_loss": {inherited}' in out
    assert inherited != pytest.approx(refitted, rel=1e-3)


def test_a_new_set_of_class_folders_keeps_the_runs_numbers(tmp_path):
    for folder, classes in (("old", "abc"), ("new", "bc")):
        for name in classes:
            (inner := tmp_path / folder / "site" / name).mkdir(parents=True)
            Image.new("L", (2, 2), ord(name)).save(inner / "1.png")
    (tmp_path / "study.toml").write_text(FILE.replace(FILE.splitlines()[2], 'data.source = "old"'))
    done = run(covey.load(tmp_path / "study.toml").experiment, 1)
    trial = covey.load(tmp_path / "study.toml", ["data.source=new"]).experiment.replace(weights=done)
    assert next(splits_of(trial)["train"].batches("site", 2))[1].tolist() == [1, 2]


CUTS = {
    "examples": ["data.test=0.2", "data.validation=0.2"],
    "clients": ["data.test=0.25", "data.hold_out=clients"],
    "pooled": [
        "data={source='digits', validation=0.2, map='test_saved_models:summed'}",
        "data.partition={kind='dirichlet', clients=3, alpha=1}",
    ],
}


def summed(batch):
    """One whole number for each image, so that no rounding depends on its batch."""
    return (16 * batch[0].flatten(1) * torch.arange(64).square()).sum(1, keepdim=True) / 2**16, batch[1]


@pytest.mark.parametrize("cut", CUTS.values(), ids=CUTS)
def test_another_seed_holds_out_the_same_rows(load, tmp_path, cut):
    before, split = splits_of(load(*cut)), "validation" if "digits" in cut[0] else "test"
    run(load(*cut), 1, tmp_path / "run")
    assert first_inputs(splits_of(load(*cut, "seed=2"))[split]) != first_inputs(before[split])
    after = splits_of(load(*cut, "seed=2", "weights=run"))
    assert {name: first_inputs(own) for name, own in after.items()} == {
        name: first_inputs(own) for name, own in before.items()
    }


def test_rows_that_the_model_has_seen_are_never_held_out(load, tmp_path):
    held = first_inputs(splits_of(load("data.test=0.2"))["test"])
    done = run(load("data.test=0.2"), 1, tmp_path / "run")
    for more in (["data.test=0.3"], ["data.test=0.2", "data.validation=0.1"]):
        with pytest.raises(covey.SettingsError, match="Hold out as that run did"):
            load(*more).evaluate(done.folder)
    (table := tmp_path / "rows.csv").write_text(table.read_text() + "late,500,a,0\n")
    assert first_inputs(splits_of(load("data.test=0.2", "weights=run"))["test"]) == held
    table.write_text(table.read_text() + "s0,501,a,0\n")
    with pytest.raises(covey.SettingsError, match="gained or lost rows"):
        load("data.test=0.2").evaluate(done.folder)


@pytest.mark.parametrize("by", ["examples", "clients"])
def test_what_hold_out_returned_shares_no_row_with_what_is_trained_on(by):
    train, test = data.hold_out(data.partition(make_clients([200])[0], data.IID(clients=5)), 0.2, by=by)
    trained_on = first_inputs(splits_of(experiment(data=train, seed=1))["train"])
    assert len(trained_on | first_inputs(test)) == len(trained_on) + len(first_inputs(test)) == 200


def personal(**changes):
    """Each client has one label of its own, which only its local bias can learn."""
    clients = {at: (inputs, torch.full_like(labels, at % 3)) for at, (inputs, labels) in make_clients([8] * 6).items()}
    return experiment(data=clients, validation=clients, local="2.bias", **changes)


@pytest.mark.parametrize("is_saved", [False, True])
def test_the_best_model_keeps_the_clients_tensors_of_its_round(tmp_path, is_saved):
    trial, best = personal(evaluation=covey.Evaluation(every=1)), callbacks.KeepBest(mode="max")
    done = run(trial, 4, tmp_path / "run" if is_saved else None, callbacks=[best], checkpoint_seconds=0)
    assert best.round == 1
    saved = [best.model]
    if is_saved:
        done = run(trial, 5, tmp_path / "run", callbacks=[again := callbacks.KeepBest(mode="max")])
        saved += [again.model, tmp_path / "run/best.safetensors"]
    for own in saved:
        assert trial.evaluate(own)["validation_loss"] == pytest.approx(done.history[0]["validation_loss"])
    for own in (done, done.model):
        assert trial.replace(local=()).evaluate(own)["validation_loss"] == pytest.approx(
            done.metrics["validation_loss"]
        )


def test_starting_from_a_run_keeps_its_clients_tensors(tmp_path):
    run(personal(), 2, tmp_path / "first")
    second, whole = run(personal(weights=tmp_path / "first"), 2), run(personal(), 4)
    assert [bits(second.model_of(at)) for at in range(6)] == [bits(whole.model_of(at)) for at in range(6)]


def test_a_run_resumes_whatever_becomes_of_the_one_it_started_from(tmp_path):
    run(personal(), 2, tmp_path / "first")
    child = personal(weights=tmp_path / "first", frozen="0.bias")
    whole = run(child, 3)
    run(child, 1, tmp_path / "second")
    run(personal(), 3, tmp_path / "first")
    run(child, 2, tmp_path / "second")
    shutil.rmtree(tmp_path / "first")
    assert bits(run(child, 3, tmp_path / "second").model_of(0)) == bits(whole.model_of(0))


def test_an_id_that_is_no_clients_is_refused():
    with pytest.raises(covey.DataError, match=r"There is no client '1'\. The ids begin with 0, 1, 2"):
        run(personal()).model_of("1")


def test_epsilon_goes_on_from_that_of_the_model(tmp_path):
    mechanism = privacy.Gaussian(clip=1, noise_multiplier=1, delta=1e-3)
    trial = experiment(privacy=mechanism, sampler=sample.Poisson(rate=0.5))
    expected = privacy.epsilon(noise_multiplier=1, rate=0.5, rounds=6, delta=1e-3)
    first = run(trial, 3, tmp_path / "first")
    copy = shutil.copy(first.folder / "model.safetensors", tmp_path / "copy.safetensors")
    between = run(experiment(data=make_clients([9], seed=5), weights=first))
    for saved in (first, first.model, first.folder, copy, between, deepcopy(first.model)):
        assert run(trial.replace(weights=saved), 3).metrics["epsilon"] == pytest.approx(expected, abs=2e-6)
    for model in (first.model, lambda: first.model, lambda: torch.nn.Sequential(deepcopy(first.model))):
        assert run(trial.replace(model=model), 3).metrics["epsilon"] == pytest.approx(expected, abs=2e-6)
    run(trial.replace(weights=first.folder), 1, tmp_path / "second")
    shutil.rmtree(first.folder)
    resumed = run(trial.replace(weights=first.folder), 3, tmp_path / "second")
    assert resumed.metrics["epsilon"] == pytest.approx(expected, abs=2e-6)


def test_no_epsilon_is_claimed_for_a_model_that_has_seen_the_data_without_privacy():
    mechanism = privacy.Gaussian(clip=1, noise_multiplier=1, delta=1e-3)
    clients = make_clients([5, 9, 12, 7, 4])
    plain = run(experiment(data={at: clients[at] for at in range(4)}))
    private = run(personal(privacy=mechanism))
    for saved, rows in [
        (plain, {at: clients[at] for at in range(4)}),
        (plain, {at: clients[at] for at in range(1, 3)}),
        (plain, clients),
        (private.model_of(0), personal().data),
    ]:
        with pytest.raises(covey.SettingsError, match="has seen this very data without privacy"):
            run(experiment(weights=saved, data=rows, privacy=mechanism))
    assert run(experiment(weights=plain, data={4: clients[4]}, privacy=mechanism)).metrics["epsilon"] > 0
    split = data.partition(make_clients([40])[0], data.IID(clients=4))
    pretrained = run(experiment(data=split.subset([0])))
    assert run(experiment(weights=pretrained, data=split.subset([1, 2, 3]), privacy=mechanism)).metrics["epsilon"] > 0


def test_a_model_with_notes_always_gives_the_same_file():
    model, notes = mlp(), {"round": "3", "validation_loss": "0.5", "privacy": '[{"rate": 1.0}]'}
    [content] = {b"".join(encode_model(model, Saving(), notes)) for _ in range(8)}
    torch.testing.assert_close(safetensors.torch.load(content), dict(model.state_dict()))
