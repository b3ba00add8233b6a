"""One parameter's gradient for each row, in forms that give its norm without always being multiplied out."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.linalg import vector_norm

from fedopt.backends.kernels.products import product
from fedopt.backends.stacked.reorder import memory_order

STRETCH = 1024  # numbers under one running sum of squares
MARGIN = 64  # in units of the last place: rounding must not carry a norm past its bound
# In the same units. Terms of a sum over two Gram matrices can cancel, which must not hide a norm.
CANCELLATION = 8
MULTIPLICATIONS_A_NUMBER = 12  # that take as long as storing it and reading it twice


class RowGradients(ABC):
    @abstractmethod
    def squares(self) -> Tensor:
        """Each row's squared norm."""

    @abstractmethod
    def add_to(self, total: Tensor, factors: Tensor) -> None:
        """Add each row's gradient times its factor to `total`, which has the parameter's shape."""


class Explicit(RowGradients):
    def __init__(self, rows: Tensor) -> None:
        """`rows` is `[rows, *shape]`, with any strides."""
        self._axes = memory_order(rows[0])
        self._rows = rows.permute(0, *(axis + 1 for axis in self._axes)).reshape(len(rows), -1)

    def squares(self) -> Tensor:
        return lengths(self._rows).square_()

    def add_to(self, total: Tensor, factors: Tensor) -> None:
        total = total.permute(self._axes)
        total.add_((factors @ self._rows).view(total.shape))


@dataclass
class Factored(RowGradients):
    """A layer's G^T X, from its `inputs` and the gradient of its outputs, each `[rows, positions, width]`.

    The squared norm is the inner product of their Gram matrices (Goodfellow 2015; Li et al. 2022).
    """

    inputs: Tensor
    slopes: Tensor
    axes: Sequence[int]  # of the weight, in the order in which the product has them

    def squares(self) -> Tensor:
        if self.inputs.shape[1] == 1:
            return lengths(self.inputs[:, 0]).mul_(lengths(self.slopes[:, 0])).square_()
        return _inner_product(_gram(self.inputs), _gram(self.slopes))

    def add_to(self, total: Tensor, factors: Tensor) -> None:
        inputs, slopes, factors = self.inputs, self.slopes, factors.view(-1, 1, 1)
        if inputs.shape[2] < slopes.shape[2]:
            inputs = inputs * factors
        else:
            slopes = slopes * factors
        total = total.permute(*self.axes)
        total.add_(product(slopes.flatten(0, 1).T, inputs.flatten(0, 1)).view(total.shape))


@dataclass
class LookedUp(RowGradients):
    """An embedding table's, from `tokens` of `[rows, positions]` and the gradients of their vectors."""

    tokens: Tensor
    slopes: Tensor

    def squares(self) -> Tensor:
        same = self.tokens.unsqueeze(1) == self.tokens.unsqueeze(2)
        return _inner_product(same.to(self.slopes.dtype), _gram(self.slopes))

    def add_to(self, total: Tensor, factors: Tensor) -> None:
        total.index_add_(0, self.tokens.flatten(), (self.slopes * factors.view(-1, 1, 1)).flatten(0, 1))


def stays_factored(positions: int, inputs: int, outputs: int) -> bool:
    """Whether the two Gram matrices of a layer cost less than forming each row's gradient."""
    return positions == 1 or positions**2 * (inputs + outputs) < MULTIPLICATIONS_A_NUMBER * inputs * outputs


def lengths(rows: Tensor) -> Tensor:
    """L2 norms, in stages: one running sum in float32 stops growing, and would let a long row through."""
    while rows.shape[1] > STRETCH:
        full = rows.shape[1] // STRETCH * STRETCH
        stretches = vector_norm(rows[:, :full].unflatten(1, (-1, STRETCH)), dim=2)
        rows = torch.cat([stretches, vector_norm(rows[:, full:], dim=1, keepdim=True)], 1)
    norms: Tensor = vector_norm(rows, dim=1)
    return norms


def _gram(rows: Tensor) -> Tensor:
    return product(rows, rows.mT)


def _inner_product(left: Tensor, right: Tensor) -> Tensor:
    """Of Gram matrices, raised by what rounding may have taken from it."""
    terms = left.mul_(right)
    largest = terms.diagonal(dim1=1, dim2=2).sqrt().sum(1).square_()
    return terms.sum((1, 2)).clamp_(min=0).add_(largest, alpha=CANCELLATION * torch.finfo(terms.dtype).eps)
