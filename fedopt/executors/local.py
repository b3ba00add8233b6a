"""Clients as stacks in this process."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import PositiveInt

from fedopt.backends.effects.snapshot import Snapshot
from fedopt.backends.effects.state import SharedState, UnexpectedEffectError
from fedopt.backends.problem import Problem
from fedopt.backends.stacked import products
from fedopt.core.errors import InputError
from fedopt.core.messages import Reply, Task, Tensors, Updates
from fedopt.core.threads import Workers
from fedopt.data.federation import Federation
from fedopt.executors.base import Executor, ExecutorConfig, RepeatRoundError
from fedopt.executors.forks import Forks, can_fork
from fedopt.training.client_state import ClientStateStore
from fedopt.training.evaluator import Evaluator
from fedopt.training.trainer import Outcome, Trainer

WORTH_FORKING_STEPS = 1000  # in the whole run
STEP_MULTIPLICATIONS = 2_000_000  # that take as long as a step's fixed cost
WORTH_BATCHING = 200_000  # parameters in a cohort
WIDE_PARAMETERS = 1_000_000  # smaller models gain nothing from several cores for one client

Recall = Callable[[list[int]], Tensors]  # these clients' memory, a row each


class Local(ExecutorConfig, name="local"):
    """This process, on all its cores or its GPU."""

    workers: PositiveInt | None = None  # None: one for each core
    fork: bool | None = (
        None  # whether workers are processes, where they can be. None: if the run is long enough
    )

    def open(self, problem: Problem, federation: Federation) -> Executor:
        return LocalExecutor(problem, federation)


class LocalExecutor(Executor):
    simulated = can_sum = True

    def __init__(self, problem: Problem, federation: Federation, cohort: int | None = None) -> None:
        """`cohort` is how many clients train at a time, where other processes train the rest of a round's."""
        self._problem, self._federation = problem, federation
        self.population, self._whole_rounds = len(federation.train), cohort is None
        cohort = cohort or problem.config.server.cohort_size(self.population)
        settings = problem.config.executor if isinstance(problem.config.executor, Local) else Local()
        self._forks: Forks | None = None
        self._outcomes: Iterator[list[Outcome]] = iter(())
        self._memory = ClientStateStore(problem.config.executor.memory_mib)
        self._workers = Workers(
            problem.device, cohort, problem.layout.size >= WIDE_PARAMETERS, settings.workers
        )
        try:
            self._trainer = Trainer(problem, federation.train, -(-cohort // self._workers.count))
            self._refuse_shared_state()
            self._shared = SharedState(problem)
            self._data = self._data_settings()
        except BaseException:
            self._workers.close()
            raise
        self._evaluator = Evaluator(problem)
        possible = self._whole_rounds and self._workers.count > 1 and federation.train.examples.forkable
        possible = possible and can_fork() and settings.fork is not False
        # oneDNN's batched kernels need a process to themselves.
        batched = cohort * problem.layout.size >= WORTH_BATCHING and products.can_batch()
        self._forking = possible and bool(settings.fork or batched or self._is_long(cohort))
        self._trainer.alone = self._workers.count == 1 or (possible and batched)
        kind = "forked" if self._forking else "CPU"
        count = 1 if self._trainer.path.serial else self._workers.count
        place = f"{count} {kind if count > 1 else 'CPU'} worker(s)"
        self.summary = (
            f"{self._trainer.path.summary}; on {place if problem.device.type == 'cpu' else problem.device}"
        )

    def name(self, client: int) -> str:
        return self._federation.train.name(client)

    def submit(self, task: Task, clients: np.ndarray) -> None:
        changed = self._trainer.refresh()
        if places := self._data.changed():
            changed, self._data = self._data.title(places[0]), self._data_settings()
        if changed and not self._whole_rounds:
            raise InputError(
                f"'{changed}' has changed, which workers elsewhere cannot see. Use executor=local."
            )
        if changed:
            self._close_forks()  # new ones inherit the change
        if self._forking and self._forks is None and not self._trainer.path.serial:
            self._forks = Forks(self._workers.count, self._attempt)
        self._outcomes = self.train(task, clients, self._memory.read)

    def train(self, task: Task, clients: np.ndarray, recall: Recall) -> Iterator[list[Outcome]]:
        trainer, left = self._trainer, set(clients.tolist())
        if not trainer.path.serial:
            stacks = trainer.stacks(task.round, clients, self._workers.count)
            jobs = ((stack, recall(stack.tolist())) for stack in stacks)
            threaded = partial(self._workers.map, lambda job: trainer.attempt(task, *job))
            try:
                results = threaded(jobs) if self._forks is None else self._forks.map(task, jobs)
                for stack, outcomes in zip(stacks, results, strict=True):
                    if isinstance(outcomes, UnexpectedEffectError):
                        raise outcomes
                    left.difference_update(stack.tolist())
                    yield outcomes
            except UnexpectedEffectError as effect:
                self._close_forks()
                trainer.serialize(effect)
                self._refuse_shared_state()
                if effect.shared:  # the clients that are done may have had to see the change
                    raise RepeatRoundError from None
        for client in sorted(left):
            yield trainer.train(task, np.array([client]), recall([client]))
        self._refuse_shared_state()

    def poll(self) -> Iterator[Reply]:
        for outcomes in self._outcomes:
            for outcome in outcomes:
                if isinstance(outcome.reply, Updates):
                    self._memory.stage(outcome.reply.clients, outcome.memory)
                yield outcome.reply

    def commit(self, round: int, accepted: Collection[int]) -> None:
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
            return self._evaluator.tally(own, held.examples, held.share(job[0]), job[1])

        return self.parallel_map(tally, ((client, recall([client])) for client in clients))

    def parallel_map(self, work: Callable[[Any], Any], jobs: Iterable[Any]) -> Iterator[Any]:
        return map(work, jobs) if self._trainer.path.serial else self._workers.map(work, jobs)

    def use_folder(self, path: Path) -> None:
        self._memory.use_folder(path)

    def state(self) -> Tensors:
        return self._memory.state() | self._shared.state()

    def restore(self, state: Tensors) -> None:
        self._memory.restore(state)
        self._shared.restore(state)

    def finish_round(self) -> None:
        if self._trainer.path.serial:
            self._shared.record()

    def close(self) -> None:
        self._trainer.cancelled.set()
        self._close_forks()
        self._workers.close()
        self._memory.close()

    def _attempt(self, task: Task, job: tuple[np.ndarray, Tensors]) -> list[Outcome] | UnexpectedEffectError:
        try:
            return self._trainer.attempt(task, *job)
        except UnexpectedEffectError as effect:  # a fork can only return it
            return effect

    def _close_forks(self) -> None:
        if self._forks is not None:
            self._forks.close()
        self._forks = None

    def _is_long(self, cohort: int) -> bool:
        config, train = self._problem.config, self._federation.train
        steps = self._trainer.steps(1, train.first + np.arange(min(len(train), 1000))).mean()
        batch = (
            config.client.batch_size
            if isinstance(config.client.batch_size, int)
            else len(train.order) / len(train)
        )
        work = 1 + cohort * batch * self._problem.layout.size / STEP_MULTIPLICATIONS
        return bool(config.rounds * steps * work >= WORTH_FORKING_STEPS)

    def _data_settings(self) -> Snapshot:
        """Such as a Dataset's transforms. Tensors have none."""
        examples = self._federation.train.examples
        return Snapshot(
            {} if examples.uniform or not examples.forkable else {"data": examples}, keep=0, skim=True
        )

    def _refuse_shared_state(self) -> None:
        if not self._whole_rounds and (reason := self._trainer.path.effects.shared):
            raise InputError(
                f"training cannot be spread over processes, because {reason}, which all clients share. "
                "Make that an attribute of the model, or use executor=local."
            )
