"""Chooses how gradients are computed for a model, by trying it on a batch."""

from __future__ import annotations

import random
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from fedopt import seeds
from fedopt.data.examples import Sample, tensors_in
from fedopt.data.population import Population
from fedopt.errors import InputError, describe
from fedopt.local.autograd import AutogradCopies, Randomness
from fedopt.local.batches import Batching
from fedopt.local.copies import Copies
from fedopt.models.base import call, clone
from fedopt.problem import Problem

PREFETCH_BYTES = 1 << 19


@dataclass(frozen=True)
class Path:
    summary: str  # which path runs, and why
    capacity: int  # the most clients in one stack
    batching: Batching
    make_copies: Callable[[], Copies]


def choose_path(problem: Problem, population: Population, cohort: int) -> Path:
    """`cohort` is how many clients one thread can expect in a round."""
    largest = population.first + int(np.diff(population.offsets).argmax())
    share = population.share(largest)
    if not len(share):
        raise InputError("no client has any training examples")
    sample = population.examples.take(torch.from_numpy(np.resize(share, 3)), 0)
    try:
        randomness = _try_step(problem, sample)
    except Exception as error:
        shapes = ", ".join(f"{list(t.shape)} {t.dtype}" for t in tensors_in(sample))
        raise InputError(f"the model and loss fail on a batch ({shapes}): {describe(error)}") from error
    example_bytes = sum(tensor.nbytes for tensor in tensors_in(sample)) // 3
    batching = Batching(smallest=_smallest_batch(problem, sample), prefetch=PREFETCH_BYTES // example_bytes)
    return Path("plain autograd", 1, batching, lambda: AutogradCopies(problem, randomness))


def _try_step(problem: Problem, sample: Sample) -> Randomness:
    model = clone(problem.model, share_frozen=True)
    inputs, targets, weights = sample.map(torch.clone)
    with seeds.seeded(0, problem.device), torch.enable_grad():
        before = _generator_states(problem.device)
        loss = problem.loss.mean(call(model, inputs), targets, weights)
        draws = _generator_states(problem.device) != before
        # Activation checkpointing runs layers again during the backward pass, and reseeds for them.
        reruns: list[object] = []
        for module in model.modules():
            if not isinstance(module, torch.jit.ScriptModule):
                module.register_forward_pre_hook(lambda layer, _: reruns.append(layer))
        loss.backward()
    return "none" if not draws else "both" if reruns else "forward"


def _generator_states(device: torch.device) -> list[object]:
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])]
    return [*(state.tolist() for state in states), random.getstate(), repr(np.random.get_state())]


def _smallest_batch(problem: Problem, sample: Sample) -> int:
    try:
        with seeds.seeded(0, problem.device), torch.no_grad():
            single = sample.map(lambda tensor: tensor[:1].clone())
            problem.loss.mean(call(clone(problem.model, share_frozen=True), single.inputs), *single[1:])
    except (ValueError, RuntimeError, IndexError):
        return 2
    return 1
