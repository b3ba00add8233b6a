"""Cox's loss against statsmodels, and in training."""

import numpy as np
import pytest
import statsmodels.api as sm
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import fedopt
from fedopt.algorithms.regression.families import sums
from fedopt.data.examples import Sample
from fedopt.losses.survival import Cox
from tests.support import assert_same_state, plain_fedavg


def survival(count, seed, times=6):
    rng = torch.Generator().manual_seed(seed)
    x = torch.randn(count, 3, generator=rng, dtype=torch.float64)
    targets = torch.stack([torch.randint(n, (count,), generator=rng) for n in (times, 2)], 1).double()
    return x, targets + torch.tensor([1, 0])


@given(st.integers(0, 1000), st.sampled_from(["breslow", "efron"]))
def test_it_is_statsmodels_likelihood_and_newtons_sums_are_its_derivatives(seed, ties):
    (x, targets), loss = survival(30, seed), Cox(ties=ties)
    beta = torch.tensor([0.5, -1, 0.2, 0], dtype=torch.float64)
    expected = sm.PHReg(targets[:, 0].numpy(), x.numpy(), targets[:, 1].numpy(), ties=ties).loglike(
        beta[:3].numpy()
    )
    assert float(loss.mean(x @ beta[:3], targets)) == pytest.approx(-expected / 30)

    weights = torch.linspace(0, 2, 30, dtype=torch.float64)

    def total(b):
        return loss.mean(x @ b[:3], targets, weights) * 30

    gradient = torch.func.grad(total)
    hessian = torch.stack([(gradient(beta + h) - gradient(beta - h)) / 2**-16 for h in torch.eye(4) * 2**-17])
    derivatives = total(beta), gradient(beta), hessian
    torch.testing.assert_close(tuple(sums(loss, beta[None], [Sample(x, targets, weights)])), derivatives)


def test_a_batch_without_events_or_with_huge_risks_stays_finite():
    x, targets = survival(8, 0)
    scores = (x[:, 0] * 1e4).float().requires_grad_()
    assert Cox().mean(scores, targets * torch.tensor([1, 0])) == 0
    assert torch.autograd.grad(Cox(ties="efron").mean(scores, targets), scores)[0].isfinite().all()


@pytest.mark.parametrize("stack", [True, False])
def test_a_network_trains_as_in_a_plain_loop(stack):
    def by_pairs(scores, targets):
        at_risk = targets[None, :, 0] >= targets[:, None, 0]
        return ((scores.T.exp() * at_risk).sum(1).log() - scores[:, 0]) @ targets[:, 1] / len(targets)

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1)).double()
    clients = [survival(count, count) for count in (9, 12, 6)]
    clients[2][1][:, 1] = 0
    client = {"batch_size": 4, "shuffle": False, "optimizer": {"lr": 0.1}}
    result = fedopt.simulate(
        model=model, clients=clients, loss="cox", algorithm="fedavg", client=client, rounds=2, stack=stack
    )
    expected = plain_fedavg(model, clients, lambda p: torch.optim.SGD(p, 0.1), 2, loss=by_pairs)
    assert_same_state(result.model, expected)
    assert np.isfinite(result.history[-1]["train_loss"])
