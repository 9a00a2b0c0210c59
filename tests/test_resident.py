"""The resident engine: its results, its replays, and that a round does not wait for the device."""

import json
import math
import random
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import zoo
from hypothesis import given, settings
from hypothesis import strategies as st
from parties import ForkedPython
from scipy import stats
from support import ROOT, assert_same_weights, bits, experiment, finish, make_clients, naive_fedavg, normed, run
from test_stacked import clients_for, name
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import covey
from covey import aggregate, attack, client, data, models, privacy, sample, schedule
from covey.engine.plan import plan_engine
from covey.engine.resident import feed, kernels, program, replay, stack
from covey.engine.resident.draws import FromUniforms, keyed_uniforms
from covey.engine.sequential import Sequential
from covey.trainer import prepared

SIZES = [13, 9, 8, 5, 3, 1, 0]
SGD = client.LocalSGD(lr=0.1, batch_size=4)


@pytest.fixture(autouse=True)
def _without_tf32():
    """A GPU would round convolutions and recurrent layers to it."""
    conv, rnn = torch.backends.cudnn.conv, torch.backends.cudnn.rnn
    before = conv.fp32_precision, rnn.fp32_precision
    conv.fp32_precision = rnn.fp32_precision = "ieee"
    yield
    conv.fp32_precision, rnn.fp32_precision = before


def assert_equals_sequential(trial, tolerance=1e-5, device="cpu"):
    options = {"resources": covey.Resources(workers=1, device=device), "progress": False}
    resident, sequential = (trial.run(2, engine=engine, **options) for engine in ("resident", "sequential"))
    assert_same_weights(resident.model, sequential.model, tolerance)
    assert resident.metrics["train_loss"] == pytest.approx(sequential.metrics["train_loss"], rel=1e-4)
    assert resident.metrics["rejected"] == sequential.metrics["rejected"]
    assert bits(resident.model) != bits(trial.initial_model())
    assert "uncaptured" not in resident.metrics
    return resident


@settings(max_examples=8)
@given(
    st.lists(st.integers(1, 20), min_size=1, max_size=9),
    st.integers(1, 7),
    st.integers(1, 2),
    st.integers(1, 9),
    st.booleans(),
)
def test_any_clients_equal_naive_fedavg(sizes, batch_size, epochs, block, is_mapped):
    clients = make_clients(sizes)
    source = data.from_clients(clients).map(lambda batch: batch) if is_mapped else clients
    trial = experiment(data=source, client=SGD.replace(batch_size=batch_size, epochs=epochs, shuffle=False))
    expected = naive_fedavg(trial.initial_model(), clients, 2, batch_size=batch_size, epochs=epochs)
    assert_same_weights(run(trial, 2, engine="resident", block=block).model, expected)


@pytest.mark.parametrize("aggregator", [aggregate.Mean(), aggregate.Median()])
def test_a_client_whose_targets_are_all_ignored_does_not_spoil_the_loss(aggregator):
    clients = make_clients([8, 8, 8])
    clients[1][1].fill_(-100)
    assert_equals_sequential(experiment(data=clients, aggregator=aggregator))


def some_ignored():
    """The last of each client's batches has no target at all."""
    return {
        at: (x, y.masked_fill(torch.arange(len(y)) % 5 > 2, -100)) for at, (x, y) in make_clients([9, 5, 14]).items()
    }


METHODS = {
    "everything": {
        "client": client.FedProx(lr=0.1, batch_size=4, mu=0.3, momentum=0.6, weight_decay=0.1, max_grad_norm=0.5)
    },
    "scaffold": {"client": client.Scaffold(lr=0.1, batch_size=4)},
    "gradient": {"client": client.Gradient(weight_decay=0.1, worker_momentum=0.5), "aggregator": aggregate.Median()},
    "schedule and penalty": {
        "client": SGD.replace(
            lr=schedule.Exponential(base=0.1, decay=0.3),
            penalty=lambda now, start: sum((now[name] - start[name] + 0.1).square().sum() for name in now),
        )
    },
    "class weights": {
        "loss": nn.CrossEntropyLoss(torch.tensor([1.0, 2, 5]), label_smoothing=0.1),
        "frozen": "0.weight",
    },
    "sum": {"loss": lambda output, target: (output[:, 0] - target).square().sum() / 9},
    "ignored targets": {
        "data": some_ignored(),
        "client": SGD.replace(shuffle=False),
        "aggregator": aggregate.Mean(weighting="tokens"),
    },
    "a label for each position": {
        "model": lambda: nn.Sequential(nn.Linear(6, 12), nn.Unflatten(1, (3, 2, 2))),
        "data": {at: (x, y.view(-1, 1, 1).repeat(1, 2, 2)) for at, (x, y) in make_clients([13, 9, 9, 9, 2]).items()},
        "loss": nn.CrossEntropyLoss(ignore_index=1),
    },
    "summed cross-entropy": {"loss": nn.CrossEntropyLoss(reduction="sum")},
    "poison": {"attack": attack.LabelFlip(count=2)},
    "dealt": {"data": data.partition(make_clients([40])[0], data.Dealt(clients=4, batch_size=6))},
    "private": {"sampler": sample.All(), "privacy": privacy.Gaussian(clip=0.05, noise_multiplier=0, delta=1e-5)},
    "coupled loss": {"loss": lambda output, _: output.var(0).sum(), "data": make_clients([8, 6, 10, 6])},
}


