"""Kinds of model that the benchmark leaves out, on each of the two paths."""

from functools import partial

import torch
from stopwatch import case, median_round
from torch import nn

CLASSES, WORDS = 10, 20_000


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.head = nn.GRU(16, 64, batch_first=True), nn.Linear(64, CLASSES)

    def forward(self, x):
        return self.head(self.gru(x)[1][0])


def signals():
    layers = [nn.Conv1d(9, 32, 7), nn.ReLU(), nn.MaxPool1d(2), nn.Conv1d(32, 64, 5), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(64, CLASSES))


def volumes():
    layers = [nn.Conv3d(1, 8, 3), nn.ReLU(), nn.MaxPool3d(2), nn.Conv3d(8, 16, 3), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(16 * 5**3, CLASSES))


def words():
    return nn.Sequential(nn.Embedding(WORDS, 32), nn.Flatten(), nn.Linear(40 * 32, CLASSES))


def round_seconds(model, shape, plain, folder):
    torch.manual_seed(0)
    draw = partial(torch.randint, WORDS) if model is words else torch.randn
    clients = [(draw((160, *shape)), torch.randint(CLASSES, (160,))) for _ in range(10)]
    return median_round(model=model, clients=clients, client={"batch_size": 16}, stack=not plain)


for name, model, shape in [
    ("`mlp` with BatchNorm", {"name": "mlp", "norm": "batch"}, (50,)),
    ("`lenet` with GroupNorm", {"name": "lenet", "norm": "group"}, (1, 28, 28)),
    ("1-D convolutions", signals, (9, 128)),
    ("3-D convolutions", volumes, (1, 16, 16, 16)),
    ("a GRU", Recurrent, (24, 16)),
    ("an embedding of 20,000 words", words, (40,)),
]:
    case(f"Round of 10 clients of 160, {name}", "stacked", "`stack=false`")(
        partial(round_seconds, model, shape)
    )
