"""A stand-in for a layer's output, so that the layer and the calls after it can be computed together and faster."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor

from covey.core.tree import METADATA, map_tensors

_is_eager = ContextVar("is_eager", default=False)
_is_scoring = ContextVar("is_scoring", default=False)


def may_defer() -> bool:
    return torch.is_grad_enabled() and not _is_eager.get()


@contextmanager
def nothing_deferred() -> Iterator[None]:
    token = _is_eager.set(True)
    try:
        yield
    finally:
        _is_eager.reset(token)


def is_scoring() -> bool:
    return _is_scoring.get() and not torch.is_grad_enabled()


@contextmanager
def scoring(defers: bool) -> Iterator[None]:
    """Lets logits be deferred without gradients too, as in an evaluation."""
    token = _is_scoring.set(defers)
    try:
        yield
    finally:
        _is_scoring.reset(token)


@dataclass
class Origin:
    """What all the stand-ins that stem from one call of a layer share."""

    input: Tensor
    weight: Tensor
    bias: Tensor | None
    is_computed: bool = False
    """Whether the real output exists. It may then have been changed in place, so no stand-in counts any more."""
    stand_ins: list["weakref.ref[Deferred]"] = field(default_factory=list)
    is_scoring: bool = False
    memo: Any = None
    """A result that several stand-ins may need."""


class Deferred(Tensor):
    """A lazy tensor. A call that `_deferred` does not handle gets the real tensor, so no model needs a change."""

    def __new__(cls, shape: Sequence[int], origin: Origin, *_: Any) -> Self:
        return Tensor._make_wrapper_subclass(cls, shape, dtype=origin.input.dtype, device=origin.input.device)

    def __init__(self, shape: Sequence[int], origin: Origin, compute: Callable[[], Tensor]) -> None:
        self.origin, self._compute = origin, compute
        self._real: Tensor | None = None
        origin.stand_ins.append(weakref.ref(self))

    def computed(self) -> Tensor:
        """Returns the real tensor. The origin's other stand-ins are computed too, since the caller may change it."""
        if not self.origin.is_computed:
            self.origin.is_computed = True
            for reference in self.origin.stand_ins:
                if (stand_in := reference()) is not None:
                    stand_in.computed()
        if self._real is None:
            with torch.set_grad_enabled(not self.origin.is_scoring):
                self._real = self._compute()
        return self._real

    def _deferred(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Returns the result of `func(self, *args, **kwargs)` if that needs no real tensor, and otherwise None."""
        raise NotImplementedError

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in METADATA or func is Tensor.stride:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        is_open = args and type(args[0]) is cls and not args[0].origin.is_computed
        if (
            is_open
            and torch.is_grad_enabled() != args[0].origin.is_scoring
            and (result := args[0]._deferred(func, args[1:], kwargs)) is not None
        ):
            return result
        args, kwargs = map_tensors(lambda leaf: leaf.computed() if isinstance(leaf, Deferred) else leaf, (args, kwargs))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise RuntimeError(f"{func} bypasses __torch_function__, and cannot be given a layer's deferred output")
