"""One round, the same under every executor."""

from __future__ import annotations

import math
import time
from typing import Any

import joblib
import numpy as np
import torch

from fedopt.backends.effects.state import Original
from fedopt.backends.problem import Problem
from fedopt.core.errors import DivergedError, SettingsError
from fedopt.core.messages import Task, Tensors, prefixed, under
from fedopt.data.examples import Examples
from fedopt.engine.server_model import ServerModel
from fedopt.engine.strategy import Conduct, Record
from fedopt.executors.base import Executor, RepeatRoundError
from fedopt.losses import metrics
from fedopt.training.evaluator import STRETCH, Evaluator

LONGEST_JOB = 6  # stretches of examples that one thread evaluates at a time


class Engine:
    def __init__(
        self,
        problem: Problem,
        executor: Executor,
        test: Examples | None = None,
        validation: Examples | None = None,
        spare: Examples | None = None,
    ) -> None:
        """`test` and `validation` are held by the server, on the problem's device.

        `spare` is a simulation's training data, for an algorithm that needs inputs when there are neither.
        """
        server = problem.config.server
        self.cohort_size = server.cohort_size(executor.population)
        if self.cohort_size > executor.population:
            raise SettingsError(
                f"server.clients_per_round: {self.cohort_size} is more than the {executor.population} clients"
            )
        if problem.config.faults and not executor.simulated:
            raise SettingsError(
                "faults: they are for simulations. Remove the section to train with real sites."
            )
        server.aggregator.check_run(problem, self.cohort_size)
        self.problem, self.executor = problem, executor
        if (privacy := problem.config.privacy) is None:
            self.conduct = Conduct(problem, executor, self.cohort_size)
        else:
            from fedopt.privacy.strategy import PrivateConduct  # its accountant is slow to import

            self.conduct, spare = PrivateConduct(problem, executor, self.cohort_size, privacy), None
        self.model = ServerModel(problem, validation or test or spare, validated=bool(validation))
        self.round = 0  # the last finished one
        self.stopped_early = False
        self.consistent = True  # False from the server's step until the round is final: no time to checkpoint
        self._held = {"test": test, "validation": validation}
        self._originals = Original.all_in(problem)
        self._evaluator, self._cores = Evaluator(problem), joblib.cpu_count()
        # What the wire would carry. An executor that has a wire reports its own count instead.
        self._upload_bytes = problem.payload()["up"] if problem.config.compression else 0

    @property
    def finished(self) -> bool:
        return self.stopped_early or self.round >= self.problem.config.rounds

    @torch.no_grad()
    def run_round(self) -> Record:
        started, number, config = time.perf_counter(), self.round + 1, self.problem.config
        for original in self._originals:
            original.follow()
        task = Task(number, self.model.weights, self.model.broadcast)
        try:
            collected = self.conduct.collect(task)
        except RepeatRoundError:
            collected = self.conduct.collect(task)
        aggregate, loss = collected.aggregate, collected.loss
        self.consistent = False
        if aggregate is not None:
            known = torch.tensor(math.nan if loss is None else loss, dtype=torch.float64)
            self.model.step(number, aggregate, known, self.executor.population, self.executor.parallel_map)
        self.conduct.commit(number, collected.accepted)

        name = self.executor.name
        clients: dict[str, Any] = {
            "round": number,
            "clients": [name(client) for client in collected.accepted],
        }
        if aggregate is not None and aggregate.shares is not None:
            clients["weights"] = aggregate.shares.tolist()
        if collected.refused:
            clients["refused"] = {name(client): reason for client, reason in collected.refused.items()}
        figures = {} if loss is None else {"train_loss": loss}
        due = number == config.rounds or (config.evaluate_every > 0 and number % config.evaluate_every == 0)
        if due:
            figures |= self._evaluate(number, clients)
        self.stopped_early = self.model.observe(figures)
        if self.stopped_early:  # the published model may have gone back to the best one
            figures |= self._evaluate(number, clients)
        self.executor.finish_round()
        self.round, self.consistent = number, True
        row = {
            "round": number,
            "seconds": time.perf_counter() - started,
            "clients": len(collected.accepted),
            "train_loss": None,
            **collected.shown,
            **figures,
        }
        if self._upload_bytes:
            row["bytes_up"] = self._upload_bytes * len(collected.accepted)
        return self.conduct.disclose(Record(row | self.executor.traffic(), clients))

    def state(self) -> Tensors:
        return {
            "progress": torch.tensor([self.round, self.stopped_early]),
            **prefixed("server", self.model.state()),
            **prefixed("conduct", self.conduct.state()),
            **prefixed("executor", self.executor.state() if self.conduct.checkpoints_executor else {}),
        }

    def restore(self, state: Tensors) -> None:
        self.round, self.stopped_early = int(state["progress"][0]), bool(state["progress"][1])
        self.conduct.restore(under("conduct", state))
        self.model.restore(under("server", state))
        self.executor.restore(under("executor", state))

    def _evaluate(self, round: int, clients: dict[str, Any]) -> dict[str, float]:
        weights = self.model.published
        sums = {split: self._tally(examples) for split, examples in self._held.items() if examples}
        if local := self.conduct.evaluate(Task(round, weights)):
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
        size = STRETCH * min(LONGEST_JOB, -(-count // (STRETCH * self._cores)))
        shares = (np.arange(at, min(at + size, count)) for at in range(0, count, size))
        return metrics.merge(
            self.executor.parallel_map(lambda own: self._evaluator.tally(weights, examples, own), shares)
        )
