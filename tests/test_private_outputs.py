"""What a private run hands out depends on private data only through the mechanism."""

import asyncio
import csv
import json
import re
from unittest.mock import MagicMock, Mock

import pytest
import safetensors
import torch
from support import experiment, make_clients, run

import covey
from covey import callbacks, data, privacy, sample
from covey.config.federation import Federation
from covey.deploy.aggregator.task_queue import TaskQueue
from covey.deploy.protocol import Refusal, SiteTask
from covey.runs.files import read_notes

ROWS = "site,dose,ward,cured\n" + "".join(f"s{at % 8},{at % 5},{'ab'[at % 2]},{'yn'[at % 5 > 2]}\n" for at in range(64))
NEWCOMER = "zelda,1e30,oncology,y\nzelda,-1e30,oncology,relapsed\n"
FILE = """
rounds = 3
data = { source = "rows.csv", client = "site", label = "cured", standardize = true, test = 0.2 }
model = { kind = "mlp", hidden = [] }
client = { kind = "local-sgd", lr = 0.1 }
privacy = { kind = "gaussian", clip = 1, noise_multiplier = 2, delta = 1e-3 }
resources.workers = 1
"""
STATED = {
    "categories": "data.categories={ward=['a', 'b']}",
    "classes": "data.classes=['n', 'y']",
    "moments": "data.moments={dose=[2, 1.5]}",
}
MECHANISM = privacy.Gaussian(clip=1, noise_multiplier=1, delta=1e-3)


def study(folder, rows):
    folder.mkdir(exist_ok=True)
    (folder / "rows.csv").write_text(rows)
    (folder / "study.toml").write_text(FILE)
    return folder / "study.toml"


def shared(folder, rows):
    """The model but for its values, the report but for its date, and the table."""
    results = covey.sweep(
        study(folder, rows), folder / "sweep", grid={"seed": [0]}, overrides=STATED.values(), progress=False
    )
    assert results[0]["status"] == "done", results[0]["reason"]
    model = folder / "sweep" / results[0]["folder"] / "model.safetensors"
    tensors = safetensors.torch.load_file(model)
    assert all(own.abs().max() < 20 for own in tensors.values())
    page = re.sub(r"as of [\d :-]+", "", covey.report(results, folder / "report.html").read_text())
    forms = {name: (own.shape, own.dtype) for name, own in tensors.items()}
    return forms, read_notes(model), page, (folder / "sweep/results.csv").read_text()


def test_one_more_client_with_a_new_category_a_new_class_and_extreme_values_shows_in_nothing_shared(tmp_path):
    without, with_her = shared(tmp_path / "a", ROWS), shared(tmp_path / "b", ROWS + NEWCOMER)
    assert with_her == without
    assert [json.loads(without[1]["privacy"])[0]["rounds"], "epsilon" in without[2], "epsilon" in without[3]] == [
        3,
        True,
        True,
    ]


@pytest.mark.parametrize("unstated", STATED)
def test_nothing_is_fitted_on_private_data(tmp_path, covey_cli, unstated):
    stated = [own for name, own in (STATED | {"categories": "data.categories=['ward']"}).items() if name != unstated]
    stated += ["data.categories=['ward']" if unstated == "categories" else STATED["categories"]]
    for command in ("run", "plan"):
        status, _, errors = covey_cli(command, study(tmp_path, ROWS), *(f"--set={own}" for own in stated))
        assert status
        assert "nothing may be read off the private data" in errors


def test_a_models_outputs_are_stated_or_come_with_a_public_dataset():
    with pytest.raises(covey.SettingsError, match=r"number of classes would be\. State them, as model\.outputs"):
        run(experiment(model=covey.models.MLP(), privacy=MECHANISM))
    run(experiment(model=covey.models.MLP(outputs=3), privacy=MECHANISM))
    digits = data.partition(data.digits(), data.IID(clients=3)).head(8)
    assert (
        run(experiment(model=covey.models.MLP(), data=digits, privacy=MECHANISM)).model(torch.ones(1, 64)).numel() == 10
    )


def test_preprocessing_may_be_fitted_on_other_data(tmp_path):
    (tmp_path / "public.csv").write_text(ROWS[:200].rpartition("\n")[0])
    public, rows = (
        data.open(own, client="site") for own in (tmp_path / "public.csv", study(tmp_path, ROWS).parent / "rows.csv")
    )
    how = data.Supervised(label="cured", categories=["ward"], standardize=True)
    run(experiment(model=covey.models.MLP(), data=how.fit(public)(rows), privacy=MECHANISM))
    with pytest.raises(covey.SettingsError, match="nothing may be read off the private data"):
        run(experiment(model=covey.models.MLP(), data=how.fit(rows)(rows), privacy=MECHANISM))


@pytest.mark.parametrize("judge", [callbacks.KeepBest, callbacks.EarlyStopping])
def test_only_public_data_chooses_a_model(tmp_path, judge):
    trial = experiment(privacy=MECHANISM, validation=make_clients([9])[0], evaluation=covey.Evaluation(every=1))
    with pytest.raises(covey.SettingsError, match="which epsilon does not cover"):
        run(trial, 2, callbacks=[judge()])
    public = trial.replace(privacy=MECHANISM.replace(public="validation"))
    with pytest.raises(covey.SettingsError, match="which epsilon does not cover"):
        run(public.replace(local="2.bias", evaluation=covey.Evaluation(personalized=True)), 2, callbacks=[judge()])
    assert run(public, 4, tmp_path / "run", callbacks=[judge(mode="max")]).round == 4
    if judge is callbacks.KeepBest:
        assert json.loads(read_notes(tmp_path / "run/best.safetensors")["privacy"])[0]["rounds"] == 4


