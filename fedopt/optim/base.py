"""The contract of an optimizer."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Self

from pydantic import NonNegativeFloat
from torch import Tensor

from fedopt.layout import Layout
from fedopt.messages import Tensors
from fedopt.parts import Part


@dataclass(frozen=True, slots=True)
class Step:
    """What an optimizer may know about the step it takes."""

    number: int  # from 1
    lr: float  # the optimizer's rate after any schedule
    layout: Layout
    loss: Tensor  # [rows], at the current parameters
    gradient_at: Callable[[Tensor], Tensor] | None = None  # on clients: the same batch at other parameters


class Optimizer(Part, kind="optimizer", default="sgd"):
    """Works in place on contiguous `[rows, P]`. Rows are separate models; the server is one row."""

    lr: NonNegativeFloat = 0.05

    server_lr: ClassVar[float | None] = None  # the default rate on the server, where that differs
    elementwise: ClassVar[bool] = False  # no column affects another, and all state is `[rows, P]`

    def init(self, x: Tensor, layout: Layout) -> Tensors:
        """Fresh state. Every tensor has the rows as its first axis."""
        return {}

    def step(self, x: Tensor, gradient: Tensor, state: Tensors, step: Step) -> None:
        """Update `x` and the tensors of `state` in place. `gradient` may be overwritten."""
        raise NotImplementedError

    @property
    def plain(self) -> bool:
        """Whether a step is exactly `x -= lr * gradient`, which the backward pass can take by itself."""
        return False

    def on_server(self) -> Self:
        if self.server_lr is None or "lr" in self.model_fields_set:
            return self
        return self.model_copy(update={"lr": self.server_lr})
