"""The centralised baseline, and training on files."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import assert_same_weights, bits, experiment, make_clients, normed, run

import covey
from covey import Evaluation, client, data, optim, sample
from covey.core import Key

CLIENTS = make_clients([5, 9, 12, 7])


def paired(batch, generator):
    return batch["x"] + 0.01 * torch.randn(batch["x"].shape, generator=generator), batch["y"]


@pytest.fixture
def stored(tmp_path):
    return data.write(tmp_path / "store", {name: {"x": x, "y": y} for name, (x, y) in CLIENTS.items()}).map(paired)


@pytest.mark.parametrize(
    ("settings", "optimizer"),
    [
        ({"client": client.LocalSGD(lr=0.1, batch_size=4, momentum=0.9)}, lambda own: torch.optim.SGD(own, 0.1, 0.9)),
        (
            {"client": client.LocalSGD(lr=0.01, batch_size=4, optimizer="adam"), "server": optim.SGD(lr=9)},
            lambda own: torch.optim.Adam(own, 0.01),
        ),
        (
            {"client": client.Gradient(batch_size=2), "server": optim.SGD(lr=0.1, momentum=0.5)},
            lambda own: torch.optim.SGD(own, 0.1, 0.5),
        ),
    ],
)
def test_the_baseline_is_plain_training_on_pass_after_pass(settings, optimizer):
    baseline = experiment(sampler=sample.Uniform(cohort=2), **settings).centralized()
    assert baseline.pooled == (4 if isinstance(baseline.client, client.Gradient) else 16)
    pooled = baseline.data
    batches = list(pooled._stream(pooled._bounds(), 4, True, Key(0).fold("pooled"), stop=20 * baseline.pooled))
    seen = torch.cat([inputs[:, 0] for inputs, _ in batches])
    everything = torch.cat([inputs[:, 0] for inputs, _ in CLIENTS.values()]).sort().values
    assert [seen[start : start + 33].sort().values.equal(everything) for start in (0, 33)] == [True, True]
    assert not seen[:33].equal(seen[33:66])

    model = copy.deepcopy(baseline.initial_model())
    optimizer = optimizer(model.parameters())
    for inputs, targets in batches:
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), targets).backward()
        optimizer.step()
    assert_same_weights(run(baseline, 20).model, model, 1e-4)


def test_the_baseline_resumes_exactly_and_has_the_same_metrics(stored, tmp_path):
    federated = experiment(
        model=normed,
        data=stored.subset([3, 1, 2]),
        test=stored,
        client=client.LocalSGD(lr=0.01, batch_size=4, optimizer="adam"),
    )
    run(federated.centralized(), 3, tmp_path / "run")
    resumed = run(federated.centralized(), 7, tmp_path / "run")
    assert bits(resumed.model) == bits(run(federated.centralized(), 7).model)
    assert resumed.metrics.keys() == run(federated).metrics.keys()
    with pytest.raises(covey.SettingsError, match="Cannot resume"):
        run(federated, 8, tmp_path / "run")


def test_workers_read_a_store_to_the_same_bits(stored):
    trial = experiment(data=stored, client=client.LocalSGD(lr=0.1, batch_size=4))
    assert bits(run(trial, 2, workers=2).model) == bits(run(trial, 2).model)
    assert_same_weights(run(trial, 2, engine="stacked").model, run(trial, 2, engine="sequential").model)


def test_quantiles_over_held_out_clients():
    clients = {index: (torch.zeros(1 + index, 6), torch.zeros(1 + index).long()) for index in range(11)}
    metrics = {"size": lambda output, target: torch.full([len(target)], len(target))}
    figures = run(experiment(test=clients, metrics=metrics, evaluation=Evaluation(per_client=True))).metrics
    assert [figures[f"test_size_client_{name}"] for name in ("p10", "p50", "p90", "mean")] == [2, 6, 10, 6]
    assert figures["test_size"] == pytest.approx(506 / 66)


@pytest.fixture
def table(tmp_path):
    rng = np.random.default_rng(0)
    rows = [
        f"s{n % 10};{str(round(x, 2)).replace('.', ',')};{'ab'[n % 2]};{'yes' if x > 0 else 'no'}"
        for n, x in enumerate(rng.normal(size=300).tolist())
    ]
    (tmp_path / "rows.csv").write_text("\n".join(["site;x;group;answer", *rows]))
    (tmp_path / "own.toml").write_text(
        'rounds = 10\nmodel = { kind = "mlp", hidden = [] }\n'
        'client = { kind = "local-sgd", lr = 0.5, batch_size = 10 }\n'
        '[data]\nsource = "rows.csv"\nclient = "site"\nlabel = "answer"\ncategories = ["group"]\n'
        'test = 0.2\nhold_out = "clients"\n'
    )
    return tmp_path / "own.toml"


@pytest.mark.parametrize(
    "more", [[], ["--centralized"], ["--set", 'data.partition={kind="dirichlet", alpha=1, clients=5}']]
)
def test_a_table_trains_from_a_file_alone(table, covey_cli, tmp_path, more):
    assert covey_cli("run", table, "--out", tmp_path / "run", "--workers", 1, *more)[0] == 0
    last = covey.History(tmp_path / "run/metrics.jsonl")[-1]
    assert last["clients"] == {0: 8, 1: 1, 2: 5}[len(more)]
    assert last["test_accuracy"] > 0.9
    assert f"{last['test_loss']:.6g}" in covey_cli("evaluate", tmp_path / "run")[1]


def test_info_and_import(table, covey_cli, tmp_path):
    source = (tmp_path / "rows.csv", "--client", "site")
    assert covey_cli("data", "import", *source, tmp_path / "store")[:2] == (0, "train: 10 clients, 300 examples\n")
    assert covey_cli("data", "import", *source, tmp_path / "store")[0] == 2
    status, output, _ = covey_cli(
        "data", "info", tmp_path / "store", "--label", "group", "--plot", tmp_path / "skew.png"
    )
    assert status == 0
    for expected in ("Covey store", "clients   10", "median 30", "x       float64", "s0 |@@@@    |", "s1 |    @@@@|"):
        assert expected in output
    assert (tmp_path / "skew.png").read_bytes().startswith(b"\x89PNG")
