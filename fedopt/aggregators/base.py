"""The contract of an aggregator."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Protocol

import torch
from torch import Tensor

from fedopt.messages import Tensors, Updates
from fedopt.parts import Part

if TYPE_CHECKING:
    from fedopt.problem import Problem


@dataclass(frozen=True)
class Aggregate:
    tensors: Tensors  # each uploaded field, without the client axis
    clients: list[int]
    examples: Tensor  # [clients]
    shares: Tensor | None = None  # [clients], summing to 1, where the rule is a weighted mean


class Aggregation(Protocol):
    """One round's aggregation. Updates come checked, and in an order that does not depend on timing."""

    def add(self, updates: Updates) -> None: ...

    def finish(self) -> Aggregate: ...


@dataclass(frozen=True)
class Cohort:
    """All of a round's updates, a row each, in client order."""

    clients: list[int]
    examples: Tensor
    tensors: Tensors
    stats: Tensors
    problem: Problem


class Aggregator(Part, kind="aggregator", default="mean"):
    """Implement `combine` to see the whole cohort, or `start` to stream."""

    summable: ClassVar[bool] = False  # it accepts `Updates.summed`

    @property
    def needs_accuracy(self) -> bool:
        return False

    def start(self, problem: Problem) -> Aggregation:
        return _Gathering(self, problem)

    def combine(self, cohort: Cohort) -> Aggregate:
        raise NotImplementedError


class _Gathering:
    def __init__(self, aggregator: Aggregator, problem: Problem) -> None:
        self._aggregator, self._problem = aggregator, problem
        self._rows: dict[int, tuple[Updates, int]] = {}

    def add(self, updates: Updates) -> None:
        self._rows.update((client, (updates, row)) for row, client in enumerate(updates.clients))

    def finish(self) -> Aggregate:
        clients = sorted(self._rows)
        rows = [self._rows[client] for client in clients]
        first = rows[0][0]
        cohort = Cohort(
            clients,
            torch.stack([updates.examples[row] for updates, row in rows]),
            {name: torch.stack([u.tensors[name][row] for u, row in rows]) for name in first.tensors},
            {name: torch.stack([u.stats[name][row] for u, row in rows]) for name in first.stats},
            self._problem,
        )
        return self._aggregator.combine(cohort)
