"""Gradients by plain autograd, one client at a time. It runs any module."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from fedopt.backends.base import ModelStack, Pass, if_alike
from fedopt.backends.context import Context
from fedopt.backends.effects.state import Effects, ModuleState
from fedopt.backends.kernels.flags import flags
from fedopt.backends.kernels.products import with_onednn
from fedopt.backends.problem import Problem
from fedopt.core import seeds
from fedopt.core.errors import InputError
from fedopt.core.layout import Weights, named_tensors, owner_of, real
from fedopt.core.torch_internals import foreach_add_
from fedopt.data.examples import Batch, Sample
from fedopt.losses.base import scores
from fedopt.models.copying import clone

# Where the model draws from the global generators. Those parts run one thread at a time.
Randomness = Literal["none", "forward", "both"]
Gradients = list[Tensor | None]


def client_batch(batch: Batch, place: int) -> Batch:
    """One client's part of a batch, for a stack of one."""
    own = slice(place, place + 1)
    inputs, targets, weights = batch.client(place).map(lambda tensor: tensor.unsqueeze(0))
    return Batch(slice(0, 1), inputs, targets, weights, batch.sizes[own], batch.seeds[own])


def batch_loss(
    problem: Problem, model: nn.Module, sample: Sample, context: Context | None
) -> tuple[Tensor, Any]:
    """What one client steps on, and the model's outputs unless the method computes the loss."""
    if problem.client_loss is None:
        outputs = problem.loss.forward(model, sample.inputs, sample.targets)
        return problem.loss.mean(outputs, sample.targets, sample.weights), outputs
    assert context is not None
    if not isinstance(loss := problem.client_loss(model, context.start_batch(sample), context), Tensor):
        raise InputError(f"`client_loss` returned {type(loss).__name__}, not a tensor")
    return loss.mean(), None


@contextmanager
def modes_restored(model: nn.Module) -> Iterator[None]:
    """A method may freeze layers or switch them to evaluation. The next client starts afresh."""
    training = [(module, module.training) for module in model.modules()]
    trainable = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
    try:
        yield
    finally:
        for module, mode in training:
            module.training = mode
        for parameter, mode in trainable:
            parameter.requires_grad_(mode).grad = None


class AutogradStack(ModelStack):
    """A stack's rows take turns, each with a module of its own. They share the optimizer's call."""

    def __init__(
        self,
        problem: Problem,
        effects: Effects,
        randomness: Randomness,
        switch: bool = False,
        capacity: int = 1,
    ) -> None:
        """`switch`: whether a thread that computes alone should send the module's products to oneDNN."""
        super().__init__(problem, capacity)
        self._switch, self._effects = switch, effects
        self._problem, self._randomness = problem, randomness
        self._replicas: list[Replica] = []
        self._states: list[ModuleState] = []

    def load(self, start: Weights, count: int) -> None:
        super().load(start, count)
        for row in range(len(self._replicas), count):
            self._replicas.append(Replica(self._problem, self._weights.rows(row), self._gradients[row]))
            if self._effects.has_code:
                self._states.append(
                    ModuleState(self._replicas[-1].model, self._problem, self._effects.scratch)
                )

    def load_module_state(self, dumps: Sequence[Tensor | None]) -> None:
        for state, dumped in zip(self._states, dumps, strict=False):
            state.load(dumped)

    def dump_module_state(self) -> list[Tensor | None]:
        return [state.dump() for state in self._states[: self._count]]

    def module(self, row: int) -> AbstractContextManager[nn.Module]:
        return self._replicas[row].lent()

    def freeze(self, names: frozenset[str]) -> None:
        if names != self._frozen:
            for replica in self._replicas:
                replica.freeze(names)
        super().freeze(names)

    def backward(self, batch: Batch) -> Pass:
        return self._pass(batch, Replica.store)

    def descend(self, batch: Batch, lr: float) -> Pass:
        return self._pass(batch, partial(Replica.descend, lr=lr))

    def _pass(self, batch: Batch, use: Callable[[Replica, Gradients], None]) -> Pass:
        with_scores = len(batch.sizes) == 1 or self.with_scores
        run = partial(with_onednn, self._run) if self._switch and flags.alone else self._run
        losses, predictions, unused = [], [], []
        # A thread that computes alone saves and restores the generators once for all its clients.
        at_once = self._randomness != "none" and flags.alone
        with seeds.fork_rng(self._problem.device) if at_once else nullcontext():
            for place, replica in enumerate(self._replicas[batch.rows]):
                loss, outputs = run(replica, batch, place)
                gradients = replica.take_gradients()
                use(replica, gradients)
                losses.append(loss)
                if with_scores and isinstance(own := scores(outputs), Tensor):
                    predictions.append(own.detach().unsqueeze(0))
                slots = zip(self._layout.parameters, gradients, strict=True)
                unused.append(tuple(slot for slot, gradient in slots if gradient is None))
        joined = torch.cat(predictions) if len(predictions) > 1 else next(iter(predictions), None)
        return Pass(torch.cat(losses).to(self._gradients.dtype), joined, if_alike(unused))

    def _run(self, replica: Replica, batch: Batch, place: int) -> tuple[Tensor, Any]:
        seed, context = int(batch.seeds[place]), self.contexts[batch.rows][place] if self.contexts else None
        replica.lend_weights()
        with torch.enable_grad(), self._seeded(seed, "both"):
            with self._seeded(seed, "forward"), self._rounding():
                loss, outputs = batch_loss(self._problem, replica.model, batch.client(place), context)
            if loss.requires_grad:
                loss.backward()
        replica.take_weights_back()
        return loss.detach().view(1), outputs

    def _rounding(self) -> AbstractContextManager[object]:
        return torch.autocast(self._problem.device.type, torch.bfloat16) if flags.bf16 else nullcontext()

    def _seeded(self, seed: int, part: Randomness) -> AbstractContextManager[None]:
        if self._randomness != part:
            return nullcontext()
        if flags.alone:
            seeds.seed_all(seed, self._problem.device)
            return nullcontext()
        return seeds.seeded(seed, self._problem.device)


