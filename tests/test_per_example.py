"""DP-SGD inside each client, against a plain loop over the examples and against Opacus."""

import copy
import json
import math
import shutil
import signal

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import stats
from support import assert_same_weights, bits, experiment, make_clients, mlp, normed, run
from torch import nn

import covey
from covey import aggregate, attack, client, data, privacy, sample
from covey.core import Key
from covey.core.kernels import extension
from covey.core.kernels.normal import box_muller
from covey.deploy.site.folder import SiteFolder
from covey.deploy.site.held_out import HeldOutRows
from covey.deploy.site.ledger import SiteLedger
from covey.deploy.site.policy import Policy
from covey.engine.per_example.gradients import ClippedGradients
from covey.experiment.preparation import prepare
from covey.privacy.noise import single_precision_normal
from covey.runtime.executor import InProcess

CLIP = 0.3
SILENT = privacy.PerExample(clip=CLIP, noise_multiplier=0, delta=1e-5)
NOISY = SILENT.replace(noise_multiplier=1.1)


def clipped_mean(model, inputs, targets, loss=F.cross_entropy):
    """Sets each parameter's gradient, one example at a time."""
    totals = [torch.zeros_like(parameter) for parameter in model.parameters()]
    for at in range(len(targets)):
        model.zero_grad()
        loss(model(inputs[at : at + 1]), targets[at : at + 1]).backward()
        if nn.utils.clip_grad_norm_(model.parameters(), CLIP).isfinite():
            totals = [
                total + (0 if p.grad is None else p.grad) for total, p in zip(totals, model.parameters(), strict=True)
            ]
    for parameter, total in zip(model.parameters(), totals, strict=True):
        parameter.grad = total / len(targets)


def naive(trial, examples, steps=2, optimizer=lambda parameters: torch.optim.SGD(parameters, 0.5), **options):
    model = trial.initial_model()
    optimizer = optimizer(model.parameters())
    for _ in range(steps):
        clipped_mean(model, *examples, **options)
        optimizer.step()
    return model


def whole_batches(examples, **changes):
    """One client whose batch is all of its examples, so that nothing is left to chance."""
    rule = client.LocalSGD(lr=0.5, batch_size=99, steps=2)
    return experiment(**{"data": {0: examples}, "client": rule, "privacy": SILENT} | changes)


class Text(nn.Module):
    def __init__(self, middle, width=12):
        super().__init__()
        self.embedding, self.middle, self.out = nn.Embedding(9, width, padding_idx=0), middle, nn.Linear(width, 3)

    def forward(self, ids):
        hidden = self.middle(self.embedding(ids))
        return self.out((hidden[0] if isinstance(hidden, tuple) else hidden).mean(1))


class Reused(nn.Module):
    def __init__(self):
        super().__init__()
        self.twice, self.raw, self.idle = nn.Linear(6, 6), nn.Linear(6, 3), nn.Linear(2, 2)

    def forward(self, x):
        x = self.twice(self.twice(x).tanh())
        return self.raw(x) + x @ self.raw.weight.T


class Centring(nn.Linear):
    def forward(self, x):
        return super().forward(x - 0.5 * x.mean(0))


def convolutional():
    return nn.Sequential(
        nn.Conv2d(1, 4, 3), nn.GroupNorm(2, 4), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(16, 3)
    )


def ids(length):
    return torch.randint(9, (7, length), generator=torch.Generator().manual_seed(0)), make_clients([7])[0][1]


ROWS, IMAGES = make_clients([7])[0], make_clients([7], (1, 6, 6))[0]
MODELS = {
    "dense": (mlp, ROWS, "for 2 tensors"),
    "convolutional": (convolutional, IMAGES, "for 1 tensors"),
    "short texts": (lambda: Text(nn.Sequential(nn.Linear(12, 12), nn.LayerNorm(12))), ids(3), "for 2 tensors"),
    "long texts": (lambda: Text(nn.Linear(12, 12)), ids(9), "for 2 tensors"),
    "attention": (
        lambda: Text(nn.TransformerEncoderLayer(12, 2, 16, 0, batch_first=True)),
        ids(4),
        "a batch at a time",
    ),
    "recurrent": (lambda: Text(nn.LSTM(12, 12, batch_first=True)), ids(4), "one example at a time"),
    "reused and idle": (Reused, ROWS, "for 2 tensors"),
    "one that mixes rows": (lambda: Centring(6, 3), ROWS, "for 1 tensors"),
    "double": (lambda: mlp().double(), (ROWS[0].double(), ROWS[1]), "for 2 tensors"),
}


