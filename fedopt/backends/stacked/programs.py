"""A model's programs, one for each shape of batch."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING, Any

from torch import Tensor

from fedopt.backends.stacked.graph import NotStackableError
from fedopt.backends.stacked.program import Program
from fedopt.backends.stacked.trace import trace
from fedopt.data.examples import map_tensors, tensors_in
from fedopt.models.copying import clone

if TYPE_CHECKING:
    from fedopt.backends.problem import Problem

MOST_CACHED = 512  # programs, and what is kept for each set of rows


class Programs:
    """Each is traced when its shape first comes."""

    def __init__(self, problem: Problem, inputs: Any, training: bool = True) -> None:
        """Raises NotStackableError if the model cannot be stacked on `inputs`, one client's batch."""
        self._problem, self._training = problem, training
        self._lock = threading.Lock()
        self._by_shape: dict[object, Program | None] = {}
        self.first = self._trace(inputs)

    def _trace(self, inputs: Any) -> Program:
        problem = self._problem
        # A GPU's library has its own, and bfloat16 lacks the digits for it.
        with_winograd = problem.device.type == "cpu" and not problem.config.client.precision
        model, whole = clone(problem.model, share_frozen=True), problem.loss.user_code() is not None
        graph = trace(
            model if self._training else model.eval(), problem.layout, inputs, problem.device, whole
        )
        return Program(graph, with_winograd)

    def get(self, inputs: Any) -> Program | None:
        """For a stack's inputs. None if the model takes a turn at this shape that cannot be stacked."""
        key = (
            inputs.shape[1:] if isinstance(inputs, Tensor) else tuple(t.shape[1:] for t in tensors_in(inputs))
        )
        if (program := self._by_shape.get(key)) is not None:
            return program
        with self._lock:
            if key not in self._by_shape:
                try:
                    program = self._trace(map_tensors(lambda tensor: tensor[0], inputs))
                except NotStackableError:
                    program = None
                remember(
                    self._by_shape, key, program if program and program.dense == self.first.dense else None
                )
            return self._by_shape[key]


def remember(cache: dict[Any, Any], key: object, value: object) -> None:
    if len(cache) >= MOST_CACHED:
        del cache[next(iter(cache))]
    cache[key] = value
