"""A local step reads no tensor's value, which on a GPU would make the host wait for it."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fedopt.data.description import Description
from fedopt.data.examples import Batch
from fedopt.losses.base import Loss
from tests.optim.helpers import Bowls
from tests.optim.test_contract import BUILT_IN, LAYOUT, descent

READING = {"_local_scalar_dense", "is_nonzero", "nonzero", "masked_select", "equal", "_linalg_eigh"}
CLIENT_RULES = sorted(name for name, part in BUILT_IN.items() if part.only_on != "server" and name != "torch")


class Reads(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name = operation.overloadpacket.__name__
        masked = name.startswith("index") and isinstance(args[1], list)
        if name in READING or (masked and any(i is not None and i.dtype == torch.bool for i in args[1])):
            self.seen.add(name)
        return operation(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", CLIENT_RULES)
def test_client_optimizers(name):
    run, bowls = descent(name, rows=2), Bowls.random(2, LAYOUT.size)
    with Reads() as reads:
        run.run(bowls, 3)
    assert reads.seen == ({"_linalg_eigh"} if name == "shampoo" else set())


@pytest.mark.parametrize("name", ["cross-entropy", "logistic", "hinge", "squared", "huber"])
@pytest.mark.parametrize("padded", [False, True])
def test_losses(name, padded):
    """Meta tensors have no values to read, and take the branches that a GPU takes."""
    meta = torch.device("meta")
    loss = Loss.model_validate(name).bind(Description(classes=("a", "b", "c"), outputs=3), meta)
    outputs, labels = torch.empty(2, 4, 3, device=meta), torch.empty(2, 4, dtype=torch.int64, device=meta)
    weights, sizes = (torch.empty(2, 4, device=meta), [4, 3]) if padded else (None, [4, 4])
    batch = Batch(slice(2), None, labels, weights, np.array(sizes), np.zeros(2))
    losses, gradient = loss.stacked(outputs, batch)
    assert (losses.shape, gradient.shape) == ((2,), outputs.shape)
    assert loss.mean(outputs[0], *batch.client(0)[1:]).shape == ()
