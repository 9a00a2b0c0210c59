"""Ten million clients of one or two examples."""

from benchmarks.data.measure import counts, measured  # isort: skip (it notes the bare import first)

from pathlib import Path
from typing import Any

import numpy as np

import covey
from covey import client, data, models
from covey.sample import Uniform

CLIENTS = 10_000_000


def write(folder: Path) -> dict[str, Any]:
    clients = ((f"user-{n}", {"x": [n % 7 / 7] * (1 + n % 2), "label": [n % 2] * (1 + n % 2)}) for n in range(CLIENTS))
    return measured(lambda: counts(data.write(folder / "crowd", clients, overwrite=True)))


def sample(folder: Path) -> dict[str, Any]:
    """A whole run, with its checks and its folder: 20 rounds of 200 clients in one process."""

    def train() -> dict[str, Any]:
        crowd = data.open(folder / "crowd")
        experiment = covey.Experiment(
            model=models.MLP(hidden=[]),
            data=data.Supervised().fit(crowd)(crowd),
            sampler=Uniform(cohort=200),
            client=client.LocalSGD(lr=0.1),
        )
        run = experiment.run(
            20, folder / "crowd-run", overwrite=True, resources=covey.Resources(workers=1), progress=False
        )
        return {"clients": len(crowd.client_ids), "round_ms": round(1000 * run.metrics["seconds"])}

    return measured(train)


def write_csv(folder: Path) -> dict[str, Any]:
    with (folder / "crowd.csv").open("w") as file:
        file.write("user,x,label\n")
        for users in np.split(np.random.default_rng(0).permutation(CLIENTS), 100):
            file.writelines(f"user-{n},0.{n % 97},{n % 2}\n" for n in users.tolist())
    return {"rows": CLIENTS}


def import_csv(folder: Path) -> dict[str, Any]:
    return measured(lambda: counts(data.open(folder / "crowd.csv", client="user")))
