"""What uploads that share their noise need of the sum that they go into."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fedopt.core.messages import Tensors

SUM_TERMS = "sum terms"  # their name in a task's broadcast


class SumTerms(NamedTuple):
    clients: float  # the fewest in the sum
    bound: float  # on one client's weighted numbers. It is public, and stands in for their real magnitude
    step: float  # the coarsest that they may be rounded to

    def tensor(self) -> Tensor:
        """As the bits of float64 numbers, which not every device has."""
        return torch.tensor(self, dtype=torch.float64).view(torch.int64)

    @classmethod
    def of(cls, broadcast: Tensors) -> SumTerms | None:
        """Raises ValueError if they are malformed."""
        if (tensor := broadcast.get(SUM_TERMS)) is None:
            return None
        fits = tensor.shape == (3,) and tensor.dtype == torch.int64
        values = tensor.cpu().view(torch.float64).tolist() if fits else [0]
        if not all(0 < value < math.inf for value in values):
            raise ValueError("the terms of the sum are malformed")
        return cls(*values)
