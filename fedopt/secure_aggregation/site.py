"""A client under secure aggregation: it answers the protocol's tasks, and sends no update unmasked."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable
from dataclasses import replace

import torch

from fedopt.core.identity import Identity
from fedopt.core.messages import Answer, Failure, FailureKind, Reply, Task, TaskKind, Tensors, Updates
from fedopt.core.sum_terms import SumTerms
from fedopt.engine.extension import Handler
from fedopt.secure_aggregation.client import ClientAttempt
from fedopt.secure_aggregation.fixed_point import FixedPoint
from fedopt.secure_aggregation.graph import Graph
from fedopt.secure_aggregation.messages import (
    Begin,
    Cohort,
    Message,
    ProtocolViolation,
    Senders,
    Survivors,
    Unmask,
    read_request,
)
from fedopt.training.trainer import Outcome

MESSAGE = "secure aggregation"  # its name in a task's broadcast, and in an answer


class SecureSite:
    def __init__(
        self, identity: Identity, graph_of: Callable[[int], Graph], run: str, fixed_point: FixedPoint
    ) -> None:
        self._identity, self._graph_of, self._run, self._fixed_point = identity, graph_of, run, fixed_point
        self._attempt: ClientAttempt | None = None

    def handle(self, inner: Handler, task: Task, client: int, memory: Tensors) -> Outcome:
        """`inner` trains and evaluates."""
        if task.kind == TaskKind.KEY_EXCHANGE:
            return Outcome(self.exchange(task, client), {})
        if task.kind in (TaskKind.COUNT, TaskKind.TRAIN_LOSS):  # figures that the masks hide
            return Outcome(Answer(client, {}), {})
        if task.kind != TaskKind.TRAIN:
            return inner(task, client, memory)
        outcome = inner(without_message(task), client, memory)
        if not isinstance(outcome.reply, Updates):
            return outcome
        return Outcome(self.upload(task, outcome.reply, 0), outcome.memory)

    def exchange(self, task: Task, client: int) -> Reply:
        try:
            return Answer(client, {MESSAGE: self._answer(task).tensor()})
        except ValueError as error:
            return self._refuse(client, error)

    def upload(self, task: Task, updates: Updates, row: int, masked: bool = True) -> Reply:
        """An update whose tensors are words. Its count and loss are among them."""
        client = updates.clients[row]
        try:
            senders = _request(task)
            if not isinstance(senders, Senders) or senders.scales.keys() != set(self._fixed_point.rounded):
                raise ProtocolViolation("an update is asked for without its scales")
            terms = SumTerms.of(task.broadcast)
            if terms and any(scale.exponent > math.log2(terms.step) for scale in senders.scales.values()):
                raise ProtocolViolation("the scale is so coarse that it would round the noise away")
            words = self._fixed_point.encode(updates, row, senders.weighting, senders.scales, terms)
            if masked:
                self._current().mask(senders, model_digest(task), words, terms.clients if terms else 0)
        except ArithmeticError as error:
            return Failure(client, str(error), FailureKind.NOT_FINITE)
        except ValueError as error:
            return self._refuse(client, error)
        return Updates(task.round, [client], torch.ones(1, dtype=torch.int64), words.tensors(), {})

    def _answer(self, task: Task) -> Message:
        match request := _request(task):
            case Begin():
                self._attempt = ClientAttempt(self._identity, self._graph_of, self._run, task.round, request)
                return self._attempt.advert
            case Cohort():
                return self._current().share(request)
            case Survivors():
                return self._current().confirm(request)
            case Unmask():
                return self._current().reveal(request)
        raise ProtocolViolation("a stage is repeated or out of turn")

    def _current(self) -> ClientAttempt:
        if self._attempt is None:
            raise ProtocolViolation("this client has no keys for the attempt, as after a restart")
        return self._attempt

    def _refuse(self, client: int, error: ValueError) -> Failure:
        self._attempt = None
        return Failure(client, f"secure aggregation: {error!s:.300}", FailureKind.REFUSED)


def without_message(task: Task) -> Task:
    return replace(task, broadcast={name: t for name, t in task.broadcast.items() if name != MESSAGE})


def model_digest(task: Task) -> bytes:
    """Of all that a client trains from."""
    digest = hashlib.sha256()
    for name, tensor in [*task.weights._asdict().items(), *sorted(without_message(task).broadcast.items())]:
        digest.update(repr((name, tuple(tensor.shape), tensor.dtype)).encode())
        digest.update(tensor.cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data)
    return digest.digest()


def _request(task: Task) -> Message:
    if MESSAGE not in task.broadcast:
        raise ProtocolViolation("an update is asked for without masks")
    return read_request(task.broadcast[MESSAGE])
