"""A built-in loss inside a method's `client_loss`."""

from __future__ import annotations

from typing import Any

import numpy as np
from torch import Tensor
from torch.overrides import wrap_torch_function

from fedopt.backends.kernels.replay import as_one_call
from fedopt.backends.stacked.graph import Node
from fedopt.backends.stacked.operations.base import Gradients, Operation, PassContext
from fedopt.data.examples import Batch
from fedopt.losses.base import Loss


@wrap_torch_function(lambda loss, scores, *others: (scores,))
def configured_loss(loss: Loss, scores: Tensor, targets: Tensor, weights: Tensor | None) -> Tensor:
    """A trace records it as one call."""
    return loss.mean(scores, targets, weights)


class ConfiguredLoss(Operation):
    def __init__(self, node: Node) -> None:
        super().__init__(node.inputs, node.outputs)
        self._loss: Loss = node.args[0]

    def forward(self, run: PassContext, *inputs: Any) -> tuple[Any, ...]:
        return self._gradient_and_values(*inputs)

    def backward(self, run: PassContext, saved: Any, *gradients: Any) -> Gradients:
        return [saved * gradients[0].reshape(-1, *[1] * (saved.ndim - 1)), *[None] * (len(self.needs) - 1)]

    @as_one_call
    def _gradient_and_values(self, scores: Tensor, targets: Tensor, weights: Tensor | None = None) -> Any:
        sizes = np.full(len(scores), scores.shape[1])
        values, gradient = self._loss.stacked(
            scores, Batch(slice(None), None, targets, weights, sizes, sizes)
        )
        return gradient.contiguous(), values.contiguous()
