"""The reference engine: any module and any rule, one client after another."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from torch import Tensor

from covey.core import BUFFERS, DELTA, ClientContext, ClientRule, Outcome, Role, Slot, State, Update, Weights
from covey.core.layout import as_real
from covey.core.metrics import MetricSums
from covey.core.part import promised
from covey.core.references import name_of
from covey.core.stopwatch import stage
from covey.core.tree import outline, to_device
from covey.core.update import NOT_FINITE, is_finite, schema_of
from covey.engine.blame import blamed_on
from covey.engine.job import ClientTask
from covey.engine.objective import LossMeter, MeteredBatches, Objective
from covey.engine.replica import Replica
from covey.engine.user_state import pack_state, unpack_state
from covey.errors import ClientError, DataError, SettingsError, listed


@dataclass(frozen=True)
class Sequential:
    replica: Replica
    objective: Objective
    rule: ClientRule
    skips_errors: bool = False
    broadcast: State = field(default_factory=dict)
    """The state that the rule's server half broadcasts."""
    is_personal: bool = False
    """Whether a client trains a whole model of its own, which it keeps. Its update then has no tensors."""

    @property
    def kept(self) -> tuple[Slot, ...]:
        return self.replica.layout.kept(personal=self.is_personal)

    def train(self, task: ClientTask, weights: Weights) -> tuple[Update, State]:
        """Returns the client's update, and the state that it keeps. Reseeds the global generators."""
        try:
            return self._train(task, weights) if task.size else (Update((task.client,), 0.0, {}), {})
        except (ClientError, DataError) as error:
            if not self.skips_errors:
                raise
            return Update((task.client,), 0.0, {}, error=str(error)), {}

    def _train(self, task: ClientTask, weights: Weights) -> tuple[Update, State]:
        replica, layout = self.replica, self.replica.layout
        previous = to_device(task.state or {}, replica.device)
        replica.reset(weights, previous.get("local"))
        anchor = list(replica.copy_of(layout[Role.TRAINED]).values()) if self.is_personal else None
        if self.is_personal:
            replica.personalize(previous.get("local", {}))
        # A half-precision model starts from rounded weights, and the rounding must not count towards its update.
        is_exact = all(slot.dtype == weights.trained.dtype for slot in layout[Role.TRAINED])
        start = weights.trained if is_exact else replica.read(Role.TRAINED)
        meter = LossMeter(self.objective)
        context = ClientContext(
            round=task.round,
            client=task.client,
            size=task.size,
            key=task.key,
            loss=meter.loss,
            forward=self.objective.forward,
            parameters=replica.parameters,
            layout=layout,
            state=unpack_state(previous.get("rule", {})),
            broadcast=self.broadcast,
            anchor=anchor,
            mean_loss=meter.mean,
            loss_terms=meter.terms,
        )
        may_write_frozen = not leaves_frozen(self.rule)
        if may_write_frozen:
            replica.invalidate_frozen()
        task.key.fold("globals").seed_globals()
        with (
            blamed_on(task.client),
            replica.generators.following(task.key),
            self.objective.generators.following(task.key.fold("loss")),
        ):
            outcome = self.rule.train(replica.module, MeteredBatches(task.batches(), task.lengths, meter), context)
        if lost := [slot.name for slot in replica.unsent_changes(thorough=may_write_frozen) if slot.is_checked]:
            raise SettingsError(
                f"Training client {task.client!r} in round {task.round} changed the {listed('tensor', lost)} in a way "
                "that is not sent to the server. List a tensor under trained= to send it, if its shape stays the same, "
                "or under frozen= to discard its changes."
            )
        with stage("encoding"):
            tensors = {} if self.is_personal else self._sent(outcome, start)
            local = replica.copy_of(self.kept)
        is_undefined = meter.has_no_terms and math.isnan(outcome.metrics.get("loss", 0))
        metrics = {name: value for name, value in outcome.metrics.items() if not (is_undefined and name == "loss")}
        update = Update((task.client,), task.weight(), tensors, MetricSums.of(metrics, task.size))
        if not has_finite_parameters(local, self.kept):
            update = replace(update, tensors={}, flaw=NOT_FINITE)
        state = {"local": local, "rule": pack_state(outcome.state or context.state)}
        return update, {name: tensors for name, tensors in state.items() if tensors}

    def _sent(self, outcome: Outcome, start: Tensor) -> dict[str, Tensor]:
        replica = self.replica
        if outcome.gradient is None:
            delta = replica.change_since(start)
        else:
            delta = replica.flatten(Role.TRAINED, outcome.gradient[: len(replica.layout[Role.TRAINED])])
        if schema_of(outcome.extras) != self.rule.extras(len(delta), delta.dtype):
            raise SettingsError(f"{name_of(self.rule)} sent {outline(outcome.extras)}. Make its `extras` match.")
        return {**outcome.extras, DELTA: delta, BUFFERS: replica.read(Role.AVERAGED)}


def leaves_frozen(rule: ClientRule) -> bool:
    """Whether the rule is known never to write to a frozen tensor."""
    return bool(promised(rule, "leaves_frozen") or promised(rule, "sgd_settings"))


def has_finite_parameters(local: State, slots: Iterable[Slot]) -> bool:
    """Screens what a client keeps, which the server never sees."""
    return all(is_finite(as_real(local[slot.name]).flatten()) for slot in slots if slot.requires_grad)
