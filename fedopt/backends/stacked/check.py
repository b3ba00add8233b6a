"""Tries a program on real examples before it is trusted."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedopt.backends.autograd import AutogradStack, client_batch
from fedopt.backends.base import MustSplitError, Pass
from fedopt.backends.context import Context, frozen_copy
from fedopt.backends.effects.state import Effects
from fedopt.backends.problem import Problem
from fedopt.backends.stacked.client_loss import context_tensors
from fedopt.backends.stacked.graph import NotStackableError
from fedopt.backends.stacked.operations.masks import TorchMasks
from fedopt.backends.stacked.programs import Programs
from fedopt.backends.stacked.stack import TracedStack
from fedopt.core import seeds
from fedopt.core.errors import describe
from fedopt.core.layout import Weights
from fedopt.core.messages import Tensors
from fedopt.data.examples import Batch, Sample, map_tensors, tensors_in
from fedopt.losses.custom import PythonLoss
from fedopt.models.copying import clone

TRIAL_EXAMPLES = 8
_FIRST, _SECOND = [0, 1, 2, 3], [4, 5, 6, 7]
# Rounding can tip a ReLU or a maximum, which moves a gradient far more than it moves the scores.
TOLERANCE = {torch.float32: (1e-3, 3e-2), torch.float64: (1e-9, 1e-7)}


@torch.no_grad()
def derive(
    problem: Problem, sample: Sample, exact: bool, states: list[Tensors], broadcast: Tensors
) -> tuple[Programs, bool]:
    """The model's programs, and whether they allow padding. Raises NotStackableError with the reason.

    A method's `client_loss` is tried with the `broadcast` and each of the `states`.
    """
    layout = problem.layout
    if any(slot.dtype != layout.dtype for slot in (*layout.parameters, *layout.buffers)):
        raise NotStackableError("its tensors are not all float32 or all float64")
    try:
        trial = _Trial(problem, sample, exact, states[-1], broadcast)
        programs = trial.programs
        with full_precision():
            if programs.first.draws and problem.device.type != "cpu":
                # A GPU's dropout kernel draws other masks, so only a CPU can compare the two paths.
                derive(
                    _on_cpu(problem),
                    sample.map(Tensor.cpu),
                    exact,
                    *map_tensors(Tensor.cpu, (states, broadcast)),
                )
                trial.stacked_pass()
            else:
                for state in states:
                    trial.compare_with_autograd(state)
            return programs, trial.allows_padding()
    except NotStackableError:
        raise
    except MustSplitError as reason:
        raise NotStackableError(str(reason)) from None
    except UserWarning as warning:
        call = re.search(r"aten::\w+", str(warning))
        raise NotStackableError(f"torch's vmap has no rule for {call[0] if call else 'a call'}") from None
    except Exception as error:
        raise NotStackableError(f"stacking it fails with {describe(error).splitlines()[0]:.160}") from error


class _Trial:
    def __init__(
        self, problem: Problem, sample: Sample, exact: bool, state: Tensors, broadcast: Tensors
    ) -> None:
        self._problem, self._sample, self._state, self._broadcast = problem, sample, state, broadcast
        self._start = problem.layout.read(problem.model, problem.device)
        # Layers that start at zero would hide whatever comes before them.
        rng = torch.Generator().manual_seed(0)
        for slot in problem.layout.parameters:
            if not (view := slot.view(self._start.parameters)).any():
                view.copy_(0.05 * torch.randn(slot.shape, generator=rng))
        self._exact, self._rough = TOLERANCE[problem.layout.dtype]
        first = sample.map(lambda tensor: tensor[_FIRST])
        inputs = first.inputs
        if problem.client_loss is not None:
            tensors = context_tensors(problem, self._start, self._contexts(1))
            inputs = (*first, {name: rows[0] for name, rows in tensors.items()})
        self.programs = Programs(problem, inputs, exact=exact)
        self._stack = TracedStack(problem, self.programs, 2)
        self._stack.masks = TorchMasks

    def _contexts(self, count: int) -> list[Context]:
        problem, server = self._problem, frozen_copy(self._problem, lambda: self._start)
        return [
            Context(problem, 1, str(row), dict(self._state), self._broadcast, server) for row in range(count)
        ]

    def _batch(self, *clients: list[int]) -> Batch:
        inputs, targets, weights = self._sample.map(
            lambda tensor: torch.stack([tensor[own] for own in clients])
        )
        sizes, seeds = np.array([len(own) for own in clients]), np.arange(len(clients), dtype=np.uint64)
        return Batch(slice(0, len(clients)), inputs, targets, weights, sizes, seeds)

    def _scores(self, examples: list[int]) -> Tensor:
        self._stack.load(self._start, 1)
        scores: Tensor = self._stack.backward(self._batch(examples)).scores[0]
        return scores

    def stacked_pass(self) -> tuple[Pass, list[Weights]]:
        """Of two clients with different weights, which it returns as they were."""
        stack, device = self._stack, self._problem.device
        stack.load(self._start, 2)
        stack.contexts, batch = self._contexts(2), self._batch(_FIRST, _SECOND)
        if self.programs.get(stack.inputs_of(batch)) is None:
            raise NotStackableError("`client_loss` cannot be traced alike for new and returning clients")
        stack.weights.parameters[1].mul_(0.9)
        starts = [Weights(*(vector.clone() for vector in stack.weights.rows(row))) for row in range(2)]
        with vmap_must_not_loop(), seeds.seeded(0, device):
            generators = seeds.global_state(device)
            stacked = stack.backward(batch)
            if seeds.global_state(device) != generators:
                raise NotStackableError("the loss draws random numbers")
        return stacked, starts

    def compare_with_autograd(self, state: Tensors) -> None:
        self._state = state
        stack, batch, (stacked, starts) = self._stack, self._batch(_FIRST, _SECOND), self.stacked_pass()
        plain = AutogradStack(self._problem, Effects(), "both")
        for row, start in enumerate(starts):
            plain.load(start, 1)
            plain.contexts = self._contexts(1)
            expected = plain.backward(client_batch(batch, row))
            pairs = [(stacked.loss[row], expected.loss[0])]
            pairs += [] if expected.scores is None else [(stacked.scores[row], expected.scores[0])]
            pairs += zip(stack.weights.rows(row), plain.weights.rows(0), strict=True)
            if (
                not all(close(*pair, self._exact) for pair in pairs)
                or not close(stack.gradients[row], plain.gradients[0], self._rough)
                or stacked.unused != expected.unused
            ):
                raise NotStackableError("its stacked form gave another result on a trial batch")

    def allows_padding(self) -> bool:
        """Whether an example's scores depend on that example alone, and a pass leaves no trace."""
        program = self.programs.first
        normalizes = any(node.name in ("batch_norm", "instance_norm") for node in program.graph.nodes)
        if program.draws or program.graph.updated or program.graph.reads_sizes or normalizes:
            return False
        if self.programs.traces_loss or not self._problem.loss.separable(self._sample.targets):
            return False
        scores = self._scores(_FIRST)
        return (
            len(scores) == len(_FIRST)
            and torch.equal(scores[:1], self._scores([0, 5, 6, 7])[:1])
            and torch.equal(scores[1:], self._scores([4, 1, 2, 3])[1:])
            and close(scores, self._scores([*_FIRST, 0])[:-1], self._exact / 100)
        )


