"""Flower's simulation on Ray, with one 1-CPU actor per worker."""

import logging
from collections.abc import Iterable
from functools import partial

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.simulation import run_simulation

from benchmarks.contenders.flower_client import train
from benchmarks.job import Clock, Job
from benchmarks.workload import Workload, read_model, write_weights


class TimedFedAvg(FedAvg):
    def __init__(self, nodes: int, clock: Clock) -> None:
        super().__init__(fraction_evaluate=0.0, min_train_nodes=nodes, min_available_nodes=nodes)
        self.clock = clock

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        replies = list(replies)
        for reply in replies:
            if reply.has_error():  # FedAvg would carry on without that client, and look fast
                raise RuntimeError(f"a client failed: {reply.error.reason}")
        result = super().aggregate_train(server_round, replies)
        self.clock.end_round()
        return result


def main(job: Job) -> None:
    torch.set_num_threads(1)
    logging.getLogger("flwr").setLevel(logging.WARNING)
    workload = Workload.read(job.exported)
    # One node per seat in the cohort, not per client: Flower polls every node, idle or not, ten times a second.
    nodes = len(workload.cohorts[0])

    client = ClientApp()
    client.train()(partial(train, exported=job.exported, channels_last=job.channels_last))
    server = ServerApp()

    @server.main()
    def serve(grid: Grid, context: Context) -> None:
        model = read_model(job.exported)
        clock = Clock(job)
        result = TimedFedAvg(nodes, clock).start(grid, ArrayRecord(model.state_dict()), num_rounds=job.rounds)
        model.load_state_dict(result.arrays.to_torch_state_dict())
        write_weights(model, job.final_weights)
        clock.write()

    backend = {
        "client_resources": {"num_cpus": 1, "num_gpus": 0},
        "init_args": {"address": "local", "num_cpus": job.workers, "log_to_driver": False},
    }
    run_simulation(server, client, num_supernodes=nodes, backend_config=backend)


if __name__ == "__main__":
    main(Job.from_arguments())
