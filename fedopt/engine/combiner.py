"""What a round's updates amount to."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from fedopt.aggregators.base import Aggregate, Aggregation
from fedopt.backends.problem import Problem
from fedopt.core.messages import Task, Tensors, Updates, Weighting
from fedopt.core.threads import ParallelMap
from fedopt.engine.spec import ServerSpec


class Combiner:
    """The configured aggregator, and the other reductions of the fields that ask for one."""

    def __init__(self, problem: Problem, spec: ServerSpec, parallel_map: ParallelMap = map) -> None:
        self._problem, self._aggregator, self._parallel_map = problem, spec.settings.aggregator, parallel_map
        self._weighting = spec.weighting
        self._others = {name: how for name, (_, _, how) in spec.fields.items() if how != "aggregator"}

    @property
    def weighting(self) -> Weighting | None:
        """How workers may add up updates before it sees them, if at all."""
        return self._weighting

    def recall(self, round: int) -> Aggregate | None:
        """The result of a round that was finished before a resume, if it must not be run again."""
        return None

    def start(self, task: Task, cohort: np.ndarray) -> Aggregation:
        aggregation = self._aggregator.start(self._problem, cohort.tolist(), self._parallel_map)
        return _WithOthers(aggregation, self._others) if self._others else aggregation

    def commit(self) -> None:
        """The round is final."""

    def use_folder(self, folder: Path) -> None:
        """The run's folder, before it is started or resumed."""

    def stopped(self) -> None:
        """The run has stopped, and its last checkpoint is on disk."""

    def state(self) -> Tensors:
        return {}

    def restore(self, state: Tensors) -> None:
        pass


class _WithOthers:
    """Keeps from the aggregator the fields that are plainly summed, and those that stay a row a client."""

    def __init__(self, aggregation: Aggregation, reductions: Mapping[str, str]) -> None:
        self._aggregation, self._reductions = aggregation, reductions
        self._sums: Tensors = {}
        self._rows: dict[str, dict[int, torch.Tensor]] = {}

    def add(self, updates: Updates) -> None:
        tensors = dict(updates.tensors)
        for name, reduction in self._reductions.items():
            rows = tensors.pop(name)
            if reduction == "each":
                self._rows.setdefault(name, {}).update(zip(updates.clients, rows, strict=True))
            else:
                self._sums[name] = self._sums[name].add_(rows.sum(0)) if name in self._sums else rows.sum(0)
        self._aggregation.add(replace(updates, tensors=tensors))

    def finish(self) -> Aggregate:
        aggregate = self._aggregation.finish()
        each = {name: torch.stack([rows[c] for c in aggregate.clients]) for name, rows in self._rows.items()}
        return replace(aggregate, tensors=aggregate.tensors | self._sums | each)
