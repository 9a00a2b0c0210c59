"""One module that is reused for client after client."""

import functools
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from covey.core import Role, Slot, State, Weights
from covey.core.layout import as_real
from covey.core.randomness import PrivateGenerators
from covey.core.tree import checksum, dense_parts
from covey.engine.convolutions import speed_up
from covey.engine.device import CPU, enable_autocast
from covey.engine.model_spec import ModelSpec

_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")


class Replica:
    """A worker's model. `reset` removes every trace of the last client, so results do not depend on scheduling."""

    def __init__(
        self, model_spec: ModelSpec, device: torch.device = CPU, channels_last: bool = False, autocast: bool = False
    ) -> None:
        self.layout, self._fixed, self.device, self.autocast = model_spec.layout, model_spec.fixed, device, autocast
        self.module, self.channels_last = model_spec.build().train(), channels_last
        self.owners = {slot: slot.owners(self.module) for slot in self.layout.slots}
        if device != CPU:
            self.module.to(device)
            for slot, owners in self.owners.items():  # `to` unties tied buffers, so tie them again
                for owner, name in owners[1:]:
                    setattr(owner, name, slot.of(self.module))
        if channels_last:
            speed_up(self.module)
        self.tensors = {slot: slot.of(self.module) for slot in self.layout.slots}
        self.parameters = [self.tensors[slot] for slot in self.layout.stepped]
        self.generators = PrivateGenerators(self.module)
        self._prepare_batch_norms()
        if autocast:
            enable_autocast(self.module, device)
        self.attributes = AttributeSnapshot(self.module)
        self._versions: dict[Slot, int] = {}

    @torch.no_grad()
    def reset(self, weights: Weights, local: State | None = None) -> None:
        self.attributes.restore()
        for slot, parameter in zip(self.layout.stepped, self.parameters, strict=True):
            parameter.grad, parameter.requires_grad = None, slot.requires_grad
        for slot in self.layout[Role.AVERAGED]:
            slot.resized(self.tensors[slot])
        for role, vector in zip((Role.TRAINED, Role.AVERAGED), weights, strict=True):
            self.layout.assign(role, (self.tensors[slot] for slot in self.layout[role]), vector)
        for slot in self.layout[Role.LOCAL]:
            self.tensors[slot].copy_((local or self._fixed)[slot.name])
        for slot in self.layout[Role.FROZEN]:
            tensor = self.tensors[slot]
            # A frozen backbone is too large to copy for each client, so it is restored only if it was touched.
            if not slot.is_parameter or self._versions.get(slot) != tensor._version:
                tensor.grad = None
                self._fixed.restore(slot.name, slot.resized(tensor).requires_grad_(False))
                self._versions[slot] = tensor._version

    @torch.no_grad()
    def personalize(self, tensors: State) -> None:
        """Writes a client's own tensors over the shared ones, whatever their role, until the next `reset`."""
        for slot, tensor in self.tensors.items():
            if slot.name in tensors:
                tensor.copy_(tensors[slot.name])

    def invalidate_frozen(self) -> None:
        """Makes the next `reset` restore every frozen tensor. User code can change one unnoticed, through `.data`."""
        self._versions.clear()

    @torch.no_grad()
    def unsent_changes(self, *, thorough: bool) -> list[Slot]:
        """Returns the frozen tensors that have changed since `reset`, and the buffers that have changed their shape.

        Unless it is `thorough`, a parameter is compared only if torch has counted a write to it.
        """
        changed = [slot for slot in self.layout[Role.AVERAGED] if self.current(slot).shape != slot.shape]
        for slot in self.layout[Role.FROZEN]:
            tensor = self.current(slot)
            is_untouched = tensor is self.tensors[slot] and self._versions.get(slot) == tensor._version
            if (thorough or not is_untouched) and not _equal(tensor, self._fixed[slot.name]):
                changed.append(slot)
        return changed

    def current(self, slot: Slot) -> Tensor:
        """Returns the tensor that the module has in this place now. `forward` may have replaced it."""
        tensor: Tensor = getattr(*self.owners[slot][0])
        return tensor

    def read(self, role: Role) -> Tensor:
        return self.flatten(role, map(self.current, self.layout[role]))

    @torch.no_grad()
    def change_since(self, start: Tensor) -> Tensor:
        """Returns `start - read(Role.TRAINED)`, in one pass."""
        layout, delta = self.layout, self.layout.empty(Role.TRAINED, self.device)
        views = layout.split(Role.TRAINED, start), layout.split(Role.TRAINED, delta)
        for slot, before, change in zip(layout[Role.TRAINED], *views, strict=True):
            torch.sub(before, as_real(self.current(slot).to_dense()), out=change)
        return delta

    def flatten(self, role: Role, tensors: Iterable[Tensor | None]) -> Tensor:
        return self.layout.flatten(role, tensors, self.device)

    def joined(self, tensors: Iterable[Tensor | None], start: int = 0) -> Tensor:
        """Joins a tensor for each of `parameters`, from `start` on, for a trial to compare. None stands for zeros."""
        pairs, dtype = [*zip(tensors, self.parameters, strict=True)][start:], self.layout.dtype(Role.TRAINED)
        dense = (torch.zeros_like(parameter) if tensor is None else tensor.to_dense() for tensor, parameter in pairs)
        flat = (as_real(tensor.detach()).flatten().to(dtype) for tensor in dense)
        return torch.cat([torch.empty(0, dtype=dtype, device=self.device), *flat])

    def copy_of(self, slots: Iterable[Slot]) -> State:
        tensors = {slot.name: self.current(slot) for slot in slots}
        return {name: tensor.detach().clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}

    @contextmanager
    def substituted(self, tensors: Mapping[Slot, Tensor]) -> Iterator[None]:
        """Swaps these tensors in for the module's. One that `forward` replaces is left, and shows as changed."""
        places = [
            (owner._parameters if slot.is_parameter else owner._buffers, name, slot)
            for slot in tensors
            for owner, name in self.owners[slot]
        ]
        for table, name, slot in places:
            table[name] = tensors[slot]  # type: ignore[assignment]
        try:
            yield
        finally:
            for table, name, slot in places:
                if table[name] is tensors[slot]:
                    table[name] = self.tensors[slot]  # type: ignore[assignment]

    def _prepare_batch_norms(self) -> None:
        frozen = {id(self.tensors[slot]) for slot in self.layout[Role.FROZEN]}
        for layer in self.module.modules():
            if isinstance(layer, _BatchNorm):
                if id(layer.running_mean) in frozen:
                    layer.eval()
                layer.forward = functools.partial(_normalize, layer)  # type: ignore[method-assign]