@pytest.mark.parametrize("method", METHODS)
def test_methods_equal_sequential(method, device):
    trial = experiment(**{"data": make_clients(SIZES), "client": SGD} | METHODS[method])
    assert_equals_sequential(trial, device=device)


REFUSED = {
    **dict.fromkeys(
        ("DroppingRows", "LateSecondUse", "SparseEmbedding", "Branches", "SkipsAnIdleMask"),
        "wait for a tensor's values",
    ),
    **{f"Voting{kind}": "wait for a tensor's values" for kind in ("", "Normed", "Transposed", "Expanded")},
    "Counter": "sets the attribute 'calls'",
    "OldWeightNorm": "sets the attribute 'middle.weight'",
    "PythonRandom": "Python's or NumPy's generator",
    "StaleReference": "traced step gave another",
    "ParameterHook": "hooks",
    "BackwardHook": "hooks",
    "SharedMemory": "share memory",
}
QUICK = ("LSTM", "Transformer", "TiedEmbedding", "Counter", "Branches", "PythonRandom", "StaleReference")


@pytest.mark.parametrize(
    ("model", "shape"),
    [
        pytest.param(model, shape, marks=() if name(model) in QUICK else pytest.mark.soak)
        for model, shape, *_ in [*zoo.STACKABLE, *zoo.UNSTACKABLE]
    ],
    ids=name,
)
def test_a_model_equals_sequential_or_is_refused(model, shape, device, monkeypatch):
    """Every draw is the same constant in both engines."""
    trial = experiment(model=model, data=clients_for(shape, [11, 11, 8, 3]), client=SGD)
    constant = torch.tensor(0.3, device=device)
    if name(model) in REFUSED and (name(model), device) != ("SharedMemory", "cuda"):  # moving them parts them
        with pytest.raises(covey.SettingsError, match=REFUSED[name(model)]):
            trial.explain(engine="resident")
        return
    train = Sequential.train

    def with_constant_draws(*arguments):
        with FromUniforms(constant.expand):
            return train(*arguments)

    monkeypatch.setattr(program.Program.__call__, "__defaults__", (lambda _, __, shape: constant.expand(shape),))
    monkeypatch.setattr(Sequential, "train", with_constant_draws)
    assert_equals_sequential(trial, 1e-4, device)


