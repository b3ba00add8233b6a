"""The training loop: one round's work for a stack of clients."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable
from concurrent.futures import CancelledError
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from fedopt import seeds
from fedopt.data.examples import Batch
from fedopt.data.population import Population
from fedopt.layout import Slot
from fedopt.local.batches import Batches, Batching, batches_per_epoch
from fedopt.local.copies import Copies, Pass
from fedopt.losses.metrics import hits
from fedopt.messages import Task, Tensors
from fedopt.optim.base import Step
from fedopt.problem import Problem

# Changes the gradient in place, given the parameters and gradient of the rows still training.
Adjust = Callable[[Tensor, Tensor], object]


@dataclass
class LocalWork:
    """What an algorithm's `client_update` is handed. Clients are ordered by falling step count."""

    problem: Problem
    task: Task
    population: Population
    clients: np.ndarray
    steps: np.ndarray  # how many local steps each client takes
    copies: Copies
    batching: Batching
    memory: Tensors  # `[clients, ...]`, zero or absent for newcomers; kept if the server accepts the update
    cancelled: threading.Event
    stats: Tensors = field(default_factory=dict)

    @property
    def examples(self) -> Tensor:
        return torch.from_numpy(self.population.sizes(self.clients))

    def run_steps(self, adjust: Adjust | None = None) -> None:
        """Train with the client optimizer, from a fresh state."""
        settings = self.problem.config.client
        optimizer, copies = settings.optimizer, self.copies
        batches = self._batches(self.steps, settings.shuffle)
        if optimizer.plain and adjust is None and settings.clip is None:
            self._loop(batches, lambda _, parts: [copies.descend(batch, optimizer.lr) for batch in parts])
            return
        x, gradients = copies.weights.parameters, copies.gradients
        state = optimizer.init(x, self.problem.layout)
        skipped: Counter[Slot] = Counter()

        def take_step(number: int, parts: list[Batch]) -> list[Pass]:
            passes = [copies.backward(batch) for batch in parts]
            active = parts[-1].rows.stop
            own, gradient = x[:active], gradients[:active]
            if settings.clip is not None:
                norms = torch.linalg.vector_norm(gradient, dim=1, keepdim=True)
                gradient.mul_((settings.clip / (norms + 1e-6)).clamp_(max=1))
            if adjust is not None:
                adjust(own, gradient)
            loss = torch.cat([result.loss for result in passes])
            step = Step(number, optimizer.lr, self.problem.layout, loss, partial(self._gradient_at, parts))
            own_state = {name: tensor[:active] for name, tensor in state.items()}
            skipped.update(passes[0].unused)
            if skipped and optimizer.elementwise:
                self._step_by_tensor(own, gradient, own_state, step, passes[0].unused, skipped)
            else:
                optimizer.step(own, gradient, own_state, step)
            return passes

        self._loop(batches, take_step)

    def delta(self) -> Tensor:
        """Start minus end: a row for each client, or their sum if the task asks for that."""
        return self.copies.delta(self.examples if self.task.summed else None)

    def full_gradient(self) -> Tensor:
        """The gradient over all of each client's examples, in the same form as `delta`."""
        batch_size = self.problem.config.client.batch_size
        sizes = self.population.sizes(self.clients)
        batches = self._batches(batches_per_epoch(sizes, batch_size, self.batching.smallest), shuffle=False)
        shares = batches.weights()
        if self.task.summed:
            shares = shares * self.examples.to(shares)
        total = shares.new_zeros(1 if self.task.summed else len(sizes), self.problem.layout.size)
        self._loop(
            batches,
            lambda number, parts: [
                self.copies.accumulate(b, shares[number - 1, b.rows], total) for b in parts
            ],
        )
        return total

    def _batches(self, steps: np.ndarray, shuffle: bool) -> Batches:
        problem = self.problem
        return Batches(
            self.population,
            self.clients,
            steps,
            problem.config.client.batch_size,
            seeds.client_seeds(problem.config.seed, "training", self.task.round, self.clients),
            shuffle,
            self.batching,
            problem.device,
            problem.layout.dtype,
        )

    def _loop(self, batches: Batches, take_step: Callable[[int, list[Batch]], list[Pass]]) -> None:
        with_accuracy = self.problem.config.server.aggregator.needs_accuracy
        values: dict[str, list[Tensor]] = {"loss": [], **({"accuracy": []} if with_accuracy else {})}
        for number, parts in enumerate(batches, 1):
            if self.cancelled.is_set():
                raise CancelledError
            for batch, result in zip(parts, take_step(number, parts), strict=True):
                values["loss"].append(result.loss)
                if with_accuracy:
                    values["accuracy"].append(_accuracy(result, batch))
        shares = batches.weights()
        for name, by_step in values.items():
            table = torch.zeros_like(shares).masked_scatter_(shares > 0, torch.cat(by_step).to(shares))
            self.stats[name] = (table * shares).sum(0)

    def _gradient_at(self, parts: list[Batch], parameters: Tensor) -> Tensor:
        """The same batches at other parameters. It leaves no trace in the copies."""
        rows = slice(len(parameters))
        current = [*self.copies.weights.rows(rows), self.copies.gradients[rows]]
        saved = [tensor.clone() for tensor in current]
        current[0].copy_(parameters)
        for batch in parts:
            self.copies.backward(batch)
        gradient = current[-1].clone()
        torch._foreach_copy_(current, saved)
        return gradient

    def _step_by_tensor(
        self,
        x: Tensor,
        gradient: Tensor,
        state: Tensors,
        step: Step,
        unused: tuple[Slot, ...],
        skipped: Counter[Slot],
    ) -> None:
        """As in torch, a parameter without a gradient is left alone and its step count stands still."""
        for slot in step.layout.parameters:
            if slot in unused:
                continue
            # Row by row: fused kernels write outside a column slice of several rows.
            for row in range(len(x)):
                part = (slice(row, row + 1), slice(slot.start, slot.stop))
                self.problem.config.client.optimizer.step(
                    x[part],
                    gradient[part],
                    {name: tensor[part] for name, tensor in state.items()},
                    replace(step, number=step.number - skipped[slot]),
                )


def _accuracy(result: Pass, batch: Batch) -> Tensor:
    right = hits(result.scores.flatten(0, 1), batch.targets.flatten(0, 1))
    by_example = right.view(*batch.targets.shape[:2], -1).to(result.loss).mean(2)
    return (by_example if batch.weights is None else by_example * batch.weights).mean(1)
