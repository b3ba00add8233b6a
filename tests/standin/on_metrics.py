"""Every metric gives the CPU's figure on an accelerator, at the server and for many clients at once."""

import pytest
import torch
from torch import nn

from tests.standin.compare import assert_like_the_cpu, without_float64  # noqa: F401
from tests.support import random_clients

OF_CLASSES = [
    "dice",
    "iou",
    "macro-f1",
    "auc-by-label",
    "average-precision",
    "calibration-error",
    "assessment",
]


def clients(seed, targets):
    return [(x, targets(x, y)) for x, y in random_clients([9] * 8, dtype=torch.float32, seed=seed)]


@pytest.mark.parametrize(
    ("loss", "outputs", "targets", "metrics"),
    [
        (
            "cross-entropy",
            3,
            lambda x, y: y,
            [*OF_CLASSES, "top-2", "perplexity", {"own": lambda s, y: s[:, 0]}],
        ),
        ("logistic", 2, lambda x, y: (x[:, :2] > 0).float(), OF_CLASSES),
        (lambda s, y: (s.sigmoid() - y).square().mean(1), 2, lambda x, y: (x[:, :2] > 0).float(), ["dice"]),
        ("squared", 1, lambda x, y: x[:, 0], ["mae"]),
        ("cox", 1, lambda x, y: torch.stack([x[:, 0].exp(), y > 0], 1), []),
    ],
)
def test_metrics(loss, outputs, targets, metrics):
    data = {"clients": clients(0, targets), "local_test": clients(1, targets), "test": clients(2, targets)[0]}
    result = assert_like_the_cpu(model=lambda: nn.Linear(6, outputs), loss=loss, metrics=metrics, **data)
    assert len([key for key in result.history[-1] if key.endswith("_worst")]) >= 2
