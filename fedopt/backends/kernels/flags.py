"""Kernel flags: which kernels the current thread may use while it trains."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor


class _KernelFlags(threading.local):
    alone = False  # no other thread of the process computes meanwhile
    bf16 = False  # products and convolutions round their factors to bfloat16
    ragged = False  # clients differ in size, so the shapes of products seldom repeat


flags = _KernelFlags()


@contextmanager
def allowed(alone: bool = False, bf16: bool = False, ragged: bool = False) -> Iterator[None]:
    """Set this thread's `flags` inside the context."""
    before = flags.alone, flags.bf16, flags.ragged
    flags.alone, flags.bf16, flags.ragged = alone, bf16, ragged
    try:
        yield
    finally:
        flags.alone, flags.bf16, flags.ragged = before


def rounded(factor: Tensor) -> Tensor:
    """A factor of a product or convolution, in bfloat16 if `flags.bf16` is set."""
    return factor.to(torch.bfloat16) if flags.bf16 else factor
