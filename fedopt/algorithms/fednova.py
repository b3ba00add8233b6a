"""Averaging that does not favour the clients who take more steps."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedopt.aggregators.base import Aggregate
from fedopt.algorithms.base import Algorithm
from fedopt.core.layout import Layout
from fedopt.core.messages import Field, Tensors
from fedopt.optim.sgd import SGD
from fedopt.training.spec import Upload
from fedopt.training.work import LocalWork


class FedNova(Algorithm, name="fednova"):
    """Each update is divided by its effective steps a, and their mean times the mean a (Wang et al. 2020)."""

    def check(self, config: Any) -> None:
        optimizer = config.client.optimizer
        self.require_part("client.optimizer", optimizer, ["sgd"], "only SGD's effective steps are known")

    def fields(self, layout: Layout) -> dict[str, Field]:
        return {**super().fields(layout), "steps": Field((1,), layout.dtype)}

    def lazy_update(self, work: LocalWork) -> dict[str, Upload]:
        optimizer = work.settings.optimizer
        assert isinstance(optimizer, SGD)
        work.run_steps()
        steps = torch.from_numpy(effective_steps(work.steps, optimizer))
        column = steps.to(work.task.weights.parameters).unsqueeze(1)

        def normalized(weights: Tensor | None) -> Tensor:
            return work.delta().div_(column) if weights is None else work.delta(weights / steps)

        return {"delta": normalized, "steps": column}

    def server_update(self, aggregate: Aggregate, state: Tensors, population: int) -> Tensors:
        return {**aggregate.tensors, "delta": aggregate.tensors["delta"] * aggregate.tensors["steps"]}


def effective_steps(steps: np.ndarray, optimizer: SGD) -> np.ndarray:
    """How far that many steps go along a constant gradient, in units of the rate."""
    r = optimizer.momentum
    lag = r * r if optimizer.nesterov else r
    return np.asarray((steps - lag * (1 - r**steps) / (1 - r)) / (1 - r), dtype=np.float64)
