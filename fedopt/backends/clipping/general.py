"""Each row's gradient for a model that has no stacked program."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from fedopt.backends.autograd import AutogradStack, client_batch
from fedopt.backends.clipping.base import RowBackend
from fedopt.backends.clipping.gradients import Explicit, RowGradients
from fedopt.backends.effects.state import Effects, ModuleState
from fedopt.backends.problem import Problem
from fedopt.core import seeds
from fedopt.core.layout import Slot, Weights
from fedopt.data.examples import Batch, map_tensors
from fedopt.losses.base import Loss
from fedopt.models.copying import clone


class MappedRows(RowBackend):
    """The module under `torch.func.vmap`, with each row given its own view of the parameters."""

    name = "torch.func"

    def __init__(self, problem: Problem, draws: bool) -> None:
        super().__init__(problem, draws)
        self._forward = _Forward(clone(problem.model, share_frozen=True), problem.loss)
        for layer in self._forward.modules():
            if isinstance(layer, nn.Embedding) and layer.padding_idx is not None:
                layer.register_forward_hook(_without_padding_gradient)
        self._state = ModuleState(self._forward.model, problem)

    def backward(self, weights: Weights, batch: Batch) -> tuple[Tensor, dict[Slot, RowGradients]]:
        problem, count, slots = self._problem, len(batch.sizes), self._problem.layout.parameters
        own = {
            f"model.{slot.name}": slot.view(weights.parameters).expand(count, *slot.shape).requires_grad_()
            for slot in slots
        }
        buffers = {
            f"model.{slot.name}": slot.view(vector).to(slot.dtype)
            for group, vector in zip(problem.layout.groups[1:], weights[1:], strict=True)
            for slot in group
        }

        def forward(parameters: dict[str, Tensor], inputs: Any, targets: Any) -> Any:
            return torch.func.functional_call(self._forward, parameters | buffers, (inputs, targets))

        mapped = torch.func.vmap(
            forward, (0, 0, None if batch.targets is None else 0), randomness="different"
        )
        seeded = seeds.seeded(int(batch.seeds[0]), problem.device) if self._draws else nullcontext()
        with torch.enable_grad(), seeded:
            losses = self._losses(mapped(own, batch.inputs, batch.targets), batch)
            found = torch.autograd.grad(losses.sum(), list(own.values()), allow_unused=True)
        self._state.load(None)  # what these rows left in the module must not reach the next
        pairs = zip(slots, found, strict=True)
        return losses.detach(), {slot: Explicit(rows) for slot, rows in pairs if rows is not None}

    def _losses(self, outputs: Any, batch: Batch) -> Tensor:
        """Outside vmap, since a loss may read its tensors' values."""
        loss = self._problem.loss
        if isinstance(outputs, Tensor) and not loss.is_users and loss.user_code() is None:
            return loss.by_client(outputs, batch)
        parts: dict[int, tuple[Tensor, ...]] = {}
        map_tensors(lambda tensor: parts.update({id(tensor): tensor.unbind()}), outputs)
        losses = []
        for row in range(len(batch.sizes)):
            own = map_tensors(lambda tensor, row=row: parts[id(tensor)][row], outputs)
            losses.append(loss.mean(own, *batch.client(row)[1:]))
        return torch.stack(losses)


class LoopedRows(RowBackend):
    """Plain autograd, one row after another. It runs any module, and a method's `client_loss`."""

    name = "autograd"

    def __init__(self, problem: Problem, draws: bool) -> None:
        super().__init__(problem, draws)
        self._stack = AutogradStack(problem, Effects(has_code=True), "both" if draws else "none")

    def backward(self, weights: Weights, batch: Batch) -> tuple[Tensor, dict[Slot, RowGradients]]:
        stack, layout, losses = self._stack, self._problem.layout, []
        stack.contexts = self.contexts
        rows = weights.parameters.new_empty(len(batch.sizes), layout.size)
        for place, row in enumerate(rows):
            # What one row leaves in the module must not reach the next.
            stack.load(weights, 1)
            stack.load_module_state([None])
            losses.append(stack.backward(client_batch(batch, place)).loss)
            row.copy_(stack.gradients[0])
        return torch.cat(losses), {slot: Explicit(slot.view(rows)) for slot in layout.parameters}


class _Forward(nn.Module):
    def __init__(self, model: nn.Module, loss: Loss) -> None:
        super().__init__()
        self.model, self._loss = model, loss

    def forward(self, inputs: Any, targets: Any) -> Any:
        return self._loss.forward(self.model, inputs, targets)


def _without_padding_gradient(layer: nn.Embedding, inputs: tuple[Tensor], vectors: Tensor) -> Tensor:
    """Under vmap, torch spares the padding vector only in the first row."""
    return vectors.where(inputs[0].ne(layer.padding_idx or 0).unsqueeze(-1), vectors.detach())
