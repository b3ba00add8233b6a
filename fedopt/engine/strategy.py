"""How a round is conducted: who is asked, what their replies amount to, and what is told of it."""

from __future__ import annotations

import logging
import operator
import statistics
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from fedopt.aggregators.base import Aggregate
from fedopt.backends.problem import Problem
from fedopt.core import seeds
from fedopt.core.errors import DivergedError, RunError, SettingsError
from fedopt.core.messages import FailureKind, Task, Tensors, Updates
from fedopt.core.text import printable
from fedopt.data.sites import SiteSource
from fedopt.engine.validator import UpdateValidator
from fedopt.executors.base import Executor
from fedopt.losses import metrics

log = logging.getLogger(__name__)

NAMED_IN_MESSAGES = 5


@dataclass(frozen=True)
class Collected:
    aggregate: Aggregate | None  # None: the model stays as it is
    loss: float | None  # the clients' training loss, if it may be known
    accepted: list[int]
    refused: dict[int, str]
    shown: dict[str, float] = field(default_factory=dict)  # for the round's row; nothing acts on them


@dataclass(frozen=True)
class Record:
    row: dict[str, Any]  # a line of metrics.jsonl
    clients: dict[str, Any]  # a line of clients.jsonl: who counted, who did not, and their own figures


class Conduct:
    """A cohort of fixed size, the configured aggregator, and nothing withheld. Privacy has its own."""

    tests_locally = True  # whether clients are asked for figures on their own test data
    checkpoints_executor = True
    on_updates: Callable[[Updates], None] | None = None  # is shown each client's accepted update

    def __init__(self, problem: Problem, executor: Executor, cohort_size: int) -> None:
        self.problem, self.executor, self.cohort_size = problem, executor, cohort_size
        self._quorum = problem.config.server.quorum or 1
        if self._quorum > cohort_size:
            raise SettingsError(
                f"server.quorum: {self._quorum} is more than the {cohort_size} clients a round"
            )
        self._summed = executor.can_sum and problem.config.summable
        self._warned: set[tuple[int, str]] = set()

    def collect(self, task: Task) -> Collected:
        """Have a cohort train. Raises RunError if too few updates are usable."""
        cohort = self._sample(task.round)
        server = self.problem.config.server
        aggregation = server.aggregator.start(self.problem, cohort.tolist(), self.executor.parallel_map)
        task = Task(task.round, task.weights, task.broadcast, self._summed and self.on_updates is None)
        validator = self._train(task, cohort, aggregation.add)
        if len(cohort) - len(validator.faults) < self._quorum:
            raise self._too_few(validator)
        self._log_faults(task.round, validator)
        if (
            len(validator.accepted) < self._quorum
        ):  # by simulated drop-outs, which end the round and not the run
            return Collected(None, None, [], validator.refused)
        aggregate = aggregation.finish()
        return Collected(aggregate, self._loss(validator), aggregate.clients, validator.refused)

    def evaluate(self, task: Task) -> dict[int, Tensors]:
        """Each client's metric sums. A simulation on a folder of sites holds back what the sites would."""
        if not self.tests_locally:
            return {}
        config, tallies = self.problem.config, self.executor.evaluate(task)
        path = getattr(config.data, "path", None)
        of_sites = isinstance(config.data, SiteSource) and config.partition and config.partition.keeps_clients
        if self.executor.simulated and of_sites and path and path.is_dir():
            tallies = {
                client: metrics.without_small_counts(own, config.data) for client, own in tallies.items()
            }
        return {client: own for client, own in tallies.items() if own}

    def commit(self, round: int, accepted: Collection[int]) -> None:
        """The round is final."""
        self.executor.commit(round, accepted)

    def summary(self) -> dict[str, str]:
        """Lines for the start-up summary, by label."""
        config, lines = self.problem.config, {}
        if config.compression:
            lines["upload"] = f"{config.compression.name}, {self.problem.payload()['up']:,} bytes a client"
        if config.faults:
            lines["faults"] = config.faults.summary
        return lines

    def disclose(self, record: Record) -> Record:
        """What goes into the history, the run folder and the trackers."""
        return record

    def attach(self, folder: Path) -> None:
        """The run's folder, before it is started or resumed."""

    def saved(self) -> None:
        """The run has stopped, and its last checkpoint is on disk."""

    def state(self) -> Tensors:
        return {}

    def restore(self, state: Tensors) -> None:
        pass

    def _sample(self, round: int) -> np.ndarray:
        available = self.executor.available(round)
        if len(available) > self.cohort_size:
            rng = seeds.generator(self.problem.config.seed, "cohort", round)
            places = rng.choice(len(available), self.cohort_size, replace=False)
            available = [available[place] for place in sorted(places.tolist())]
        return np.array(available, dtype=np.int64)

    def _train(self, task: Task, cohort: np.ndarray, take: Callable[[Updates], None]) -> UpdateValidator:
        config = self.problem.config
        validator = UpdateValidator(self.problem, task, cohort.tolist())
        if config.faults and config.faults.dropout:
            gone = config.faults.drops(config.seed, task.round, cohort)
            validator.refuse(cohort[gone].tolist(), "it dropped out", FailureKind.DROPPED_OUT)
            cohort = cohort[~gone]
        self.executor.submit(task, cohort)
        for reply in self.executor.poll():
            if (updates := validator.admit(reply)) is not None:
                if self.on_updates is not None:
                    self.on_updates(updates)
                take(updates)
        validator.close()
        return validator

    def _loss(self, validator: UpdateValidator) -> float:
        if self.problem.config.server.aggregator.robust:
            return statistics.median(validator.losses)
        return sum(map(operator.mul, validator.losses, validator.examples)) / sum(validator.examples)

    def _log_faults(self, round: int, validator: UpdateValidator) -> None:
        for fault in validator.faults:
            # A simulated client fails the same way whenever it is sampled; clients.jsonl has every time.
            if not (self.executor.simulated and (fault.client, fault.reason) in self._warned):
                self._warned.add((fault.client, fault.reason))
                name = printable(self.executor.name(fault.client))
                log.warning("round %d: client %s is left out: %s", round, name, fault.reason)

    def _too_few(self, validator: UpdateValidator) -> RunError:
        """Its cause is the first exception that a client raised."""
        usable, faults = len(validator.accepted), validator.faults
        named = faults[:NAMED_IN_MESSAGES]
        reasons = "; ".join(f"client {self.executor.name(fault.client)}: {fault.reason}" for fault in named)
        count = (
            f"only {usable} usable updates for a quorum of {self._quorum}" if usable else "no usable update"
        )
        kind = DivergedError if {fault.kind for fault in faults} == {FailureKind.NOT_FINITE} else RunError
        error = kind(f"{count} ({reasons}{'; ...' if len(faults) > len(named) else ''})")
        error.__cause__ = next((fault.error for fault in faults if fault.error is not None), None)
        return error
