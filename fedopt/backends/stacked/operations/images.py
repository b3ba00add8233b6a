"""How a stack's images lie in memory.

The clients are beside the channels, and both innermost: a stack of convolutions is then one grouped
convolution, and pooling and normalisation fill their vector registers.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from torch import Tensor

from fedopt.backends.stacked.reorder import contiguous


def channels_last(ndim: int) -> tuple[int, ...]:
    return 0, *range(2, ndim), 1


def merge_channels(x: Tensor) -> Tensor:
    """`[clients, batch, channels, ...]` as `[batch, clients * channels, ...]`, channels last."""
    if x.ndim < 5:
        return x.transpose(0, 1).flatten(1, 2).contiguous()
    clients, batch, channels, *sides = x.shape
    dense, merged = contiguous(x.permute(1, *range(3, x.ndim), 0, 2)), clients * channels
    # Spelled out, because torch reads the layout from the strides, also those of axes of one.
    outermost, *strides = (merged * math.prod(sides[axis:]) for axis in range(len(sides) + 1))
    return dense.as_strided((batch, merged, *sides), (outermost, 1, *strides))


def split_channels(x: Tensor, clients: int) -> Tensor:
    batch, merged, *sides = x.shape
    return x.view(batch, clients, merged // clients, *sides).transpose(0, 1)


def per_axis(size: int | Sequence[int], axes: int = 2) -> list[int]:
    sizes = [size] if isinstance(size, int) else list(size)
    return sizes * axes if len(sizes) == 1 else sizes
