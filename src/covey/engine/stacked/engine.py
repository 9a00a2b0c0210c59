"""Splits a block into stacks, and falls back to the sequential engine where a stack fails."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from covey.core import ClientId, Layout, Role, Slot, State, Update, Updates, Weights
from covey.core.memory import is_out_of_memory
from covey.core.stopwatch import stage
from covey.core.update import LARGEST_SQUARE, fault, is_finite, merged
from covey.engine.job import ClientTask, Needs
from covey.engine.sequential import Sequential, has_finite_parameters
from covey.engine.stacked.calls import CallPlan
from covey.engine.stacked.feed import lockstep_groups
from covey.engine.stacked.obstacles import SharedDraws, Unfactorable, Unstackable
from covey.engine.stacked.padding import TextPadding
from covey.engine.stacked.shortcut import one_pass
from covey.engine.stacked.stack import Stack, StackContext
from covey.engine.stacked.updates import StackedUpdates
from covey.engine.user_state import pack_state
from covey.errors import RunError

States = dict[ClientId, State]
Emit = Callable[[Updates, States], None]
"""Receives some clients' updates, and their new states."""

STACK_BYTES = 256 * 2**20
"""The approximate memory limit for one stack's activations and per-client weights."""
_KNOWN_FAILURES = {
    "vmap: It looks like you're": "its forward pass reads a tensor's value into Python, as `if` and `item` do",
    **dict.fromkeys(("aten::lstm", "aten::gru", "aten::rnn_"), "it has a recurrent layer"),
    "torch.utils.checkpoint": "it uses activation checkpointing",
}


@dataclass(frozen=True, slots=True)
class ProbeResult:
    """What the probe learned about the model before round 1. All workers use the same result."""

    keeps_examples_apart: bool
    one_pass: bool
    factored: Mapping[str, float]
    """For each tensor that can be factored, the rows that one example feeds to its layer."""
    example_bytes: int
    """The activations that one example saves for the backward pass."""
    calls: CallPlan = field(default_factory=CallPlan)
    is_joint: bool = False
    """Whether the model runs on one large batch, since vmap refuses it."""
    text_padding: TextPadding | None = None

    def client_bytes(self, layout: Layout, lengths: Sequence[int], vectors: int) -> int:
        """Estimates the memory that a client adds to a stack, given its batches and the vectors that it keeps."""

        def values(slot: Slot) -> float:
            factors = sum(slot.shape) * self.factored.get(slot.name, math.inf) * sum(lengths)
            return factors if factors <= slot.size else 3 * slot.size

        kept = sum(4 * (vectors + (slot.role is Role.LOCAL)) * slot.size for slot in layout.stepped)
        weights = 0 if self.one_pass else 4 * (sum(map(values, layout.stepped)) + kept)
        return max(1, int(weights + self.example_bytes * max(lengths, default=0)))


