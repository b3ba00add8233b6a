"""Chooses how gradients are computed for a model, by trying it on a batch."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import torch
from torch import nn

from fedopt.backends.autograd import AutogradStack, Randomness
from fedopt.backends.base import ModelStack
from fedopt.backends.effects.state import Effects, observe, trial
from fedopt.backends.problem import Problem
from fedopt.backends.stacked import products
from fedopt.backends.stacked.check import TRIAL_EXAMPLES, derive
from fedopt.backends.stacked.graph import NotStackableError
from fedopt.backends.stacked.stack import TracedStack
from fedopt.core import seeds
from fedopt.core.errors import InputError, SettingsError, describe
from fedopt.data.examples import Sample, tensors_in
from fedopt.data.population import Population
from fedopt.models.copying import clone, original_of
from fedopt.training import sizing
from fedopt.training.batches import Batching
from fedopt.training.stacks import Costs

PREFETCH_BYTES = 4 << 20


@dataclass(frozen=True)
class Path:
    summary: str  # which path runs, and why
    capacity: int  # the most clients in one stack
    batching: Batching
    make_stack: Callable[[int], ModelStack]  # for a capacity
    effects: Effects
    costs: Costs = field(default_factory=Costs)
    serial: bool = False  # clients must train one after another in this process, as in a plain loop

    def plain(self, problem: Problem) -> ModelStack:
        """For one client, with no assumption about the model."""
        return AutogradStack(problem, self.effects, "both")

    def as_serial(self, problem: Problem, reason: str) -> Path:
        summary = f"plain autograd, one client after another, because {reason}"
        return Path(summary, 1, self.batching, lambda _: self.plain(problem), self.effects, serial=True)


def choose_backend(problem: Problem, population: Population, cohort: int) -> Path:
    """`cohort` is how many clients one thread can expect in a round."""
    if problem.config.client.precision and problem.layout.dtype == torch.float64:
        raise SettingsError("client.precision: bf16 is for float32 models, and this one is float64")
    sizes = np.diff(population.offsets)
    if not sizes.any():
        raise InputError("no client has any training examples")
    share = population.share(population.first + int(sizes.argmax()))
    # Clients may differ in shape unless the examples are uniform.
    index = population.order[:TRIAL_EXAMPLES] if population.examples.uniform else share[:TRIAL_EXAMPLES]
    sample = population.examples.take(torch.from_numpy(np.resize(index, TRIAL_EXAMPLES)), 0)
    problem.loss.check_model(problem.model)
    with trial(problem) as shared:
        step = _TrialStep(problem, sample)
        try:
            effects = observe(problem, shared, step)
        except (Exception, SystemExit) as error:
            shapes = ", ".join(f"{[3, *t.shape[1:]]} {t.dtype}" for t in tensors_in(sample))
            raise InputError(f"the model and loss fail on a batch ({shapes}): {describe(error)}") from error
        example_bytes = sum(tensor.nbytes for tensor in tensors_in(sample)) // TRIAL_EXAMPLES
        batching = Batching(
            smallest=_smallest_batch(problem, sample), prefetch=PREFETCH_BYTES // example_bytes
        )
        typical = int(np.median(sizes[sizes > 0]))
        try:
            reason = effects.shared or effects.doubt or effects.own or step.own_loss
            if reason or not problem.config.stack:
                raise NotStackableError(reason or "`stack` is off")
            programs, padding = derive(problem, sample)
        except NotStackableError as reason:
            switch = sizing.has_large_products(problem, typical) and _bears_the_switch(problem, step)
            randomness: Randomness = "none" if not effects.draws else "both" if step.reruns else "forward"
            copies = partial(AutogradStack, problem, effects, randomness, switch)
            capacity = 1 if effects.own else min(sizing.plain_capacity(problem), cohort)
            path = Path(f"plain autograd, because {reason}", capacity, batching, copies, effects)
            return path.as_serial(problem, str(reason)) if effects.shared or effects.doubt else path
    padding = padding and len(index) == TRIAL_EXAMPLES
    fitting = sizing.capacity(problem, programs.first, typical)
    # Where clients differ, one worker takes a few large ones and another many small ones.
    capacity = min(fitting, len(sizes), cohort if cohort == 1 or sizes.min() == sizes.max() else 2 * cohort)
    return Path(
        f"stacked, up to {capacity} client(s) at once",
        capacity,
        replace(batching, padding=padding),
        partial(TracedStack, problem, programs),
        effects,
        sizing.costs(problem, programs.first, typical, fitting, padding),
    )


class _TrialStep:
    """A forward and a backward pass on three examples."""

    def __init__(self, problem: Problem, sample: Sample) -> None:
        self._problem, self._sample = problem, sample.map(lambda tensor: tensor[:3])
        self.reruns = (
            False  # activation checkpointing runs layers again on the way back, and reseeds for them
        )
        self.own_loss: str | None = None

    @torch.enable_grad()
    def __call__(self, model: nn.Module) -> None:
        loss, (inputs, targets, weights) = self._problem.loss, self._sample.map(torch.clone)
        outputs = loss.forward(model, inputs, targets)
        mean = loss.mean(outputs, targets, weights)
        if loss.user_code() is None and (loss.gives_way(outputs) or loss.passes_labels(model, targets)):
            self.own_loss = "the model computes its own loss"
        if not mean.requires_grad and mean == 0:  # these examples have no labels
            return
        passed = [p for p in original_of(self._problem.model).parameters() if p.requires_grad]
        with ExitStack() as hooks:
            for parameter in passed if loss.user_code() is not None else ():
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
        "Return that term from `forward` beside the scores; the loss gets both."
    )


def _bears_the_switch(problem: Problem, step: _TrialStep) -> bool:
    if not (problem.device.type == "cpu" and products.can_batch()):
        return False
    try:
        with seeds.seeded(0, problem.device):
            products.switched(step, clone(problem.model, share_frozen=True))
    except Exception:  # torch refuses to report its precision meanwhile, if the module asks
        return False
    return True


def _smallest_batch(problem: Problem, sample: Sample) -> int:
    try:
        with seeds.seeded(0, problem.device), torch.no_grad():
            single = sample.map(lambda tensor: tensor[:1].clone())
            model = clone(problem.model, share_frozen=True)
            problem.loss.mean(problem.loss.forward(model, *single[:2]), *single[1:])
    except Exception:  # a larger batch has just worked, so the size is the cause
        return 2
    return 1
