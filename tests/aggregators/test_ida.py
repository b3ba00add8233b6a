import numpy as np
import pytest
import torch
from torch import nn

import fedopt
from tests.scripted import Vector, aggregated, one_round
from tests.support import random_clients

SCALARS = [[0.0], [1.0], [5.0]]  # 2, 1 and 3 away from their mean


def test_scalars_give_sixteen_elevenths():
    assert aggregated("ida", SCALARS).item() == pytest.approx(16 / 11)


def test_two_clients_give_the_plain_mean():
    uploads = [{"delta": [1.0, -4.0], "examples": 1}, {"delta": [3.0, 8.0], "examples": 99}]
    assert aggregated("ida", uploads).tolist() == pytest.approx([2, 2])


@pytest.mark.parametrize("count", [1, 3])
def test_identical_clients_weigh_the_same(count):
    engine, record = one_round("ida", [[0.1, 0.7]] * count)
    assert record.clients["weights"] == pytest.approx([1 / count] * count)
    assert engine.model.weights.parameters.tolist() == pytest.approx([-0.1, -0.7])


def test_distance_is_l1_over_all_parameters():
    rows = np.random.default_rng(0).normal(size=(6, 50))
    weights = 1 / np.abs(rows - rows.mean(0)).sum(1)
    np.testing.assert_allclose(aggregated("ida", rows), weights @ rows / weights.sum())


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({"by_size": True}, [4 / 2, 1 / 1, 6 / 3]),
        ({"intrac": True}, [1 / 2 / 0.5, 1 / 1 / 1.0, 1 / 3 / 0.25]),  # 0.1 is below chance, which is 0.25
        ({"intrac": True, "by_size": True}, [4 / 2 / 0.5, 1 / 1 / 1.0, 6 / 3 / 0.25]),
    ],
)
def test_size_and_intrac_weights(settings, weights):
    accuracies = [0.5, 1.0, 0.1] if settings.get("intrac") else [None] * 3
    uploads = [
        {"delta": delta, "examples": examples, "accuracy": accuracy}
        for delta, examples, accuracy in zip(SCALARS, [4, 1, 6], accuracies, strict=True)
    ]
    expected = np.average([0, 1, 5], weights=weights)
    assert aggregated({"name": "ida", **settings}, uploads).item() == pytest.approx(expected)


def test_intrac_uses_each_clients_training_accuracy():
    model = nn.Linear(2, 2).double()
    model.load_state_dict({"weight": torch.eye(2), "bias": torch.zeros(2)})
    inputs = torch.eye(2, dtype=torch.float64).repeat(2, 1)
    clients = [(inputs, torch.tensor([0, 1, 0, 1])), (inputs, torch.tensor([0, 1, 0, 0]))]
    settings = {"model": model, "algorithm": "fedavg", "rounds": 1, "client": {"batch_size": "full"}}
    alone = [fedopt.simulate(clients=[own], **settings).model.weight for own in clients]
    both = fedopt.simulate(
        clients=clients, server={"aggregator": {"name": "ida", "intrac": True}}, **settings
    )
    torch.testing.assert_close(both.model.weight, (alone[0] / 1 + alone[1] / 0.75) / (1 + 1 / 0.75))


def test_buffers_and_counters_follow_the_weights_and_do_not_move_them():
    model = Vector(1, mean=torch.zeros(1, dtype=torch.float64), seen=torch.tensor(0))
    uploads = [
        {"delta": delta, "buffers": [buffer], "counters": [counter]}
        for delta, buffer, counter in zip(SCALARS, [-1100.0, 0, 0], [0, 0, -11 * 10**6], strict=True)
    ]
    engine, record = one_round("ida", uploads, model)
    assert record.clients["weights"] == pytest.approx([3 / 11, 6 / 11, 2 / 11])
    assert engine.model.weights.buffers.item() == pytest.approx(300)
    assert engine.model.weights.counters.item() == 2 * 10**6


def test_intrac_is_refused_for_regression():
    clients = [(x, x.sum(1, keepdim=True)) for x, _ in random_clients([5, 5])]
    with pytest.raises(fedopt.SettingsError, match=r"intrac.*no classes"):
        fedopt.simulate(
            clients=clients, model="linear", server={"aggregator": {"name": "ida", "intrac": True}}
        )
