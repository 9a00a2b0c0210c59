"""One step per client, and only the weighted mean wanted: one forward and one backward pass serve them all."""

from collections.abc import Sequence

import torch

from covey.core import BUFFERS, DELTA, Role, Update, Weights
from covey.core.tally import Tally
from covey.core.tree import count_rows, map_leaves
from covey.engine.stacked.interception import Unstackable
from covey.engine.stacked.losses import client_losses
from covey.engine.stacked.stack import Bench
from covey.engine.trainee import Trainee


def one_pass(bench: Bench, weights: Weights, trainees: Sequence[Trainee]) -> Update:
    """All clients are at the same weights, so the mean of their gradients is the gradient of their mean loss.

    This holds only for a model that keeps examples apart, which is the caller's to check.
    """
    replica, objective = bench.replica, bench.objective
    replica.reset(weights)
    inputs, targets = zip(*(batch for trainee in trainees for batch in trainee.batches), strict=True)
    lengths = list(map(count_rows, targets))
    output = objective.forward(replica.module, map_leaves(lambda *leaves: torch.cat(leaves), *inputs))
    losses = client_losses(objective, output, targets, lengths, lengths)
    if replica.changed_attribute() or not replica.read(Role.AVERAGED).equal(weights.buffers):
        raise Unstackable("its forward pass changes the model")

    sizes = torch.tensor([trainee.size for trainee in trainees], dtype=torch.float64)
    loss, weight = (losses * sizes).sum() / sizes.sum(), sizes.sum().item()
    gradients = torch.autograd.grad(loss * bench.descent.lr, replica.parameters, allow_unused=True)
    tensors = {DELTA: replica.layout.flatten(Role.TRAINED, gradients), BUFFERS: weights.buffers}
    return Update(
        tuple(trainee.client for trainee in trainees), weight, tensors, Tally.of({"loss": loss.item()}, weight)
    )
