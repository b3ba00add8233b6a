"""One round, the same under every executor."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import joblib
import numpy as np
import torch

from fedopt.backends.effects.state import Original
from fedopt.core.errors import DivergedError
from fedopt.core.layout import Weights
from fedopt.core.messages import Answer, Failure, Task, TaskKind, Tensors, Updates, prefixed, under
from fedopt.data.examples import Examples
from fedopt.engine.policy import RoundRecord
from fedopt.engine.server_model import ServerModel
from fedopt.engine.strategy import Collected, RoundStrategy
from fedopt.executors.base import RepeatRoundError
from fedopt.losses import metrics
from fedopt.training.evaluator import CHUNK, Evaluator

log = logging.getLogger(__name__)

LONGEST_JOB = 6  # chunks of examples that one thread evaluates at a time
COMBINER = "conduct"  # what its state is called in a checkpoint


class Engine:
    on_updates: Callable[[Updates], None] | None = None  # is shown each client's accepted update

    def __init__(
        self,
        strategy: RoundStrategy,
        model: ServerModel,
        evaluator: Evaluator,
        test: Examples | None = None,
        validation: Examples | None = None,
    ) -> None:
        """`test` and `validation` are held by the server, on the problem's device."""
        self.strategy, self.model, self.executor = strategy, model, strategy.executor
        self.round = 0  # the last finished one
        self.stopped_early = False
        self.consistent = True  # False from the server's step until the round is final: no time to checkpoint
        self._held = {"test": test, "validation": validation}
        self._originals = Original.all_in(strategy.problem)
        self._evaluator, self._cores = evaluator, joblib.cpu_count()

    @property
    def finished(self) -> bool:
        return self.stopped_early or self.round >= self.strategy.spec.rounds

    @torch.no_grad()
    def run_round(self) -> RoundRecord:
        started, number, spec = time.perf_counter(), self.round + 1, self.strategy.spec
        for original in self._originals:
            original.follow()
        collected = self._collect(Task(number, self.model.weights, self.model.broadcast))
        aggregate, loss = collected.aggregate, collected.loss
        self.consistent = False
        if aggregate is not None:
            known = torch.tensor(math.nan if loss is None else loss, dtype=torch.float64)
            self.model.step(number, aggregate, known, self.executor.population, self.executor.parallel_map)
        self.strategy.combiner.commit()
        self.executor.commit(number, collected.accepted)

        name = self.executor.name
        clients: dict[str, Any] = {
            "round": number,
            "clients": [name(client) for client in collected.accepted],
        }
        if aggregate is not None and aggregate.shares is not None:
            clients["weights"] = aggregate.shares.tolist()
        if collected.refused:
            clients["refused"] = {name(client): reason for client, reason in collected.refused.items()}
        measured = {} if loss is None else {"train_loss": loss}
        due = number == spec.rounds or (spec.evaluate_every > 0 and number % spec.evaluate_every == 0)
        if due:
            measured |= self._evaluate(number, clients)
        self.stopped_early = self.model.observe(measured)
        if self.stopped_early:  # the published model may have gone back to the best one
            measured |= self._evaluate(number, clients)
        self.executor.finish_round()
        self.round, self.consistent = number, True
        row = {
            "round": number,
            "seconds": time.perf_counter() - started,
            "clients": len(collected.accepted),
            "train_loss": None,
            **measured,
        }
        if spec.transforms:  # what a wire would carry; an executor that has one reports its own count
            row["bytes_up"] = spec.upload_bytes * len(collected.accepted)
        return self.strategy.policy.disclose(RoundRecord(row | self.executor.traffic(), clients))

    def state(self) -> Tensors:
        return {
            "progress": torch.tensor([self.round, self.stopped_early]),
            **prefixed("server", self.model.state()),
            **prefixed(COMBINER, self.strategy.combiner.state()),
            **prefixed(
                "executor", self.executor.state() if self.strategy.policy.checkpoints_executor else {}
            ),
        }

    def restore(self, state: Tensors) -> None:
        self.round, self.stopped_early = int(state["progress"][0]), bool(state["progress"][1])
        self.strategy.combiner.restore(under(COMBINER, state))
        self.model.restore(under("server", state))
        self.executor.restore(under("executor", state))

    def use_folder(self, folder: Path) -> None:
        """Called before `restore`, with the run folder, which may keep what `state` does not hold."""
        self.strategy.combiner.use_folder(folder)
        if self.strategy.policy.checkpoints_executor:
            self.executor.use_folder(folder)

    def _collect(self, task: Task) -> Collected:
        while True:
            with suppress(RepeatRoundError):
                return self.strategy.collect(task, self.on_updates)

    def _local_tests(self, round: int, weights: Weights) -> dict[int, Tensors]:
        sums: dict[int, Tensors] = {}
        if not (self.strategy.policy.shows_single_clients and len(testers := self.executor.testers())):
            return sums
        for reply in self.executor.submit(Task(round, weights, kind=TaskKind.EVALUATE), np.asarray(testers)):
            if isinstance(reply, Answer) and reply.tensors:
                try:
                    if not self.executor.simulated:
                        metrics.check(reply.tensors)
                    sums[reply.client] = reply.tensors
                except ValueError as error:
                    reply = Failure(reply.client, str(error))
            if isinstance(reply, Failure):
                name = self.executor.name(reply.client)
                log.warning("round %d: client %s's test is left out: %s", round, name, reply.reason)
        return sums

    def _evaluate(self, round: int, clients: dict[str, Any]) -> dict[str, float]:
        sums = {split: self._metric_sums(examples) for split, examples in self._held.items() if examples}
        if local := self._local_tests(round, self.model.published):
            sums["local_test" if "test" in sums else "test"] = metrics.merge(local[c] for c in sorted(local))
            clients["test"] = {
                self.executor.name(client): {"examples": int(own["examples"]), **metrics.summarize(own)}
                for client, own in sorted(local.items())
            }
        measured = {
            f"{split}_{k}": v for split, own in sums.items() for k, v in metrics.summarize(own).items()
        }
        for split, examples in self._held.items():
            if examples and not math.isfinite(measured[f"{split}_loss"]):
                raise DivergedError(f"the {split} loss is {measured[f'{split}_loss']}")
        return measured

    def _metric_sums(self, examples: Examples) -> Tensors:
        weights, count = self.model.published, len(examples)
        size = CHUNK * min(LONGEST_JOB, -(-count // (CHUNK * self._cores)))
        shares = (np.arange(at, min(at + size, count)) for at in range(0, count, size))
        return metrics.merge(
            self.executor.parallel_map(
                lambda own: self._evaluator.metric_sums(weights, examples, own), shares
            )
        )
