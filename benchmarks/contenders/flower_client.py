"""Flower's client. Ray imports this module by name, so its cache outlives a message; one in `__main__` would not."""

from functools import cache
from pathlib import Path

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from torch import nn

from benchmarks.workload import Examples, Workload, read_model


@cache
def prepare(exported: Path, channels_last: bool) -> tuple[Workload, list[Examples], nn.Module]:
    torch.set_num_threads(1)
    workload = Workload.read(exported)
    return workload, workload.clients(exported), read_model(exported, channels_last=channels_last)


def train(message: Message, context: Context, *, exported: Path, channels_last: bool) -> Message:
    workload, clients, model = prepare(exported, channels_last)
    cohort = workload.cohorts[message.content["config"]["server-round"] - 1]
    inputs, targets = clients[cohort[context.node_config["partition-id"]]]

    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    optimizer = torch.optim.SGD(model.parameters(), lr=workload.lr, fused=True)
    for _ in range(workload.epochs):
        for x, y in zip(inputs.split(workload.batch_size), targets.split(workload.batch_size), strict=True):
            workload.loss(model(x), y).backward()
            optimizer.step()
            optimizer.zero_grad()

    reply = {"arrays": ArrayRecord(model.state_dict()), "metrics": MetricRecord({"num-examples": len(targets)})}
    return Message(RecordDict(reply), reply_to=message)
