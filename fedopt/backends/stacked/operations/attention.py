"""Stacked forms of what attention is made of."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from fedopt.backends.stacked.graph import Node
from fedopt.backends.stacked.operations.base import Gradients, Operation, Run
from fedopt.backends.stacked.products import product
from fedopt.core.torch_internals import log_softmax_backward, softmax_backward


class MatrixProduct(Operation):
    """Of two tensors with the same leading axes."""

    fresh = True

    def __init__(self, node: Node) -> None:
        super().__init__(node.inputs, node.outputs)
        self._shapes = [value.shape for value in (*node.inputs, *node.outputs)]

    def forward(self, run: Run, *inputs: Any) -> tuple[Any, ...]:
        left, right = map(_as_matrices, inputs)
        return (left, right), product(left, right).view(-1, *self._shapes[2])

    def backward(self, run: Run, saved: Any, *gradients: Any) -> Gradients:
        (left, right), gradient = saved, _as_matrices(gradients[0])
        return [
            product(gradient, right.mT).view(-1, *self._shapes[0]) if self.needs[0] else None,
            product(left.mT, gradient).view(-1, *self._shapes[1]) if self.needs[1] else None,
        ]


def _as_matrices(tensor: Tensor) -> Tensor:
    """One dense stack, transposed if that is how it lies."""
    if tensor.stride(-2) == 1 and tensor.stride(-1) != 1:
        return tensor.mT.contiguous().flatten(0, -3).mT
    return tensor.contiguous().flatten(0, -3)


class Softmax(Operation):
    def __init__(self, node: Node, axis: int) -> None:
        super().__init__(node.inputs, node.outputs)
        self._function, self._axis = node.function, axis + (axis >= 0)
        logarithmic = node.name == "log_softmax"
        self._backward = log_softmax_backward if logarithmic else softmax_backward

    def forward(self, run: Run, *inputs: Any) -> tuple[Any, ...]:
        y = self._function(inputs[0], self._axis)
        return y, y

    def backward(self, run: Run, saved: Any, *gradients: Any) -> Gradients:
        return [self._backward(gradients[0], saved, self._axis, saved.dtype)]
