"""Any two parts either train together, or are refused before round 1 with a reason."""

import itertools
import os

import pytest
import torch
from support import experiment, make_clients, run
from test_parts import SETTINGS

import covey
from covey import aggregate, client, compress, data, optim, privacy, sample
from covey.config.kinds import PARTS

PLACES = ("client", "compressor", "aggregator", "server", "privacy")
EVERY = {place: [kind(**SETTINGS.get(kind, {})) for kind in PARTS[place].kinds.values()] for place in PLACES}
# Half of the model's values. With far fewer, a rule that goes by coordinate sees only zeros, and gets a warning.
EVERY["compressor"] = [own.replace(k=42) if hasattr(own, "k") else own for own in EVERY["compressor"]]
CLIENTS = make_clients([4] * 7)


def reason(client=None, compressor=None, aggregator=None, server=None, privacy=None):
    """The manual's table of refusals."""
    is_robust = aggregator is not None and aggregator.kind != "mean"
    reasons = {
        "judges each update in the model's space": compressor
        and compressor.kind == "fetchsgd"
        and aggregator
        and aggregator.kind in ("zeno", "fltrust"),
        "momentum of its own": compressor and compressor.kind in ("fetchsgd", "true-top-k") and server,
        "Use the plain mean with privacy": privacy and is_robust,
        "needs the exact sum": client and client.kind == "scaffold" and (privacy or is_robust),
    }
    return next((words for words, applies in reasons.items() if applies), None)


def check(parts):
    if words := reason(**parts):
        with pytest.raises(covey.SettingsError, match=words):
            experiment(data=CLIENTS, **parts).initial_model()
        return
    trial = experiment(data=CLIENTS, **parts)
    models = [
        own.model for own in trial.iterate(2, engine="sequential", resources=covey.Resources(workers=1), progress=False)
    ]
    first, second = (torch.nn.utils.parameters_to_vector(own.parameters()) for own in models)
    assert second.isfinite().all(), parts
    assert not first.equal(second), parts


@pytest.mark.parametrize("places", list(itertools.combinations(PLACES, 2)), ids="-".join)
def test_every_pairing_trains_or_is_refused_before_round_one(places):
    for pair in itertools.product(*(EVERY[place] for place in places)):
        check(dict(zip(places, pair, strict=True)))


@pytest.mark.skipif(not os.environ.get("COVEY_TEST_ALL"), reason="it takes minutes; set COVEY_TEST_ALL=1")
@pytest.mark.parametrize("aggregator", EVERY["aggregator"], ids=lambda part: part.kind)
def test_so_does_every_choice_of_all_five(aggregator):
    others = [place for place in PLACES if place != "aggregator"]
    for choice in itertools.product(*(EVERY[place] + [None] * (place != "client") for place in others)):
        check({place: part for place, part in zip(others, choice, strict=True) if part} | {"aggregator": aggregator})


SKETCH = compress.FetchSGD(k=100, rows=3, columns=150, momentum=0)
PRIVATE = {"privacy": privacy.Gaussian(clip=1, noise_multiplier=0.1, delta=1e-5), "sampler": sample.All()}
LEARNERS = {
    "the median with Yogi": {"aggregator": aggregate.Median(), "server": optim.Yogi(lr=0.1)},
    "Krum with top-k and error feedback": {
        "aggregator": aggregate.Krum(f=1),
        "compressor": compress.TopK(k=130, error_feedback=True),
    },
    "Zeno with LocalSGD": {"aggregator": aggregate.Zeno(discard=2)},
    "the trimmed mean with FetchSGD": {"aggregator": aggregate.TrimmedMean(f=1), "compressor": SKETCH},
    "privacy with Adam": PRIVATE | {"server": optim.Adam(lr=0.1)},
    "privacy with FetchSGD": PRIVATE | {"compressor": SKETCH},
    "FedProx with quantisation": {"client": client.FedProx(lr=0.5, mu=0.1), "compressor": compress.Quantize(bits=4)},
}


@pytest.mark.parametrize("name", LEARNERS)
def test_these_learn(name):
    digits = {"data": data.partition(data.digits(), data.IID(clients=7)), "test": data.digits("test")}
    trial = experiment(
        **digits | {"model": covey.models.MLP(hidden=()), "client": client.LocalSGD(lr=0.5)} | LEARNERS[name]
    )
    assert run(trial, 12).metrics["test_accuracy"] > 0.8
