"""Each method as a researcher would write it with no framework. A function yields after each round."""

from collections.abc import Iterator
from copy import deepcopy

import torch
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.job import Clock, Job
from benchmarks.workload import Examples, Workload, read_model, write_weights


def fedavg(model: nn.Module, clients: list[Examples], workload: Workload) -> Iterator[None]:
    for cohort in workload.cohorts:
        total = sum(workload.sizes[client] for client in cohort)
        mean = {name: torch.zeros_like(tensor) for name, tensor in model.state_dict().items()}
        for client in cohort:
            local = deepcopy(model)
            optimizer = torch.optim.SGD(local.parameters(), lr=workload.lr)
            for _ in range(workload.epochs):
                for inputs, targets in DataLoader(TensorDataset(*clients[client]), batch_size=workload.batch_size):
                    optimizer.zero_grad()
                    workload.loss(local(inputs), targets).backward()
                    optimizer.step()
            for name, tensor in local.state_dict().items():
                mean[name].add_(tensor, alpha=workload.sizes[client] / total)
        model.load_state_dict(mean)
        yield


def adapters(model: nn.Module, clients: list[Examples], workload: Workload) -> Iterator[None]:
    """FedAvg on a peft model. There is one model, and only its trained tensors are reset and averaged."""
    trained, weights = (
        [own for own in model.train().parameters() if own.requires_grad],
        workload.tokens or workload.sizes,
    )
    shared = parameters_to_vector(trained).detach()
    for cohort in workload.cohorts:
        total, mean = sum(weights[client] for client in cohort), torch.zeros_like(shared)
        for client in cohort:
            vector_to_parameters(shared.clone(), trained)
            optimizer = torch.optim.SGD(trained, lr=workload.lr, fused=True)
            for _ in range(workload.epochs):
                for batch in zip(*(own.split(workload.batch_size) for own in clients[client]), strict=True):
                    optimizer.zero_grad()
                    workload.batch_loss(model, *batch).backward()
                    optimizer.step()
            mean.add_(parameters_to_vector(trained).detach(), alpha=weights[client] / total)
        vector_to_parameters(shared := mean, trained)
        yield


def fetchsgd(model: nn.Module, clients: list[Examples], workload: Workload) -> Iterator[None]:
    rows, columns, k, momentum = (workload.compressor[name] for name in ("rows", "columns", "k", "momentum"))
    device = next(model.parameters()).device
    buckets = torch.randint(columns, (rows, workload.values), device=device)
    signs = torch.randint(2, (rows, workload.values), device=device) * 2.0 - 1
    velocity, error = torch.zeros(2, rows, columns, device=device)
    for cohort, rate in zip(workload.cohorts, workload.server_rates, strict=True):
        velocity *= momentum
        total = sum(workload.sizes[client] for client in cohort)
        for client in cohort:
            signed = signs * gradient(model, clients[client], workload)
            sketch = torch.zeros_like(error).scatter_add_(1, buckets, signed)
            velocity.add_(sketch, alpha=workload.sizes[client] / total)
        error += velocity
        estimates = (signs * error.gather(1, buckets)).median(0).values
        top = estimates.abs().topk(k, sorted=False).indices
        for table in (velocity, error):
            table.scatter_(1, buckets[:, top], 0)
        descend(model, torch.zeros_like(estimates).index_copy_(0, top, estimates[top]), rate)
        yield


def median(model: nn.Module, clients: list[Examples], workload: Workload) -> Iterator[None]:
    for cohort, rate in zip(workload.cohorts, workload.server_rates, strict=True):
        gradients = []
        for client in sorted(cohort):
            batch = torch.randperm(workload.sizes[client])[: workload.batch_size]
            gradients.append(gradient(model, tuple(own[batch] for own in clients[client]), workload))
        matrix = torch.stack(gradients)
        matrix[workload.attackers] = -matrix[workload.attackers[0]]
        descend(model, matrix.median(0).values, rate)
        yield


def gradient(model: nn.Module, batch: Examples, workload: Workload) -> Tensor:
    return parameters_to_vector(torch.autograd.grad(workload.loss(model(batch[0]), batch[1]), model.parameters()))


@torch.no_grad()
def descend(model: nn.Module, step: Tensor, rate: float) -> None:
    vector_to_parameters(parameters_to_vector(model.parameters()) - rate * step, model.parameters())


def main(job: Job) -> None:
    torch.set_num_threads(job.threads)
    torch.manual_seed(0)
    workload, model, clock = Workload.read(job.exported), read_model(job.exported, job.device), Clock(job)
    method = {own.__name__: own for own in (fedavg, fetchsgd, median)}[workload.method]
    method = adapters if method is fedavg and hasattr(model, "peft_config") else method
    for _ in method(model, workload.clients(job.exported, job.device), workload):
        clock.end_round()
    write_weights(model, job.final_weights)
    clock.write()


if __name__ == "__main__":
    main(Job.from_arguments())
