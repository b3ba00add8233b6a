"""The workload as a plugin and a model, for the real `fedopt server` and `fedopt client`."""

import time

import torch
from torch import nn
from workload import SHAPES

from fedopt import Algorithm


class PlusOne(Algorithm, name="plus-one"):
    def client_update(self, work):
        work.stack.weights.parameters.add_(1)
        work.stats["loss"] = torch.zeros(1)
        return {"delta": work.delta()}

    def server_update(self, aggregate, state, population):
        print(time.perf_counter(), flush=True)  # from one round to the next, as Flower is timed
        return aggregate.tensors


class Zeros(nn.Module):
    def __init__(self, large: bool) -> None:
        super().__init__()
        self.tensors = nn.ParameterList(torch.zeros(shape) for shape in SHAPES["large" if large else "small"])

    def forward(self, images):
        """Called only when a client checks the model at joining."""
        return self.tensors[1][:10].expand(len(images), 10)
