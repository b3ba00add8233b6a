"""Chooses the quickest backend that gives autograd's result, and clips and sums its rows."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedopt.backends.base import MustSplitError
from fedopt.backends.clipping.base import RowBackend
from fedopt.backends.clipping.general import LoopedRows, MappedRows
from fedopt.backends.clipping.gradients import MARGIN
from fedopt.backends.clipping.traced import TracedRows
from fedopt.backends.context import Context
from fedopt.backends.problem import Problem
from fedopt.backends.stacked.check import TOLERANCE, close, full_precision, vmap_must_not_loop
from fedopt.backends.stacked.graph import NotStackableError
from fedopt.core import seeds
from fedopt.core.layout import Weights
from fedopt.data.examples import Batch, Examples, Sample, map_tensors, tensors_in

TRIAL_ROWS = 3
RAGGED_ROWS = 256  # that are read one by one before those of equal shape are stacked

_trials = threading.Lock()  # a trial changes the process's filters of warnings


class Clipper:
    """One thread's. A row is an example, or one person's examples with their mean loss."""

    def __init__(self, problem: Problem, examples: Examples, traceable: bool, draws: bool) -> None:
        """`traceable`: whether the model has a stacked form. `draws`: whether it uses random numbers."""
        self._problem, self._examples, self._traceable, self._draws = problem, examples, traceable, draws
        self._loop = LoopedRows(problem, draws)
        self.backend: RowBackend | None = None  # chosen on the first rows

    @torch.no_grad()
    def add(
        self,
        total: Tensor,
        weights: Weights,
        rows: np.ndarray,
        clip: float,
        seed: int,
        contexts: Sequence[Context] = (),
    ) -> Tensor:
        """Add each row's gradient, scaled down to a norm of at most `clip`. Returns the sum of their losses.

        A row whose gradient is not finite adds nothing, since a failure would show that it is there.

        Args:
            total: the flat vector to add to.
            weights: one model's.
            rows: `[rows, examples of each]`, as indices.
            clip: the largest L2 norm.
            seed: for dropout and augmentation.
            contexts: one, if the method has a `client_loss`.
        """
        self._loop.contexts, loss = contexts, total.new_zeros(())
        if not len(rows):
            return loss
        row_seeds = seeds.scramble(np.array([seed], np.uint64), np.arange(len(rows))) >> np.uint64(1)
        with nullcontext() if total.is_cpu else full_precision():
            self.backend = self.backend or self._chosen(weights, rows)
            for sample, own_seeds, count in self._parts(rows, row_seeds):
                batch = self._augmented(_as_batch(sample, own_seeds))
                try:
                    loss += _add_clipped(self.backend, total, weights, batch, count, clip)
                except (NotStackableError, MustSplitError):
                    loss += _add_clipped(self._loop, total, weights, batch, count, clip)
        return loss

    def _parts(self, rows: np.ndarray, row_seeds: np.ndarray) -> Iterator[tuple[Sample, np.ndarray, int]]:
        """The rows of each pass, their seeds, and how many of them are not padding."""
        if not self._examples.uniform:
            for start in range(0, len(rows), RAGGED_ROWS):
                yield from self._alike(*(each[start : start + RAGGED_ROWS] for each in (rows, row_seeds)))
            return
        passes = -(-len(rows) // self._rows_at_once(self._take(rows[:1]).map(lambda tensor: tensor[0])))
        width = -(-len(rows) // passes)
        # Batches vary in size, and oneDNN compiles a kernel for each shape.
        width += -width % (1 << max(0, width.bit_length() - 5))
        for start in range(0, len(rows), width):
            places = np.minimum(np.arange(start, start + width), len(rows) - 1)
            yield self._take(rows[places]), row_seeds[places], min(width, len(rows) - start)

    def _alike(self, rows: np.ndarray, row_seeds: np.ndarray) -> Iterator[tuple[Sample, np.ndarray, int]]:
        """Each row is read by itself, or its padding would depend on the others."""
        pairs = zip(torch.from_numpy(rows), row_seeds.tolist(), strict=True)
        samples = [self._examples.take(index, seed >> 1) for index, seed in pairs]
        by_shape: dict[object, list[int]] = {}
        for place, sample in enumerate(samples):
            by_shape.setdefault(tuple(tensor.shape for tensor in tensors_in(sample)), []).append(place)
        for alike in by_shape.values():
            width = self._rows_at_once(samples[alike[0]])
            for start in range(0, len(alike), width):
                places = alike[start : start + width]
                yield _stacked([samples[place] for place in places]), row_seeds[places], len(places)

    def _augmented(self, batch: Batch) -> Batch:
        if (augment := self._examples.augment) is not None:
            inputs = augment(batch.inputs.flatten(0, 1), batch.seeds >> np.uint64(1), batch.sizes)
            batch.inputs = inputs.unflatten(0, batch.inputs.shape[:2])
        return batch

    def _take(self, rows: np.ndarray) -> Sample:
        index = torch.from_numpy(rows).to(self._examples.stored_on)
        return self._examples.take(index.flatten()).map(lambda tensor: tensor.unflatten(0, rows.shape))

    def _rows_at_once(self, row: Sample) -> int:
        assert self.backend is not None
        try:
            return self.backend.rows_at_once(row)
        except NotStackableError:
            return self._loop.rows_at_once(row)

    def _chosen(self, weights: Weights, rows: np.ndarray) -> RowBackend:
        problem, layout = self._problem, self._problem.layout
        if problem.client_loss is not None or any(slot.dtype != layout.dtype for slot in layout.parameters):
            return self._loop
        samples = [self._examples.take(torch.from_numpy(index)) for index in rows[:TRIAL_ROWS]]
        shapes = [[tensor.shape for tensor in tensors_in(sample)] for sample in samples]
        alike = [sample for sample, own in zip(samples, shapes, strict=True) if own == shapes[0]]
        sample = _stacked((alike * TRIAL_ROWS)[:TRIAL_ROWS])
        # Layers that start at zero would hide whatever comes before them.
        jitter = torch.randn(layout.size, generator=torch.Generator().manual_seed(0), dtype=layout.dtype)
        weights = weights._replace(parameters=weights.parameters + 1e-3 * jitter.to(problem.device))
        expected = _trial(self._loop, weights, sample)
        for kind in [TracedRows, MappedRows] if self._traceable else [MappedRows]:
            with _trials, suppress(Exception), vmap_must_not_loop():  # whatever the reason, the loop is left
                backend: Any = kind(problem, self._draws)
                backend.torch_masks = True
                found = _trial(backend, weights, sample)
                backend.torch_masks = False
                same_draws = not self._draws or (kind is TracedRows and problem.device.type == "cpu")
                pairs = zip(found, expected, strict=True)
                if not same_draws or all(close(*pair, TOLERANCE[layout.dtype][1]) for pair in pairs):
                    return backend
        return self._loop


def _add_clipped(
    backend: RowBackend, total: Tensor, weights: Weights, batch: Batch, count: int, clip: float
) -> Tensor:
    """Of the first `count` rows."""
    losses, gradients = backend.backward(weights, batch)
    if not gradients:
        return losses[:count].sum()
    norms = torch.stack([own.squares() for own in gradients.values()]).sum(0).sqrt_()
    if not (finite := norms.isfinite()).all():
        # Zero times such a gradient is still not finite, so the others go through again.
        if not len(kept := np.flatnonzero(finite[:count].cpu().numpy())):
            return total.new_zeros(())
        places = torch.from_numpy(kept).to(total.device)
        rest = Sample(batch.inputs, batch.targets, batch.weights).map(lambda tensor: tensor[places])
        return _add_clipped(backend, total, weights, _as_batch(rest, batch.seeds[kept]), len(kept), clip)
    factors = (clip / norms.mul_(1 + MARGIN * torch.finfo(norms.dtype).eps)).clamp_(max=1)
    factors[count:] = 0
    for slot, own in gradients.items():
        own.add_to(slot.view(total), factors)
    return losses[:count].sum()


def _trial(backend: RowBackend, weights: Weights, sample: Sample) -> tuple[Tensor, Tensor]:
    """Each row's norm, and a sum of the rows with unequal factors."""
    batch = _as_batch(sample.map(Tensor.clone), np.arange(TRIAL_ROWS, dtype=np.uint64))
    total, gradients = torch.zeros_like(weights.parameters), backend.backward(weights, batch)[1]
    norms = torch.stack([own.squares() for own in gradients.values()]).sum(0).sqrt_()
    for slot, own in gradients.items():
        own.add_to(slot.view(total), torch.arange(1, TRIAL_ROWS + 1).to(total))
    return norms, total


def _stacked(samples: list[Sample]) -> Sample:
    return Sample(*map_tensors(lambda *tensors: torch.stack(tensors), *samples))


def _as_batch(sample: Sample, row_seeds: np.ndarray) -> Batch:
    count, each = tensors_in(sample)[0].shape[:2]
    return Batch(slice(0, count), *sample, np.full(count, each), row_seeds)