class Replica:
    """A copy of the module that works on one row of the flat vectors."""

    def __init__(self, problem: Problem, weights: Weights, gradient: Tensor) -> None:
        self.model = clone(problem.model, share_frozen=True)
        self._layout, tensors = problem.layout, named_tensors(self.model)
        slots = problem.layout.parameters
        self._names = [slot.name for slot in slots]
        self._parameters = [tensors[name] for name in self._names]
        self._gradient_views = [slot.view(gradient) for slot in slots]
        self.point_at(weights)
        # cuDNN needs a recurrent layer's weights in a block of their own.
        self._packed = () if problem.device.type == "cpu" else nn.RNNBase
        _keep_channels_last(self.model)

    def point_at(self, weights: Weights) -> None:
        views = self._layout.views(weights)
        self._views = [views[name] for name in self._names]
        # Held as owner and attribute, because a forward pass may rebind a buffer.
        self._places = [
            (owner_of(self.model, name), name.split(".")[-1], view) for name, view in views.items()
        ]

    @contextmanager
    def lent(self) -> Iterator[nn.Module]:
        """The module, for a method's own code. Changes to its weights count once the block ends."""
        self.lend_weights()
        with modes_restored(self.model):
            yield self.model
        self.take_weights_back(stepped=True)

    def freeze(self, names: frozenset[str]) -> None:
        for name, parameter in zip(self._names, self._parameters, strict=True):
            parameter.requires_grad_(name not in names)

    def lend_weights(self) -> None:
        """Tensors share memory with the flat vectors where their type allows, and get a copy otherwise."""
        for owner, attribute, view in self._places:
            tensor = getattr(owner, attribute)
            if tensor.data_ptr() == view.data_ptr():
                continue
            if tensor.dtype == view.dtype and not isinstance(owner, self._packed):
                tensor.data = view
            else:
                real(tensor.detach()).copy_(view)

    def take_weights_back(self, stepped: bool = False) -> None:
        """`stepped`: whether an optimizer may have changed the module's parameters."""
        for owner, attribute, view in self._places:
            tensor = getattr(owner, attribute)
            if tensor.data_ptr() == view.data_ptr():
                continue
            # Otherwise a half-precision parameter is only a rounded copy of the flat vector's.
            if stepped or tensor.dtype == view.dtype or not isinstance(tensor, nn.Parameter):
                view.copy_(real(tensor.detach()))

    def take_gradients(self) -> Gradients:
        gradients = [parameter.grad for parameter in self._parameters]
        for parameter in self._parameters:
            parameter.grad = None
        return [None if own is None else real(own.to_dense().resolve_conj()) for own in gradients]

    def store(self, gradients: Gradients) -> None:
        for view, gradient in zip(self._gradient_views, gradients, strict=True):
            if gradient is None:
                view.zero_()
            else:
                view.copy_(gradient)

    def descend(self, gradients: Gradients, lr: float) -> None:
        used = [(view, g) for view, g in zip(self._views, gradients, strict=True) if g is not None]
        if used:
            foreach_add_([view for view, _ in used], [g for _, g in used], alpha=-lr)


def _keep_channels_last(model: nn.Module) -> None:
    """In the flat vector a weight loses that quicker layout, so its layer's input gets it instead.

    In that layout torch's GroupNorm loses precision, and its InstanceNorm gets a batch of one wrong.
    """
    if any(isinstance(layer, nn.GroupNorm) for layer in model.modules()):
        return

    def convert(_: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...] | None:
        if len(inputs) != 1 or inputs[0].ndim != 4 or len(inputs[0]) == 1:
            return None
        return (inputs[0].to(memory_format=torch.channels_last),)

    for layer in model.modules():
        if (
            type(layer) is nn.Conv2d
            and layer.weight.stride(1) == 1
            and layer.weight.stride(0) > layer.in_channels
        ):
            layer.register_forward_pre_hook(convert)
