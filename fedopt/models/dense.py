"""Models of fully connected layers."""

import math
from typing import Any

from pydantic import PositiveInt, field_validator
from torch import nn

from fedopt.data.description import Description
from fedopt.models.base import BuiltIn
from fedopt.models.layers import Norm, dense_layers, input_layers


class Linear(BuiltIn, name="linear"):
    """One linear layer: logistic or linear regression, by the loss."""

    def network(self, description: Description) -> nn.Module:
        return _dense(description, (), "none")


class MLP(BuiltIn, name="mlp"):
    """Linear layers with ReLU between them; by default the FedAvg paper's 2NN."""

    hidden: tuple[PositiveInt, ...] = (200, 200)
    norm: Norm = "none"

    @field_validator("hidden", mode="before")
    @classmethod
    def _one_layer(cls, given: Any) -> Any:
        return [given] if isinstance(given, int) else given

    def network(self, description: Description) -> nn.Module:
        return _dense(description, self.hidden, self.norm)


def _dense(description: Description, hidden: tuple[int, ...], norm: Norm) -> nn.Module:
    sizes = [math.prod(description.input_shape), *hidden, description.outputs]
    return nn.Sequential(*input_layers(description), nn.Flatten(), *dense_layers(sizes, norm))
