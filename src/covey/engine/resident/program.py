"""Traces one client's step into a graph of torch's kernels, and runs that for many clients at once under vmap.

The trace is made on fake CPU tensors, which have shapes and no values. So a step that reads a value fails to trace, and
every device gets the same graph. It holds no recurrent layer, fused attention or custom autograd function, only the
plain kernels that they stand for, and so it can be stacked where the module could not.
"""

import copy
import functools
import math
import warnings
from collections.abc import Callable, Iterator, Sequence, Set
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from covey.core import Role, SGDSettings
from covey.core.randomness import python_draws
from covey.core.tree import map_tensors, tensors_of, with_leaves
from covey.engine.objective import Objective
from covey.engine.replica import Replica
from covey.engine.resident.draws import FromUniforms, keyed_uniforms
from covey.engine.resident.gradient import StepResult, client_step
from covey.engine.resident.kernels import use_stacked_kernels
from covey.engine.stacked.batching import for_each_client
from covey.engine.stacked.obstacles import Unstackable

aten = torch.ops.aten

Uniforms = Callable[[Tensor, int, Sequence[int]], Tensor]


def _positions(base: Tensor, size: Sequence[int], stride: Sequence[int], offset: int | None) -> Tensor:
    if not base.is_contiguous() or base.storage_offset():
        raise Unstackable("its step depends on how a tensor lies in memory, by as_strided")
    axes = (torch.arange(length) * step for length, step in zip(size, stride, strict=True))
    return functools.reduce(lambda total, axis: total[..., None] + axis, axes, torch.full((), offset or 0))


_DECOMPOSITIONS: dict[Any, Callable[..., Tensor]] = {
    # vmap has no rule for it.
    aten.copy.default: lambda target, source, _=False: source.to(target.dtype).expand(target.shape).contiguous(),
    # vmap would join the clients' tables, so that a bad id reads a neighbour's.
    aten.embedding.default: lambda table, ids, *_: table.index_select(0, ids.reshape(-1)).view(*ids.shape, -1),
    # Stacked tensors have other strides. Autograd calls these two for a view that was changed in place.
    aten.as_strided.default: lambda base, size, stride, offset=None: base.flatten()[
        _positions(base, size, stride, offset)
    ],
    aten.as_strided_scatter.default: lambda base, values, size, stride, offset=None: (
        base.flatten().index_put([_positions(base, size, stride, offset)], values).view(base.shape)
    ),
}
_REBUILT_BY_RECURRENT_LAYERS = ("_flat_weights", "_flat_weight_refs")


@dataclass(frozen=True)
class Program:
    graph: torch.fx.GraphModule
    reached: Sequence[bool]
    """For each trained tensor, whether it gets a gradient."""
    draws: bool
    channels_last: Set[int]
    """The positions of the trained tensors that are best stored so."""

    def __call__(
        self,
        stacked: Sequence[Tensor],
        shared: Sequence[Tensor],
        batch: Sequence[Tensor],
        lengths: Tensor,
        seeds: Tensor,
        uniforms: Uniforms = keyed_uniforms,
    ) -> StepResult:
        """Computes each client's step. All but `shared` have the clients on their first axis.

        `stacked` are the trained and the averaged tensors, and `shared` the frozen ones and the round's trained ones.
        """

        def step(stacked: list[Tensor], batch: list[Tensor], length: Tensor, seed: Tensor) -> Any:
            return self.graph(*stacked, *shared, *batch, length, lambda first, shape: uniforms(seed, first, shape))

        *results, loss_sums = for_each_client(step, len(seeds), list(stacked), list(batch), lengths, seeds)
        return StepResult([results.pop(0) if reached else None for reached in self.reached], results, loss_sums)

    def to(self, device: torch.device) -> "Program":
        graph = copy.deepcopy(self.graph.graph)
        for node in graph.nodes:
            if "device" in node.kwargs:
                node.update_kwarg("device", device)
        names = (node.target for node in graph.find_nodes(op="get_attr"))
        constants = {name: getattr(self.graph, name).detach().to(device) for name in names}
        return replace(self, graph=torch.fx.GraphModule(constants, graph))


