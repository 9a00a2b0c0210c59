"""A run in a process of its own, for tests that kill or signal it: `victim.py OUT ROUNDS WORKERS [FATE]`.

Like a user's script it has no `__main__` guard, and its model's class is one that workers cannot import.
"""

import os
import random
import signal
import sys
import time
from pathlib import Path

import support
from torch import nn

from covey import client, compress, optim, sample

out, rounds, workers, fate = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), [*sys.argv[4:], ""][0]

os.environ["VICTIM"] = f"{out}:{fate}"


class Net(nn.Sequential):
    def __init__(self):
        super().__init__(*support.normed())

    def forward(self, x):
        out, fate = os.environ["VICTIM"].rsplit(":", 1)  # as globals they would be part of the model's code
        if fate == "jitter":
            time.sleep(random.SystemRandom().random() / 300)
        if fate == "stall" and self.training and self[1].num_batches_tracked > 12:
            Path(f"{out}.{os.getpid()}.stalled").touch()
            time.sleep(120)
        return super().forward(x)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def before_committing_round_six(act):
    replace = Path.replace

    def interrupted(self, target):
        if target.name == "round-000006.safetensors":
            act(self)
        return replace(self, target)

    Path.replace = interrupted


if fate == "killed while writing":
    before_committing_round_six(lambda partial: (os.truncate(partial, 100), die()))
if fate == "interrupted while writing":
    before_committing_round_six(lambda partial: os.kill(os.getpid(), signal.SIGINT))

METHODS = {
    "sketch": (client.LocalSGD, compress.FetchSGD(columns=40, k=4, momentum=0)),
    "scaffold": (client.Scaffold, compress.TopK(k=9, error_feedback=True)),
}
rule, compressor = METHODS[os.environ.get("METHOD", "sketch")]
trial = support.experiment(
    model=Net,
    data={f"site {index}": own for index, own in support.make_clients([9, 9, 14, 14, 21, 5, 5, 30] * 2).items()},
    test=support.make_clients([2500])[0],
    sampler=sample.Uniform(cohort=12),
    client=rule(lr=0.05, batch_size=4),
    server=optim.Yogi(lr=0.01, bias_correction=True),
    compressor=compressor,
    local="4.bias",
)
result = support.run(
    trial,
    rounds,
    out,
    workers,
    engine=os.environ.get("ENGINE", "sequential"),
    block=3,
    checkpoint_seconds=1000 if fate == "stall" else 0,
    callbacks=[lambda run: fate == "killed" and run.round == 5 and die()],
)
print(support.bits(result.model), result.metrics["test_loss"], [line["train_loss"] for line in result.history])
