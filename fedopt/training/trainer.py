"""Turns a task into updates, for whichever clients' data it holds."""

from __future__ import annotations

import logging
import threading
import warnings
from concurrent.futures import CancelledError
from dataclasses import dataclass, replace

import numpy as np
import torch

from fedopt.backends.base import MustSplitError
from fedopt.backends.effects import storage
from fedopt.backends.effects.state import UnexpectedEffectError, shared_changes, shared_state
from fedopt.backends.effects.storage import MODULE_STATE
from fedopt.backends.problem import Problem
from fedopt.backends.stacked import kernels
from fedopt.backends.stacked.stack import TracedStack
from fedopt.core import seeds
from fedopt.core.errors import SettingsError, describe
from fedopt.core.messages import Failure, FailureKind, Reply, Task, Tensors, Updates, is_finite, weighted_sum
from fedopt.core.threads import keep_freed_memory
from fedopt.data.population import Population
from fedopt.faults.settings import FaultyClients
from fedopt.models.copying import stop_sharing_frozen
from fedopt.privacy.buffers import refuse_changing_buffers
from fedopt.training.backend import Path, choose_backend
from fedopt.training.batches import batches_per_epoch
from fedopt.training.stacks import split
from fedopt.training.work import LocalWork

log = logging.getLogger(__name__)

# The most that a stack's unsummed updates take on a CPU. Larger tensors are paged in anew each time.
SINGLE_UPDATE_BYTES = 24 << 20


@dataclass(frozen=True)
class Outcome:
    reply: Reply
    memory: Tensors  # a row for each of the reply's clients, to keep once the server accepts it


