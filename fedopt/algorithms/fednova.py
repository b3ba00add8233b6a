"""Averaging that does not favour the clients who take more steps."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

import numpy as np
import torch

from fedopt.algorithms.base import Algorithm, as_asked
from fedopt.core.layout import Layout
from fedopt.core.messages import Field, Tensors
from fedopt.optim.sgd import SGD

if TYPE_CHECKING:
    from fedopt.aggregators.base import Aggregate
    from fedopt.config.schema import Config
    from fedopt.training.work import LocalWork


class FedNova(Algorithm, name="fednova"):
    """Each update is divided by its effective steps a, and their mean times the mean a (Wang et al. 2020)."""

    sums: ClassVar[bool] = True

    def check(self, config: Config) -> None:
        optimizer = config.client.optimizer
        self.require_part("client.optimizer", optimizer, ["sgd"], "only SGD's effective steps are known")
        self.refuse_section(config, "privacy", "the guarantee would not cover the clients' step counts")

    def fields(self, layout: Layout) -> dict[str, Field]:
        return {**super().fields(layout), "steps": Field((1,), layout.dtype)}

    def client_update(self, work: LocalWork) -> Tensors:
        optimizer = work.problem.config.client.optimizer
        assert isinstance(optimizer, SGD)
        work.run_steps()
        steps = torch.from_numpy(effective_steps(work.steps, optimizer))
        column = steps.to(work.task.weights.parameters).unsqueeze(1)
        if work.task.summed:
            delta = work.copies.delta(work.mean_weights / steps)
        else:
            delta = work.delta().div_(column)
        return {"delta": delta, **as_asked(work, {"steps": column})}

    def server_update(self, aggregate: Aggregate, state: Tensors, population: int) -> Tensors:
        return {**aggregate.tensors, "delta": aggregate.tensors["delta"] * aggregate.tensors["steps"]}


def effective_steps(steps: np.ndarray, optimizer: SGD) -> np.ndarray:
    """How far that many steps go along a constant gradient, in units of the rate."""
    r = optimizer.momentum
    lag = r * r if optimizer.nesterov else r
    return np.asarray((steps - lag * (1 - r**steps) / (1 - r)) / (1 - r), dtype=np.float64)
