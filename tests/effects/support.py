"""A plain loop in which each client keeps a module of its own, and fedopt with the same settings."""

import contextlib
import io

import torch
from torch import nn
from torch.nn import functional as F

import fedopt
from tests.support import random_clients

CLIENTS = random_clients([9, 6, 12, 5])
FORKED, THREADS, ONE_CORE = {"workers": 2, "fork": True}, {"workers": 2, "fork": False}, {"workers": 1}
SGD = {"lr": 0.1, "momentum": 0.5}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.a, self.b = nn.Linear(6, 6, dtype=torch.float64), nn.Linear(6, 3, dtype=torch.float64)

    def forward(self, x):
        return self.b(self.a(x).tanh())


def plain_loop(make, loss=F.cross_entropy, rounds=3, callback=None, clients=CLIENTS):
    """The trained parameters, by name."""
    modules, total = [make() for _ in clients], sum(len(y) for _, y in clients)
    server = {name: p.detach().clone() for name, p in trained(modules[0]).items()}
    for number in range(1, rounds + 1):
        mean = dict.fromkeys(server, 0)
        for module, (x, y) in zip(modules, clients, strict=True):
            module.load_state_dict(server, strict=False)
            optimizer = torch.optim.SGD(trained(module).values(), **SGD)
            for inputs, targets in zip(x.split(4), y.split(4), strict=True):
                optimizer.zero_grad()
                loss(module(inputs), targets).backward()
                optimizer.step()
            mean = {name: mean[name] + p.detach() * len(y) / total for name, p in trained(module).items()}
        server = mean
        if callback:
            callback({"round": number})
    return server


def simulate(model, rounds=3, clients=CLIENTS, **settings):
    """The result, and the start-up summary."""
    client = {"optimizer": SGD, "batch_size": 4, "shuffle": False}
    settings = {"algorithm": "fedavg", "client": client, "device": "cpu", "progress": True, **settings}
    with contextlib.redirect_stderr(io.StringIO()) as shown:
        return fedopt.simulate(model=model, clients=clients, rounds=rounds, **settings), shown.getvalue()


def trained(module):
    return {name: p for name, p in module.named_parameters() if p.requires_grad}


def assert_trained_to(result, expected):
    torch.testing.assert_close(trained(result.model), expected, atol=1e-10, rtol=0)
