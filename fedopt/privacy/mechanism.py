"""The clipped, noisy mean (McMahan et al. 2018), with a fixed or adaptive bound (Andrew et al. 2021)."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fedopt.backends.clipping.gradients import MARGIN, lengths
from fedopt.core.messages import Updates
from fedopt.privacy.randomness import Randomness
from fedopt.privacy.terms import PrivacyTerms

COUNT_SHARE = 0.1  # the part of a round's privacy that adaptive clipping spends on its count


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
        norms = lengths(rows).mul_(1 + MARGIN * torch.finfo(rows.dtype).eps)
        self._sum.addmv_(rows.T, (self._clip / norms).clamp_(max=1))
        self._votes += int((norms <= self._clip).sum()) - len(rows) / 2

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
