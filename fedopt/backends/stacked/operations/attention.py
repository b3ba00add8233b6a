"""Stacked forms of attention's matrix products and softmax."""

from typing import Any

from torch import Tensor

from fedopt.backends.kernels.products import product
from fedopt.backends.stacked.graph import Node
from fedopt.backends.stacked.operations.base import Gradients, Operation, PassContext
from fedopt.core.torch_internals import log_softmax_backward, softmax_backward


class MatrixProduct(Operation):
    """`matmul` of two tensors with the same leading axes."""

    new_output = True

    def __init__(self, node: Node) -> None:
        super().__init__(node.inputs, node.outputs)
        self._shapes = [value.shape for value in (*node.inputs, *node.outputs)]

    def forward(self, run: PassContext, left: Tensor, right: Tensor) -> tuple[Any, ...]:
        left, right = _as_matrices(left), _as_matrices(right)
        return (left, right), product(left, right).view(-1, *self._shapes[2])

    def backward(self, run: PassContext, saved: Any, gradient: Tensor) -> Gradients:
        (left, right), gradient = saved, _as_matrices(gradient)
        return [
            product(gradient, right.mT).view(-1, *self._shapes[0]) if self.needs[0] else None,
            product(left.mT, gradient).view(-1, *self._shapes[1]) if self.needs[1] else None,
        ]


def _as_matrices(tensor: Tensor) -> Tensor:
    """As `[matrices, rows, columns]` without gaps. Column-major matrices stay so, which saves a copy."""
    if tensor.stride(-2) == 1 and tensor.stride(-1) != 1:
        return tensor.mT.contiguous().flatten(0, -3).mT
    return tensor.contiguous().flatten(0, -3)


class Softmax(Operation):
    def __init__(self, node: Node, axis: int) -> None:
        super().__init__(node.inputs, node.outputs)
        self._function, self._axis = node.function, axis + (axis >= 0)
        logarithmic = node.name == "log_softmax"
        self._backward = log_softmax_backward if logarithmic else softmax_backward

    def forward(self, run: PassContext, x: Tensor) -> tuple[Any, ...]:
        y = self._function(x, self._axis)
        return y, y

    def backward(self, run: PassContext, y: Tensor, gradient: Tensor) -> Gradients:
        return [self._backward(gradient, y, self._axis, y.dtype)]
