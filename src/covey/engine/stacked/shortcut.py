"""The one-pass shortcut: with one step per client and only their mean needed, one backward pass serves all clients.

No vmap separates the clients here, so every pass is checked for problems that the probe could not see.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode

from covey.core import BUFFERS, DELTA, Role, Update, Weights
from covey.core.kernels.pooling import PooledConvolution
from covey.core.kernels.products import Product, linear
from covey.core.kernels.winograd import Tile
from covey.core.randomness import torch_draws
from covey.core.tree import cloned, take_rows
from covey.engine.job import ClientTask
from covey.engine.logits import ChunkedCrossEntropy
from covey.engine.stacked.calls import VALUE_READS
from covey.engine.stacked.feed import steps
from covey.engine.stacked.joint import same_alone
from covey.engine.stacked.losses import joined_losses, mean_loss
from covey.engine.stacked.obstacles import Unstackable
from covey.engine.stacked.stack import StackContext

_UNSAFE_CALLS = {*VALUE_READS, "register_hook"}
_LINEAR_BACKWARDS = tuple(
    function._backward_cls for function in (Tile, Product, PooledConvolution, ChunkedCrossEntropy)
)


def one_pass(context: StackContext, weights: Weights, tasks: Sequence[ClientTask]) -> Update:
    """Returns the clients' mean update. They share weights, so their mean gradient is that of their mean loss."""
    replica, objective = context.replica, context.objective
    replica.reset(weights)
    tasks[0].key.fold("stack").seed_globals()
    [step] = steps(tasks, padded=False, texts=context.text_padding)
    rows, draws = step.real_rows()[-1], torch_draws()  # the last client's rows follow all others
    last = cloned(take_rows(step.inputs, rows))
    with _MixingDetector() as detector:
        output = objective.forward(replica.module, step.inputs)
    if detector.triggered or (torch_draws().equal(draws) and not _same_alone(context, last, rows, output)):
        raise Unstackable("its forward pass depends on the values of the whole batch")
    has_moved = any(replica.change_since(weights.trained).aminmax())  # several times as fast as `equal`
    if has_moved or not replica.read(Role.AVERAGED).equal(weights.buffers) or replica.attributes.changed():
        raise Unstackable("its forward pass changes the model")
    losses = joined_losses(objective, output, step)
    if _has_custom_backward(losses.terms):
        raise Unstackable("it has a custom backward pass, which may not be linear")

    client_weights = np.array([task.weight() for task in tasks], np.float64)
    total = float(client_weights.sum())
    gradients = losses.gradients(replica.parameters, client_weights / total * context.sgd_settings.lr)
    tensors = {DELTA: replica.flatten(Role.TRAINED, gradients), BUFFERS: weights.buffers}
    return Update(tuple(task.client for task in tasks), total, tensors, mean_loss(losses.sums, tasks))


class _MixingDetector(TorchFunctionMode):
    """Detects code like `if x.sum() > 0` or `x[:, : lengths.max()]`, which mixes examples only on some batches."""

    triggered = False

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = (linear if func is F.linear else func)(*args, **(kwargs or {}))
        reduces_all = isinstance(result, Tensor) and not result.ndim and any(getattr(arg, "ndim", 0) for arg in args)
        self.triggered |= reduces_all or getattr(func, "__name__", "") in _UNSAFE_CALLS
        return result


@torch.no_grad()
def _same_alone(context: StackContext, inputs: Any, rows: slice, output: Any) -> bool:
    replica = context.replica
    return same_alone(output, rows, context.objective.forward(replica.module, inputs), replica.autocast)


def _has_custom_backward(loss: Tensor) -> bool:
    pending: list[Any] = [loss.grad_fn]
    seen: set[Any] = {None}
    while pending:
        if (node := pending.pop()) not in seen:
            if isinstance(node, BackwardCFunction) and not isinstance(node, _LINEAR_BACKWARDS):
                return True
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return False
