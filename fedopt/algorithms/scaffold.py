"""Control variates against client drift."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

import torch

from fedopt.algorithms.base import Algorithm, as_asked
from fedopt.core.errors import SettingsError
from fedopt.core.layout import Layout
from fedopt.core.messages import Field, Tensors

if TYPE_CHECKING:
    from fedopt.aggregators.base import Aggregate
    from fedopt.backends.problem import Problem
    from fedopt.config.schema import Config
    from fedopt.training.work import LocalWork


class Scaffold(Algorithm, name="scaffold"):
    """SCAFFOLD, option II (Karimireddy et al. 2020): each step also takes y -= lr (c - c_i).

    The correction stays outside any momentum. After K steps c_i += (x - y) / (K lr) - c, and the server adds
    the sum of those changes, divided by the number of all clients, to c.
    """

    sums: ClassVar[bool] = True
    vectors: ClassVar[int] = 5

    def check(self, config: Config) -> None:
        optimizer, aggregator = config.client.optimizer, config.server.aggregator
        self.require_part(
            "server.aggregator",
            aggregator,
            ["mean", "plain-mean"],
            "the server's control variate must stay the mean of the clients'",
        )
        self.refuse_section(config, "privacy", "the guarantee would not cover the control variates")
        if optimizer.self_tuning:
            raise SettingsError(
                f"client.optimizer: scaffold divides by the rate, and {optimizer.name} chooses its own"
            )
        if optimizer.lr == 0:
            raise SettingsError("client.optimizer.lr: scaffold divides by it, so it must be above 0")

    def fields(self, layout: Layout) -> dict[str, Field]:
        control, unit = Field((layout.size,), layout.dtype), Field((1,), layout.dtype)
        return {**super().fields(layout), "control": control, "unit": unit}

    def server_init(self, problem: Problem) -> Tensors:
        return {
            "control": torch.zeros(problem.layout.size, dtype=problem.layout.dtype, device=problem.device)
        }

    def client_update(self, work: LocalWork) -> Tensors:
        shared = work.task.broadcast["control"].to(work.problem.device)
        if "control" not in work.memory:
            work.memory["control"] = shared.new_zeros(len(work.clients), len(shared))
        correction = shared - work.memory["control"]
        work.run_steps(drift=correction)
        delta = work.copies.delta()
        rates = work.rates().cumsum(0)[work.steps - 1].to(delta).unsqueeze(1)  # K lr, whatever the schedule
        change = torch.addcdiv(-shared, delta, rates, out=correction)
        # A client whose schedule has reached zero has learnt nothing about its gradient.
        if not rates.all():
            change.masked_fill_(rates == 0, 0)
        work.memory["control"] += change
        # Every client counts the same in c, so the weight that the aggregator will give is divided out.
        weights = work.mean_weights.to(change).unsqueeze(1)
        return as_asked(work, {"delta": delta, "control": change.div_(weights), "unit": 1 / weights})

    def server_update(self, aggregate: Aggregate, state: Tensors, population: int) -> Tensors:
        mean_change = aggregate.tensors["control"] / aggregate.tensors["unit"]
        state["control"] = state["control"].add(mean_change, alpha=len(aggregate.clients) / population)
        return aggregate.tensors
