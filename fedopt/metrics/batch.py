"""A batch as metrics see it: the examples of one client or of several, with the model's outputs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedopt.core.errors import InputError
from fedopt.data.examples import IGNORED, map_tensors
from fedopt.losses.base import Loss
from fedopt.losses.outputs import best_classes, by_label, scores

MAX_CLASSES = 1000  # beyond it, as with a vocabulary, nothing is counted by class


class UnsuitedError(InputError):
    """A metric does not apply to this model and data. The message goes on from the metric's name."""


@dataclass(frozen=True)
class ScoredBatch:
    outputs: Any  # all that the model returned
    targets: Any
    weights: Tensor | None
    sizes: np.ndarray  # each client's examples, which stand one client after another
    loss: Loss
    as_probabilities: bool = False  # whether to take the outputs for probabilities, and not for logits

    @property
    def clients(self) -> int:
        return len(self.sizes)

    @cached_property
    def rows(self) -> np.ndarray:
        """Each client's rows of targets: its examples, or the nodes of its graphs."""
        alone = self.clients == 1 and isinstance(self.targets, Tensor) and self.targets.ndim > 0
        return np.array([len(self.targets)]) if alone else self.sizes

    @cached_property
    def owners(self) -> np.ndarray:
        """The client of each row of targets."""
        return np.arange(self.clients).repeat(self.rows)

    @cached_property
    def scores(self) -> Tensor | None:
        """The predictions among the outputs, if they can be compared with the targets."""
        found, targets = scores(self.outputs), self.targets
        if not (isinstance(targets, Tensor) and isinstance(found, Tensor) and found.ndim > 0):
            return None
        # A model that computes its own loss may shift a sequence's labels first, so ours would not line up.
        tokens = targets.ndim == 2 and found.ndim == 3
        return None if tokens and self.loss.uses_model_loss(self.outputs) else found

    @cached_property
    def follows_loss(self) -> bool:
        """Whether the configured loss says what the scores mean."""
        return self.scores is not None and not (
            self.targets.ndim > 1 and self.loss.uses_model_loss(self.outputs)
        )

    @cached_property
    def by_loss(self) -> Labelled | None:
        """The batch as a classification, if the loss takes it for one."""
        labels = self.loss.labels(scores(self.outputs), self.targets) if self.follows_loss else None
        return None if labels is None else Labelled(self, labels)

    @cached_property
    def labelled(self) -> Labelled:
        """The batch as a classification, for a metric that needs one whatever the loss is."""
        if self.by_loss is not None:
            return self.by_loss
        found, targets = self._compared_by_position(), self.targets
        if self.loss.predicts_numbers and targets.is_floating_point():
            in_range = ((targets >= 0) & (targets <= 1)).all()
            if "std" in self.loss.description.encoding.get("label", {}) or not in_range:
                raise UnsuitedError("needs classes, and the targets here are numbers")
        if found.numel() == targets.numel():
            return Labelled(self, (targets > 0.5).long().where(targets != IGNORED, IGNORED))
        labels = targets.squeeze(1) if targets.ndim == found.ndim else targets
        if labels.shape not in (found.shape[:-1], found.shape[:1] + found.shape[2:]):
            raise self._misfit(found)
        return Labelled(self, labels)

    @cached_property
    def errors(self) -> np.ndarray:
        """Predictions minus targets, `[examples, outputs]`, in the unit of a table's label."""
        found = self._compared_by_position()
        if found.numel() != self.targets.numel() or self.by_loss is not None:
            raise UnsuitedError("needs a number for each target, and the model here gives scores of classes")
        if not self.loss.description.classes:
            found = self.loss.predictions(found)  # under `poisson`, the scores are logarithms
        errors = on_host(found.reshape(len(found), -1)) - on_host(self.targets.reshape(len(found), -1))
        return errors * self.loss.description.encoding.get("label", {}).get("std", 1)

    @cached_property
    def losses(self) -> np.ndarray | None:
        """A weighted value for each example, whose mean is the loss. None if the loss gives only that."""
        if (
            self.scores is None
            or self.loss.uses_model_loss(self.outputs)
            or not self.loss.separable(self.targets)
        ):
            return None
        values = on_host(self.loss.each(self.scores, self.targets)).reshape(len(self.owners), -1).mean(1)
        return values if self.weights is None else values * on_host(self.weights)

    @property
    def is_regression(self) -> bool:
        """Whether the loss takes it for one."""
        numbers = self.loss.predicts_numbers and self.follows_loss
        return numbers and scores(self.outputs).numel() == self.targets.numel()

    def for_users(self) -> tuple[Any, Any]:
        """The outputs, or a detector's predictions, and the targets. A table's label has its own unit."""
        label, outputs = self.loss.description.encoding.get("label", {}), self.outputs
        if isinstance(outputs, Mapping) and isinstance(self.targets, list):
            outputs = outputs.get("predictions", outputs)
        if "std" not in label:
            return outputs, self.targets
        return map_tensors(lambda values: values * label["std"] + label["mean"], (outputs, self.targets))

    def total(self, values: np.ndarray) -> np.ndarray:
        """Each client's sum of a value for each example."""
        if self.clients == 1:
            return np.array([values.sum(dtype=np.float64)])
        return np.bincount(self.owners, values, self.clients)

    def each_client(self) -> list[ScoredBatch]:
        """A batch for each client, for what cannot be computed for all at once."""
        if self.clients == 1:
            return [self]
        sizes = self.sizes.tolist()
        parts = (
            [None] * self.clients if tensor is None else tensor.split(sizes)
            for tensor in (self.outputs, self.targets, self.weights)
        )
        rows = zip(*parts, self.sizes[:, None], strict=True)
        return [ScoredBatch(*own, self.loss, self.as_probabilities) for own in rows]  # type: ignore[call-arg]

    def _compared_by_position(self) -> Tensor:
        if self.scores is None:
            raise UnsuitedError(
                "needs a tensor of scores that lines up with a tensor of targets. For other outputs, or a "
                "model that computes its own loss over a sequence, write a function of (outputs, targets)"
            )
        return self.scores

    def _misfit(self, found: Tensor) -> UnsuitedError:
        shapes = list(found.shape[1:]), list(self.targets.shape[1:])
        return UnsuitedError(
            "cannot compare an example's outputs of {} with its targets of {}".format(*shapes)
        )


