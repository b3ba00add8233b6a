"""Gradients by plain autograd, one client at a time. It runs any module."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Literal

import torch
from torch import Tensor

from fedopt import seeds
from fedopt.data.examples import Batch
from fedopt.layout import Weights, named_tensors, owner_of, real
from fedopt.local.copies import Copies, Pass
from fedopt.losses.base import scores
from fedopt.models.base import clone
from fedopt.stacking.kernels import leave

if TYPE_CHECKING:
    from fedopt.problem import Problem

# Where the model draws from the global generators. Those stretches run one thread at a time.
Randomness = Literal["none", "forward", "both"]


def client_batch(batch: Batch, place: int) -> Batch:
    """One client's part of a batch, for a stack of one."""
    own = slice(place, place + 1)
    inputs, targets, weights = batch.client(place).map(lambda tensor: tensor.unsqueeze(0))
    return Batch(slice(0, 1), inputs, targets, weights, batch.sizes[own], batch.seeds[own])


class AutogradCopies(Copies):
    def __init__(self, problem: Problem, randomness: Randomness) -> None:
        super().__init__(problem, capacity=1)
        self._problem, self._randomness = problem, randomness
        self._model = clone(problem.model, share_frozen=True)
        slots = problem.layout.parameters
        tensors = named_tensors(self._model)
        self._parameters = [tensors[slot.name] for slot in slots]
        self._gradient_views = [slot.view(self._gradients[0]) for slot in slots]
        views = problem.layout.views(self._weights.rows(0))
        self._views = [views[slot.name] for slot in slots]
        # Held as owner and attribute, because a forward pass may rebind a buffer.
        self._places = [
            (owner_of(self._model, name), name.split(".")[-1], view) for name, view in views.items()
        ]
        self._unsaved = [name for name, _ in problem.model.named_buffers() if name not in views]

    def load(self, start: Weights, count: int) -> None:
        super().load(start, count)
        if self._unsaved:
            own, initial = named_tensors(self._model), named_tensors(self._problem.model)
            for name in self._unsaved:
                if own[name].shape == initial[name].shape:
                    own[name].detach().copy_(initial[name])

    def backward(self, batch: Batch) -> Pass:
        result, gradients = self._run(batch)
        for view, gradient in zip(self._gradient_views, gradients, strict=True):
            if gradient is None:
                view.zero_()
            else:
                view.copy_(gradient)
        return result

    def descend(self, batch: Batch, lr: float) -> Pass:
        result, gradients = self._run(batch)
        used = [(view, g) for view, g in zip(self._views, gradients, strict=True) if g is not None]
        if used:
            torch._foreach_add_([view for view, _ in used], [g for _, g in used], alpha=-lr)
        return result

    def _run(self, batch: Batch) -> tuple[Pass, list[Tensor | None]]:
        inputs, targets, weights = batch.client(0)
        self._lend_weights()
        with torch.enable_grad(), self._seeded(batch, "both"):
            with self._seeded(batch, "forward"), self._rounding():
                outputs = self._problem.loss.forward(self._model, inputs, targets)
                loss = self._problem.loss.mean(outputs, targets, weights)
            if loss.requires_grad:
                loss.backward()
        self._take_weights_back()
        gradients = [
            None if p.grad is None else real(p.grad.to_dense().resolve_conj()) for p in self._parameters
        ]
        for parameter in self._parameters:
            parameter.grad = None
        slots = zip(self._problem.layout.parameters, gradients, strict=True)
        unused = tuple(slot for slot, gradient in slots if gradient is None)
        predictions = scores(outputs)
        predictions = predictions.detach().unsqueeze(0) if isinstance(predictions, Tensor) else None
        return Pass(loss.detach().view(1).to(self._gradients.dtype), predictions, unused), gradients

    def _rounding(self) -> AbstractContextManager[object]:
        return torch.autocast(self._problem.device.type, torch.bfloat16) if leave.bf16 else nullcontext()

    def _seeded(self, batch: Batch, stretch: Randomness) -> AbstractContextManager[None]:
        if self._randomness != stretch:
            return nullcontext()
        return seeds.seeded(int(batch.seeds[0]), self._problem.device)

    def _lend_weights(self) -> None:
        """Tensors share memory with the flat vectors where their type allows, and get a copy otherwise."""
        for owner, attribute, view in self._places:
            tensor = getattr(owner, attribute)
            if tensor.data_ptr() == view.data_ptr():
                continue
            if tensor.dtype == view.dtype:
                tensor.data = view
            else:
                real(tensor.detach()).copy_(view)

    def _take_weights_back(self) -> None:
        for owner, attribute, view in self._places:
            tensor = getattr(owner, attribute)
            # A narrower parameter is only a rounded copy of its master.
            rounded = isinstance(tensor, torch.nn.Parameter) and tensor.dtype != view.dtype
            if tensor.data_ptr() != view.data_ptr() and not rounded:
                view.copy_(real(tensor.detach()))
