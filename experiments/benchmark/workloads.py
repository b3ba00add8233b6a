"""What is timed: a model, a federation and a method, and the data that every contender gets."""

import functools
import gzip
import os
import random
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import networks
import numpy as np
import torch
from torch import Tensor, nn

FASHION_MNIST = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
Pair = tuple[Tensor, Tensor]


@dataclass(frozen=True, eq=False)
class Workload:
    about: str
    network: Callable[[], nn.Module]
    data: Literal["rows", "images", "tokens"] = "rows"
    clients: int = 100
    size: int = 600  # examples for each client, on average
    cohort: int = 10
    batch: int = 10
    rounds: int = 20
    unequal: bool = False
    optimizer: dict[str, Any] = field(default_factory=lambda: {"name": "sgd", "lr": 0.05})
    algorithm: str = "fedavg"
    evaluate: bool = False  # after every round, inside its time

    def model(self) -> nn.Module:
        torch.manual_seed(0)
        return self.network().to(memory_format=torch.channels_last)

    def members(self, round: int) -> list[int]:
        return random.Random(round).sample(range(self.clients), self.cohort)

    @functools.cached_property
    def shares(self) -> list[Pair]:
        x, y = _examples(self.data, "train")
        if not self.unequal:
            return list(zip(x.split(self.size), y.split(self.size), strict=True))[: self.clients]
        rng = np.random.default_rng(0)
        owners = np.empty(len(y), np.int64)
        for label in range(networks.CLASSES):
            rows = np.flatnonzero(y.numpy() == label)
            owners[rows] = rng.choice(self.clients, len(rows), p=rng.dirichlet([0.5] * self.clients))
        return [(x[own], y[own]) for own in (torch.from_numpy(owners == c) for c in range(self.clients))]

    @property
    def test(self) -> Pair:
        return _examples(self.data, "t10k")


@functools.cache
def _examples(kind: str, split: str) -> Pair:
    if kind == "tokens":  # the last token decides the class, so there is something to learn
        rng = torch.Generator().manual_seed(len(split))
        tokens = torch.randint(
            networks.TOKENS, (60_000 if split == "train" else 500, networks.LENGTH), generator=rng
        )
        return tokens, tokens[:, -1] * 7 % networks.TOKENS
    pixels, labels = (
        np.frombuffer(gzip.decompress((FASHION_MNIST / f"{split}-{name}-ubyte.gz").read_bytes()), np.uint8)[
            header:
        ]
        for name, header in (("images-idx3", 16), ("labels-idx1", 8))
    )
    x = torch.from_numpy(pixels.astype(np.float32)).div_(255)
    # Channels-last strides are the quick layout for convolutions on a CPU.
    x = x.view(-1, 784) if kind == "rows" else x.view(-1, 28, 28, 1).permute(0, 3, 1, 2)
    return x, torch.from_numpy(labels.astype(np.int64))


def drawn(seed: int) -> Workload:
    """A workload that nobody tuned for."""
    rng = random.Random(seed)
    size, batch = rng.choice([15, 50, 120, 300]), rng.choice([4, 8, 16, 32, 64])
    cohort = max(4, rng.choice([1000, 2000, 4000]) // size)
    momentum = rng.choice([0, 0, 0.9])
    if rng.random() < 0.5:
        hidden = [rng.randrange(32, 400) for _ in range(rng.randint(1, 3))]
        activation = rng.choice([nn.ReLU, nn.Tanh, nn.GELU])
        about, data = f"MLP {hidden} with {activation.__name__}", "rows"
        network: Any = partial(networks.mlp, *hidden, activation=activation)
    else:
        channels, kernel = sorted(rng.randrange(4, 33) for _ in range(2)), rng.choice([3, 5])
        about, data = f"{kernel}x{kernel} convolutions {channels}", "images"
        network = partial(networks.convnet, channels, [rng.randrange(32, 200)], kernel)
    return Workload(
        f"{about}, {cohort} clients of {size}, batch {batch}, momentum {momentum}",
        network,
        data,
        clients=60_000 // size,
        size=size,
        cohort=cohort,
        batch=batch,
        rounds=10,
        optimizer={"name": "sgd", "lr": 0.01, "momentum": momentum},
    )


_A = Workload("MLP, 10 clients of 600, batch 10", partial(networks.mlp, 200, 200))
CORE = {
    "A": _A,
    "B": Workload(
        "LeNet, 10 of 600, batch 32", partial(networks.convnet, (6, 16), (120, 84)), "images", batch=32
    ),
    "C": replace(_A, about="MLP, 200 of 20, batch 10", clients=3000, size=20, cohort=200),
    "D": Workload("linear, 100 of 60, batch 10", networks.mlp, clients=1000, size=60, cohort=100, rounds=40),
}
_SHORT = replace(_A, rounds=10)
_HEAVY = replace(_A, size=60, batch=20, rounds=7)
WIDE = {
    "dirichlet": replace(_A, about="A on unequal Dirichlet 0.5 clients", unequal=True),
    "momentum": replace(
        _SHORT, about="A with momentum", optimizer={"name": "sgd", "lr": 0.01, "momentum": 0.9}
    ),
    "adam": replace(_SHORT, about="A with Adam", optimizer={"name": "adam", "lr": 0.001}),
    "cnn": replace(
        _HEAVY,
        about="the FedAvg paper's CNN, 10 of 60, batch 10",
        network=partial(networks.convnet, (32, 64), (512,), padding=2),
        data="images",
        batch=10,
    ),
    "resnet": replace(
        _HEAVY, about="ResNet-8 with BatchNorm, 10 of 60, batch 20", network=networks.resnet8, data="images"
    ),
    "lstm": replace(
        _HEAVY, about="LSTM, 10 of 60, batch 10", network=networks.Recurrent, data="tokens", batch=10
    ),
    "transformer": replace(
        _HEAVY, about="transformer, 10 of 60, batch 10", network=networks.Transformer, data="tokens", batch=10
    ),
    "hand-written": replace(
        _SHORT, about="A's data; own forward with dropout and skips", network=networks.HandWritten
    ),
    "fedsgd": replace(_A, about="A by FedSGD", algorithm="fedsgd", batch=600),
    "ida": replace(_SHORT, about="A with IDA", algorithm="ida"),
    "auto": replace(_SHORT, about="A with `auto`", algorithm="auto"),
    "evaluation": replace(_SHORT, about="A, evaluated every round", evaluate=True),
    **{f"random-{seed}": drawn(seed) for seed in (1, 2, 3, 4)},
}
# For fedopt and the plain loop only.
OWN_LOSS = {"distil": replace(_A, about="A with a pull towards the server's scores", algorithm="distil")}


def workload(name: str) -> Workload:
    known = CORE | WIDE | OWN_LOSS
    return known[name] if name in known else drawn(int(name.removeprefix("random-")))
