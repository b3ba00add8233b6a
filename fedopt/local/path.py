"""Chooses how gradients are computed for a model, by trying it on a batch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import torch

from fedopt import seeds
from fedopt.data.examples import Sample, tensors_in
from fedopt.data.population import Population
from fedopt.errors import InputError, SettingsError, describe
from fedopt.local.autograd import AutogradCopies, Randomness
from fedopt.local.batches import Batching
from fedopt.local.copies import Copies
from fedopt.local.stacks import Costs
from fedopt.models.base import clone
from fedopt.problem import Problem
from fedopt.stacking import products, sizing
from fedopt.stacking.check import TRIAL_EXAMPLES, derive
from fedopt.stacking.copies import StackedCopies
from fedopt.stacking.graph import NotStackableError

PREFETCH_BYTES = 4 << 20


@dataclass(frozen=True)
class Path:
    summary: str  # which path runs, and why
    capacity: int  # the most clients in one stack
    batching: Batching
    make_copies: Callable[[int], Copies]  # for a capacity
    costs: Costs = field(default_factory=Costs)


def choose_path(problem: Problem, population: Population, cohort: int) -> Path:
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
    try:
        randomness = _try_step(problem, sample.map(lambda tensor: tensor[:3]))
    except Exception as error:
        shapes = ", ".join(f"{[3, *t.shape[1:]]} {t.dtype}" for t in tensors_in(sample))
        raise InputError(f"the model and loss fail on a batch ({shapes}): {describe(error)}") from error
    example_bytes = sum(tensor.nbytes for tensor in tensors_in(sample)) // TRIAL_EXAMPLES
    batching = Batching(smallest=_smallest_batch(problem, sample), prefetch=PREFETCH_BYTES // example_bytes)
    typical = int(np.median(sizes[sizes > 0]))
    try:
        if not problem.config.stack:
            raise NotStackableError("`stack` is off")
        programs, padding = derive(problem, sample)
    except NotStackableError as reason:
        switch = sizing.has_large_products(problem, typical) and _bears_the_switch(problem, sample)
        copies = partial(AutogradCopies, problem, randomness, switch)
        return Path(
            f"plain autograd, because {reason}", min(sizing.plain_capacity(problem), cohort), batching, copies
        )
    padding = padding and len(index) == TRIAL_EXAMPLES
    fitting = sizing.capacity(problem, programs.first, typical)
    # Where clients differ, one worker takes a few large ones and another many small ones.
    capacity = min(fitting, len(sizes), cohort if cohort == 1 or sizes.min() == sizes.max() else 2 * cohort)
    return Path(
        f"stacked, up to {capacity} client(s) at once",
        capacity,
        replace(batching, padding=padding),
        partial(StackedCopies, problem, programs),
        sizing.costs(problem, programs.first, typical, fitting, padding),
    )


def _try_step(problem: Problem, sample: Sample) -> Randomness:
    model = clone(problem.model, share_frozen=True)
    inputs, targets, weights = sample.map(torch.clone)
    with seeds.seeded(0, problem.device), torch.enable_grad():
        before = seeds.global_state(problem.device)
        loss = problem.loss.mean(problem.loss.forward(model, inputs, targets), targets, weights)
        draws = seeds.global_state(problem.device) != before
        # Activation checkpointing runs layers again during the backward pass, and reseeds for them.
        reruns: list[object] = []
        for module in model.modules():
            if not isinstance(module, torch.jit.ScriptModule):
                module.register_forward_pre_hook(lambda layer, _: reruns.append(layer))
        loss.backward()
    return "none" if not draws else "both" if reruns else "forward"


def _bears_the_switch(problem: Problem, sample: Sample) -> bool:
    if not (problem.device.type == "cpu" and products.can_batch()):
        return False
    try:
        products.switched(_try_step, problem, sample.map(lambda tensor: tensor[:3]))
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
