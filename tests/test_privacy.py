import json
import math
import os
import shutil
from contextlib import nullcontext

import dp_accounting
import pytest
import torch
import zoo
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from scipy import optimize, stats
from support import ROOT, bits, experiment, make_clients, normed, run
from torch import nn
from torch.nn.utils import parameters_to_vector

import covey
from covey import aggregate, attack, client, compress, data, optim, privacy, sample
from covey.core import DELTA, Key
from covey.core.privacy import is_sample_secret
from covey.experiment.preparation import prepare
from covey.privacy import chacha
from covey.privacy.accounting import Accountant
from covey.privacy.noise import standard_normal

NOISY = privacy.Gaussian(clip=0.5, noise_multiplier=1.0, delta=1e-5)
KEY = "0123456789abcdef" * 4


def private(**changes):
    return experiment(
        **{"data": make_clients([5, 9, 12, 7] * 3), "sampler": sample.Poisson(rate=0.5), "privacy": NOISY} | changes
    )


def keyed(folder):
    folder.mkdir(exist_ok=True)
    (folder / "privacy.key").touch(0o600)
    (folder / "privacy.key").write_text(KEY)
    return folder


def step_of(trial, out=None, **options):
    before, after = (
        parameters_to_vector(own.parameters()) for own in (trial.initial_model(), run(trial, 1, out, **options).model)
    )
    return (before - after).detach()


def still(model, batches, context):
    pass


def wide():
    return nn.Linear(6, 3000)


def pushing(model, batches, context):
    """The update is the client's id plus one, in its first value."""
    next(model.parameters()).data.view(-1)[0] -= context.client + 1


def test_epsilon_is_the_closed_form_when_all_take_part():
    def delta(epsilon, mu=100**0.5 / 5):  # Balle and Wang, 2018
        return stats.norm.cdf(mu / 2 - epsilon / mu) - math.exp(epsilon) * stats.norm.cdf(-mu / 2 - epsilon / mu)

    exact = optimize.brentq(lambda epsilon: delta(epsilon) - 1e-5, 0, 50)
    assert exact <= privacy.epsilon(noise_multiplier=5, rate=1, rounds=100, delta=1e-5) <= exact * 1.001


def test_epsilon_is_the_librarys_in_one_call_and_does_not_depend_on_the_way():
    event = dp_accounting.PoissonSampledDpEvent(0.02, dp_accounting.GaussianDpEvent(1.5))
    expected = dp_accounting.pld.PLDAccountant().compose(event, 45).get_epsilon(1e-6)
    accountant = Accountant(rate=0.02, noise_multiplier=1.5, delta=1e-6)
    spent = [accountant.epsilon(rounds) for rounds in range(46)]
    assert spent == sorted(set(spent))
    assert spent[45] == privacy.epsilon(noise_multiplier=1.5, rate=0.02, rounds=45, delta=1e-6)
    assert spent[45] == pytest.approx(expected, rel=1e-3)
    assert len(accountant._composed) < 12


def test_the_example_file_reports_its_epsilon(covey_cli):
    status, output, _ = covey_cli("explain", ROOT / "examples/private.toml", "--set", "data.source=digits")
    assert (status, "noise multiplier 1; epsilon 7.05 at delta 1e-05 after 100 rounds" in output) == (0, True)


def test_a_target_epsilon_is_met_closely_and_ends_the_run(tmp_path, warned):
    trial = private(privacy=privacy.Gaussian(clip=0.5, epsilon=4, delta=1e-5), test=make_clients([9])[0])
    assert 3.98 < run(trial, 7, tmp_path).metrics["epsilon"] <= 4
    assert run(trial, 20, tmp_path).round == 7
    assert "past the budget of 4" in warned()[-1]
    planned = trial.replace(privacy=trial.privacy.replace(rounds=7))
    *_, last = planned.iterate(20, resources=covey.Resources(workers=1), progress=False)
    assert (last.round, "test_loss" in last.metrics) == (7, True)


def test_a_budget_that_pays_for_no_round_is_refused():
    with pytest.raises(covey.SettingsError, match="Even round 1 would take epsilon"):
        run(private(privacy=NOISY.replace(epsilon=0.1)))


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.binary(min_size=32, max_size=32), st.integers(1, 9))
def test_the_key_stream_is_that_of_another_librarys_chacha20(device, secret, blocks):
    expected = Cipher(algorithms.ChaCha20(secret, bytes(16)), None).encryptor().update(bytes(64 * blocks))
    assert chacha.key_stream(secret, blocks, torch.device(device)).cpu().numpy().tobytes() == expected


