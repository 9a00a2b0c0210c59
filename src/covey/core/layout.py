"""Maps a module's named tensors to the flat vectors that clients and server exchange."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from fnmatch import fnmatchcase
from functools import cached_property
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor, nn

from covey.core.memory import empty_vector
from covey.errors import SettingsError, suggest


class Role(StrEnum):
    TRAINED = "trained"
    """A parameter that clients change and the server optimiser steps."""
    AVERAGED = "averaged"
    """A buffer, such as BatchNorm's statistics: aggregated and assigned."""
    LOCAL = "local"
    """Stays with its client from round to round."""
    FROZEN = "frozen"
    """Never changes and is never sent."""


class Weights(NamedTuple):
    """The shared model as two flat vectors. Neither is ever changed in place."""

    trained: Tensor
    buffers: Tensor


@dataclass(frozen=True, eq=False)
class Slot:
    """One tensor of the module. Tied weights are one slot with several names."""

    names: tuple[str, ...]
    role: Role
    shape: tuple[int, ...]
    dtype: torch.dtype
    is_parameter: bool
    requires_grad: bool
    is_checked: bool
    """Whether discarding a change to it is an error: it is dense, in the state dict, and not listed as frozen."""

    @property
    def name(self) -> str:
        return self.names[0]

    @cached_property
    def size(self) -> int:
        """Its length in a flat vector, where a complex number takes two places."""
        return torch.Size(self.shape).numel() * (2 if self.dtype.is_complex else 1)

    def owners(self, module: nn.Module) -> list[tuple[nn.Module, str]]:
        """Each submodule that holds this tensor, with the attribute's name."""
        paths = (name.rpartition(".") for name in self.names)
        return [(attrgetter(path)(module) if path else module, attribute) for path, _, attribute in paths]

    def resized(self, tensor: Tensor) -> Tensor:
        """Gives the slot's tensor its shape. Some buffers, such as a quantiser's, change theirs in `forward`."""
        return tensor if tensor.shape == self.shape else tensor.resize_(self.shape)

    def of(self, module: nn.Module) -> Tensor:
        tensor: Tensor = getattr(*self.owners(module)[0])
        return tensor


