"""Federations of unlike clients reach scikit-learn's optimum of the pooled data."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import ElasticNet, LogisticRegression, SGDRegressor
from sklearn.svm import SVC
from torch import nn

import fedopt
from tests.optim.helpers import assert_close, flat, randn

X = randn(120, 6) @ (torch.eye(6) + 0.3 * randn(6, 6, seed=1)) + 0.5
TARGETS = X @ torch.tensor([2, -1, 0, 0, 0.5, 0]).double() + 1 + randn(120, seed=2)
LABELS = TARGETS.gt(TARGETS.median()).long()


def linear(outputs=1, dtype=torch.float64):
    model = nn.Linear(6, outputs, dtype=dtype)
    nn.utils.vector_to_parameters(torch.zeros(7 * outputs, dtype=dtype), model.parameters())
    return model


def fit(targets, loss, rounds, model=None, **server):
    shares = TARGETS.argsort().split([15, 65, 40])
    return fedopt.simulate(
        model=model or linear(),
        clients=[(X[share], targets[share]) for share in shares],
        loss=loss,
        algorithm="fedsgd",
        rounds=rounds,
        server=server,
    ).model


def coefficients(oracle):
    return np.append(oracle.coef_, oracle.intercept_)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-6), (torch.float32, 1e-4)])
def test_lbfgs_fits_logistic_regression(dtype, tolerance):
    oracle = LogisticRegression(C=1 / (0.01 * 120), tol=1e-12, solver="newton-cg").fit(X, LABELS)
    model = fit(LABELS, "logistic", 40, linear(dtype=dtype), optimizer={"name": "lbfgs", "l2": 0.01})
    assert_close(flat(model), coefficients(oracle), tolerance)


@pytest.mark.parametrize(("name", "rounds", "l1_ratio"), [("fista", 120, 1), ("proximal", 400, 0.6)])
def test_lasso_and_elastic_net(name, rounds, l1_ratio):
    oracle = ElasticNet(alpha=0.3, l1_ratio=l1_ratio, tol=1e-14, max_iter=100_000).fit(X, TARGETS)
    # `squared` lacks scikit-learn's factor of a half, so the penalties double.
    optimizer = {"name": name, "lr": 0.1, "l1": 0.6 * l1_ratio, "l2": 0.6 * (1 - l1_ratio)}
    model = fit(TARGETS[:, None], "squared", rounds, optimizer=optimizer)
    assert_close(flat(model), coefficients(oracle), 1e-6)
    assert (oracle.coef_ == 0).any()
    assert (model.weight[0] == 0).tolist() == (oracle.coef_ == 0).tolist()


@pytest.mark.parametrize(
    ("rounds", "server"),
    [
        (150, {"optimizer": {"name": "lbfgs", "l2": 0.05}}),
        (
            400,
            {
                "optimizer": {"name": "proximal", "lr": 1, "l2": 0.05},
                "schedule": {"name": "optimal", "alpha": 0.05},
                "averaging": True,
            },
        ),
    ],
)
def test_linear_svm(rounds, server):
    def objective(vector):
        margins = (2 * LABELS - 1) * (X @ vector[:6] + vector[6])
        return float((1 - margins).relu().mean() + 0.05 / 2 * vector[:6].square().sum())

    best = torch.tensor(coefficients(SVC(kernel="linear", C=1 / (0.05 * 120), tol=1e-9).fit(X, LABELS)))
    reached = flat(fit(LABELS, "hinge", rounds, **server))
    assert objective(reached) == pytest.approx(objective(best), rel=1e-4)
    assert_close(reached, best, 0.02)  # the objective is nearly flat along its kinks


def half_squared(outputs, targets):
    return (outputs - targets).square().mean() / 2


@pytest.mark.parametrize("stack", [True, False])
def test_invscaling_by_step_is_scikit_learns_sgd(stack):
    oracle = SGDRegressor(penalty=None, eta0=0.02, power_t=0.25, shuffle=False, max_iter=3, tol=None)
    result = fedopt.simulate(
        model=linear(),
        clients=[(X[:20], TARGETS[:20, None])],
        loss=half_squared,
        algorithm="fedavg",
        rounds=3,
        stack=stack,
        client={
            "optimizer": {"lr": 0.02},
            "schedule": {"name": "invscaling", "power": 0.25, "clock": "step"},
            "steps": 20,
            "batch_size": 1,
            "shuffle": False,
        },
    )
    assert_close(flat(result.model), coefficients(oracle.fit(X[:20], TARGETS[:20])))


def test_optimal_schedule_and_averaging_are_scikit_learns_averaged_sgd():
    # For one example, a step of scikit-learn is a round. Its first rate is alpha^(-1/4).
    x, y, alpha = X[:1] / 5, TARGETS[:1], 4.0
    oracle = SGDRegressor(penalty=None, alpha=alpha, learning_rate="optimal", average=3, max_iter=8, tol=None)
    server = {
        "optimizer": {"lr": alpha**-0.25},
        "schedule": {"name": "optimal", "alpha": alpha},
        "averaging": {"start": 3, "power": 0},
    }
    result = fedopt.simulate(
        model=linear(),
        clients=[(x, y[:, None])],
        loss=half_squared,
        algorithm="fedsgd",
        rounds=8,
        server=server,
    )
    assert_close(flat(result.model), coefficients(oracle.fit(x, y)))
