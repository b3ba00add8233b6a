"""Measures a model on examples."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor

from fedopt.backends.effects.snapshot import Snapshot
from fedopt.backends.effects.state import ModuleState, observe, shared_state, trial
from fedopt.backends.effects.storage import MODULE_STATE, from_rows
from fedopt.backends.problem import Problem
from fedopt.backends.stacked.check import full_precision
from fedopt.backends.stacked.scorer import Scorer
from fedopt.core import seeds
from fedopt.core.layout import Weights
from fedopt.core.messages import Tensors
from fedopt.data.examples import Examples, tensors_in
from fedopt.losses import metrics
from fedopt.models.copying import clone

BATCH_BYTES = 1 << 20
CHUNK = 1024  # examples. No batch spans two chunks, so batches do not depend on how threads share the work
WORTH_STACKING = 256  # examples


class Evaluator:
    """Any number of threads may call it."""

    def __init__(self, problem: Problem, stack: bool = True) -> None:
        """`stack`: whether it may use the model's stacked form."""
        self._problem, self._stack = problem, stack
        self._lock = threading.RLock()
        self._shared: Snapshot | None = None  # as it stood when the model was last tried

    @torch.no_grad()
    def metric_sums(
        self, weights: Weights, examples: Examples, index: np.ndarray, memory: Tensors | None = None
    ) -> Tensors:
        """The sums behind each metric, over the examples at `index`. There must be at least one.

        `memory` is that of the client whose examples they are.
        """
        with self._lock:
            if self._shared is None or self._shared.changed():
                self._try(examples)
        problem, rows, (state,) = (
            self._problem,
            torch.from_numpy(index),
            from_rows(MODULE_STATE, memory or {}, 1),
        )
        if self._scorer is not None and len(rows) >= WORTH_STACKING and state is None:
            batches = (examples.take(batch) for batch in rows.split(self._scorer.batch_size))
            if (scored := self._scorer.score(weights, batches)) is not None:
                return problem.loss.metric_sums(*scored, len(rows))
        with self._lock if self._effects.shared else nullcontext():
            return metrics.merge(self._by_module(weights, examples, rows, state))

    def _by_module(
        self, weights: Weights, examples: Examples, rows: Tensor, state: Tensor | None
    ) -> Iterator[Tensors]:
        problem, own = self._problem, self._thread
        if not hasattr(own, "model"):
            own.model = clone(problem.model, share_frozen=True).eval()
            own.state = ModuleState(own.model, problem) if self._effects.has_code else None
        size = BATCH_BYTES // sum(tensor.nbytes for tensor in tensors_in(examples.take(rows[:1])))
        problem.layout.write(weights, own.model)
        for chunk in rows.split(CHUNK):
            if own.state is not None:  # so that it does not matter which thread had which examples
                own.state.load(state)
            for batch in chunk.split(max(8, size)):
                sample = examples.take(batch)
                seed = seeds.derive(problem.seed, "evaluation", int(batch[0]))
                with seeds.seeded(seed, problem.device) if self._effects.draws else nullcontext():
                    outputs = problem.loss.forward(own.model, sample.inputs, sample.targets)
                    sums = problem.loss.metric_sums(outputs, sample, len(batch))
                yield sums

    def _try(self, examples: Examples) -> None:
        problem, outputs = self._problem, []
        sample = examples.take(torch.arange(4) % len(examples) if examples.uniform else torch.tensor([0, 0]))

        def step(model: torch.nn.Module) -> None:
            own = sample.map(Tensor.clone)
            outputs.append(problem.loss.forward(model.eval(), own.inputs, own.targets))
            problem.loss.mean(outputs[-1], own.targets, own.weights)

        with trial(problem) as shared, full_precision():
            effects = self._effects = observe(problem, shared, step)
            worthwhile = self._stack and examples.uniform and len(examples) >= WORTH_STACKING
            steady = not (effects.draws or effects.own or effects.shared or effects.doubt)
            usable = worthwhile and steady and isinstance(outputs[0], Tensor)
            if usable:  # on the initial weights
                step(clone(problem.model, share_frozen=True))
            self._scorer = Scorer.derive(problem, sample.inputs, outputs[-1]) if usable else None
        self._shared, self._thread = shared_state(problem, keep=0), threading.local()
