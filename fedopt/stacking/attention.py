"""Stacked forms of what attention is made of."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fedopt.stacking.graph import Node
from fedopt.stacking.operation import Gradients, Operation, Run
from fedopt.stacking.products import product

aten = torch.ops.aten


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

    def forward(self, run: Run, *inputs: Any) -> tuple[Any, ...]:
        y = self._function(inputs[0], self._axis)
        return y, y

    def backward(self, run: Run, saved: Any, *gradients: Any) -> Gradients:
        return [torch._softmax_backward_data(gradients[0], saved, self._axis, saved.dtype)]


class LayerNorm(Operation):
    fresh = True

    def __init__(self, node: Node) -> None:
        x, shape, weight, bias, self._eps = node.bind(
            "input", "normalized_shape", weight=None, bias=None, eps=1e-5
        )
        super().__init__([x, weight, bias], node.outputs)
        self._shape = list(shape)

    def forward(self, run: Run, *inputs: Any) -> tuple[Any, ...]:
        x, weight, bias = (tensor.reshape(tensor.shape[0], -1, *self._shape) for tensor in inputs)
        normal, *statistics = torch.native_layer_norm(x, self._shape, None, None, self._eps)
        return (x, weight, normal, statistics), torch.addcmul(bias, normal, weight).view(inputs[0].shape)

    def backward(self, run: Run, saved: Any, *gradients: Any) -> Gradients:
        x, weight, normal, statistics = saved
        gradient, back = gradients[0].reshape(x.shape), None
        if self.needs[0]:
            back = aten.native_layer_norm_backward.default(
                gradient * weight, x, self._shape, *statistics, None, None, [True, False, False]
            )[0].view(gradients[0].shape)
        return [
            back,
            normal.mul_(gradient).sum(1) if self.needs[1] else None,
            gradient.sum(1) if self.needs[2] else None,
        ]
