"""The memory budget, and what it does for a user's own rule."""

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import ClassVar

import numpy as np
import pytest
import torch

import fedopt
from fedopt.aggregators import rows as storage
from tests.scripted import Vector, aggregated, one_round
from tests.support import assert_same_state

BUILT_IN = ["ida", "median", "trimmed-mean", "krum", "multi-krum", "geometric-median", "norm-clip"]


class SquareRootWeights(fedopt.Aggregator, name="test-square-root"):
    def combine(self, rows, examples):
        return examples.sqrt() @ rows / examples.sqrt().sum()


class Midrange(fedopt.Aggregator, name="test-midrange"):
    coordinatewise: ClassVar[bool] = True

    def combine(self, rows, examples):
        return (rows.amin(0) + rows.amax(0)) / 2


class Total(fedopt.Aggregator, name="test-total"):
    def combine(self, rows, examples):
        return rows.sum()


@pytest.mark.parametrize("gather_mib", [2048, 1e-6])
@pytest.mark.parametrize(("rule", "expected"), [("test-square-root", 6), ("test-midrange", 4)])
def test_a_users_rule_covers_buffers_and_counters(rule, expected, gather_mib):
    uploads = [
        {"examples": examples, "delta": [value], "buffers": [value], "counters": [value]}
        for examples, value in [(1, 0), (9, -8)]
    ]
    model = Vector(1, mean=torch.zeros(1, dtype=torch.float64), seen=torch.tensor(0))
    engine, _ = one_round(rule, uploads, model, gather_mib=gather_mib, order=reversed)
    assert [vector.item() for vector in engine.model.weights] == [expected] * 3


def test_a_users_rule_that_gives_no_row_is_named():
    with pytest.raises(fedopt.RunError, match=r"'test-total' made \[\] of \[2, 3\]"):
        aggregated("test-total", np.ones((2, 3)))


@pytest.mark.parametrize("rule", [*BUILT_IN, "test-square-root", "test-midrange"])
@pytest.mark.parametrize("count", [7, 30])
def test_the_budget_changes_no_bit_and_blocks_only_rounding(rule, count, monkeypatch):
    uploads = [*torch.randn(count, 5001, generator=torch.Generator().manual_seed(0))]
    uploads[2] = None
    settings = {"model": Vector(5001, torch.float32), "order": reversed}
    in_one_block = aggregated(rule, uploads, **settings)
    monkeypatch.setattr(storage, "CPU_BLOCK", 2000)
    in_memory = aggregated(rule, uploads, **settings)
    torch.testing.assert_close(in_memory, in_one_block)
    for budget in (0.1, 1e-6):
        assert torch.equal(aggregated(rule, uploads, gather_mib=budget, **settings), in_memory)


@pytest.mark.parametrize("rule", ["ida", "krum", "test-square-root"])
def test_stacks_of_unequal_clients_are_gathered_in_client_order(rule, monkeypatch):
    monkeypatch.setattr(storage, "CPU_BLOCK", 640)
    settings = {"partition": {"name": "quantity", "clients": 9}, "server": {"aggregator": rule}, "rounds": 2}
    in_memory, in_a_file = (fedopt.simulate(model="linear", gather_mib=mib, **settings) for mib in (9, 1e-6))
    assert_same_state(in_memory.model, in_a_file.model, tolerance=0)


def test_an_unusable_temporary_folder_is_explained(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    with pytest.raises(fedopt.RunError, match="Raise gather_mib, or set TMPDIR"):
        aggregated("median", np.ones((3, 9)), gather_mib=1e-6)


PEAK_GROWTH = """
import resource, sys, torch
from tests.scripted import Vector, scripted_engine
from tests.support import assert_same_state

torch.set_num_threads(1)

def peak_after(rule, clients):
    script = lambda round, client: {"delta": torch.full((1_000_000,), client % 7 + 1.0)}
    model = Vector(1_000_000, torch.float32)
    scripted_engine(model, clients, script, server={"aggregator": rule}, gather_mib=32).run_round()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024

start = peak_after("median", 3)
print(max(peak_after(rule, int(sys.argv[1])) for rule in sys.argv[2:]) - start)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's figure for peak memory")
@pytest.mark.parametrize(
    ("clients", "rules"),
    [(40, ["ida", "median"]), pytest.param(500, BUILT_IN, marks=pytest.mark.slow)],
)
def test_a_cohort_beyond_the_budget_is_not_held_in_memory(clients, rules):
    command = [sys.executable, "-c", PEAK_GROWTH, str(clients), *rules]
    done = subprocess.run(command, capture_output=True, text=True, check=True, cwd=Path(__file__).parents[2])
    assert int(done.stdout) < 64  # MiB; the updates take 3.8 each


@pytest.mark.parametrize("rule", ["ida", "median", "multi-krum"])
def test_blocks_spread_over_threads_give_the_same_model(rule, monkeypatch):
    settings = {"rounds": 1, "model": "linear", "server": {"aggregator": rule}}
    alone = fedopt.simulate(**settings).model
    torch.set_num_threads(2)
    monkeypatch.setattr(storage, "CPU_BLOCK", 640)
    assert_same_state(fedopt.simulate(gather_mib=0.01, **settings).model, alone, tolerance=1e-6)
