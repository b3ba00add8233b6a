"""The contract of a way to get each row's gradient."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from torch import Tensor

from fedopt.backends.clipping.gradients import RowGradients
from fedopt.backends.context import Context
from fedopt.backends.problem import Problem
from fedopt.core.layout import Slot, Weights
from fedopt.data.examples import Batch, Sample

MOST_ROWS = 512  # in one pass on a CPU
CACHE_BYTES = 32 << 20  # what a pass on a CPU should hold
DEVICE_FACTOR = 64  # for both, elsewhere


class RowBackend(ABC):
    """One thread's. A row is an example, or one person's examples."""

    name: ClassVar[str]

    def __init__(self, problem: Problem, draws: bool) -> None:
        """`draws`: whether the model draws from the global generators."""
        self._problem, self._draws = problem, draws
        self.contexts: Sequence[Context] = ()  # one, if the method has a `client_loss`

    def rows_at_once(self, row: Sample) -> int:
        """How many rows like this one a pass should take."""
        scale = 1 if self._problem.device.type == "cpu" else DEVICE_FACTOR
        # However large the rows are, one pass over the weights should serve several.
        room = max(scale * CACHE_BYTES, 4 * self._problem.layout.size * self._problem.layout.dtype.itemsize)
        return max(1, min(scale * MOST_ROWS, room // self._row_bytes(row)))

    def _row_bytes(self, row: Sample) -> int:
        return self._problem.layout.size * self._problem.layout.dtype.itemsize

    @abstractmethod
    def backward(self, weights: Weights, batch: Batch) -> tuple[Tensor, dict[Slot, RowGradients]]:
        """Each row's loss, and the gradients of the parameters that the loss reaches."""
