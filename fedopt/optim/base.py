"""The contract of an optimizer."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal, Self

import torch
from pydantic import Field, NonNegativeFloat
from torch import Tensor

from fedopt.aggregators.base import ParallelMap
from fedopt.core.layout import Layout, Slot
from fedopt.core.messages import Tensors
from fedopt.core.parts import Part

Decay = Annotated[float, Field(ge=0, lt=1)]
Side = Literal["client", "server"]


@dataclass(frozen=True, slots=True)
class Step:
    """What an optimizer may know about the step it takes."""

    number: int  # from 1
    lr: float  # the optimizer's rate after any schedule
    layout: Layout
    loss: Tensor  # [rows], at the current parameters
    gradient_at: Callable[[Tensor], Tensor] | None = None  # on clients: the same batch at other parameters
    unused: tuple[Slot, ...] = ()  # parameters that the batch did not reach; their gradient is zero
    parallel_map: ParallelMap = map  # on the server, `map` over the cores that wait for its step


class Optimizer(Part, kind="optimizer", default="sgd"):
    """Works in place on contiguous `[rows, P]`. Rows are separate models; the server is one row."""

    lr: NonNegativeFloat = 0.05

    server_lr: ClassVar[float | None] = None  # the default rate on the server, where that differs
    elementwise: ClassVar[bool] = False  # no column affects another, and all state is `[rows, P]`
    self_tuning: ClassVar[bool] = False  # it finds its own rates, so `lr` is not the rate it uses
    schedulable: ClassVar[bool] = True  # False where `lr` is only a first guess
    only_on: ClassVar[Side | None] = None
    needs_loss: ClassVar[bool] = False  # it reads `Step.loss`
    needs_everyone: ClassVar[bool] = False  # on the server, it compares one round's gradient with the last
    shortcuts: ClassVar = {"step": ("plain", "along_gradient", "elementwise"), "init": ("elementwise",)}

    def init(self, x: Tensor, layout: Layout) -> Tensors:
        """Fresh state. Every tensor has the rows as its first axis."""
        return {}

    def step(self, x: Tensor, gradient: Tensor, state: Tensors, step: Step) -> None:
        """Update `x` and the tensors of `state` in place. `gradient` may be overwritten."""
        raise NotImplementedError

    def solution(self, x: Tensor, state: Tensors) -> Tensor:
        """The server's model for evaluation, where `x` is only the place to take the next gradient."""
        return x

    def check_model(self, layout: Layout) -> None:
        """Raise ValueError if it cannot train these parameters."""

    @property
    def plain(self) -> bool:
        """Whether a step is exactly `x -= lr * gradient`, which the backward pass can take by itself."""
        return False

    @property
    def along_gradient(self) -> bool:
        """Whether a step is `x -= rate(...) * gradient`, so that the gradient need not be stored either."""
        return self.plain

    def rate(self, norm: Tensor, state: Tensors, step: Step) -> Tensor:
        """Each row's rate from its gradient's norm, both `[rows, 1]`. It may update `state`."""
        return torch.full_like(norm, step.lr)

    @property
    def needs_gradients(self) -> bool:
        """Whether the server must get the gradient of the loss itself, and not a change of weights."""
        return self.needs_loss

    def on_server(self) -> Self:
        if self.server_lr is None or "lr" in self.model_fields_set:
            return self
        return self.model_copy(update={"lr": self.server_lr})

    @classmethod
    def expand(cls, given: object) -> object:
        from fedopt.optim.borrowed import expand_torch_name

        return expand_torch_name(given, cls.registered())


def matrices(flat: Tensor, layout: Layout) -> Iterator[Tensor]:
    """Views of `[rows, P]` as `[rows, out, rest]`, one for each tensor with two or more axes."""
    for slot in layout.parameters:
        if len(slot.shape) >= 2 and slot.stop > slot.start:
            yield slot.view(flat).flatten(2)


def norms(tensor: Tensor) -> Tensor:
    """Each row's L2 norm, shaped to broadcast, and kept just above zero so that it can divide."""
    lengths = torch.linalg.vector_norm(tensor, dim=tuple(range(1, tensor.ndim)), keepdim=True)
    return divisible(lengths, tensor[0].numel())


def divisible(lengths: Tensor, count: int) -> Tensor:
    """Squares below the smallest float are lost, so a smaller norm of `count` numbers would say nothing."""
    return lengths.clamp_(min=(count * torch.finfo(lengths.dtype).tiny) ** 0.5)


def dots(a: Tensor, b: Tensor) -> Tensor:
    """Each row's inner product, as `[rows, 1]`."""
    return torch.linalg.vecdot(a, b).unsqueeze(1)