@pytest.mark.parametrize("name", MODELS)
def test_each_examples_gradient_is_clipped_by_itself(name, monkeypatch):
    model, examples, manner = MODELS[name]
    trial = whole_batches(examples, model=model)
    assert manner in trial.explain().reason
    steps = trial.iterate(1, resources=covey.Resources(workers=1), progress=False)
    calls, add_one = [], ClippedGradients.add_one
    monkeypatch.setattr(ClippedGradients, "add_one", lambda *given: calls.append(add_one(*given)))
    [done] = steps
    assert len(calls) <= 2 or name == "recurrent"  # which the probe makes
    assert_same_weights(done.model, naive(trial, examples))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ["dense", "convolutional", "short texts"])
def test_the_clipped_gradients_are_opacuss(name):
    opacus = pytest.importorskip("opacus")
    model, (inputs, targets), _ = MODELS[name]
    inputs = inputs if inputs.is_floating_point() else inputs.clamp(min=1)  # Opacus also trains the padding's row
    trial = whole_batches((inputs, targets), model=model)
    wrapped = opacus.GradSampleModule(plain := trial.initial_model())
    optimizer = opacus.optimizers.DPOptimizer(
        torch.optim.SGD(plain.parameters(), 0.5), noise_multiplier=0, max_grad_norm=CLIP, expected_batch_size=7
    )
    for _ in range(2):
        optimizer.zero_grad()
        F.cross_entropy(wrapped(inputs), targets).backward()
        optimizer.step()
    assert_same_weights(run(trial).model, plain)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_each_clients_epsilon_is_opacuss():
    opacus = pytest.importorskip("opacus")
    clients = make_clients([50, 130])
    done = run(experiment(data=clients, client=client.LocalSGD(lr=0.1, batch_size=16, epochs=2), privacy=NOISY), 3)
    for name, examples in clients.items():
        engine, model = opacus.PrivacyEngine(), mlp()
        model, optimizer, loader = engine.make_private(
            module=model,
            optimizer=torch.optim.SGD(model.parameters(), 0.1),
            data_loader=torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*examples), 16),
            noise_multiplier=1.1,
            max_grad_norm=CLIP,
        )
        for inputs, targets in (batch for _ in range(3 * 2) for batch in loader):
            optimizer.zero_grad()
            F.cross_entropy(model(inputs), targets).backward()
            optimizer.step()
        # Opacus reports the upper end of an interval of 0.01 to either side.
        assert done.metrics["epsilon_by_client"][str(name)] == pytest.approx(engine.get_epsilon(1e-5) - 0.01, abs=0.005)
    assert done.metrics["epsilon"] == done.metrics["epsilon_by_client"]["0"]


