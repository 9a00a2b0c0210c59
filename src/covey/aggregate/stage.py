"""A step of a robust rule: how many updates it needs, and how many faults it bears."""

import logging
from abc import abstractmethod
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from covey.core import Key, Matrix, Part
from covey.core.matrix import Floats
from covey.core.part import describe
from covey.core.tree import outline
from covey.core.update import is_finite
from covey.errors import DataError, SettingsError, listed

logger = logging.getLogger("covey")


class Stage(Part):
    tolerance: ClassVar[str] = "f"
    """The setting, if it has it, that says how many updates may be faulty."""
    pairwise: ClassVar[bool] = False
    """Whether it holds a number for each pair of updates."""

    @property
    def least(self) -> int:
        """The fewest updates that it can work on. With a setting `f`, the honest ones must be a majority."""
        return 2 * getattr(self, self.tolerance, 0) + 1

    def shortfall(self, updates: int) -> str | None:
        if updates >= self.least:
            return None
        settings = describe(self, defaults=False).items()
        shown = ", ".join(f"{name}={value}" for name, value in settings if name != "kind" and type(value) is int)
        return f"{type(self).__name__}({shown}) needs at least {self.least} updates, and has {updates}"

    def after_screening(self, screened: int) -> Self:
        """With that many of the faulty updates gone already."""
        faults = getattr(self, self.tolerance, 0)
        return self.model_copy(update={self.tolerance: max(0, faults - screened)}) if faults else self


class Preaggregator(Stage):
    """Goes `before` a rule, and hands it linear combinations of the updates in their place."""

    @abstractmethod
    def mixing(self, updates: Matrix, key: Key) -> Floats:
        """The factors, none negative: one row for each new update, and one column for each old one."""

    def outputs(self, updates: int) -> int:
        return updates

    def __call__(self, matrix: Any, *, seed: int = 0) -> Tensor:
        """The new updates for a plain (n, d) tensor. Rows that screening rejects are dropped, and count against f."""
        values, screened, dtype = plain_matrix(matrix)
        stage, updates = self.after_screening(screened), Matrix(values)
        if why := stage.shortfall(len(values)):
            raise SettingsError(f"{why}.")
        return updates.mixed(stage.mixing(updates, Key(seed).fold("before", 0))).dense().to(dtype)


def plain_matrix(matrix: Any) -> tuple[Tensor, int, torch.dtype]:
    """The rows that pass screening, in float32 or float64; how many did not; and the type for a result."""
    try:
        is_list = isinstance(matrix, list | tuple)
        given = torch.stack([torch.as_tensor(row) for row in matrix]) if is_list else torch.as_tensor(matrix)
    except (RuntimeError, TypeError, ValueError) as error:
        raise DataError(f"A rule takes an (n, d) tensor, or a list of equally long vectors: {error}") from None
    if given.ndim != 2 or not given.numel() or given.is_complex():
        raise DataError(f"A rule takes a real (n, d) tensor with one update in each row, but got {outline(given)}.")
    values = given.detach().to(torch.promote_types(given.dtype, torch.float32))
    sound = list(map(is_finite, values))
    if not any(sound):
        raise DataError("No row is finite and within a norm of 1.8e19, so there is nothing to aggregate.")
    if faulty := [at for at, is_sound in enumerate(sound) if not is_sound]:
        logger.warning("Dropped %s, whose values are not finite or beyond a norm of 1.8e19.", listed("row", faulty))
    dtype = given.dtype if given.is_floating_point() else values.dtype
    return values[sound] if faulty else values, len(faulty), dtype
