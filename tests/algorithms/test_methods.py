"""Each published method against its rule, written out with torch.optim and no fedopt."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import fedopt
from fedopt.config.resolve import resolve
from fedopt.core.errors import SettingsError
from fedopt.core.run_files import read_rows
from fedopt.engine.combiner import Combiner
from tests.support import assert_same_state, random_clients

SIZES = [3, 9, 14, 6]
CLIENTS = random_clients(SIZES)
SHARES = torch.tensor(SIZES, dtype=torch.float64) / sum(SIZES)
ROUNDS, BATCH, LR = 3, 4, 0.05


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 3)).double()


def flat(model):
    return parameters_to_vector(model.parameters()).detach().clone()


def simulate(algorithm, sgd=(), **settings):
    client = {"optimizer": {"name": "sgd", "lr": LR, **dict(sgd)}, "batch_size": BATCH, "shuffle": False}
    defaults = {"model": network(), "clients": CLIENTS, "rounds": ROUNDS, "client": client}
    return fedopt.simulate(algorithm=algorithm, **{**defaults, **settings})


def train(x, client, mu=0, correction=0, **sgd):
    """One epoch from x. Returns where it ends, and its number of steps."""
    model = network()
    vector_to_parameters(x.clone(), model.parameters())
    optimizer = torch.optim.SGD(model.parameters(), LR, **sgd)
    batches = list(zip(*(part.split(BATCH) for part in client), strict=True))
    for inputs, targets in batches:
        optimizer.zero_grad()
        distance = (parameters_to_vector(model.parameters()) - x).square().sum()
        (F.cross_entropy(model(inputs), targets) + mu / 2 * distance).backward()
        optimizer.step()
        vector_to_parameters(flat(model) - LR * correction, model.parameters())
    return flat(model), len(batches)


def changes(x, **settings):
    return torch.stack([train(x, client, **settings)[0] - x for client in CLIENTS])


def assert_at(result, expected):
    torch.testing.assert_close(flat(result.model), expected, atol=1e-10, rtol=0)


@pytest.mark.parametrize(("mu", "sgd"), [(0, {}), (2, {}), (2, {"momentum": 0.9, "weight_decay": 0.01})])
def test_fedprox_minimises_the_loss_plus_the_proximal_term(mu, sgd):
    x = flat(network())
    for _ in range(ROUNDS):
        x = x + SHARES @ changes(x, mu=mu, **sgd)
    assert_at(simulate({"name": "fedprox", "mu": mu}, sgd), x)


@pytest.mark.parametrize("aggregator", ["mean", "plain-mean"])
@pytest.mark.parametrize("sgd", [{}, {"momentum": 0.9, "weight_decay": 0.01}])
def test_scaffold_follows_option_two_with_sampled_clients(sgd, aggregator, tmp_path):
    server = {"clients_per_round": 2, "aggregator": aggregator}
    result = simulate("scaffold", sgd, server=server, rounds=5, out=tmp_path)
    x = flat(network())
    c, own = torch.zeros_like(x), torch.zeros(len(CLIENTS), len(x), dtype=x.dtype)
    for row in read_rows(tmp_path / "clients.jsonl"):
        cohort, ends = list(map(int, row["clients"])), []
        for i in cohort:
            y, steps = train(x, CLIENTS[i], correction=c - own[i], **sgd)
            own[i] += (x - y) / (steps * LR) - c
            ends.append(y)
        weights = SHARES[cohort] if aggregator == "mean" else torch.ones(2, dtype=x.dtype)
        x, c = weights @ torch.stack(ends) / weights.sum(), own.mean(0)
    assert_at(result, x)


def test_scaffold_reaches_the_optimum_of_unlike_quadratics_and_fedavg_does_not():
    rng = torch.Generator().manual_seed(0)
    clients = [
        (scale * torch.randn(8, 3, generator=rng).double(), torch.randn(8, generator=rng).double() + shift)
        for scale, shift in [(0.5, 3), (1, -2), (2, 0)]
    ]
    x, y = map(torch.cat, zip(*clients, strict=True))
    optimum = torch.linalg.lstsq(x, y).solution

    def distance(algorithm):
        client = {"optimizer": {"name": "sgd", "lr": 0.02}, "batch_size": "full", "steps": 10}
        model = nn.Linear(3, 1, bias=False).double()
        result = simulate(algorithm, model=model, clients=clients, client=client, rounds=60)
        return (flat(result.model) - optimum).norm()

    assert distance("scaffold") < 1e-6
    assert distance("fedavg") > 1e-2


@pytest.mark.parametrize("sgd", [{}, {"momentum": 0.9}, {"momentum": 0.5, "nesterov": True}])
def test_fednova_divides_by_how_far_a_constant_gradient_would_go(sgd):
    def travelled(size):
        point = torch.zeros((), dtype=torch.float64, requires_grad=True)
        optimizer = torch.optim.SGD([point], 1, **sgd)
        for _ in range(0, size, BATCH):
            point.grad = -torch.ones_like(point)
            optimizer.step()
        return point.detach()

    x, a = flat(network()), torch.stack([travelled(size) for size in SIZES])
    for _ in range(ROUNDS):
        x = x + (SHARES @ a) * (SHARES / a) @ changes(x, **sgd)
    assert_at(simulate("fednova", sgd), x)


def test_fednova_with_equal_steps_is_fedavg():
    clients = random_clients([5, 7, 8])
    nova, plain = (simulate(name, {"momentum": 0.9}, clients=clients) for name in ("fednova", "fedavg"))
    assert_same_state(nova.model, plain.model)


def test_fedexp_extrapolates_and_publishes_the_mean_of_the_last_two():
    models, stretches = [flat(network())], []
    for _ in range(ROUNDS):
        each = changes(models[-1])
        mean = SHARES @ each
        stretches.append(max(1, SHARES @ each.square().sum(1) / (2 * (mean @ mean + 1e-6))))
        models.append(models[-1] + stretches[-1] * mean)
    assert max(stretches) > 1.1
    assert_at(simulate({"name": "fedexp", "eps": 1e-6}), (models[-1] + models[-2]) / 2)


def test_the_plain_mean_ignores_sizes_in_a_stacks_sum():
    x = flat(network())
    for _ in range(ROUNDS):
        x = x + changes(x).mean(0)
    assert_at(simulate("fedavg", server={"aggregator": "plain-mean"}), x)


def wide_network(norm):
    """Its second layer keeps these clients' steps as factors."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 60), norm(60), nn.Tanh(), nn.Linear(60, 60), nn.Linear(60, 3)).double()


