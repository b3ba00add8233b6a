"""Local training that is pulled back towards the server's model."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from pydantic import NonNegativeFloat
from torch import Tensor

from fedopt.algorithms.base import Algorithm
from fedopt.messages import Tensors

if TYPE_CHECKING:
    from fedopt.local.work import LocalWork


class FedProx(Algorithm, name="fedprox"):
    """FedAvg with g += mu (y - x) on clients, x being the server's model (Li et al. 2020)."""

    mu: NonNegativeFloat = 0.01

    sums: ClassVar[bool] = True
    vectors: ClassVar[int] = 2

    def client_update(self, work: LocalWork) -> Tensors:
        anchor = self.mu * work.task.weights.parameters

        def pull(own: Tensor, gradient: Tensor) -> None:
            gradient.add_(own, alpha=self.mu).sub_(anchor)

        work.run_steps(pull if self.mu else None)
        return {"delta": work.delta()}
