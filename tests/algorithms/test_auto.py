"""With nothing set, `auto` copes with any scale, loss and defence."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.datasets import load_diabetes, load_digits
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import log_loss
from torch import nn
from torch.nn import functional as F

import fedopt
from fedopt.config.files import read_file
from fedopt.config.resolve import resolve
from fedopt.core.errors import DivergedError
from fedopt.data.federation import federate
from tests.support import assert_same_state, random_clients

ROOT = Path(__file__).parents[2]
HEART = ROOT.parent / "shared" / "data" / "heart-disease"
SMALL = {"name": "mlp", "hidden": [32]}


def last_row(x, y, parts, **settings):
    """Train on `parts` equal runs of the rows, and test on them all."""
    x = x.astype(np.float32)
    clients = list(zip(np.array_split(x, parts), np.array_split(y, parts), strict=True))
    return fedopt.simulate(clients=clients, test=(x, y), evaluate_every=0, **settings).history[-1]


@pytest.fixture(scope="module")
def diabetes():
    x, y = load_diabetes(return_X_y=True, scaled=False)
    order = x[:, 2].argsort()  # clients differ by body mass
    x, y = x[order], y[order]
    return x, (x - x.mean(0)) / x.std(0), y, np.std(LinearRegression().fit(x, y).predict(x) - y)


@pytest.mark.parametrize(("model", "scale"), [("linear", 1e-4), ("linear", 1e3), (SMALL, 1e3)])
def test_regression_at_any_scale_ends_near_least_squares(diabetes, model, scale):
    _, x, y, best = diabetes
    assert last_row(x, y * scale, 5, model=model, rounds=80)["test_rmse"] < 1.03 * best * scale


def test_raw_features_learn_where_plain_sgd_diverges(diabetes):
    x, _, y, _ = diabetes
    assert last_row(x, y, 5, model="linear", rounds=60)["test_rmse"] < 0.9 * y.std()
    with pytest.raises(DivergedError):
        last_row(x, y, 5, model="linear", algorithm="fedavg")


def test_pixels_up_to_255_learn():
    x, y = load_digits(return_X_y=True)
    assert last_row(16 * x, y, 10, model=SMALL, rounds=20)["test_accuracy"] > 0.95


@pytest.mark.parametrize("offset", [-1.0, -100.0, 100.0])
def test_a_loss_may_be_negative_or_far_from_zero(offset):
    x = np.random.default_rng(0).normal(size=(200, 3))
    y = x @ [1, -1, 0.5]

    def loss(outputs, targets):
        return F.mse_loss(outputs.flatten(), targets) + offset

    assert last_row(x, y, 2, model="linear", loss=loss, rounds=50)["test_loss"] - offset < 0.02


def test_small_clients_with_a_rare_class_are_not_biased_against_it():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1000, 10))
    y = (rng.logistic(size=1000) < x[:, :3].sum(1) - 4).astype(int)
    best = log_loss(y, LogisticRegression(C=1e4).fit(x, y).predict_proba(x))
    shared, own = (
        last_row(x, y, 100, model="linear", algorithm={"name": "auto", "shared_rate": flag})["test_loss"]
        for flag in (True, False)
    )
    assert shared < 1.05 * best < own


@pytest.mark.skipif(not HEART.exists(), reason="needs the UCI Heart Disease files")
def test_four_hospitals_end_within_a_point_of_pooled_training():
    data = {**read_file(ROOT / "examples" / "heart_disease" / "config.yaml")["data"], "path": HEART}
    result = fedopt.simulate(data=data, model="linear", evaluate_every=0)
    federation = federate(result.config.data, None, 0)
    train, test = (
        part.examples.take(torch.from_numpy(part.order))[:2]
        for part in (federation.train, federation.local_test)
    )
    assert len(train[1]) == 486
    assert result.history[-1]["test_accuracy"] > LogisticRegression(C=1e4).fit(*train).score(*test) - 0.01


@pytest.mark.parametrize(
    ("settings", "least"),
    [
        ({}, 0.93),
        ({"compression": {"name": "top-k", "fraction": 0.05}}, 0.9),
        ({"server": {"aggregator": "median"}, "faults": {"sign_flip": {"share": 0.2, "scale": 10}}}, 0.8),
        ({"server": {"aggregator": "krum"}}, 0.7),
        (
            {
                "privacy": {"secret": False},
                "partition": {"name": "iid", "clients": 500},
                "server": {"clients_per_round": 100},
            },
            0.75,
        ),
    ],
)
def test_digits_are_learnt_under_every_defence(settings, least):
    settings = {"partition": {"name": "dirichlet", "clients": 20, "alpha": 0.5}, **settings}
    result = fedopt.simulate(model=SMALL, rounds=30, evaluate_every=0, **settings)
    assert result.history[-1]["test_accuracy"] > least


def test_the_client_step_follows_its_rule():
    torch.manual_seed(0)
    model, ((x, y),) = nn.Linear(6, 3).double(), random_clients([12])
    result = fedopt.simulate(
        model=model,
        clients=[(x, y)],
        rounds=3,
        client={"batch_size": 4, "shuffle": False},
        server={"optimizer": "sgd", "averaging": False},
    )
    typical = None
    for _ in range(3):
        slopes, losses = [], []
        size = max(1, nn.utils.parameters_to_vector(model.parameters()).norm().item())
        for inputs, targets in zip(x.split(4), y.split(4), strict=True):
            loss = F.cross_entropy(model(inputs), targets)
            gradients = torch.autograd.grad(loss, list(model.parameters()))
            slopes.append(nn.utils.get_total_norm(gradients).item())
            losses.append(loss.item())
            slope, level = (slopes[-1], losses[-1]) if typical is None else typical
            so_far = math.hypot(*slopes) if typical is None else slope * len(slopes) ** 0.5
            rate = max(0.06 * 3**0.5 / so_far, min(0.03 * level / slope**2, 0.05 * size / slope))
            rate = min(rate, 2 * level / slope**2, 5) * min(1, 3 * slope / slopes[-1])
            for parameter, gradient in zip(model.parameters(), gradients, strict=True):
                parameter.data -= rate * gradient
        now = np.array([math.hypot(*slopes) / 3**0.5, np.mean(losses)])
        typical = now if typical is None else np.sqrt(typical * now)
    assert_same_state(result.model, model)


def test_a_client_rate_means_plain_sgd_and_the_resolved_settings_repeat():
    config = resolve({"client": {"optimizer": {"lr": 0.1}}})
    assert config.client.optimizer.plain
    assert not config.algorithm.shared_rate
    for each in (config, resolve({}), resolve({"privacy": {}})):
        assert resolve(each.dump()).dump() == each.dump()
