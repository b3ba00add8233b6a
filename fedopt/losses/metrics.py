"""Metrics as sums, so that batches and clients merge exactly."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from fedopt.data.examples import Sample
from fedopt.losses.base import Loss, scores
from fedopt.losses.standard import IGNORED, classes_last
from fedopt.messages import Tensors


def tally(outputs: Any, sample: Sample, count: int, loss: Loss) -> Tensors:
    """The float64 sums of one batch of `count` examples."""
    sums = {"examples": torch.tensor(count), "loss": loss.mean(outputs, *sample[1:]).double() * count}
    predictions, targets = scores(outputs), sample.targets
    if isinstance(targets, Tensor) and not targets.is_floating_point() and predictions.ndim > targets.ndim:
        sums["correct"] = hits(predictions, targets).sum()
        sums["labels"] = (targets != IGNORED).sum()
    return {name: value.double() for name, value in sums.items()}


def hits(predictions: Tensor, targets: Tensor) -> Tensor:
    return classes_last(predictions, targets).argmax(-1) == targets


def merge(tallies: Iterable[Tensors]) -> Tensors:
    total: Tensors = {}
    for sums in tallies:
        for name, value in sums.items():
            total[name] = total[name] + value if name in total else value
    return total


def summarize(sums: Tensors) -> dict[str, float]:
    figures = {"loss": float(sums["loss"] / sums["examples"])}
    if "correct" in sums:
        figures["accuracy"] = float(sums["correct"] / sums["labels"])
    return figures
