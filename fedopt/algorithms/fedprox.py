"""Local training that is pulled back towards the server's model."""

from pydantic import NonNegativeFloat

from fedopt.algorithms.base import Algorithm
from fedopt.training.spec import Upload
from fedopt.training.work import LocalWork


class FedProx(Algorithm, name="fedprox"):
    """FedAvg with g += mu (y - x) on clients, x being the server's model (Li et al. 2020)."""

    mu: NonNegativeFloat = 0.01

    def lazy_update(self, work: LocalWork) -> dict[str, Upload]:
        work.run_steps(pull=self.mu)
        return {"delta": work.delta}
