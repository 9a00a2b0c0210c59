"""One step per client, and only the weighted mean wanted: one forward and one backward pass serve them all."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from covey.core import BUFFERS, DELTA, Role, Update, Weights
from covey.core.tally import Tally
from covey.core.tree import count_rows, map_leaves
from covey.engine.stacked.interception import Unstackable
from covey.engine.stacked.losses import joined_losses
from covey.engine.stacked.stack import Bench
from covey.engine.trainee import Trainee

_READS = {
    getattr(Tensor, name) for name in ("__bool__", "__float__", "__int__", "__index__", "item", "tolist", "numpy")
}


class _ReadsNoValues(TorchFunctionMode):
    """`if x.sum() > 0` mixes examples, though no numeric probe sees it as long as it takes the same branch."""

    objection = False

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        self.objection |= func in _READS or func is Tensor.register_hook
        return func(*args, **(kwargs or {}))


def one_pass(bench: Bench, weights: Weights, trainees: Sequence[Trainee]) -> Update:
    """All clients are at the same weights, so the mean of their gradients is the gradient of their mean loss.

    This holds only for a model that keeps examples apart, which is the caller's to check.
    """
    replica, objective = bench.replica, bench.objective
    replica.reset(weights)
    inputs, targets = zip(*(batch for trainee in trainees for batch in trainee.batches()), strict=True)
    lengths = list(map(count_rows, targets))
    joined = map_leaves(lambda *leaves: torch.cat(leaves), *inputs)
    with _ReadsNoValues() as watch:
        output = objective.forward(replica.module, joined)
    if watch.objection:
        raise Unstackable("its forward pass depends on the values of the whole batch")
    losses = joined_losses(objective, output, targets, lengths, lengths)
    if replica.changed_attribute() or not replica.read(Role.AVERAGED).equal(weights.buffers):
        raise Unstackable("its forward pass changes the model")

    sizes = np.array([trainee.size for trainee in trainees], np.float64)
    weight = float(sizes.sum())
    gradients = losses.gradients(replica.parameters, sizes / weight * bench.descent.lr)
    tensors = {DELTA: replica.layout.flatten(Role.TRAINED, gradients), BUFFERS: weights.buffers}
    loss = Tally({"loss": (float(losses.values() @ sizes), weight)})
    return Update(tuple(trainee.client for trainee in trainees), weight, tensors, loss)
