"""The messages between sites and the aggregator. docs/protocol.md specifies them."""

import math
import platform
import sys
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, TypeAlias

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from torch import Tensor

from covey.core.metrics import MetricSums
from covey.core.part import Natural, NonNegative, Positive
from covey.core.types import Split
from covey.deploy.wire import MalformedMessage
from covey.engine.worker import Broadcast
from covey.runs.files import flattened

VERSION = 2
ROOT = f"/v{VERSION}"
SESSION = "Covey-Session"
"""The header for the session id from `join`. A restarted aggregator has new ids, so each site joins again."""
JSON_BYTES = 2**20
HEARTBEAT_SECONDS = 1

Kind: TypeAlias = Literal["update", Split]
"""Training, or the evaluation of a split."""
Flaw: TypeAlias = Literal[
    "values not finite",
    "weight not positive and finite",
    "no examples",
    "failed",
    "its masks are used up",
    "its data changed within the round",
    "it has released another update for this round",
]
Phase: TypeAlias = Literal["keys", "shares", "input", "confirm", "unmask"]
"""The steps of a secure sum."""
_Hex = Annotated[str, Field(pattern=r"^([0-9a-f]{2})+$", max_length=8192)]
_Bytes32 = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
_Token = Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]
_Word = Annotated[str, Field(pattern=r"^[\w.+-]{1,60}$")]
Versions: TypeAlias = Annotated[dict[_Word, _Word], Field(max_length=16)]


def library_versions() -> dict[str, str]:
    """Returns the versions of Python and of the loaded libraries that decide what a model computes."""
    loaded = (name for name in ("covey", "torch", "numpy", "transformers", "peft") if name in sys.modules)
    return {"python": platform.python_version(), **{name: str(sys.modules[name].__version__) for name in loaded}}


def other_versions(site: Mapping[str, str], aggregator: Mapping[str, str]) -> str:
    """Lists the libraries whose versions differ, and is empty if none does."""
    names = (name for name in site if aggregator.get(name, site[name]) != site[name])
    return ", ".join(f"{name} {site[name]} (the aggregator has {aggregator[name]})" for name in names)


class JsonMessage(BaseModel):
    """Unknown keys are ignored, so that a later release can add some."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    @classmethod
    def parse(cls, content: Any) -> Self:
        try:
            return cls.model_validate_json(content) if isinstance(content, bytes) else cls.model_validate(content)
        except ValidationError as error:
            [problem, *_] = error.errors()
            raise MalformedMessage(f"{'.'.join(map(str, problem['loc']))[:80]!r}: {problem['msg']}") from None


class JoinRequest(JsonMessage):
    terms: dict[str, Any]
    sizes: dict[Split, Annotated[Natural, Field(lt=2**40)]]
    versions: Versions = {}
    is_retry: bool = False
    """Whether this process has joined before. Such a request does not undo the site's leaving."""


class JoinReply(JsonMessage):
    run: _Token
    session: _Token
    versions: Versions = {}


class LeaveRequest(JsonMessage):
    site: str | None = None
    """The aggregator's own certificate may name any site."""


class Advert(JsonMessage):
    """A site's public keys for one secure sum, signed with its certified key."""

    sealing_key: _Bytes32
    masking_key: _Bytes32
    seed_digest: _Bytes32
    """Lets the aggregator check that it has correctly reconstructed the seed of the site's self-mask."""
    certificate: _Hex
    signature: _Hex


class Relayed(JsonMessage):
    """What the aggregator passes on to a site in a secure sum. Sites are named by their positions in the plan."""

    adverts: dict[int, Advert] = {}
    shares: dict[int, _Hex] = {}
    allowance: Natural = 0
    capacity: Annotated[Natural, Field(lt=2**62)] = 0
    survivors: list[int] = []
    signatures: dict[int, _Hex] = {}


class SiteTask(JsonMessage):
    kind: Literal[Kind, "wait", "done"]
    round: Natural = 0
    """The round to train in, or the one whose model is evaluated or final."""
    counted: Natural = 0
    """The last round in which the site's update was accepted and it saved a client state."""
    settled: Natural = 0
    """No restart of the aggregator goes back before the end of this round."""
    rows: list[Natural] | None = None
    """The examples to evaluate on, or None for all."""
    personalized: bool = False
    fine_tunes: bool = False
    rejected: Natural = 0
    """The round in which the site's last update was rejected as an outlier, or 0. The site logs a warning."""
    planned: Annotated[Natural, Field(lt=2**24)] = 0
    """Under per-example privacy with a budget, the rounds that the site is to take part in."""
    phase: Phase | None = None
    relayed: Relayed = Relayed()

    @model_validator(mode="after")
    def _has_one_name(self) -> Self:
        """Rejects a second name for the same work, which would allow a second secure sum with other survivors."""
        if (self.fine_tunes and self.kind == "update") or (self.phase and self.rows is not None):
            raise ValueError("only an evaluation is fine-tuned, and a secure sum takes all rows")
        return self

    @property
    def name(self) -> str:
        return self.work if self.needs_model else f"{self.work}{self.phase}"

    @property
    def work(self) -> str:
        """The name that all phases of one secure sum share."""
        return f"{self.round}-{'tuned' * self.fine_tunes}{self.kind}"

    @property
    def needs_model(self) -> bool:
        return self.phase in (None, "input")

    @property
    def model_round(self) -> int:
        """The round after which the task's model was published."""
        return self.round - (self.kind == "update")


class Result(JsonMessage):
    weight: Annotated[NonNegative, Field(lt=2**48)] = 0.0
    totals: Annotated[
        dict[Annotated[str, Field(max_length=100)], tuple[float | None, Positive]], Field(max_length=256)
    ] = {}
    """Each metric's sum, or None if that is not finite, and its divisor."""
    keeps_state: bool = False
    flaw: Flaw | None = None
    """Why the site sends no tensors."""
    advert: Advert | None = None
    shares: dict[int, _Hex] = {}
    """A secure sum's secret shares, by neighbour: encrypted in the phase `shares`, and revealed in `unmask`."""
    binding: _Bytes32 | None = None
    """The digest of the model and the scale for which its input was masked."""
    signature: _Hex | None = None
    objection: Annotated[str, Field(max_length=500)] | None = None
    """Why the site aborts a secure sum."""

    @staticmethod
    def totals_of(sums: MetricSums) -> dict[str, tuple[float | None, float]]:
        return {name: (total if math.isfinite(total) else None, count) for name, (total, count) in sums.totals.items()}

    @property
    def metrics(self) -> MetricSums:
        totals = {name: (math.nan if total is None else total, count) for name, (total, count) in self.totals.items()}
        return MetricSums(totals)


class Refusal(Exception):
    """An HTTP error response. Its reason is shown to the other side's operator."""

    def __init__(self, status: int, code: str, reason: str) -> None:
        super().__init__(reason)
        self.status, self.code, self.reason = status, code, reason


def model_tensors(broadcast: Broadcast) -> Mapping[str, Tensor]:
    return dict(flattened({**broadcast.weights._asdict(), "parts": broadcast.parts}))


def update_name(round: int) -> str:
    """Returns the name of that round's training task."""
    return SiteTask(kind="update", round=round).name
