"""The clipped, noisy mean (McMahan et al. 2018), with a fixed or adaptive bound (Andrew et al. 2021)."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm

from fedopt.core.messages import Updates
from fedopt.privacy.randomness import Randomness
from fedopt.privacy.terms import PrivacyTerms

COUNT_SHARE = 0.1  # the part of a round's privacy that adaptive clipping spends on its count
STRETCH = 1024  # numbers under one running sum of squares
MARGIN = 64  # in units of the last place: rounding must not carry an update past the bound


class Release(NamedTuple):
    """All that a round makes public."""

    delta: Tensor
    next_clip: Tensor  # float64


class ClippedSum:
    """Streams, like the mean. Every client counts the same, whatever it claims."""

    def __init__(self, like: Tensor, clip: float) -> None:
        self._clip = clip
        self._sum = torch.zeros_like(like)
        self._votes = 0.0  # +1/2 from each update within the bound, -1/2 from each other

    def add(self, updates: Updates) -> None:
        rows = updates.tensors["delta"]
        lengths = _lengths(rows).mul_(1 + MARGIN * torch.finfo(rows.dtype).eps)
        self._sum.addmv_(rows.T, (self._clip / lengths).clamp_(max=1))
        self._votes += int((lengths <= self._clip).sum()) - len(rows) / 2

    def release(
        self, privacy: PrivacyTerms, noise_multiplier: float, cohort: int, randomness: Randomness, round: int
    ) -> Release:
        """Divides by the expected `cohort`, since the number who answered is a secret."""
        next_clip = self._clip
        if privacy.clip_quantile is not None:
            # The two noises are sized to cost what `noise_multiplier` alone would.
            count = torch.tensor([self._votes], dtype=torch.float32)
            randomness.add_noise(round, "count", count, noise_multiplier / math.sqrt(COUNT_SHARE) / 2)
            noise_multiplier /= math.sqrt(1 - COUNT_SHARE)
            share_within = min(max(0.5 + float(count) / cohort, 0), 1)
            next_clip *= math.exp(-privacy.clip_rate * (share_within - privacy.clip_quantile))
        randomness.add_noise(round, "sum", self._sum, noise_multiplier * self._clip)
        return Release(self._sum.div_(cohort), torch.tensor(next_clip, dtype=torch.float64))


def _lengths(rows: Tensor) -> Tensor:
    """L2 norms, in stages: one running sum in float32 stops growing, and would let a long update through."""
    while rows.shape[1] > STRETCH:
        full = rows.shape[1] // STRETCH * STRETCH
        stretches = vector_norm(rows[:, :full].unflatten(1, (-1, STRETCH)), dim=2)
        rows = torch.cat([stretches, vector_norm(rows[:, full:], dim=1, keepdim=True)], 1)
    return vector_norm(rows, dim=1)
