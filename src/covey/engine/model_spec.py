"""A specification from which any process builds an identical model."""

import copy
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import chain, pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from covey.core import Key, Layout, Role, Slot, Weights
from covey.core.base_model import BaseModel, Saving, adapter_holds, base_tensors
from covey.core.fixed import FixedTensors
from covey.core.randomness import forked_globals
from covey.core.references import name_of, users_traceback
from covey.core.tree import total_bytes
from covey.core.weights import extra_state
from covey.engine.objective import call
from covey.errors import CoveyError, SettingsError

_LARGE_TENSOR, _LARGE_TOTAL = 2**16, 2**22
"""In bytes: the least size of a large parameter, and the least total at which such are treated specially."""


@dataclass(frozen=True)
class _Factory:
    function: Callable[[], Any]
    key: Key
    inputs: Any
    """A batch that materializes lazy layers."""
    reuses_tensors: bool = False

    def call_function(self) -> nn.Module:
        try:
            module = self.function()
        except CoveyError:
            raise
        except Exception as error:
            raise SettingsError(f"Building the model failed:\n{users_traceback(error)}") from error
        if not isinstance(module, nn.Module):
            raise SettingsError(
                f"{name_of(self.function)} should return a torch.nn.Module, but returned a {type(module).__name__}."
            )
        return module

    def __call__(self) -> nn.Module:
        with forked_globals(self.key):
            module = _copy(self.call_function()) if self.reuses_tensors else self.call_function()
            tensors = list(chain(module.parameters(), module.buffers()))
            if not all(tensor.is_cpu for tensor in tensors):  # the resource plan chooses the device
                module.cpu()
            if any(map(is_lazy, tensors)):
                if self.inputs is None:
                    raise SettingsError("An aggregator has no data to infer lazy layers' sizes from. Give their sizes.")
                with torch.no_grad():
                    call(module.eval(), self.inputs)
                module.train()
        return module


def unshared_module(model: Callable[[], Any]) -> nn.Module:
    """Builds a module that nobody else holds, although the user's function may return the same one each time."""
    factory = _Factory((lambda: model) if isinstance(model, nn.Module) else model, Key(0), None)
    module = factory.call_function()
    if getattr(model, "is_copyable", False):
        return module
    return (_copy(module) if _share_tensors(module, factory.call_function()) else module).cpu()


def _share_tensors(one: nn.Module, other: nn.Module) -> bool:
    return not set(map(id, one.parameters())).isdisjoint(map(id, other.parameters()))


def _copy(module: nn.Module, hollow: Iterable[Tensor] = ()) -> nn.Module:
    """Copies a module, with empty parameters in place of the `hollow` ones."""
    attributes = (value for layer in module.modules() for value in vars(layer).values())
    # `deepcopy` alone refuses the computed weights that `weight_norm` and pruning keep.
    computed = [value for value in attributes if isinstance(value, Tensor) and not value.is_leaf]
    copies = {id(tensor): tensor.detach().clone() for tensor in computed}
    copies |= {id(tensor): nn.Parameter(tensor.new_empty(0), tensor.requires_grad) for tensor in hollow}
    return copy.deepcopy(module, copies)


@dataclass(frozen=True)
class ModelSpec:
    factory: _Factory
    layout: Layout
    fixed: FixedTensors
    extra_state: Mapping[str, Any]
    """What the modules' `get_extra_state` returned. Like their other attributes, it is the same for every client."""
    is_hollow: bool
    """Whether the factory leaves out the large parameters, so that only the first process loads the frozen ones."""
    saving: Saving
    function: Callable[[], Any] | None = None
    """The user's function. It stays in this process, since it may hold the whole model."""

    @property
    def is_large(self) -> bool:
        """Whether each example takes so long that trials and evaluation blocks should have few."""
        return sum(slot.size for slot in self.layout.slots) > 2 * 10**7

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"function": None}

    @torch.no_grad()
    def build(self, weights: Weights | None = None, local: Mapping[str, Tensor] | None = None) -> nn.Module:
        """Builds a new module. Unlike a deep copy, its hooks and closures refer to its own layers."""
        with torch.enable_grad():
            module = self.factory()
        for name, state in self.extra_state.items():
            module.get_submodule(name.rpartition(".")[0]).set_extra_state(copy.deepcopy(state))
        large = self.fixed.large_copies()
        for slot in self.layout.slots:
            if slot.name in large:
                slot.of(module).data = large[slot.name]
                continue
            if slot.is_parameter and slot.of(module).shape != slot.shape:  # it is hollow
                slot.of(module).data = torch.zeros(slot.shape, dtype=slot.dtype)
            tensor = slot.resized(slot.of(module))
            if slot.role in (Role.FROZEN, Role.LOCAL):
                tensor.copy_(self.fixed[slot.name])
        for slot in self.layout[Role.FROZEN]:
            slot.of(module).requires_grad_(False)
        if weights is not None:
            self.layout.write(module, weights)
        for slot in self.layout.slots:
            if local and slot.name in local:
                slot.of(module).copy_(local[slot.name])
        return module


