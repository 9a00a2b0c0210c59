"""Shamir's secret sharing of 32 bytes (Shamir, How to Share a Secret, 1979)."""

import math
from collections.abc import Iterable, Mapping, Sequence

PRIME = 2**256 + 297
"""The least prime that is above every secret."""
SHARE_BYTES = 33


def split(secret: bytes, coefficients: Sequence[int], holders: Iterable[int]) -> dict[int, bytes]:
    """Returns f(holder + 1) for each holder, where f(0) is the secret and f has these further, random coefficients.

    With k coefficients, any k + 1 shares give the secret, and fewer reveal nothing about it.
    """
    shares = {}
    for holder in holders:
        value = 0
        for coefficient in (*coefficients, int.from_bytes(secret)):
            value = (value * (holder + 1) + coefficient) % PRIME
        shares[holder] = value.to_bytes(SHARE_BYTES)
    return shares


def combine(shares: Mapping[int, bytes]) -> bytes:
    """Returns f(0) by Lagrange's formula. A wrong or missing share gives another secret, so check the result."""
    value = 0
    for holder, share in shares.items():
        others = [other for other in shares if other != holder]
        numerator, denominator = math.prod(other + 1 for other in others), math.prod(other - holder for other in others)
        value += int.from_bytes(share) * numerator * pow(denominator, -1, PRIME)
    return (value % PRIME % 2**256).to_bytes(32)
