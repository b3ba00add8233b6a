"""The loss for counts."""

from typing import ClassVar, Self

import torch
from torch import Tensor

from fedopt.core.errors import SettingsError
from fedopt.data.description import Description
from fedopt.losses.base import Loss


class Poisson(Loss, name="poisson", replaceable=True):
    """Half the Poisson deviance, exp(s) - y + y (log y - s), where the model's s is the log of the mean."""

    predicts_numbers: ClassVar[bool] = True

    def bind(self, description: Description, device: torch.device) -> Self:
        label = description.encoding.get("label", {})
        if label.get("mean", 0) != 0 or label.get("std", 1) != 1:
            raise SettingsError("loss: poisson needs the counts as they are. Remove data.label_scale.")
        return super().bind(description.model_copy(update={"classes": ()}), device)

    def outputs(self, description: Description) -> int:
        return 1 if description.classes else description.outputs

    def each(self, outputs: Tensor, targets: Tensor) -> Tensor:
        outputs = outputs.reshape(len(targets), -1)
        return half_deviance(outputs, targets.reshape(outputs.shape).to(outputs.dtype)).mean(1)

    def predictions(self, scores: Tensor) -> Tensor:
        return scores.exp()


def half_deviance(log_means: Tensor, counts: Tensor) -> Tensor:
    """NaN for a negative count."""
    return log_means.exp() - counts + counts.xlogy(counts) - counts * log_means
