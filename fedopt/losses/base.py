"""The contract of a loss."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fedopt.data.examples import Batch
from fedopt.parts import Part


class Loss(Part, kind="loss"):
    def each(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """One value an example. Their mean is the batch's loss."""
        raise NotImplementedError

    def separable(self, targets: Any) -> bool:
        """Whether an example's value is independent of the rest of its batch."""
        return True

    def mean(self, outputs: Any, targets: Any, weights: Tensor | None = None) -> Tensor:
        """The loss of one client's batch, from whatever the model returned."""
        values = self.each(scores(outputs), targets)
        return (values if weights is None else values * weights).mean()

    def stacked(self, outputs: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Each client's loss, and its gradient by `outputs`, which is `[clients, batch, ...]`."""
        outputs = outputs.detach().requires_grad_()
        with torch.enable_grad():
            if self.separable(batch.client(0).targets):
                values = self.each(outputs.flatten(0, 1), batch.targets.flatten(0, 1)).view(len(outputs), -1)
                losses = values.mean(1) if batch.weights is None else (values * batch.weights).mean(1)
            else:
                rows = enumerate(outputs.unbind())
                losses = torch.stack([self.mean(own, *batch.client(row)[1:]) for row, own in rows])
            (gradient,) = torch.autograd.grad(losses.sum(), outputs)
        return losses.detach(), gradient

    @classmethod
    def expand(cls, given: Any) -> Any:
        return {"name": "python", "function": given} if callable(given) else given


def scores(outputs: Any) -> Tensor:
    """The predictions in a model's outputs: the tensor itself, its `logits`, or the first of several."""
    if isinstance(outputs, Mapping):
        return scores(outputs["logits"] if "logits" in outputs else next(iter(outputs.values())))
    return scores(outputs[0]) if isinstance(outputs, tuple | list) else outputs
