"""Runs on the stand-in beside runs on the CPU."""

import pytest
import torch
from torch import nn

import fedopt
from tests.standin.backend import DEVICE, card
from tests.support import random_clients

CLIENTS = random_clients([9, 14, 6, 12, 9], dtype=torch.float32)
(TEST,) = random_clients([20], dtype=torch.float32, seed=1)
SMALL = {"rounds": 2, "algorithm": "fedavg", "client": {"batch_size": 5, "epochs": 1}}


@pytest.fixture(autouse=True)
def without_float64(monkeypatch):
    """What runs like this runs on any accelerator."""
    monkeypatch.setattr(card, "has_float64", False)


def with_buffers():
    """A bias before the norm would have a gradient of pure rounding, which adaptive rules blow up."""
    return nn.Sequential(nn.Linear(6, 4, bias=False), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 3))


def small(**settings):
    data = {} if "data" in settings or "clients" in settings else {"clients": CLIENTS, "test": TEST}
    return {**SMALL, "model": with_buffers, **data, **settings}


def assert_same_model(state, expected, tolerance=1e-4):
    torch.testing.assert_close(dict(state), dict(expected), atol=tolerance, rtol=0, check_device=False)


def assert_same_rows(rows, expected, tolerance=1e-4):
    for row, wanted in zip(rows, expected, strict=True):
        figures = {
            key: value
            for key, value in wanted.items()
            if value is not None and key not in ("seconds", "bytes_up")
        }
        assert {key: row[key] for key in figures} == pytest.approx(figures, abs=tolerance, rel=tolerance)


def assert_like_the_cpu(tolerance=1e-4, executor="local", **settings):
    """Returns the stand-in's result."""
    there = fedopt.simulate(**small(**settings), device="standin", executor=executor)
    here = fedopt.simulate(**small(**settings), device="cpu")
    assert {parameter.device for parameter in there.model.parameters()} == {DEVICE}
    state = {name: tensor.cpu() for name, tensor in there.model.state_dict().items()}
    assert_same_model(state, here.model.state_dict(), tolerance)
    assert_same_rows(there.history, here.history, tolerance)
    return there
