"""Dropout masks, each client's from its own seed."""

from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from fedopt.backends.kernels.replay import as_one_call

LEVELS = 1 << 16


class Masks(Protocol):
    def fill(self, masks: Tensor, kept: float) -> None:
        """Set each element of dense `[clients, ...]` to 1 / kept with probability `kept`, else to 0."""


class TorchMasks:
    """The very masks that torch's dropout would draw on a CPU."""

    def __init__(self, seeds: np.ndarray, device: torch.device) -> None:
        self._generators = [torch.Generator(device).manual_seed(seed) for seed in seeds.tolist()]

    @as_one_call
    def fill(self, masks: Tensor, kept: float) -> None:
        for mask, generator in zip(masks, self._generators, strict=True):
            mask.bernoulli_(kept, generator=generator)
        masks.div_(kept)


class QuickMasks:
    """Masks from raw random bits, twenty times faster on a CPU. The probability is rounded to 16 bits."""

    def __init__(self, seeds: np.ndarray, device: torch.device) -> None:
        self._generators = [np.random.SFC64(seed) for seed in seeds.tolist()]

    @as_one_call
    def fill(self, masks: Tensor, kept: float) -> None:
        count, levels = masks.stride(0), min(max(1, round(kept * LEVELS)), LEVELS - 1)
        keep = np.empty((len(self._generators), count), bool)
        for own, generator in zip(keep, self._generators, strict=True):
            np.less(generator.random_raw(-(-count // 4)).view(np.uint16)[:count], levels, out=own)
        flat = masks.as_strided(keep.shape, (count, 1))
        flat.copy_(torch.from_numpy(keep.view(np.uint8))).mul_(LEVELS / levels)