@pytest.mark.parametrize("device", [None, torch.device("cpu")], ids=["shake", "chacha"])
def test_the_stream_is_standard_normal_and_uses_all_of_its_key(device):
    noise = standard_normal(200_000, Key(2**200), device)
    assert stats.kstest(noise, "norm").pvalue > 0.01
    assert abs(torch.corrcoef(torch.stack([noise[: 2**16], noise[2**16 : 2**17]]))[0, 1]) < 0.02
    assert stats.kstest(stats.norm.sf(noise[noise.abs() > 3.7].abs()) / stats.norm.sf(3.7), "uniform").pvalue > 0.01
    assert not noise[:5].equal(standard_normal(5, Key(2**201), device))
    assert str(2**200) not in repr(Key(2**200))


@pytest.mark.parametrize("rate", [0.5, 1e-9], ids=["some clients", "no client"])
def test_the_noise_in_the_model_has_the_stated_deviation_over_the_expected_cohort(rate, tmp_path):
    trial = private(
        model=wide, client=still, sampler=sample.Poisson(rate=rate), privacy=NOISY.replace(noise_multiplier=3)
    )
    noise = step_of(trial, keyed(tmp_path)).double() / (3 * 0.5 / (12 * rate))
    assert (noise.mean().item(), noise.std().item()) == pytest.approx((0, 1), abs=0.02)


@pytest.mark.parametrize("block", [1, 4])
def test_updates_are_clipped_weigh_the_same_and_are_divided_by_the_expected_cohort(block, tmp_path):
    present = []
    trial = private(
        client=lambda model, batches, context: present.append(context.client) or pushing(model, batches, context),
        privacy=NOISY.replace(clip=4, noise_multiplier=0),
        sampler=sample.Poisson(rate=0.6),
    )
    found = step_of(trial, keyed(tmp_path), block=block)[0].item()
    assert found == pytest.approx(sum(min(at + 1, 4) for at in present) / 7.2)
    assert covey.History(tmp_path / "metrics.jsonl")[0]["epsilon"] is None


@given(size=st.integers(1, 200_000), scale=st.floats(-6, 15), seed=st.integers(0, 9))
def test_a_clipped_update_never_exceeds_the_bound(size, scale, seed):
    vector = torch.randn(size, generator=torch.Generator().manual_seed(seed)) * 10**scale
    norm = NOISY.bounded({DELTA: vector}, {})[DELTA].double().norm()
    assert min(0.5, vector.double().norm()) * (1 - 1e-6) <= norm <= 0.5


@pytest.mark.parametrize(
    "more",
    [
        {"compressor": compress.Sign()},
        {"compressor": compress.RandomK(k=3)},
        {"compressor": compress.TopK(k=3, error_feedback=True)},
        {"attack": attack.Custom(function=lambda honest: honest[0] * 0 + 1e6, count=1)},
    ],
    ids=["sign", "random-k", "error feedback", "attack"],
)
def test_neither_a_codec_nor_an_attacker_gets_past_the_bound(more):
    trial = private(
        data=make_clients([9]), sampler=sample.All(), privacy=NOISY.replace(clip=0.01, noise_multiplier=0), **more
    )
    models = [
        trial.initial_model(),
        *(own.model for own in trial.iterate(4, resources=covey.Resources(workers=1), progress=False)),
    ]
    moves = torch.stack([parameters_to_vector(own.parameters()) for own in models]).diff(dim=0).norm(dim=1)
    assert 0.001 < moves.max() <= 0.01 * 1.0001


def test_under_fetchsgd_the_noise_is_that_of_the_models_space(tmp_path):
    """In a narrow sketch each cell sums many values' noise. Noise drawn in the sketch would have deviation 1."""
    seen = []

    class Watched(compress.FetchSGD):
        def recover(self, aggregate, state, context):
            seen.append(aggregate)
            return super().recover(aggregate, state, context)

    run(private(model=wide, client=still, compressor=Watched(k=5, columns=1000)), 1, keyed(tmp_path))
    assert (seen[0] / (0.5 / 6)).std().item() == pytest.approx(21**0.5, rel=0.1)


