"""Noise that is correlated across rounds, so that later rounds cancel most of what earlier ones have added."""

import functools
from typing import Annotated, ClassVar, Self

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field, model_validator
from torch import Tensor

from covey.core import State
from covey.core.part import NonNegative, Positive
from covey.privacy.cohorts import FixedCohorts
from covey.privacy.gaussian import Gaussian


class BLT(Gaussian):
    """As `Gaussian`, with the noise C^-1 Z, where C is Toeplitz with c_0 = 1 and c_i = sum_j scale_j * decay_j^(i-1).

    This is DP-FTRL with a buffered linear Toeplitz matrix (McMahan, Xu and Zhang, A Hassle-free Algorithm for Private
    Learning in Practice: Don't Use Tree Aggregation, Use BLTs, 2024). It needs no random or secret sample, only a least
    distance between one client's rounds, which `sample.Cyclic` gives.
    """

    kind: ClassVar[str] = "blt"
    buffers: Annotated[int, Field(ge=1, le=4, strict=True)] = 3
    """The terms of the sum. Each takes a secret vector of the model's size, in float64."""
    decays: tuple[Annotated[Positive, Field(le=1)], ...] = ()
    scales: tuple[NonNegative, ...] = ()
    """By default both are optimised for the run's rounds and cohorts, so that the last model has the least noise."""

    @model_validator(mode="after")
    def _does_not_increase(self) -> Self:
        if len(self.decays) != len(self.scales) or sum(self.scales) > 1:
            raise ValueError("give as many decays as scales, and scales that add up to at most 1.")
        if self.decays and "buffers" in self.model_fields_set and self.buffers != len(self.decays):
            raise ValueError("each buffer has one decay. Leave out buffers.")
        return self

    def fitted(self, cohorts: FixedCohorts, rounds: int) -> FixedCohorts:
        """Returns the cohorts with this mechanism's matrix."""
        decays, scales = (self.decays, self.scales) if self.decays else _optimum(cohorts, rounds, self.buffers)
        return cohorts.replace(decays=decays, scales=scales)

    def init(self, parameters: Tensor) -> State:
        return {"buffers": parameters.new_zeros(len(self.decays) or self.buffers, len(parameters), dtype=torch.float64)}

    def correlated(self, noise: Tensor, state: State) -> tuple[Tensor, State]:
        """Solves C y = z for this round's y. Buffer j holds the earlier rounds' y, each decayed by its age less one."""
        buffers = state["buffers"]
        noise = noise.to(buffers.device, copy=True)
        for scale, buffer in zip(self.scales, buffers, strict=True):
            noise.sub_(buffer, alpha=scale)
        return noise, {"buffers": torch.addcmul(noise, buffers.new_tensor(self.decays)[:, None], buffers)}


@functools.lru_cache(8)
def _optimum(cohorts: FixedCohorts, rounds: int, buffers: int) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Minimises the paper's max loss: the sensitivity, times the norm of the noise in the sum of all rounds."""
    from scipy import optimize, signal, special

    def matrix(point: NDArray[np.float64]) -> FixedCohorts:
        decays, scales = special.expit(point[:buffers]), special.softmax([*point[buffers:], 0])[:-1]
        return cohorts.model_copy(update={"decays": tuple(decays), "scales": tuple(scales)})

    def loss(point: NDArray[np.float64]) -> float:
        candidate = matrix(point)
        # As a power series C is a ratio of polynomials, so its inverse is a filter. Its zeros are these eigenvalues.
        zeros = np.linalg.eigvals(np.diag(candidate.decays) - candidate.scales).real
        prefix_sums = np.ones(rounds)
        for pole, zero in zip(np.sort(candidate.decays), np.sort(zeros), strict=True):
            prefix_sums = signal.lfilter([1, -pole], [1, -zero], prefix_sums)
        return float(np.log(candidate.sensitivity(rounds) * np.linalg.norm(prefix_sums)))

    memories = np.geomspace(2, max(4, 2 * cohorts.separation), buffers)
    start = np.concatenate([np.log(memories - 1), -np.log(2 * memories) / 2 - 1])
    best = matrix(optimize.minimize(loss, start, method="L-BFGS-B", bounds=[(-12, 12)] * 2 * buffers).x)
    decays = tuple(round(float(decay), 7) for decay in best.decays)
    return decays, tuple(int(1e7 * scale) / 1e7 for scale in best.scales)  # rounded down, so their sum stays within 1
