"""pfl, alone or as one rank under torchrun, tuned through its public interface only."""

import math
import os
from functools import partial
from itertools import chain, cycle

import torch
from pfl.aggregate.base import SumAggregator
from pfl.aggregate.simulate import SimulatedBackend
from pfl.aggregate.weighting import WeightByDatapoints
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data.dataset import Dataset
from pfl.data.federated_dataset import FederatedDataset
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Metrics
from pfl.model.pytorch import PyTorchModel
from pfl.stats import MappedVectorStatistics
from torch import Tensor, nn

from benchmarks.job import Clock, Job
from benchmarks.workload import Workload, read_model, write_weights


class Classifier(nn.Module):
    def __init__(self, network: nn.Module, workload: Workload) -> None:
        super().__init__()
        self.network, self.workload = network, workload

    def loss(self, inputs: Tensor, targets: Tensor) -> Tensor:
        return self.workload.loss(self.network(inputs), targets)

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


class EndOfRound(TrainingProcessCallback):
    def __init__(self, clock: Clock) -> None:
        self.clock = clock

    def after_central_iteration(
        self, aggregate_metrics: Metrics, model: PyTorchModel, *, central_iteration: int
    ) -> tuple[bool, Metrics]:
        self.clock.end_round()
        return False, Metrics()


def costs(workload: Workload) -> dict[int, int] | None:
    """What pfl balances its ranks by: a user's steps, plus about one for copying its weights."""
    if len(set(workload.sizes)) == 1:
        return None  # balancing would cost a helper process per rank and gain nothing
    return {user: workload.epochs * math.ceil(n / workload.batch_size) + 1 for user, n in enumerate(workload.sizes)}


def main(job: Job) -> None:
    torch.set_num_threads(job.threads)
    workload = Workload.read(job.exported)
    users = [Dataset(examples) for examples in workload.clients(job.exported, job.device)]  # each caches its batches
    schedule = cycle(chain.from_iterable(workload.cohorts))  # endless, as the balancer samples ahead
    data = FederatedDataset(users.__getitem__, schedule.__next__, user_id_to_weight=costs(workload))

    model = Classifier(read_model(job.exported, job.device, channels_last=job.channels_last), workload)
    clock = Clock(job)
    FederatedAveraging().run(
        algorithm_params=NNAlgorithmParams(
            central_num_iterations=job.rounds,
            evaluation_frequency=job.rounds,
            train_cohort_size=len(workload.cohorts[0]),
            val_cohort_size=None,
        ),
        backend=SimulatedBackend(data, val_data=None, postprocessors=[WeightByDatapoints()], aggregator=InPlaceSum()),
        model=PyTorchModel(
            model,
            local_optimizer_create=partial(torch.optim.SGD, fused=True),
            central_optimizer=torch.optim.SGD(model.parameters(), lr=1.0),
        ),
        model_train_params=NNTrainHyperParams(
            local_num_epochs=workload.epochs, local_learning_rate=workload.lr, local_batch_size=workload.batch_size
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
