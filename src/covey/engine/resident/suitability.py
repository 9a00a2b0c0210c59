"""Finds the experiments that the resident engine would run slowly, so that `auto` chooses another engine."""

from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import nn

from covey.core import Schedule
from covey.core.tree import cloned, tensors_of
from covey.engine.blame import suppress_unless_out_of_memory
from covey.engine.job import Job
from covey.engine.sequential import Sequential
from covey.engine.stacked.feed import require_one_shape
from covey.engine.stacked.obstacles import Unstackable

_MAX_PADDING = 8
"""The largest allowed ratio of the widest batch to the mean of each client's widest."""
_SMALL_WIDTH = 64
"""Up to this width a step's time is that of its launches and its weights, whatever the padding."""
_MAX_RECURRENT_STEPS = 200
"""Each is traced by itself, which takes about a tenth of a second."""
_SAMPLED_CLIENTS = 16


def check_suitable(job: Job, reference: Sequential, batch: Any) -> None:
    """Raises `Unstackable` with the reason. `batch` is one of the data's, on the device."""
    sizes, schedule = job.population.sizes, job.rule.schedule
    widths = sizes[sizes > 0].clip(max=schedule.batch_size or sizes.max())
    if widths.max() > max(_SMALL_WIDTH, _MAX_PADDING * widths.mean()):
        raise Unstackable(f"most of a batch of {widths.max():,} would be padding")
    if (steps := _recurrent_steps(reference, batch)) > _MAX_RECURRENT_STEPS:
        raise Unstackable(f"unrolling its {steps:,} recurrent steps would take long")
    require_one_shape([batch, *_single_rows(job)])


def _recurrent_steps(reference: Sequential, batch: Any) -> int:
    module, steps = reference.replica.module, list[int]()

    def count(layer: nn.RNNBase, _: Any, output: Any) -> None:
        states = tensors_of(output)[0]
        steps.append(
            states.shape[layer.batch_first and states.ndim == 3] * layer.num_layers * (1 + layer.bidirectional)
        )

    with ExitStack() as hooks, torch.no_grad():
        for layer in module.modules():
            if isinstance(layer, nn.RNNBase):
                hooks.enter_context(layer.register_forward_hook(count))
        reference.objective.forward(module, cloned(batch[0]))
    return sum(steps)


def _single_rows(job: Job) -> list[Any]:
    """Returns a row from each of a few clients. Texts that are padded to a batch's longest then differ in shape."""
    data, objective, rows = job.population, job.objective(), list[Any]()
    filled = np.flatnonzero(data.sizes)
    for position in filled[:: -(-len(filled) // _SAMPLED_CLIENTS)].tolist():
        with suppress_unless_out_of_memory():  # a faulty client fails in its round
            [task] = job.client_tasks({data.client_ids[position]: None}, 0, objective, Schedule(1, steps=1))
            rows += task.batches()
    return rows
