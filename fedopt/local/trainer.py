"""Turns a task into updates, for whichever clients' data it holds."""

from __future__ import annotations

import threading
from concurrent.futures import CancelledError
from dataclasses import dataclass, replace

import numpy as np
import torch

from fedopt.data.population import Population
from fedopt.errors import describe
from fedopt.faults import FaultyClients
from fedopt.local.batches import batches_per_epoch
from fedopt.local.path import choose_path
from fedopt.local.stacks import split
from fedopt.local.work import LocalWork
from fedopt.messages import Failure, FailureKind, Reply, Task, Tensors, Updates, is_finite, weighted_sum
from fedopt.privacy.buffers import refuse_changing_buffers
from fedopt.problem import Problem
from fedopt.stacking import kernels
from fedopt.threads import keep_freed_memory

# The most that a stack's unsummed updates take on a CPU. Larger tensors are paged in anew each time.
SINGLE_UPDATE_BYTES = 24 << 20


@dataclass(frozen=True)
class Outcome:
    reply: Reply
    memory: Tensors  # a row for each of the reply's clients, to keep once the server accepts it


class Trainer:
    """Keeps nothing from one task to the next. Any number of threads may call `train`."""

    def __init__(self, problem: Problem, population: Population, cohort: int = 1) -> None:
        """`population` must be on the problem's device. `cohort` is one thread's share of a round."""
        keep_freed_memory()
        faults = problem.config.faults
        self._faulty = FaultyClients(faults, problem, population) if faults else None
        self.problem, self.population = problem, self._faulty.population if self._faulty else population
        self.path = choose_path(problem, self.population, cohort)
        self._capacity = self.path.capacity
        self._ragged = bool(np.ptp(np.diff(self.population.offsets)) > 1)
        if problem.device.type == "cpu" and not problem.config.summable:
            row_bytes = problem.layout.size * problem.layout.dtype.itemsize
            self._capacity = min(self._capacity, max(1, SINGLE_UPDATE_BYTES // row_bytes))
        if problem.config.privacy:
            refuse_changing_buffers(problem, population)
        self.cancelled = threading.Event()  # set it to make `train` raise CancelledError
        self.alone = False  # set it if no other thread of the process computes during `train`
        self._thread = threading.local()

    def steps(self, round: int, clients: np.ndarray) -> np.ndarray:
        settings, sizes = self.problem.config.client, self.population.sizes(clients)
        if settings.epochs is None:
            steps = np.full_like(sizes, settings.steps)
        else:
            steps = settings.epochs * batches_per_epoch(
                sizes, settings.batch_size, self.path.batching.smallest
            )
        return self._faulty.steps(clients, steps) if self._faulty else steps

    def stacks(self, round: int, clients: np.ndarray, workers: int) -> list[np.ndarray]:
        """Split a cohort into stacks of similar clients, the longest first, to keep `workers` busy."""
        if self._faulty and (slow := self._faulty.straggles(clients)).any() and not slow.all():
            # Apart, because a pass over all examples needs a stack in order of size as well as of steps.
            return self.stacks(round, clients[~slow], workers) + self.stacks(round, clients[slow], workers)
        sizes, steps = self.population.sizes(clients), self.steps(round, clients)
        order = np.lexsort((clients, -sizes, -steps))
        too_small = sizes[order] < self.path.batching.smallest
        alone, order = list(clients[order[too_small], None]), order[~too_small]
        if not len(order):
            return alone
        clients, batch = clients[order], self.problem.config.client.batch_size
        widths = sizes[order] if isinstance(batch, str) else np.minimum(sizes[order], batch)
        stacks = split(steps[order].tolist(), widths.tolist(), workers, self._capacity, self.path.costs)
        return [clients[stack] for stack in stacks] + alone

    def train(self, task: Task, clients: np.ndarray, memory: Tensors) -> list[Outcome]:
        """Train one of `stacks`. A client that fails is a reply too, and spoils no other."""
        if len(clients) <= self._capacity:
            try:
                bf16 = self.problem.config.client.precision == "bf16"
                with kernels.allowed(self.alone, bf16, self._ragged):
                    return [self._train(task, clients, memory)]
            except CancelledError:
                raise
            except Exception as error:
                if isinstance(error, torch.OutOfMemoryError):  # later stacks stay smaller too
                    self._capacity, self._thread.copies = max(1, len(clients) // 2), None
                if len(clients) == 1:
                    return [Outcome(Failure(int(clients[0]), describe(error), error=error), {})]
        halves = (slice(len(clients) // 2), slice(len(clients) // 2, None))
        return [
            outcome
            for half in halves
            for outcome in self.train(
                task, clients[half], {name: rows[half] for name, rows in memory.items()}
            )
        ]

    @torch.no_grad()
    def _train(self, task: Task, clients: np.ndarray, memory: Tensors) -> Outcome:
        if (size := int(self.population.sizes(clients).min())) < self.path.batching.smallest:
            reason = (
                "it has one example, and the model needs batches of two" if size else "it has no examples"
            )
            return Outcome(Failure(int(clients[0]), reason, FailureKind.UNUSABLE_DATA), {})
        if getattr(self._thread, "copies", None) is None:
            self._thread.copies = self.path.make_copies(max(self._capacity, len(clients)))
        copies, config = self._thread.copies, self.problem.config
        copies.load(task.weights, len(clients))
        work = LocalWork(
            self.problem,
            task,
            self.population,
            clients,
            self.steps(task.round, clients),
            copies,
            self.path.batching,
            {name: rows.to(self.problem.device, copy=True) for name, rows in memory.items()},
            self.cancelled,
        )
        tensors = config.algorithm.client_update(work)
        for name, rows in zip(("buffers", "counters"), copies.buffer_changes(), strict=True):
            if name not in tensors:
                tensors[name] = weighted_sum(rows, work.mean_weights).unsqueeze(0) if task.summed else rows
        if task.summed and not all(map(is_finite, [*tensors.values(), *work.stats.values()])):
            # The sum hides who spoiled it, so the engine gets the rows.
            return self._train(replace(task, summed=False), clients, memory)
        if self._faulty:
            self._faulty.spoil(clients, tensors)
        for transform in config.transforms:
            tensors = transform.encode(tensors, work)
        updates = Updates(task.round, clients.tolist(), work.examples, tensors, work.stats, task.summed)
        return Outcome(updates, work.memory)
