"""Personal models, the baseline of training alone, and results by client."""

import copy
import csv
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import average_precision_score, roc_auc_score
from support import assert_same_weights, bits, experiment, make_clients, mlp, naive_fedavg, normed, plain_training, run
from torch import nn

import covey
from covey import client, compress, data, metrics, privacy, sample

TRAIN, TEST = make_clients([5, 9, 12, 7, 0, 8]), make_clients([6, 4, 9, 5, 3, 7], seed=1)
BOTH = pytest.mark.parametrize("engine", ["sequential", "stacked"])
SGD = {"lr": 0.1, "batch_size": 4, "shuffle": False}


def batch_normed():
    return nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 3))


def wide():
    """Its first layer stays factored in a stack."""
    return nn.Sequential(nn.Linear(6, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 3))


def sgd(**more):
    return lambda parameters: torch.optim.SGD(parameters, **{"lr": 0.1} | more)


def loss_of(model, examples):
    return F.cross_entropy(model.eval()(examples[0]), examples[1]).item()


def pulled(model, anchor, examples, mu, lr=0.1, epochs=1, **more):
    """SGD on the loss plus mu / 2 * |v - x|^2, through autograd."""
    model = copy.deepcopy(model).train()
    optimizer = torch.optim.SGD(model.parameters(), lr=lr, **more)
    for _ in range(epochs):
        for inputs, targets in zip(*(column.split(4) for column in examples), strict=True):
            pairs = zip(model.parameters(), anchor.parameters(), strict=True)
            optimizer.zero_grad()
            distance = sum((own - shared.detach()).square().sum() for own, shared in pairs)
            (F.cross_entropy(model(inputs), targets) + mu / 2 * distance).backward()
            optimizer.step()
    return model


@BOTH
@pytest.mark.parametrize(
    ("model", "more"), [(mlp, {}), (wide, {"momentum": 0.5, "weight_decay": 0.1})], ids=["plain", "wide"]
)
def test_ditto_equals_a_naive_version(engine, model, more):
    rule = client.Ditto(**SGD, **more, mu=0.7, personal_lr=0.05, personal_epochs=2)
    trial = experiment(model=model, data=TRAIN, test=TEST, client=rule, sampler=sample.Uniform(cohort=4))
    done = run(trial.replace(evaluation=covey.Evaluation(per_client=True)), 4, engine=engine)
    shared, personal = trial.initial_model(), {}
    for round in range(1, 5):
        cohort = [own for own in trial.cohort(round) if len(TRAIN[own][1])]
        for own in cohort:
            personal[own] = pulled(personal.get(own, shared), shared, TRAIN[own], 0.7, 0.05, 2, **more)
        results = [plain_training(shared, TRAIN[own], 4, sgd(**more)).state_dict() for own in cohort]
        sizes = [len(TRAIN[own][1]) for own in cohort]
        shared.load_state_dict(
            {name: sum(n * x[name] for n, x in zip(sizes, results, strict=True)) / sum(sizes) for name in results[0]}
        )
    assert_same_weights(done.model, shared)
    for own, examples in TEST.items():
        assert_same_weights(done.model_of(own), personal.get(own, shared))
        assert done.client_metrics[own]["test_loss"] == pytest.approx(
            loss_of(personal.get(own, shared), examples), 1e-4
        )


