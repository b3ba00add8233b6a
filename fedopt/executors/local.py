"""Clients as stacks in this process."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from fedopt.data.federation import Federation
from fedopt.executors.base import Executor, Placement
from fedopt.forks import Forks, can_fork
from fedopt.local.evaluator import Evaluator
from fedopt.local.memory import ClientMemory
from fedopt.local.trainer import Outcome, Trainer
from fedopt.messages import Reply, Task, Tensors, Updates
from fedopt.problem import Problem
from fedopt.stacking import products
from fedopt.threads import Workers

WORTH_FORKING_SECONDS = 0.2  # of training still to come
WORTH_BATCHING = 200_000  # parameters in a cohort
WIDE_PARAMETERS = 1_000_000  # smaller models gain nothing from several cores for one client

Recall = Callable[[list[int]], Tensors]  # these clients' memory, a row each


class Local(Placement, name="local"):
    """This process, on all its cores or its GPU."""

    def open(self, problem: Problem, federation: Federation) -> Executor:
        return LocalExecutor(problem, federation)


class LocalExecutor(Executor):
    simulated = can_sum = True

    def __init__(self, problem: Problem, federation: Federation, cohort: int | None = None) -> None:
        """`cohort` is how many clients train at a time, where that is less than a round's."""
        self._problem, self._federation = problem, federation
        self.population = len(federation.train)
        whole_rounds, cohort = cohort is None, cohort or problem.config.server.cohort_size(self.population)
        self._workers = Workers(problem.device, cohort, wide=problem.layout.size >= WIDE_PARAMETERS)
        try:
            self._trainer = Trainer(problem, federation.train, -(-cohort // self._workers.count))
        except BaseException:
            self._workers.close()
            raise
        self._evaluator = Evaluator(problem)
        self._may_fork = (
            whole_rounds and self._workers.count > 1 and federation.train.examples.forkable and can_fork()
        )
        # Batched kernels round differently, so a run that is to use them forks at once, and not by the clock.
        large = cohort * problem.layout.size >= WORTH_BATCHING and products.can_batch()
        self._trainer.alone = self._workers.count == 1 or (self._may_fork and large)
        self._forks: Forks | None = None
        self._submitted_at = self._last_seconds = 0.0
        self._memory = ClientMemory(problem.config.executor.memory_mib)
        self._outcomes: Iterator[list[Outcome]] = iter(())
        place = (
            f"{self._workers.count} CPU worker(s)" if problem.device.type == "cpu" else str(problem.device)
        )
        self.summary = f"{self._trainer.path.summary}; on {place}"

    def name(self, client: int) -> str:
        return self._federation.train.name(client)

    def submit(self, task: Task, clients: np.ndarray) -> None:
        rounds_left = self._problem.config.rounds - task.round + 1
        worthwhile = self._trainer.alone or self._last_seconds * rounds_left > WORTH_FORKING_SECONDS
        if self._may_fork and worthwhile:
            trainer, self._may_fork = self._trainer, False
            self._forks = Forks(self._workers.count, lambda task, job: trainer.train(task, *job))
        self._submitted_at = time.perf_counter()
        self._outcomes = self.train(task, clients, self._memory.read)

    def train(self, task: Task, clients: np.ndarray, recall: Recall) -> Iterator[list[Outcome]]:
        stacks = self._trainer.stacks(task.round, clients, self._workers.count)
        jobs = ((stack, recall(stack.tolist())) for stack in stacks)
        if self._forks is not None:
            return self._forks.map(task, jobs)
        return self._workers.map(lambda job: self._trainer.train(task, *job), jobs)

    def poll(self) -> Iterator[Reply]:
        for outcomes in self._outcomes:
            for outcome in outcomes:
                if isinstance(outcome.reply, Updates):
                    self._memory.stage(outcome.reply.clients, outcome.memory)
                yield outcome.reply
        self._last_seconds = time.perf_counter() - self._submitted_at

    def settle(self, round: int, accepted: Collection[int]) -> None:
        self._memory.commit(accepted)

    def evaluate(self, task: Task) -> dict[int, Tensors]:
        held = self._federation.local_test
        if held is None:
            return {}
        clients = np.flatnonzero(np.diff(held.offsets)).tolist()
        return dict(zip(clients, self.measure(task, clients, self._memory.read), strict=True))

    def measure(self, task: Task, clients: list[int], recall: Recall) -> Iterator[Tensors]:
        held, problem = self._federation.local_test, self._problem
        assert held is not None

        def tally(job: tuple[int, Tensors]) -> Tensors:
            own = problem.config.algorithm.personalize(task.weights, job[1], problem.layout)
            return self._evaluator.tally(own, held.examples, held.share(job[0]))

        return self._workers.map(tally, ((client, recall([client])) for client in clients))

    def spread(self, work: Callable[[Any], Any], jobs: Iterable[Any]) -> Iterator[Any]:
        return self._workers.map(work, jobs)

    def use_folder(self, path: Path) -> None:
        self._memory.use_folder(path)

    def state(self) -> Tensors:
        return self._memory.state()

    def restore(self, state: Tensors) -> None:
        self._memory.restore(state)

    def close(self) -> None:
        self._trainer.cancelled.set()
        if self._forks is not None:
            self._forks.close()
        self._workers.close()
        self._memory.close()
