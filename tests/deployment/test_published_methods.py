"""The baselines, the personalised methods and the samplers give the simulation's result over gRPC."""

import pytest

from tests.deployment.lab import all_exit
from tests.deployment.test_same_result import SKEWED, assert_like_simulation

PARTIAL = [*SKEWED, "model.dtype=float64", "server.clients_per_round=2", "partition.local_test=0.2"]
QUICK = ["algorithm=ditto server.sampler=power-of-choice"]
OTHERS = [
    "algorithm=afl algorithm.lr=1",
    "algorithm=fedper algorithm.head=1.* server.sampler=by-size",
    "algorithm=afl algorithm.lr=1 algorithm.step=bregman server.sampler=cyclic",
    *(f"algorithm={name}" for name in ("fedrep", "fedbabu", "local", "feddyn", "moon")),
    *(f"algorithm={name}" for name in ("fedsam", "fedntd", "fedlc", "q-ffl")),
]


@pytest.mark.parametrize("method", [*QUICK, *(pytest.param(own, marks=pytest.mark.slow) for own in OTHERS)])
def test_a_method_equals_the_simulation(lab, method):
    settings = [*PARTIAL, *method.split()]
    parties = [lab.server(*settings), *map(lab.client, range(3))]
    all_exit(lab.start("simulate", *settings, "--out", "simulated"), *parties)
    assert_like_simulation(lab, tolerance=1e-12)
    assert "local_test_loss" in lab.rows()[-1]


def test_a_server_refuses_to_pool_the_data(lab):
    lab.server(*SKEWED, "algorithm=pooled").exits(2, "only in a simulation")
