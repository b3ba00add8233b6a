"""The stand-in refuses what a GPU refuses. Otherwise the tests on it would show nothing."""

import pytest
import torch

from tests.standin.backend import DEVICE, card


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: x + torch.ones(3), "same device"),
        (lambda x: torch.ones(3)[x.long()], "device"),
        (lambda x: x.numpy(), "to numpy"),
        (lambda x: x.bernoulli_(0.5, generator=torch.Generator()), "for generator"),
        (lambda x: x.double(), "no float64"),
        (lambda x: x.new_empty(card.capacity // 4), "out of memory"),
    ],
)
def test_the_standin_refuses(mistake, message, monkeypatch):
    monkeypatch.setattr(card, "has_float64", False)
    with pytest.raises((RuntimeError, TypeError), match=message):
        mistake(torch.ones(3, device=DEVICE))
