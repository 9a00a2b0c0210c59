from abc import abstractmethod
from typing import Self

from torch import nn

from covey.core import Architecture
from covey.core.part import Count
from covey.errors import SettingsError


class Sized(Architecture):
    input_shape: tuple[Count, ...] | None = None
    outputs: Count | None = None

    @property
    def is_sized(self) -> bool:
        return self.input_shape is not None and self.outputs is not None

    def sized(self, shape: tuple[int, ...], outputs: int) -> Self:
        return self.replace(input_shape=self.input_shape or shape, outputs=self.outputs or outputs)

    def __call__(self) -> nn.Module:
        if self.input_shape is None or self.outputs is None:
            raise SettingsError(f"Outside an experiment, {type(self).__name__} needs input_shape and outputs.")
        return self._module(self.input_shape, self.outputs)

    @abstractmethod
    def _module(self, shape: tuple[int, ...], outputs: int) -> nn.Module: ...


def image_shape(model: Architecture, shape: tuple[int, ...], least: int) -> tuple[int, ...]:
    if len(shape) != 3 or min(shape[1:]) < least:
        raise SettingsError(
            f"{type(model).__name__} takes images of shape (channels, height, width), {least}x{least} or larger, "
            f"but the examples are {shape}. Reshape them, or use MLP."
        )
    return shape
