"""Where the sampling and the noise come from: the seed in an experiment, the operating system otherwise."""

import math
import os
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from fedopt.core import seeds
from fedopt.privacy.terms import PrivacyTerms

NOISE_AT_ONCE = 1 << 15
_ZEROS = bytes(8 * NOISE_AT_ONCE)


class Randomness(Protocol):
    def tickets(self, round: int, population: int) -> np.ndarray:
        """For each client, an independent and uniform whole number below `population`."""

    def add_noise(self, round: int, purpose: str, vector: Tensor, deviation: float) -> None:
        """Add Gaussian noise in place."""

    def words(self, round: int, purpose: str, count: int) -> np.ndarray:
        """Independent and uniform uint64."""


class Seeded:
    def __init__(self, seed: int) -> None:
        self._seed = seed

    def tickets(self, round: int, population: int) -> np.ndarray:
        return seeds.generator(self._seed, "private cohort", round).integers(population, size=population)

    def add_noise(self, round: int, purpose: str, vector: Tensor, deviation: float) -> None:
        rng = torch.Generator().manual_seed(seeds.derive(self._seed, f"noise on {purpose}", round))
        noise = torch.randn(vector.shape, generator=rng, dtype=vector.dtype)
        vector.add_(noise.to(vector.device), alpha=deviation)

    def words(self, round: int, purpose: str, count: int) -> np.ndarray:
        return np.asarray(seeds.generator(self._seed, purpose, round).bit_generator.random_raw(count))


class Secret:
    """Every draw starts afresh from the system's cryptographic generator, so there is no state to steal."""

    def tickets(self, round: int, population: int) -> np.ndarray:
        return self.words(round, "", population) % np.uint64(population)

    def add_noise(self, round: int, purpose: str, vector: Tensor, deviation: float) -> None:
        from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

        # The system's own bytes would take longer than a small model's training step.
        stream = Cipher(algorithms.AES(os.urandom(32)), modes.CTR(bytes(16))).encryptor()
        words = np.empty(min(NOISE_AT_ONCE, len(vector) + 1) + 2, np.uint64)
        on_host = vector.cpu()
        for part in np.split(on_host.numpy(), range(NOISE_AT_ONCE, len(vector), NOISE_AT_ONCE)):
            count = len(part) + len(part) % 2
            stream.update_into(memoryview(_ZEROS)[: 8 * count], words.view(np.uint8).data)
            # Added in float64 and then rounded, which in float32 leaves no gaps between possible results.
            np.add(_normal(words[:count], deviation)[: len(part)], part, out=part)
        vector.copy_(on_host)

    def words(self, round: int, purpose: str, count: int) -> np.ndarray:
        return np.frombuffer(bytearray(os.urandom(8 * count)), np.uint64)


def randomness_for(privacy: PrivacyTerms, seed: int) -> Randomness:
    return Secret() if privacy.secret else Seeded(seed)


def poisson_sample(randomness: Randomness, round: int, purpose: str, total: int, rate: float) -> np.ndarray:
    """The numbers below `total` that are drawn, each by itself at `rate`. It draws the gaps between them."""
    if rate == 1:
        return np.arange(total)
    parts: list[np.ndarray] = []
    last = -1.0
    while last < total:
        count = int(total * rate + 4 * math.sqrt(total * rate)) + 8
        uniform = _uniform(randomness.words(round, f"{purpose}, part {len(parts)}", count))
        parts.append(last + np.cumsum(np.floor(np.log(uniform) / math.log1p(-rate)) + 1))
        last = parts[-1][-1]
    drawn = np.concatenate(parts)
    return np.asarray(drawn[drawn < total].astype(np.int64))


def _uniform(words: np.ndarray) -> np.ndarray:
    """In (0, 1), in the memory of `words`: their low 52 bits are the fraction of a number in [1, 2)."""
    words &= np.uint64((1 << 52) - 1)
    words |= np.float64(1).view(np.uint64)
    numbers = words.view(np.float64)
    numbers -= 1 - 2.0**-53
    return numbers


def _normal(words: np.ndarray, deviation: float) -> np.ndarray:
    """Box and Muller's transform, in the memory of an even number of `words`.

    The sine and cosine come from the tangent of half the angle, which takes a third of their time.
    """
    numbers = _uniform(words)
    first, second = numbers.reshape(2, -1)
    radius = np.sqrt(np.log(first) * (-2 * deviation**2))
    tangent = np.tan(math.pi * second)
    scaled = 2 * radius / (1 + tangent * tangent)
    np.subtract(scaled, radius, out=first)
    np.multiply(scaled, tangent, out=second)
    return numbers
