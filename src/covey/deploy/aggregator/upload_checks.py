"""Validates a site's upload as it streams in: its length, its header and its values."""

import math

import numpy as np
import torch

from covey.core import PooledMetric
from covey.deploy import wire
from covey.deploy.protocol import Refusal, Result, SiteTask
from covey.engine.job import Job

COUNT_BYTES = 2**26
"""The most that the counts of pooled metrics may take."""
_FLOATS = {torch.float64: np.float64, torch.float32: np.float32, torch.float16: np.float16}


class UploadChecks:
    def __init__(self, job: Job) -> None:
        self._metrics = job.metrics
        self._update: wire.Forms = {name: ((length,), dtype) for name, (length, dtype) in job.channel.schema.items()}
        self._pooled = {name for name, metric in job.metrics.items() if isinstance(metric, PooledMetric)}

    def check_length(self, task: SiteTask, length: int | None) -> None:
        counts: wire.Forms = {"": ((COUNT_BYTES if self._pooled else 0,), torch.uint8)}
        most = wire.most_bytes(self._update if task.kind == "update" else counts)
        if length is None:
            raise Refusal(411, "malformed", "Its answer does not state its length.")
        if length > most:
            raise Refusal(413, "oversized", f"Its answer has {length:,} bytes, and this model's have at most {most:,}.")

    def check_head(self, task: SiteTask, head: object, forms: wire.Forms) -> None:
        result = Result.parse(head)
        if result.flaw:
            raise Refusal(422, result.flaw, f"It reports that it has no update: {result.flaw}.")
        if task.kind != "update":
            size = sum(math.prod(shape) * dtype.itemsize for shape, dtype in forms.values())
            if not {name.partition("%")[0] for name in forms} <= self._pooled or size > COUNT_BYTES:
                raise wire.MalformedMessage("its tensors are not the counts of the plan's metrics")
        elif forms != self._update:
            expected = (f"{name} {dtype}{list(shape)}" for name, (shape, dtype) in self._update.items())
            raise wire.MalformedMessage(f"its tensors are not {', '.join(expected).replace(' torch.', ' ')}")
        elif not result.weight > 0:
            raise Refusal(422, "weight not positive and finite", "Its update's weight is not positive.")

    def square_of(self, piece: wire.Piece, dtype: torch.dtype) -> float:
        """Returns the squared norm of a piece of floats, and rejects it if a value is not finite."""
        if dtype not in _FLOATS:
            return 0.0
        values = np.frombuffer(piece.values, _FLOATS[dtype])
        with np.errstate(all="ignore"):
            single = values.astype(np.float32, copy=False)
            square = float(np.einsum("i,i", single, single))  # `dot` might start the threads of NumPy's BLAS
        if not math.isfinite(square) and not np.isfinite(values).all():
            raise Refusal(422, "values not finite", f"Its {piece.name!r} has values that are not finite.")
        return square
