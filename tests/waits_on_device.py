"""Prints, for a resident round on the stand-in device, the waits before and after the server's step."""

import json

import stand_in_device
import zoo
from support import experiment, make_clients, normed
from torch import nn

import covey
from covey import client, data, optim, privacy, sample

CASES = {
    "unequal clients": {"client": client.LocalSGD(lr=0.1, batch_size=4, momentum=0.5, max_grad_norm=1)},
    "statistics and dropout": {"model": normed, "data": make_clients([8, 8, 12, 16])},
    "batches from the host": {"data": data.from_clients(make_clients([5, 9, 12, 7])).map(lambda batch: batch)},
    "attention": {
        "model": lambda: zoo.Sequences(nn.TransformerEncoderLayer(8, 2, 16)),
        "data": make_clients([5, 9, 12, 7], (5, 6)),
    },
}


class Marking(optim.Adam):
    def step(self, gradient, state, context):
        result = super().step(gradient, state, context)
        stand_in_device.waits.append("the server's step")
        return result


def waits(engine, **changes):
    """Those of round 2."""
    trial = experiment(server=Marking(lr=0.01), **changes)
    for run in trial.iterate(3, engine=engine, resources=covey.Resources(workers=1), progress=False):
        if run.round == 2:
            seen = list(stand_in_device.waits)
        stand_in_device.waits.clear()
    return seen[: (step := seen.index("the server's step"))], seen[step + 1 :]


def private(sizes):
    mechanism = privacy.Gaussian(clip=0.1, noise_multiplier=1, delta=1e-5)
    return waits("resident", data=make_clients(sizes), sampler=sample.All(), privacy=mechanism)


if __name__ == "__main__":
    seen = {name: waits("resident", **changes) for name, changes in CASES.items()}
    print(json.dumps([seen, waits("stacked"), private([5] * 4), private([50] * 40)]))
