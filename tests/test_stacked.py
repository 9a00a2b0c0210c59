"""A fast path that is wrong for some model is the worst fault there can be."""

import gc
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import zoo
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same_weights, experiment, make_clients, mlp, naive_fedavg, normed, run
from torch import nn

import covey
from covey import client, data, models, optim
from covey.engine.sequential import Sequential
from covey.engine.stacked import engine as stacked_engine
from covey.engine.stacked.copies import Copies
from covey.engine.stacked.factored import Factored

SIZES = [41, 41, 13, 13, 8, 8, 3, 3]  # in pairs, so that models which mix examples can be stacked too
SGD = client.LocalSGD(lr=0.05, batch_size=4)


def clients_for(shape, sizes=SIZES):
    clients = make_clients(sizes, (5,) if shape == "tokens" else shape, dtype=torch.float64)
    if shape == "tokens":
        clients = {index: ((inputs.abs() * 100).long() % 3, targets) for index, (inputs, targets) in clients.items()}
    return data.from_clients(clients)


@pytest.fixture(autouse=True)
def _double_precision():
    """In float64 a wrong term cannot pass for rounding."""
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.fixture
def one_by_one(monkeypatch):
    """The clients that the sequential engine has trained outside the probe."""
    seen, train = [], Sequential.train

    def spy(self, client_task, weights):
        seen.extend([] if client_task.round == 0 else [client_task.client])
        return train(self, client_task, weights)

    monkeypatch.setattr(Sequential, "train", spy)
    return seen


def assert_engines_agree(trial, one_by_one=None, engine="stacked", tolerance=1e-10):
    fast = run(trial, 2, engine=engine, block=100)
    assert not one_by_one
    reference = run(trial, 2, engine="sequential")
    assert_same_weights(fast.model, reference.model, tolerance)
    assert (fast.metrics["train_loss"] or 0) == pytest.approx(reference.metrics["train_loss"] or 0, rel=tolerance)
    assert fast.metrics["rejected"] == 0
    with pytest.raises(AssertionError):
        assert_same_weights(fast.model, trial.initial_model(), 1e-3)


def name(value):
    return getattr(value, "__name__", "")


@pytest.mark.parametrize(("model", "shape"), zoo.STACKABLE, ids=name)
def test_stacked_equals_sequential(model, shape, one_by_one):
    assert_engines_agree(experiment(model=model, data=clients_for(shape), client=SGD), one_by_one)


@pytest.mark.parametrize(("model", "shape"), zoo.STACKABLE, ids=name)
def test_stacked_equals_sequential_in_float32_which_has_other_kernels(model, shape, one_by_one):
    torch.set_default_dtype(torch.float32)
    assert_engines_agree(experiment(model=model, data=clients_for(shape), client=SGD), one_by_one, tolerance=1e-4)


@pytest.mark.parametrize(("model", "shape"), zoo.STACKABLE, ids=name)
def test_gradients_equal_sequential_ones(model, shape, one_by_one):
    rule = client.Gradient(max_grad_norm=9.0 if "Dropping" in name(model) else None)  # one pass has one mask for all
    trial = experiment(model=model, data=clients_for(shape), client=rule, server=optim.SGD(lr=0.5))
    assert_engines_agree(trial, one_by_one)


@pytest.mark.parametrize(("model", "shape", "why"), zoo.UNSTACKABLE, ids=name)
def test_what_cannot_be_stacked_falls_back_with_the_reason(model, shape, why):
    trial = experiment(model=model, data=clients_for(shape), client=SGD)
    explanation = trial.explain()
    assert explanation.engine == "sequential"
    assert "cannot be stacked" in explanation.reason
    assert why in explanation.reason
    with pytest.raises(covey.SettingsError, match="stacked engine cannot run this"):
        run(trial, engine="stacked")


@pytest.mark.parametrize(("model", "shape", "why"), zoo.UNSTACKABLE, ids=name)
def test_gradients_of_awkward_models_are_right_on_any_path(model, shape, why):
    trial = experiment(model=model, data=clients_for(shape), client=client.Gradient(), server=optim.SGD(lr=0.5))
    assert_engines_agree(trial, engine="auto")


def test_a_recurrent_model_takes_the_one_pass_shortcut():
    trial = experiment(model=lambda: zoo.Sequences(nn.LSTM(8, 8)), data=clients_for((5, 6)), client=client.Gradient())
    assert "one backward pass" in trial.explain().reason