def _on_cpu(problem: Problem) -> Problem:
    """A user's loss may hold tensors on the device, so any function of the outputs stands in for it."""
    cpu, loss = torch.device("cpu"), problem.loss
    if loss.user_code() is not None:
        loss = PythonLoss(
            function=lambda outputs, _: (
                torch.stack([t.sin().mean() for t in tensors_in(outputs)]).sum().expand(4)
            )
        )
    model = clone(problem.model).cpu()
    return replace(problem, model=model, loss=loss.bind(problem.description, cpu), device=cpu)


@contextmanager
def full_precision() -> Iterator[None]:
    """cuDNN rounds to TF32 by default, which would make the two paths differ by more than a fault does."""
    cudnn: Any = torch.backends.cudnn
    switches: list[Any] = [cudnn.conv, cudnn.rnn, torch.backends.cuda.matmul]
    before = [switch.fp32_precision for switch in switches]
    with ExitStack() as stack:
        for switch, value in zip(switches, before, strict=True):
            stack.callback(setattr, switch, "fp32_precision", value)
        if before[:2] == ["tf32", "tf32"]:  # torch's older flag must agree with the two
            stack.callback(setattr, cudnn, "allow_tf32", True)
            cudnn.allow_tf32 = False
        for switch, value in zip(switches, before, strict=True):
            if value == "tf32":
                switch.fp32_precision = "ieee"
        yield


@contextmanager
def vmap_must_not_loop() -> Iterator[None]:
    """For a call without a rule, vmap would loop over the clients, and warn at every step."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*performance drop.*")
        yield


def close(actual: Tensor, expected: Tensor, tolerance: float) -> bool:
    if torch.equal(actual, expected):
        return True
    if actual.shape != expected.shape:
        return False
    if not (expected.is_floating_point() and actual.norm().isfinite() and expected.norm().isfinite()):
        actual, expected = (tensor.cpu().double().nan_to_num(0, 0, 0) for tensor in (actual, expected))
    return bool((actual - expected).norm() <= tolerance * expected.norm())
