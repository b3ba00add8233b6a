"""A server step that lengthens as the clients disagree."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import PositiveFloat

from fedopt.algorithms.base import Algorithm, as_asked
from fedopt.core.layout import Layout
from fedopt.core.messages import Field, Tensors

if TYPE_CHECKING:
    from fedopt.aggregators.base import Aggregate
    from fedopt.config.schema import Config
    from fedopt.training.work import LocalWork


class FedExP(Algorithm, name="fedexp"):
    """The mean update D times max(1, mean of norm(D_i)^2 / (2 (norm(D)^2 + eps))) (Jhunjhunwala 2023).

    The steps overshoot in turn, so the mean of the last two models is evaluated and saved.
    """

    eps: PositiveFloat = 1e-3

    sums: ClassVar[bool] = True

    def preset(self, given: Mapping[str, Any]) -> dict[str, Any]:
        return {"server": {"averaging": {"last": 2}}}

    def check(self, config: Config) -> None:
        server = config.server
        self.require_part("server.optimizer", server.optimizer, ["sgd"], "it sets the step's length itself")
        means = ["mean", "plain-mean", "ida"]
        self.require_part("server.aggregator", server.aggregator, means, "its rule holds for means only")
        self.refuse_section(config, "privacy", "the guarantee would not cover the updates' norms")
        self.refuse_section(config, "compression", "what is dropped would pass for disagreement")

    def fields(self, layout: Layout) -> dict[str, Field]:
        return {**super().fields(layout), "square": Field((1,), layout.dtype)}

    def client_update(self, work: LocalWork) -> Tensors:
        work.run_steps()
        square = work.copies.squared_change().unsqueeze(1)
        return {"delta": work.delta(), **as_asked(work, {"square": square})}

    def server_update(self, aggregate: Aggregate, state: Tensors, population: int) -> Tensors:
        delta, square = aggregate.tensors["delta"], aggregate.tensors["square"]
        stretch = (square / (2 * (delta.dot(delta) + self.eps))).clamp(min=1)
        return {**aggregate.tensors, "delta": delta * stretch}
