"""Shamir's secret sharing of 32 bytes."""

import secrets
from collections.abc import Iterable, Mapping

SECRET_BYTES, SHARE_BYTES = 32, 33
PRIME = 2**256 + 297  # the least above every secret


def split(secret: bytes, holders: Iterable[int], threshold: int) -> dict[int, bytes]:
    """A share for each holder, numbered from 0. Fewer than `threshold` shares tell nothing."""
    coefficients = [*(secrets.randbelow(PRIME) for _ in range(threshold - 1)), int.from_bytes(secret)]
    shares = {}
    for holder in holders:
        value = 0
        for coefficient in coefficients:
            value = value * (holder + 1) + coefficient
        shares[holder] = (value % PRIME).to_bytes(SHARE_BYTES)
    return shares


def join(shares: Mapping[int, bytes]) -> bytes:
    """The secret, by Lagrange's formula at zero. Too few or wrong shares give other bytes."""
    secret = 0
    for holder, share in shares.items():
        numerator = denominator = 1
        for other in shares:
            if other != holder:
                numerator *= other + 1
                denominator *= other - holder
        secret += int.from_bytes(share) * numerator * pow(denominator, -1, PRIME)
    return (secret % PRIME).to_bytes(SHARE_BYTES)[-SECRET_BYTES:]
