"""Trains a block's clients as one resident stack, and each by itself if that fails."""

import functools
from collections.abc import Sequence
from dataclasses import replace

from covey.core import ClientId, Updates, Weights
from covey.core.memory import is_out_of_memory
from covey.core.stopwatch import stage
from covey.core.tree import tensors_of
from covey.core.update import fault
from covey.engine.job import ClientTask, Job
from covey.engine.objective import Objective
from covey.engine.resident.feed import fixed_steps, resident_table
from covey.engine.resident.probe import ResidentPlan
from covey.engine.resident.stack import ResidentStack
from covey.engine.sequential import Sequential
from covey.engine.stacked.calls import CallPlan
from covey.engine.stacked.engine import Emit, States, are_finite, concluded, failure_reason, stack_context
from covey.engine.stacked.feed import lockstep_groups
from covey.engine.stacked.obstacles import SharedDraws, Unstackable


class Resident:
    """A worker keeps it for the whole run. It holds nothing that a later block's result depends on."""

    def __init__(self, job: Job, plan: ResidentPlan, capacity: int, reference: Sequential) -> None:
        self._job, self._plan, self._capacity, self._device = job, plan, capacity, reference.replica.device
        self.host_objective: Objective = job.objective()
        """Prepares the batches of this engine's tasks, which stay on the host."""
        program = functools.cache(lambda width: plan.program(job, width).to(reference.replica.device))
        row, context = tensors_of(plan.row), stack_context(reference, CallPlan(), is_joint=False)
        self._stack = ResidentStack(context, capacity, row, program, program(plan.widths[-1]).channels_last)
        self._data_draws = False
        """Whether reading a batch has been seen to use the global generators."""
        self._table = (
            resident_table(job.population, self.host_objective, row, self._device) if plan.table_bytes else None
        )

    def train(
        self,
        reference: Sequential,
        tasks: Sequence[ClientTask],
        weights: Weights,
        emit: Emit,
    ) -> tuple[dict[ClientId, str], dict[ClientId, str]]:
        """Passes all updates and new states to `emit`.

        Returns the clients that `reference` had to train, and those with a step that was not replayed, each with the
        reason. After a failure each client gets a stack of its own, so that its draws do not depend on a neighbour.
        """
        unstacked, uncaptured = dict[ClientId, str](), dict[ClientId, str]()
        groups = list(lockstep_groups(tasks, may_differ=len(self._plan.widths) == 1))
        for group in groups:
            try:
                updates, states, why = self._train_group(reference, group, weights)
            except Exception as error:
                if is_out_of_memory(error):  # falling back would make the result depend on free memory
                    raise
                if len(group) > 1:
                    groups.extend([task] for task in group)
                    continue
                update, state = reference.train(_on_device(group[0], reference.objective), weights)
                unstacked |= {} if fault(update) else {group[0].client: failure_reason(error)}
                updates, states, why = Updates([update]), {group[0].client: state}, None
            uncaptured |= {task.client: why for task in group if why}
            emit(updates, states)
        return unstacked, uncaptured

    def _train_group(
        self, reference: Sequential, group: Sequence[ClientTask], weights: Weights
    ) -> tuple[Updates, States, str | None]:
        if not group[0].size:
            raise Unstackable("the client has no examples")
        context, needs = stack_context(reference, CallPlan(), is_joint=False), self._job.needs
        width = self._plan.widths[0] if self._plan.is_masked else None
        steps = fixed_steps(group, self._capacity, width, self._table, self._device, self._data_draws)
        try:
            stacked, uncaptured = self._stack.train(context, weights, group, steps)
        except SharedDraws:
            self._data_draws = True
            return self._train_group(reference, group, weights)
        with stage("encoding"):
            if not are_finite(stacked, "mean" if needs == "mean" else "norms"):
                raise Unstackable("the stacked result was not finite, as when a loss couples a batch's examples")
        return *concluded(context, group, stacked, merges=needs == "mean"), uncaptured


def _on_device(task: ClientTask, objective: Objective) -> ClientTask:
    return replace(task, batches=lambda: map(objective.prepare, task.batches()))