WEIGHTS = torch.tensor([0.01, 0.02, 3.0])
LOSSES = {
    "class weights": (nn.CrossEntropyLoss(WEIGHTS), lambda out, y: WEIGHTS[y].sum() * F.cross_entropy(out, y), 1),
    "a sum": (nn.CrossEntropyLoss(reduction="sum"), F.cross_entropy, 7),
    "squares": (lambda out, y: (out[:, 0] - y).square().mean() / 99,) * 2 + (1,),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_means_what_it_does_without_privacy(name):
    loss, alone, scale = LOSSES[name]
    trial = whole_batches(ROWS, loss=loss)
    expected = naive(trial, ROWS, optimizer=lambda parameters: torch.optim.SGD(parameters, 0.5 * scale), loss=alone)
    assert_same_weights(run(trial).model, expected)


def test_an_example_that_is_not_finite_or_is_ignored_adds_nothing():
    inputs, targets = copy.deepcopy(make_clients([40])[0])
    inputs[-1], inputs[-2, 0], targets[3] = math.nan, 1e30, -100
    trial = whole_batches((inputs, targets))
    done = run(trial)
    assert done.metrics["rejected"] == 0
    assert (done.model[0].weight - naive(trial, (inputs, targets))[0].weight).abs().max() < 0.01


@pytest.mark.parametrize("where", ["map", "loss"])
def test_an_example_that_raises_adds_nothing_and_is_named_only_at_home(where, warned):
    def checked(values, targets):
        assert not (is_armed and (targets == 2).any()), "a bad row"
        return values, targets

    kept, is_armed = ROWS[1] != 2, False
    changes = {"data": data.from_clients({0: ROWS}).map(lambda batch: checked(*batch))}
    trial = whole_batches(
        ROWS, **changes if where == "map" else {"loss": lambda *pair: F.cross_entropy(*checked(*pair))}
    )

    class Arming(InProcess):
        def map(self, shared, tasks):
            nonlocal is_armed
            is_armed = True
            return super().map(shared, tasks)

    done, rate = run(trial, executor=Arming()), 0.5 * float(kept.float().mean())
    is_armed = False
    expected = naive(
        trial, (ROWS[0][kept], ROWS[1][kept]), optimizer=lambda parameters: torch.optim.SGD(parameters, rate)
    )
    assert_same_weights(done.model, expected)
    assert done.metrics["client_failed_examples"] == 2 * (~kept).sum() > 0
    assert "AssertionError: a bad row" in warned()[0]


def test_what_a_forward_pass_writes_into_a_parameter_is_undone():
    class Remembering(nn.Linear):
        def forward(self, x):
            if x.max() > 50:
                self.bias.data[0] += x.max()
            return super().forward(x)

    inputs = torch.cat([make_clients([60])[0][0], torch.full((1, 6), 77.0)])
    trial = whole_batches((inputs, torch.zeros(61, dtype=torch.long)), model=lambda: Remembering(6, 3))
    assert (run(trial).model.bias - trial.initial_model().bias).norm() <= 2 * 0.5 * CLIP


def test_a_map_cannot_carry_one_example_into_anothers_gradient():
    mixed = data.from_clients({0: ROWS}).map(lambda batch: (batch[0] + batch[0].mean(0), batch[1]))
    trial = whole_batches(ROWS, data=mixed)
    assert_same_weights(run(trial).model, naive(trial, (2 * ROWS[0], ROWS[1])))


def test_any_optimiser_steps_on_the_private_gradient():
    trial = whole_batches(ROWS, client=client.LocalSGD(lr=0.01, batch_size=9, steps=3, optimizer="adam"))
    assert_same_weights(
        run(trial).model, naive(trial, ROWS, 3, lambda parameters: torch.optim.Adam(parameters, 0.01)), 1e-4
    )


def test_batches_are_poisson_samples_and_each_step_has_its_own_noise():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.by_row, self.idle = nn.Linear(100, 1, bias=False), nn.Parameter(torch.zeros(4000))

        def forward(self, x):
            return self.by_row(x)

    seen = []

    def train(model, batches, context):
        for inputs, targets in batches:
            model.zero_grad()
            context.loss(context.forward(model, inputs), targets).backward()
            seen.append((model.by_row.weight.grad[0], model.idle.grad))

    examples, rule = (torch.eye(100), torch.zeros(100)), client.Custom(function=train, batch_size=22, steps=300)
    faint = NOISY.replace(noise_multiplier=0.01)
    run(experiment(model=Counting, data={0: examples}, client=rule, loss=lambda out, _: out.mean(), privacy=faint))
    rows, noise = (torch.stack(column) * 20 / CLIP for column in zip(*seen[-300:], strict=True))
    assert set(rows.round().unique().tolist()) == {0, 1}
    assert stats.binomtest(int(rows.round().sum()), rows.numel(), 0.2).pvalue > 1e-6
    assert rows.round().sum(1).var() == pytest.approx(100 * 0.2 * 0.8, rel=0.45)
    assert noise.std() == pytest.approx(0.01, rel=0.01)
    assert (noise.corrcoef() - torch.eye(300)).abs().max() < 0.12


@pytest.mark.parametrize("is_compiled", [True, False])
def test_the_transform_of_random_words_is_box_and_mullers_in_float64(is_compiled, monkeypatch):
    monkeypatch.setattr(extension, "compiled", extension.compiled if is_compiled else None)
    words = np.random.default_rng(0).integers(2**32, size=(3, 50_001), dtype=np.uint32)
    words[:2, :64] >>= np.arange(64, dtype=np.uint32) // 2  # into the tail
    words[:, 64], words[2, 65:73] = 0, np.arange(8) * 2**29
    first, second = torch.empty(2, 50_001)
    box_muller(words, first, second, 3.0)
    uniforms = ((words[0] >> 1) + ((words[1] >> 1) + 0.5) / 2**31) / 2**31
    expected = 3 * np.sqrt(-2 * np.log(uniforms)) * np.exp(2j * np.pi * words[2] / 2**32)
    np.testing.assert_allclose((first + 1j * second)[uniforms < 0.99], expected[uniforms < 0.99], rtol=1e-5)
    assert first[64] == pytest.approx(3 * math.sqrt(126 * math.log(2)))


def test_the_quick_noise_is_normal_into_its_tails_and_follows_its_key():
    noise = single_precision_normal(2_000_001, Key(1))
    assert stats.kstest(noise.numpy(), "norm").pvalue > 0.01
    assert stats.binomtest(int((noise.abs() > 4).sum()), len(noise), 2 * stats.norm.sf(4)).pvalue > 0.01
    assert abs(np.corrcoef(noise[:1_000_000].square(), noise[1_000_001:].square())[0, 1]) < 0.004
    assert noise.equal(single_precision_normal(len(noise), Key(1)))
    assert (noise[:99] != single_precision_normal(99, Key(2))).all()


def test_each_client_gets_the_noise_for_its_own_rounds_and_the_run_ends_at_the_budget(tmp_path, warned):
    budget = privacy.PerExample(clip=1, epsilon=2, delta=1e-4, rounds=4)
    trial = experiment(data=make_clients([8, 30, 0, 12, 8]), sampler=sample.Cyclic(cohort=3), privacy=budget)
    done = run(trial, 9, tmp_path)
    assert (done.round, "past the budget" in warned()[-1]) == (4, True)
    assert done.metrics["epsilon_by_client"] == pytest.approx({"0": 2, "1": 2, "2": 0, "3": 2, "4": 2}, abs=0.01)
    assert done.metrics["epsilon"] <= 2
    for later in (trial, trial.replace(privacy=privacy.Gaussian(clip=1, epsilon=9, delta=1e-4), sampler=sample.All())):
        with pytest.raises(covey.SettingsError, match="cannot add that up"):
            run(later.replace(weights=tmp_path))


def test_one_key_gives_the_same_bits_with_any_workers_and_after_a_resume(tmp_path):
    trial = experiment(
        model=lambda: nn.Sequential(nn.Dropout(0.2), mlp()), privacy=NOISY, client=client.Scaffold(lr=0.1, batch_size=3)
    )
    whole = run(trial, 3, tmp_path / "whole")
    (tmp_path / "parts").mkdir()
    shutil.copy(tmp_path / "whole/privacy.key", tmp_path / "parts")
    run(trial, 1, tmp_path / "parts", workers=2)
    assert bits(run(trial, 3, tmp_path / "parts").model) == bits(whole.model) != bits(run(trial, 3).model)


def test_a_replayed_round_with_other_updates_is_not_released(tmp_path):
    trial = experiment(
        privacy=NOISY, loss=lambda out, y: F.cross_entropy(out + out.roll(1, 1) * (tmp_path / "changed").exists(), y)
    )
    run(trial, 1, out := tmp_path / "run")
    run(trial, 2, out)
    next(out.glob("checkpoints/round-000002*")).unlink()
    steps = trial.iterate(
        2, out, resources=covey.Resources(workers=1), progress=False, executor=Changing(tmp_path / "changed")
    )
    with pytest.raises(covey.RunError, match="same noise cannot hide both"):
        next(steps)


class Changing(InProcess):
    def __init__(self, flag):
        self._flag = flag

    def map(self, shared, tasks):
        self._flag.touch()
        return super().map(shared, tasks)


def peeking(model, batches, context):
    for inputs, targets in batches:
        context.loss(model(inputs), targets).backward()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": normed}, "Use GroupNorm"),
        ({"model": lambda: nn.Sequential(nn.BatchNorm1d(6, track_running_stats=False), mlp())}, "BatchNorm mixes"),
        ({"client": peeking}, "gets no data, only gradients"),
        ({"client": client.LocalSGD(lr=0.1, optimizer="lbfgs")}, "without L-BFGS"),
        (
            {"model": lambda: nn.Sequential(nn.Embedding(9, 2, max_norm=99), nn.Flatten()), "data": {0: ids(3)}},
            "changes the model's",
        ),
        ({"client": client.Ditto(lr=0.1, mu=1)}, "personal model without noise"),
        ({"aggregator": aggregate.Mean(weighting="tokens")}, "count of tokens"),
        ({"aggregator": aggregate.Zeno(discard=1)}, "without noise"),
    ],
)
def test_what_would_pass_the_noise_by_is_refused_before_round_one(changes, message):
    with pytest.raises(covey.SettingsError, match=message):
        experiment(privacy=NOISY, **changes).initial_model()


