from collections.abc import Callable
from typing import Any, ClassVar

import torch.nn.functional as F
from torch import Tensor, nn

from covey.data import FederatedData
from covey.tasks.images import channels_first, colour_images
from covey.tasks.layers import like_keras
from covey.tasks.task import Task


class CelebA(Task):
    """Whether a face has an attribute, from 84x84 pixels of 0 to 255 (Caldas et al., LEAF, 2018).

    Four times a 3x3 convolution to 32 channels, BatchNorm, 2x2 max-pooling and ReLU, then a dense layer: 31,202
    parameters. BatchNorm goes by the batch even in evaluation.
    """

    kind: ClassVar[str] = "celeba"
    dataset: ClassVar[str] = "celeba"
    attribute: str = "smiling"

    def prepare(self, data: FederatedData, *, training: bool) -> FederatedData:
        return data.select(self.columns(data, ["image", self.attribute])).map(self._example)

    def _example(self, batch: dict[str, Any]) -> tuple[Tensor, Tensor]:
        images = channels_first(colour_images(batch["image"], least=1))
        if images.shape[2:] != (84, 84):
            images = F.interpolate(images, (84, 84), mode="bilinear", antialias=True)
        return images, (batch[self.attribute] > 0).long()

    @property
    def model(self) -> Callable[[], nn.Module]:
        return leaf_cnn


def leaf_cnn() -> nn.Module:
    layers: list[nn.Module] = []
    for channels in (3, 32, 32, 32):
        layers += [nn.Conv2d(channels, 32, 3, padding=1), nn.BatchNorm2d(32, eps=1e-3, track_running_stats=False)]
        layers += [nn.MaxPool2d(2, ceil_mode=True), nn.ReLU()]
    return like_keras(nn.Sequential(*layers, nn.Flatten(), nn.Linear(32 * 6 * 6, 2)))
