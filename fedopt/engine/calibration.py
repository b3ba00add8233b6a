"""Temperature scaling (Guo et al. 2017), folded into the output layer so that the model stays as it is."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from fedopt.backends.effects.state import trial
from fedopt.backends.problem import Problem
from fedopt.core import seeds
from fedopt.core.layout import Slot, Weights
from fedopt.metrics.batch import MAX_CLASSES
from fedopt.models.base import call

TRIAL_TEMPERATURE, TOLERANCE = 2.0, 1e-4


@dataclass(frozen=True)
class OutputLayer:
    """Parameters that, divided by a number, divide the model's scores by it."""

    slots: tuple[Slot, ...]

    def tempered(self, weights: Weights, temperature: float) -> Weights:
        parameters = weights.parameters.clone()
        for slot in self.slots:
            slot.view(parameters).div_(temperature)
        return weights._replace(parameters=parameters)

    @classmethod
    def find(cls, problem: Problem) -> OutputLayer | None:
        """None unless the loss reads scores as probabilities, and a trial finds such a layer.

        The trial's inputs are made up, so that a server without data decides as a simulation does.
        """
        description, layout = problem.description, problem.layout
        if not description.input_shape or problem.loss.is_users or description.outputs > MAX_CLASSES:
            return None
        rng = torch.Generator().manual_seed(0)
        shape = (4, *description.input_shape)
        inputs = torch.randn(shape, generator=rng).to(problem.input_dtype)
        inputs = torch.randint(description.tokens, shape, generator=rng) if description.tokens else inputs
        # Other weights than the initial ones, because an output layer may start at zero.
        weights = layout.read(problem.model, problem.device)
        weights.parameters.add_(torch.randn(layout.size, generator=rng).to(weights.parameters), alpha=0.02)
        if (expected := _probabilities(problem, weights, inputs, TRIAL_TEMPERATURE)) is None:
            return None
        widths = (layout.outputs, description.outputs, 1)
        owners = [
            slot.name.rpartition(".")[0]
            for slot in layout.parameters
            if slot.shape and slot.shape[0] in widths
        ]
        for owner in list(dict.fromkeys(reversed(owners)))[:3]:
            layer = cls(tuple(slot for slot in layout.parameters if slot.name.rpartition(".")[0] == owner))
            found = _probabilities(problem, layer.tempered(weights, TRIAL_TEMPERATURE), inputs, 1)
            if found is not None and torch.allclose(found, expected, atol=TOLERANCE, rtol=0):
                return layer
        return None


@torch.no_grad()
def _probabilities(problem: Problem, weights: Weights, inputs: Tensor, temperature: float) -> Tensor | None:
    with trial(problem), seeds.seeded(0, problem.device):
        try:
            scores = call(problem.module_with(weights).eval(), inputs.to(problem.device))
            return problem.loss.probabilities(scores / temperature) if isinstance(scores, Tensor) else None
        except Exception:  # the model may refuse made-up inputs, and is then left as it is
            return None
