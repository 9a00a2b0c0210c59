"""Trains clients in lockstep."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from covey.core import Role, SGDSettings, Slot, State, Weights
from covey.core.randomness import python_draws, torch_draws
from covey.core.tree import cloned, map_leaves, map_tensors, take_rows, tensors_of, to_device
from covey.engine.job import ClientTask
from covey.engine.logits import packed
from covey.engine.objective import Objective
from covey.engine.replica import Replica
from covey.engine.stacked.batching import for_each_client
from covey.engine.stacked.calls import CallPlan
from covey.engine.stacked.copies import Copies, first, repeated
from covey.engine.stacked.draws import Draws
from covey.engine.stacked.factored import Factored
from covey.engine.stacked.feed import Step, steps
from covey.engine.stacked.interception import Interception
from covey.engine.stacked.joint import JointPass, same_alone
from covey.engine.stacked.losses import Losses, joined_losses, separate_losses
from covey.engine.stacked.obstacles import SharedDraws, Unfactorable, Unstackable
from covey.engine.stacked.padding import TextPadding
from covey.engine.stacked.updates import StackedUpdates
from covey.engine.user_state import unpack_state


@dataclass(frozen=True)
class StackContext:
    """What all stacks of a block share."""

    replica: Replica
    objective: Objective
    sgd_settings: SGDSettings
    broadcast: State = field(default_factory=dict)
    """The state of the client rule's server half."""
    calls: CallPlan = field(default_factory=CallPlan)
    is_joint: bool = False
    """Whether the model runs on one large batch. Otherwise all of its forward pass runs under vmap."""
    text_padding: TextPadding | None = None
    kept: tuple[Slot, ...] = ()
    """The tensors that each client keeps between rounds."""

    def state_of(self, task: ClientTask) -> State:
        return to_device(unpack_state((task.state or {}).get("rule", {})), self.replica.device)  # type: ignore[no-any-return]

    def corrections(self, tasks: Sequence[ClientTask], weights: Weights) -> list[Tensor] | list[None]:
        """Returns each trained tensor's part of the clients' corrections."""
        slots = self.replica.layout[Role.TRAINED]
        if not (correction := self.sgd_settings.correction):
            return [None] * len(slots)
        matrix = weights.trained.new_empty(len(tasks), len(weights.trained))
        for task, row in zip(tasks, matrix, strict=True):
            correction(self.state_of(task), self.broadcast, row)
        parts = matrix.split_with_sizes([slot.size for slot in slots], 1)
        return [part.view(len(matrix), *slot.shape) for slot, part in zip(slots, parts, strict=True)]