@dataclass(frozen=True)
class Stacked:
    reference: Sequential
    probe_result: ProbeResult
    needs: Needs
    must_stack: bool
    """Whether the user asked for this engine, so that falling back is an error."""
    is_private: bool = False

    def train(self, tasks: Sequence[ClientTask], weights: Weights, emit: Emit) -> dict[ClientId, str]:
        """Passes all updates and new states to `emit`. Returns the clients whose stack failed, each with the reason.

        A stack that fails is trained again one client at a time. If a client then proves faulty, that was the cause.
        """
        unstacked: dict[ClientId, str] = {}
        for group in self._groups(tasks):
            obstacle = self._try_stack(group, weights, emit)
            if obstacle and self.is_private:  # a faulty client must not change how the others' results are rounded
                healthy = [task for task in group if not fault(self.reference.train(task, weights)[0])]
                if len(healthy) < len(group):
                    unstacked |= self.train(healthy, weights, emit)
                    group = [task for task in group if task.client not in {each.client for each in healthy}]
            for task in group if obstacle or len(group) == 1 else []:
                update, state = self.reference.train(task, weights)
                obstacle = None if fault(update) else obstacle
                emit(Updates([update]), {task.client: state})
            if obstacle and self.must_stack:
                raise RunError(f"The stacked engine failed: {obstacle}. Use engine 'auto' or 'sequential'.")
            if obstacle:
                unstacked |= {task.client: obstacle for task in group}
        return unstacked

    def _try_stack(self, group: Sequence[ClientTask], weights: Weights, emit: Emit) -> str | None:
        """Trains a group of several clients, or returns why that failed."""
        if len(group) == 1:
            return None
        try:
            results = self._train_group(group, weights)
        except Exception as error:
            if is_out_of_memory(error):  # falling back would make the result depend on free memory
                raise
            return failure_reason(error)
        emit(*results)
        return None

    def _groups(self, tasks: Sequence[ClientTask]) -> Iterator[Sequence[ClientTask]]:
        """Yields groups of clients that fit in one stack, each sorted by most steps first."""
        layout, vectors = self.reference.replica.layout, self.reference.rule.client_vectors + self.reference.is_personal
        for group in lockstep_groups(tasks, may_differ=self.probe_result.keeps_examples_apart):
            client_bytes = self.probe_result.client_bytes(layout, group[0].lengths, vectors)
            capacity = max(1, STACK_BYTES // client_bytes)
            yield from (group[start : start + capacity] for start in range(0, len(group), capacity))

    def _train_group(self, group: Sequence[ClientTask], weights: Weights) -> tuple[Updates, States]:
        probed = self.probe_result
        context = replace(
            stack_context(self.reference, probed.calls, probed.is_joint), text_padding=probed.text_padding
        )
        if probed.one_pass:
            updates, states = Updates([one_pass(context, weights, group)]), States()
        else:
            factored = {slot for slot in context.replica.layout.slots if slot.name in probed.factored}
            stacked, _ = train_stack(context, weights, group, factored)
            if self.reference.is_personal:
                updates, states = Updates(Update((task.client,), task.weight(), {}) for task in group), States()
            else:
                updates, states = concluded(context, group, stacked, merges=self.needs == "mean")
            for task, local in zip(group, stacked.local, strict=True):
                if not has_finite_parameters(local, context.kept):
                    raise Unstackable("the stacked result was not finite")
                if local:
                    states.setdefault(task.client, {})["local"] = local
        with stage("encoding"):
            if not are_finite(updates, self.needs):
                raise Unstackable("the stacked result was not finite")
        return updates, states


def are_finite(updates: Updates, needs: Needs) -> bool:
    if needs == "norms":
        return all(norm**2 <= LARGEST_SQUARE for norm in updates.norms())
    # The sum is checked, and not the mean, which can dilute one client's huge values into acceptable ones.
    results = updates.merged() if needs == "mean" else updates.rows()
    return all(is_finite(tensor, update.weight) for update in results for tensor in update.tensors.values())


def stack_context(reference: Sequential, calls: CallPlan, is_joint: bool) -> StackContext:
    sgd_settings = reference.rule.sgd_settings
    assert sgd_settings
    return StackContext(
        reference.replica, reference.objective, sgd_settings, reference.broadcast, calls, is_joint, kept=reference.kept
    )


def train_stack(
    context: StackContext, weights: Weights, tasks: Sequence[ClientTask], factored: set[Slot]
) -> tuple[StackedUpdates, dict[Slot, int]]:
    """Returns a stack's updates, and the rows that each factored tensor saw in the last step.

    If a tensor proves unfactorable, it restarts with a copy of that tensor per client. If the data or the loss proves
    to draw random numbers, it restarts with the global generators seeded per client.
    """
    while True:
        try:
            return (stack := Stack(context, weights, tasks, factored)).train(), stack.rows
        except Unfactorable as error:
            factored = factored - {error.slot}
        except SharedDraws:
            if context.calls.draws_outside_model:
                raise
            context = replace(context, calls=replace(context.calls, draws_outside_model=True))


def concluded(
    context: StackContext, tasks: Sequence[ClientTask], updates: StackedUpdates, merges: bool
) -> tuple[Updates, States]:
    """Returns what the clients send, and their new states, for a rule that does more than take its steps."""
    if not (conclude := context.sgd_settings.conclude):
        return updates, {}
    states = States()

    def rows() -> Iterator[Update]:  # one at a time, while each is in the cache
        for index, task in enumerate(tasks):
            update = updates.row(index)
            delta, state, extras = conclude(update.delta, len(task.lengths), context.state_of(task), context.broadcast)
            states[task.client] = {"rule": pack_state(state)} if state else {}
            yield replace(update, tensors={**extras, **update.tensors}).with_delta(delta)

    with stage("encoding"):
        return Updates(merged(rows()) if merges else rows()), states


@contextmanager
def as_obstacle() -> Iterator[None]:
    """Turns a probe's error into `Unstackable`, with the reason in a user's terms."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):  # otherwise free memory would decide the plan
            raise
        raise Unstackable(failure_reason(error)) from error


def failure_reason(error: Exception) -> str:
    if isinstance(error, Unstackable):
        return str(error)
    for sign, reason in _KNOWN_FAILURES.items():
        if sign in str(error):
            return reason
    first_sentence = str(error).partition("\n")[0].partition(". ")[0].rstrip(".")
    return f"the model cannot run for several clients at once ({type(error).__name__}: {first_sentence[:200]})"
