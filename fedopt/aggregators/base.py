"""The contract of an aggregator."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar, Protocol, Self

import torch
from pydantic import PrivateAttr
from torch import Tensor

from fedopt.aggregators.rows import Aggregate as Aggregate
from fedopt.aggregators.rows import Cohort, Gathering, Rows
from fedopt.backends.problem import Problem
from fedopt.core.errors import RunError
from fedopt.core.messages import Updates, Weighting
from fedopt.core.parts import Part
from fedopt.core.threads import ParallelMap


class Aggregation(Protocol):
    """One round's aggregation. Updates come checked, and in an order that does not depend on timing."""

    def add(self, updates: Updates) -> None: ...

    def finish(self) -> Aggregate: ...


class Aggregator(Part, kind="aggregator", default="mean"):
    """Implement `combine`. To see all tensors together implement `aggregate`, and to stream, `start`."""

    coordinatewise: ClassVar[bool] = False  # `combine` treats columns apart, so it may get a few at a time
    robust: ClassVar[bool] = False  # clients' claims are not trusted, so the round's loss is their median
    # Set where the rule is a mean, so that it accepts `Updates.summed`. It then keeps none of their tensors.
    weighting: ClassVar[Weighting | None] = None
    _memory_mib: float = PrivateAttr(default=2048)
    shortcuts: ClassVar = {
        "combine": ("aggregate", "start", "weighting", "coordinatewise"),
        "aggregate": ("start", "weighting"),
        "start": ("weighting",),
    }

    def combine(self, rows: Tensor, examples: Tensor) -> Tensor:
        """One row from `[clients, columns]`, which is finite, in client order, and may be overwritten.

        It is called for each uploaded tensor in turn: the parameters' changes, then the buffers'.

        Args:
            rows: a row for each client.
            examples: each client's count, in the type and on the device of `rows`.
        """
        raise NotImplementedError

    def aggregate(self, cohort: Cohort) -> Aggregate:
        """One update from all of a round's.

        Args:
            cohort: its `tensors` have each upload's rows, for its `clients` with their `examples`.
        """
        tensors = {name: self._combined(rows, cohort.examples) for name, rows in cohort.tensors.items()}
        return Aggregate(tensors, cohort.clients, cohort.examples)

    def start(self, problem: Problem, clients: Sequence[int], parallel_map: ParallelMap = map) -> Aggregation:
        """Begin a round's aggregation.

        Args:
            problem: the model's `layout` and `device`.
            clients: the cohort, of which some or all will reply.
            parallel_map: `map` on the machine's idle cores.
        """
        return Gathering(self.aggregate, problem, clients, parallel_map, self._memory_mib)

    def with_memory(self, mib: float) -> Self:
        """This rule, keeping at most so much of a round's updates in memory and the rest on disk."""
        limited = self.model_copy()
        limited._memory_mib = mib
        return limited

    def check_run(self, problem: Problem, cohort: int) -> None:
        """Raise SettingsError if the rule cannot serve this run.

        Args:
            problem: the model, its layout and its loss.
            cohort: the number of clients a round.
        """

    @property
    def needs_accuracy(self) -> bool:
        return False

    def _combined(self, rows: Rows, examples: Tensor) -> Tensor:
        def combine(block: Tensor) -> Tensor:
            row = torch.as_tensor(self.combine(block, examples.to(block)))
            if row.shape != block.shape[1:]:
                raise RunError(
                    f"the aggregator '{self.name}' made {list(row.shape)} of {list(block.shape)}, not one row"
                )
            return row.to(rows.device, rows.dtype, copy=True)

        if not rows.columns:
            return torch.zeros(rows.shape, dtype=rows.dtype, device=rows.device)
        return rows.by_columns(combine) if self.coordinatewise else combine(rows.whole()).view(rows.shape)