def wide_convolutions(frozen=False):
    model = nn.Sequential(
        *(nn.Conv2d(1, 64, 1), nn.Conv2d(64, 128, 3, padding=1, bias=False), nn.GroupNorm(4, 128), nn.Tanh()),
        *(nn.Conv2d(128, 8, (3, 2), stride=2, groups=2), nn.ConvTranspose2d(8, 64, 2), nn.GroupNorm(2, 64)),
        *(nn.Conv2d(64, 3, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten()),
    )
    model[1].requires_grad_(not frozen)
    return model


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.out = nn.LSTM(6, 24, batch_first=True, bidirectional=True), nn.Linear(48, 3)

    def forward(self, x):
        return self.out(self.lstm(x)[0].mean(1))


@pytest.mark.parametrize(
    ("model", "shape", "rule", "kernel"),
    [
        (wide_convolutions, (1, 5, 6), METHODS["everything"]["client"], "_convolution_backward"),
        (lambda: wide_convolutions(frozen=True), (1, 5, 6), METHODS["scaffold"]["client"], "_convolution"),
        (Recurrent, (5, 6), SGD, "_join_products"),
        (models.MLP(hidden=[8]), (6,), SGD, "_mean_nll_backward"),
    ],
    ids=["convolutions", "frozen", "recurrent", "loss"],
)
def test_the_kernels_for_all_clients_equal_sequential(model, shape, rule, kernel, device, monkeypatch):
    sizes, rewrite = [], kernels.use_stacked_kernels

    def rewriting(graph):
        products = len(graph.find_nodes(op="call_function", target=torch.ops.aten.mm.default))
        stored, names = rewrite(graph), [getattr(node.target, "__name__", "") for node in graph.nodes]
        sizes.append(products - names.count("mm.default") if kernel == "_join_products" else names.count(kernel))
        return stored

    monkeypatch.setattr(program, "use_stacked_kernels", rewriting)
    assert_equals_sequential(experiment(model=model, data=make_clients([13, 6, 3], shape), client=rule), 1e-4, device)
    assert min(sizes) > 0


def test_wide_filters_are_stored_channels_last():
    trial = experiment(model=wide_convolutions, data=make_clients([4, 4], (1, 5, 6)))
    with mock.patch.object(stack, "_zeros", wraps=stack._zeros) as zeros:
        run(trial, engine="resident")
    stored = [call.args[1].name for call in zeros.call_args_list if call.args[3]]
    assert stored == ["1.weight", "4.weight", "5.weight", "7.weight"]


@pytest.mark.parametrize("draw", [lambda: torch.rand(()), np.random.rand, random.random], ids=["torch", "numpy", "own"])
def test_a_map_that_uses_the_global_generators_draws_what_it_would_alone(draw, device):
    source = data.from_clients(make_clients(SIZES)).map(lambda batch: (batch[0] + draw(), batch[1]))
    assert_equals_sequential(experiment(data=source, client=SGD), device=device)


def to_the_longest(batch):
    return batch[0][:, : 1 + int(batch[1].max())], batch[1]


NOT_FOR_AUTO = {
    "not SGD": {"client": SGD.replace(optimizer="adam")},
    "personal models": {"evaluation": covey.Evaluation(on="train", fine_tune=SGD)},
    "would be padding": {"data": make_clients([400] + [2] * 20), "client": SGD.replace(batch_size=400)},
    "202 recurrent steps": {"model": Recurrent, "data": make_clients([4, 4], (101, 6))},
    "differ in shape": {
        "model": zoo.Sequences,
        "data": data.from_clients(make_clients([40, 40, 3, 2, 2], (3, 6))).map(to_the_longest),
        "client": SGD.replace(batch_size=8),
    },
    "under privacy": {
        "model": lambda: nn.Sequential(nn.Dropout(), nn.Linear(6, 3)),
        "sampler": sample.All(),
        "privacy": privacy.Gaussian(clip=1, noise_multiplier=1, delta=1e-5),
    },
    "no two clients fit": {"model": models.MLP(hidden=[2000])},
}


@pytest.mark.parametrize("why", [None, *NOT_FOR_AUTO])
def test_auto_takes_it_on_a_gpu_or_says_why_not(why, device, monkeypatch):
    if device == "cpu":  # which stands for the GPU
        monkeypatch.setattr(prepared, "plan_engine", lambda *given: plan_engine(*given[:5], False, torch.device("cpu")))
    monkeypatch.setattr("covey.engine.resident.probe.total_memory", lambda _: 2**21 if "fit" in str(why) else 2**30)
    found = experiment(**NOT_FOR_AUTO.get(why, {})).explain()
    assert (found.engine == "resident") == (why is None)
    assert (why or "") in found.reason.partition("not resident, as")[2]


@pytest.mark.parametrize(
    ("changes", "why"),
    [
        ({"model": zoo.variant("Shuffles", lambda m, h: m.middle(h[:, torch.randperm(16)]))}, "no keyed form"),
        ({"model": normed, "client": SGD.replace(batch_size=8), "data": make_clients([2, 3, 4, 5, 8])}, "5 sizes"),
        ({"client": SGD.replace(optimizer="adam")}, "not SGD"),
    ],
    ids=["draw", "statistics", "adam"],
)
def test_it_says_why_it_refuses(changes, why):
    with pytest.raises(covey.SettingsError, match=why):
        experiment(**changes).explain(engine="resident")


def test_the_probe_refuses_a_trace_that_differs_from_the_module(monkeypatch):
    monkeypatch.setitem(program._DECOMPOSITIONS, torch.ops.aten.relu.default, lambda tensor: tensor.clamp(min=0.2))
    with pytest.raises(covey.SettingsError, match="traced step gave another"):
        experiment().explain(engine="resident")


@pytest.mark.parametrize("fault", ["padding counts", "rows shift"])
def test_the_comparison_fails_when_the_engine_is_broken_on_purpose(fault, monkeypatch):
    trial, whole, call = experiment(data=make_clients(SIZES), client=SGD), feed.fixed_steps, program.Program.__call__

    def counting_padding(self, stacked, shared, batch, lengths, seeds, *probing):
        return call(self, stacked, shared, batch, lengths if probing else lengths.clamp(min=4), seeds, *probing)

    def shifting(*arguments):
        return (step._replace(rows=step.rows.roll(1, 1)) for step in whole(*arguments))

    if fault == "padding counts":
        monkeypatch.setattr(program.Program, "__call__", counting_padding)
    else:
        monkeypatch.setattr("covey.engine.resident.engine.fixed_steps", shifting)
    with pytest.raises(AssertionError, match="not close"):
        assert_equals_sequential(trial)


@pytest.mark.falls_back
def test_a_loss_that_couples_examples_only_for_some_data_is_caught_in_its_step(device):
    clients = make_clients([13, 9, 6, 3])
    clients[3][1].fill_(2), clients[3][1][:1].fill_(7)

    def loss(output, target):
        return F.cross_entropy(output, target % 3) * (1 + (target == 7).any())

    done = assert_equals_sequential(experiment(data=clients, client=SGD, loss=loss), device=device)
    assert done.metrics["unstacked"] == 1


@pytest.mark.falls_back
def test_a_client_whose_rows_have_another_shape_is_trained_by_itself(device, warned):
    clients = make_clients([9, 8, 5], (4, 6)) | {3: make_clients([3], (7, 6))[0]}
    done = assert_equals_sequential(experiment(model=zoo.Sequences, data=clients, client=SGD), device=device)
    assert (done.metrics["unstacked"], "differ in shape" in warned()[0]) == (1, True)


@pytest.mark.parametrize("fault", ["nan", "label", "id"])
def test_a_faulty_client_is_named_and_leaves_the_others_alone(fault):
    """The dropout masks of a stack's other clients stay as they are."""
    clients = make_clients([9, 9, 5, 8, 3])
    clients = {at: ((x.abs() * 9).long() % 4 if fault == "id" else x, y) for at, (x, y) in clients.items()}

    def model():
        first = [nn.Embedding(4, 1), nn.Flatten()] if fault == "id" else []
        return nn.Sequential(*first, nn.Linear(6, 8), nn.Dropout(0.5), nn.Linear(8, 3))

    def trained(clients):
        return run(experiment(model=model, data=clients), 2, engine="resident", faults=covey.Faults(on_error="skip"))

    clients[2][fault == "label"][-1] = {"nan": math.nan, "label": 3, "id": 4}[fault]
    done, without = trained(clients), trained({at: clients[at] for at in clients if at != 2})
    assert_same_weights(done.model, without.model)
    assert (done.metrics.get("rejected_clients"), done.metrics.get("failed")) == (
        ([2], None) if fault == "nan" else (None, 1)
    )


def test_dropout_is_keyed_by_client_round_and_step_and_a_resume_repeats_it(tmp_path):
    class Masks(nn.Module):
        """Under a rate of 1, a client's update counts the steps in which dropout kept each unit."""

        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.zeros(4000))

        def forward(self, x):
            return F.dropout(self.weight.expand(len(x), -1), 0.25) * 0.75

    seen = []
    trial = experiment(
        model=Masks,
        data=make_clients([2, 2]),
        client=client.LocalSGD(lr=1, batch_size=1),
        loss=lambda output, _: output.sum(),
        aggregator=lambda matrix: seen.extend(matrix.round()) or matrix.mean(0),
    )
    whole = run(trial, 2, engine="resident")
    counts = torch.stack(seen[-4:])
    assert (torch.corrcoef(counts) - torch.eye(4)).abs().max() < 0.06
    assert stats.chisquare(counts.long().flatten().bincount(), [1000, 6000, 9000]).pvalue > 1e-3
    run(trial, 1, tmp_path, engine="resident")
    assert bits(run(trial, 2, tmp_path).model) == bits(whole.model)


