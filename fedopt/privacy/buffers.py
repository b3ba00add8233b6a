"""Buffers get no noise, so under privacy they keep their first values, and must not need to change."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import torch

from fedopt.core import seeds
from fedopt.core.errors import SettingsError
from fedopt.core.layout import named_tensors
from fedopt.models.base import clone

if TYPE_CHECKING:
    from fedopt.backends.problem import Problem
    from fedopt.data.population import Population


def refuse_running_statistics(problem: Problem) -> None:
    """The usual case, which a server can see without any data."""
    for name, module in problem.model.named_modules():
        if module.training and getattr(module, "track_running_stats", False):
            raise _refusal(f"the running statistics of '{name}'")


def refuse_changing_buffers(problem: Problem, population: Population) -> None:
    """Any other case, by trying the model on a batch."""
    slots = (*problem.layout.buffers, *problem.layout.counters)
    if not slots:
        return
    refuse_running_statistics(problem)
    model = clone(problem.model, share_frozen=True)
    sample = population.examples.take(torch.from_numpy(np.resize(population.order[:3], 3)), 0)
    with seeds.seeded(0, problem.device), torch.no_grad():
        problem.loss.forward(model, sample.inputs, sample.targets)
    before, after = named_tensors(problem.model), named_tensors(model)
    for slot in slots:
        if not torch.equal(before[slot.name], after[slot.name]):
            raise _refusal(f"the buffer '{slot.name}', which changes in training")


def _refusal(what: str) -> SettingsError:
    return SettingsError(
        f"model: privacy does not cover {what}. Use layers that keep no state, such as GroupNorm "
        "(model.norm=group) or LayerNorm, or freeze this one by calling its eval()."
    )
