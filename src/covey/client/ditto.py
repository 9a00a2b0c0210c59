from typing import Any, ClassVar

from covey.client.proximal import FedProx
from covey.client.sgd import LocalSGD
from covey.core import ClientRule
from covey.core.part import Count, NonNegative
from covey.core.rate import Rate


class Ditto(LocalSGD):
    """`LocalSGD`, and a personal model v for each client: v <- v - lr * (gradient at v + mu * (v - x)).

    Li et al., Ditto: Fair and Robust Federated Learning Through Personalization, 2021, whose lambda is `mu`. x is the
    shared model that the client has just received, and v starts from it in the client's first round. Only the update
    to x is sent, so x trains as under FedAvg. A small `mu` approaches training alone, and a large one the shared model.
    """

    kind: ClassVar[str] = "ditto"
    client_vectors: ClassVar[int] = 1
    mu: NonNegative
    personal_lr: Rate | None = None
    personal_epochs: Count | None = None
    """By default the personal model has the shared one's rate and batches."""

    @property
    def personal(self) -> ClientRule:
        passes: dict[str, Any] = {"epochs": self.personal_epochs, "steps": None} if self.personal_epochs else {}
        return FedProx(**self._of_sgd | passes, mu=self.mu).replace(lr=self.personal_lr or self.lr)

    def centralized(self, cohort: int, mean_size: float) -> tuple[ClientRule, int]:
        return self.alone().centralized(cohort, mean_size)

    def alone(self) -> ClientRule:
        return LocalSGD(**self._of_sgd)

    @property
    def _of_sgd(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.model_fields_set & LocalSGD.model_fields.keys()}
