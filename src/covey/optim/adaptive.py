"""The adaptive server optimisers of Reddi et al., Adaptive Federated Optimization, 2021, with its defaults."""

import math
from abc import abstractmethod
from typing import ClassVar

import torch
from torch import Tensor

from covey.core import ServerContext, ServerOptimizer, State
from covey.core.part import Fraction, NonNegative, Positive
from covey.core.rate import Rate


class _Adaptive(ServerOptimizer):
    lr: Rate
    beta1: Fraction = 0.9
    tau: Positive = 1e-3
    initial_accumulator: NonNegative | None = None
    """Where v starts. By default at tau^2."""

    @abstractmethod
    def _accumulated(self, v: Tensor, squares: Tensor) -> Tensor:
        """Returns the next v. It may overwrite `squares`."""

    def _correction(self, steps: Tensor) -> float:
        return 1.0

    def init(self, parameters: Tensor) -> State:
        start = self.tau**2 if self.initial_accumulator is None else self.initial_accumulator
        return {"m": torch.zeros_like(parameters), "v": torch.full_like(parameters, start), "steps": torch.tensor(0)}

    def step(self, gradient: Tensor, state: State, context: ServerContext) -> tuple[Tensor, State]:
        m, v = state["m"].lerp(gradient, 1 - self.beta1), self._accumulated(state["v"], gradient.square())
        steps = state["steps"] + 1  # not the round, which a skipped one advances too
        rate = self.rate(context.round) * self._correction(steps)
        return context.parameters.addcdiv(m, v.sqrt().add_(self.tau), value=-rate), {"m": m, "v": v, "steps": steps}


class Adagrad(_Adaptive):
    """FedAdagrad: m <- beta1 * m + (1 - beta1) * g; v <- v + g^2; x <- x - lr * m / (sqrt(v) + tau).

    Reddi et al., Adaptive Federated Optimization, 2021.
    """

    kind: ClassVar[str] = "adagrad"
    beta1: Fraction = 0.0

    def _accumulated(self, v: Tensor, squares: Tensor) -> Tensor:
        return squares.add_(v)


class Adam(_Adaptive):
    """FedAdam: as `Adagrad`, with v <- beta2 * v + (1 - beta2) * g^2 (Reddi et al., 2021).

    `bias_correction` multiplies step t by sqrt(1 - beta2^t) / (1 - beta1^t), and leaves tau as it is.
    """

    kind: ClassVar[str] = "adam"
    beta2: Fraction = 0.99
    bias_correction: bool = False

    def _accumulated(self, v: Tensor, squares: Tensor) -> Tensor:
        return v.lerp(squares, 1 - self.beta2)

    def _correction(self, steps: Tensor) -> float:
        if not self.bias_correction:  # reading the count would wait for the device
            return 1.0
        return math.sqrt(1 - self.beta2 ** int(steps)) / (1 - self.beta1 ** int(steps))


class Yogi(Adam):
    """FedYogi: as `Adam`, with v <- v - (1 - beta2) * g^2 * sign(v - g^2) (Reddi et al., 2021)."""

    kind: ClassVar[str] = "yogi"

    def _accumulated(self, v: Tensor, squares: Tensor) -> Tensor:
        return v.addcmul(squares, (v - squares).sign_(), value=self.beta2 - 1)
