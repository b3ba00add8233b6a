"""Clients as SuperNodes, reached through a ServerApp's Grid."""

from __future__ import annotations

import json
import logging
import time
from collections import Counter
from collections.abc import Collection, Iterator, Sequence

import numpy as np
import torch
from flwr.app import Message, MessageType
from flwr.serverapp import Grid

from fedopt.config.builder import Experiment
from fedopt.core.errors import SettingsError
from fedopt.core.messages import Failure, Reply, Task, TaskKind, Tensors
from fedopt.executors.base import Executor
from fedopt.flower.nodes import POLL_SECONDS, NodeRegistry
from fedopt.flower.records import TENSORS, content, field, from_record, to_record
from fedopt.transport import contents

log = logging.getLogger("flwr")


class FlowerExecutor(Executor):
    def __init__(self, grid: Grid, registry: NodeRegistry, experiment: Experiment) -> None:
        assert registry.names is not None
        problem, self._config = experiment.problem, experiment.config
        self._grid, self._registry, self._names = grid, registry, registry.names
        self.population = len(self._names)
        self.summary = f"{self.population} Flower SuperNodes"
        # A ClientApp starts from nothing each time, so every task carries these.
        self._job_spec = {
            "settings": registry.settings,
            "description": json.dumps(problem.description.dump()),
            "signature": contents.signature(problem),
            "frozen": contents.frozen_digest(problem),
        }
        self._nodes: dict[int, int] = {}  # each client's latest
        self._online: list[int] = []
        self._accepted: dict[int, int] = {}  # the last round in which each client's update was accepted
        self._without_test: set[int] = set()
        self._remembers = False  # whether clients carry state from round to round
        self._traffic = Counter(bytes_up=0, bytes_down=0)

    def name(self, client: int) -> str:
        return self._names[client]

    @property
    def connected(self) -> list[str]:
        """The clients that have been online at any time."""
        return list(map(self.name, self._nodes))

    def available(self, round: int) -> Sequence[int]:
        quorum = self._config.server.deployed_quorum(self.population)
        online = self._registry.wait(quorum, self.population, first=not self._nodes)
        self._online = [client for client, name in enumerate(self._names) if name in online]
        for client in self._online:
            node = online[self.name(client)]
            if self._nodes.get(client, node) != node and self._remembers:
                log.warning("client %s is on a new node, and starts with no state", self.name(client))
            self._nodes[client] = node
        return self._online

    def testers(self) -> Sequence[int]:
        return [client for client in self._online if client not in self._without_test]

    def submit(self, task: Task, clients: np.ndarray) -> Iterator[Reply]:
        for client, message in self._send(task, clients.tolist()):
            try:
                reply = contents.read_reply(task, client, self._tensors(client, message))
                self._remembers |= field(message, "remembers", bool)
            except ValueError as error:
                yield Failure(client, str(error))
            else:
                yield reply

    def commit(self, round: int, accepted: Collection[int]) -> None:
        self._accepted.update(dict.fromkeys(accepted, round))

    def traffic(self) -> dict[str, int]:
        return {key: self._traffic.pop(key, 0) for key in ("bytes_up", "bytes_down")}

    def state(self) -> Tensors:
        # Where clients are hidden, it would tell whether anyone answered.
        return {"remembers": torch.tensor(self._remembers and not self._config.hides_clients)}

    def restore(self, state: Tensors) -> None:
        if any(tensor.any() for tensor in state.values()):
            raise SettingsError(
                "resume: this run's clients keep state between rounds, which ended with their Flower run. "
                "Start again in another folder."
            )

    def _send(self, task: Task, clients: list[int]) -> Iterator[tuple[int, Message]]:
        if not clients:
            return iter(())
        tensors, deadline = to_record(contents.task_tensors(task)), self._config.server.deadline
        kind = MessageType.TRAIN if task.kind == TaskKind.TRAIN else MessageType.EVALUATE
        header, messages = {**self._job_spec, "kind": task.kind.value, "round": task.round}, []
        for client in clients:
            records = content(tensors, **header, number=client, accepted=self._accepted.get(client, 0))
            messages.append(
                Message(records, self._nodes[client], kind, ttl=deadline, group_id=str(task.round))
            )
        self._traffic["bytes_down"] += len(clients) * tensors.count_bytes()
        # An id is None where the SuperLink did not take the message.
        ids = zip(self._grid.push_messages(messages), clients, strict=False)
        return self._receive({sent: client for sent, client in ids if sent}, time.monotonic() + deadline)

    def _receive(self, awaited: dict[str, int], end: float) -> Iterator[tuple[int, Message]]:
        """In client order. Early replies are fetched at once, because they expire with their task."""
        arrived: dict[str, Message] = {}
        for sent in list(awaited):
            while sent not in arrived and time.monotonic() < end:
                replies = list(self._grid.pull_messages([each for each in awaited if each not in arrived]))
                arrived.update((reply.metadata.reply_to_message_id, reply) for reply in replies)
                time.sleep(0 if replies else POLL_SECONDS)
            client = awaited.pop(sent)
            if sent in arrived:
                yield client, arrived.pop(sent)

    def _tensors(self, client: int, message: Message) -> Tensors:
        if not field(message, "has_test", bool):
            self._without_test.add(client)
        tensors = from_record(message.content)
        self._traffic["bytes_up"] += message.content.array_records[TENSORS].count_bytes()
        return tensors
