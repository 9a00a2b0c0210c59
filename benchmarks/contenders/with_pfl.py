"""pfl, alone or as one rank under torchrun, tuned through its public interface only."""

import math
import os
from collections.abc import Iterable
from functools import partial
from itertools import chain, cycle
from pathlib import Path

import numpy as np
import torch
from pfl.aggregate.base import SumAggregator
from pfl.aggregate.simulate import SimulatedBackend
from pfl.aggregate.weighting import WeightByDatapoints
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.algorithm.scaffold import SCAFFOLD, SCAFFOLDParams
from pfl.callback.base import TrainingProcessCallback
from pfl.context import UserContext
from pfl.data.dataset import Dataset
from pfl.data.federated_dataset import FederatedDataset
from pfl.data.user_state import AbstractUserStateStorage, InMemoryUserStateStorage
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Metrics
from pfl.model.pytorch import PyTorchModel
from pfl.postprocessor.base import Postprocessor
from pfl.privacy import CentrallyAppliedPrivacyMechanism, GaussianMechanism
from pfl.stats import MappedVectorStatistics
from torch import Tensor, nn

from benchmarks.job import Clock, Job
from benchmarks.workload import Workload, read_model, write_weights


class Classifier(nn.Module):
    def __init__(self, network: nn.Module, workload: Workload) -> None:
        super().__init__()
        self.network, self.workload = network, workload

    def loss(self, inputs: Tensor, targets: Tensor) -> Tensor:
        return self.workload.batch_loss(self.network, inputs, targets)

    def metrics(self, inputs: Tensor, targets: Tensor) -> dict[str, float]:
        """pfl evaluates its users in the first round whatever the frequency; this makes that free."""
        return {}


class InPlaceSum(SumAggregator):
    """The default allocates a new sum for every user."""

    def accumulate(
        self, *, accumulated: MappedVectorStatistics | None, user_stats: MappedVectorStatistics
    ) -> MappedVectorStatistics:
        if accumulated is None:
            return user_stats  # already a copy
        for name, tensor in user_stats.items():
            accumulated[name].add_(tensor)
        accumulated.weight += user_stats.weight
        return accumulated


class SharedStates(AbstractUserStateStorage):
    """A row for each user, at first of zeros, in a file that all ranks map.

    Users move between ranks, so pfl's storage in memory would be wrong. That on disk pickles each state.
    """

    def __init__(self, path: Path, users: int, like: dict[str, Tensor]) -> None:
        self.like, self.sizes = like, [tensor.numel() for tensor in like.values()]
        self.rows = torch.from_file(str(path), shared=True, size=users * sum(self.sizes)).view(users, -1)

    def clear_states(self) -> None:
        self.rows.zero_()

    def save_state(self, state: MappedVectorStatistics, user_id: str, key: str | None = None) -> None:
        torch.cat([state[name].flatten() for name in self.like], out=self.rows[int(user_id)])

    def load_state(self, user_id: str, key: str | None = None) -> MappedVectorStatistics:
        pieces = self.rows[int(user_id)].clone().split(self.sizes)  # pfl reads the old state after saving the new
        return MappedVectorStatistics(
            {name: piece.view(like.shape) for (name, like), piece in zip(self.like.items(), pieces, strict=True)}
        )


class WeightByTokens(WeightByDatapoints):
    def __init__(self, tokens: list[int]) -> None:
        self.tokens = tokens

    def postprocess_one_user(
        self, *, stats: MappedVectorStatistics, user_context: UserContext
    ) -> tuple[MappedVectorStatistics, Metrics]:
        stats.reweight(self.tokens[int(user_context.user_id)])
        return stats, Metrics()


class EndOfRound(TrainingProcessCallback):
    def __init__(self, clock: Clock) -> None:
        self.clock = clock

    def after_central_iteration(
        self, aggregate_metrics: Metrics, model: PyTorchModel, *, central_iteration: int
    ) -> tuple[bool, Metrics]:
        self.clock.end_round()
        return False, Metrics()