@contextmanager
def plain_kernels() -> Iterator[None]:
    """Makes attention and recurrent layers run as the products and elementwise kernels that they stand for."""
    backends: Any = torch.backends
    before = backends.mkldnn.enabled, backends.cudnn.enabled
    try:
        backends.mkldnn.enabled = backends.cudnn.enabled = False
        with sdpa_kernel(SDPBackend.MATH), warnings.catch_warnings(action="ignore"):
            yield
    finally:
        backends.mkldnn.enabled, backends.cudnn.enabled = before


def trace(replica: Replica, objective: Objective, sgd: SGDSettings, batch: Any, is_masked: bool) -> Program:
    """Returns the step for batches of this one's shape, or raises `Unstackable`. It overwrites the CPU replica."""
    from torch._subclasses import fake_tensor
    from torch.fx.experimental.proxy_tensor import make_fx

    layout, reached = replica.layout, list[bool]()
    slots = [*layout[Role.TRAINED], *layout[Role.AVERAGED], *layout[Role.FROZEN]]

    def step(*given: Tensor) -> list[Tensor]:
        rest = iter(given)
        tensors, start = ({slot: next(rest) for slot in group} for group in (slots, layout[Role.TRAINED]))
        with FromUniforms(lambda shape: torch.rand(list(shape), dtype=torch.float32)):
            rows = with_leaves(batch, rest)
            result = client_step(replica, objective, sgd, tensors, start, rows, next(rest) if is_masked else None)
        reached.extend(gradient is not None for gradient in result.gradients)
        return tensors_of(result)

    for slot in layout[Role.TRAINED]:  # a closure may still point at them, and NaN exposes any such use
        replica.tensors[slot].detach().fill_(math.nan)
    tensors = [replica.tensors[slot] for slot in (*slots, *layout[Role.TRAINED])]
    examples, before = [*tensors, *tensors_of(batch), torch.tensor(0)], python_draws()
    try:
        with plain_kernels(), fake_tensor.FakeTensorMode(allow_non_fake_inputs=True):
            fakes = map_tensors(lambda tensor: torch.empty(tensor.shape, dtype=tensor.dtype), examples)
            graph = make_fx(torch.func.functionalize(make_fx(step)(*fakes)), _DECOMPOSITIONS)(*fakes)
        if changed := replica.attributes.changed(ignored=_REBUILT_BY_RECURRENT_LAYERS):
            raise Unstackable(f"its forward pass sets the attribute {changed!r}")
    except (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException) as error:
        raise Unstackable(f"its step has to wait for a tensor's values, in {error.func.__name__}") from error
    finally:
        replica.attributes.restore()
    if python_draws() != before:
        raise Unstackable("its step draws from Python's or NumPy's generator, which a replay would not do again")
    channels_last = use_stacked_kernels(graph.graph)
    return Program(graph, reached, _rewrite(graph), channels_last)


def _rewrite(module: torch.fx.GraphModule) -> bool:
    """Fits the graph for vmap, and has it draw through one more argument. Returns whether it draws at all."""
    graph, words = module.graph, 0
    with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
        draw = graph.placeholder("draw")
    for node in graph.nodes:
        node.meta.clear()  # its fake tensors
        if node.target in (aten.view.default, aten._unsafe_view.default):  # stacked tensors have other strides
            node.target = aten.reshape.default
        elif node.target is aten.rand.default:
            node.op, node.target, node.args, node.kwargs = "call_method", "__call__", (draw, words, node.args[0]), {}
            words += 2**40  # so that a row's draws do not depend on the size of an earlier draw
        elif isinstance(node.target, torch._ops.OpOverload):
            if torch.Tag.nondeterministic_seeded in node.target.tags:
                raise Unstackable(f"it draws random numbers by {node.target.__name__}, which has no keyed form")
            if node.target._schema.is_mutable:
                raise Unstackable("its forward pass changes a tensor that is not an averaged buffer")
    module.recompile()
    return words > 0
