"""Models of fully connected layers."""

import math
from itertools import pairwise

from pydantic import PositiveInt
from torch import nn

from fedopt.data.description import Description
from fedopt.models.base import Model


class Linear(Model, name="linear"):
    """One linear layer: logistic or linear regression, by the loss."""

    def build(self, description: Description) -> nn.Module:
        return _dense(description, ())


class MLP(Model, name="mlp"):
    """Linear layers with ReLU between them; by default the FedAvg paper's 2NN."""

    hidden: tuple[PositiveInt, ...] = (200, 200)

    def build(self, description: Description) -> nn.Module:
        return _dense(description, self.hidden)


def _dense(description: Description, hidden: tuple[int, ...]) -> nn.Module:
    layers: list[nn.Module] = [nn.Flatten()]
    for inputs, outputs in pairwise([math.prod(description.input_shape), *hidden, description.outputs]):
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
    return nn.Sequential(*layers[:-1])
