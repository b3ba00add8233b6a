"""Measures a model on examples."""

from __future__ import annotations

import threading

import numpy as np
import torch

from fedopt.data.examples import Examples, tensors_in
from fedopt.layout import Weights
from fedopt.losses import metrics
from fedopt.messages import Tensors
from fedopt.models.base import clone
from fedopt.problem import Problem

BATCH_BYTES = 1 << 20
LARGEST_BATCH = 1024


class Evaluator:
    """Any number of threads may call it."""

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._thread = threading.local()

    @torch.no_grad()
    def tally(self, weights: Weights, examples: Examples, index: np.ndarray) -> Tensors:
        """The sums behind each metric, over the examples at `index`. There must be at least one."""
        if not hasattr(self._thread, "model"):
            self._thread.model = clone(self._problem.model, share_frozen=True).eval()
        model, loss = self._thread.model, self._problem.loss
        self._problem.layout.write(weights, model)
        rows = torch.from_numpy(index)
        size = BATCH_BYTES // sum(tensor.nbytes for tensor in tensors_in(examples.take(rows[:1])))
        tallies = []
        for batch in rows.split(max(8, min(size, LARGEST_BATCH))):
            sample = examples.take(batch)
            tallies.append(
                metrics.tally(loss.forward(model, sample.inputs, sample.targets), sample, len(batch), loss)
            )
        return {name: value.cpu() for name, value in metrics.merge(tallies).items()}