@BOTH
@pytest.mark.parametrize("model", [wide, batch_normed])
def test_clients_that_train_alone_do_what_each_would_by_itself(engine, model):
    train = make_clients([6, 10, 12, 7])
    trial = experiment(
        model=model,
        data=train,
        test={own: TEST[own] for own in train},
        client=client.FedProx(**SGD, mu=1),
        sampler=sample.Uniform(cohort=2),
        compressor=compress.TopK(k=3),
    )
    done = run(trial.local_only(), 3, engine=engine)
    assert done.metrics["bytes_up"] == done.metrics["bytes_down"] == 0
    for own, examples in train.items():
        expected = plain_training(trial.initial_model(), examples, 4, sgd(), epochs=3)
        assert_same_weights(done.model_of(own), expected, 1e-4)
        assert done.client_metrics[own]["test_loss"] == pytest.approx(loss_of(expected, TEST[own]), 1e-4)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_a_model_of_another_precision_trains_alone(dtype):
    trial = experiment(model=lambda: mlp().to(dtype), data=make_clients([5, 8], dtype=dtype))
    expected = plain_training(trial.initial_model(), make_clients([5, 8], dtype=dtype)[1], 4, sgd(), epochs=2)
    assert_same_weights(run(trial.local_only(), 2).model_of(1), expected, 1e-12 if dtype is torch.float64 else 2e-2)


def test_on_a_common_test_set_each_lone_model_is_scored_on_all_of_it():
    done = run(experiment(test=TEST[2]).local_only(), 2)
    losses = {own: loss_of(done.model_of(own), TEST[2]) for own in range(4)}
    assert done.client_metrics.column("test_loss") == pytest.approx(losses, 1e-5)
    assert done.metrics["test_loss"] == pytest.approx(np.mean(list(losses.values())), 1e-5)


@BOTH
@pytest.mark.parametrize(("model", "local"), [(batch_normed, "1"), (wide, "4"), (wide, "2")], ids=["bn", "head", "mid"])
def test_local_layers_equal_a_naive_version(engine, model, local):
    train = make_clients([6, 10, 12, 7])
    trial = experiment(model=model, data=train, local=local)
    done, models = run(trial, 3, engine=engine), dict.fromkeys(train, trial.initial_model())
    for _ in range(3):
        models = {own: plain_training(models[own], train[own], 4, sgd()) for own in train}
        names = [name for name in models[0].state_dict() if not name.startswith(f"{local}.")]
        mean = {name: sum(len(train[c][1]) * models[c].state_dict()[name] for c in train) / 35 for name in names}
        for each in models.values():
            each.load_state_dict(mean, strict=False)
    for own in train:
        assert_same_weights(done.model_of(own), models[own], 1e-4)


@BOTH
def test_fine_tuning_scores_a_tuned_copy_and_changes_nothing_else(engine):
    evaluation = covey.Evaluation(every=1, per_client=True, fine_tune=client.LocalSGD(**SGD | {"lr": 0.3}, epochs=2))
    trial = experiment(model=wide, data=TRAIN, test=TEST)
    done, plain = (run(each, 2, engine=engine) for each in (trial.replace(evaluation=evaluation), trial))
    assert bits(done.model) == bits(plain.model)
    assert done.metrics["test_loss"] == pytest.approx(plain.metrics["test_loss"])
    shared = naive_fedavg(trial.initial_model(), TRAIN, 2)
    tuned = {own: plain_training(shared, TRAIN[own], 4, sgd(lr=0.3), epochs=2) if own != 4 else shared for own in TRAIN}
    losses = {own: loss_of(tuned[own], TEST[own]) for own in TEST}
    assert done.client_metrics.column("test_loss_fine_tuned") == pytest.approx(losses, 1e-4)
    pooled = sum(losses[own] * len(TEST[own][1]) for own in TEST) / 34
    assert done.metrics["test_loss_fine_tuned"] == pytest.approx(pooled, 1e-4)


METHODS = {
    "ditto": lambda trial: trial.replace(client=client.Ditto(lr=0.1, mu=0.5, batch_size=4, momentum=0.5)),
    "ditto with adam": lambda trial: trial.replace(
        client=client.Ditto(lr=0.01, mu=1, optimizer="adam", keep_state=True)
    ),
    "alone": lambda trial: trial.local_only(),
    "tuned": lambda trial: trial.replace(
        local="1", evaluation=trial.evaluation.replace(fine_tune=client.LocalSGD(lr=0.1))
    ),
}


