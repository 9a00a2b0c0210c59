from typing import ClassVar

from covey.client.sgd import LocalSGD
from covey.core import ClientRule
from covey.core.part import NonNegative


class FedProx(LocalSGD):
    """`LocalSGD` on the loss plus mu / 2 * |x_local - x|^2, so each gradient gains mu * (x_local - x).

    Li et al., Federated Optimization in Heterogeneous Networks, 2020. The term comes after clipping, leaves local
    tensors alone, and is no part of `train_loss`.
    """

    kind: ClassVar[str] = "fedprox"
    mu: NonNegative

    @property
    def _proximal(self) -> float:
        return self.mu

    def centralized(self, cohort: int, mean_size: float) -> tuple[ClientRule, int]:
        rule, examples = super().centralized(cohort, mean_size)
        return rule.replace(mu=0.0), examples

    def alone(self) -> ClientRule:
        return self.replace(mu=0.0)
