"""Distillation from the server's model, on the classes that an example does not have."""

from typing import Any

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor, nn

from fedopt.algorithms.base import Algorithm
from fedopt.algorithms.class_scores import class_scores
from fedopt.backends.context import Context, MiniBatch
from fedopt.data.examples import IGNORED
from fedopt.models.base import call


class FedNTD(Algorithm, name="fedntd", replaceable=True):
    """The loss gains beta T^2 KL(server's softmax || client's), without the label's class (Lee et al. 2022).

    Both models' scores are divided by T, the `temperature`.
    """

    beta: NonNegativeFloat = 1.0
    temperature: PositiveFloat = 1.0

    def check(self, config: Any) -> None:
        self.refuse_personal(config, "it distils from the server's model, which would lack those tensors")

    def client_loss(self, model: nn.Module, batch: MiniBatch, context: Context) -> Tensor:
        inputs, targets = batch
        outputs = call(model, inputs)
        own, servers = (
            class_scores(each, targets, self.name) for each in (outputs, call(context.global_model, inputs))
        )
        labels, places = targets.reshape(-1, 1), torch.arange(own.shape[1] - 1, device=own.device)
        others = places + (places >= labels)
        own, servers = ((rows.gather(1, others) / self.temperature).log_softmax(1) for rows in (own, servers))
        known = labels != IGNORED
        divergence = (servers.exp() * known * (servers - own)).sum() / known.sum().clamp(min=1)
        return context.loss(outputs, targets) + self.beta * self.temperature**2 * divergence
