"""What really happens in a private round, against what the accountant assumes."""

import math

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

import fedopt
from fedopt.privacy.accountant import Accountant, calibrate
from tests.scripted import Vector, scripted_engine
from tests.support import random_clients


def engine_of(script, population, cohort, size=1, dtype=torch.float64, rounds=1, simulated=True, **privacy):
    server, privacy = {"clients_per_round": cohort}, {"secret": False, **privacy}
    return scripted_engine(
        Vector(size, dtype), population, script, simulated, server=server, rounds=rounds, privacy=privacy
    )


def step_of(engine):
    before = engine.model.weights.parameters
    engine.run_round()
    return (before - engine.model.weights.parameters).double()


@pytest.mark.filterwarnings("ignore:Optimal order", "ignore:divide by zero")
@pytest.mark.parametrize(
    ("population", "cohort", "rounds", "budget", "delta"),
    [(100, 10, 100, 8, 1e-5), (3000, 30, 300, 1, 1e-6), (4, 4, 30, 3, 1e-5)],
)
def test_epsilon_agrees_with_opacus_and_uses_up_the_budget(population, cohort, rounds, budget, delta):
    accountants = pytest.importorskip("opacus.accountants")
    engine = engine_of(
        lambda *_: None, population, cohort, rounds=rounds, simulated=False, epsilon=budget, delta=delta
    )
    spent = [engine.run_round().row["epsilon"] for _ in range(rounds)]
    assert spent == sorted(spent) and 0.99 * budget < spent[-1] <= budget

    def by_opacus(kind, steps):
        accountant = kind()
        accountant.history = [
            (engine.strategy.combiner.accountant.noise_multiplier, cohort / population, steps)
        ]
        return accountant.get_epsilon(delta)

    for steps in (rounds // 3, rounds):
        assert spent[steps - 1] == pytest.approx(by_opacus(accountants.RDPAccountant, steps), rel=0.005)
    assert by_opacus(accountants.PRVAccountant, rounds) <= spent[-1]  # a tighter analysis by another method


@pytest.mark.parametrize(
    ("rate", "rounds", "budget"), [(1e-4, 1000, 8), (0.5, 1, 100), (0.03, 10, 0.01), (1, 1, 1e9)]
)
def test_calibration_holds_at_the_extremes_and_says_nothing(rate, rounds, budget, caplog):
    spent = Accountant(rate, calibrate(rate, rounds, budget, 1e-5), 1e-5).epsilon(rounds)
    assert 0.99 * budget < spent <= budget
    assert not caplog.text


@pytest.mark.parametrize("simulated", [True, False])
@pytest.mark.parametrize("answer", [{}, None])
def test_the_noise_is_gaussian_of_the_accounted_size_whoever_answers(simulated, answer):
    def script(round, client):
        return {} if client == 0 else answer

    engine = engine_of(script, 8, 8, 300_000, torch.float32, 2, simulated, epsilon=2, clip=0.3)
    deviation = engine.strategy.combiner.accountant.noise_multiplier * 0.3 / 8
    first, second = step_of(engine) / deviation, step_of(engine) / deviation
    for noise in (first, second):
        assert noise.std() == pytest.approx(1, abs=0.01)
        assert stats.kstest(noise, "norm").statistic < 0.007
    assert abs(first @ second) / len(first) < 0.012
    assert len(first.unique()) > 0.95 * len(first)


def test_the_noise_in_a_simulation_of_a_real_model():
    model = nn.Linear(600, 100)
    clients = random_clients([3, 50, 9], (600,), 100, torch.float32)
    privacy, frozen = {"noise_multiplier": 2, "clip": 0.6, "secret": False}, {"optimizer": {"lr": 0}}
    result = fedopt.simulate(
        model=model, clients=clients, algorithm="fedavg", rounds=1, client=frozen, privacy=privacy
    )
    assert (result.model.weight - model.weight).std().item() == pytest.approx(2 * 0.6 / 3, rel=0.01)


def alternating(size, value):
    return torch.tensor([value, -value]).repeat(size // 2)


@pytest.mark.parametrize(
    ("sent", "influence"),
    [
        ({"delta": alternating(4_000_000, 0.1)}, 0.5),
        ({"delta": alternating(4_000_000, 1e15), "examples": 10**10}, 0.5),
        ({"delta": torch.cat([torch.tensor([0.499]), torch.full((3_999_999,), 5e-5)])}, 0.5),
        ({"delta": alternating(4_000_000, 1e-4), "examples": 10**10}, 0.2),
        ({"delta": alternating(4_000_000, 1e30)}, 0),
        ({"delta": alternating(4_000_000, math.nan)}, 0),
    ],
)
def test_one_client_moves_the_model_by_at_most_the_clip_over_the_cohort(sent, influence):
    def step(own):
        def script(round, client):
            return own if client == 1 else {}

        return step_of(engine_of(script, 2, 2, 4_000_000, torch.float32, noise_multiplier=1e-6, clip=0.5))

    moved = (step(sent) - step(None)).norm().item()
    assert moved <= 0.5 / 2
    assert moved == pytest.approx(influence / 2, rel=1e-4)


@pytest.mark.parametrize("compression", [None, "int8", "top-k"])
def test_the_influence_of_a_clients_data_is_bounded_end_to_end(compression):
    model, clients = nn.Linear(6, 3).double(), random_clients([5, 8, 40])

    def parameters(last):
        result = fedopt.simulate(
            model=model,
            clients=[*clients[:2], last],
            algorithm="fedavg",
            rounds=1,
            compression=compression,
            privacy={"epsilon": 1, "clip": 0.06, "secret": False},
        )
        return nn.utils.parameters_to_vector(result.model.parameters())

    x, y = clients[2]
    assert 0.0199 < (parameters((x * 1e4, y)) - parameters((x[:0], y[:0]))).norm() <= 0.06 / 3


@pytest.mark.parametrize("simulated", [True, False])
def test_sampling_is_poisson_and_the_denominator_fixed(simulated):
    def script(round, client):
        return {"delta": [0.5], "examples": client + 1} if client % 4 else None

    privacy = {"noise_multiplier": 1e-6, "simulated": simulated}
    engine = engine_of(script, 40, 3 if not simulated else 12, rounds=1000, **privacy)
    cohort = engine.strategy.cohort_size
    steps = [step_of(engine).item() for _ in range(1000)]
    answered = np.array([len(accepted) for accepted in engine.executor.accepted])
    np.testing.assert_allclose(steps, 0.5 * answered / cohort, atol=1e-5)
    sizes = np.array([len(own) for own in engine.executor.cohorts])
    assert sizes.mean() == pytest.approx(cohort, rel=0.1)
    assert sizes.var() == pytest.approx(cohort * (1 - cohort / 40), rel=0.3)
    assert stats.chisquare(np.bincount(np.concatenate(engine.executor.cohorts).astype(int))).pvalue > 1e-8
    assert simulated or sizes.min() == 0


def test_absent_clients_do_not_raise_the_rate_of_the_others():
    engine = engine_of(lambda *_: {}, 100, 20, rounds=200, noise_multiplier=1)
    engine.executor.available = lambda round: list(range(25))
    for _ in range(200):
        engine.run_round()
    assert np.mean([len(cohort) for cohort in engine.executor.cohorts]) == pytest.approx(5, abs=0.5)
    assert max(max(cohort, default=0) for cohort in engine.executor.cohorts) == 24


def test_a_secret_round_below_quorum_is_released_like_any_other():
    server = {"quorum": 3}
    engine = scripted_engine(
        Vector(5), 3, lambda *_: {"delta": [math.nan] * 5}, False, server=server, privacy={}
    )
    assert step_of(engine).abs().min() > 0


def test_a_seeded_run_in_which_nothing_works_fails():
    with pytest.raises(fedopt.RunError, match="no usable update"):
        engine_of(lambda *_: {"delta": [math.nan]}, 3, 3).run_round()


@pytest.mark.parametrize("first", [0.01, 100])
def test_an_adaptive_bound_finds_the_quantile(first):
    privacy = {"noise_multiplier": 0.2, "clip": first, "clip_quantile": 0.3, "clip_rate": 1}
    engine = engine_of(lambda _, client: {"delta": [1 + client / 10]}, 20, 20, rounds=60, **privacy)
    bounds = [engine.run_round().row["clip"] for _ in range(60)]
    assert bounds[0] == first
    assert np.mean(bounds[-20:]) == pytest.approx(1.55, abs=0.07)


def test_an_adaptive_bound_is_paid_for():
    """The two noises that are measured must together cost no more than the accounted multiplier."""
    privacy = {"noise_multiplier": 0.3, "clip_quantile": 0.5, "clip_rate": 0.01}
    engine = engine_of(lambda *_: None, 10, 10, 200, rounds=1500, simulated=True, **privacy)
    engine.executor.available = lambda round: []
    steps, bounds = [], []
    for _ in range(1500):
        before = engine.model.weights.parameters
        bounds.append(engine.run_round().row["clip"])
        steps.append((before - engine.model.weights.parameters) * 10 / bounds[-1])
    on_sum, on_count = torch.cat(steps).std().item(), np.diff(np.log(bounds)).std() / 0.01 * 10
    assert (on_sum**-2 + (2 * on_count) ** -2) ** -0.5 == pytest.approx(0.3, rel=0.01)
    assert on_sum > 0.31


@pytest.mark.parametrize(("layers", "limit", "deviation"), [(2, 0.05, 0.05), (2, 9, 2), (1, 0.05, 2)])
def test_the_noise_limit_bounds_what_a_network_gathers_over_a_run(layers, limit, deviation):
    model = nn.Sequential(*[nn.Linear(150, 150) for _ in range(layers)])
    privacy = {"noise_multiplier": 2, "noise_limit": limit, "secret": False}
    engine = scripted_engine(model, 3, lambda *_: {}, rounds=9, privacy=privacy)
    assert sum(step_of(engine) for _ in range(9)).std() == pytest.approx(deviation, rel=0.02)


@pytest.mark.parametrize(
    "settings",
    [
        {
            "privacy": {"epsilon": 8, "secret": False},
            "partition": {"clients": 200},
            "server": {"clients_per_round": 60},
        },
        {"compression": "top-k"},
        {"server": {"aggregator": "median"}, "faults": {"sign_flip": {"share": 0.2, "scale": 10}}},
    ],
)
def test_auto_learns_under_privacy_compression_and_attack(settings):
    result = fedopt.simulate(rounds=25, evaluate_every=0, model={"name": "mlp", "hidden": [64]}, **settings)
    assert result.history[-1]["test_accuracy"] > 0.7