@pytest.mark.parametrize("method", METHODS)
def test_personal_models_resume_exactly_and_from_the_disk(method, tmp_path, monkeypatch):
    train = make_clients([6, 10, 12, 7, 4, 8])
    base = experiment(model=normed, data=train, test=TEST, evaluation=covey.Evaluation(per_client=True))
    trial = METHODS[method](base.replace(sampler=sample.Uniform(cohort=4)))
    whole = run(trial, 4)
    monkeypatch.setattr("covey.runs.client_states._footprint", lambda tensors: 2**50)  # none fits in memory
    run(trial, 2, tmp_path)
    resumed = run(trial, 4, tmp_path, workers=2 if method == "ditto" else 1)
    assert resumed._saved.states.held_bytes == 0
    assert [bits(resumed.model_of(own)) for own in train] == [bits(whole.model_of(own)) for own in train]
    assert dict(resumed.client_metrics) == dict(whole.client_metrics) == dict(run(trial, 4, tmp_path).client_metrics)
    assert trial.evaluate(tmp_path) == pytest.approx({n: v for n, v in whole.metrics.items() if n.startswith("test_")})


def test_what_cannot_be_personal_is_refused_with_the_reason():
    with pytest.raises(covey.SettingsError, match="cannot train alone"):
        experiment(client=client.Gradient()).local_only()
    with pytest.raises(covey.SettingsError, match="either centralized or local_only"):
        experiment().centralized().local_only()
    with pytest.raises(covey.SettingsError, match="no evaluated client has any"):
        experiment(test=TEST[0], evaluation=covey.Evaluation(fine_tune=client.LocalSGD(lr=0.1)))
    with pytest.raises(covey.SettingsError, match="cannot fine-tune"):
        covey.Evaluation(fine_tune=client.Scaffold(lr=0.1))


def test_a_personal_model_that_diverges_is_counted_and_not_kept():
    with pytest.raises(covey.RunError):
        run(
            experiment(client=client.Ditto(**SGD, mu=1e30, personal_lr=1e10, personal_epochs=3)), 6, engine="sequential"
        )


@given(st.integers(0, 2**16), st.sampled_from([1, 2, 5]), st.sampled_from([1e-2, 1, 30]), st.booleans())
def test_the_rankings_match_scikit_learn_however_the_rows_are_cut(seed, outputs, scale, has_ties):
    generator = torch.Generator().manual_seed(seed)
    targets = torch.arange(400) % max(2, outputs)
    signal = F.one_hot(targets)[:, -outputs:]
    scores = torch.randn(400, outputs, generator=generator, dtype=torch.float64) + signal
    scores = (scores.round() if has_ties and outputs < 3 else scores) * (min(scale, 1) if outputs > 2 else scale)
    ranked = scores.softmax(1) if outputs > 2 else scores if outputs == 1 else scores.diff()
    truth = F.one_hot(targets) if outputs > 2 else targets
    for metric, expected in ((metrics.AUROC(), roc_auc_score), (metrics.AUPRC(), average_precision_score)):
        pieces = zip(scores.split(77), targets.split(77), strict=True)
        [value] = metric.figures(sum(metric.counts(*piece).to_dense() for piece in pieces)).values()
        tolerance = 1e-9 if has_ties and outputs < 3 else 2e-3 if scale >= 1 else 2e-2
        assert value == pytest.approx(expected(truth, ranked.squeeze(1)), abs=tolerance)


