"""The contract of an algorithm. Its defaults are FedAvg's."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from fedopt.layout import Layout, Weights
from fedopt.messages import Field, Tensors
from fedopt.parts import Part

if TYPE_CHECKING:
    from fedopt.aggregators.base import Aggregate
    from fedopt.local.work import LocalWork
    from fedopt.problem import Problem


class Algorithm(Part, kind="algorithm", default="auto"):
    def preset(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Settings that the method implies. The user's own, which are `given`, are laid over them."""
        return {}

    def client_update(self, work: LocalWork) -> Tensors:
        """Train a stack of clients and return their uploads. Buffers and counters are added unless given."""
        work.run_steps()
        return {"delta": work.delta()}

    @property
    def summable(self) -> bool:
        """Whether the upload is just `work.delta()` or `work.full_gradient()`, which can come as a sum."""
        return type(self).client_update is Algorithm.client_update

    def fields(self, layout: Layout) -> dict[str, Field]:
        """What each client uploads."""
        sizes = zip(("delta", "buffers", "counters"), layout.sizes, layout.dtypes, strict=True)
        return {name: Field((size,), dtype) for name, size, dtype in sizes}

    def server_init(self, problem: Problem) -> Tensors:
        """State that the server keeps between rounds. Clients get it as `work.task.broadcast`."""
        return {}

    def server_update(self, aggregate: Aggregate, state: Tensors, population: int) -> Tensors:
        """Update `state`; return the pseudo-gradient as `delta`, with `buffers` and `counters`."""
        return aggregate.tensors

    def personalize(self, weights: Weights, memory: Tensors, layout: Layout) -> Weights:
        """The model that a client with this memory is evaluated with."""
        return weights
