"""A few examples of each split, by which another machine finds out whether it sees the server's data."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from covey.core import ClientId, Key
from covey.core.randomness import forked_globals
from covey.core.tree import checksum
from covey.core.types import Split
from covey.data import FederatedData
from covey.data.examples import Rows
from covey.engine.blame import blamed_on
from covey.errors import ClientError, DataError

_KEY = Key(0).fold("fingerprint")
_CLIENTS = 16


@dataclass(frozen=True, slots=True)
class Witness:
    client: ClientId
    rows: Rows
    checksum: str


def witnesses(data: FederatedData) -> list[Witness]:
    """Reading all of the data would cost as much as many rounds. A client that cannot be read is left for its round."""
    rng, found = _KEY.rng(), []
    with forked_globals(_KEY):
        for position in rng.choice(np.flatnonzero(data.sizes), _CLIENTS).tolist():
            client = data.client_ids[position]
            rows = rng.integers(data.size(client), size=2)
            try:
                found.append(Witness(client, rows, _checksum(data, client, rows)))
            except (ClientError, DataError):
                continue
    return found


def differing(splits: Mapping[Split, FederatedData], expected: Mapping[Split, list[Witness]]) -> list[Split]:
    """The splits that read otherwise here. Raises `DataError` if one cannot be read at all."""
    found = []
    for split, own in expected.items():
        try:
            with forked_globals(_KEY):
                if any(_checksum(splits[split], one.client, one.rows) != one.checksum for one in own):
                    found.append(split)
        except (ClientError, DataError) as error:
            raise DataError(
                f"The {split} data is out of reach. {error}\nFiles are not sent to other machines: put them, and "
                "COVEY_CACHE for those that are imported, at the same path on each, as a shared file system does."
            ) from None
    return found


def _checksum(data: FederatedData, client: ClientId, rows: Rows) -> str:
    with blamed_on(client, "Reading"):
        return checksum([client, data.read(client, rows, _KEY)])
