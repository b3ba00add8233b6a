"""One round, the same under every executor."""

from __future__ import annotations

import logging
import math
import time
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedopt import seeds
from fedopt.aggregators.base import Aggregate
from fedopt.data.examples import Examples
from fedopt.engine.door import NOT_FINITE, Door
from fedopt.engine.server_model import ServerModel
from fedopt.errors import DivergedError, RunError, SettingsError
from fedopt.executors.base import Executor
from fedopt.local.evaluator import Evaluator
from fedopt.losses import metrics
from fedopt.messages import Task, Tensors, prefixed, under
from fedopt.problem import Problem

log = logging.getLogger(__name__)

EVALUATION_SHARE = 1024  # examples in one thread's job
NAMED_IN_MESSAGES = 5


@dataclass(frozen=True)
class Record:
    row: dict[str, Any]  # a line of metrics.jsonl
    clients: dict[str, Any]  # a line of clients.jsonl: who counted, who did not, and their own figures


class Engine:
    def __init__(
        self,
        problem: Problem,
        executor: Executor,
        test: Examples | None = None,
        validation: Examples | None = None,
    ) -> None:
        """`test` and `validation` are held by the server, on the problem's device."""
        server = problem.config.server
        self.cohort_size = server.cohort_size(executor.population)
        if self.cohort_size > executor.population:
            raise SettingsError(
                f"server.clients_per_round: {self.cohort_size} is more than the {executor.population} clients"
            )
        if server.quorum > self.cohort_size:
            raise SettingsError(
                f"server.quorum: {server.quorum} is more than the {self.cohort_size} clients a round"
            )
        self.problem, self.executor = problem, executor
        self.model = ServerModel(problem)
        self.round = 0  # the last finished one
        self.stopped_early = False
        self.consistent = True  # False from the server's step until the round is final: no time to checkpoint
        self._held = {"test": test, "validation": validation}
        self._evaluator = Evaluator(problem)
        self._warned: set[tuple[int, str]] = set()

    @property
    def finished(self) -> bool:
        return self.stopped_early or self.round >= self.problem.config.rounds

    @torch.no_grad()
    def play_round(self) -> Record:
        started, number, config = time.perf_counter(), self.round + 1, self.problem.config
        aggregate, loss, refused = self._collect(number)
        self.consistent = False
        self.model.step(number, aggregate, loss, self.executor.population)
        self.executor.settle(number, aggregate.clients)

        name = self.executor.name
        clients: dict[str, Any] = {"round": number, "clients": [name(client) for client in aggregate.clients]}
        if aggregate.shares is not None:
            clients["weights"] = aggregate.shares.tolist()
        if refused:
            clients["refused"] = {name(client): reason for client, reason in refused.items()}
        figures = {"train_loss": float(loss)}
        due = number == config.rounds or (config.evaluate_every > 0 and number % config.evaluate_every == 0)
        if due:
            figures |= self._evaluate(number, clients)
        self.stopped_early = self.model.observe(figures)
        if self.stopped_early and not due:
            figures |= self._evaluate(number, clients)
        self.round, self.consistent = number, True
        row = {"round": number, "seconds": time.perf_counter() - started, "clients": len(aggregate.clients)}
        return Record({**row, **figures, **self.executor.traffic()}, clients)

    def state(self) -> Tensors:
        return {
            "progress": torch.tensor([self.round, self.stopped_early]),
            **prefixed("server", self.model.state()),
            **prefixed("executor", self.executor.state()),
        }

    def restore(self, state: Tensors) -> None:
        self.round, self.stopped_early = int(state["progress"][0]), bool(state["progress"][1])
        self.model.restore(under("server", state))
        self.executor.restore(under("executor", state))

    def _sample(self, round: int) -> np.ndarray:
        available = self.executor.available(round)
        rng = seeds.generator(self.problem.config.seed, "cohort", round)
        places = rng.choice(len(available), min(self.cohort_size, len(available)), replace=False)
        return np.array([available[place] for place in sorted(places.tolist())], dtype=np.int64)

    def _collect(self, round: int) -> tuple[Aggregate, Tensor, dict[int, str]]:
        config, executor = self.problem.config, self.executor
        aggregator = config.server.aggregator
        summed = (
            executor.can_sum and aggregator.summable and config.algorithm.summable and not config.transforms
        )
        task = Task(round, self.model.weights, self.model.broadcast, summed)
        cohort = self._sample(round)
        door, aggregation = Door(self.problem, task, cohort.tolist()), aggregator.start(self.problem)
        losses, examples = [], []
        executor.submit(task, cohort)
        for reply in executor.poll():
            if (updates := door.admit(reply)) is not None:
                aggregation.add(updates)
                losses.append(updates.stats["loss"])
                examples.append(updates.examples)
        door.close()
        self._require_quorum(sum(map(len, examples)), door.refused)
        for client, reason in door.refused.items():
            # A simulated client fails the same way whenever it is sampled; clients.jsonl has every time.
            if not executor.can_sum or (client, reason) not in self._warned:
                self._warned.add((client, reason))
                log.warning("round %d: client %s is left out: %s", round, executor.name(client), reason)
        weights = torch.cat(examples).double()
        return aggregation.finish(), torch.cat(losses).cpu().double() @ weights / weights.sum(), door.refused

    def _require_quorum(self, usable: int, refused: dict[int, str]) -> None:
        quorum = self.problem.config.server.quorum
        if usable >= quorum:
            return
        named = list(refused.items())[:NAMED_IN_MESSAGES]
        reasons = "; ".join(f"client {self.executor.name(client)}: {reason}" for client, reason in named)
        count = f"only {usable} usable updates for a quorum of {quorum}" if usable else "no usable update"
        failure = DivergedError if set(refused.values()) == {NOT_FINITE} else RunError
        raise failure(f"{count} ({reasons}{'; ...' if len(refused) > len(named) else ''})")

    def _evaluate(self, round: int, clients: dict[str, Any]) -> dict[str, float]:
        weights = self.model.published
        sums = {split: self._tally(examples) for split, examples in self._held.items() if examples}
        if local := self.executor.evaluate(Task(round, weights)):
            sums["local_test" if "test" in sums else "test"] = metrics.merge(local[c] for c in sorted(local))
            clients["test"] = {
                self.executor.name(client): {"examples": int(own["examples"]), **metrics.summarize(own)}
                for client, own in sorted(local.items())
            }
        figures = {
            f"{split}_{k}": v for split, own in sums.items() for k, v in metrics.summarize(own).items()
        }
        for split, examples in self._held.items():
            if examples and not math.isfinite(figures[f"{split}_loss"]):
                raise DivergedError(f"the {split} loss is {figures[f'{split}_loss']}")
        return figures

    def _tally(self, examples: Examples) -> Tensors:
        weights, count = self.model.published, len(examples)
        shares = (
            np.arange(at, min(at + EVALUATION_SHARE, count)) for at in range(0, count, EVALUATION_SHARE)
        )
        return metrics.merge(
            self.executor.spread(lambda own: self._evaluator.tally(weights, examples, own), shares)
        )