def _equal(tensor: Tensor | None, fixed: Tensor) -> bool:
    """Whether they are equal, with NaN equal to itself."""
    if tensor is None or tensor.shape != fixed.shape:
        return False
    pairs = zip(dense_parts(tensor), dense_parts(fixed.to(tensor.device)), strict=True)
    return all(one.equal(other) or checksum(one) == checksum(other) for one, other in pairs)


def _normalize(layer: _BatchNorm, inputs: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Runs BatchNorm, also on a single example. That has no variance, so the running statistics normalize it."""
    forward = functools.partial(type(layer).forward, layer)
    if inputs.ndim < 2 or inputs.numel() != inputs.shape[1]:
        return forward(inputs, *args, **kwargs)
    if layer.running_mean is None:
        return forward(torch.cat([inputs, inputs]), *args, **kwargs)[:1]
    training, layer.training = layer.training, False
    try:
        return forward(inputs, *args, **kwargs)
    finally:
        layer.training = training


class AttributeSnapshot:
    """A snapshot of every submodule's Python attributes and their contents, and of each parameter's marks and hooks."""

    def __init__(self, module: nn.Module) -> None:
        self.save(module)

    def save(self, module: nn.Module) -> None:
        self._containers: list[tuple[str, Any, Any]] = []
        self._tensors: list[tuple[Tensor, Tensor]] = []
        for name, parameter in module.named_parameters():
            self._containers.append((f"{name}.", vars(parameter), dict(vars(parameter))))
        self._hooks = [(p, kind, dict(getattr(p, kind) or {})) for p in module.parameters() for kind in _HOOKS]
        for path, layer in module.named_modules():
            prefix = f"{path}." if path else ""
            self._containers.append((prefix, vars(layer), dict(vars(layer))))
            for name, value in vars(layer).items():
                if isinstance(value, list | dict | set):
                    self._containers.append((prefix + ("" if name[0] == "_" else f"{name}."), value, value.copy()))
                elif isinstance(value, Tensor) and not value.requires_grad and value.is_contiguous():
                    self._tensors.append((value, value.clone()))

    def restore(self) -> None:
        for _, container, saved in self._containers:
            if container or saved:
                container.clear()
                container.extend(saved) if isinstance(container, list) else container.update(saved)
        for parameter, kind, saved in self._hooks:
            if hooks := getattr(parameter, kind):
                hooks.clear()
                hooks.update(saved)
        for tensor, saved in self._tensors:
            tensor.copy_(saved)

    def changed(self, ignored: Collection[str] = ()) -> str | None:
        """Returns the name of an attribute that differs from the snapshot, if any."""
        for prefix, container, saved in self._containers:
            if not container and not saved:  # most are torch's tables of hooks
                continue
            if isinstance(container, dict):
                for name in (container.keys() | saved.keys()).difference(ignored):
                    if name not in container or name not in saved or container[name] is not saved[name]:
                        return f"{prefix}{name}"
            elif sorted(map(id, container)) != sorted(map(id, saved)):
                return prefix.rstrip(".") or "a private attribute"
        return None
