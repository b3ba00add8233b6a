"""Stacked forms of the calls that only rearrange a tensor."""

from __future__ import annotations

from typing import Any

import torch

from fedopt.backends.stacked.graph import Node, Value
from fedopt.backends.stacked.operations.base import Gradients, Operation, Run

RESHAPES = {"view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "view_as", "reshape_as"}
RESHAPES |= {"contiguous"}
PERMUTATIONS = {"transpose", "permute", "movedim"}
PARTS = "parts"


def parts(whole: Value, indices: list[tuple[Any, ...]], outputs: list[Value]) -> Node:
    """A call that takes a plain index of a tensor for each of its outputs."""
    return Node(PARTS, lambda x, own: [x[index] for index in own], (whole, indices), {}, outputs)


class Reshape(Operation):
    light = hands_on = True

    def __init__(self, node: Node) -> None:
        super().__init__(node.inputs[:1], node.outputs)
        self._before, self._after = node.inputs[0].shape, node.outputs[0].shape

    def forward(self, run: Run, *inputs: Any) -> tuple[Any, ...]:
        return None, inputs[0].reshape(inputs[0].shape[0], *self._after)

    def backward(self, run: Run, saved: Any, *gradients: Any) -> Gradients:
        return [gradients[0].reshape(gradients[0].shape[0], *self._before)]


class Permute(Operation):
    light = hands_on = True

    def __init__(self, node: Node) -> None:
        super().__init__(node.inputs, node.outputs)
        # On a tensor whose sizes are the axes' numbers, the call spells out its order.
        numbered = torch.empty(()).expand(tuple(range(1, len(node.inputs[0].shape) + 1)))
        self._order = [0, *node.function(numbered, *node.args[1:], **node.kwargs).shape]
        self._inverse = [self._order.index(axis) for axis in range(len(self._order))]

    def forward(self, run: Run, *inputs: Any) -> tuple[Any, ...]:
        return None, inputs[0].permute(self._order)

    def backward(self, run: Run, saved: Any, *gradients: Any) -> Gradients:
        return [gradients[0].permute(self._inverse)]


class Parts(Operation):
    light = True

    def __init__(self, node: Node) -> None:
        super().__init__(node.inputs, node.outputs)
        self._indices = [(slice(None), *index) for index in node.args[1]]

    def forward(self, run: Run, *inputs: Any) -> tuple[Any, ...]:
        return inputs[0], *(inputs[0][index] for index in self._indices)

    def backward(self, run: Run, saved: Any, *gradients: Any) -> Gradients:
        total = torch.zeros_like(saved)
        for index, gradient in zip(self._indices, gradients, strict=True):
            if gradient is not None:
                total[index].add_(gradient)
        return [total]


class Join(Operation):
    NAMES = ("cat", "concat", "stack")
    fresh = light = hands_on = True

    def __init__(self, node: Node) -> None:
        tensors, axis = node.bind("tensors", dim=0)
        super().__init__(tensors, node.outputs)
        self._function, self._axis = node.function, axis % len(node.outputs[0].shape) + 1
        self._sizes = None if node.name == "stack" else [value.shape[axis] for value in tensors]

    def forward(self, run: Run, *inputs: Any) -> tuple[Any, ...]:
        return None, self._function(inputs, self._axis)

    def backward(self, run: Run, saved: Any, *gradients: Any) -> Gradients:
        (gradient,) = gradients
        parts = gradient.split(self._sizes, self._axis) if self._sizes else gradient.unbind(self._axis)
        return [part if needed else None for part, needed in zip(parts, self.needs, strict=True)]
