"""The built-in samplers."""

from itertools import permutations

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import fedopt
from fedopt.engine.sampler import BySize, Cyclic, PowerOfChoice, Uniform
from tests.methods.plain_loops import CLIENTS, Net


class Known:
    """Clients whose sizes and losses are given."""

    def __init__(self, sizes, losses=()):
        self.sizes, self.losses = np.array(sizes).__getitem__, np.array(losses).__getitem__


@pytest.mark.parametrize(
    "sampler", [Uniform(), BySize(), Cyclic(), PowerOfChoice()], ids=lambda own: own.name
)
def test_a_cohort_is_as_large_as_can_be_and_of_available_clients(sampler):
    rng = np.random.default_rng(0)
    for round in range(1, 200):
        clients = Known(rng.integers(0, 5, 12), np.where(rng.random(12) < 0.2, np.nan, rng.random(12)))
        some, count = np.flatnonzero(rng.random(12) < rng.random()).tolist(), int(rng.integers(1, 14))
        available = range(12) if round % 3 == 0 else some
        cohort = sampler.cohort(round, available, count, 0, clients).tolist()
        assert cohort == sorted(set(cohort) & set(available)) and len(cohort) == min(count, len(available))
        assert cohort == sampler.cohort(round, list(available), count, 0, clients).tolist()


def test_by_size_draws_one_client_after_another():
    sizes, draws = np.array([1, 2, 3, 10]), 3000
    expected = np.zeros(4)
    for first, second in permutations(range(4), 2):
        expected[[first, second]] += sizes[first] / 16 * sizes[second] / (16 - sizes[first])
    cohorts = [BySize().cohort(round, range(4), 2, 0, Known(sizes)) for round in range(draws)]
    assert np.bincount(np.concatenate(cohorts)) / draws == pytest.approx(expected, abs=0.03)


def test_cyclic_goes_round():
    cohorts = [Cyclic().cohort(round, [1, 3, 4, 7, 9], 2, 0).tolist() for round in (1, 2, 3, 4)]
    assert cohorts == [[1, 3], [4, 7], [1, 9], [3, 4]]


def test_power_of_choice_prefers_a_client_that_answers_and_needs_enough_candidates():
    clients = Known([1] * 3, [np.nan, 0.1, 0.2])
    assert PowerOfChoice().cohort(1, range(3), 2, 0, clients).tolist() == [1, 2]
    with pytest.raises(fedopt.SettingsError, match="candidates: 1 is fewer than the 2"):
        PowerOfChoice(candidates=1).cohort(1, range(3), 2, 0, clients)


def test_power_of_choice_trains_the_clients_on_which_the_current_model_is_worst():
    server = {"sampler": {"name": "power-of-choice", "candidates": 5}, "clients_per_round": 2}
    settings = {"algorithm": "fedavg", "client": {"optimizer": {"lr": 1}}, "server": server, "rounds": 4}
    with fedopt.Simulation(model=Net(), clients=CLIENTS, keep_updates=True, **settings) as simulation:
        for _ in range(4):
            losses = torch.stack([F.cross_entropy(simulation.model(x), y) for x, y in CLIENTS])
            next(iter(simulation))
            assert set(simulation.updates) == set(map(str, losses.topk(2).indices.tolist()))