class Stack:
    """Trains several clients at once. Each trained tensor is either factored or has a copy per client.

    `tasks` are sorted by most steps first, so the active clients are always a prefix. A short batch is padded with its
    first row, which never reaches the loss. The caller ensures that only models that keep examples apart get padding.
    """

    def __init__(
        self, context: StackContext, weights: Weights, tasks: Sequence[ClientTask], factored: set[Slot]
    ) -> None:
        self._context, self._tasks, self._replica, self._sgd = context, tasks, context.replica, context.sgd_settings
        replica, layout, sgd, clients = self._replica, self._replica.layout, self._sgd, len(tasks)
        replica.reset(weights)
        self._start = dict(zip(layout[Role.TRAINED], layout.split(Role.TRAINED, weights.trained), strict=True))
        corrections = dict(zip(self._start, context.corrections(tasks, weights), strict=True))
        local = layout.stepped[len(self._start) :]
        self._start |= zip(local, replica.copy_of(local).values(), strict=True)
        self._factored: dict[Slot, Factored] = {}
        self._copies: dict[Slot, Copies] = {}
        for slot, start in self._start.items():
            settings = replace(sgd, proximal=0.0, correction=None) if slot.role is Role.LOCAL else sgd
            values, longest, correction = self._kept_values(slot, start), len(tasks[0].lengths), corrections.get(slot)
            if slot not in factored:
                values = repeated(start, clients) if values is None else values
                self._copies[slot] = Copies(start, values, settings, correction)
            elif values is None:
                self._factored[slot] = Factored(start, clients, longest, settings, correction)
            else:
                offsets = torch.sub(start, values, out=values)
                self._factored[slot] = Factored(start, clients, longest, settings, offsets, is_offset=True)
        self._buffers: dict[Slot, Tensor] = {}
        for slot in (*layout[Role.AVERAGED], *(slot for slot in layout[Role.LOCAL] if slot not in self._start)):
            shared, values = repeated(replica.tensors[slot], clients), self._kept_values(slot, replica.tensors[slot])
            if context.is_joint and values is not None and not values.equal(shared):
                raise Unstackable("it runs on one batch for several clients, whose buffers differ")
            self._buffers[slot] = shared if values is None else values
        self._first_values = {
            slot: copies.values.clone() for slot, copies in self._copies.items() if sgd.penalty and slot in context.kept
        }
        self._loss_sums = np.zeros((2, clients))
        """Each client's total loss, and its divisor."""
        self._draws = Draws(
            [task.key.fold("globals") for task in tasks], replica.device, context.calls.draws_outside_model
        )
        self._interception = Interception(self._factored, replica, context.calls, self._draws)

    def _kept_values(self, slot: Slot, shared: Tensor) -> Tensor | None:
        """Returns the clients' own values of a tensor that they keep, or None if none has any yet."""
        values = [(task.state or {}).get("local", {}).get(slot.name) for task in self._tasks]
        if slot not in self._context.kept or all(value is None for value in values):
            return None
        return torch.stack([shared if value is None else value.to(shared.device) for value in values]).contiguous()

    @property
    def rows(self) -> dict[Slot, int]:
        return self._interception.rows

    def train(self) -> StackedUpdates:
        replica, draws = self._replica, (torch_draws(), python_draws())
        with torch.no_grad():
            # A closure or a plain list may still point at the module's original tensors. NaN exposes any use.
            for slot in (*self._start, *(() if self._context.is_joint else self._buffers)):
                if slot.dtype.is_floating_point:
                    replica.tensors[slot].fill_(math.nan)
        leaves: dict[Slot, Tensor] = {}
        with warnings.catch_warnings(), replica.substituted(self._interception.placeholders):
            warnings.filterwarnings("ignore", "There is a performance drop")
            active = 0
            for number, step in enumerate(
                steps(self._tasks, self._draws, padded=True, texts=self._context.text_padding)
            ):
                if active != (active := len(step.lengths)):
                    leaves = {slot: c.values[:active].detach().requires_grad_() for slot, c in self._copies.items()}
                self._step(step, leaves, is_first=not number)
        if changed := replica.attributes.changed():
            raise Unstackable(f"its forward pass sets the attribute {changed!r}")
        if not torch_draws().equal(draws[0]) or python_draws() != draws[1]:
            raise SharedDraws("it draws random numbers that all its clients would share")
        if self._context.is_joint and (replica.unsent_changes(thorough=False) or self._has_changed_buffers()):
            raise Unstackable("its forward pass changes the model")
        layout = replica.layout
        tensors = {slot: self._factored.get(slot) or self._copies[slot] for slot in layout[Role.TRAINED]}
        buffers = [self._buffers[slot] for slot in layout[Role.AVERAGED]]
        local = [
            {slot.name: self._value(slot, index) for slot in self._context.kept} for index in range(len(self._tasks))
        ]
        return StackedUpdates(replica, self._tasks, tensors, buffers, torch.from_numpy(self._loss_sums), local)

    def _value(self, slot: Slot, client: int) -> Tensor:
        trained = self._factored.get(slot) or self._copies.get(slot)
        return trained.value(client) if trained else self._buffers[slot][client].clone()

    def _has_changed_buffers(self) -> bool:
        return not all(self._replica.current(slot).equal(stacked[0]) for slot, stacked in self._buffers.items())

    def _step(self, step: Step, leaves: dict[Slot, Tensor], is_first: bool) -> None:
        active, sgd = len(step.lengths), self._sgd
        for weight in self._factored.values():
            weight.begin_step(active)
        try:
            losses = (
                self._joint_losses(step, leaves, is_first) if self._context.is_joint else self._losses(step, leaves)
            )
        finally:
            if self._interception.error:
                raise self._interception.error
        penalty = None
        if sgd.penalty:
            penalty = torch.vmap(self._penalty)(leaves, take_rows(self._first_values, slice(active))).sum()
        gradients = losses.gradients([*leaves.values(), self._interception.anchor], penalty=penalty)
        self._loss_sums[:, :active] += losses.sums
        for copies, gradient in zip(self._copies.values(), gradients, strict=False):
            copies.gradients = gradient
        if sgd.moves_without_gradient:  # torch skips a tensor that has no gradient, and here its zeros would move it
            if any(used != losses.used[0] for used in losses.used):
                raise Unstackable("the loss leaves out an output for some clients, under momentum, decay or FedProx")
            for slot, weight in self._factored.items():
                if not weight.pending:
                    raise Unfactorable(slot)
        tensors: list[Factored | Copies] = [*self._factored.values(), *self._copies.values()]
        with torch.no_grad():
            factors = None
            if sgd.max_grad_norm:
                factors = sgd.clip_factor(
                    torch.as_tensor(sum(each.squared_gradient_norms() for each in tensors)).sqrt()
                )
            for each in tensors:
                each.step(active, factors)

    def _losses(self, step: Step, leaves: dict[Slot, Tensor]) -> Losses:
        active, width, objective = len(step.lengths), step.widths[0], self._context.objective
        inputs = map_leaves(lambda leaf: leaf.unflatten(0, (active, width)), step.inputs)
        self._interception.begin(0, step.lengths, width)
        tensors = leaves | {slot: first(stacked, active) for slot, stacked in self._buffers.items()}
        unpackers: list[Callable[[Tensor], Tensor]] = []
        output = for_each_client(partial(self._forward, unpackers), active, inputs, tensors)
        output = map_tensors(lambda stacked: unpackers.pop(0)(stacked), output)
        if all(tensor.shape[1:2] == (width,) for tensor in tensors_of(output)):
            return joined_losses(objective, map_tensors(lambda rows: rows.flatten(0, 1), output), step, self._draws)
        rows = (client if length == width else (client, slice(length)) for client, length in enumerate(step.lengths))
        return separate_losses(objective, [map_tensors(itemgetter(i), output) for i in rows], step, self._draws)

    def _forward(self, unpackers: list[Callable[[Tensor], Tensor]], inputs: Any, tensors: dict[Slot, Tensor]) -> Any:
        """Runs one client's forward pass, inside vmap."""

        def pack(tensor: Tensor) -> Tensor:
            tensor, unpack = packed(tensor)
            unpackers.append(unpack)
            return tensor

        with self._replica.substituted(tensors), self._interception:
            return map_tensors(pack, self._context.objective.forward(self._replica.module, inputs))

    def _joint_losses(self, step: Step, leaves: dict[Slot, Tensor], is_first: bool) -> Losses:
        """Returns the losses of one joint pass, and checks it by running its suspect clients again alone.

        The first step also checks the last client, whose rows come after all others'.
        """
        width, inputs, states = step.widths[0], cloned(step.inputs), dict(self._draws.states)
        output, suspects = self._joint_pass(step.inputs, leaves, 0, step.lengths, width)
        calls, states, self._draws.states = self._interception.counter.counts, self._draws.states, states
        for client in sorted(suspects | {len(step.lengths) - 1} if is_first else suspects):
            rows, only_client = slice(client * width, (client + 1) * width), slice(client, client + 1)
            with torch.no_grad():
                alone, _ = self._joint_pass(
                    take_rows(inputs, rows), take_rows(leaves, only_client), client, step.lengths[only_client], width
                )
                is_same = same_alone(output, rows, alone, self._replica.autocast)
            if not is_same or self._interception.counter.counts != calls:
                raise Unstackable("its forward pass depends on the values of the whole batch")
        self._draws.states = states
        return joined_losses(self._context.objective, output, step, self._draws)

    def _joint_pass(
        self, inputs: Any, leaves: dict[Slot, Tensor], first: int, lengths: list[int], width: int
    ) -> tuple[Any, set[int]]:
        self._interception.begin(first, lengths, width)
        joint = JointPass(self._interception, leaves)
        with self._replica.substituted(joint.placeholders), joint:
            return self._context.objective.forward(self._replica.module, inputs), joint.suspects

    def _penalty(self, copies: dict[Slot, Tensor], first_values: dict[Slot, Tensor]) -> Tensor:
        """Computes one client's penalty, inside vmap."""
        assert self._sgd.penalty
        parameters = {slot: tensor for slot, tensor in self._replica.tensors.items() if slot.is_parameter}
        now, start = (
            {slot.name: t for slot, t in (parameters | trained).items()}
            for trained in (copies, self._start | first_values)
        )
        return self._sgd.penalty(now, start)
