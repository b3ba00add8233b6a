"""Measures a model on examples."""

from __future__ import annotations

import threading
from contextlib import nullcontext
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedopt import seeds
from fedopt.data.examples import Examples, Sample, tensors_in
from fedopt.layout import Weights
from fedopt.losses import metrics
from fedopt.messages import Tensors
from fedopt.models.base import clone
from fedopt.problem import Problem
from fedopt.stacking.scorer import Scorer

BATCH_BYTES = 1 << 20
STRETCH = 1024  # examples that no batch spans, so that jobs of several give the same batches
WORTH_STACKING = 256  # examples


class Evaluator:
    """Any number of threads may call it."""

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._thread = threading.local()
        self._lock = threading.Lock()
        self._draws: bool | None = None  # whether the model is random even in evaluation, once known
        self._scorer: Scorer | None = None

    @torch.no_grad()
    def tally(self, weights: Weights, examples: Examples, index: np.ndarray) -> Tensors:
        """The sums behind each metric, over the examples at `index`. There must be at least one."""
        problem, rows = self._problem, torch.from_numpy(index)
        with self._lock:
            if self._draws is None:
                self._try(examples)
        if self._scorer is not None and len(rows) >= WORTH_STACKING:
            batches = (examples.take(batch) for batch in rows.split(self._scorer.batch_size))
            if (scored := self._scorer.score(weights, batches)) is not None:
                return metrics.tally(*scored, len(rows), problem.loss)
        problem.layout.write(weights, self._model())
        size = BATCH_BYTES // sum(tensor.nbytes for tensor in tensors_in(examples.take(rows[:1])))
        tallies = []
        for batch in chain.from_iterable(stretch.split(max(8, size)) for stretch in rows.split(STRETCH)):
            sample = examples.take(batch)
            seed = seeds.derive(problem.config.seed, "evaluation", int(batch[0]))
            with seeds.seeded(seed, problem.device) if self._draws else nullcontext():
                tallies.append(metrics.tally(self._outputs(sample), sample, len(batch), problem.loss))
        return metrics.merge(tallies)

    def _model(self) -> torch.nn.Module:
        if not hasattr(self._thread, "model"):
            self._thread.model = clone(self._problem.model, share_frozen=True).eval()
        model: torch.nn.Module = self._thread.model
        return model

    def _outputs(self, sample: Sample) -> Any:
        return self._problem.loss.forward(self._model(), sample.inputs, sample.targets)

    def _try(self, examples: Examples) -> None:
        problem = self._problem
        sample = examples.take(torch.arange(4) % len(examples) if examples.uniform else torch.tensor([0, 0]))
        with seeds.seeded(0, problem.device):
            before = seeds.global_state(problem.device)
            outputs = self._outputs(sample.map(Tensor.clone))
            self._draws = seeds.global_state(problem.device) != before
        worthwhile = problem.config.stack and examples.uniform and len(examples) >= WORTH_STACKING
        if worthwhile and not self._draws and isinstance(outputs, Tensor):
            self._scorer = Scorer.derive(problem, sample.inputs, outputs)
