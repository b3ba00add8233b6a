"""Keys, and the masks that they expand to."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable

import numpy as np
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from fedopt.secure_aggregation.words import EXACT_BYTES, Words

CHUNK = 1 << 17  # bytes, so that a chunk stays in the cache while every mask is added to it

Mask = tuple[bytes, int]  # a key, and whether its stream is added (1) or subtracted (-1)


def digest(*parts: bytes) -> bytes:
    """Of the parts and where each ends."""
    return hashlib.sha256(b"".join(len(part).to_bytes(8) + part for part in parts)).digest()


def derive(secret: bytes, *context: bytes) -> bytes:
    return HKDF(hashes.SHA256(), 32, None, digest(*context)).derive(secret)


def agree(own: X25519PrivateKey, other: bytes) -> bytes:
    return own.exchange(X25519PublicKey.from_public_bytes(other))


def own_mask(seed: bytes) -> Mask:
    return derive(seed, b"own mask"), 1


def pair_mask(own: X25519PrivateKey, other: bytes, place: int, other_place: int, context: bytes) -> Mask:
    """The two clients of a pair get the same key with opposite signs, if they saw the same `context`."""
    places = (each.to_bytes(8) for each in sorted((place, other_place)))
    return derive(agree(own, other), b"pair mask", context, *places), 1 if place < other_place else -1


def apply(words: Words, masks: Iterable[Mask]) -> None:
    """Add each mask's AES-CTR stream to `words`, in place. A key serves one upload, so the nonce is fixed."""
    streams = [(Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor(), sign) for key, sign in masks]
    for stream, sign in streams:
        words.add_exact(stream.update(bytes(EXACT_BYTES * len(words.exact))), sign)
    zeros, scratch = memoryview(bytes(CHUNK)), np.empty(CHUNK + 16, np.uint8)
    for array in words.arrays.values():
        step = CHUNK // array.itemsize
        for start in range(0, len(array), step):
            chunk = array[start : start + step]
            mask = scratch[: chunk.nbytes].view(array.dtype)
            for stream, sign in streams:
                stream.update_into(zeros[: chunk.nbytes], scratch.data)
                (np.add if sign > 0 else np.subtract)(chunk, mask, out=chunk)
