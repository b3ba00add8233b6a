"""Losses that the user, or the model, computes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Self

import torch
from pydantic import Field, PrivateAttr
from torch import Tensor, nn

from fedopt.core.errors import InputError
from fedopt.core.usercode import load_function
from fedopt.data.description import Description
from fedopt.losses.base import Loss, call_with_labels, labelled_mean
from fedopt.losses.outputs import argument_names, own_loss
from fedopt.models.base import call
from fedopt.models.copying import adopt


class FunctionLoss(Loss):
    """A function of (outputs, targets) that returns a batch's mean loss, or a value for each example."""

    _device: torch.device | None = PrivateAttr(default=None)
    _loaded: Any = PrivateAttr(default=None)

    def load(self) -> Any:
        raise NotImplementedError

    def bind(self, description: Description, device: torch.device) -> Self:
        bound = super().bind(description, device)
        bound._device, bound._loaded = device, None
        return bound

    @property
    def is_users(self) -> bool:
        return True

    def separable(self, targets: Any) -> bool:
        return False

    def user_code(self) -> Any:
        if self._loaded is None:  # loaded late, so that reading a run's settings runs no file
            function = self.load()
            self._loaded = adopt(function).to(self._device) if isinstance(function, nn.Module) else function
        return self._loaded

    def mean(self, outputs: Any, targets: Any, weights: Tensor | None = None) -> Tensor:
        return labelled_mean(self.user_code()(outputs, targets), targets, weights)


class PythonLoss(FunctionLoss, name="python"):
    """Your own function of (outputs, targets), passed from Python."""

    function: Any = Field(exclude=True)

    def load(self) -> Any:
        return self.function


class FileLoss(FunctionLoss, name="file"):
    """Your own function of (outputs, targets), named as `loss: FILE.py:FUNCTION`."""

    function: str = Field(pattern=r"\.py:\w+$")

    def load(self) -> Any:
        return load_function(self.function)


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
