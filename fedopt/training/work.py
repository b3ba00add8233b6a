"""The training loop: one round's work for a stack of clients."""

from __future__ import annotations

import threading
from concurrent.futures import CancelledError
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from torch import Tensor

from fedopt.backends.base import ModelStack, Pass
from fedopt.backends.problem import Problem
from fedopt.core import seeds
from fedopt.core.messages import Task, Tensors
from fedopt.data.examples import Batch
from fedopt.data.population import Population
from fedopt.losses.metrics import hits
from fedopt.optim.schedules import PLATEAUS, Timed
from fedopt.training.batches import Batches, Batching, batches_per_epoch
from fedopt.training.stepping import Adjust, Stepping, TakeStep, without_trace


@dataclass
class LocalWork:
    """What an algorithm's `client_update` is handed. Clients are ordered by falling step count."""

    problem: Problem
    task: Task
    population: Population
    clients: np.ndarray
    steps: np.ndarray  # how many local steps each client takes
    copies: ModelStack
    batching: Batching
    memory: Tensors  # `[clients, ...]`, zero or absent for newcomers; kept if the server accepts the update
    cancelled: threading.Event
    stats: Tensors = field(default_factory=dict)

    @property
    def examples(self) -> Tensor:
        return torch.from_numpy(self.population.sizes(self.clients))

    @property
    def mean_weights(self) -> Tensor:
        """What each client weighs in the server's mean."""
        return self.problem.config.server.aggregator.mean_weights(self.examples)

    def rates(self) -> Tensor:
        """The client optimizer's `lr` after its schedule, for each local step, in float64."""
        return torch.tensor(self._rates(), dtype=torch.float64)

    def fresh_state(self) -> Tensors:
        """The client optimizer's, a row for each client."""
        optimizer, count = self.problem.config.client.optimizer, len(self.clients)
        x = self.copies.starting_point() if optimizer.along_gradient else self.copies.weights.parameters
        state = optimizer.init(x, self.problem.layout)
        return state if len(x) == count else {k: v.repeat_interleave(count, 0) for k, v in state.items()}

    def run_steps(
        self,
        adjust: Adjust | None = None,
        drift: Tensor | None = None,
        state: Tensors | None = None,
        pull: float = 0,
    ) -> None:
        """Train with the client optimizer, from a fresh state or from `state`, which is updated in place.

        `adjust` changes each gradient before the optimizer sees it. `drift`, `[clients, P]`, goes around
        the optimizer and its momentum: every step ends with x -= lr drift. `pull` adds that many times the
        change since the server's model to each gradient, as an `adjust` could at a higher cost.
        """
        settings, rates, copies = self.problem.config.client, self._rates(), self.copies
        optimizer, stepping = settings.optimizer, Stepping(self.problem, copies, rates)
        batches = self._batches(self.steps, settings.shuffle)
        copies.expect(int(batches.sizes[:, 0].sum()))
        as_it_is = not (adjust or settings.svrg)  # the batch's gradient
        alone = as_it_is and not pull and drift is None  # nothing else moves the parameters
        if as_it_is and optimizer.plain and not settings.clip and pull * max(rates) <= 0.5:
            take_step = stepping.plainly(drift, pull)
        elif alone and optimizer.along_gradient:
            take_step = stepping.by_norm(self.fresh_state() if state is None else state, len(self.clients))
        elif alone and optimizer.elementwise and not (settings.clip or state) and (pieces := copies.pieces()):
            take_step = stepping.by_pieces(pieces)
        else:
            take_step = stepping.on_flat_vectors(
                self.fresh_state() if state is None else state,
                self._pulling(pull, adjust) if pull else adjust,
                drift,
                self._own_full_gradients,
            )
        self._loop(batches, take_step)

    def delta(self) -> Tensor:
        """Start minus end: a row for each client, or their sum if the task asks for that."""
        return self.copies.delta(self.mean_weights if self.task.summed else None)

    def full_gradient(self) -> Tensor:
        """The gradient over all of each client's examples, in the same form as `delta`."""
        batches, shares = self._one_epoch(len(self.clients))
        if self.task.summed:
            shares = shares * self.mean_weights.to(shares)
        total = shares.new_zeros(1 if self.task.summed else len(self.clients), self.problem.layout.size)
        self._loop(
            batches,
            lambda number, parts: [
                self.copies.accumulate(b, shares[number - 1, b.rows], total) for b in parts
            ],
        )
        return total

    def _pulling(self, pull: float, adjust: Adjust | None) -> Adjust:
        anchor = pull * self.task.weights.parameters

        def pulled(x: Tensor, gradient: Tensor) -> object:
            gradient.add_(x, alpha=pull).sub_(anchor)
            return adjust and adjust(x, gradient)

        return pulled

    def _rates(self) -> list[float]:
        config, count = self.problem.config, int(self.steps[0])
        schedule, lr = config.client.schedule, config.client.optimizer.lr
        plateaus = int(self.task.broadcast.get(PLATEAUS, 0))
        rate = partial(schedule.at, lr, self.task.round, config.rounds, plateaus)
        if not isinstance(schedule, Timed) or schedule.clock == "round":
            return [rate()] * count
        return [rate(number, config.client.steps or count) for number in range(1, count + 1)]

    def _one_epoch(self, count: int) -> tuple[Batches, Tensor]:
        """The examples of the first `count` clients in order, and each batch's share of its client's."""
        sizes = self.population.sizes(self.clients[:count])
        needed = batches_per_epoch(sizes, self.problem.config.client.batch_size, self.batching.smallest)
        # A straggler stands behind smaller clients, which then read on, for no share, until it is through.
        batches = self._batches(np.maximum.accumulate(needed[::-1])[::-1], shuffle=False)
        shares = batches.weights()
        shares *= torch.from_numpy(np.arange(len(shares))[:, None] < needed).to(shares)
        return batches, shares / shares.sum(0)

    def _own_full_gradients(self, count: int) -> Tensor:
        batches, shares = self._one_epoch(count)
        total = torch.zeros_like(self.copies.gradients)
        with without_trace(self.copies, count):
            for share, parts in zip(shares, batches, strict=True):
                if self.cancelled.is_set():
                    raise CancelledError
                for batch in parts:
                    self.copies.accumulate(batch, share[batch.rows], total)
        return total

    def _batches(self, steps: np.ndarray, shuffle: bool) -> Batches:
        """For the first clients, as many as `steps` has entries."""
        problem, clients = self.problem, self.clients[: len(steps)]
        return Batches(
            self.population,
            clients,
            steps,
            problem.config.client.batch_size,
            seeds.client_seeds(problem.config.seed, "training", self.task.round, clients),
            shuffle,
            self.batching,
            problem.device,
            problem.layout.dtype,
        )

    def _loop(self, batches: Batches, take_step: TakeStep) -> None:
        with_accuracy = self.problem.config.server.aggregator.needs_accuracy
        values: dict[str, list[Tensor]] = {"loss": [], **({"accuracy": []} if with_accuracy else {})}
        for number, parts in enumerate(batches, 1):
            if self.cancelled.is_set():
                raise CancelledError
            for batch, result in zip(parts, take_step(number, parts), strict=True):
                values["loss"].append(result.loss)
                if with_accuracy:
                    values["accuracy"].append(_accuracy(result, batch))
            if number % 16 == 0:  # tiny tensors left between large batches would pin the heap's freed gaps
                values = {name: [torch.cat(by_step)] for name, by_step in values.items()}
        shares = batches.weights()
        for name, by_step in values.items():
            table = torch.zeros_like(shares).masked_scatter_(shares > 0, torch.cat(by_step).to(shares))
            self.stats[name] = (table * shares).sum(0)


def _accuracy(result: Pass, batch: Batch) -> Tensor:
    right = hits(result.scores.flatten(0, 1), batch.targets.flatten(0, 1))
    by_example = right.view(*batch.targets.shape[:2], -1).to(result.loss).mean(2)
    return (by_example if batch.weights is None else by_example * batch.weights).mean(1)
