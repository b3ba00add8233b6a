"""Simulated clients under secure aggregation. They train in stacks, and each then encodes its own row."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator

import numpy as np

from fedopt.core.messages import Reply, Task, TaskKind, Updates
from fedopt.executors.base import Executor
from fedopt.secure_aggregation.site import SecureSite, without_message


class SimulatedSites:
    def __init__(self, executor: Executor, new_site: Callable[[], SecureSite], masked: bool) -> None:
        self._executor, self._masked = executor, masked
        self._sites: defaultdict[int, SecureSite] = defaultdict(new_site)

    def submit(self, task: Task, clients: np.ndarray) -> Iterator[Reply]:
        if task.kind == TaskKind.KEY_EXCHANGE:
            yield from (self._sites[c].exchange(task.for_client(c), c) for c in clients.tolist())
            return
        for reply in self._executor.submit(without_message(task), clients):
            if isinstance(reply, Updates):
                sites = (self._sites[client] for client in reply.clients)
                yield from (site.upload(task, reply, row, self._masked) for row, site in enumerate(sites))
            else:
                yield reply
