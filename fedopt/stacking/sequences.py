"""Stacked forms of what attention and LSTMs are made of."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fedopt.stacking.graph import Node
from fedopt.stacking.operation import Gradients, Operation, Run
from fedopt.stacking.products import add_product, product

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


class Recurrence(Operation):
    """One LSTM layer through time. Its inputs and outputs are those of `spelling.recurrence`."""

    def __init__(self, node: Node) -> None:
        super().__init__(node.inputs, node.outputs)
        self.calls = 2 * node.inputs[0].shape[0]

    def forward(self, run: Run, *inputs: Any) -> tuple[Any, ...]:
        given, first_state, first_cell, weight = inputs
        (clients, length, batch, _), width = given.shape, weight.shape[2]
        states, cells = given.new_empty(2, length + 1, clients, batch, width)
        states[0], cells[0] = first_state, first_cell
        gates, squashed = given.new_empty(length, clients, 4, batch, width), torch.empty_like(cells[1:])
        # Each gate has a product of its own: rows four times as long would collide in the cache.
        transposed = weight.reshape(-1, width, width).mT.contiguous()
        repeated = torch.empty_like(gates[0])
        by_step = (given.unflatten(3, (4, width)).permute(1, 0, 3, 2, 4), gates, states, cells, squashed)
        for step, (own, now, state, cell, tanh) in enumerate(zip(*by_step, strict=False), 1):
            repeated.copy_(state.unsqueeze(1))
            add_product(now.copy_(own).flatten(0, 1), repeated.flatten(0, 1), transposed)
            enter, forget, candidate, leave = now.unbind(1)
            now[:, :2].sigmoid_()
            cell = torch.mul(forget, cell, out=cells[step]).addcmul_(enter, candidate.tanh_())
            torch.mul(leave.sigmoid_(), torch.tanh(cell, out=tanh), out=states[step])
        return (gates, states, cells, squashed, weight), states[1:].transpose(0, 1), cells[-1]

    def backward(self, run: Run, saved: Any, *gradients: Any) -> Gradients:
        gates, states, cells, squashed, weight = saved
        length, clients, _, batch, width = gates.shape
        by_state = torch.zeros_like(states)
        if gradients[0] is not None:
            by_state[1:] = gradients[0].transpose(0, 1)
        by_cell = torch.zeros_like(cells[0]) if gradients[1] is None else gradients[1].clone()
        by_gate = gates.new_empty(clients, length, batch, 4 * width)
        for step in reversed(range(length)):
            enter, forget, candidate, leave = gates[step].unbind(1)
            now, arrived, tanh = by_gate[:, step], by_state[step + 1], squashed[step]
            targets = now.chunk(4, 2)
            by_cell.add_(aten.tanh_backward.default(arrived * leave, tanh))
            aten.sigmoid_backward.grad_input(by_cell * candidate, enter, grad_input=targets[0])
            aten.sigmoid_backward.grad_input(by_cell * cells[step], forget, grad_input=targets[1])
            aten.tanh_backward.grad_input(by_cell * enter, candidate, grad_input=targets[2])
            aten.sigmoid_backward.grad_input(arrived * tanh, leave, grad_input=targets[3])
            by_cell.mul_(forget)
            if step or self.needs[1]:
                add_product(by_state[step], now, weight)
        before = states[:-1].transpose(0, 1).flatten(1, 2)
        by_weight = product(by_gate.flatten(1, 2).mT, before) if self.needs[3] else None
        results = (by_gate, by_state[0], by_cell, by_weight)
        return [result if needed else None for result, needed in zip(results, self.needs, strict=True)]
