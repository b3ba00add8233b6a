"""The loss that the model computes itself."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from fedopt.core.errors import InputError
from fedopt.losses.base import Loss, call_with_labels, labelled_mean
from fedopt.losses.outputs import argument_names, own_loss
from fedopt.models.base import call


class ModelLoss(Loss, name="model"):
    """The scalar, or the `loss`, that the model returns. It is passed the targets if it takes them."""

    @property
    def is_users(self) -> bool:
        return True

    def separable(self, targets: Any) -> bool:
        return False

    def forward(self, model: Any, inputs: Any, targets: Any) -> Any:
        names = argument_names(model)
        if isinstance(inputs, Mapping):
            return call_with_labels(model, inputs, targets) if "labels" in names else call(model, inputs)
        inputs = inputs if isinstance(inputs, tuple | list) else [inputs]
        if "labels" in names[len(inputs) :]:
            return call_with_labels(model, inputs, targets)
        return model(*inputs, targets) if len(names) > len(inputs) else model(*inputs)

    def uses_model_loss(self, outputs: Any) -> bool:
        return True

    def mean(self, outputs: Any, targets: Any, weights: Tensor | None = None) -> Tensor:
        loss = outputs if isinstance(outputs, Tensor) and outputs.ndim <= 1 else own_loss(outputs)
        if loss is None:
            raise InputError("loss=model needs the model to return a scalar, or a mapping with `loss`")
        return labelled_mean(loss, targets, weights)
