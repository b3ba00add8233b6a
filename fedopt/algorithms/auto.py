"""The default recipe. The study behind it is in experiments/auto."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from fedopt.aggregators.base import Aggregate
from fedopt.algorithms.base import Algorithm
from fedopt.backends.problem import Problem
from fedopt.core.layout import Layout
from fedopt.core.messages import Field, Tensors
from fedopt.optim.adagrad_norm import AdaGradNorm
from fedopt.training.spec import Upload
from fedopt.training.work import LocalWork


class Auto(Algorithm, name="auto"):
    """Client steps that size themselves, Muon on the server, and a running average of its models.

    With `shared_rate`, steps are sized by the gradients and losses of earlier rounds' clients. Sized by its
    own, a client with little to learn would pull as hard as any, and rare classes would be under-fitted.
    """

    shared_rate: bool = True  # turned off under privacy, and by any other client optimizer

    def preset(self, given: Mapping[str, Any]) -> dict[str, Any]:
        return {
            "client": {} if chooses_optimizer(given, "client") else {"optimizer": AdaGradNorm.name},
            "server": {"optimizer": "muon", "averaging": {}},
        }

    def suited_to(self, config: Any) -> Auto:
        possible = isinstance(config.client.optimizer, AdaGradNorm)
        return self.model_copy(update={"shared_rate": self.shared_rate and possible})

    def fields(self, layout: Layout) -> dict[str, Field]:
        return super().fields(layout) | ({"scale": Field((2,), layout.dtype)} if self.shared_rate else {})

    def server_init(self, problem: Problem) -> Tensors:
        """A typical gradient's norm and a typical loss. They are zero while unknown."""
        typical = torch.zeros(2, dtype=problem.layout.dtype, device=problem.device)
        return {"typical": typical} if self.shared_rate else {}

    def lazy_update(self, work: LocalWork) -> dict[str, Upload]:
        if not self.shared_rate:
            return super().lazy_update(work)
        optimizer, typical = work.settings.optimizer, work.task.broadcast["typical"]
        assert isinstance(optimizer, AdaGradNorm)
        state = work.fresh_state()
        squares = state["squares"][:, 0]
        if typical.all():
            optimizer.plan(state, typical.to(squares), int(work.steps.max()), work.problem.layout)
        work.run_steps(state=state)
        square = squares / torch.from_numpy(work.steps).to(squares)
        scale = torch.stack([square, work.stats["loss"].abs()], 1)
        return {"delta": work.delta, "scale": scale}

    def server_update(self, aggregate: Aggregate, state: Tensors, population: int) -> Tensors:
        if self.shared_rate:
            square, loss = aggregate.tensors["scale"].clamp(min=0)
            before, now = state["typical"], torch.stack([square.sqrt(), loss])
            # A geometric mean, so that a scale that falls by orders of magnitude is soon forgotten.
            state["typical"] = now.where(before == 0, before.sqrt() * now.sqrt())
        return aggregate.tensors


def chooses_optimizer(given: Mapping[str, Any], side: str) -> bool:
    return isinstance(given.get(side), Mapping) and "optimizer" in given[side]