@pytest.mark.falls_back
def test_a_fault_that_the_probe_cannot_see_falls_back_in_the_round(warned):
    trial = experiment(model=zoo.LateStaleReference, data=clients_for((6,)), client=SGD)
    assert trial.explain().engine == "stacked"
    assert_engines_agree(trial, engine="auto")
    assert sum("trained one by one" in line for line in warned()) == 1


@pytest.mark.falls_back
@pytest.mark.parametrize(
    "body",
    [
        lambda m, h: h / 2 if (h > 0.9999).any() else h,
        lambda m, h: h if (~(h > 0.9999)).sum() == h.numel() else h / 2,
        lambda m, h: h / 2 if (h > 0.9999).sum() > 3 else h,
        lambda m, h: h / 2 if (h > 0.9999).long().max() else h,
    ],
    ids=["any", "all by a sum", "a count", "max"],
)
def test_a_client_whose_values_turn_its_neighbours_batch_is_found_in_the_round(body):
    clients = make_clients([12] * 6, dtype=torch.float64)
    clients[4][0][9] *= 1e3
    trial = experiment(model=zoo.variant("Late", body), data=clients, client=SGD.replace(shuffle=False))
    assert run(trial, block=6).metrics["unstacked"] == 6
    assert_engines_agree(trial, engine="auto")


@pytest.mark.parametrize("least", [0, 3], ids=["always", "not in the probe"])
def test_augmentation_draws_each_clients_own_numbers(least, one_by_one):
    def jitter(batch):
        noise = random.random() + np.random.randn() + torch.randn(1) if len(batch[1]) > least else 0
        return batch[0] + noise, batch[1]

    model = zoo.variant("Dropping", lambda m, h: F.dropout(m.middle(h)))
    assert_engines_agree(experiment(model=model, data=clients_for((6,)).map(jitter), client=SGD), one_by_one)


def test_a_loss_that_draws_gets_each_clients_own_numbers(one_by_one):
    def loss(output, target):
        return F.cross_entropy(output + torch.randn_like(output), target)

    assert_engines_agree(experiment(data=clients_for((6,)), client=SGD, loss=loss), one_by_one)


def test_the_probe_notices_a_wrong_stacked_result(monkeypatch):
    monkeypatch.setattr(Copies, "step", lambda *_: None)
    assert "in the probe, stacking gave another" in experiment().explain().reason


@pytest.mark.parametrize(
    "settings",
    [
        {"momentum": 0.9},
        {"weight_decay": 0.1},
        {"max_grad_norm": 0.3},
        {"momentum": 0.5, "weight_decay": 0.1, "max_grad_norm": 0.3, "epochs": 2},
        {"epochs": 3},
        {"steps": 7},
        {"steps": 1},
    ],
    ids=str,
)
@pytest.mark.parametrize(
    "model", [zoo.Tied, *(model for model in zoo.VECTORS if name(model) == "UnusedLayer")], ids=name
)
def test_every_sgd_setting(model, settings, one_by_one):
    trial = experiment(model=model, data=clients_for((6,)), client=SGD.replace(**settings))
    assert_engines_agree(trial, one_by_one)


@pytest.mark.parametrize("rule", [SGD, client.Gradient(batch_size=5)], ids=["steps", "one pass"])
@pytest.mark.parametrize(
    "loss",
    [
        nn.CrossEntropyLoss(weight=torch.tensor([1.0, 5.0, 0.2], dtype=torch.float64)),
        nn.CrossEntropyLoss(ignore_index=1, reduction="sum"),
        nn.CrossEntropyLoss(label_smoothing=0.2),
        lambda output, target: F.cross_entropy(output, target, reduction="none").max(),
    ],
    ids=["class weights", "ignored and summed", "smoothed", "worst example"],
)
def test_each_client_has_its_own_loss(rule, loss, one_by_one):
    assert_engines_agree(experiment(data=clients_for((6,)), client=rule, loss=loss), one_by_one)


@pytest.mark.parametrize("rule", [SGD, client.Gradient()], ids=["steps", "one pass"])
def test_ignored_tokens_do_not_count(rule, one_by_one):
    clients = {index: (x, (x[:, 0].abs() * 9).long() % 3) for index, (x, _) in make_clients(SIZES, (6, 5)).items()}
    for _, targets in clients.values():
        targets[targets == 0] = -100
    clients[7][1].fill_(-100)
    assert_engines_agree(experiment(model=lambda: nn.Conv1d(6, 3, 1), data=clients, client=rule), one_by_one)


class TwoHeads(zoo.Base):
    def forward(self, left, right):
        return {"scores": super().forward(left + right), "size": self.first.bias.sum() * left[:, 0]}


