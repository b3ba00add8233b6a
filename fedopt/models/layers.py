"""Layers that the built-in models share."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Literal

import torch
from torch import Tensor, nn

from fedopt.core.errors import SettingsError
from fedopt.data.description import Description

Norm = Literal["none", "batch", "group"]


class ToFloat(nn.Module):
    """Converts integer inputs to the model's floating-point type."""

    def __init__(self) -> None:
        super().__init__()
        self.like: Tensor
        self.register_buffer("like", torch.zeros(()), persistent=False)

    def forward(self, values: Tensor) -> Tensor:
        return values.to(self.like.dtype)


def input_layers(description: Description) -> list[nn.Module]:
    """The first layers of a model that takes one tensor and gives one row of scores an example."""
    if description.per_position:
        raise SettingsError("model: this data has a target at each position. Use model=lstm, or your own.")
    require_one_input(description)
    return [ToFloat()] if description.tokens else []


def require_one_input(description: Description) -> None:
    if not description.input_shape:
        found = description.encoding.get("shapes", "this data has several inputs")
        raise SettingsError(
            f"model: the built-in models take one input of a fixed shape, but {found}. "
            "Give your own module, as in model=my_net.py:build."
        )


def norm_layers(norm: Norm, channels: int, axes: int) -> list[nn.Module]:
    if norm == "group":
        return [nn.GroupNorm(math.gcd(2, channels), channels)]
    return [(nn.BatchNorm2d if axes == 2 else nn.BatchNorm1d)(channels)] if norm == "batch" else []


def dense_layers(sizes: Sequence[int], norm: Norm = "none") -> list[nn.Module]:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(sizes[:-1]):
        layers += [nn.Linear(inputs, outputs), *norm_layers(norm, outputs, 0), nn.ReLU()]
    return [*layers, nn.Linear(sizes[-2], sizes[-1])]
