"""What a sampler may ask of clients before it chooses among them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from fedopt.core.messages import Answer, Task, TaskKind, is_finite
from fedopt.engine.validator import MOST_EXAMPLES
from fedopt.executors.base import Executor


@dataclass(frozen=True)
class ClientQueries:
    executor: Executor
    task: Task  # the round's
    known_sizes: dict[int, int]  # kept from round to round

    def sizes(self, clients: np.ndarray) -> np.ndarray:
        """Each client's number of training examples, or 0 if it does not answer."""
        if (sizes := self.executor.sizes(clients)) is not None:
            return sizes
        unknown = np.setdiff1d(clients, list(self.known_sizes))
        for client, size in self._numbers(TaskKind.COUNT, unknown, "examples"):
            self.known_sizes[client] = int(size) if 0 <= size <= MOST_EXAMPLES else 0
        return np.array([self.known_sizes.get(client, 0) for client in clients.tolist()], np.int64)

    def losses(self, clients: np.ndarray) -> np.ndarray:
        """Each client's loss on its training examples, or NaN if it does not answer."""
        losses = dict(self._numbers(TaskKind.TRAIN_LOSS, np.unique(clients), "loss"))
        return np.array([losses.get(client, np.nan) for client in clients.tolist()])

    def _numbers(self, kind: TaskKind, clients: np.ndarray, name: str) -> Iterator[tuple[int, float]]:
        for reply in self.executor.submit(replace(self.task, kind=kind), clients) if len(clients) else ():
            if not isinstance(reply, Answer) or (value := reply.tensors.get(name)) is None:
                continue
            if value.shape == () and value.is_floating_point() and is_finite(value):
                yield reply.client, float(value)
