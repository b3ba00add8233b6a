"""MOON (Li, He and Song 2021): fedopt simulate plugins=moon.py algorithm=my-moon"""

import torch
from torch.func import functional_call
from torch.nn import functional as F

import fedopt


class Moon(fedopt.Algorithm, name="my-moon"):
    """Pulls features towards the server's, and away from those of the client's previous model.

    The model is an nn.Sequential, whose last layer is the head.
    """

    mu: float = 1.0
    temperature: float = 0.5

    def client_loss(self, model, batch, context):
        inputs, targets = batch
        features = model[:-1](inputs)
        loss = context.loss(model[-1](features), targets)
        if not context.state:
            return loss
        with torch.no_grad():
            others = context.global_model[:-1](inputs), functional_call(model[:-1], context.state, inputs)
        similarities = torch.stack([F.cosine_similarity(features, other) for other in others], 1)
        return loss - self.mu * F.log_softmax(similarities / self.temperature, 1)[:, 0].mean()

    def client_finish(self, model, context):
        context.state = model[:-1].state_dict()