def test_nested_inputs_and_outputs(one_by_one):
    clients = {index: ({"left": x, "right": x**2}, y) for index, (x, y) in make_clients(SIZES).items()}

    def loss(output, target):
        return F.cross_entropy(output["scores"], target) + output["size"].square().mean()

    assert_engines_agree(experiment(model=TwoHeads, data=clients, client=SGD, loss=loss), one_by_one)


@pytest.mark.parametrize("rule", [SGD, client.Gradient()], ids=["steps", "gradient"])
@pytest.mark.parametrize("model", [zoo.Base, zoo.BufferCounter], ids=name)
def test_a_rule_that_is_not_linear_gets_each_clients_own_update(model, rule, one_by_one):
    trial = experiment(model=model, data=clients_for((6,)), client=rule, aggregator=lambda matrix: matrix.max(0).values)
    assert_engines_agree(trial, one_by_one)


@given(
    sizes=st.lists(st.integers(0, 30), min_size=2, max_size=7).filter(any),
    batch_size=st.integers(1, 9),
    epochs=st.integers(1, 2),
)
def test_any_clients_equal_naive_fedavg(sizes, batch_size, epochs):
    clients = make_clients(sizes, dtype=torch.float64)
    rule = client.LocalSGD(lr=0.1, batch_size=batch_size, epochs=epochs, shuffle=False)
    trial = experiment(data=clients, client=rule)
    expected = naive_fedavg(trial.initial_model(), clients, batch_size=batch_size, epochs=epochs)
    assert_same_weights(run(trial, engine="stacked", block=7).model, expected, 1e-10)


@pytest.mark.parametrize(
    ("model", "shape"), [(models.MLP(), (784,)), (models.CNN(dropout=False), (1, 16, 16))], ids=["mlp", "cnn"]
)
def test_wide_layers_in_float32(model, shape, one_by_one):
    torch.set_default_dtype(torch.float32)
    trial = experiment(
        model=model, data=make_clients([30, 27, 21, 20, 9], shape), client=SGD.replace(lr=0.02, batch_size=10)
    )
    assert trial.explain().engine == "stacked"
    assert_engines_agree(trial, one_by_one, tolerance=1e-4)


def test_a_stack_is_cut_to_fit_memory(monkeypatch, one_by_one):
    sizes, train_stack = [], stacked_engine.train_stack
    monkeypatch.setattr(stacked_engine, "STACK_BYTES", 10_000)
    monkeypatch.setattr(stacked_engine, "train_stack", lambda *own: sizes.append(len(own[2])) or train_stack(*own))
    assert_engines_agree(experiment(data=clients_for((6,), [8] * 12), client=SGD))
    assert 1 < max(sizes) < 12


def test_a_stack_is_freed_without_garbage_collection():
    gc.disable()
    try:
        rounds = experiment(client=SGD).iterate(
            2, engine="stacked", resources=covey.Resources(workers=1), progress=False
        )
        next(rounds)
        gc.collect()
        list(rounds)
        assert not [item for item in gc.get_objects() if type(item) is Factored]
    finally:
        gc.enable()


def test_clients_draw_their_own_dropout_masks():
    matrices = []
    same = make_clients([8])[0]
    trial = experiment(
        model=normed,
        data=dict.fromkeys(range(3), same),
        aggregator=lambda matrix: matrices.append(matrix) or matrix.mean(0),
    )
    run(trial, engine="stacked", block=3)
    assert len(matrices[0].unique(dim=0)) == 3


@pytest.mark.parametrize("poison", [float("nan"), float("inf"), 1e30])
def test_one_bad_client_does_not_spoil_its_stack(poison):
    torch.set_default_dtype(torch.float32)
    clients = make_clients([8] * 6)
    clients[2][0][3, 1] = poison
    trial = experiment(data=clients)
    result = run(trial, engine="stacked", block=6)
    del clients[2]
    assert (result.metrics["clients"], result.metrics["rejected"]) == (6, 1)
    assert_same_weights(result.model, naive_fedavg(trial.initial_model(), clients))


def test_a_bad_token_does_not_read_a_neighbours_table():
    clients = {index: (torch.ones(12, 5, dtype=torch.long), torch.zeros(12, dtype=torch.long)) for index in range(4)}
    clients[2][0][11, 0] = 3
    with pytest.raises(covey.ClientError, match=r"(?s)client 2 failed.*out of range"):
        run(experiment(model=zoo.Tokens, data=clients), engine="stacked", block=4)


class Halving(client.LocalSGD):
    def train(self, model, batches, context):
        return super().train(model, list(batches)[::2], context)


