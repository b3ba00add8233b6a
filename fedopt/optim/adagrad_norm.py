"""A step whose length does not depend on the scale of the loss or the data."""

import math
from typing import ClassVar

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

from fedopt.core.layout import Layout
from fedopt.core.messages import Tensors
from fedopt.optim.base import Optimizer, Step, divisible, norms

CATCH_UP = 0.03  # while the loss is far above what a step would remove, go this share of Polyak's way,
GROWTH = 0.05  # but no further than this share of the parameters' norm
LARGEST_SLOPE = 3  # a gradient is clipped at this many times the typical norm


class AdaGradNorm(Optimizer, name="adagrad-norm"):
    """SGD whose first step moves each unit by about `lr`, kept within reach of Polyak's step.

    rate = lr sqrt(units / sum of norm(g)^2 so far) (Ward et al. 2019), where `units` counts the rows of all
    weight matrices. With p = |loss| / norm(g)^2, it is at most `polyak` p, which is safe for features on a
    large scale, and at least min(0.03 p, 0.05 norm(x) / norm(g)), which reaches targets on a large scale.
    It never exceeds `max_rate`. A schedule scales the result.
    """

    lr: PositiveFloat = 0.06
    polyak: PositiveFloat = 2
    max_rate: NonNegativeFloat = 5

    self_tuning: ClassVar[bool] = True
    needs_loss: ClassVar[bool] = True

    def init(self, x: Tensor, layout: Layout) -> Tensors:
        return {"squares": x.new_zeros(len(x), 1), "growth": GROWTH * norms(x).clamp_(min=1)}

    def step(self, x: Tensor, gradient: Tensor, state: Tensors, step: Step) -> None:
        x.addcmul_(gradient, self.rate(norms(gradient), state, step), value=-1)

    @property
    def along_gradient(self) -> bool:
        return True

    def plan(self, state: Tensors, typical: Tensor, steps: int, layout: Layout) -> None:
        """Size the coming steps by a `typical` norm(g) and |loss|, in place of each step's own."""
        slope, loss = typical
        so_far = torch.arange(1, steps + 1, dtype=typical.dtype, device=typical.device).sqrt_().mul_(slope)
        rates = self._rate(so_far.expand(len(state["growth"]), -1), slope, loss, state["growth"], layout)
        state["steepest"] = (LARGEST_SLOPE * slope).expand(len(rates), 1)
        state["longest"] = rates.mul_(state["steepest"])  # each step's length for a gradient that is clipped

    def rate(self, norm: Tensor, state: Tensors, step: Step) -> Tensor:
        own = divisible(norm, step.layout.size)
        squares = state["squares"].addcmul_(own, own)
        if "longest" in state:
            rate = state["longest"].narrow(1, step.number - 1, 1) / torch.maximum(own, state["steepest"])
        else:
            rate = self._rate(squares.sqrt(), own, step.loss.abs().unsqueeze(1), state["growth"], step.layout)
        return rate if step.lr == self.lr else rate.mul_(step.lr / self.lr)

    def _rate(self, so_far: Tensor, slope: Tensor, loss: Tensor, growth: Tensor, layout: Layout) -> Tensor:
        units = sum(slot.shape[0] for slot in layout.parameters if len(slot.shape) > 1)
        distance = loss / slope  # to where the loss would be zero
        least, most = torch.minimum(CATCH_UP * distance, growth) / slope, self.polyak * distance / slope
        return (self.lr * math.sqrt(max(1, units)) / so_far).clamp_(least, most).clamp_(max=self.max_rate)