@pytest.mark.soak
def test_workers_change_no_bit():
    trial = experiment(model=normed, data=make_clients([8, 8, 12, 4, 8]), client=SGD)
    assert len({bits(run(trial, 2, workers=n, engine="resident", block=2).model) for n in (1, 2)}) == 1


@given(st.integers(0, 2**63 - 1), st.integers(0, 2**50))
def test_the_draws_are_splitmix64s(seed, first):
    expected = []
    for index in range(first + 1, first + 4):
        word = (seed + index * 0x9E3779B97F4A7C15) % 2**64
        word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        word = (word ^ word >> 27) * 0x94D049BB133111EB % 2**64
        word ^= word >> 31
        expected += [(((half ^ 2**31) >> 9) + 0.5) / 2**23 for half in (word % 2**32, word >> 32)]
    assert keyed_uniforms(torch.tensor(seed), first, [5]).tolist() == expected[:5]


@pytest.mark.parametrize(
    "draw",
    [
        lambda: torch.randn(9999),
        lambda: torch.rand_like(torch.empty(9999)),
        lambda: torch.empty(9999).normal_(2, 3),
        lambda: torch.empty(9999).uniform_(-1, 4),
        lambda: torch.bernoulli(torch.full([9999], 0.2)),
        lambda: torch.native_dropout(torch.ones(9999), 0.2, True)[0],
    ],
)
def test_a_rewritten_draw_has_torchs_distribution(draw):
    with FromUniforms(lambda shape: keyed_uniforms(torch.tensor(1), 0, shape)):
        rewritten, again = draw(), draw()
    assert rewritten.equal(again)
    assert stats.ks_2samp(rewritten, draw()).pvalue > 1e-3


