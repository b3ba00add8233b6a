"""The stacked form of a GRU's walk through time. On a CPU torch's own is many small calls for each client."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.overrides import wrap_torch_function

from fedopt.backends.stacked.graph import Node
from fedopt.backends.stacked.operations.base import Gradients, Operation, Run
from fedopt.backends.stacked.products import product

aten = torch.ops.aten


@wrap_torch_function(lambda backwards, *tensors: tensors)
def gru_states(backwards: bool, inputs: Tensor, start: Tensor, *parameters: Tensor) -> Tensor:
    """Stands for `GRU` in a trace, which needs only the result's shape and what it depends on."""
    return inputs[..., : start.shape[1]] + start + sum(tensor.mean() for tensor in parameters)


class GRU(Operation):
    """From the inputs' share of the gates, `[time, batch, 3 * width]`, to the states.

    With u the inputs' share and v = W h + b: r, z = sigmoid(u + v); n = tanh(u + r v); h = n + z (h - n).
    """

    calls = 50

    def __init__(self, node: Node) -> None:
        super().__init__(node.inputs, node.outputs)
        length, _, self._width = node.outputs[0].shape
        self._times = range(length)[:: -1 if node.args[0] else 1]

    def forward(self, run: Run, *inputs: Any) -> tuple[Any, ...]:
        shares, state, weight, *bias = inputs
        sizes, weight_across = (2 * self._width, self._width), weight.mT.contiguous()
        to_gates, to_candidate = (part.unbind(1) for part in shares.split(sizes, 3))
        bias = [own.unsqueeze(1) for own in bias]
        steps: list[Any] = [None] * len(self._times)
        for time in self._times:
            recurrent = product(state, weight_across)
            gates, carried = (recurrent.add_(*bias) if bias else recurrent).split(sizes, 2)
            reset, keep = (gates := (gates + to_gates[time]).sigmoid_()).chunk(2, 2)
            candidate = torch.addcmul(to_candidate[time], reset, carried).tanh_()
            steps[time] = (state, gates, carried, candidate, state := torch.lerp(candidate, state, keep))
        *saved, states = zip(*steps, strict=True)
        return (weight, saved), torch.stack(states, 1)

    def backward(self, run: Run, saved: Any, *gradients: Any) -> Gradients:
        weight, (before, gates, carried, candidate) = saved[0], (torch.stack(own, 1) for own in saved[1])
        reset, keep = gates.chunk(2, 3)
        # How each state moves with the three parts of v, for all times at once.
        by_candidate = aten.tanh_backward.default(1 - keep, candidate)
        by_reset = aten.sigmoid_backward.default(by_candidate * carried, reset)
        by_keep = aten.sigmoid_backward.default(before - candidate, keep)
        slopes = torch.stack([by_reset, by_keep, by_candidate * reset], 3)
        totals = gradients[0].clone(memory_format=torch.contiguous_format)
        total_at, slopes_at, keep_at = (tensor.unbind(1) for tensor in (totals, slopes, keep))
        back = None
        for time in reversed(self._times):
            total = total_at[time] if back is None else total_at[time].add_(back)
            back = product(slopes_at[time].mul_(total.unsqueeze(2)).flatten(2), weight).addcmul_(
                total, keep_at[time]
            )
        by_recurrent = slopes.flatten(3).flatten(1, 2)
        results = [
            slopes.flatten(3),
            back,
            product(by_recurrent.mT, before.flatten(1, 2)),
            by_recurrent.sum(1),
        ]
        torch.mul(totals, by_candidate, out=slopes[..., 2, :])  # u passes no reset gate
        return [own if needed else None for own, needed in zip(results, self.needs, strict=False)]
