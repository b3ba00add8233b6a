"""Optimizers driven directly, and small federations to run them in."""

import torch
from torch import nn

import fedopt
from fedopt.core.layout import Layout
from fedopt.optim.base import Optimizer, Step
from tests.support import random_clients

CLIENTS = random_clients([13, 5, 9, 2])


def network(seed=0):
    torch.default_generator.manual_seed(seed)
    return nn.Sequential(nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 3)).double()


def train(**settings):
    client = {"batch_size": 4, "shuffle": False, **settings.pop("client", {})}
    defaults = {"model": network(), "clients": CLIENTS, "algorithm": "fedavg", "rounds": 2}
    return fedopt.simulate(**{**defaults, **settings}, client=client)


def flat(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def layout_of(*shapes):
    return Layout(nn.ParameterList(torch.zeros(shape, dtype=torch.float64) for shape in shapes))


def randn(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


class Bowls:
    """A quadratic for each row, with its minimum of zero at `centre`."""

    def __init__(self, centre, curvature):
        self.centre, self.curvature = centre, curvature

    @classmethod
    def random(cls, rows, size):
        return cls(randn(rows, size, seed=1), 0.3 + randn(rows, size, seed=2).sigmoid())

    def row(self, row):
        return Bowls(self.centre[row : row + 1], self.curvature[row : row + 1])

    def loss(self, x):
        return (self.curvature * (x - self.centre) ** 2).sum(1) / 2

    def gradient(self, x):
        return self.curvature * (x - self.centre)


class Descent:
    """Steps an optimizer as a client does or, without `same_batch`, as the server does."""

    def __init__(self, settings, layout, rows=1, same_batch=True, dtype=torch.float64):
        self.optimizer, self.layout = Optimizer.model_validate(settings), layout
        self.x = torch.zeros(rows, layout.size, dtype=dtype)
        self.state, self.number, self.same_batch = self.optimizer.init(self.x, layout), 0, same_batch

    def feed(self, gradient, loss=None, gradient_at=None, parallel_map=map):
        self.number += 1
        loss = self.x.new_ones(len(self.x)) if loss is None else loss
        step = Step(self.number, self.optimizer.lr, self.layout, loss, gradient_at, parallel_map=parallel_map)
        self.optimizer.step(self.x, gradient.clone(), self.state, step)
        return self.x

    def run(self, bowls, steps):
        for _ in range(steps):
            self.feed(bowls.gradient(self.x), bowls.loss(self.x), bowls.gradient if self.same_batch else None)
        return self.optimizer.solution(self.x, self.state)


def assert_close(actual, expected, tolerance=1e-10):
    torch.testing.assert_close(actual, torch.as_tensor(expected, dtype=actual.dtype), atol=tolerance, rtol=0)
