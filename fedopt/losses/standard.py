"""The built-in losses."""

from typing import Any

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from fedopt.data.description import Description
from fedopt.data.examples import Batch
from fedopt.losses.base import Loss

IGNORED = -100  # torch's mark for a position without a label


class CrossEntropy(Loss, name="cross-entropy"):
    """Softmax cross-entropy. With a label at each position of a sequence, the mean over labelled ones."""

    def separable(self, targets: Any) -> bool:
        return bool(targets.ndim == 1 or targets.is_floating_point())

    def each(self, outputs: Tensor, targets: Tensor) -> Tensor:
        if self.separable(targets):
            return F.cross_entropy(outputs, targets, reduction="none").view(len(targets), -1).mean(1)
        outputs = classes_last(outputs, targets)
        values = F.cross_entropy(outputs.flatten(0, -2), targets.flatten(), reduction="none")
        labelled = (targets != IGNORED).sum().clamp(min=1)
        return values.view(len(targets), -1).sum(1) * len(targets) / labelled

    def stacked(self, outputs: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        if batch.targets.ndim != 2:
            return super().stacked(outputs, batch)
        labels = batch.targets.unsqueeze(2)
        logs = outputs.log_softmax(2)
        picked = logs.gather(2, labels)
        gradient = logs.exp_().scatter_(2, labels, picked.expm1())
        if batch.weights is not None:
            weights = batch.weights.unsqueeze(2)
            gradient.mul_(weights)
            picked.mul_(weights)
        return picked.mean((1, 2)).neg_(), gradient.div_(outputs.shape[1])


class Squared(Loss, name="squared"):
    """Mean squared error, as torch's `mse_loss`."""

    def each(self, outputs: Tensor, targets: Tensor) -> Tensor:
        errors = outputs.reshape(len(outputs), -1) - targets.reshape(len(targets), -1)
        return errors.square().mean(1)


class PythonLoss(Loss, name="python"):
    """Your own function of (outputs, targets) that returns a batch's mean loss."""

    function: Any = Field(exclude=True)

    def separable(self, targets: Any) -> bool:
        return False

    def mean(self, outputs: Any, targets: Any, weights: Tensor | None = None) -> Tensor:
        return torch.as_tensor(self.function(outputs, targets)).mean()


def classes_last(outputs: Tensor, targets: Tensor) -> Tensor:
    """Scores may have their class axis last, or second as torch's losses want it."""
    return outputs if outputs.shape[:-1] == targets.shape else outputs.movedim(1, -1)


def default_loss(description: Description) -> Loss:
    return CrossEntropy() if description.classes else Squared()