def test_it_combines_with_a_robust_rule_and_a_poisoned_client():
    trial = whole_batches(ROWS, attack=attack.LabelFlip(count=1), aggregator=aggregate.Median())
    assert_same_weights(run(trial).model, naive(trial, (ROWS[0], 2 - ROWS[1])))


SITES = {"privacy": {"kind": "per-example", "clip": 1, "epsilon": 5, "delta": 1e-4}}


@pytest.mark.parametrize("aggregator", ["mean", "secure-mean"])
def test_sites_keep_their_own_ledgers_and_give_the_simulations_bits(aggregator, federation):
    trial = federation(**SITES, aggregator={"kind": aggregator}, sampler={"kind": "cyclic", "cohort": 2})
    for folder in ("simulated", *(f"site-{site}" for site in trial.sites)):
        (trial.folder / folder).mkdir()
        (trial.folder / folder / "privacy.key").touch(0o600)
        (trial.folder / folder / "privacy.key").write_text("5" * 64)
    others = [trial.serve(), trial.join(1), trial.join(2)]
    trial.join(0, fate=("deploy.site.ledger:SiteLedger.release", "after", 1)).ends(-signal.SIGKILL)
    for party in (trial.join(0), *others):
        party.ends()
    model, history = trial.simulated()
    assert trial.model == model
    assert [line["epsilon_by_client"] for line in trial.history] == [line["epsilon_by_client"] for line in history]
    assert (trial.history[-1]["train_loss"], "test_loss" in trial.history[-1]) == (None, False)
    for site in trial.sites:
        ledger = json.loads((trial.folder / f"site-{site}/privacy.json").read_text())
        assert (ledger["epsilon"], ledger["rounds"]) == (history[-1]["epsilon_by_client"][str(site)], 2)


