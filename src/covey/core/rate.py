"""A learning rate that is a number, or depends on the round."""

from abc import abstractmethod
from typing import Annotated, Any

from pydantic import TypeAdapter, ValidationError, WrapValidator

from covey.core.part import Part, Positive


class RateSchedule(Part):
    @abstractmethod
    def __call__(self, round: int) -> float:
        """Returns the learning rate. Rounds count from 1."""


def rate_in(lr: "float | RateSchedule", round: int) -> float:
    return lr(round) if isinstance(lr, RateSchedule) else lr


_NUMBER: TypeAdapter[float] = TypeAdapter(Positive, config={"allow_inf_nan": False})


def _number_or_schedule(value: Any, _: Any) -> Any:
    """Validates a rate. A plain union would report a bad number twice, once as a bad schedule."""
    if callable(value) and not isinstance(value, RateSchedule):
        raise ValueError(
            "should be a number or a schedule, such as covey.schedule.Cosine(...) or, for a formula of your own, "
            "an instance of a subclass of covey.core.RateSchedule"
        )
    try:
        return value if isinstance(value, RateSchedule) else _NUMBER.validate_python(value)
    except ValidationError as error:
        raise ValueError(error.errors()[0]["msg"].removeprefix("Value error, ").removeprefix("Input ")) from None


Rate = Annotated[float | RateSchedule, WrapValidator(_number_or_schedule)]
