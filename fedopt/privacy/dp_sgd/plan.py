"""What a private task tells a site, in its broadcast."""

from __future__ import annotations

from typing import Annotated, Self

import torch
from pydantic import Field, PositiveFloat, ValidationError

from fedopt.core.messages import Tensors
from fedopt.core.parts import Settings

PLAN = "privacy plan"
LOG_EXACT = "log exact figures"  # a deployed site adds it, since its log stays with it
MOST_STEPS = 10**6  # in one round


class Plan(Settings):
    """Each of `steps` times: draw every unit at `rate`, add up what they give, and add Gaussian noise."""

    noise: Annotated[float, Field(ge=1e-9, le=1e9)]  # its deviation, over the most that one unit gives
    rate: Annotated[float, Field(ge=1e-12, le=1)] = 1
    steps: Annotated[int, Field(ge=1, le=MOST_STEPS)] = 1
    scale: PositiveFloat = 1  # from such a sum of gradients to what the optimizer gets

    def broadcast(self) -> Tensors:
        """As the bits of float64, which not every device has."""
        return {PLAN: torch.tensor([value for _, value in self], dtype=torch.float64).view(torch.int64)}

    @classmethod
    def of(cls, broadcast: Tensors) -> Self:
        """Raises ValueError if it is missing or malformed."""
        tensor = broadcast.get(PLAN)
        if tensor is None or (tensor.shape, tensor.dtype) != ((len(cls.model_fields),), torch.int64):
            raise ValueError("the task has no plan for its noise")
        try:
            return cls(**dict(zip(cls.model_fields, tensor.cpu().view(torch.float64).tolist(), strict=True)))
        except ValidationError:
            raise ValueError("the task's plan for its noise is malformed") from None