@pytest.mark.parametrize(
    "more", [{"server": optim.Adam(lr=0.03)}, {"compressor": compress.FetchSGD(k=40, columns=400, rows=3, momentum=0)}]
)
def test_it_learns_with(more, tmp_path):
    digits = data.partition(data.digits(), data.IID(clients=200))
    trial = private(
        model=covey.models.MLP(hidden=()), data=digits, test=data.digits("test"), client=client.LocalSGD(lr=1), **more
    )
    assert run(trial, 12, keyed(tmp_path)).metrics["test_accuracy"] > 0.7


def test_frozen_tensors_get_no_noise_and_tied_ones_get_it_once(tmp_path):
    def tied():
        model = nn.Sequential(nn.Linear(6, 100), nn.BatchNorm1d(100), nn.Linear(100, 100), nn.Linear(100, 100))
        model[3].weight = model[2].weight
        return model

    trial = private(model=tied, client=still, frozen=["0", "1.running_*"], local="1.num_batches_tracked")
    before, after = trial.initial_model(), run(trial, 1, keyed(tmp_path)).model
    assert (bits(after[0]), after[1].running_var.tolist()) == (bits(before[0]), [1] * 100)
    assert after[3].weight is after[2].weight
    assert (after[2].weight - before[2].weight).std().item() == pytest.approx(0.5 / 6, rel=0.03)


def test_adaptive_clipping_finds_the_quantile_and_pays_for_its_count(tmp_path):
    part = privacy.AdaptiveGaussian(noise_multiplier=0.1, delta=1e-5, clip=1, quantile=0.75, lr=0.5)
    trial = private(data=make_clients([1] * 40), client=pushing, sampler=sample.All(), privacy=part)
    history = run(trial, 50, keyed(tmp_path)).history
    assert (history[0]["clip"], history[-1]["clip"]) == (1, pytest.approx(30.5, rel=0.1))
    state = part.init(torch.zeros(1))
    for cohort in (1, 40, 4000):
        deviations = part.deviations(state, 1.3, cohort)
        assert (1 / deviations[DELTA]) ** 2 + (0.5 / deviations["fits"]) ** 2 == pytest.approx(1.3**-2)
    with pytest.raises(covey.SettingsError, match="the count alone"):
        run(trial.replace(privacy=part.replace(count_noise=0.05)))


def test_the_key_and_not_the_seed_fixes_the_sample_and_the_noise(tmp_path):
    first, second = (run(private(), 12, tmp_path / name) for name in "ab")
    assert [own["clients"] for own in first.history] != [own["clients"] for own in second.history]
    assert (tmp_path / "a/privacy.key").stat().st_mode & 0o777 == 0o600
    secret = (tmp_path / "a/privacy.key").read_bytes().strip()
    assert [path.name for path in (tmp_path / "a").rglob("*.*") if secret in path.read_bytes()] == ["privacy.key"]
    (tmp_path / "c").mkdir()
    shutil.copy(tmp_path / "a/privacy.key", tmp_path / "c")
    run(private(), 5, tmp_path / "c")
    resumed = run(private(), 12, tmp_path / "c")
    assert bits(resumed.model) == bits(first.model)
    assert [own["epsilon"] for own in resumed.history] == [own["epsilon"] for own in first.history]
    run(private(), 1, tmp_path / "c", overwrite=True)
    assert (tmp_path / "c/privacy.key").read_bytes().strip() != secret


@pytest.mark.parametrize("lost", [1, 2], ids=["the last checkpoint", "all checkpoints"])
def test_a_round_that_is_played_again_on_another_sum_gets_new_noise_and_is_paid_for(
    lost, tmp_path, warned, monkeypatch
):
    def changing(model, batches, context):
        model.bias.data[0] += float(os.environ.get("PUSH", 1)) / 10 * (context.round == 2)

    def replayed():
        for path in [*sorted((tmp_path / "checkpoints").iterdir())[-lost:], tmp_path / "model.safetensors"]:
            path.unlink()
        return run(trial, 2, tmp_path, checkpoint_seconds=0)

    trial = private(model=wide, client=changing, sampler=sample.All())
    first = run(trial, 2, tmp_path, checkpoint_seconds=0)
    once = first.metrics["epsilon"]
    same = replayed()
    assert (bits(same.model), same.metrics["epsilon"], warned()) == (bits(first.model), once, [])
    monkeypatch.setenv("PUSH", "2")
    other = replayed()
    assert (other.model.weight - first.model.weight).std().item() == pytest.approx(2**0.5 * 0.5 / 12, rel=0.03)
    three = privacy.epsilon(noise_multiplier=1, rate=1, rounds=3, delta=1e-5)
    assert other.metrics["epsilon"] == pytest.approx(three, rel=1e-4)
    assert "Epsilon counts both" in warned()[0]
    assert run(trial, 3, tmp_path).metrics["epsilon"] > three + 1


