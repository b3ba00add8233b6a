"""Stacked forms of the calls that only rearrange a tensor."""

from typing import Any

import torch
from torch import Tensor

from fedopt.backends.stacked.graph import Node, Value
from fedopt.backends.stacked.operations.base import Gradients, Operation, PassContext

RESHAPES = {"view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "view_as", "reshape_as"}
RESHAPES |= {"contiguous"}
PERMUTATIONS = {"transpose", "permute", "movedim"}
PARTS = "parts"


def parts(whole: Value, indices: list[tuple[Any, ...]], outputs: list[Value]) -> Node:
    """One call that gives `whole[index]` for each of `indices`, which hold no tensors."""
    return Node(PARTS, lambda x, own: [x[index] for index in own], (whole, indices), {}, outputs)


class Reshape(Operation):
    joins_vmap = returns_views = True

    def __init__(self, node: Node) -> None:
        super().__init__(node.inputs[:1], node.outputs)
        self._before, self._after = node.inputs[0].shape, node.outputs[0].shape

    def forward(self, run: PassContext, x: Tensor) -> tuple[Any, ...]:
        return None, x.reshape(x.shape[0], *self._after)

    def backward(self, run: PassContext, saved: Any, gradient: Tensor) -> Gradients:
        return [gradient.reshape(gradient.shape[0], *self._before)]


class Permute(Operation):
    joins_vmap = returns_views = True

    def __init__(self, node: Node) -> None:
        super().__init__(node.inputs, node.outputs)
        # Applied to a tensor of shape (1, 2, 3, ...), the call gives a shape that is its permutation.
        numbered = torch.empty(()).expand(tuple(range(1, len(node.inputs[0].shape) + 1)))
        self._order = [0, *node.function(numbered, *node.args[1:], **node.kwargs).shape]
        self._inverse = [self._order.index(axis) for axis in range(len(self._order))]

    def forward(self, run: PassContext, x: Tensor) -> tuple[Any, ...]:
        return None, x.permute(self._order)

    def backward(self, run: PassContext, saved: Any, gradient: Tensor) -> Gradients:
        return [gradient.permute(self._inverse)]


class Parts(Operation):
    joins_vmap = True

    def __init__(self, node: Node) -> None:
        super().__init__(node.inputs, node.outputs)
        self._indices = [(slice(None), *index) for index in node.args[1]]

    def forward(self, run: PassContext, x: Tensor) -> tuple[Any, ...]:
        return x, *(x[index] for index in self._indices)

    def backward(self, run: PassContext, x: Tensor, *gradients: Tensor | None) -> Gradients:
        total = torch.zeros_like(x)
        for index, gradient in zip(self._indices, gradients, strict=True):
            if gradient is not None:
                total[index].add_(gradient)
        return [total]


class Join(Operation):
    NAMES = ("cat", "concat", "stack")
    new_output = joins_vmap = returns_views = True

    def __init__(self, node: Node) -> None:
        tensors, axis = node.bind("tensors", dim=0)
        super().__init__(tensors, node.outputs)
        self._function, self._axis = node.function, axis % len(node.outputs[0].shape) + 1
        self._sizes = None if node.name == "stack" else [value.shape[axis] for value in tensors]

    def forward(self, run: PassContext, *inputs: Tensor) -> tuple[Any, ...]:
        return None, self._function(inputs, self._axis)

    def backward(self, run: PassContext, saved: Any, gradient: Tensor) -> Gradients:
        parts = gradient.split(self._sizes, self._axis) if self._sizes else gradient.unbind(self._axis)
        return [part if needed else None for part, needed in zip(parts, self.needs, strict=True)]
