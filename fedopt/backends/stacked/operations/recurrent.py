"""The stacked form of a GRU's recurrence. On a CPU, torch's GRU makes many small calls for each client."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import wrap_torch_function

from fedopt.backends.kernels.products import product
from fedopt.backends.stacked.graph import Node
from fedopt.backends.stacked.operations.base import Gradients, Operation, PassContext

aten = torch.ops.aten


@wrap_torch_function(lambda backwards, *tensors: tensors)
def gru_states(backwards: bool, inputs: Tensor, start: Tensor, *parameters: Tensor) -> Tensor:
    """A placeholder for `GRU` in a trace. Only its result's shape and its dependence on the inputs matter."""
    return inputs[..., : start.shape[1]] + start + sum(tensor.mean() for tensor in parameters)


class GRU(Operation):
    """From the projected inputs u, `[time, batch, 3 * width]`, to the hidden state h at each time.

    With v = W h + b, and u and v each split in three: the reset and update gates are r, z = sigmoid(u + v),
    the candidate is n = tanh(u + r v), and h = n + z (h - n).
    """

    calls = 50

    def __init__(self, node: Node) -> None:
        super().__init__(node.inputs, node.outputs)
        length, _, self._width = node.outputs[0].shape
        self._times = range(length)[:: -1 if node.args[0] else 1]

    def forward(
        self, run: PassContext, projected: Tensor, state: Tensor, weight: Tensor, *biases: Tensor
    ) -> tuple[Any, ...]:
        sizes, transposed = (2 * self._width, self._width), weight.mT.contiguous()
        to_gates, to_candidate = (part.unbind(1) for part in projected.split(sizes, 3))
        bias = [own.unsqueeze(1) for own in biases]
        steps: list[Any] = [None] * len(self._times)
        for time in self._times:
            recurrent = product(state, transposed)
            gates, carried = (recurrent.add_(*bias) if bias else recurrent).split(sizes, 2)
            reset, update = (gates := (gates + to_gates[time]).sigmoid_()).chunk(2, 2)
            candidate = torch.addcmul(to_candidate[time], reset, carried).tanh_()
            steps[time] = (state, gates, carried, candidate, state := torch.lerp(candidate, state, update))
        *saved, states = zip(*steps, strict=True)
        return (weight, saved), torch.stack(states, 1)

    def backward(self, run: PassContext, saved: Any, gradient: Tensor) -> Gradients:
        weight, (before, gates, carried, candidate) = saved[0], (torch.stack(own, 1) for own in saved[1])
        reset, update = gates.chunk(2, 3)
        # The derivatives of each state by the three parts of v, for all times at once.
        by_candidate = aten.tanh_backward.default(1 - update, candidate)
        by_reset = aten.sigmoid_backward.default(by_candidate * carried, reset)
        by_update = aten.sigmoid_backward.default(before - candidate, update)
        derivatives = torch.stack([by_reset, by_update, by_candidate * reset], 3)
        totals = gradient.clone(memory_format=torch.contiguous_format)
        total_at, derivatives_at, update_at = (tensor.unbind(1) for tensor in (totals, derivatives, update))
        back = None
        for time in reversed(self._times):
            total = total_at[time] if back is None else total_at[time].add_(back)
            back = product(derivatives_at[time].mul_(total.unsqueeze(2)).flatten(2), weight).addcmul_(
                total, update_at[time]
            )
        by_recurrent = derivatives.flatten(3).flatten(1, 2)
        results = [
            derivatives.flatten(3),
            back,
            product(by_recurrent.mT, before.flatten(1, 2)),
            by_recurrent.sum(1),
        ]
        torch.mul(
            totals, by_candidate, out=derivatives[..., 2, :]
        )  # unlike v's, u's third part is not gated by r
        return [own if needed else None for own, needed in zip(results, self.needs, strict=False)]
