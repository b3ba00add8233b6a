"""A torchmetrics `Metric` as sums: its states are merged as its own distributed mode merges them."""

from __future__ import annotations

import math
import threading
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from fedopt.core.errors import SettingsError
from fedopt.data.examples import map_tensors
from fedopt.losses.outputs import scores
from fedopt.metrics.base import Shape
from fedopt.metrics.batch import ScoredBatch, UnsuitedError, on_host
from fedopt.metrics.sums import (
    KEPT,
    LENGTHS,
    Arrays,
    ClientSums,
    as_tensors,
    is_joined,
    of_client,
)

DTYPES = (torch.float64, torch.float32, torch.int64, torch.int32, torch.uint8, torch.bool)


class Stateful:
    """States that add up are sums. Any other is kept as each batch left it, and reduced at the end."""

    def __init__(self, metric: Any) -> None:
        self._metric, self._lock = metric.clone().cpu(), threading.Lock()
        self._metric.reset()
        self._metric.sync_on_compute = self._metric._to_sync = False
        self._initial = dict(self._metric.metric_state)
        self._reductions = self._metric._reductions
        added = {
            name for name, rule in self._reductions.items() if getattr(rule, "__name__", "") == "dim_zero_sum"
        }
        self.kept = [
            name for name, state in self._initial.items() if name not in added or isinstance(state, list)
        ]
        if not self._initial:
            raise SettingsError(
                f"metrics: {type(metric).__name__} has no state of its own to add up. "
                "List the metrics that it wraps."
            )

    def __reduce__(self) -> tuple[type, tuple[Any]]:
        return Stateful, (self._metric,)

    def shapes(self) -> Mapping[str, Shape]:
        return {
            f"{name}/{KEPT}" if name in self.kept else f"{name}/sum": (None,)
            if name in self.kept
            else state.shape
            for name, state in self._initial.items()
        }

    def sums(self, batch: ScoredBatch) -> Arrays:
        parts = []
        for own in batch.each_client():
            arguments = map_tensors(Tensor.cpu, self._arguments(own))
            with self._lock:
                self._metric.reset()
                self._metric.update(*arguments)
                states = dict(self._metric.metric_state)
                sums = {
                    name: _packed(state) if is_joined(name) else on_host(state).copy()
                    for name, state in zip(self.shapes(), states.values(), strict=True)
                }
            parts.append(as_tensors(sums | {"examples": own.sizes[0]}))
        return {name: own for name, own in ClientSums.of(parts).arrays.items() if name != "examples"}

    def figures(self, sums: Arrays) -> Arrays:
        """`[clients, values]` for each part of what it computes, which is "" unless that is a mapping."""
        clients = next(len(own) for name, own in sums.items() if name.endswith((LENGTHS, "/sum")))
        figures: Arrays = {}
        for row in range(clients):
            result = self._compute(of_client(sums, row), alone=clients == 1)
            for part, value in result.items() if isinstance(result, Mapping) else [("", result)]:
                if not isinstance(value, Tensor | float | int) or np.ndim(value) > 1:
                    raise UnsuitedError(
                        "must compute a number, a number for each class, or a mapping of numbers"
                    )
                numbers = on_host(torch.as_tensor(value))
                values = figures.setdefault(str(part), np.full((clients, numbers.size), np.nan))
                if values.shape[1] == numbers.size:
                    values[row] = numbers
        return figures

    def _compute(self, sums: Arrays, alone: bool) -> Any:
        with self._lock, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that `update` was not called, or that a client lacks a class
            self._metric.reset()
            for (state, initial), name in zip(self._initial.items(), self.shapes(), strict=True):
                if state not in self.kept:
                    value: Any = torch.tensor(
                        sums[name], dtype=None if initial.is_floating_point() else torch.int64
                    )
                elif isinstance(initial, list):
                    value = list(_unpacked(sums[name]))
                else:
                    value = torch.stack(list(_unpacked(sums[name])))
                    value = value if self._reductions[state] is None else self._reductions[state](value)
                setattr(self._metric, state, value)
            try:
                return self._metric.compute()
            except ValueError:  # such as too few examples, which leaves one client's figure undefined
                if alone:
                    raise
                return {}

    def _arguments(self, batch: ScoredBatch) -> tuple[Any, Any]:
        """The predictions and targets in the form that the metric takes."""
        bases = [base.__module__ for base in type(self._metric).__mro__]
        if any(module.startswith("torchmetrics.classification") for module in bases):
            # Given logits, it would guess from each batch's range whether they are probabilities.
            labelled = batch.labelled
            found = labelled.scores if labelled.probabilities is None else labelled.probabilities
            if any(base.__name__.startswith("Multiclass") for base in type(self._metric).__mro__):
                return found, labelled.labels
            ones = torch.from_numpy(labelled.margins).sigmoid()
            shape = (-1, labelled.width) if hasattr(self._metric, "num_labels") else (-1,)
            return ones.view(shape), labelled.labels.view(shape)
        if any(module.startswith("torchmetrics.segmentation") for module in bases):
            return _masks(batch, getattr(self._metric, "input_format", "one-hot") == "index")
        outputs, targets = batch.for_users()
        found = outputs if isinstance(targets, list | tuple) else scores(outputs)
        if isinstance(found, Tensor) and isinstance(targets, Tensor) and found.numel() == targets.numel():
            found = found.reshape(targets.shape)
        return found, targets


def _masks(batch: ScoredBatch, as_indices: bool) -> tuple[Tensor, Tensor]:
    """The predicted and the true regions, as class indices or with an axis of classes second."""
    found, targets = scores(batch.outputs), batch.targets
    if found.numel() == targets.numel():
        masks = (found > 0).long(), (targets > 0.5).long().view(found.shape)
        return (masks[0].squeeze(1), masks[1].squeeze(1)) if as_indices else masks
    masks = found.argmax(1), targets.long().view(len(found), *found.shape[2:])
    hot = (F.one_hot(mask, found.shape[1]).movedim(-1, 1) for mask in masks)
    return masks if as_indices else (next(hot), next(hot))


def _packed(state: Tensor | list[Tensor]) -> np.ndarray:
    """One flat array, with each tensor's type, number of axes and shape before its values."""
    parts = [np.zeros(0)]
    for tensor in state if isinstance(state, list) else [state]:
        kind = DTYPES.index(tensor.dtype) if tensor.dtype in DTYPES else 0
        parts += [np.array([kind, tensor.ndim, *tensor.shape]), on_host(tensor).ravel()]
    return np.concatenate(parts)


def _unpacked(values: np.ndarray) -> Iterator[Tensor]:
    while len(values):
        kind, axes = int(values[0]), int(values[1])
        shape, values = values[2 : 2 + axes].astype(np.int64).tolist(), values[2 + axes :]
        if min(shape, default=0) < 0 or axes < 0:
            raise ValueError("a state's shape is malformed")
        yield torch.tensor(values[: math.prod(shape)]).to(DTYPES[kind]).view(shape)
        values = values[math.prod(shape) :]
