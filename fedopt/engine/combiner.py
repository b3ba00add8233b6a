"""What a round's updates amount to."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import numpy as np

from fedopt.aggregators.base import Aggregate, Aggregation
from fedopt.backends.problem import Problem
from fedopt.core.messages import Task, Tensors, Updates, Weighting
from fedopt.core.threads import ParallelMap
from fedopt.engine.spec import ServerSpec


class Combiner:
    """The configured aggregator, and plain sums of the fields that ask for one."""

    def __init__(self, problem: Problem, spec: ServerSpec, parallel_map: ParallelMap = map) -> None:
        self._problem, self._aggregator, self._parallel_map = problem, spec.settings.aggregator, parallel_map
        self._summed = [name for name, field in spec.fields.items() if field.reduction == "sum"]

    @property
    def weighting(self) -> Weighting | None:
        """How workers may add up updates before it sees them, if at all."""
        return self._aggregator.weighting

    def recall(self, round: int) -> Aggregate | None:
        """The result of a round that was finished before a resume, if it must not be run again."""
        return None

    def start(self, task: Task, cohort: np.ndarray) -> Aggregation:
        aggregation = self._aggregator.start(self._problem, cohort.tolist(), self._parallel_map)
        return _WithSums(aggregation, self._summed) if self._summed else aggregation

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


class _WithSums:
    def __init__(self, aggregation: Aggregation, names: list[str]) -> None:
        self._aggregation, self._names = aggregation, names
        self._sums: Tensors = {}

    def add(self, updates: Updates) -> None:
        tensors = dict(updates.tensors)
        for name in self._names:
            total = tensors.pop(name).sum(0)
            self._sums[name] = self._sums[name].add_(total) if name in self._sums else total
        self._aggregation.add(replace(updates, tensors=tensors))

    def finish(self) -> Aggregate:
        aggregate = self._aggregation.finish()
        return replace(aggregate, tensors=aggregate.tensors | self._sums)