@pytest.mark.parametrize("is_saved", [False, True])
def test_unprotected_figures_are_there_on_request_and_marked(tmp_path, is_saved):
    held = {"validation": make_clients([9])[0], "test": make_clients([9])[0]}
    done = run(experiment(privacy=MECHANISM.replace(public="test"), **held), 2, tmp_path / "run" if is_saved else None)
    plain = covey.report(done, tmp_path / "report.html").read_text()
    full = covey.report(done, tmp_path / "report.html", unprotected=True).read_text()
    words = ["test_loss", "epsilon", "train_loss", "validation_loss", "UNPROTECTED"]
    assert [[word in page for word in words] for page in (plain, full)] == [
        [True, True, False, False, False],
        [True] * 5,
    ]
    assert "UNPROTECTED" in covey.plot(done, unprotected=True).get_suptitle()


def test_a_report_does_not_draw_who_was_rejected():
    clients = make_clients([4] * 4)
    clients[3][0].fill_(float("nan"))
    done = run(experiment(data=clients, privacy=MECHANISM), 2)
    covey.plot(done, "rejections", unprotected=True)
    with pytest.raises(covey.SettingsError, match="nothing to draw"):
        covey.plot(done, "rejections")


def test_a_parents_private_figures_do_not_pass_for_a_public_splits(tmp_path):
    trial = experiment(privacy=MECHANISM, test=make_clients([9])[0], evaluation=covey.Evaluation(every=1))
    public = trial.replace(test=make_clients([8], seed=1)[0], privacy=MECHANISM.replace(public="test"))
    done = run(public, 4, continue_from=run(trial, 2, tmp_path / "first"))
    assert [own["round"] for own in done.history if "test_loss" in own] == [3, 4]


def test_a_sweeps_table_names_unprotected_columns_so(tmp_path):
    results = covey.sweep(
        experiment(privacy=MECHANISM),
        tmp_path / "sweep",
        grid={"seed": [0]},
        rounds=1,
        resources=covey.Resources(workers=1),
        progress=False,
    )
    [plain], [full] = (
        csv.DictReader(results.write_csv(tmp_path / "table.csv", unprotected=own).read_text().splitlines())
        for own in (False, True)
    )
    assert list(plain) == ["seed", "status", "rounds", "epsilon", "reason", "folder"]
    assert float(full["unprotected_train_loss"]) == results[0]["train_loss"]


def test_a_sampler_of_ones_own_cannot_borrow_poissons_epsilon():
    class Always(sample.Poisson):
        def sample(self, population, key):
            return [0, 1]

    with pytest.raises(covey.SettingsError, match="sampled independently and in secret"):
        experiment(privacy=MECHANISM, sampler=Always(rate=0.01))


@pytest.mark.parametrize("absence", ["dropout", "empty"])
def test_clients_who_do_not_answer_leave_the_clip_near_its_quantile(absence):
    """The norms are 0.5 * (id + 1) / 20, so nine tenths are within 0.45."""

    @torch.no_grad()
    def train(model, batches, context):
        model[2].bias[0] += 0.5 * (context.client + 1) / 20

    mechanism = privacy.AdaptiveGaussian(clip=0.3, quantile=0.9, noise_multiplier=0.05, count_noise=0.1, delta=1e-3)
    sizes, dropout = ([1] * 20, 0.5) if absence == "dropout" else ([1] * 20 + [0] * 20, 0.0)
    trial = experiment(data=make_clients(sizes), client=train, privacy=mechanism, sampler=sample.All(dropout=dropout))
    assert 0.42 < run(trial, 60).metrics["clip"] < 0.51


@pytest.mark.parametrize(("delta", "true"), [(1e-12, 0.953594), (1e-14, 1.37138)])
def test_a_tiny_delta_has_a_tight_epsilon(delta, true):
    """The true values are lower bounds, from a direct convolution without dp-accounting."""
    assert true <= privacy.epsilon(noise_multiplier=1, rate=0.001, rounds=2000, delta=delta) < 1.02 * true


def test_a_site_of_a_private_federation_learns_only_its_own_part(federation):
    mechanism = {"kind": "gaussian", "clip": 1, "noise_multiplier": 1, "delta": 1e-3}
    trial = federation(federation={"sites": [0, 1]}, privacy=mechanism)
    trial.serve()
    assert trial.status()["waiting_for"] == ["0", "1"]
    told = covey.deploy.status(trial.url, identity=trial.identity(0))
    assert (list(told["sites"]), "1" in told["waiting_for"], told["seconds"], told["quorum"]) == (
        ["0"],
        False,
        None,
        None,
    )


@pytest.mark.parametrize("sampled", ["a", "ab"])
def test_what_a_site_is_told_of_its_round_does_not_depend_on_who_else_was_sampled(sampled):
    async def play(answers):
        inbox = Mock(sizes={site: {"train": 1} for site in "ab"}, recall=lambda *_: ({}, False), left=set())
        settings = Federation(sites=("a", "b"), deadline=0.05, quorum=2)
        options = {"is_sample_secret": True, "has_fixed_sizes": False}
        queue = TaskQueue(["a", "b"], settings, inbox, Mock(), MagicMock(revoked=set()), **options)
        asking = asyncio.create_task(queue.ask({site: SiteTask(kind="update", round=1) for site in sampled}))
        await asyncio.sleep(0)
        if answers:
            await queue.settle("a", "1-update", None)
        else:
            await asyncio.wait_for(asking, 10)
        with pytest.raises(Refusal) as refused:
            queue.wanted("a", "1-update")
        return refused.value.code, queue.site_status("a")["phase"]

    assert [asyncio.run(play(answers)) for answers in (True, False)] == [("late", "idle")] * 2
