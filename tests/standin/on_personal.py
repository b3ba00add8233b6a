"""Clients' own models, tests in stacks and calibration on an accelerator."""

import pytest
import torch

from tests.standin.backend import DEVICE
from tests.standin.compare import assert_like_the_cpu, without_float64  # noqa: F401
from tests.support import random_clients

MANY = {
    "clients": random_clients(range(8, 20), dtype=torch.float32),
    "local_test": random_clients(range(20, 32), dtype=torch.float32, seed=1),
    "data": {"validation": 0.3},
}


@pytest.mark.parametrize(
    "settings",
    [
        {"server": {"keep_best": True, "calibrate": True}},
        {"personal": ["1.*", "3.*"], "finetune": True, "server": {"keep_best": True}},
        {"algorithm": {"name": "fedbuff", "buffer": 3}, "devices": {}, "rounds": 4},
        {"algorithm": "ditto", "partition": {"unseen": 0.2}},
    ],
)
def test_many_small_clients(settings):
    result = assert_like_the_cpu(**MANY, **settings)
    assert {parameter.device for parameter in result.client_model(0).parameters()} == {DEVICE}
