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
        return torch.tensor(self, dtype=torch.float64)

    @classmethod
    def of(cls, broadcast: Tensors) -> SumTerms | None:
        """Raises ValueError if they are malformed."""
        if (tensor := broadcast.get(SUM_TERMS)) is None:
            return None
        if tensor.shape != (3,) or not all(0 < value < math.inf for value in tensor.tolist()):
            raise ValueError("the terms of the sum are malformed")
        return cls(*tensor.tolist())
