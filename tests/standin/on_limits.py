"""Devices that are missing, too small or unsupported."""

import gc

import pytest
import torch

import fedopt
from fedopt.core import seeds
from fedopt.core.cores import can_fork
from fedopt.core.devices import choose_device
from fedopt.data.examples import PixelExamples, Sample, TensorExamples
from tests.standin.backend import DEVICE, card
from tests.standin.compare import assert_like_the_cpu
from tests.support import random_clients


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
def test_the_standin_refuses_what_a_gpu_refuses(mistake, message, monkeypatch):
    monkeypatch.setattr(card, "has_float64", False)
    with pytest.raises((RuntimeError, TypeError), match=message):
        mistake(torch.ones(3, device=DEVICE))


@pytest.mark.parametrize("name", ["standin:1", "meta", "gpu", "", "standin:x"])
def test_a_device_that_cannot_train_is_refused(name):
    with pytest.raises(fedopt.SettingsError, match="device: torch"):
        fedopt.simulate(device=name)


@pytest.mark.parametrize(("trait", "value"), [("has_float64", False), ("capacity", 1 << 16)])
def test_a_model_that_the_device_cannot_hold_is_refused(trait, value, monkeypatch):
    monkeypatch.setattr(card, trait, value and card.used + value)
    with pytest.raises(fedopt.SettingsError, match="standin cannot hold the model"):
        fedopt.simulate(device="standin", model={"name": "mlp", "dtype": "float64"})


def test_a_card_without_kernels_is_refused_by_name_and_passed_over_by_auto(monkeypatch, caplog):
    monkeypatch.setattr(card, "has_kernels", False)
    with pytest.raises(fedopt.SettingsError, match="no kernel image"):
        fedopt.simulate(device="standin")
    monkeypatch.setattr("fedopt.core.devices.find_device", lambda name: DEVICE)
    assert choose_device("auto").type == "cpu"
    assert "no kernel image" in caplog.text and "the CPU is used" in caplog.text


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"stack": False},
        {"partition": {"name": "noise", "local_test": 0.1}},
        {"faults": {"noisy_labels": 0.5}},
    ],
    ids="-".join,
)
def test_data_larger_than_the_device_trains(settings, monkeypatch):
    clients = random_clients([10_000] * 4, (256,), dtype=torch.float32)
    gc.collect()
    monkeypatch.setattr(card, "capacity", card.used + sum(x.nbytes for x, _ in clients) // 2)
    assert_like_the_cpu(clients=clients, model="linear", client={"steps": 3}, **settings)


@pytest.mark.parametrize("room", [1 << 12, 1 << 20])
def test_examples_are_stored_on_the_device_only_if_they_fit(room, monkeypatch):
    pixels, labels, index = (
        torch.randint(256, (1000, 16), dtype=torch.uint8),
        torch.arange(1000),
        torch.tensor([7, 2]),
    )
    for examples in (PixelExamples(pixels, labels), TensorExamples(Sample(pixels / 255, labels))):
        monkeypatch.setattr(card, "capacity", card.used + room)
        placed = examples.to(DEVICE, torch.float64)
        assert (placed.stored_on == DEVICE) == (room > pixels.nbytes)
        inputs, targets, _ = placed.take(index)
        assert inputs.device == targets.device == DEVICE and targets.tolist() == [7, 2]
        torch.testing.assert_close(inputs.cpu(), pixels[index].double() / 255)


def test_the_devices_generator_is_seeded_watched_and_put_back():
    def draw(seed):
        with seeds.seeded(seed, DEVICE):
            state, drawn = seeds.global_state(DEVICE), torch.rand(3, device=DEVICE).tolist()
            assert seeds.global_state(DEVICE) != state
            return drawn

    before, first = card.get_rng_state(), draw(1)
    assert torch.equal(card.get_rng_state(), before)
    torch.rand(1, device=DEVICE)
    assert draw(1) == first != draw(2)


def test_a_model_that_is_built_on_the_device_follows_the_seed():
    settings = {
        "model": lambda: torch.nn.Linear(6, 3, device=DEVICE),
        "clients": random_clients([5]),
        "rounds": 1,
    }
    first, second = (fedopt.simulate(**settings, device="standin").model.weight for _ in range(2))
    assert torch.equal(first, second)


def test_nothing_forks_beside_an_accelerator():
    assert not can_fork()
