"""A federated GAN: fedopt simulate plugins=gan.py algorithm=my-gan model=gan.py:Pair evaluate_every=0"""

import torch
from torch import nn
from torch.nn import functional as F

import fedopt

NOISE = 8


class Pair(nn.Module):
    def __init__(self, in_features):
        super().__init__()
        self.generator = nn.Sequential(nn.Linear(NOISE, 32), nn.ReLU(), nn.Linear(32, in_features))
        self.critic = nn.Sequential(nn.Flatten(), nn.Linear(in_features, 32), nn.ReLU(), nn.Linear(32, 1))


class Gan(fedopt.Algorithm, name="my-gan"):
    """Each client steps the critic and the generator in turn, and the server averages both."""

    lr: float = 0.001

    def client_train(self, model, batches, context):
        generator, critic = (
            torch.optim.Adam(net.parameters(), self.lr) for net in (model.generator, model.critic)
        )
        for real, _ in batches:
            fake = model.generator(torch.randn(len(real), NOISE).to(real))
            critic.zero_grad()
            (F.softplus(-model.critic(real)) + F.softplus(model.critic(fake.detach()))).mean().backward()
            critic.step()
            generator.zero_grad()
            loss = F.softplus(-model.critic(fake)).mean()
            loss.backward()
            generator.step()
        return loss
