"""The benchmark's models, as a user would write them. Every contender trains these same modules."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

CLASSES = 10
TOKENS, LENGTH = 64, 32


def dense(*sizes: int, activation: type[nn.Module] = nn.ReLU) -> list[nn.Module]:
    layers = [layer for pair in pairwise(sizes) for layer in (nn.Linear(*pair), activation())]
    return layers[:-1]


def mlp(*hidden: int, activation: type[nn.Module] = nn.ReLU) -> nn.Module:
    return nn.Sequential(*dense(784, *hidden, CLASSES, activation=activation))


def convnet(channels: Sequence[int], hidden: Sequence[int], kernel: int = 5, padding: int = 0) -> nn.Module:
    layers: list[nn.Module] = []
    side = 28
    for pair in pairwise([1, *channels]):
        layers += [nn.Conv2d(*pair, kernel, padding=padding), nn.ReLU(), nn.MaxPool2d(2)]
        side = (side + 2 * padding - kernel + 1) // 2
    return nn.Sequential(*layers, nn.Flatten(), *dense(channels[-1] * side**2, *hidden, CLASSES))


def _normalized(inputs: int, outputs: int, kernel: int, stride: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(outputs)]


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.main = nn.Sequential(
            *_normalized(inputs, outputs, 3, stride), nn.ReLU(), *_normalized(outputs, outputs, 3)
        )
        self.skip = nn.Sequential(*_normalized(inputs, outputs, 1, stride)) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.main(x) + self.skip(x))


def resnet8() -> nn.Module:
    blocks = [Block(16, 16, 1), Block(16, 32, 2), Block(32, 64, 2)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, CLASSES)]
    return nn.Sequential(*_normalized(1, 16, 3), nn.ReLU(), *blocks, *head)


class HandWritten(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.last = nn.Linear(784, 128), nn.Linear(128, CLASSES)
        self.middle = nn.ModuleList(nn.Linear(128, 128) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        x = F.relu(self.first(x.view(x.size(0), -1)))
        for layer in self.middle:
            x = x + F.dropout(F.gelu(layer(x)), 0.2, self.training)
        return self.last(x)


class Recurrent(nn.Module):
    """The FedAvg paper's: an embedding of 8, and two layers of 256."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.lstm = nn.Embedding(TOKENS, 8), nn.LSTM(8, 256, 2, batch_first=True)
        self.head = nn.Linear(256, TOKENS)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.lstm(self.embedding(tokens))[0][:, -1])


class Transformer(nn.Module):
    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.embedding, self.places = nn.Embedding(TOKENS, width), nn.Parameter(torch.zeros(LENGTH, width))
        layers = (nn.TransformerEncoderLayer(width, 4, 4 * width, 0.1, batch_first=True) for _ in range(2))
        self.layers, self.head = nn.Sequential(*layers), nn.Linear(width, TOKENS)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.layers(self.embedding(tokens) + self.places)[:, -1])
