"""One client's gradient on one batch, in a form that can be traced: no value is read, and no shape depends on one."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from covey.core import Role, SGDSettings, Slot
from covey.core.metrics import IGNORED
from covey.core.tree import cloned, map_tensors, tensors_of
from covey.engine.objective import BatchLoss, Objective
from covey.engine.replica import Replica
from covey.engine.stacked.copies import along_rows


class StepResult(NamedTuple):
    gradients: Sequence[Tensor | None]
    buffers: Sequence[Tensor]
    loss_sums: Tensor
    """The batch's total loss, and its divisor."""


def client_step(
    replica: Replica,
    objective: Objective,
    sgd: SGDSettings,
    tensors: Mapping[Slot, Tensor],
    start: Mapping[Slot, Tensor],
    batch: Any,
    length: Tensor | None,
) -> StepResult:
    """Runs the module on `tensors` in place of its own. With a `length`, the rows from there on are padding."""
    layout, (inputs, targets) = replica.layout, cloned(batch)  # a model may change its inputs in place
    trained = {slot: tensors[slot].detach().requires_grad_() for slot in layout[Role.TRAINED]}
    buffers = {slot: tensors[slot].clone() for slot in layout[Role.AVERAGED]}
    with replica.substituted({**tensors, **trained, **buffers}), torch.enable_grad():
        output = objective.forward(replica.module, inputs)
        if length is not None and (ignored := _ignored_label(objective, targets)) is not None:
            is_real = torch.arange(len(targets), device=targets.device) < length
            targets, length = torch.where(along_rows(is_real, targets), targets, ignored), None
        loss = objective.loss(output, targets, len(tensors_of(batch)[0]))
        roots, incoming, loss_sums = [loss.value], [torch.ones_like(loss.value)], _sums(loss)
        if length is not None:
            roots, incoming, loss_sums = _without_padding(objective, output, targets, length, loss_sums)
        if sgd.penalty:
            parameters = {slot: tensor for slot, tensor in tensors.items() if slot.is_parameter}
            now, before = ({slot.name: t for slot, t in {**parameters, **new}.items()} for new in (trained, start))
            roots.append(sgd.penalty(now, before))
            incoming.append(torch.ones_like(roots[-1]))
        gradients = torch.autograd.grad(roots, list(trained.values()), incoming, allow_unused=True)
        return StepResult(gradients, [replica.current(slot).detach() for slot in buffers], loss_sums)


def _ignored_label(objective: Objective, targets: Any) -> int | None:
    """Returns the label that leaves a row out, if the loss is torch's plain cross-entropy. It masks at no cost."""
    loss = objective._loss
    if not isinstance(targets, Tensor) or targets.dtype is not torch.int64:
        return None
    if type(loss) is nn.CrossEntropyLoss and loss.weight is None:
        return loss.ignore_index if loss.reduction == "mean" and not loss.label_smoothing else None
    return IGNORED if objective.is_plain_cross_entropy else None


def _sums(loss: BatchLoss) -> Tensor:
    """Computes `loss.pooled()` without leaving the device."""
    value = loss.value.detach().double()
    divisor = torch.zeros_like(value) + loss.divisor
    return torch.stack([torch.where(divisor != 0, value if loss.is_sum else value * divisor, 0), divisor.detach()])


def _without_padding(
    objective: Objective, output: Any, targets: Any, length: Tensor, padded_sums: Tensor
) -> tuple[list[Tensor], list[Tensor], Tensor]:
    """Returns the outputs, their gradients and the loss's sums, for the loss of the first `length` rows.

    That is the mean of each row's own loss, weighted by its divisor. A loss that couples its rows is no such mean. So
    each step checks this on the padded batch, and gives NaN if it does not hold.
    """
    outputs = tensors_of(output)
    roots = [tensor for tensor in outputs if tensor.requires_grad]
    others = [tensor for tensor in outputs if not tensor.requires_grad]

    def row_loss(root_rows: list[Tensor], other_rows: list[Tensor], target_rows: list[Tensor]) -> tuple[Tensor, Tensor]:
        pairs = zip([*roots, *others, *tensors_of(targets)], [*root_rows, *other_rows, *target_rows], strict=True)
        rows = {id(tensor): row[None] for tensor, row in pairs}
        loss = objective.loss(*map_tensors(lambda tensor: rows[id(tensor)], (output, targets)))
        return loss.value, _sums(loss)

    gradients, sums = torch.vmap(torch.func.grad(row_loss, has_aux=True), randomness="different")(
        [root.detach() for root in roots], others, tensors_of(targets)
    )
    is_mean_of_rows = torch.isclose(sums.sum(0), padded_sums, rtol=1e-4, atol=1e-6 * len(sums)).all()
    sums = torch.where((torch.arange(len(sums), device=sums.device) < length)[:, None], sums, 0)
    divisors = sums[:, 1]
    factors = torch.where(
        is_mean_of_rows, divisors / (1 if objective.conventions.loss_is_sum else divisors.sum()), torch.nan
    )

    def scaled(gradient: Tensor) -> Tensor:
        has_terms = along_rows(divisors, gradient) != 0
        return torch.where(has_terms, gradient * along_rows(factors.to(gradient.dtype), gradient), 0)

    return roots, [scaled(gradient) for gradient in gradients], sums.sum(0)