def test_each_client_has_its_auroc_unless_it_has_one_class(tmp_path):
    clients = dict(zip(["=1+1", "7", "b,c"], make_clients([30, 40, 10], classes=2, seed=1).values(), strict=True))
    clients["b,c"] = clients["b,c"][0], torch.ones(10, dtype=torch.int64)
    trial = experiment(
        model=lambda: nn.Linear(6, 2),
        data=clients,
        test=clients,
        metrics=["auroc"],
        evaluation=covey.Evaluation(per_client=True, batch_size=16),
    )
    done = run(trial, 2, tmp_path)

    def auroc(inputs, targets):
        return roc_auc_score(targets, done.model(inputs).detach().softmax(1)[:, 1])

    expected = {own: auroc(*clients[own]) for own in ("=1+1", "7")}
    assert done.client_metrics.column("test_auroc") == pytest.approx(expected)
    assert done.metrics["test_auroc_client_mean"] == pytest.approx(np.mean(list(expected.values())), abs=2e-3)
    pooled = auroc(*map(torch.cat, zip(*clients.values(), strict=True)))
    assert done.metrics["test_auroc"] == pytest.approx(pooled, abs=2e-3)
    rows = list(csv.DictReader((tmp_path / "clients.csv").read_text().splitlines()))
    assert [(row["client"], row["test_examples"], bool(row["test_auroc"])) for row in rows] == [
        ("'=1+1", "30", True),
        ("7", "40", True),
        ("b,c", "10", False),
    ]
    assert dict(run(trial, 2, tmp_path).client_metrics) == dict(done.client_metrics)
    assert math.isnan(trial.replace(test=clients["b,c"]).evaluate(done)["test_auroc"])


def test_epsilon_does_not_cover_fine_tuned_metrics():
    mechanism = privacy.Gaussian(clip=1, noise_multiplier=1, delta=1e-5, public=["test"])
    evaluation = covey.Evaluation(fine_tune=client.LocalSGD(lr=0.1))
    done = run(experiment(data=TRAIN, test=TEST, privacy=mechanism, evaluation=evaluation))
    assert covey.plot(done, metric="test_loss").axes
    with pytest.raises(covey.SettingsError, match="no metric 'test_loss_fine_tuned'"):
        covey.plot(done, metric="test_loss_fine_tuned")


def test_saved_weights_give_a_body_and_leave_a_new_head(tmp_path, warned):
    first = run(experiment(model=covey.models.MLP(hidden=[5])), 2, tmp_path)
    other = experiment(model=covey.models.MLP(hidden=[5], outputs=7), data=make_clients([30], classes=7))
    head = [name for name, _ in first.model.named_children()][-1]
    with pytest.raises(covey.SettingsError, match=f'reinitialize: ."{head}".'):
        other.replace(weights=tmp_path).initial_model()
    started = other.replace(weights=tmp_path, reinitialize=head, model=covey.models.MLP(hidden=[5]))
    old, new = first.model.state_dict(), other.initial_model().state_dict()
    expected = {name: (new if name.startswith(f"{head}.") else old)[name] for name in new}
    torch.testing.assert_close(dict(started.initial_model().state_dict()), expected, rtol=0, atol=0)
    assert warned() == [
        f"The tensors '{head}.weight', '{head}.bias' started from scratch. All else is from the saved weights."
    ]
    run(started, 1, tmp_path / "next")
    assert bits(run(started, 2, tmp_path / "next").model) == bits(run(started, 2).model)
    with pytest.raises(covey.SettingsError, match="matches no tensor"):
        started.replace(reinitialize="haed").initial_model()


def test_a_new_head_takes_its_own_classes_and_the_old_features(tmp_path):
    rows = "".join(f"{'ab'[at % 2]},{at},{['no', 'yes'][at % 4 // 2]},{'xyz'[at % 3]}\n" for at in range(24))
    (tmp_path / "table.csv").write_text(f"site,dose,ill,kind\n{rows}")
    table = data.open(tmp_path / "table.csv", client="site")

    def of(label, source, **more):
        encode = data.Supervised(label=label, features=["dose"], standardize=True).fit(source)
        return experiment(model=covey.models.MLP(hidden=[4]), data=encode(source), **more)

    first = run(of("ill", table), 1, tmp_path / "first")
    head = [name for name, _ in first.model.named_children()][-1]
    second = run(of("kind", table.head(6), weights=first, reinitialize=head))
    fitted, before = (done._saved.lineage.recipe["preprocessing"] for done in (second, first))
    assert (fitted["classes"], fitted["moments"]) == (["x", "y", "z"], before["moments"])
