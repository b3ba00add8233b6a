"""What gets no noise must not change in training: buffers, and whatever else a client would remember."""

from __future__ import annotations

import numpy as np
import torch

from fedopt.backends.effects.state import Effects
from fedopt.backends.problem import Problem
from fedopt.core import seeds
from fedopt.core.errors import SettingsError
from fedopt.core.layout import named_tensors
from fedopt.data.population import Population
from fedopt.models.copying import clone


def refuse_running_statistics(problem: Problem) -> None:
    """The usual case, which a server can see without any data."""
    for name, module in problem.model.named_modules():
        if module.training and getattr(module, "track_running_stats", False):
            raise _refusal(f"the running statistics of '{name}'")


def refuse_state(problem: Problem, population: Population, effects: Effects) -> None:
    """Any other case, by trying the model on a batch."""
    if reason := effects.shared or effects.lasting:
        raise SettingsError(f"model: {reason} in training, and privacy lets clients remember nothing")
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
