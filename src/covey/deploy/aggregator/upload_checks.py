"""Validates a site's upload as it streams in: its length, its header and its values."""

import math

import numpy as np
import torch

from covey.core import PooledMetric
from covey.deploy import wire
from covey.deploy.protocol import Refusal, Result, SiteTask
from covey.engine.job import Job
from covey.round.fixed_point import COUNTS, METRIC, TALLY, FixedPoint

COUNT_BYTES = 2**26
"""The size limit for the counts of pooled metrics."""
_MASKED_METRICS_BYTES = 2**18
_FLOATS = {torch.float64: np.float64, torch.float32: np.float32, torch.float16: np.float16}


class UploadChecks:
    def __init__(self, job: Job) -> None:
        self._update: wire.Forms = {name: ((length,), dtype) for name, (length, dtype) in job.channel.schema.items()}
        self._masked = FixedPoint.forms(job.channel.schema)
        self._pooled = {name for name, metric in job.metrics.items() if isinstance(metric, PooledMetric)}

    def check_length(self, task: SiteTask, length: int | None) -> None:
        forms: wire.Forms = {"": ((COUNT_BYTES if self._pooled else 0,), torch.uint8)}
        if task.kind == "update":
            forms = self._masked if task.phase else self._update
        most = wire.most_bytes(forms if task.needs_model else {}) + _MASKED_METRICS_BYTES * (task.phase == "input")
        if length is None:
            raise Refusal(411, "malformed", "Its answer does not state its length.")
        if length > most:
            raise Refusal(413, "oversized", f"Its answer has {length:,} bytes, and this model's have at most {most:,}.")

    def check_head(self, task: SiteTask, head: object, forms: wire.Forms) -> None:
        result = Result.parse(head)
        if result.flaw:
            raise Refusal(422, result.flaw, f"It reports that it has no update: {result.flaw}.")
        if task.kind != "update" and sum(wire.byte_sizes(forms).values()) > COUNT_BYTES:
            raise wire.MalformedMessage("its counts are too large")
        if task.phase:
            self._check_secure(task, result, forms)
        elif task.kind != "update":
            if not {name.partition("%")[0] for name in forms} <= self._pooled:
                raise wire.MalformedMessage("its tensors are not the counts of the plan's metrics")
        else:
            _require(forms, self._update)
            if not result.weight > 0:
                raise Refusal(422, "weight not positive and finite", "Its update's weight is not positive.")

    def _check_secure(self, task: SiteTask, result: Result, forms: wire.Forms) -> None:
        needed: dict[str, object] = {"keys": result.advert, "input": result.binding, "confirm": result.signature}
        if not (result.objection or needed.get(task.phase or "", result.shares)):
            raise wire.MalformedMessage(f"it is no answer to the phase {task.phase!r}")
        if result.objection or task.phase != "input":
            return _require(forms, {})
        expected = dict(self._masked) if task.kind == "update" else {TALLY: self._masked[TALLY]}
        expected |= {name: ((2, 2, 2), torch.int64) for name in forms if name.startswith(METRIC)}
        for name in self._pooled if task.kind != "update" else ():
            shape, dtype = forms.get(whole := f"{COUNTS}whole/{name}", ((), None))
            if dtype in (torch.int32, torch.int64):
                expected[whole] = shape, dtype
            elif real := forms.get(f"{COUNTS}real/{name}"):
                expected[f"{COUNTS}real/{name}"] = (2, *real[0][1:-1], 2), torch.int64
        return _require(forms, expected)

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


def _require(forms: wire.Forms, expected: wire.Forms) -> None:
    if forms != expected:
        names = ", ".join(f"{name} {dtype}{list(shape)}" for name, (shape, dtype) in expected.items())
        raise wire.MalformedMessage(f"its tensors are not {names.replace(' torch.', ' ')[:1000] or 'none'}")
