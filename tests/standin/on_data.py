"""Transforms and loaders on the stand-in accelerator."""

import pytest
import torch
from torch.utils.data import DataLoader, WeightedRandomSampler

from tests.data.test_loaders import FORMS, NUMBERS, Detector, Reader, scenes, sentences
from tests.standin.backend import card
from tests.standin.compare import assert_like_the_cpu, without_float64  # noqa: F401
from tests.support import random_clients


@pytest.mark.parametrize("stack", [True, False])
@pytest.mark.parametrize("fits", [True, False])
def test_pictures_are_cropped_flipped_and_normalised_on_the_device(stack, fits, monkeypatch):
    monkeypatch.setattr("fedopt.data.examples.DEVICE_SHARE", 1 if fits else 1 / card.capacity)
    clients = random_clients([9, 14, 6], (3, 6, 6), dtype=torch.float32)
    data = {"crop": 2, "flip": True, "normalize": "imagenet"}
    assert_like_the_cpu(clients=clients, test=clients[0], data=data, model="linear", stack=stack)


def test_a_detectors_lists_move_to_the_device():
    clients = [DataLoader(scenes(count), collate_fn=list) for count in (7, 4)]
    assert_like_the_cpu(clients=clients, test=clients[0], model=Detector().float())


def test_ragged_batches_move_to_the_device():
    def collate(items):
        return [text for text, _ in items], torch.tensor([label for _, label in items])

    clients = [DataLoader(sentences(7), collate_fn=collate)]
    assert_like_the_cpu(clients=clients, test=clients[0], model=Reader(FORMS["list"][1]).float())


def test_a_sampler_draws_the_same_examples():
    loader = DataLoader(NUMBERS, sampler=WeightedRandomSampler(torch.arange(400.0) < 10, 400))
    assert_like_the_cpu(clients=[loader], model="linear", loss="cross-entropy", data={"classes": 2})


def test_graphs_move_to_the_device():
    graphs = pytest.importorskip("tests.data.test_graphs")
    clients = [graphs.masked(30), graphs.masked(18)]
    assert_like_the_cpu(clients=clients, local_test=clients, model=graphs.pyg.nn.GraphSAGE(4, 5, 2, 3))