def make_model_spec(
    model: Callable[[], Any],
    key: Key,
    inputs: Any,
    initialize: Callable[[nn.Module], None],
    layout_of: Callable[[nn.Module], Layout],
    check_size: Callable[[Layout], None],
) -> tuple[ModelSpec, Weights]:
    """Returns the spec of `model` and its initial weights: built with the seed `key`, then passed to `initialize`.

    `check_size` may refuse the model while there is only one copy of it. A function that is marked `is_copyable` is
    called only once, and all other modules are copies of its result.
    """
    function = (lambda: model) if isinstance(model, nn.Module) else model
    factory, is_copyable = _Factory(function, key, inputs), getattr(function, "is_copyable", False)
    factory = factory if is_copyable else _detect_reuse(factory, layout_of, check_size)
    module = factory()
    base, unsaved = BaseModel.of(module), base_tensors(module)
    versions = [tensor._version for tensor in unsaved.values()]
    with forked_globals(key.fold("initialize")):
        initialize(module)
    layout = layout_of(module)
    check_size(layout)
    # A base model is left out of saved files only if the function alone brings it back.
    is_untouched = versions == [tensor._version for tensor in unsaved.values()]
    is_frozen = unsaved.keys() <= {name for slot in layout[Role.FROZEN] for name in slot.names}
    if not (is_frozen and (is_untouched or BaseModel.of(module) == base)):
        unsaved = {}
    frozen, trained = (_large(module, layout[role]) for role in (Role.FROZEN, Role.TRAINED))
    tensors = {slot.name: slot.of(module).detach() for slot in layout[Role.FROZEN] + layout[Role.LOCAL]}
    if is_hollow := is_copyable or (factory.reuses_tensors and bool(frozen)):
        template = _copy(module, hollow=(frozen | trained).values())
        factory = _Factory(lambda: template, key, inputs, reuses_tensors=True)
    saving = Saving(base, set(unsaved), has_adapter=bool(unsaved) and adapter_holds(module, layout))
    fixed = FixedTensors.of(tensors, set(frozen))
    return ModelSpec(factory, layout, fixed, extra_state(module), is_hollow, saving, function), layout.read(module)


def _detect_reuse(
    factory: _Factory, layout_of: Callable[[nn.Module], Layout], check_size: Callable[[Layout], None]
) -> _Factory:
    """Calls the function twice, since `lambda: net` returns the user's own module, which must not be trained."""
    with forked_globals(factory.key):
        first = factory.call_function()
        if not any(map(is_lazy, chain(first.parameters(), first.buffers()))):
            check_size(layout_of(first))
        second = factory.call_function()
    return replace(factory, reuses_tensors=_share_tensors(first, second))


def _large(module: nn.Module, slots: Iterable[Slot]) -> dict[str, Tensor]:
    """Returns the large parameters among these. One that overlaps another tensor must stay where it is."""
    attributes = (value for layer in module.modules() for value in vars(layer).values() if isinstance(value, Tensor))
    tensors = {id(tensor): tensor for tensor in chain(module.parameters(), module.buffers(), attributes)}
    dense = [each for each in tensors.values() if type(each) in (Tensor, nn.Parameter) and each.layout is torch.strided]
    overlapping = set[int]()
    for one, following in pairwise(sorted(dense, key=Tensor.data_ptr)):
        if one.data_ptr() + one.nbytes > following.data_ptr():
            overlapping |= {id(one), id(following)}
    given = {slot.name: slot.of(module) for slot in slots}
    large: dict[str, Tensor] = {
        name: tensor
        for name, tensor in given.items()
        if type(tensor) is nn.Parameter and tensor.layout is torch.strided and tensor.is_contiguous()
        if tensor.nbytes >= _LARGE_TENSOR and id(tensor) not in overlapping
    }
    return large if total_bytes(large) >= _LARGE_TOTAL else {}
