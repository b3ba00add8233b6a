"""The training loop: one round's work for a stack of clients."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from fedopt import seeds
from fedopt.data.examples import Batch
from fedopt.data.population import Population
from fedopt.layout import Layout, Slot
from fedopt.local.batches import Batches, Batching, batches_per_epoch
from fedopt.local.copies import Copies, Pass, Piece
from fedopt.losses.metrics import hits
from fedopt.messages import Task, Tensors
from fedopt.optim.base import Step
from fedopt.optim.schedules import PLATEAUS, Timed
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
        settings, layout, rates = self.problem.config.client, self.problem.layout, self._rates()
        optimizer, copies, svrg = settings.optimizer, self.copies, settings.svrg
        batches = self._batches(self.steps, settings.shuffle)
        copies.expect(int(batches.sizes[:, 0].sum()))
        if optimizer.plain and not (adjust or settings.clip or svrg) and pull * max(rates) <= 0.5:
            self._loop(batches, partial(self._descend, rates, drift, pull))
            return
        adjust = self._pulling(pull, adjust) if pull else adjust
        unaided = not (adjust or settings.clip or svrg) and drift is None and state is None
        if optimizer.elementwise and unaided and (pieces := copies.pieces()):
            states = [optimizer.init(piece.x, layout) for piece in pieces]
            self._loop(batches, partial(self._step_pieces, rates, pieces, states, Counter()))
            return
        own_state = self.fresh_state() if state is None else state
        if optimizer.along_gradient and not (adjust or svrg) and drift is None:
            self._loop(batches, partial(self._descend_by_norm, rates, own_state))
            return
        x, gradient = copies.weights.parameters, copies.gradients
        snapshot: list[Tensor] = []  # SVRG's point, and the full gradient there
        skipped: Counter[Slot] = Counter()

        def refine(point: Tensor, slope: Tensor, correction: Tensor | None) -> Tensor:
            if correction is not None:
                slope.add_(correction)
            if settings.clip is not None:
                slope.mul_(_shrinkage(torch.linalg.vector_norm(slope, dim=1, keepdim=True), settings.clip))
            if adjust is not None:
                adjust(point, slope)
            return slope

        def take_step(number: int, parts: list[Batch]) -> list[Pass]:
            nonlocal x, gradient, own_state
            if (active := parts[-1].rows.stop) < len(x):
                x, gradient = x[:active], gradient[:active]
                own_state = {name: tensor[:active] for name, tensor in own_state.items()}
            correction = None
            if svrg:
                if (number - 1) % (svrg.snapshot_every or len(rates)) == 0:
                    snapshot[:] = x.clone(), self._own_full_gradients(active)
                correction = snapshot[1][:active] - self._gradient_at(parts, snapshot[0][:active])
            passes = [copies.backward(batch) for batch in parts]
            refine(x, gradient, correction)
            step = Step(
                number,
                rates[number - 1],
                layout,
                _losses(passes),
                lambda point: refine(point, self._gradient_at(parts, point), correction),
                passes[0].unused,
            )
            if optimizer.elementwise and (step.unused or skipped):
                self._step_by_tensor(_cut(layout, x, gradient, own_state), step, skipped)
            else:
                optimizer.step(x, gradient, own_state, step)
            if drift is not None:
                x.sub_(drift[:active], alpha=step.lr)
            return passes

        self._loop(batches, take_step)

    def delta(self) -> Tensor:
        """Start minus end: a row for each client, or their sum if the task asks for that."""
        return self.copies.delta(self.examples if self.task.summed else None)

    def full_gradient(self) -> Tensor:
        """The gradient over all of each client's examples, in the same form as `delta`."""
        batches, shares = self._one_epoch(len(self.clients))
        if self.task.summed:
            shares = shares * self.examples.to(shares)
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

    def _descend(
        self, rates: list[float], drift: Tensor | None, pull: float, number: int, parts: list[Batch]
    ) -> list[Pass]:
        """A plain SGD step, which the backward pass takes without storing a gradient."""
        lr, active = rates[number - 1], parts[-1].rows.stop
        # The pull comes second and shortens the step, which is longer to make up for that.
        passes = [self.copies.descend(batch, lr / (1 - lr * pull)) for batch in parts]
        if pull:
            self.copies.pull(lr * pull, active, passes[0].unused)
        if drift is not None:
            self.copies.weights.parameters[:active].sub_(drift[:active], alpha=lr)
        return passes

    def _descend_by_norm(
        self, rates: list[float], state: Tensors, number: int, parts: list[Batch]
    ) -> list[Pass]:
        settings = self.problem.config.client

        def rate(rows: slice, norm: Tensor, loss: Tensor) -> Tensor:
            whole = rows.stop - rows.start == len(self.clients)
            own = state if whole else {name: tensor[rows] for name, tensor in state.items()}
            step = Step(number, rates[number - 1], self.problem.layout, loss)
            if settings.clip is None:
                return settings.optimizer.rate(norm, own, step)
            shrinkage = _shrinkage(norm, settings.clip)
            return shrinkage * settings.optimizer.rate(norm * shrinkage, own, step)

        return [self.copies.descend_by_norm(batch, partial(rate, batch.rows)) for batch in parts]

    def _step_pieces(
        self,
        rates: list[float],
        pieces: list[Piece],
        states: list[Tensors],
        skipped: Counter[Slot],
        number: int,
        parts: list[Batch],
    ) -> list[Pass]:
        if (active := parts[-1].rows.stop) < len(pieces[0].x):
            pieces[:] = [Piece(slot, x[:active], gradient[:active]) for slot, x, gradient in pieces]
            states[:] = [{name: tensor[:active] for name, tensor in state.items()} for state in states]
        passes = [self.copies.backward(batch) for batch in parts]
        step = Step(number, rates[number - 1], self.problem.layout, _losses(passes), unused=passes[0].unused)
        self._step_by_tensor(zip(pieces, states, strict=True), step, skipped)
        return passes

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
        with self._without_trace(count):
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
            if number % 16 == 0:  # tiny tensors left between large batches would pin the heap's freed gaps
                values = {name: [torch.cat(by_step)] for name, by_step in values.items()}
        shares = batches.weights()
        for name, by_step in values.items():
            table = torch.zeros_like(shares).masked_scatter_(shares > 0, torch.cat(by_step).to(shares))
            self.stats[name] = (table * shares).sum(0)

    @contextmanager
    def _without_trace(self, count: int) -> Iterator[None]:
        """Puts back the first rows' weights, running statistics and gradients."""
        current = [*self.copies.weights.rows(slice(count)), self.copies.gradients[:count]]
        saved = [tensor.clone() for tensor in current]
        yield
        torch._foreach_copy_(current, saved)

    def _gradient_at(self, parts: list[Batch], parameters: Tensor) -> Tensor:
        """The same batches at other parameters."""
        count = len(parameters)
        with self._without_trace(count):
            self.copies.weights.parameters[:count] = parameters
            for batch in parts:
                self.copies.backward(batch)
            return self.copies.gradients[:count].clone()

    def _step_by_tensor(
        self, pieces: Iterable[tuple[Piece, Tensors]], step: Step, skipped: Counter[Slot]
    ) -> None:
        """As in torch, a parameter without a gradient is left alone and its step count stands still."""
        skipped.update(step.unused)
        for (slot, x, gradient), state in pieces:
            if slot not in step.unused:
                own = replace(step, number=step.number - skipped[slot]) if skipped else step
                self.problem.config.client.optimizer.step(x, gradient, state, own)


def _cut(layout: Layout, x: Tensor, gradient: Tensor, state: Tensors) -> Iterator[tuple[Piece, Tensors]]:
    """Row by row, because fused kernels write outside a column slice of several rows."""
    for slot in layout.parameters:
        for row in range(len(x)):
            part = (slice(row, row + 1), slice(slot.start, slot.stop))
            yield Piece(slot, x[part], gradient[part]), {name: tensor[part] for name, tensor in state.items()}


def _losses(passes: list[Pass]) -> Tensor:
    return passes[0].loss if len(passes) == 1 else torch.cat([result.loss for result in passes])


def _shrinkage(norms: Tensor, clip: float) -> Tensor:
    """As in torch's `clip_grad_norm_`."""
    return (clip / (norms + 1e-6)).clamp_(max=1)


def _accuracy(result: Pass, batch: Batch) -> Tensor:
    right = hits(result.scores.flatten(0, 1), batch.targets.flatten(0, 1))
    by_example = right.view(*batch.targets.shape[:2], -1).to(result.loss).mean(2)
    return (by_example if batch.weights is None else by_example * batch.weights).mean(1)