@pytest.mark.parametrize(
    ("changes", "why"),
    [
        ({"client": Halving(lr=0.1)}, "not SGD"),
        ({"client": client.LocalSGD(lr=0.1, optimizer="adam")}, "not SGD"),
        ({"model": lambda: mlp().bfloat16()}, "float32"),
        ({"data": make_clients([9])}, "single client"),
        ({"model": zoo.altered("Wide", lambda m: setattr(m, "spare", nn.LayerNorm(10**5)))}, "slower"),
    ],
)
def test_auto_says_why_it_stays_sequential(changes, why):
    explanation = experiment(**changes).explain()
    assert explanation.engine == "sequential"
    assert why in explanation.reason


@pytest.mark.parametrize(
    ("examples", "block", "momentum", "engine"),
    [
        (150, 3, 0.0, "stacked"),
        (170, 3, 0.0, "sequential"),
        (400, 4, 0.0, "stacked"),
        (310, 4, 0.9, "stacked"),
        (330, 4, 0.9, "sequential"),
    ],
)
def test_auto_counts_factors_that_outgrow_their_matrix_as_a_copy(examples, block, momentum, engine):
    """The factors of a 200 x 800 matrix outgrow it at 160 rows."""
    clients = {index: (torch.randn(examples, 800), torch.randint(200, (examples,))) for index in range(4)}
    rule = client.LocalSGD(lr=0.1, batch_size=10, momentum=momentum)
    assert (
        experiment(model=lambda: nn.Linear(800, 200), data=clients, client=rule).explain(block=block).engine == engine
    )


@pytest.mark.falls_back
def test_a_head_that_some_clients_loss_leaves_out_stands_still_under_momentum():
    clients = {index: ({"left": x, "right": x}, y * (index < 2)) for index, (x, y) in make_clients(SIZES).items()}

    def loss(output, target):
        return output["size"].square().mean() + (F.cross_entropy(output["scores"], target) if target.any() else 0)

    assert_engines_agree(
        experiment(model=TwoHeads, data=clients, client=SGD.replace(momentum=0.9), loss=loss), engine="auto"
    )


class Constrained(nn.Linear):
    def forward(self, x):
        with torch.no_grad():
            self.weight.clamp_(-0.55, 0.55)
        return super().forward(x)


class Trimming(nn.Module):
    def __init__(self, packs):
        super().__init__()
        self.lstm, self.packs = nn.LSTM(1, 3, batch_first=True), packs

    def forward(self, x):
        lengths = (x != 0).sum(1)
        if not self.packs:
            return self.lstm(x[:, : lengths.max(), None])[0][:, -1]
        packed = nn.utils.rnn.pack_padded_sequence(x[..., None], lengths, True, False)
        return nn.utils.rnn.pad_packed_sequence(self.lstm(packed)[0], True)[0].mean(1)


class ClippedBackward(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: gradient.clamp(-0.15, 0.15))


def with_capacity(rows):
    return zoo.variant("Capacity", lambda m, h: m.middle(h) * ((h[:, :1] > -9).cumsum(0) <= rows))


@pytest.mark.parametrize(
    "model",
    [
        lambda: Constrained(6, 3),
        lambda: Trimming(packs=False),
        lambda: Trimming(packs=True),
        with_capacity(60),
        with_capacity(600),
        zoo.variant("Clipped", lambda m, h: ClippedBackward.apply(m.middle(h) / 9) * 9),
    ],
    ids=["constrained", "trimmed", "packed", "capacity", "capacity beyond the probe", "clipped backward"],
)
@pytest.mark.falls_back
def test_one_pass_is_not_taken_where_it_would_go_wrong_only_after_the_probe(model):
    clients = make_clients([300, 300, 13, 13, 3, 3], dtype=torch.float64)
    for index in range(2, 6):
        clients[index][0][:, 4:] = 0
    rule = client.LocalSGD(lr=9.0, batch_size=300, steps=1)
    assert_engines_agree(experiment(model=model, data=clients, client=rule), engine="auto", tolerance=1e-8)


@pytest.mark.parametrize(
    "view", [lambda own: own.subset([5, 0, 3, 6]), lambda own: data.hold_out(own, 0.3)[0], lambda own: own.map(tuple)]
)
def test_rows_that_are_read_for_all_clients_at_once_are_each_clients_own(view, one_by_one):
    pooled = data.partition(make_clients([150], dtype=torch.float64)[0], data.LogNormal(clients=7, sigma=1.0))
    assert_engines_agree(experiment(data=view(pooled), client=SGD.replace(epochs=2)), one_by_one)
