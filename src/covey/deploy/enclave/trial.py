"""Does a party's work once without any peer, so that a trace shows the files that it needs. Nothing is kept."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from covey.core import BUFFERS, DELTA, Update
from covey.core.metrics import MetricSums
from covey.data.sites import Sites
from covey.deploy.credentials import Credentials
from covey.deploy.plan import Plan, PreparedPlan
from covey.deploy.site.connection import Connection
from covey.deploy.site.held_out import HeldOutRows
from covey.deploy.site.policy import Policy, PrivacyLimit
from covey.deploy.site.results import trained_alone
from covey.deploy.site.row_checks import check_rows
from covey.engine.evaluation import EvaluationBlock, Scores
from covey.engine.job import Job
from covey.engine.plan import EnginePlan
from covey.engine.worker import Block, BlockResult, Broadcast, Worker
from covey.errors import CoveyError
from covey.runtime.executor import Executor, Setup
from covey.trainer.trainer import Trainer


def try_party(
    plan: str,
    overrides: Sequence[str],
    identity: str,
    data: str | None,
    join: str | None,
    proxy: str | None,
    policy: str | None,
) -> dict[str, Any]:
    """Returns the party's threads, memory and named files, or else its error's class and message."""
    logging.disable(logging.WARNING)
    try:
        credentials, local_plan = Credentials(identity, "site" if join else "aggregator"), Plan(plan, overrides)
        credentials.context(serving=not join)
        if join:
            import_module("covey.deploy.site.joining")
            Connection(join, credentials, proxy, 0)  # validates both addresses
            party = local_plan.for_site(credentials.party.name, data, HeldOutRows(None, ()))
            engine, resources = party.prepared.plan(party.options)
            _try_site(party, engine, credentials.party.name, Policy.of(policy))
        else:
            import_module("covey.deploy.aggregator.serving")
            _try_aggregator(party := local_plan.for_aggregator(data))
            resources = party.prepared.plan(party.options)[1]
    except CoveyError as error:
        return {"error": [kind.__name__ for kind in type(error).__mro__], "message": str(error)}
    memory, files = resources.memory + resources.state_bytes, list(map(str, local_plan.files()))
    return {"threads": resources.threads_per_worker, "memory": memory, "files": files}


def _try_site(party: PreparedPlan, engine: EnginePlan, name: str, policy: Policy) -> None:
    prepared, site = party.prepared, party.sites[name]
    check_rows(party, site)
    PrivacyLimit(policy, prepared, party.file.rounds)
    if len(prepared.job.splits) > 1:
        trained_alone(party, site, 1)
    worker = Worker(prepared.job, engine)
    broadcast = prepared.server.broadcast(prepared.server.init(prepared.weights))
    worker(broadcast, Block(1, {site: None}))
    for split, data in prepared.job.splits.items():
        rows = range(min(data.size(site), prepared.evaluation.batch_size))
        worker(broadcast, EvaluationBlock(split, prepared.evaluation.batch_size, [(site, rows)], by_client=True))


def _try_aggregator(party: PreparedPlan) -> None:
    """Runs one round, and resumes for another. `rounds` is the plan's, since the noise is calibrated for it."""
    options = {"rounds": party.file.required_rounds(), "out": Path("run"), "executor": _RandomSites(party.prepared.job)}
    callbacks = [*party.file.callbacks, lambda run: True]
    for _ in range(2):
        with Trainer(copy(party.prepared), party.options.replace(**options), callbacks) as trainer:
            trainer.run()


class _RandomSites(Executor):
    def __init__(self, job: Job) -> None:
        self._job = job

    def start(self, setup: Setup) -> None:
        for data in self._job.splits.values():
            assert isinstance(data, Sites)
            data.tell(dict.fromkeys(data.client_ids, 1))

    def map(self, shared: Broadcast, tasks: Iterable[Block | EvaluationBlock]) -> Iterator[BlockResult | Scores]:
        channel = self._job.channel
        for task in tasks:
            if isinstance(task, EvaluationBlock):
                yield Scores({task.spans[0][0]: MetricSums.of(dict.fromkeys(["loss", *self._job.metrics], 1.0), 1)})
                continue
            extras = {name: torch.zeros(size, dtype=dtype) for name, (size, dtype) in channel.extras.items()}
            tensors = {
                **extras,
                DELTA: 1e-3 * torch.randn_like(shared.weights.trained),
                BUFFERS: shared.weights.buffers,
            }
            yield BlockResult([channel.send(Update((site,), 1.0, tensors), task.round, {})[0] for site in task.clients])

    def close(self) -> None:
        pass
