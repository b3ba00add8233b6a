"""What a sampler may ask of clients before it chooses among them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal

import numpy as np

from fedopt.core.messages import Answer, Task, TaskKind, is_finite
from fedopt.engine.validator import MOST_EXAMPLES
from fedopt.executors.base import Executor


class ClientQueries:
    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._sizes: dict[int, int] = {}

    def ask(self, task: Task, kind: Literal["sizes", "losses"], clients: Sequence[int]) -> np.ndarray:
        """Each client's number of training examples, or its loss on them under the weights of `task`.

        They are 0 and NaN for a client that does not answer.
        """
        numbers = np.asarray(clients, np.int64)
        if kind == "losses":
            losses = dict(self._numbers(replace(task, kind=TaskKind.TRAIN_LOSS), numbers, "loss"))
            return np.array([losses.get(client, np.nan) for client in numbers.tolist()])
        if (sizes := self._executor.sizes(numbers)) is not None:
            return sizes
        unknown = np.setdiff1d(numbers, list(self._sizes))
        for client, size in self._numbers(replace(task, kind=TaskKind.COUNT), unknown, "examples"):
            self._sizes[client] = int(size) if 0 <= size <= MOST_EXAMPLES else 0
        return np.array([self._sizes.get(client, 0) for client in numbers.tolist()], np.int64)

    def _numbers(self, task: Task, clients: np.ndarray, name: str) -> Iterator[tuple[int, float]]:
        for reply in self._executor.submit(task, np.unique(clients)) if len(clients) else ():
            if not isinstance(reply, Answer) or (value := reply.tensors.get(name)) is None:
                continue
            if value.shape == () and value.is_floating_point() and is_finite(value):
                yield reply.client, float(value)
