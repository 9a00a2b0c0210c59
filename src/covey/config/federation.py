"""The `[federation]` table. A simulation validates it and otherwise ignores it."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, StrictInt, StrictStr, model_validator

from covey.core import Record
from covey.core.part import Count, OneOrSeveral, Positive


class Federation(Record):
    MOST_SITES: ClassVar[int] = 500

    sites: Annotated[tuple[StrictInt | StrictStr, ...], OneOrSeveral] = ()
    """The clients' ids, in a simulation's order. Each is also the name in that site's certificate."""
    deadline: Positive | None = None
    """The seconds after which a round stops waiting, once it has its quorum. By default it waits for all."""
    quorum: Count | None = None
    """The valid updates that a round needs by then. By default one."""
    outlier_factor: Annotated[float, Field(gt=1, allow_inf_nan=True)] = 100.0
    """Under the mean, an update so many times as long as the other sites' is rejected. `inf` accepts all."""
    statistics: Literal["private", "public"] | None = None
    """Set where `covey stats` has filled in the plan. A private run needs it declared "public"."""

    @model_validator(mode="after")
    def _fits(self) -> Self:
        if len(set(map(str, self.sites))) < len(self.sites) or len(self.sites) > self.MOST_SITES:
            raise ValueError(f"sites should name each site once, and at most {self.MOST_SITES}.")
        if self.quorum and not self.deadline:
            raise ValueError("a quorum needs a deadline, in seconds, at which to stop waiting for the others.")
        if self.sites and (self.quorum or 1) > len(self.sites):
            raise ValueError(f"a quorum of {self.quorum} is more than the {len(self.sites)} sites. Lower it.")
        return self