class Layout:
    """Gives each tensor of a module a role, and a place in that role's flat vector.

    `local`, `frozen` and `trained` are shell patterns over the state dict's names; a submodule's covers all of it.
    For clients that train `alone`, all that would be shared is local.
    """

    def __init__(
        self,
        module: nn.Module,
        local: Sequence[str] = (),
        frozen: Sequence[str] = (),
        trained: Sequence[str] = (),
        *,
        alone: bool = False,
    ) -> None:
        tensors = _named_tensors(module)
        for setting, patterns in (("local", local), ("frozen", frozen), ("trained", trained)):
            check_patterns(setting, patterns, [name for _, names in tensors for name in names])
        stored = {id(value) for value in module.state_dict(keep_vars=True).values()}
        self.slots = tuple(
            Slot(
                names,
                _role(tensor, names, local, frozen, trained, is_stored=id(tensor) in stored),
                tuple(tensor.shape),
                tensor.dtype,
                isinstance(tensor, nn.Parameter),
                tensor.requires_grad,
                id(tensor) in stored and tensor.layout is torch.strided and not matches(names, frozen),
            )
            for tensor, names in tensors
        )
        if alone:
            self.slots = tuple(s if s.role is Role.FROZEN else replace(s, role=Role.LOCAL) for s in self.slots)
        self._by_role = {role: tuple(slot for slot in self.slots if slot.role is role) for role in Role}
        self.stepped = (*self[Role.TRAINED], *(slot for slot in self[Role.LOCAL] if slot.requires_grad))
        """The parameters that a client's optimiser steps: the trained ones, and then the local ones."""
        if not (self.stepped if alone else self[Role.TRAINED]):
            raise SettingsError(
                "The model has no parameter to train: each is frozen, local or needs no gradient. For clients that "
                "share nothing, use local_only() (--local-only)."
            )
        is_double = any(slot.dtype in (torch.float64, torch.complex128) for slot in self[Role.TRAINED])
        # Half-precision models keep float32 masters. Float64 holds integer buffers exactly.
        self._dtypes = {Role.TRAINED: torch.float64 if is_double else torch.float32, Role.AVERAGED: torch.float64}

    def __getitem__(self, role: Role) -> tuple[Slot, ...]:
        return self._by_role[role]

    def kept(self, *, personal: bool) -> tuple[Slot, ...]:
        """Returns the tensors that a client keeps: the local ones, or for a `personal` model all that can change."""
        return tuple(slot for slot in self.slots if slot.role is not Role.FROZEN) if personal else self[Role.LOCAL]

    def size(self, role: Role) -> int:
        return sum(slot.size for slot in self[role])

    def dtype(self, role: Role) -> torch.dtype:
        return self._dtypes[role]

    def empty(self, role: Role, device: torch.device | str = "cpu") -> Tensor:
        return empty_vector(self.size(role), self._dtypes[role], device)

    def split(self, role: Role, vector: Tensor) -> list[Tensor]:
        """Views of a flat vector, in the shapes of the role's slots."""
        if not self[role]:
            return []
        pieces = zip(self[role], vector.split_with_sizes([slot.size for slot in self[role]]), strict=True)
        return [
            piece.view(*slot.shape, 2) if slot.dtype.is_complex else piece.view(slot.shape) for slot, piece in pieces
        ]

    @torch.no_grad()
    def flatten(self, role: Role, tensors: Iterable[Tensor | None], device: torch.device | str = "cpu") -> Tensor:
        """One tensor per slot of the role, as a new flat vector. None stands for zeros."""
        vector = self.empty(role, device)
        for view, tensor in zip(self.split(role, vector), tensors, strict=True):
            view.zero_() if tensor is None else view.copy_(as_real(tensor.to_dense()))
        return vector

    @torch.no_grad()
    def assign(self, role: Role, tensors: Iterable[Tensor], vector: Tensor) -> None:
        for tensor, view in zip(tensors, self.split(role, vector), strict=True):
            as_real(tensor).copy_(view if tensor.is_floating_point() or tensor.is_complex() else view.round())

    def representable(self, buffers: Tensor) -> Tensor:
        """Rounds averaged buffers to what the module can hold: whole counts, and true or false flags."""
        held = [buffers.new_empty(slot.shape, dtype=slot.dtype) for slot in self[Role.AVERAGED]]
        self.assign(Role.AVERAGED, held, buffers)
        return self.flatten(Role.AVERAGED, held, buffers.device)

    def read(self, module: nn.Module) -> Weights:
        return Weights(*(self.flatten(role, (slot.of(module) for slot in self[role])) for role in self._dtypes))

    def write(self, module: nn.Module, weights: Weights) -> None:
        for role, vector in zip(self._dtypes, weights, strict=True):
            self.assign(role, (slot.of(module) for slot in self[role]), vector)


def as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _named_tensors(module: nn.Module) -> list[tuple[Tensor, tuple[str, ...]]]:
    """Each parameter and buffer once, with all its names."""
    by_id: dict[int, tuple[Tensor, tuple[str, ...]]] = {}
    for name, tensor in (
        *module.named_parameters(remove_duplicate=False),
        *module.named_buffers(remove_duplicate=False),
    ):
        by_id[id(tensor)] = (tensor, (*by_id.get(id(tensor), (tensor, ()))[1], name))
    return list(by_id.values())


def matches(names: Iterable[str], patterns: Sequence[str]) -> bool:
    return any(
        fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*") for name in names for pattern in patterns
    )


def check_patterns(setting: str, patterns: Sequence[str], names: list[str]) -> None:
    for pattern in patterns:
        if not matches(names, [pattern]):
            raise SettingsError(
                f"{setting} pattern {pattern!r} matches no tensor of the model. {suggest(pattern, names)}"
            )


def _role(
    tensor: Tensor,
    names: tuple[str, ...],
    local: Sequence[str],
    frozen: Sequence[str],
    trained: Sequence[str],
    is_stored: bool,
) -> Role:
    if matches(names, local) and matches(names, frozen):
        raise SettingsError(f"{names[0]!r} matches both a local and a frozen pattern. Narrow one of them.")
    if matches(names, local):
        return Role.LOCAL
    if matches(names, frozen):
        return Role.FROZEN
    if isinstance(tensor, nn.Parameter):
        return Role.TRAINED if tensor.requires_grad or matches(names, trained) else Role.FROZEN
    return Role.AVERAGED if (is_stored and _can_average(tensor)) or matches(names, trained) else Role.FROZEN


def _can_average(buffer: Tensor) -> bool:
    """False for constants such as a sparse graph, a mask of -inf or a hash seed, which averaging would destroy."""
    return buffer.layout is torch.strided and bool((as_real(buffer).double().abs() < 2**48).all())
