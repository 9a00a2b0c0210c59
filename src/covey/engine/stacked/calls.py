"""Finds the calls of a forward pass that must be made for each client, and the axes on which they have the examples.

These are the calls that draw random numbers or use a trained tensor. One example is passed through the model twice and
then three times over, and a length that grows from 2n to 3n is one that counts examples.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, resolve_name

from covey.core.tree import METADATA, leaves
from covey.engine.stacked.obstacles import Unstackable

VALUE_READS = {"__bool__", "__float__", "__int__", "__index__", "item", "tolist", "numpy", "_pack_padded_sequence"}


class Axis(NamedTuple):
    """Where a tensor has its examples. For an integer that counts them, such as a size, `dim` is 0."""

    dim: int
    per_example: int


class Call(NamedTuple):
    draws: bool
    arguments: tuple[Axis | None, ...]
    results: tuple[Axis | None, ...]
    absent: frozenset[int]
    """The arguments that were None, as a mask is for a batch without padding."""

    def axes(self, arguments: Sequence[Any], examples: int) -> list[Axis | None]:
        """Returns the axis of each of these leaves, after checking that it holds this many examples."""
        if len(arguments) != len(self.arguments):
            raise Unstackable("its forward pass makes other calls for some batches")
        axes = list(self.arguments)
        for index, (argument, axis) in enumerate(zip(arguments, axes, strict=True)):
            if index in self.absent and isinstance(argument, Tensor):
                axes[index] = Axis(0, 1) if argument.shape[:1] == (examples,) else None
            elif argument is None:
                axes[index] = None
            elif axis and _lengths(argument)[axis.dim : axis.dim + 1] != (axis.per_example * examples,):
                raise Unstackable("a layer gets more rows from some examples than from others")
        return axes


@dataclass(frozen=True)
class CallPlan:
    """Functions are known by name, since not all of torch's can be sent to a worker."""

    calls: Mapping[str, Sequence[Call]] = field(default_factory=dict)
    """In order: all calls of a function that ever draws, and of any other the calls that use a trained tensor."""
    drawing: frozenset[str] = frozenset()
    draws_outside_model: bool = False
    """Whether reading the data or computing the loss draws random numbers."""
    count: int = 0
    """The number of torch calls in a forward pass."""
    mixing: str | None = None
    """A function by which the forward pass reduces over the examples, if there is one."""


class CallCounter:
    """Follows the plan through one forward pass."""

    def __init__(self, plan: CallPlan) -> None:
        self._plan, self.counts = plan, Counter[str]()

    def may_draw(self, function: Any) -> bool:
        return bool(self._plan.drawing) and function_name(function) in self._plan.drawing

    def next(self, function: Any) -> Call:
        name = function_name(function)
        calls, index = self._plan.calls.get(name, ()), self.counts[name]
        if index == len(calls):
            raise Unstackable(f"its forward pass calls {name} more often for some batches")
        self.counts[name] += 1
        return calls[index]


_names: dict[Any, str] = {}


def function_name(function: Any) -> str:
    if function not in _names:
        _names[function] = resolve_name(function) or getattr(function, "__name__", "a function")
    return _names[function]


def plan_calls(runs: Sequence[Callable[[], object]], trained: Collection[Tensor]) -> CallPlan:
    """Traces two forward passes, of 2 and 3 equal examples. If they have the same size, no axis is found."""
    traces = []
    for run in runs:
        with _Trace() as trace:
            run()
        traces.append(trace.calls)
    if [call.function for call in traces[0]] != [call.function for call in traces[1]]:
        traces[1] = traces[0]
    drawing = frozenset(function_name(call.function) for call in traces[0] if call.draws)
    per_client, calls, mixing = set(map(id, trained)), dict[str, list[Call]](), None
    for small, large in zip(*traces, strict=True):
        name, absent = (
            function_name(small.function),
            (i for i, argument in enumerate(small.arguments) if argument is None),
        )
        arguments, results = (tuple(_axes(*pair)) for pair in zip(small.lengths, large.lengths, strict=True))
        is_per_client = small.draws or not per_client.isdisjoint(map(id, small.arguments))
        if is_per_client or name in drawing:
            calls.setdefault(name, []).append(Call(small.draws, arguments, results, frozenset(absent)))
        if is_per_client:
            pairs = zip(small.results, results, strict=True)
            per_client |= {id(result) for result, axis in pairs if isinstance(result, Tensor) and not axis}
        elif arguments[:1] != (None,) and reads_batch(small.function, small.arguments, small.results):
            mixing = mixing if is_vote(small.function, small.arguments[0]) else name
    return CallPlan(calls, drawing, count=len(traces[0]), mixing=mixing)


def reads_batch(function: Any, arguments: Sequence[Any], results: Sequence[Any]) -> bool:
    """Whether the call turns a tensor into one value, or into Python's values."""
    if not (arguments and isinstance(arguments[0], Tensor) and arguments[0].ndim):
        return False
    name = getattr(function, "__name__", "")
    is_scalar = bool(results) and isinstance(results[0], Tensor) and not results[0].ndim and not name.startswith("new")
    return is_scalar or name in VALUE_READS or name == "__contains__"


def is_vote(function: Any, tensor: Tensor) -> bool:
    """Whether the clients of a batch often agree on this reduction, as on whether their masks hide any token."""
    name = function.__name__
    return name in ("all", "any", "__contains__") or (name in ("max", "min", "sum") and not tensor.is_floating_point())


class _Traced(NamedTuple):
    function: Any
    draws: bool
    arguments: list[Any]
    results: list[Any]
    lengths: tuple[list[tuple[int, ...]], list[tuple[int, ...]]]
    """The shapes of the arguments and of the results, recorded since a later call may change one in place."""


class _Trace(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[_Traced] = []

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in METADATA:
            return func(*args, **(kwargs or {}))
        arguments, before = list(leaves((args, kwargs or {}))), torch.get_rng_state()
        lengths, result = list(map(_lengths, arguments)), func(*args, **(kwargs or {}))
        results, draws = list(leaves(result)), not torch.get_rng_state().equal(before)
        self.calls.append(_Traced(func, draws, arguments, results, (lengths, list(map(_lengths, results)))))
        return result


def _lengths(leaf: Any) -> tuple[int, ...]:
    return tuple(leaf.shape) if isinstance(leaf, Tensor) else (leaf,) if type(leaf) is int else ()


def _axes(small: Sequence[tuple[int, ...]], large: Sequence[tuple[int, ...]]) -> Iterator[Axis | None]:
    for two, three in zip(small, large if len(large) == len(small) else small, strict=True):
        pairs = enumerate(zip(two, three, strict=False))
        yield next((Axis(dim, one // 2) for dim, (one, other) in pairs if one and 3 * one == 2 * other), None)
