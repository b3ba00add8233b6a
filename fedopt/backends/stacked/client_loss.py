"""A method's `client_loss` as a forward pass to trace, with the context's tensors among its inputs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fedopt.backends.base import MustSplitError
from fedopt.backends.context import Context
from fedopt.backends.problem import Problem
from fedopt.backends.stacked.graph import NotStackableError
from fedopt.backends.stacked.operations.configured_loss import configured_loss
from fedopt.core.layout import Weights, named_tensors
from fedopt.core.messages import Tensors, prefixed, under
from fedopt.core.torch_internals import MODULE_REGISTRIES, tensor_version
from fedopt.data.examples import Sample
from fedopt.losses.outputs import scores
from fedopt.models.copying import clone


def context_tensors(problem: Problem, start: Weights, contexts: Sequence[Context]) -> Tensors:
    """A row for each client."""
    if len({tuple((name, t.shape, t.dtype) for name, t in own.state.items()) for own in contexts}) > 1:
        raise MustSplitError("the clients' states differ in form")
    views = problem.layout.views(start)
    weights = {
        slot.name: views[slot.name].to(slot.dtype) for slots in problem.layout.groups for slot in slots
    }
    common = prefixed("global", weights) | prefixed("broadcast", contexts[0].broadcast)
    states = {name: torch.stack([own.state[name] for own in contexts]) for name in contexts[0].state}
    return {name: t.expand(len(contexts), *t.shape) for name, t in common.items()} | prefixed("state", states)


class ClientLoss:
    """For one trace. Its inputs are a batch's inputs, targets and weights, and `context_tensors`."""

    def __init__(self, problem: Problem, round: int) -> None:
        self._problem, self._round = problem, round
        self._global_model = clone(problem.model, share_frozen=True).eval()
        self.reads_round = False

    def __call__(self, model: nn.Module, inputs: Any) -> Tensor:
        problem, (*sample, tensors) = self._problem, inputs
        self._point_global_model_at(under("global", tensors))
        state, broadcast = under("state", tensors), under("broadcast", tensors)
        context = _TracedContext(problem, self._round, "", state, broadcast, lambda: self._global_model)
        before = _identities(context)
        assert problem.client_loss is not None
        loss = problem.client_loss(model, context.start_batch(Sample(*sample)), context)
        if _identities(context) != before:
            raise NotStackableError("`client_loss` changes its context")
        self.reads_round = context.reads_round
        return loss.mean() if loss.ndim else loss

    def _point_global_model_at(self, weights: Tensors) -> None:
        replacements = {
            id(t): weights[k] for k, t in named_tensors(self._global_model).items() if k in weights
        }
        for module in self._global_model.modules():
            for registry in map(vars(module).__getitem__, MODULE_REGISTRIES):
                registry.update({key: replacements.get(id(old), old) for key, old in registry.items()})


class _TracedContext(Context):
    reads_round = False

    @property
    def round(self) -> int:
        self.reads_round = True
        return self._round

    @property
    def client(self) -> str:
        raise NotStackableError("`client_loss` reads the client's name")

    def loss(self, outputs: Any, targets: Any) -> Tensor:
        loss = self._problem.loss
        built_in = loss.user_code() is None and not loss.uses_model_loss(outputs)
        if built_in and isinstance(targets, Tensor) and not targets.requires_grad:
            result: Tensor = configured_loss(loss, scores(outputs), targets, self._weights)
            return result
        return super().loss(outputs, targets)


def _identities(context: Context) -> list[tuple[str, int, int]]:
    named = (context.state, context.broadcast, context.upload)
    return [
        (name, id(tensor), tensor_version(tensor)) for tensors in named for name, tensor in tensors.items()
    ]