@pytest.mark.parametrize(
    "damage",
    [lambda key: key.unlink(), lambda key: key.write_text("0"), lambda key: key.with_suffix(".ledger").unlink()],
    ids=["lost", "cut", "no ledger"],
)
def test_a_run_does_not_go_on_without_its_key(damage, tmp_path):
    run(private(), 1, tmp_path)
    damage(tmp_path / "privacy.key")
    with pytest.raises(covey.StorageError, match=r"privacy\.(key|ledger).*Restore"):
        run(private(), 2, tmp_path)
    assert json.loads((tmp_path / "experiment.json").read_text())["noise_multiplier"] == 1


def test_a_rejected_round_still_adds_noise(warned):
    trial = private(client=lambda model, *_: {"first": model[0].bias.data.fill_(math.nan)[0]}, sampler=sample.All())
    first = next(trial.iterate(2, resources=covey.Resources(workers=1)))
    assert 0 < (first.model[0].weight - trial.initial_model()[0].weight).abs().max() < 1
    assert "only noise was added" in warned()[-1]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"sampler": sample.Uniform(cohort=3)}, "Poisson sampler, with rate=0.25"),
        ({"sampler": sample.Passes(cohort=3)}, "under Passes they do not"),
        ({"aggregator": aggregate.Median()}, "under Median one client can move"),
        ({"aggregator": aggregate.Mean(before=aggregate.NNM(f=1))}, "plain mean"),
        ({"aggregator": aggregate.Mean(weighting="examples")}, "Weighted by its examples"),
        ({"model": normed}, r"'1.running_mean'.*without noise.*'\*.running_mean'"),
        ({"data": data.partition(make_clients([40])[0], data.Dealt(clients=4, batch_size=2))}, "fixed partition"),
    ],
)
def test_what_would_void_the_guarantee_is_refused(changes, message):
    with pytest.raises(covey.SettingsError, match=message):
        run(private(**changes))


