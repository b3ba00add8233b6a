"""Which kernels a thread may use while it trains."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor


class _Leave(threading.local):
    alone = False  # no other thread of the process computes meanwhile
    bf16 = False  # products and convolutions round their factors to bfloat16
    ragged = False  # clients differ in size, so a product's shape seldom comes again


leave = _Leave()


@contextmanager
def allowed(alone: bool = False, bf16: bool = False, ragged: bool = False) -> Iterator[None]:
    before = leave.alone, leave.bf16, leave.ragged
    leave.alone, leave.bf16, leave.ragged = alone, bf16, ragged
    try:
        yield
    finally:
        leave.alone, leave.bf16, leave.ragged = before


def rounded(factor: Tensor) -> Tensor:
    return factor.to(torch.bfloat16) if leave.bf16 else factor
