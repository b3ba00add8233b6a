"""What bad updates, buffers and counters become on their way through a round."""

import itertools
import math

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import fedopt
from fedopt.core.errors import DivergedError
from tests.scripted import Vector, aggregated, one_round, scripted_engine
from tests.support import assert_same_state, random_clients

GATHERING = ["ida", "median", "trimmed-mean", "krum", "multi-krum", "geometric-median", "norm-clip"]
ALL = ["mean", "plain-mean", *GATHERING]


def double(*values):
    return torch.tensor(values, dtype=torch.float64)


@pytest.mark.parametrize("optimizer", ["adam", "yogi", {"name": "sgd", "momentum": 0.9, "lr": 3}])
def test_buffers_are_averaged_and_never_stepped(optimizer):
    def script(round, client):
        return {"delta": [1.0], "buffers": engine.model.weights.buffers - 0.01}

    engine = scripted_engine(Vector(1, running_var=double(0.05)), 3, script, server={"optimizer": optimizer})
    for _ in range(3):
        engine.run_round()
        assert engine.model.weights.buffers.item() == pytest.approx(0.01)


@pytest.mark.parametrize(("aggregator", "expected"), [("mean", 3), ("plain-mean", 2)])
def test_buffers_are_weighted_as_parameters_are(aggregator, expected):
    uploads = [{"examples": 1, "buffers": [0.0]}, {"examples": 3, "buffers": [-4.0]}]
    engine, _ = one_round(aggregator, uploads, Vector(1, running_mean=double(0)))
    assert engine.model.weights.buffers.item() == expected


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(6, 3, dtype=torch.float64)
        self.register_buffer("batches", torch.tensor(0))
        self.register_buffer("mask", torch.tensor([True, False]))
        self.register_buffer("constant", torch.tensor([2**24 + 1, 2**62 + 1]))

    def forward(self, x):
        if self.training:
            self.batches += 1
        return super().forward(x)


@pytest.mark.parametrize("aggregator", ALL)
def test_integer_and_bool_buffers_survive_rounds_and_a_checkpoint(aggregator, tmp_path):
    settings = {"model": Counting(), "clients": random_clients([8, 8, 8]), "client": {"batch_size": 4}}
    for rounds in (1, 2):
        fedopt.simulate(
            **settings, server={"aggregator": aggregator}, rounds=rounds, out=tmp_path, resume=True
        )
    saved = load_file(tmp_path / "model.safetensors")
    expected = Counting().state_dict() | {"batches": torch.tensor(4)}
    for name in ("batches", "mask", "constant"):
        torch.testing.assert_close(saved[name], expected[name], rtol=0, atol=0)


BAD = {
    "nan": ({"delta": [math.nan, 0]}, "not finite"),
    "infinite buffer": ({"buffers": [math.inf]}, "not finite"),
    "nan loss": ({"loss": math.nan}, "not finite"),
    "too long": ({"delta": [1.0, 1, 1]}, r"'delta' is [1, 3]"),
    "would broadcast": ({"delta": [1.0]}, r"'delta' is [1, 1]"),
    "scalar": ({"delta": 1.0}, r"'delta' is [1]"),
    "no examples": ({"examples": 0}, "claims 0 examples"),
    "negative examples": ({"examples": -5}, "claims -5 examples"),
    "stale": ({"round": 7}, "for round 7"),
    "silent": (None, "no update came"),
}


@pytest.mark.parametrize("aggregator", ["mean", "ida", "median"])
@pytest.mark.parametrize("case", BAD)
def test_a_bad_update_is_left_out_and_named(aggregator, case, caplog):
    bad, reason = BAD[case]
    good = [{"delta": [1.0, 2.0]}, {"delta": [3.0, 4.0]}]
    engine, record = one_round(aggregator, [good[0], bad, good[1]], Vector(2, mean=double(0)))
    assert engine.model.weights.parameters.tolist() == pytest.approx([-2, -3])
    assert (record.row["clients"], engine.executor.accepted) == (2, [[0, 2]])
    assert reason in record.clients["refused"]["1"]
    assert "client 1 is left out" in caplog.text


@pytest.mark.parametrize(("case", "error"), [("nan", DivergedError), ("too long", fedopt.RunError)])
def test_a_round_without_a_usable_update_fails_and_says_why(case, error):
    with pytest.raises(error, match="no usable update") as failure:
        one_round("mean", [BAD[case][0]] * 2, Vector(2))
    assert BAD[case][1] in str(failure.value)


def test_a_round_below_quorum_fails():
    with pytest.raises(fedopt.RunError, match="only 1 usable updates for a quorum of 2"):
        one_round("mean", [[1.0], None], server={"quorum": 2})


@pytest.mark.parametrize("aggregator", ["mean", "median"])
def test_a_repeated_update_counts_once(aggregator):
    assert aggregated(aggregator, [[0.0], [4.0]], order=lambda clients: [*clients, 1, 1]).item() == 2


@pytest.mark.parametrize("aggregator", ["mean", "ida"])
def test_clients_with_nan_or_no_data_spoil_no_other_in_their_stack(aggregator, caplog):
    good, poisoned = random_clients([7, 7, 5]), random_clients([7], seed=1)[0]
    poisoned[0][3, 0] = math.nan
    empty = (good[0][0][:0], good[0][1][:0])
    settings = {"model": nn.Linear(6, 3).double(), "rounds": 2, "server": {"aggregator": aggregator}}
    result = fedopt.simulate(clients=[*good, poisoned, empty], **settings)
    assert_same_state(result.model, fedopt.simulate(clients=good, **settings).model)
    assert [row["clients"] for row in result.history] == [3, 3]
    assert "client 3 is left out: its update is not finite" in caplog.text
    assert "client 4 is left out: it has no examples" in caplog.text


@pytest.mark.parametrize("aggregator", GATHERING)
def test_arrival_order_changes_no_bit(aggregator):
    rows = torch.randn(4, 33, generator=torch.Generator().manual_seed(0))
    model = Vector(33, torch.float32)
    orders = list(itertools.permutations(range(4)))[::5]
    results = [aggregated(aggregator, rows, model=model, order=lambda _, own=own: own) for own in orders]
    assert all(torch.equal(result, results[0]) for result in results)


@pytest.mark.parametrize("aggregator", ["mean", "ida"])
def test_the_same_seed_gives_the_same_bits(aggregator):
    settings = {"rounds": 2, "partition": "dirichlet", "server": {"aggregator": aggregator}}
    assert_same_state(fedopt.simulate(**settings).model, fedopt.simulate(**settings).model, tolerance=0)
