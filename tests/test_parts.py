"""One contract for all parts of a kind. A new built-in part is picked up by itself."""

import copy
import json
import pickle
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import accumulated, assert_same_weights, context_for, experiment, make_clients, normed, run

import covey
from covey import aggregate, attack, client, compress, optim, privacy, sample, schedule, timing
from covey.config.kinds import CALLBACKS, LATENCIES, PARTITIONERS, PARTS, PREAGGREGATORS, SCHEDULES, Family
from covey.core import BUFFERS, DELTA, CentralPrivacy, Key, Layout, Update
from covey.core.part import describe
from covey.core.update import merged
from covey.engine.plan import EnginePlan


def descend(model, batches, context):
    for inputs, targets in batches:
        gradients = torch.autograd.grad(context.loss(context.forward(model, inputs), targets), context.parameters)
        with torch.no_grad():
            torch._foreach_sub_(context.parameters, gradients, alpha=0.1)


def column_median(matrix):
    return matrix.median(0).values


SETTINGS = {
    client.LocalSGD: {"lr": 0.1},
    client.FedProx: {"lr": 0.1, "mu": 0.1},
    client.Scaffold: {"lr": 0.1},
    client.FedNova: {"lr": 0.1, "momentum": 0.5},
    client.FedDyn: {"lr": 0.1, "alpha": 0.1},
    client.Ditto: {"lr": 0.1, "mu": 0.5},
    **{kind: {"lr": 0.1} for kind in (optim.Adagrad, optim.Adam, optim.Yogi)},
    optim.Torch: {"optimizer": "rmsprop", "lr": 0.1},
    **{kind: {"clip": 2, "noise_multiplier": 1, "delta": 1e-5} for kind in PARTS["privacy"].kinds.values()},
    **{
        kind: {"base": 1, "decay": 0.5} for kind in (schedule.Exponential, schedule.InverseLinear, schedule.InverseSqrt)
    },
    schedule.Constant: {"base": 1},
    schedule.Cosine: {"base": 1, "end_round": 5},
    sample.Poisson: {"rate": 0.3},
    client.Custom: {"function": descend},
    aggregate.Custom: {"function": column_median},
    **{
        kind: {"f": 1}
        for kind in (aggregate.TrimmedMean, aggregate.MeanAroundMedian, aggregate.Krum, aggregate.MultiKrum)
    },
    **{kind: {"f": 1} for kind in (aggregate.Bulyan, aggregate.DnC, aggregate.NNM, aggregate.ARC)},
    aggregate.CenteredClipping: {"radius": 10},
    aggregate.Zeno: {"discard": 1},
    aggregate.Bucketing: {"size": 2},
    aggregate.Clipping: {"norm": 10},
    **{kind: {"count": 2} for kind in PARTS["attack"].kinds.values()},
    attack.Custom: {"count": 2, "function": column_median},
    attack.Backdoor: {"count": 2, "target": 1, "factor": 3},
    covey.data.Dealt: {"clients": 2, "batch_size": 3},
    **{kind: {"k": 1} for kind in (compress.TopK, compress.RandomK, compress.TrueTopK)},
    compress.FetchSGD: {"k": 1, "columns": 10},
    compress.Quantize: {"bits": 4},
    schedule.Triangular: {"peak": 1, "peak_round": 2, "end_round": 5},
    covey.data.OneClass: {"clients": 2},
    sample.Passes: {"cohort": 3},
    sample.Cyclic: {"cohort": 3},
    timing.Buffered: {"concurrency": 3, "buffer": 2},
    timing.LogNormal: {"sigma": 1},
    timing.Trace: {"seconds": [1, 2]},
    sample.Uniform: {"cohort": 3},
    **{kind: {"model": "any"} for kind in PARTS["task"].kinds.values() if not kind.dataset},
    optim.SGD: {"lr": 0.5, "momentum": 0.9},
    covey.data.Dirichlet: {"clients": 2, "alpha": 1.0},
    **{kind: {"clients": 2} for kind in (covey.data.IID, covey.data.Shards, covey.data.LogNormal)},
}


def every(*families):
    parts = [kind(**SETTINGS.get(kind, {})) for family in families for kind in family.kinds.values()]
    return pytest.mark.parametrize("part", parts, ids=lambda part: part.kind)


@every(*PARTS.values(), CALLBACKS, LATENCIES, PARTITIONERS, PREAGGREGATORS, SCHEDULES)
def test_a_part_is_a_frozen_keyword_only_record(part):
    kind = type(part)
    assert kind.__doc__
    assert pickle.loads(pickle.dumps(part)) == part == part.replace()
    assert json.loads(json.dumps(describe(part)))["kind"] == part.kind
    with pytest.raises(ValueError, match="frozen"):
        part.anything = 1
    with pytest.raises(TypeError):
        kind(1)
    with pytest.raises(covey.SettingsError, match=f"{kind.__name__} has no setting 'nonsense'"):
        part.replace(nonsense=1)


