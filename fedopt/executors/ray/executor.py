"""Clients as stacks on Ray workers. Their memory stays with the driver, so losing a worker loses nothing."""

from __future__ import annotations

import heapq
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import chain

import numpy as np
import torch

from fedopt.backends.problem import Problem
from fedopt.core.devices import choose_device
from fedopt.core.messages import Task, Tensors, Updates
from fedopt.data.federation import Federation
from fedopt.executors.local import LocalExecutor, Recall
from fedopt.executors.ray import Ray
from fedopt.executors.ray.pool import Pool
from fedopt.training.trainer import Outcome

SHARE_BYTES = 1 << 27  # of single updates in one worker's reply
MEASURED_TOGETHER = 256

Share = tuple[list[int], Tensors]  # clients, and a row of memory for each


class RayExecutor(LocalExecutor):
    def __init__(self, settings: Ray, problem: Problem, federation: Federation) -> None:
        cohort = problem.config.server.cohort_size(len(federation.train))
        with ExitStack() as stack:
            self._pool = Pool(settings, problem.config.device, cohort)
            stack.callback(self._pool.close)
            # This tries the model here first, and so imports the modules that it imports only when it runs.
            # Given a cohort, it forks no workers of its own.
            super().__init__(problem, federation, cohort)
            stack.callback(super().close)
            size, clients_only = self._pool.size, replace(federation, test=None, validation=None)
            # Each worker finds out whether its own device has room for the data.
            clients_only = clients_only.to(torch.device("cpu"), problem.input_dtype)
            self._pool.start(
                partial(Worker, _without_data(problem), clients_only, self._pool.device, -(-cohort // size))
            )
            (path,) = self._pool.map(Worker.describe, [None])
            self._exits = stack.pop_all()
        self.summary = f"{path} in each of {size} worker(s) on {self._pool.cluster}"

    def train(self, task: Task, clients: np.ndarray, recall: Recall) -> Iterator[list[Outcome]]:
        workers, sizes = self._pool.size, self._federation.train.sizes(clients)
        reply_bytes = 0 if task.summed else len(clients) * sum(vector.nbytes for vector in task.weights)
        count = workers * (1 + reply_bytes // (workers * SHARE_BYTES))
        work = sizes if self._problem.config.client.epochs else np.ones_like(sizes)
        jobs = ((share, recall(share)) for share in deal(clients, work, count))
        return self._pool.map(partial(Worker.train, task=task), jobs)

    def measure(self, task: Task, clients: list[int], recall: Recall) -> Iterator[Tensors]:
        step = max(1, min(MEASURED_TOGETHER, -(-len(clients) // self._pool.size)))
        groups = (clients[at : at + step] for at in range(0, len(clients), step))
        jobs = ({client: recall([client]) for client in group} for group in groups)
        return chain.from_iterable(self._pool.map(partial(Worker.measure, task=task), jobs))

    def close(self) -> None:
        self._exits.close()


class Worker:
    """A local executor in a Ray worker, which is lent the memory of the clients in each job."""

    def __init__(self, problem: Problem, federation: Federation, device: str, cohort: int) -> None:
        self._device = choose_device(device)
        problem = problem.to(self._device)
        self._local = LocalExecutor(problem, federation.to(self._device, problem.input_dtype), cohort)

    def describe(self, _: None) -> str:
        return self._local.summary

    def train(self, share: Share, task: Task) -> list[Outcome]:
        clients, memory = share
        row = {client: place for place, client in enumerate(clients)}

        def recall(stack: list[int]) -> Tensors:
            return {name: rows[[row[client] for client in stack]] for name, rows in memory.items()}

        return _add_up(chain.from_iterable(self._local.train(self._moved(task), np.array(clients), recall)))

    def measure(self, memory: dict[int, Tensors], task: Task) -> list[Tensors]:
        return list(self._local.measure(self._moved(task), list(memory), lambda own: memory[own[0]]))

    def _moved(self, task: Task) -> Task:
        broadcast = {name: tensor.to(self._device) for name, tensor in task.broadcast.items()}
        return replace(task, weights=task.weights.to(self._device), broadcast=broadcast)


def deal(clients: np.ndarray, work: np.ndarray, count: int) -> list[list[int]]:
    """At most `count` shares of about equal work. They do not depend on who is alive, so neither do sums."""
    shares: list[list[int]] = [[] for _ in range(count)]
    loads = [(0, place) for place in range(count)]
    order = np.argsort(-work, kind="stable")
    for client, amount in zip(clients[order].tolist(), work[order].tolist(), strict=True):
        load, place = loads[0]
        shares[place].append(client)
        heapq.heapreplace(loads, (load + amount, place))
    return [share for share in shares if share]


def _add_up(outcomes: Iterator[Outcome]) -> list[Outcome]:
    """The stacks' sums become one, so a reply is the size of one model however many clients it covers."""
    others: list[Outcome] = []
    sums: list[Updates] = []
    memories: list[Tensors] = []
    total: Tensors = {}
    for outcome in outcomes:
        alike = not memories or outcome.memory.keys() == memories[0].keys()
        if isinstance(reply := outcome.reply, Updates) and reply.summed and alike:
            total = {name: total[name].add_(t) if total else t for name, t in reply.tensors.items()}
            sums.append(replace(reply, tensors={}))
            memories.append(outcome.memory)
        else:
            others.append(outcome)
    if not sums:
        return others
    merged = replace(
        sums[0],
        clients=[client for part in sums for client in part.clients],
        examples=torch.cat([part.examples for part in sums]),
        tensors=total,
        stats=_joined([part.stats for part in sums]),
    )
    return [Outcome(merged, _joined(memories)), *others]


def _joined(parts: list[Tensors]) -> Tensors:
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


def _without_data(problem: Problem) -> Problem:
    """Data passed in from Python also lies in the config, and would travel twice."""
    source = problem.config.data
    hidden = dict.fromkeys(name for name, field in type(source).model_fields.items() if field.exclude)
    return replace(
        problem, config=problem.config.model_copy(update={"data": source.model_copy(update=hidden)})
    )