def costs(workload: Workload) -> dict[int, int] | None:
    """What pfl balances its ranks by: a user's tokens, or its steps plus about one for copying its weights."""
    if workload.tokens:
        return {user: tokens + 1 for user, tokens in enumerate(workload.tokens)}
    if len(set(workload.sizes)) == 1:
        return None  # balancing would cost a helper process per rank and gain nothing
    return {user: workload.epochs * math.ceil(n / workload.batch_size) + 1 for user, n in enumerate(workload.sizes)}


def local_optimizer(workload: Workload, parameters: Iterable[Tensor], lr: float) -> torch.optim.SGD:
    """pfl makes one for each user, while the model has the server's weights x.

    FedProx's gradient mu * (w - x) is a weight decay and a constant. pfl's own `FedProx` has autograd find it, slowly.
    """
    trained, decay = [own for own in parameters if own.requires_grad], workload.weight_decay + workload.mu
    optimizer = torch.optim.SGD(trained, abs(lr), momentum=workload.momentum, weight_decay=decay, fused=True)
    if workload.mu:
        weights = [own.detach() for own in trained]
        pull = torch._foreach_mul(weights, lr * workload.mu)
        optimizer.register_step_post_hook(lambda *_: torch._foreach_add_(weights, pull))
    return optimizer


def postprocessors(workload: Workload) -> list[Postprocessor]:
    if privacy := workload.privacy:
        return [CentrallyAppliedPrivacyMechanism(GaussianMechanism(privacy["clip"], privacy["noise_multiplier"]))]
    if workload.tokens:
        return [WeightByTokens(workload.tokens)]
    return [WeightByDatapoints()] if len(set(workload.sizes)) > 1 else []  # equal weights would only cost a pass


def main(job: Job) -> None:
    torch.set_num_threads(job.threads)
    np.random.seed(0)  # each rank adds the noise to its own copy of the sum, so all must draw the same
    workload = Workload.read(job.exported)
    clients = workload.clients(job.exported, job.device)
    users = [Dataset(examples, str(user)) for user, examples in enumerate(clients)]  # each caches its batches
    schedule = cycle(chain.from_iterable(workload.cohorts))  # endless, as the balancer samples ahead
    data = FederatedDataset(users.__getitem__, schedule.__next__, user_id_to_weight=costs(workload))

    model = Classifier(read_model(job.exported, job.device, channels_last=job.channels_last), workload)
    trained = {name: own for name, own in model.named_parameters() if own.requires_grad}
    algorithm, params, lr = FederatedAveraging(), NNAlgorithmParams, workload.lr
    if workload.method == "scaffold":
        shared = (job.workers or 1) > 1
        states = SharedStates(job.out / "states", len(users), trained) if shared else InMemoryUserStateStorage()
        params = partial(
            SCAFFOLDParams, population=len(users), use_gradient_as_control_variate=False, user_state_storage=states
        )
        # pfl 0.6.0 adds (w - x) / (K * lr) to a control variate, where the paper subtracts it. A negative rate turns
        # that round at no cost, and the optimiser drops the sign.
        algorithm, lr = SCAFFOLD(), -lr

    clock = Clock(job)
    algorithm.run(
        algorithm_params=params(
            central_num_iterations=job.rounds,
            evaluation_frequency=job.rounds,
            train_cohort_size=len(workload.cohorts[0]),
            val_cohort_size=None,
        ),
        backend=SimulatedBackend(data, val_data=None, postprocessors=postprocessors(workload), aggregator=InPlaceSum()),
        model=PyTorchModel(
            model,
            local_optimizer_create=partial(local_optimizer, workload),
            central_optimizer=torch.optim.SGD(trained.values(), lr=1.0),
        ),
        model_train_params=NNTrainHyperParams(
            local_num_epochs=workload.epochs,
            local_learning_rate=lr,
            local_batch_size=workload.batch_size,
            local_max_grad_norm=workload.max_grad_norm,
        ),
        model_eval_params=NNEvalHyperParams(local_batch_size=None),
        callbacks=[EndOfRound(clock)],
        send_metrics_to_platform=False,
    )
    if os.environ.get("RANK", "0") == "0":
        write_weights(model.network, job.final_weights)
        clock.write()


if __name__ == "__main__":
    main(Job.from_arguments())