class Recording(TorchDispatchMode):
    """Stands for a CUDA graph: a replay runs the recorded kernels on the recorded memory and scalars, and no Python."""

    def __init__(self):
        super().__init__()
        self.kernels = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if func.overloadpacket is torch.ops.aten.nonzero or isinstance(result, bool | int | float):
            raise RuntimeError("operation not permitted when stream is capturing")
        self.kernels += [] if func.is_view else [(func, args, kwargs or {}, result)]
        return result

    def replay(self):
        for func, args, kwargs, recorded in self.kernels:
            for old, new in zip(tree_leaves(recorded), tree_leaves(func(*args, **kwargs)), strict=True):
                if old is not None and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


@pytest.mark.parametrize(
    ("fault", "why"), [(None, None), ("raises", "not permitted"), ("differs", "its replay gave other values")]
)
def test_replays_change_no_bit_and_a_failed_capture_is_counted(fault, why, monkeypatch, warned):
    rule = client.FedProx(lr=schedule.Exponential(base=0.1, decay=0.5), batch_size=4, mu=1, momentum=0.5)
    trial = experiment(
        model=lambda: nn.Sequential(nn.Linear(6, 8), nn.Dropout(0.2), nn.Linear(8, 3)),
        data=make_clients(range(1, 30)),
        sampler=sample.Uniform(cohort=8),
        client=rule,
    )
    eager, graphs = run(trial, 6, engine="resident"), []

    def capture(step):
        with Recording() as graph:
            step()
            assert fault != "raises" or torch.ones(()).item()
        graphs.append(graph)
        del graph.kernels[-1 if fault == "differs" else len(graph.kernels) :]
        return graph.replay

    monkeypatch.setattr(replay, "recorder", lambda device: capture)
    replayed = run(trial, 6, engine="resident")
    assert (bits(replayed.model), replayed.metrics["train_loss"]) == (bits(eager.model), eager.metrics["train_loss"])
    assert len(graphs) == (0 if fault == "raises" else 6)  # for 8, 6, 4, 3, 2 and 1 clients
    assert replayed.metrics.get("uncaptured") == (8 if fault else None)
    assert [why in warning for warning in warned()] == [True] * bool(fault)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the stand-in device cannot join CUDA")
@pytest.mark.soak
def test_a_round_reads_nothing_back_from_the_device_before_its_end():
    seen, stacked, few, many = json.loads(finish(ForkedPython(ROOT / "tests/waits_on_device.py"))[0])
    assert {name: (before, len(after)) for name, (before, after) in seen.items()} == dict.fromkeys(seen, ([], 3))
    assert len(stacked[0]) > 10
    # A private round waits more often, also when it redraws the noise's tail, but not for each client or step.
    assert max(len(before + after) for before, after in (few, many)) <= 14


def test_the_block_is_what_fits_a_quarter_of_the_device_and_a_resume_keeps_it(tmp_path, monkeypatch):
    trial = experiment(model=models.MLP(hidden=[2000]), data=make_clients([4] * 30))
    blocks = []
    for memory in (2**30, 2**24, 2**10):
        monkeypatch.setattr("covey.engine.resident.probe.total_memory", lambda device, memory=memory: memory)
        blocks.append(trial.explain(engine="resident"))
    assert [each.block for each in blocks] == [30, 8, 1]  # a client takes 5 x 80 kB, and 96 kB of activations
    assert ["stays on the device" in each.reason for each in blocks] == [True, True, False]
    monkeypatch.undo()
    whole = run(trial, 2, engine="resident", block=6)
    run(trial, 1, tmp_path, engine="resident", block=6)
    assert bits(run(trial, 2, tmp_path).model) == bits(whole.model)
