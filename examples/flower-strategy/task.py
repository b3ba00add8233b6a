"""The model and the data, in plain torch."""

import torch
from sklearn.datasets import load_digits
from torch import nn


def build() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 64, bias=False), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 10))


def share(index: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Every fifth digit, from `index`. Nodes hold shares 0 to 3, and the server tests on share 4."""
    images, labels = load_digits(return_X_y=True)
    return torch.tensor(images[index::5] / 16).float(), torch.tensor(labels[index::5])


def train(model: nn.Module, images: torch.Tensor, labels: torch.Tensor) -> float:
    optimizer, total = torch.optim.SGD(model.parameters(), lr=0.1), 0.0
    for x, y in zip(images.tensor_split(20), labels.tensor_split(20), strict=True):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        total += loss.item() * len(y)
    return total / len(labels)