class Noisy(nn.Module):
    """Draws in several ways, also with time first."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(6, 16), nn.Linear(8, 3)
        self.attention = nn.TransformerEncoderLayer(8, 2, 8, dropout=0.3)

    def forward(self, x):
        hidden = nn.functional.dropout(self.first(x), 0.5) + torch.randn(len(x), 16)
        return self.last(self.attention(hidden.view(-1, 2, 8).transpose(0, 1)).mean(0))


@pytest.mark.parametrize(
    ("engine", "neighbour"),
    [("sequential", 1), ("stacked", 1), ("stacked", math.nan), ("resident", 1), ("resident", math.nan)],
    ids=["alone", "stacked", "faulty", "resident", "resident and faulty"],
)
def test_a_clients_absence_changes_the_sum_by_no_more_than_the_clip(engine, neighbour):
    """Without client 2 the others get other places, other neighbours and less padding."""

    def total(clients):
        jittered = data.from_clients(clients).map(lambda batch: (batch[0] + 9 * torch.randn_like(batch[0]), batch[1]))
        clipped = NOISY.replace(clip=0.01, noise_multiplier=0)
        trial = private(model=Noisy, data=jittered, sampler=sample.All(), privacy=clipped)
        return step_of(trial, engine=engine, block=5) * len(clients)

    clients = make_clients([12, 10, 9, 7, 6, 6, 5, 3, 2, 2, 1])
    clients[2][0][-1] *= neighbour
    change = (total(clients) - total({at: clients[at] for at in clients if at != 2})).norm()
    assert change == pytest.approx(0.01 if neighbour == 1 else 0, abs=5e-5)


def test_an_update_whose_steps_cancel_is_still_clipped_to_the_bound():
    """Its norm, if taken from the factors, is a small difference of large terms."""
    inputs = torch.randn(1, 400).repeat(2, 1) * 300 + torch.randn(2, 400) / 30
    clients = dict.fromkeys(range(8), (inputs, torch.tensor([[1.0], [-1.0]]).expand(2, 50)))
    trial = private(
        model=lambda: nn.Linear(400, 50, bias=False),
        data=clients,
        loss=lambda output, signs: (output * signs).mean(),
        sampler=sample.All(),
        privacy=NOISY.replace(clip=1e-3, noise_multiplier=0),
    )
    seen = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(privacy.Gaussian, "bounded", lambda _, tensors, state: seen.append(tensors[DELTA]) or tensors)
        run(trial, engine="stacked", block=8)
    assert seen[0].double().norm() == pytest.approx(1e-3, rel=1e-6)


def moved_by(newcomer, clients, clip, engine="auto", block=16, **changes):
    """How far one more client moves the sum, in units of the clip."""

    def total(clients):
        trial = private(
            data=clients, sampler=sample.All(), privacy=NOISY.replace(clip=clip, noise_multiplier=0), **changes
        )
        return step_of(trial, engine=engine, block=block) * len(clients)

    return (total({**clients, 99: newcomer}) - total(clients)).norm() / clip


def zeroed(*shape):
    layer = nn.Linear(*shape, bias=False)
    nn.init.zeros_(layer.weight)
    return layer


@pytest.mark.parametrize("shape", [(20, 2), (40, 40)], ids=["narrow", "wide"])
@pytest.mark.parametrize("scale", [1e6, 1e10])
def test_a_client_whose_large_rows_cancel_does_not_erase_its_neighbours(shape, scale):
    clients = {index: (torch.randn(2, shape[0]), torch.randn(2, shape[1])) for index in range(12)}
    newcomer = torch.ones(2, shape[0]) * scale, torch.tensor([[1.0], [-1.0]]).repeat(1, shape[1])
    changes = {"model": lambda: zeroed(*shape), "loss": lambda output, signs: (output * signs).sum()}
    assert moved_by(newcomer, clients, 0.1, "stacked", **changes) < 1.0001  # its own update is what rounding leaves


def test_an_update_whose_gram_product_underflows_is_clipped():
    clients = {index: (torch.zeros(4, 40), torch.zeros(4, 40)) for index in range(5)}
    newcomer = torch.full((4, 40), 1e18), torch.full((4, 40), 1e-21)
    changes = {"model": lambda: zeroed(40, 40), "loss": lambda output, signs: (output * signs).mean()}
    assert moved_by(newcomer, clients, 1e-6, "stacked", **changes) == pytest.approx(1, abs=1e-4)


def test_a_faulty_client_does_not_change_the_rounding_that_chaotic_training_would_amplify():
    rule = client.LocalSGD(lr=2.0, momentum=0.9, epochs=30, batch_size=4)
    newcomer = torch.full((4, 6), math.nan), torch.zeros(4, dtype=torch.long)
    assert moved_by(newcomer, make_clients([8] * 6), 1, "stacked", client=rule) < 1e-4


def test_a_faulty_client_does_not_decide_the_memory_layout_that_dropout_follows():
    def model():
        return nn.Sequential(nn.Conv2d(3, 4, 3), nn.Dropout(0.5), nn.Flatten(), nn.Linear(16, 3))

    newcomer = torch.full((9, 3, 4, 4), math.nan), torch.zeros(9, dtype=torch.long)
    assert moved_by(newcomer, make_clients([4] * 6, (3, 4, 4)), 0.01, "sequential", model=model) < 1e-3


def test_a_larger_client_does_not_decide_the_resident_shapes_that_dropout_follows():
    clients, rule = make_clients([3] * 30), client.LocalSGD(lr=0.1, batch_size=8)
    assert moved_by(make_clients([8])[0], clients, 0.01, "resident", 31, model=Noisy, client=rule) < 1.001


def test_nor_does_it_decide_their_types():
    clients = {at: (x.abs().long().clamp(max=2), y) for at, (x, y) in make_clients([4, 4, 9], (5,)).items()}
    clients[2] = clients[2][0].int(), clients[2][1]
    with pytest.raises(covey.SettingsError, match="differ in their types"):
        private(model=zoo.Tokens, data=clients).explain(engine="resident")


@pytest.mark.parametrize("owner", ["model", "loss"])
def test_a_generator_that_the_model_or_the_loss_keeps_is_keyed_by_the_client(owner):
    generator = torch.Generator()

    def rarely_flipped(tensor):
        return -tensor if torch.rand((), generator=generator) < 0.1 else tensor

    class Flipping(nn.Linear):
        def forward(self, x):
            return rarely_flipped(super().forward(x))

    changes = {
        "model": {"model": lambda: Flipping(6, 3)},
        "loss": {"loss": lambda output, target: nn.functional.cross_entropy(rarely_flipped(output), target)},
    }[owner]
    assert "keeps a random generator" in private(**changes).explain().reason
    assert moved_by(make_clients([20])[0], make_clients([12] * 12), 0.01, **changes) < 1.001


def test_privacy_never_puts_several_clients_in_one_batch():
    model = zoo.variant("Voting", lambda m, h: h if (h < -9).any() else m.middle(h))
    assert experiment(model=model).explain(block=4).engine == "stacked"
    assert "whom privacy must keep apart" in private(model=model).explain().reason


def test_rounds_that_a_crash_undid_count_against_the_budget(tmp_path, monkeypatch):
    def changing(model, batches, context):
        model[0].bias.data[0] += float(os.environ.get("PUSH", 1)) / 10

    trial = private(client=changing, sampler=sample.All(), privacy=privacy.Gaussian(clip=1, epsilon=4, delta=1e-5))
    run(trial, 6, tmp_path)
    shutil.rmtree(tmp_path / "checkpoints")
    (tmp_path / "model.safetensors").unlink()
    monkeypatch.setenv("PUSH", "2")
    with pytest.raises(covey.RunError, match="counting both, round 1 would take epsilon"):
        run(trial, 6, tmp_path)


def test_local_tensors_are_kept_out_of_the_metrics_unless_asked_for():
    trial = private(test=make_clients([3] * 12), local="2")
    assert "test_personalized" not in run(trial).metrics
    assert "test_personalized" in run(trial.replace(evaluation=covey.Evaluation(personalized=True))).metrics


def test_poisson_clients_take_part_independently():
    sizes = torch.tensor([len(sample.Poisson(rate=0.3).in_round(100, Key(1), round)) for round in range(3000)]).double()
    assert (sizes.mean().item(), sizes.var().item()) == (pytest.approx(30, abs=0.3), pytest.approx(21, rel=0.1))
    assert len(sample.Poisson(rate=1e-9).sample(10**12, Key(1))) == pytest.approx(1000, abs=150)


SAMPLERS = sample.Poisson(rate=0.5), sample.Poisson(rate=1), sample.Cyclic(cohort=6), sample.Uniform(cohort=6)


@pytest.mark.parametrize(
    ("mechanism", "aggregator", "expected"),
    [
        (privacy.Gaussian, aggregate.Mean, ["secret", "public", "public", "refused"]),
        (privacy.Gaussian, aggregate.SecureMean, ["public", "public", "public", "refused"]),
        (privacy.BLT, aggregate.Mean, ["refused", "refused", "public", "refused"]),
        (privacy.BLT, aggregate.SecureMean, ["refused", "refused", "public", "refused"]),
        (privacy.PerExample, aggregate.Mean, ["public"] * 4),
        (privacy.PerExample, aggregate.SecureMean, ["public"] * 4),
        (None, aggregate.Mean, ["public"] * 4),
        (None, aggregate.SecureMean, ["public"] * 4),
    ],
)
def test_epsilon_counts_on_the_sample_exactly_where_it_is_secret(mechanism, aggregator, expected):
    part = mechanism and mechanism(clip=0.5, noise_multiplier=1.0, delta=1e-5)
    for sampler, verdict in zip(SAMPLERS, expected, strict=True):
        settings, is_secret = {"privacy": part, "sampler": sampler, "aggregator": aggregator()}, verdict == "secret"
        if verdict == "refused":
            with pytest.raises(covey.SettingsError, match="Cyclic"):
                prepare(private(**settings))
            continue
        assert is_sample_secret(part, sampler, has_secure_sum=aggregator is aggregate.SecureMean) == is_secret
        trial = private(**settings)
        if budget := prepare(trial).privacy_budget(rounds=2):
            assert budget.is_sample_secret == is_secret
            assert budget.calibration.get("rate", 1) == (0.5 if is_secret else 1)
        with pytest.raises(covey.SettingsError, match="secret key") if is_secret else nullcontext():
            trial.cohort(1)
