"""FedAvg as a researcher would write it with no framework."""

from copy import deepcopy

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.job import Clock, Job
from benchmarks.workload import Examples, Workload, write_weights


def train(server: nn.Module, examples: Examples, workload: Workload) -> dict[str, Tensor]:
    model = deepcopy(server)
    optimizer = torch.optim.SGD(model.parameters(), lr=workload.lr)
    loader = DataLoader(TensorDataset(*examples), batch_size=workload.batch_size)
    for _ in range(workload.epochs):
        for inputs, targets in loader:
            optimizer.zero_grad()
            cross_entropy(model(inputs), targets).backward()
            optimizer.step()
    return model.state_dict()


def main(job: Job) -> None:
    torch.set_num_threads(job.threads)
    workload = Workload.read(job.exported)
    clients = workload.clients(job.exported)
    model = workload.model(job.initial_weights)
    clock = Clock(job)
    for cohort in workload.cohorts:
        total = sum(workload.sizes[client] for client in cohort)
        mean = {name: torch.zeros_like(tensor) for name, tensor in model.state_dict().items()}
        for client in cohort:
            for name, tensor in train(model, clients[client], workload).items():
                mean[name].add_(tensor, alpha=workload.sizes[client] / total)
        model.load_state_dict(mean)
        clock.end_round()
    write_weights(model, job.final_weights)
    clock.write()


if __name__ == "__main__":
    main(Job.from_arguments())