class Trainer:
    """Keeps nothing of a client from one task to the next."""

    def __init__(self, problem: Problem, population: Population, cohort: int = 1) -> None:
        """`population` must be on the problem's device. `cohort` is one thread's share of a round."""
        keep_freed_memory()
        faults = problem.config.faults
        self._faulty = FaultyClients(faults, problem, population) if faults else None
        self.problem, self.population = problem, self._faulty.population if self._faulty else population
        self._cohort, self._ragged = cohort, bool(np.ptp(np.diff(self.population.offsets)) > 1)
        self._use(choose_backend(problem, self.population, cohort))
        if problem.config.privacy:
            refuse_changing_buffers(problem, population)
        self.cancelled = threading.Event()  # set it to make `train` raise CancelledError
        self.alone = False  # set it if no other thread of the process computes during `train`

    def refresh(self) -> str | None:
        """Between rounds: choose the path anew if what users' code reads has changed, and name that."""
        if not (changed := self.shared.changed()):
            return None
        name = self.shared.title(changed[0])
        self._use(
            self.path if self.path.serial else choose_backend(self.problem, self.population, self._cohort)
        )
        return name

    def serialize(self, effect: UnexpectedEffectError) -> None:
        """Once no `attempt` is running: undo the effect, and take no more chances."""
        self.shared.restore()
        stop_sharing_frozen(self.problem.model)
        effects = replace(self.path.effects, shared=effect.shared)
        self._use(replace(self.path, effects=effects).as_serial(self.problem, effect.reason))
        log.info("from now on: %s", self.path.summary)

    def _use(self, path: Path) -> None:
        problem = self.problem
        if problem.config.privacy and (reason := path.effects.shared or path.effects.lasting):
            raise SettingsError(f"model: {reason} in training, and privacy lets clients remember nothing")
        self.path, self._capacity = path, path.capacity
        self.shared, self._thread = shared_state(problem), threading.local()
        if problem.device.type == "cpu" and not problem.config.summable:
            row_bytes = problem.layout.size * problem.layout.dtype.itemsize
            self._capacity = min(self._capacity, max(1, SINGLE_UPDATE_BYTES // row_bytes))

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
        try:
            return self.attempt(task, clients, memory)
        except UnexpectedEffectError as effect:
            self.serialize(effect)
            return self.attempt(task, clients, memory)

    def attempt(self, task: Task, clients: np.ndarray, memory: Tensors) -> list[Outcome]:
        """`train` for any number of threads or forks at once. It may raise UnexpectedEffectError."""
        config, device = self.problem.config, self.problem.device
        if self.path.serial:
            with seeds.seeded(seeds.derive(config.seed, "user code", task.round, clients[0]), device):
                summed = task.summed and not self.path.effects.shared  # a sum that is not finite is redone
                return self._isolating(replace(task, summed=summed), clients, memory)
        if not self.path.effects.has_code:
            return self._isolating(task, clients, memory)
        generators = _generators(device)
        outcomes = self._isolating(task, clients, memory)
        if self.shared.changed():
            raise UnexpectedEffectError(
                "it changes frozen weights", shared_changes(self.problem, self.shared)
            )
        if _generators(device) != generators:
            raise UnexpectedEffectError("it draws random numbers")
        return outcomes

    def _isolating(
        self, task: Task, clients: np.ndarray, memory: Tensors, plain: bool = False
    ) -> list[Outcome]:
        """A stack that fails is halved, and a single client gets a last try through plain autograd."""
        unexplained = None
        if len(clients) <= self._capacity:
            try:
                bf16 = self.problem.config.client.precision == "bf16"
                with kernels.allowed(self.alone, bf16, self._ragged):
                    return [self._train(task, clients, memory, plain)]
            except (CancelledError, UnexpectedEffectError):
                raise
            except (Exception, SystemExit) as error:
                was_stacked = not plain and isinstance(getattr(self._thread, "copies", None), TracedStack)
                if isinstance(error, torch.OutOfMemoryError):  # later stacks stay smaller too
                    self._capacity, self._thread.copies = max(1, len(clients) // 2), None
                elif not isinstance(error, MustSplitError):
                    unexplained = describe(error)
                if len(clients) == 1 and not was_stacked:
                    return [Outcome(Failure(int(clients[0]), describe(error), error=error), {})]
        halves = (
            [slice(len(clients) // 2), slice(len(clients) // 2, None)] if len(clients) > 1 else [slice(1)]
        )
        outcomes = [
            outcome
            for half in halves
            for outcome in self._isolating(
                task, clients[half], {name: rows[half] for name, rows in memory.items()}, len(clients) == 1
            )
        ]
        if unexplained and not any(isinstance(outcome.reply, Failure) for outcome in outcomes):
            warnings.warn(
                f"a stack of clients failed, and each trained without it: {unexplained}", stacklevel=1
            )
        return outcomes

    @torch.no_grad()
    def _train(self, task: Task, clients: np.ndarray, memory: Tensors, plain: bool) -> Outcome:
        if (size := int(self.population.sizes(clients).min())) < self.path.batching.smallest:
            reason = (
                "it has one example, and the model needs batches of two" if size else "it has no examples"
            )
            return Outcome(Failure(int(clients[0]), reason, FailureKind.UNUSABLE_DATA), {})
        if not plain and getattr(self._thread, "copies", None) is None:
            self._thread.copies = self.path.make_stack(max(self._capacity, len(clients)))
        copies, config = self.path.plain(self.problem) if plain else self._thread.copies, self.problem.config
        copies.load(task.weights, len(clients))
        copies.load_module_state(storage.from_rows(memory))
        work = LocalWork(
            self.problem,
            task,
            self.population,
            clients,
            self.steps(task.round, clients),
            copies,
            self.path.batching,
            {
                k: v.to(self.problem.device, copy=True)
                for k, v in memory.items()
                if not k.startswith(MODULE_STATE)
            },
            self.cancelled,
        )
        tensors = config.algorithm.client_update(work)
        for name, rows in zip(("buffers", "counters"), copies.buffer_changes(), strict=True):
            if name not in tensors:
                tensors[name] = weighted_sum(rows, work.mean_weights).unsqueeze(0) if task.summed else rows
        if task.summed and not all(map(is_finite, [*tensors.values(), *work.stats.values()])):
            # The sum hides who spoiled it, so the engine gets the rows.
            return self._train(replace(task, summed=False), clients, memory, plain)
        if self._faulty:
            self._faulty.spoil(clients, tensors)
        for transform in config.transforms:
            tensors = transform.encode(tensors, work)
        updates = Updates(task.round, clients.tolist(), work.examples, tensors, work.stats, task.summed)
        dumps = [] if config.privacy else copies.dump_module_state()
        kept = storage.as_rows(dumps) if any(dumped is not None for dumped in dumps) else {}
        return Outcome(updates, work.memory | kept)


def _generators(device: torch.device) -> list[object]:
    with seeds.put_back(device):  # so that no other thread has them seeded meanwhile
        return seeds.global_state(device)
