"""Replaces the parts of a traced step that are slow under vmap with kernels for all clients at once."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from covey.engine.stacked.batching import across_clients, is_per_client, stack_size

aten = torch.ops.aten

_WIDE = 64
"""With this many channels, cuDNN's grouped convolutions are faster channels-last: up to 18 times on small images."""
_NONE, _MEAN = 0, 1
"""torch's numbers for a loss's reductions."""


def use_stacked_kernels(graph: Graph) -> set[int]:
    """Returns the positions of the graph's arguments that are best stored channels-last."""
    for node in graph.nodes:
        if node.target in (aten.detach.default, aten.alias.default):  # autograd's, which mean nothing in a trace
            node.replace_all_uses_with(node.args[0])
    graph.eliminate_dead_code()
    for node in reversed(graph.nodes):
        if node.target is aten.add.Tensor and node.users:
            _join_products(graph, node)
    filters = dict[Node, Any]()
    for node in graph.nodes:
        if node.target in _CONVOLUTIONS:
            kernel, position = _CONVOLUTIONS[node.target]
            if len(shape := _shape(node.args[position])) == 4 and shape[1] >= _WIDE:
                node.target, filters[node] = kernel, node.args[position]
        elif node.target in _LOSSES:
            kernel, position = _LOSSES[node.target]
            scores, _, class_weights, reduction = node.args[position : position + 4]
            if len(_shape(scores)) == 2 and class_weights is None and reduction == _MEAN:
                node.target = kernel
    arguments = enumerate(graph.find_nodes(op="placeholder"))
    return {at for at, node in arguments if node.users and all(filters.get(user) is node for user in node.users)}


def _shape(node: Any) -> torch.Size:
    return torch.Size(node.meta["val"].shape)


def _join_products(graph: Graph, total: Node) -> None:
    """Makes one product of a sum of thin ones, such as a recurrent matrix's gradient with its term for each step."""
    terms = list(_terms(total))
    if len(terms) < 3 or any(term.target is not aten.mm.default or len(term.users) > 1 for term, _ in terms):
        return
    rows, columns = shape = _shape(terms[0][0])
    if any((_shape(term), is_transposed) != (shape, terms[0][1]) for term, is_transposed in terms):
        return
    if any(_shape(term.args[0])[1] * (rows + columns) > rows * columns for term, _ in terms):
        return
    lefts, rights = ([term.args[side] for term, _ in terms] for side in (0, 1))
    with graph.inserting_before(total):
        factors = graph.call_function(aten.cat.default, (lefts, 1)), graph.call_function(aten.cat.default, (rights, 0))
        product = graph.call_function(aten.mm.default, factors)
        product = graph.call_function(aten.t.default, (product,)) if terms[0][1] else product
    product.meta = total.meta
    total.replace_all_uses_with(product)
    graph.eliminate_dead_code()


def _terms(total: Node) -> Iterator[tuple[Node, bool]]:
    """Yields what a sum adds up, each with whether it is transposed. A partial sum that is used again is one term."""
    pending = [(total, False)]
    while pending:
        node, is_transposed = pending.pop()
        parts = [part for part in node.args if isinstance(part, Node)]
        is_plain = (node is total or len(node.users) == 1) and len(parts) == len(node.args) and not node.kwargs
        if is_plain and node.target in (aten.add.Tensor, aten.t.default):
            pending += [(part, is_transposed ^ (node.target is aten.t.default)) for part in parts]
        else:
            yield node, is_transposed


def _convolution(images: Tensor, filters: Tensor, bias: Tensor | None, *options: Any) -> Any:
    """Each client is a group of one convolution, as under vmap, but channels-last."""
    if not is_per_client(filters):
        return aten.convolution(images, filters, bias, *options)
    clients, (*geometry, groups) = stack_size(), options

    def grouped(images: Tensor, filters: Tensor, bias: Tensor | None) -> Tensor:
        bias = None if bias is None else bias.flatten()
        return _from_groups(
            aten.convolution(_as_groups(images), _joined(filters), bias, *geometry, groups * clients), clients
        )

    return across_clients(grouped, clients, images, filters, bias)


def _convolution_backward(
    gradient: Tensor, images: Tensor, filters: Tensor, bias_shape: Sequence[int] | None, *options: Any
) -> Any:
    if not is_per_client(filters):
        return aten.convolution_backward(gradient, images, filters, bias_shape, *options)
    clients, (*geometry, groups, (for_images, for_filters, for_bias)) = stack_size(), options

    def grouped(gradient: Tensor, images: Tensor, filters: Tensor) -> list[Tensor | None]:
        tensors, wanted = (_as_groups(gradient), _as_groups(images), _joined(filters)), [for_images, for_filters, False]
        of_images, of_filters, _ = aten.convolution_backward(*tensors, None, *geometry, groups * clients, wanted)
        return [
            _from_groups(of_images, clients) if for_images else None,
            of_filters.unflatten(0, (clients, -1)) if for_filters else None,
            gradient.sum((1, 3, 4)) if for_bias else None,
        ]

    return across_clients(grouped, clients, gradient, images, filters)


def _as_groups(images: Tensor) -> Tensor:
    """From (clients, rows, channels, height, width) to (rows, all clients' channels, height, width)."""
    return images.permute(1, 3, 4, 0, 2).contiguous().flatten(3).permute(0, 3, 1, 2)


def _from_groups(images: Tensor, clients: int) -> Tensor:
    """Undoes `_as_groups`. The result is contiguous, as it was in the trace, since some kernels take that on trust."""
    return torch.unflatten(images, 1, (clients, -1)).transpose(0, 1).contiguous()


def _joined(filters: Tensor) -> Tensor:
    return filters.flatten(0, 1).contiguous(memory_format=torch.channels_last)


def _mean_nll(scores: Tensor, labels: Tensor, _: None, __: int, ignored: int) -> Any:
    """Computes each client's mean NLL. vmap's version takes twice the kernels, and three passes for its gradient."""

    def of_all(scores: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        losses, _ = aten.nll_loss_forward(scores.flatten(0, 1), labels.flatten(), None, _NONE, ignored)
        counts = (labels != ignored).sum(1, dtype=scores.dtype)
        return losses.view(labels.shape).sum(1) / counts, counts

    return across_clients(of_all, stack_size(), scores, labels)


def _mean_nll_backward(
    gradient: Tensor, scores: Tensor, labels: Tensor, _: None, __: int, ignored: int, count: Tensor
) -> Any:
    def of_all(share: Tensor, scores: Tensor, labels: Tensor) -> Any:
        shares, rows = share[:, None].expand(labels.shape).flatten(), scores.flatten(0, 1)
        return aten.nll_loss_backward(shares, rows, labels.flatten(), None, _NONE, ignored, share[0]).view(scores.shape)

    return across_clients(of_all, stack_size(), gradient / count, scores, labels)


# Each has its replacement, and the position of the filters or the scores among its arguments.
_CONVOLUTIONS: dict[Any, tuple[Any, int]] = {
    aten.convolution.default: (_convolution, 1),
    aten.convolution_backward.default: (_convolution_backward, 2),
}
_LOSSES: dict[Any, tuple[Any, int]] = {
    aten.nll_loss_forward.default: (_mean_nll, 0),
    aten.nll_loss_backward.default: (_mean_nll_backward, 1),
}
