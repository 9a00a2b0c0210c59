"""Picks two clients, on which the fast paths are tested before round 1."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor, nn

from covey.core import DELTA, ClientId, Role, Schedule, Weights
from covey.core.part import promised
from covey.core.tree import cloned, leaves, map_leaves
from covey.core.update import fault
from covey.data import FederatedData
from covey.engine.blame import blamed_on, suppress_unless_out_of_memory
from covey.engine.job import ClientTask, Job
from covey.engine.objective import Objective
from covey.engine.replica import Replica
from covey.engine.sequential import Sequential
from covey.errors import ClientError, DataError

Result = TypeVar("Result")

_BATCH_SIZE, _LARGE_MODELS_BATCH_SIZE = 8, 2
_SKETCH_LENGTH = 1_000_003
"""A prime, so that the rows of a layer do not line up when the pieces are added."""


def probe_pair(job: Job, objective: Objective) -> list[ClientTask]:
    """Returns tasks for the two largest readable clients, with one key and the same few small batch lengths."""
    data, schedule = job.population, job.rule.schedule
    candidates = largest_clients(data)
    limit = _LARGE_MODELS_BATCH_SIZE if job.model_spec.is_large else _BATCH_SIZE
    batch_size = min(schedule.batch_size or limit, limit, data.size(candidates[:2][-1]))
    # A batch of one example takes other code paths, also in torch. It is tested only if some client will have one.
    has_batch_of_one = schedule.batch_size and (data.sizes % schedule.batch_size == 1).any()
    lengths = [batch_size] if schedule.steps == 1 else [batch_size, batch_size, *([1] if has_batch_of_one else [])]

    def make_task(turn: int, client: ClientId) -> ClientTask:
        draws = (
            job.client_tasks({client: None}, 3 * turn + step, objective, Schedule(length, steps=1))[0]
            for step, length in enumerate(lengths)
        )
        with blamed_on(client, "Reading"):
            batches = [batch for draw in draws for batch in draw.batches()]
        size = data.size(client)
        # The batches are cloned, since a model may change its inputs in place.
        return ClientTask(client, 0, size, job.key, lengths, lambda: cloned(batches), lambda: size)

    large_enough = [client for client in candidates if data.size(client) >= batch_size]
    first = first_readable(partial(make_task, 0), large_enough)
    later = large_enough[large_enough.index(first.client) + 1 :]
    return [first, first_readable(partial(make_task, 1), [*later, first.client])]


def largest_clients(data: FederatedData) -> list[ClientId]:
    """Returns up to four non-empty clients, the largest first."""
    sizes, clients = data.sizes.copy(), list[ClientId]()
    while len(clients) < 4 and sizes.any():
        clients.append(data.client_ids[position := int(sizes.argmax())])
        sizes[position] = 0
    return clients


def first_readable(read: Callable[[ClientId], Result], clients: Sequence[ClientId]) -> Result:
    """Returns the first successful read. A faulty client fails in its round, where the user may choose to skip it."""
    errors = []
    for client in clients:
        try:
            return read(client)
        except (ClientError, DataError) as error:
            errors.append(error)
    raise errors[0]


def activation_bytes(engine: Sequential, weights: Weights, task: ClientTask) -> int:
    """Measures the activations that one example saves for the backward pass."""
    engine.replica.reset(weights)
    model_pointers = {tensor.data_ptr() for tensor in engine.replica.tensors.values() if not tensor.is_sparse}
    saved: dict[int, int] = {}

    def measure(tensor: Tensor) -> Tensor:
        if not tensor.is_sparse and tensor.data_ptr() not in model_pointers:
            saved[tensor.data_ptr()] = tensor.nbytes
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(measure, lambda tensor: tensor):
        engine.objective.forward(engine.replica.module, next(iter(task.batches()))[0])
    return sum(saved.values()) // task.lengths[0]


def trained_change(engine: Sequential, task: ClientTask, weights: Weights) -> Tensor:
    """Trains a client from the shared model. Returns how far each parameter moved, or NaN if it would be rejected."""
    replica = engine.replica
    replica.reset(weights)
    first = 0 if engine.is_personal else len(replica.layout[Role.TRAINED])  # of the parameters that are not sent
    before = replica.joined(replica.parameters, first)
    if fault(update := engine.train(task, weights)[0]):
        return torch.full([sum(slot.size for slot in replica.layout.stepped)], math.nan, dtype=before.dtype)
    kept = before - replica.joined(replica.parameters, first)
    sent = update.tensors.get(DELTA, kept[:0])  # a rule may send a gradient, and take no step
    return torch.cat([sent, kept]) if len(kept) else sent


def sketched(vector: Tensor) -> Tensor:
    """Shrinks a long vector for a comparison, by adding up its pieces with alternating signs."""
    first, *others = vector.split(_SKETCH_LENGTH)
    sketch: Tensor = first.clone()
    for index, piece in enumerate(others):
        sketch[: len(piece)].add_(piece, alpha=1 if index % 2 else -1)
    return sketch


def with_channels_last(job: Job, plain: Sequential, weights: Weights, task: ClientTask) -> Sequential | None:
    """Returns a channels-last engine if it matches `plain`. It convolves faster, but breaks some calls of `view`."""
    has_convolutions = any(isinstance(layer, nn.Conv2d) for layer in plain.replica.module.modules())
    if not has_convolutions or not promised(job.rule, "sgd_settings"):
        return None
    candidate = replace(plain, replica=Replica(job.model_spec, channels_last=True))
    # One step, since in a deep network a second would amplify rounding errors to several percent.
    first = next(iter(task.batches()))
    task = replace(task, lengths=task.lengths[:1], batches=lambda: cloned([first]))

    def results(engine: Sequential) -> list[Tensor]:
        task.key.fold("globals").seed_globals()
        before = torch.get_rng_state()
        delta = sketched(trained_change(engine, task, weights))
        is_comparable = torch.get_rng_state().equal(before)  # dropout's masks follow the layout
        if job.privacy and not is_comparable:
            raise ValueError("one client's data would decide the layout, and so every other client's masks")
        engine.replica.reset(weights)
        doubled = map_leaves(lambda leaf: torch.cat([leaf, leaf]), first[0])
        with torch.no_grad():
            outputs = leaves(engine.objective.forward(engine.replica.module.eval(), doubled))
        return [*outputs, delta] if is_comparable else list(outputs)

    with suppress_unless_out_of_memory(), warnings.catch_warnings(action="ignore"):  # a real fault shows in round 1
        pairs = zip(results(candidate), results(plain), strict=True)
        if all((one - other).norm() <= 1e-2 * other.norm() for one, other in pairs):
            return candidate
    return None
