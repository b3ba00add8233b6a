"""Connected clients as the engine's executor."""

from __future__ import annotations

import logging
import secrets
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fedopt.config.builder import Experiment
from fedopt.core.messages import Failure, Reply, Task, TaskKind, Tensors
from fedopt.core.threads import Workers, keep_freed_memory
from fedopt.executors.base import Executor, RepeatRoundError
from fedopt.transport import federation_pb2 as pb
from fedopt.transport.contents import TALLY_BYTES, largest_update, read_reply, task_tensors
from fedopt.transport.stream import Parcel
from fedopt_server.hub import Hub
from fedopt_server.jobs import TRANSFERS, Job, Missed, Upload
from fedopt_server.network import Network

log = logging.getLogger(__name__)

Replies = Iterator[tuple[int, Tensors | Missed]]


class DeployedExecutor(Executor):
    def __init__(
        self, experiment: Experiment, hub: Hub, network: Network, folder: Path, summary: str
    ) -> None:
        keep_freed_memory()
        self._config, self._hub, self._network, self._folder = experiment.config, hub, network, folder
        self.summary = summary
        self._largest_update = largest_update(experiment.server)
        self._threads = Workers(experiment.problem.device, torch.get_num_threads())
        self._names: dict[int, str] = {}
        self._learn_names()
        self.connected = 0  # at the start of the last round
        # The last round in which each client counted, which names the version of its memory to use,
        # and the same as it stands in the checkpoint being written and in the one before.
        self.counted: dict[int, int] = {}
        self._checkpointed: deque[dict[int, int]] = deque(maxlen=2)
        self._short_since: float | None = None

    def name(self, client: int) -> str:
        return self._names[client]

    def available(self, round: int) -> Sequence[int]:
        members = self._hub.still_available() or self._network.run(self._hub.available(self._patience_left()))
        if len(self._hub.record.numbers) > len(self._names):
            self._hub.record.write(self._folder)
            self._learn_names()
        self.connected = len(members)
        return [member.number for member in members]

    def testers(self) -> Sequence[int]:
        if not any(member.has_test for member in list(self._hub.members.values())):
            return ()
        return self._network.run(self._hub.testers())

    def submit(self, task: Task, clients: np.ndarray) -> Iterator[Reply]:
        delivered, absent = 0, []
        for client, reply in self._assign(task, clients.tolist()):
            if isinstance(reply, Missed):
                if reply.by_absence:
                    absent.append(f"client {self.name(client)}: {reply.reason}")
                yield Failure(client, reply.reason)
                continue
            delivered += 1
            try:
                yield read_reply(task, client, reply)
            except ValueError as error:
                yield Failure(client, str(error))
        # Whether a round that hides its clients counts must not depend on who answered.
        if (
            task.kind == TaskKind.TRAIN
            and absent
            and delivered < self._hub.quorum
            and not self._config.hides_clients
        ):
            self._short_since = self._short_since or time.monotonic()
            if self._patience_left() > 0:
                log.warning("round %d lacks a quorum and starts again: %s", task.round, absent[0])
                raise RepeatRoundError

    def commit(self, round: int, accepted: Collection[int]) -> None:
        self._short_since = None
        self.counted.update(dict.fromkeys(accepted, round))

    def traffic(self) -> dict[str, int]:
        return {key: self._hub.traffic.pop(key, 0) for key in ("bytes_up", "bytes_down")}

    def parallel_map(self, work: Callable[[Any], Any], jobs: Iterable[Any]) -> Iterator[Any]:
        return self._threads.map(work, jobs)

    def state(self) -> Tensors:
        counted = {} if self._config.hides_clients else dict(self.counted)  # it would show who was sampled
        self._checkpointed.append(counted)
        pairs = torch.tensor(list(counted.items()), dtype=torch.int64).view(-1, 2)
        return {"counted": pairs, "connected": torch.tensor(self.connected)}

    def restore(self, state: Tensors) -> None:
        self.counted, self.connected = dict(state["counted"].tolist()), int(state["connected"])
        self._checkpointed.append(dict(self.counted))

    def close(self) -> None:
        self._threads.close()

    def _learn_names(self) -> None:
        record = self._hub.record
        self._names = {number: name for name, number in record.numbers.items()}
        self.population = max(record.population, max(self._names, default=0) + 1)

    def _patience_left(self) -> float:
        return self._hub.patience - (time.monotonic() - self._short_since if self._short_since else 0)

    def _assign(self, task: Task, clients: list[int]) -> Replies:
        config = self._config
        parcel = Parcel(task_tensors(task))
        if task.kind != TaskKind.TRAIN:
            largest, in_memory, cohort = TALLY_BYTES, len(clients), len(clients)
        else:
            largest, cohort = self._largest_update, config.server.cohort_size(self.population)
            in_memory = max(2, (config.deployment.buffer_mib << 20) // largest)
        # Not by the cohort's own size, which is a secret under privacy.
        crowded = cohort > min(TRANSFERS, in_memory)
        due, jobs = time.monotonic() + config.server.deadline, []
        for client in clients:
            order = pb.Task(
                ticket=secrets.randbits(63) + 1,
                round=task.round,
                kind=task.kind,
                wait_for_turn=crowded,
                memory=self.counted.get(client, 0),
                keep=[counted.get(client, 0) for counted in self._checkpointed],
            )
            jobs.append(Job(client, order, parcel, largest, self._folder, due, Future()))
        for job in jobs[:in_memory]:
            job.room.set()
        futures = deque(job.reply for job in jobs if job.reply is not None)
        self._network.post(self._hub.assign, jobs)
        return self._in_order(jobs, futures, in_memory)

    def _in_order(self, jobs: list[Job], futures: deque[Future[Any]], in_memory: int) -> Replies:
        """Each reply that has been read makes room in memory for a later one."""
        for place, job in enumerate(jobs):
            reply = futures.popleft().result()
            yield job.client, reply.load() if isinstance(reply, Upload) else reply
            del reply
            if place + in_memory < len(jobs):
                self._network.post(jobs[place + in_memory].room.set)