class Labelled:
    """A row of scores for each label of a batch. Labels of -100 are left out.

    An example has one label, one at each position, or `width` of them that are each a yes or a no. The last
    are told by scores of the labels' own shape: `[examples, width]`, or `[examples, width, height, ...]`.
    """

    def __init__(self, batch: ScoredBatch, labels: Tensor) -> None:
        assert batch.scores is not None
        self._batch, found = batch, batch.scores
        several = found.shape == labels.shape and (labels.ndim == 2 or labels.ndim > 3)
        self.width = labels.shape[1] if several else 1
        if several:
            found, labels = found.movedim(1, -1), labels.movedim(1, -1)
        self.per_example = labels.numel() // len(labels)
        self.scores, self.labels = by_label(found, labels), labels.flatten().long()
        self._places: np.ndarray | None = None
        if self.labels.min() < 0:
            known = self.labels != IGNORED
            self._places = np.flatnonzero(known.cpu().numpy())
            # -1 is the SVMs' name for class 0.
            self.scores, self.labels = self.scores[known], self.labels[known].clamp(min=0)
        if batch.as_probabilities:
            self.scores = self.scores.logit() if self.scores.shape[1] == 1 else self.scores.log()
        elif batch.is_regression:  # trained towards 0 and 1
            self.scores = self.scores - 0.5
        self.classes = max(2, self.scores.shape[1])

    @cached_property
    def examples(self) -> np.ndarray:
        """Each row's example."""
        return self._place // self.per_example

    @cached_property
    def owners(self) -> np.ndarray:
        """Each row's client."""
        return self._batch.owners[self.examples]

    @cached_property
    def columns(self) -> np.ndarray:
        """Which of an example's several labels each row is."""
        return self._place % self.width

    @cached_property
    def truth(self) -> np.ndarray:
        """The labels, on the host."""
        return self.labels.cpu().numpy()

    @cached_property
    def guesses(self) -> np.ndarray:
        """The predicted classes."""
        return best_classes(self.scores).cpu().numpy()

    @cached_property
    def margins(self) -> np.ndarray:
        """With two classes, the score of class 1 against class 0."""
        found = on_host(self.scores)
        return np.nan_to_num(found[:, 0] if found.shape[1] == 1 else found[:, 1] - found[:, 0])

    @cached_property
    def probabilities(self) -> Tensor | None:
        """`[rows, classes]` in float64 on the host, unless the loss gives scores that are none, as hinge."""
        loss, found = self._batch.loss, self.scores.cpu().double()
        if (own := loss.probabilities(found)) is not None or not loss.is_users:
            return own
        return torch.cat([-found, found], 1).sigmoid() if found.shape[1] == 1 else found.softmax(1)

    def total(self, values: np.ndarray | None = None) -> np.ndarray:
        """Each client's sum of a value for each row, or without `values` its number of rows."""
        if self._batch.clients == 1:
            return np.array([len(self.labels) if values is None else values.sum(dtype=np.float64)])
        return np.bincount(self.owners, values, self._batch.clients)

    def tally(self, cells: np.ndarray, count: int, values: np.ndarray | None = None) -> np.ndarray:
        """`[clients, count]`: the rows in each cell, or the sum of their `values`."""
        clients = self._batch.clients
        places = cells if clients == 1 else self.owners * count + cells
        return np.bincount(places, values, clients * count).reshape(clients, count)

    def counts(self, by_example: bool = False, pooled: bool = False) -> np.ndarray:
        """`[clients, classes, 3]`: each class's correct predictions, labels and predictions.

        Args:
            by_example: a table for each example, in place of each client.
            pooled: with several labels an example, count no and yes as two classes, and not each label.
        """
        groups = len(self._batch.owners) if by_example else self._batch.clients
        owners = self.examples if by_example else self.owners if groups > 1 else 0
        if self.width > 1 and not pooled:
            cells = (owners * self.width + self.columns) * 4 + 2 * (self.truth > 0) + self.guesses
            _, alarms, misses, hits = np.bincount(cells, minlength=groups * self.width * 4).reshape(-1, 4).T
            return np.stack([hits, hits + misses, hits + alarms], 1).reshape(groups, self.width, 3)
        count = self.classes + 1  # the last is for labels that the model has no output for
        truth, guesses = (
            owners * count + own for own in (np.minimum(self.truth, self.classes), self.guesses)
        )
        parts = (truth[truth == guesses], truth, guesses)
        cells = np.stack([np.bincount(own, minlength=groups * count) for own in parts], 1)
        return cells.reshape(groups, count, 3)[:, :-1]

    def require_few_classes(self, most: int = MAX_CLASSES) -> None:
        if (count := max(self.classes, self.width)) > most:
            raise UnsuitedError(f"takes at most {most:,} classes, and there are {count:,}")

    @cached_property
    def _place(self) -> np.ndarray:
        return np.arange(len(self.labels)) if self._places is None else self._places


def on_host(tensor: Tensor) -> np.ndarray:
    """In float64, which not every device has."""
    return tensor.detach().cpu().double().numpy()
