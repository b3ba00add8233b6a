"""Where the sampling and the noise come from: the seed in an experiment, the operating system otherwise."""

import os
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from fedopt.core import seeds

NOISE_AT_ONCE = 1 << 18


class Randomness(Protocol):
    def tickets(self, round: int, population: int) -> np.ndarray:
        """For each client, an independent and uniform whole number below `population`."""

    def add_noise(self, round: int, purpose: str, vector: Tensor, deviation: float) -> None:
        """Add Gaussian noise in place."""


class Seeded:
    def __init__(self, seed: int) -> None:
        self._seed = seed

    def tickets(self, round: int, population: int) -> np.ndarray:
        return seeds.generator(self._seed, "private cohort", round).integers(population, size=population)

    def add_noise(self, round: int, purpose: str, vector: Tensor, deviation: float) -> None:
        rng = torch.Generator().manual_seed(seeds.derive(self._seed, f"noise on {purpose}", round))
        noise = torch.randn(vector.shape, generator=rng, dtype=vector.dtype)
        vector.add_(noise.to(vector.device), alpha=deviation)


class Secret:
    """Every draw is fresh from the system's cryptographic generator: there is no state to steal or infer."""

    def tickets(self, round: int, population: int) -> np.ndarray:
        return _words(population) % np.uint64(population)

    def add_noise(self, round: int, purpose: str, vector: Tensor, deviation: float) -> None:
        for part in vector.split(NOISE_AT_ONCE):
            uniform = ((_words(len(part)) >> np.uint64(12)) + 0.5) * 2.0**-52
            noise = torch.special.ndtri(torch.from_numpy(uniform)).mul_(deviation)
            # Added in float64 and then rounded, which in float32 leaves no gaps between possible results.
            part.copy_(noise.add_(part.cpu()))


def _words(count: int) -> np.ndarray:
    return np.frombuffer(os.urandom(8 * count), np.uint64)