def test_a_site_keeps_to_its_ledger_whatever_the_aggregator_asks(tmp_path):
    job = prepare(experiment(privacy=NOISY)).job
    (folder := SiteFolder(tmp_path)).path.joinpath("site.json").write_text('{"format_version": 3, "run": "0"}')
    policy = Policy(max_epsilon=privacy.epsilon(noise_multiplier=1.1, rate=1 / 3, rounds=2 * 3, delta=1e-5))

    def ledger(round, site=2):
        return SiteLedger(job, site, folder, policy, round, 0)

    assert [ledger(5).release(digest) for digest in "aab"] == [True, True, False]
    assert ledger(5).grant.key != ledger(2).grant.key
    assert ledger(2).release("b")
    with pytest.raises(covey.SettingsError, match=r"Round 9 would take this site's epsilon to .* past its limit"):
        ledger(9)
    with pytest.raises(covey.DataError, match="for examples=12, not 9"):
        ledger(5, site=1)
    parent, folder = folder, SiteFolder(tmp_path / "further")
    folder.path.mkdir()
    folder.enter("1" * 32, overwrite=False, parent=parent, held_out=HeldOutRows(None, 0), about={})
    with pytest.raises(covey.SettingsError, match="past its limit"):
        ledger(9)
    (folder.path / "privacy.ledger").write_text("")
    with pytest.raises(covey.StorageError, match="lacks some"):
        ledger(9)


def test_fltrust_trains_on_its_public_data_without_noise():
    """Its step has the norm of the server's update, so with one client it does not depend on that client's noise."""
    settings = {"data": make_clients([40]), "validation": make_clients([40])[0]}
    mechanism = privacy.PerExample(clip=1.0, noise_multiplier=0.01, delta=1e-5, public="validation")

    def step_length(mechanism):
        trial = experiment(**settings, aggregator=aggregate.FLTrust(trusted="validation"), privacy=mechanism)
        models = trial.initial_model(), run(trial).model
        return torch.dist(*(nn.utils.parameters_to_vector(model.parameters()) for model in models)).item()

    assert step_length(mechanism) == pytest.approx(step_length(None), rel=1e-4) != 0
