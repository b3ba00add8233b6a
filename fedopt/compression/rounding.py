"""Compression by sending every number with fewer bits."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from fedopt.compression.base import Compression, Sender
from fedopt.core import seeds
from fedopt.core.messages import Field, Tensors

BUCKET = 512  # numbers that share a scale
LEVELS = 127  # on either side of zero


class BF16(Compression, name="bf16"):
    """Rounds to the nearest bfloat16: 2 bytes a parameter."""

    def packed(self, delta: Field) -> dict[str, Field]:
        return {"delta_values": Field(delta.shape, torch.bfloat16)}

    def pack(self, rows: Tensor, sender: Sender) -> Tensors:
        return {"delta_values": rows.bfloat16()}

    def unpack(self, packed: Tensors, delta: Field) -> Tensor:
        return packed["delta_values"].to(delta.dtype)


class Int8(Compression, name="int8"):
    """Rounds up or down at random, without bias, to 255 levels scaled per 512 numbers: 1 byte a parameter."""

    def packed(self, delta: Field) -> dict[str, Field]:
        buckets = -(-delta.shape[0] // BUCKET)
        return {
            "delta_levels": Field(delta.shape, torch.int8),
            "delta_scales": Field((buckets,), delta.dtype),
        }

    def pack(self, rows: Tensor, sender: Sender) -> Tensors:
        own_seeds = seeds.client_seeds(sender.seed, "rounding", sender.round, sender.clients)
        levels, scales = torch.empty_like(rows, dtype=torch.int8), []
        # Row by row, which stays in the cache.
        for row, own_levels, seed in zip(rows, levels, own_seeds.tolist(), strict=True):
            buckets = _bucketed(row)
            scale = buckets.abs().amax(1, keepdim=True) / LEVELS
            buckets.div_(scale.clamp(min=torch.finfo(scale.dtype).tiny))
            # 16 random bits a number, read as a uniform draw from (-1/2, 1/2).
            bits = np.random.SFC64(seed).random_raw(buckets.numel() // 4).view(np.int16)
            dither = torch.from_numpy(bits).to(buckets).add_(0.5).view_as(buckets)
            buckets.add_(dither, alpha=2.0**-16).round_().clamp_(-LEVELS, LEVELS)
            own_levels.copy_(buckets.flatten()[: len(row)])
            scales.append(scale[:, 0])
        return {"delta_levels": levels, "delta_scales": torch.stack(scales)}

    def unpack(self, packed: Tensors, delta: Field) -> Tensor:
        rows, scales = packed["delta_levels"].to(delta.dtype), packed["delta_scales"]
        full = delta.shape[0] // BUCKET
        rows[:, : full * BUCKET].unflatten(1, (full, BUCKET)).mul_(scales[:, :full, None])
        rows[:, full * BUCKET :].mul_(scales[:, -1:])
        return rows


def _bucketed(row: Tensor) -> Tensor:
    return F.pad(row, (0, -len(row) % BUCKET)).view(-1, BUCKET)