@pytest.mark.parametrize("aggregator", ["mean", "plain-mean"])
@pytest.mark.parametrize("norm", [nn.BatchNorm1d, nn.LayerNorm])
@pytest.mark.parametrize(
    "algorithm", ["auto", "fedbn", {"name": "fedexp", "eps": 1e-9}, "fednova", "fedsgd", "scaffold"], ids=str
)
def test_sums_of_stacks_equal_single_updates_by_plain_autograd(algorithm, norm, aggregator, monkeypatch):
    settings = {"model": wide_network(norm), "client": {"batch_size": BATCH}}
    summed = simulate(algorithm, server={"aggregator": aggregator}, **settings)
    monkeypatch.setattr(Combiner, "weighting", None)
    single = simulate(algorithm, server={"aggregator": aggregator}, stack=False, **settings)
    assert_same_state(summed.model, single.model, tolerance=1e-8)


@pytest.mark.parametrize("name", ["fedadagrad", "fedadam", "fedyogi"])
def test_the_adaptive_presets_are_reddis(name):
    x, tau, m = flat(network()), 1e-3, 0
    v = torch.full_like(x, tau**2)
    for _ in range(ROUNDS):
        d = SHARES @ changes(x)
        m = d if name == "fedadagrad" else 0.9 * m + 0.1 * d
        v = {
            "fedadagrad": v + d**2,
            "fedadam": 0.99 * v + 0.01 * d**2,
            "fedyogi": v - 0.01 * d**2 * (v - d**2).sign(),
        }[name]
        x = x + 0.1 * m / (v.sqrt() + tau)
    assert_at(simulate(name, server={"optimizer": {"lr": 0.1}}), x)


@pytest.mark.parametrize(("name", "oracle"), [("sgd", torch.optim.SGD), ("adam", torch.optim.Adam)])
@pytest.mark.parametrize("aggregator", ["mean", "ida"])
def test_fedsgd_is_pooled_gradient_descent(name, oracle, aggregator):
    # IDA gives two clients of one size equal weights, and asks for single updates, not their sum.
    clients = CLIENTS if aggregator == "mean" else random_clients([7, 7])
    x, y = map(torch.cat, zip(*clients, strict=True))
    pooled = copy.deepcopy(network())
    optimizer = oracle(pooled.parameters(), lr=0.1)
    for _ in range(5):
        optimizer.zero_grad()
        F.cross_entropy(pooled(x), y).backward()
        optimizer.step()
    server = {"optimizer": {"name": name, "lr": 0.1}, "aggregator": aggregator}
    result = simulate("fedsgd", clients=clients, client={"batch_size": BATCH}, server=server, rounds=5)
    assert_same_state(result.model, pooled)


@pytest.mark.parametrize(
    ("algorithm", "settings", "key"),
    [
        ("scaffold", {"server": {"aggregator": "median"}}, "server.aggregator"),
        ("scaffold", {"client": {"optimizer": "adgd"}}, "client.optimizer"),
        ("scaffold", {"client": {"optimizer": {"lr": 0}}}, "client.optimizer.lr"),
        ("fednova", {"client": {"optimizer": "adam"}}, "client.optimizer"),
        ("fedexp", {"server": {"optimizer": "adam"}}, "server.optimizer"),
        ("fedexp", {"server": {"aggregator": "krum"}}, "server.aggregator"),
        ("fedexp", {"compression": "top-k"}, "compression"),
        ("fedsgd", {"client": {"epochs": 5}}, "client.epochs"),
    ],
)
def test_senseless_combinations_are_refused(algorithm, settings, key):
    with pytest.raises(SettingsError, match=rf"^{key}: .*{algorithm}"):
        resolve({"algorithm": algorithm, **settings})
