"""Privacy for each example gives the CPU's result on an accelerator."""

import pytest
import torch

from tests.stacking import zoo
from tests.standin.compare import assert_like_the_cpu, without_float64  # noqa: F401
from tests.support import random_clients

PRIVACY = {"unit": "example", "epsilon": 5, "secret": False}


@pytest.mark.parametrize("stack", [True, False], ids=["stacked", "torch.func"])
@pytest.mark.parametrize("name", ["mlp", "convnet", "embedding", "group norm", "branches on data"])
def test_models(name, stack):
    make, shape = (zoo.STACKED | zoo.PLAIN)[name]
    clients = random_clients([9, 14], shape, dtype=torch.float32)
    assert_like_the_cpu(model=make, clients=clients, local_test=clients, privacy=PRIVACY, stack=stack)


def test_shared_noise():
    assert_like_the_cpu(
        model=zoo.wide_mlp, algorithm="auto", client={}, privacy=PRIVACY, secure_aggregation=True
    )
