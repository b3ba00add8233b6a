"""The contract of an algorithm. Its defaults are FedAvg's."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from fedopt.core.errors import SettingsError
from fedopt.core.layout import Layout, Weights
from fedopt.core.messages import Field, Tensors, weighted_sum
from fedopt.core.parts import Part

if TYPE_CHECKING:
    from fedopt.aggregators.base import Aggregate
    from fedopt.backends.problem import Problem
    from fedopt.config.schema import Config
    from fedopt.data.examples import Examples
    from fedopt.training.work import LocalWork


class Algorithm(Part, kind="algorithm", default="auto"):
    # How many vectors of the model's size it holds for each client in training. Stacks shrink to suit.
    vectors: ClassVar[int] = 0
    # Whether its own `client_update` heeds `work.task.summed`, as `work.delta()` and `as_asked` do.
    sums: ClassVar[bool] = False
    shortcuts: ClassVar = {"client_update": ("sums",)}

    def preset(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Settings that the method implies. The user's own, which are `given`, are laid over them."""
        return {}

    def suited_to(self, config: Config) -> Algorithm:
        """This algorithm, with any of its own settings that depend on the others."""
        return self

    def client_update(self, work: LocalWork) -> Tensors:
        """Train a stack of clients and return their uploads. Buffers and counters are added unless given."""
        work.run_steps()
        return {"delta": work.delta()}

    @property
    def summable(self) -> bool:
        return self.sums or type(self).client_update is Algorithm.client_update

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

    def widen(self, change: Tensors, layout: Layout) -> Tensors:
        """The result of `server_update` for the whole model, where clients upload only a part of it."""
        return change

    def personalize(self, weights: Weights, memory: Tensors, layout: Layout) -> Weights:
        """The model that a client with this memory is evaluated with."""
        return weights

    def publish(self, weights: Weights, problem: Problem, examples: Examples | None) -> Weights:
        """The model that the server evaluates and saves. `examples` are any that it has at hand."""
        return weights

    def require_part(self, key: str, part: Part, names: Collection[str], reason: str) -> None:
        if part.name not in names:
            raise SettingsError(
                f"{key}: {self.name} cannot use {part.name}, because {reason}. Use {' or '.join(names)}."
            )

    def refuse_section(self, config: Config, key: str, reason: str) -> None:
        if getattr(config, key) is not None:
            raise SettingsError(f"{key}: it does not combine with {self.name}, because {reason}.")


def as_asked(work: LocalWork, rows: Tensors) -> Tensors:
    """Uploads with a row for each client, added up as in the mean if the task wants only that sum."""
    if not work.task.summed:
        return rows
    return {name: weighted_sum(tensor, work.mean_weights).unsqueeze(0) for name, tensor in rows.items()}
