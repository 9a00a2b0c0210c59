"""Trains clients' own models, of which nothing is sent: Ditto's in each round, and those fine-tuned to be evaluated."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from covey.core import ClientId, State, Update, Updates, Weights
from covey.core.part import promised
from covey.core.update import fault
from covey.engine.job import Job, Purpose
from covey.engine.objective import Objective
from covey.engine.plan import EnginePlan
from covey.engine.replica import Replica
from covey.engine.sequential import Sequential
from covey.engine.stacked.engine import Stacked


@dataclass
class PersonalResult:
    states: dict[ClientId, State] = field(default_factory=dict)
    """Each client's whole model as its `local` tensors, and any state of the rule."""
    failures: dict[ClientId, Update] = field(default_factory=dict)
    unstacked: dict[ClientId, str] = field(default_factory=dict)

    def add(self, updates: Updates, states: Mapping[ClientId, State]) -> None:
        self.states |= {client: state for client, state in states.items() if state}
        self.failures |= {update.clients[0]: update for update in updates.rows() if fault(update)}


class PersonalTraining:
    def __init__(self, purpose: Purpose, job: Job, plan: EnginePlan, replica: Replica, objective: Objective) -> None:
        self._job, self._probe_result = job.personal_jobs[purpose], plan.personal_probes.get(purpose)
        self._replica, self._objective = replica, objective
        if purpose == "fine-tuning" and not promised(self._job.rule, "sgd_settings"):
            # The worker's module has shortcuts that were tried under the experiment's own rule, or under SGD.
            self._replica = Replica(job.model_spec, replica.device, autocast=replica.autocast)

    def train(
        self, states: Mapping[ClientId, State | None], round: int, weights: Weights, *, skips_errors: bool = False
    ) -> PersonalResult:
        """Each client starts from `weights`, with the `local` tensors of its state in their place."""
        job, result = self._job, PersonalResult()
        engine = Sequential(self._replica, self._objective, job.rule.in_round(round), skips_errors, is_personal=True)
        tasks = job.client_tasks(states, round, self._objective)
        if self._probe_result:
            stacked = Stacked(engine, self._probe_result, job.needs, must_stack=False, is_private=bool(job.privacy))
            result.unstacked = stacked.train(tasks, weights, result.add)
        else:
            for task in tasks:
                update, state = engine.train(task, weights)
                result.add(Updates([update]), {task.client: state})
        return result
