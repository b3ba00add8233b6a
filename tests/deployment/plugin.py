"""Parts and models for the deployment tests. Clients take their cue from the environment and from files."""

import os
import time
from concurrent.futures import CancelledError
from pathlib import Path

import torch
from torch import nn

from fedopt import Algorithm


class Steered(Algorithm, name="steered"):
    def client_update(self, work):
        place = f"{work.clients[0]}-{work.task.round}"
        with Path("trained").open("a") as file:
            print(place, file=file)
        while Path(f"hold-{place}").exists():
            Path(f"held-{place}").touch()
            if work.cancelled.wait(0.01):
                raise CancelledError
        time.sleep(float(os.environ.get("DELAY", 0)))
        upload = super().client_update(work)
        match os.environ.get("FAULT"):
            case "nan":
                upload["delta"][0, 3] = float("nan")
            case "shape":
                upload["delta"] = upload["delta"][:, :1]
            case "crash":
                raise KeyError("a patient's name")
        return upload


class Counting(Algorithm, name="counting"):
    """A client remembers how often it has counted, and adds that number to a weight of its own."""

    def client_update(self, work):
        work.run_steps()
        work.memory["count"] = work.memory.get("count", torch.zeros(1)) + 1
        delta = torch.zeros_like(work.delta())
        delta[0, work.clients[0]] = -work.memory["count"][0]
        return {"delta": delta}

    def server_update(self, aggregate, state, population):
        return {**aggregate.tensors, "delta": (aggregate.tensors["delta"] * len(aggregate.clients)).round()}


class Ramp(Algorithm, name="ramp"):
    """Without training, it doubles every weight: each must arrive in its place, in both directions."""

    def client_update(self, work):
        work.stats["loss"] = torch.zeros(1)
        return {"delta": -work.task.weights.parameters[None]}


def narrow(width=8):
    return nn.Sequential(nn.Flatten(), nn.Linear(64, width), nn.ReLU(), nn.Linear(width, 10))


def wider(width=8):
    return narrow(width + 1)


def zeros():
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 10))
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    return model


def awkward():
    """Buffers of every kind, and a frozen layer that no two processes initialise alike."""
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 8), nn.BatchNorm1d(8), nn.Linear(8, 10))
    model[1].requires_grad_(False)
    model[1].weight.add_(float(os.environ.get("SHIFT", 0)))
    model.register_buffer("constant", torch.tensor(2**24 + 1))
    model.register_buffer("mask", torch.tensor([True, False]))
    return model


def ballast(size):
    model = zeros()
    model.ballast = nn.Parameter(torch.arange(size, dtype=torch.int32).remainder_(1_000_003).float())
    return model


class Sharpening(nn.Module):
    """Its outputs grow with the number of batches that it has trained on, which is no buffer."""

    def __init__(self):
        super().__init__()
        self.linear, self.batches = nn.Linear(64, 10), 0

    def forward(self, inputs):
        self.batches += self.training
        return self.linear(inputs.flatten(1)) * (1 + self.batches)

    def get_extra_state(self):
        return torch.tensor(self.batches)

    def set_extra_state(self, state):
        self.batches = int(state)


def sharpening():
    return Sharpening()