@every(PARTS["sampler"])
def test_a_sampler_depends_on_its_key_alone_and_is_fair(part):
    cohorts = [list(part.in_round(10, Key(0), round + 1)) for round in range(2000)]
    assert cohorts[7] == list(part.in_round(10, Key(0), 8))
    assert all(len(set(cohort)) == len(cohort) for cohort in cohorts)
    shares = torch.tensor([position for cohort in cohorts for position in cohort]).bincount() / 2000
    assert shares.tolist() == pytest.approx([part.cohort_size(10) / 10] * 10, abs=0.04)


@every(PARTS["aggregator"])
def test_an_aggregator_keeps_a_consensus_and_its_inputs(part):
    vector, buffers = torch.randn(5), torch.randn(2).double()
    updates = [Update((index,), index + 1.0, {DELTA: vector.clone(), BUFFERS: buffers.clone()}) for index in range(7)]
    total = accumulated(part, updates, context_for(vector))
    torch.testing.assert_close(total.mean(), {DELTA: vector, BUFFERS: buffers})
    assert all(update.tensors[DELTA].equal(vector) for update in updates)
    if not isinstance(part, aggregate.TrustingRule):
        torch.testing.assert_close(part(vector.repeat(7, 1)), vector)


@every(PARTS["aggregator"])
def test_only_a_linear_aggregator_says_that_it_is(part):
    updates = [Update((index,), index + 1.0, {DELTA: torch.randn(5), BUFFERS: torch.zeros(0)}) for index in range(7)]
    updates += [Update((7,), 3.0, {DELTA: torch.ones(5), BUFFERS: torch.zeros(0)})] * 3
    whole, in_blocks = (
        accumulated(part, stream, context_for(torch.ones(5))).mean()[DELTA]
        for stream in (updates, updates[:6] + merged(updates[6:]))
    )
    assert torch.allclose(whole, in_blocks, atol=1e-6) == part.linear


@every(PARTS["aggregator"])
def test_a_robust_rule_ignores_claimed_weights_and_defends_the_buffers(part):
    def result(weight, buffer):
        rows = torch.randn(7, 5, generator=torch.Generator().manual_seed(0))
        claims = zip(rows, [weight, *[1.0] * 6], [buffer, 1.0, 2, 3, 4, 5, 6], strict=True)
        updates = [Update((0,), own, {DELTA: row, BUFFERS: torch.tensor([b]).double()}) for row, own, b in claims]
        return accumulated(part, updates, context_for(rows[1])).mean()

    honest, lying = result(1.0, 7.0), result(1e9, 1e9)
    assert (honest[DELTA].equal(lying[DELTA]), 1 <= lying[BUFFERS].item() <= 6) == (not part.linear,) * 2


@every(PARTS["aggregator"])
def test_one_client_of_eleven_sends_values_that_are_not_finite_or_nearly(part):
    def spoil(model, batches, context):
        descend(model, batches, context)
        if context.client == 3:
            model[0].weight.data[0, 0] = [torch.nan, torch.inf, 1e38, 1e21][context.round - 1]

    def flagged():
        model = normed()
        model.register_buffer("flag", torch.tensor([True, False]))
        return model

    trial = experiment(
        model=flagged, data=make_clients([4] * 11), client=spoil, aggregator=part, server=optim.SGD(momentum=0.9)
    )
    done = run(trial, 4)
    assert [record["rejected_clients"] for record in done.history] == [[3]] * 4
    assert all(tensor.abs().max() < 100 for tensor in done.model.parameters())
    assert (done.model.flag.tolist(), done.model[1].num_batches_tracked.item()) == ([True, False], 4)


@every(PREAGGREGATORS)
def test_a_stage_keeps_a_consensus_and_knows_its_outputs(part):
    vector = torch.randn(5)
    torch.testing.assert_close(part(vector.repeat(7, 1)), vector.repeat(part.outputs(7), 1))


@every(PARTS["attack"])
@pytest.mark.parametrize("rule", [client.Gradient(batch_size=4), client.LocalSGD(lr=0.1, batch_size=4)], ids=["1", "n"])
def test_an_attack_changes_the_model_and_alike_on_both_engines(part, rule):
    trial = experiment(data=make_clients([5, 9, 0, 12, 7, 8, 5]), client=rule, aggregator=aggregate.Median())
    one, other = (run(trial.replace(attack=part), 2, engine=engine) for engine in ("sequential", "stacked"))
    assert_same_weights(one.model, other.model)
    assert not torch.allclose(one.model[0].weight, run(trial, 2).model[0].weight, atol=1e-4)


