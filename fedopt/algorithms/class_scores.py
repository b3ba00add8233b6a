"""For the methods that work on a classifier's scores."""

from typing import Any

from torch import Tensor

from fedopt.core.errors import SettingsError
from fedopt.losses.outputs import by_label, scores


def class_scores(outputs: Any, targets: Any, method: str) -> Tensor:
    """`[labels, classes]`, from a model's `outputs`. Any other task is refused in the name of `method`."""
    if not isinstance(targets, Tensor) or targets.is_floating_point():
        raise SettingsError(f"algorithm: {method} needs class labels, and the targets here are not")
    if (rows := by_label(scores(outputs), targets)).shape[1] < 2:
        raise SettingsError(f"algorithm: {method} needs a score for each class, and the model gives only one")
    return rows
