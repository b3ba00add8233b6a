"""Client updates a second under fedbuff and in a plain torch event loop, on one core."""

import heapq
import time
from itertools import pairwise

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

import fedopt

AT_ONCE, BUFFER, BATCH, LR = 50, 10, 10, 0.01
# Clients, the examples of each, hidden layers and rounds.
TASKS = {
    "600 examples, 784-200-200-10": (100, 600, [200, 200], 10),
    "40 examples, 784-64-10": (500, 40, [64], 150),
}


def network(hidden):
    layers = [own for pair in pairwise([784, *hidden]) for own in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers, nn.Linear(hidden[-1], 10))


def plain_loop(clients, model, rounds):
    """One resident module, and a copy of the weights for each model that is in flight."""
    rng, flights, now = np.random.default_rng(0), [], 0
    parameters, seconds = list(model.parameters()), np.exp(rng.normal(size=len(clients)))
    optimizer, server = torch.optim.SGD(parameters, LR), [own.detach().clone() for own in parameters]
    for round in range(rounds):
        idle = np.setdiff1d(np.arange(len(clients)), [flight[1] for flight in flights])
        for client in rng.choice(idle, AT_ONCE - len(flights), replace=False):
            heapq.heappush(flights, (now + seconds[client], client, round, server))
        server = [own.clone() for own in server]
        for _ in range(BUFFER):
            now, client, started, start = heapq.heappop(flights)
            for parameter, value in zip(parameters, start, strict=True):
                parameter.data.copy_(value)
            images, labels = clients[client]
            for batch in torch.randperm(len(labels)).split(BATCH):
                optimizer.zero_grad()
                F.cross_entropy(model(images[batch]), labels[batch]).backward()
                optimizer.step()
            for total, parameter, value in zip(server, parameters, start, strict=True):
                total.add_(parameter.data - value, alpha=(1 + round - started) ** -0.5 / BUFFER)
    return rounds * BUFFER


def with_fedopt(clients, model, rounds):
    fedopt.simulate(
        clients=clients,
        model=model,
        algorithm="fedbuff",
        devices={"spread": 1},
        client={"batch_size": BATCH, "optimizer": {"lr": LR}},
        server={"clients_per_round": AT_ONCE},
        rounds=rounds,
        executor={"workers": 1},
    )
    return (rounds - 1) * BUFFER + AT_ONCE  # those still in flight have been trained too


if __name__ == "__main__":
    torch.set_num_threads(1)
    for task, (count, size, hidden, rounds) in TASKS.items():
        data = list(zip(torch.rand(count, size, 784), torch.randint(10, (count, size)), strict=True))
        for loop in (plain_loop, with_fedopt):
            loop(data, network(hidden), 1)  # imports, and kernels
            started = time.process_time()
            pace = loop(data, network(hidden), rounds) / (time.process_time() - started)
            print(f"{task}, {loop.__name__}: {pace:,.1f} updates a second", flush=True)
