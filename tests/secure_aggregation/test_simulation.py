"""A secure run is the plain one, to rounding."""

import json

import pytest
import torch
from torch import nn

import fedopt
from tests.support import assert_same_state, random_clients


def network(dtype):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 40), nn.BatchNorm1d(40), nn.Tanh(), nn.Linear(40, 3)).to(dtype)


def run(dtype=torch.float64, **settings):
    clients = random_clients([12, 30, 8, 16, 20], dtype=dtype)
    settings = {"rounds": 3, "algorithm": "fedavg", "client": {"batch_size": 4}, "device": "cpu", **settings}
    return fedopt.simulate(model=network(dtype), clients=clients, **settings)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"algorithm": "auto"},
        {"algorithm": "scaffold", "server": {"clients_per_round": 3}},
        {"algorithm": "fedbn"},
        {"algorithm": "fednova"},
        {"algorithm": "fedyogi", "server": {"aggregator": "plain-mean"}},
        {"algorithm": "fedsgd", "client": {}},
        {"personal": ["3.*"]},
        {"faults": {"dropout": 0.2}, "seed": 4},
    ],
    ids=str,
)
def test_it_equals_the_plain_run(settings):
    plain, secure = run(**settings), run(**settings, secure_aggregation=True)
    assert_same_state(secure.model, plain.model, 1e-9)
    for key in ("clients", "train_loss"):
        assert [row[key] for row in secure.history] == pytest.approx([row[key] for row in plain.history])


def test_the_protocol_changes_no_bit_and_float32_loses_only_rounding():
    faults = {"faults": {"dropout": 0.2}, "seed": 4}
    rounded = run(torch.float32, secure_aggregation=True, **faults)
    assert min(row["clients"] for row in rounded.history) < 5
    assert_same_state(
        run(torch.float32, secure_aggregation={"protocol": True}, **faults).model, rounded.model, 0
    )
    assert_same_state(run(torch.float32, **faults).model, rounded.model, 2e-6)


def test_it_resumes_to_the_same_bits_and_records_no_clients_weight(tmp_path):
    run(torch.float32, secure_aggregation=True, rounds=2, out=tmp_path)
    resumed = run(torch.float32, secure_aggregation=True, rounds=4, out=tmp_path, resume=True)
    assert_same_state(resumed.model, run(torch.float32, secure_aggregation=True, rounds=4).model, 0)
    assert not any(
        "weights" in json.loads(line) for line in (tmp_path / "clients.jsonl").read_text().splitlines()
    )


def test_a_round_with_too_few_survivors_leaves_the_model_as_it_is():
    result = run(secure_aggregation={"min_clients": 5}, faults={"dropout": 0.9})
    assert [row["clients"] for row in result.history] == [0, 0, 0]
    assert_same_state(result.model, network(torch.float64), 0)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"server": {"aggregator": "median"}}, "needs each client's update"),
        ({"algorithm": "ida"}, "needs each client's update"),
        ({"compression": "top-k"}, "unpacked before the sum"),
        ({"server": {"sampler": "power-of-choice", "clients_per_round": 2}}, "asks single clients"),
        ({"server": {"clients_per_round": 1}}, "a sum needs 2 clients"),
        ({"keep_updates": True}, "no single updates"),
    ],
)
def test_what_needs_single_updates_is_refused_with_the_reason(settings, reason):
    clients = random_clients([4, 4, 4])
    with pytest.raises(fedopt.SettingsError, match=reason):
        list(
            fedopt.Simulation(model="linear", clients=clients, secure_aggregation=True, rounds=1, **settings)
        )