@every(PARTS["server"])
def test_a_server_optimiser_descends_and_changes_no_argument(part):
    parameters, gradient = torch.zeros(3), torch.tensor([1.0, -1.0, 0.0])
    state = part.init(parameters)
    context = replace(context_for(parameters), layout=Layout(torch.nn.Linear(2, 1)))
    stepped, state = part.step(gradient, state, context)
    before = copy.deepcopy((parameters, gradient, state))
    part.step(gradient, state, context)
    assert stepped.sign().tolist() == [-1, 1, 0]
    torch.testing.assert_close((parameters, gradient, state), before)


@every(SCHEDULES)
def test_a_schedule_is_never_negative_and_does_not_grow_without_end(part):
    assert all(0 <= part(round) <= 1 for round in (*range(1, 20), 10**9))


@every(Family(privacy, CentralPrivacy))
def test_a_mechanism_bounds_all_that_it_sends_and_noises_all_of_it(part):
    state = part.init(torch.zeros(4))
    sent = part.bounded({DELTA: torch.full((4,), 9.0), **part.report(18.0, state)}, state)
    assert sent.keys() == part.deviations(state, 1.0, 50).keys() == {DELTA, *part.extras}
    forged = part.bounded({name: own + 1e6 for name, own in sent.items()}, state)
    for tensors in (sent, forged):
        shift = sum((tensors[name].norm() / own) ** 2 for name, own in part.deviations(state, 1.0, 50).items())
        assert shift.item() == pytest.approx(1)


@every(PARTS["client"])
def test_a_client_rule_lowers_the_loss(part):
    trial = experiment(client=part, server=optim.SGD(lr=0.5))
    before, after = (
        trial.evaluate(model)["train_pooled_loss"] for model in (trial.initial_model(), run(trial, 5).model)
    )
    assert after < before - 0.01


@every(PARTS["model"])
def test_a_model_takes_its_sizes_from_the_data(part):
    trial = experiment(model=part, data=make_clients([30], (3, 9, 8), classes=4), test=(torch.ones(1, 3, 9, 8), [5]))
    assert trial.initial_model()(torch.ones(2, 3, 9, 8)).shape == (2, 6)


def test_the_mean_by_hand():
    updates = [Update((0,), 1, {DELTA: torch.tensor([0.0, 4.0])}), Update((1,), 3, {DELTA: torch.tensor([8.0, 0.0])})]
    total = accumulated(aggregate.Mean(), updates, context_for(torch.zeros(2)))
    assert (total.tensors[DELTA].tolist(), total.weight) == ([24, 4], 4)


def test_three_steps_of_server_momentum_by_hand():
    part, parameters, visited = optim.SGD(lr=0.5, momentum=0.5), torch.tensor([10.0]), []
    state = part.init(parameters)
    for gradient in (4.0, 2.0, -6.0):  # the momentum is 4, 4, -4
        parameters, state = part.step(torch.tensor([gradient]), state, context_for(parameters))
        visited.append(parameters.item())
    assert visited == [8, 6, 8]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "needs a value for 'lr'"),
        ({"lrr": 0.1}, "no setting 'lrr'. Did you mean 'lr'"),
        ({"lr": "0.1"}, "lr should be a number, but is '0.1'"),
        ({"lr": float("nan")}, "lr should be a finite number"),
        ({"lr": -1}, "lr should be greater than 0, but is -1"),
        ({"lr": 1, "batch_size": True}, "batch_size should be a number"),
        ({"lr": 1, "batch_size": 2.5}, "batch_size should be a valid integer"),
        ({"lr": 1, "epochs": 1, "steps": 1}, "epochs or steps, not both"),
        ({"lr": 1, "optimizer": "adm"}, "Did you mean 'adam'"),
        ({"lr": 1, "optimizer": "adam", "momentum": 0.9}, "Adam has no setting 'momentum'"),
        ({"lr": 1, "options": {"nesterov": True}}, "options are for a torch optimiser"),
    ],
)
def test_a_bad_setting_is_named(settings, message):
    with pytest.raises(covey.SettingsError, match=message):
        client.LocalSGD(**settings)


@given(sizes=st.lists(st.integers(0, 1000), max_size=60), block=st.integers(1, 30))
def test_blocks_hold_each_client_once_with_the_largest_first(sizes, block):
    blocks = EnginePlan(block, "").blocks(range(len(sizes)), sizes)
    assert all(0 < len(clients) <= block for clients in blocks)
    flat = [client for clients in blocks for client in clients]
    assert sorted(flat) == list(range(len(sizes)))
    assert [sizes[client] for client in flat] == sorted(sizes, reverse=True)


def test_equal_clients_fill_their_blocks_and_a_giant_is_alone():
    assert list(map(len, EnginePlan(25, "").blocks(range(60), [7] * 60))) == [25, 25, 10]
    assert EnginePlan(2, "").blocks("abcd", [1, 100, 1, 1]) == [["b"], ["a", "c"], ["d"]]
