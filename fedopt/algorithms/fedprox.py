"""Local training that is pulled back towards the server's model."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from pydantic import NonNegativeFloat

from fedopt.algorithms.base import Algorithm
from fedopt.core.messages import Tensors

if TYPE_CHECKING:
    from fedopt.training.work import LocalWork


class FedProx(Algorithm, name="fedprox"):
    """FedAvg with g += mu (y - x) on clients, x being the server's model (Li et al. 2020)."""

    mu: NonNegativeFloat = 0.01

    sums: ClassVar[bool] = True

    def client_update(self, work: LocalWork) -> Tensors:
        work.run_steps(pull=self.mu)
        return {"delta": work.delta()}
