"""One small step of a client's work, run before round 1 to see how the model and the method behave."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from copy import copy
from operator import itemgetter

import torch
from torch import nn

from fedopt.backends.autograd import batch_loss, modes_restored
from fedopt.backends.context import Context, frozen_copy
from fedopt.backends.kernels import products
from fedopt.backends.problem import Problem
from fedopt.backends.stacked.check import TOLERANCE, close, full_precision
from fedopt.core import seeds
from fedopt.core.errors import InputError
from fedopt.core.messages import Tensors
from fedopt.data.examples import Sample, tensors_in
from fedopt.models.copying import clone, original_of
from fedopt.training.spec import TrainingSpec


class TrialStep:
    """Call it on a copy of the model. It runs as a new client and, if that keeps state, once more."""

    def __init__(
        self, problem: Problem, spec: TrainingSpec, client: str, take: Callable[[int], Sample]
    ) -> None:
        """`take` gives a new batch of so many examples."""
        self._problem, self._spec, self._client, self._take = problem, spec, client, take
        self.reruns = False  # activation checkpointing runs layers again in the backward pass
        self.unstackable = "the method has its own `client_train`" if spec.client_train else None
        self._context: Context | None = None  # of the last trial round, before it trained
        self.states: list[Tensors] = [{}]  # the context's, as each kind of client begins to train

    @torch.enable_grad()
    def __call__(self, model: nn.Module, examples: int = 3) -> None:
        self.states = []
        if state := self._round(model, examples, {}):
            self._round(model, examples, state)

    def smallest_batch(self) -> int:
        """2 if a batch of one fails, as under BatchNorm. A larger one must have worked."""
        try:
            self._on_a_copy(1)
        except Exception:
            return 2
        return 1

    @torch.no_grad()
    def with_targets(self, sample: Sample) -> Sample:
        """As the method's `client_targets` leaves it, for the last kind of client."""
        if (hook := self._spec.client_targets) is None:
            return sample
        assert self._context is not None
        return sample._replace(targets=hook(self._context.start_batch(sample), self._context))

    def targets_are_separable(self, sample: Sample) -> bool:
        """Whether `client_targets` gives each example the same, whichever batch it is in."""
        with seeds.seeded(0, self._problem.device), full_precision():
            # Another order than the whole's, so that random draws differ too.
            last, first, whole = (
                tensors_in(self.with_targets(sample.map(itemgetter(part))).targets)
                for part in (slice(3, None), slice(3), slice(None))
            )
        tolerance = TOLERANCE[self._problem.layout.dtype][0] / 100
        return all(
            own.ndim and close(torch.cat(parts), own, tolerance)
            for own, *parts in zip(whole, first, last, strict=True)
        )

    def allows_onednn(self) -> bool:
        if not (self._problem.device.type == "cpu" and products.can_batch()):
            return False
        try:
            products.with_onednn(self._on_a_copy, 3)
        except Exception:  # torch refuses to report its precision meanwhile, if the module asks
            return False
        return True

    def _on_a_copy(self, examples: int) -> None:
        with seeds.seeded(0, self._problem.device):
            self(clone(self._problem.model, share_frozen=True), examples)

    def _round(self, model: nn.Module, examples: int, state: Tensors) -> Tensors:
        problem, spec = self._problem, self._spec
        server = frozen_copy(problem, lambda: problem.layout.read(problem.model, problem.device))
        context = Context(problem, 1 + bool(state), self._client, state, spec.first_broadcast, server)
        sample = self._take(examples)
        if spec.client_start:
            with torch.no_grad():
                spec.client_start(map(context.start_batch, [sample]), context)
        self.states.append({name: own.detach().clone() for name, own in context.checked_state().items()})
        self._context = copy(context)
        self._context.state = self.states[-1]
        sample = self.with_targets(sample)
        with modes_restored(model):
            if spec.client_train:
                spec.client_train(model, [context.start_batch(sample)], context)
            else:
                self._backward(model, sample, context)
        if spec.client_finish:
            with modes_restored(model), torch.no_grad():
                spec.client_finish(model, context)
        return context.checked_state()

    def _backward(self, model: nn.Module, sample: Sample, context: Context) -> None:
        problem, loss = self._problem, self._problem.loss
        mean, outputs = batch_loss(problem, model, sample, context)
        built_in = loss.user_code() is None and problem.client_loss is None
        if built_in and (loss.uses_model_loss(outputs) or loss.passes_labels(model, sample.targets)):
            self.unstackable = "the model computes its own loss"
        if not mean.requires_grad and mean == 0:  # these examples have no labels
            return
        passed = [p for p in original_of(problem.model).parameters() if p.requires_grad and not built_in]
        with ExitStack() as hooks:
            for parameter in passed:
                hooks.enter_context(parameter.register_hook(_refuse_gradient))
            for module in model.modules():
                if not isinstance(module, torch.jit.ScriptModule):
                    hooks.enter_context(module.register_forward_pre_hook(self._note_rerun))
            mean.backward()

    def _note_rerun(self, *_: object) -> None:
        self.reruns = True


def _refuse_gradient(_: object) -> None:
    raise InputError(
        "the loss reads the parameters of the module passed as `model`, but clients train copies of it. "
        "Return that term from `forward` beside the scores, or write it in a method's `client_loss`."
    )
