import math

import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import mean_absolute_error, r2_score
from support import experiment, make_clients, normed, run
from torch import nn

import covey
from covey import Evaluation

CLIENTS = make_clients([1, 0, 10, 1000, 700], dtype=torch.float64)
INPUTS, TARGETS = (torch.cat(column) for column in zip(*CLIENTS.values(), strict=True))


def double():
    return normed().double()


@pytest.mark.parametrize("batch_size", [1, 7, 5000])
@pytest.mark.parametrize(
    "loss",
    [F.cross_entropy, nn.CrossEntropyLoss(torch.tensor([1.0, 4.0, 0.5]).double()), nn.CrossEntropyLoss(ignore_index=1)],
    ids=["plain", "class weights", "ignored class"],
)
def test_pooled_figures_are_exact_at_any_batch_size(batch_size, loss):
    result = run(experiment(model=double, loss=loss, test=CLIENTS, evaluation=Evaluation(batch_size=batch_size)))
    output = result.model(INPUTS)
    counted = TARGETS != getattr(loss, "ignore_index", -100)  # noqa: SIM300
    assert result.metrics["test_loss"] == pytest.approx(loss(output, TARGETS).item(), rel=1e-12)
    assert result.metrics["test_accuracy"] == (output.argmax(1) == TARGETS)[counted].sum().item() / counted.sum().item()


def test_the_mean_over_clients_is_a_separate_figure():
    result = run(experiment(model=double, test=CLIENTS, evaluation=Evaluation(per_client=True)))
    losses = [F.cross_entropy(result.model(x), y).item() for x, y in CLIENTS.values() if len(y)]
    assert result.metrics["test_loss_client_mean"] == pytest.approx(sum(losses) / 4)
    assert result.metrics["test_loss_client_mean"] != pytest.approx(result.metrics["test_loss"])


def test_a_cap_takes_the_same_examples_each_time_from_all_clients():
    seen = []

    def spy(output, target):
        seen.extend(target.tolist())
        return target

    numbered = {client: (torch.zeros(500, 6), torch.arange(500) + 500 * client) for client in range(4)}
    trial = experiment(
        test=numbered,
        loss=lambda output, target: output.mean(),
        metrics=[spy],
        evaluation=Evaluation(every=1, examples=100),
    )
    run(trial, 2)
    first, second = seen[-200:-100], seen[-100:]
    assert len(seen) < 210
    assert first == second
    assert len(set(first)) == 100
    assert {number // 500 for number in first} == {0, 1, 2, 3}


def test_when_and_on_what():
    held_out = make_clients([9])[0]
    trial = experiment(test=held_out, validation=held_out, evaluation=Evaluation(every=2))
    history = run(trial, 5).history
    assert [line["round"] for line in history if {"test_loss", "validation_loss"} <= line.keys()] == [2, 4, 5]
    metrics = run(trial.replace(evaluation=Evaluation(on="train"))).metrics
    assert "test_loss" not in metrics
    assert metrics["train_pooled_loss"] != metrics["train_loss"] == history[0]["train_loss"]


def test_the_users_metric_is_pooled():
    trial = experiment(model=double, test=CLIENTS, metrics={"top": lambda output, target: output.max(1).values})
    model = trial.initial_model().eval()
    figures = trial.evaluate(model)
    assert figures.keys() == {"test_loss", "test_accuracy", "test_top"}
    assert figures["test_top"] == pytest.approx(model(INPUTS).max(1).values.mean().item())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"metrics": {"mean": lambda output, target: output.mean()}}, "one value per example"),
        ({"metrics": {"broken": lambda output: output}}, "metric 'broken' cannot take"),
        ({"metrics": [lambda output, target: target]}, "needs a name"),
        ({"metrics": {"loss": F.cross_entropy}}, "is taken"),
        ({"evaluation": Evaluation(on=["validation"])}, "no validation data"),
    ],
)
def test_bad_evaluation_settings_are_refused_before_round_one(settings, message):
    with pytest.raises(covey.CoveyError, match=message):
        experiment(test=CLIENTS, **settings).explain()


class Ordered(torch.nn.Linear):
    def forward(self, inputs):
        assert inputs[:, 0].diff().ge(0).all()
        return super().forward(inputs)


@pytest.mark.parametrize(
    "model",
    [
        lambda: Ordered(6, 3),
        lambda: torch.nn.Sequential(torch.nn.BatchNorm1d(6, track_running_stats=False), torch.nn.Linear(6, 3)),
    ],
    ids=["needs an order", "goes by the batch"],
)
def test_small_clients_share_a_batch_only_where_that_changes_nothing(model):
    clients = {at: (inputs.sort(0).values + at / 3, targets) for at, (inputs, targets) in make_clients([4] * 5).items()}
    trial = experiment(model=model, data=clients)
    apart = trial.replace(evaluation=covey.Evaluation(per_client=True)).evaluate(trial.initial_model())
    assert trial.evaluate(trial.initial_model()).items() <= apart.items()


@pytest.mark.parametrize("shape", [(), (1,), (3,)])
@pytest.mark.parametrize("batch_size", [1, 7])
def test_a_regressions_metrics_are_scikit_learns(shape, batch_size):
    inputs = torch.randn(30, 4)
    targets = 1000 + inputs[:, : max(shape, default=1)].reshape(30, *shape)
    trial = experiment(
        model=lambda: nn.Sequential(nn.Linear(4, max(shape, default=1)), *[nn.Flatten(0)] * (not shape)),
        data={"a": (inputs[:9], targets[:9]), "b": (inputs[9:], targets[9:])},
        loss="mse_loss",
        metrics=["mae", "r2"],
        evaluation=Evaluation(batch_size=batch_size),
    )
    metrics = trial.evaluate(model := trial.initial_model(), on="train")
    pair = targets.double(), model(inputs).detach().double()
    assert metrics["train_mae"] == pytest.approx(mean_absolute_error(*pair))
    assert metrics["train_r2"] == pytest.approx(r2_score(*pair))


def test_r2_needs_varying_targets_and_one_prediction_for_each():
    r2, constant = covey.metrics.R2(), torch.full([7], 0.1)
    assert math.isnan(r2.figures(r2.counts(torch.randn(7, 1), constant))["r2"])
    with pytest.raises(covey.DataError, match="one prediction for each target"):
        r2.counts(torch.randn(7, 2), constant)
