import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, stats
from scipy.spatial.distance import cdist

import fedopt
from tests.scripted import Vector, aggregated, one_round

ROBUST = ["median", "trimmed-mean", "krum", "multi-krum", "geometric-median", "norm-clip"]


def updates(count, size=40, seed=0):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(count, size)) * rng.uniform(0.5, 2, (count, 1)) + 1


@pytest.mark.parametrize("count", [*range(1, 27), 41])
def test_median_and_trimmed_mean_match_numpy_and_scipy(count):
    rows = updates(count, 300).round(1)  # with ties
    np.testing.assert_allclose(aggregated("median", rows), np.median(rows, 0), atol=1e-12)
    np.testing.assert_allclose(aggregated("trimmed-mean", rows), stats.trim_mean(rows, 0.2), atol=1e-12)


@given(count=st.integers(5, 30), data=st.data())
def test_krum_and_multi_krum_match_the_definition(count, data):
    faulty = data.draw(st.integers(0, (count - 3) // 2))
    keep = data.draw(st.integers(1, count - faulty))
    rows = updates(count, seed=count + faulty)
    nearest = np.sort(cdist(rows, rows, "sqeuclidean"))[:, 1 : count - faulty - 1]
    ranked = rows[nearest.sum(1).argsort()]
    np.testing.assert_array_equal(aggregated({"name": "krum", "faulty": faulty}, rows), ranked[0])
    multi = {"name": "multi-krum", "faulty": faulty}
    np.testing.assert_allclose(aggregated(multi | {"keep": keep}, rows), ranked[:keep].mean(0))
    np.testing.assert_allclose(aggregated(multi, rows), ranked[: count - faulty].mean(0))


@pytest.mark.parametrize(("count", "size"), [(3, 2), (8, 5), (25, 20)])
def test_geometric_median_matches_scipys_minimum(count, size):
    rows = updates(count, size)
    best = optimize.minimize(lambda x: np.linalg.norm(rows - x, axis=1).sum(), rows.mean(0), tol=1e-10)
    np.testing.assert_allclose(aggregated("geometric-median", rows), best.x, atol=1e-4)


@pytest.mark.parametrize(
    ("rows", "expected"),
    [([[0.0], [1], [5]], 1), ([[0.0], [0], [5]], 0), ([[0.0], [4], [4]], 4), ([[3.0]] * 4, 3), ([[2.0]], 2)],
)
def test_geometric_median_may_be_one_of_the_updates(rows, expected):
    assert aggregated("geometric-median", rows).item() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("norm", [None, 9.0])
def test_norm_clip_matches_numpy(norm):
    rows = updates(9)
    lengths = np.linalg.norm(rows, axis=1, keepdims=True)
    expected = (rows * np.minimum(1, (norm or np.median(lengths)) / lengths)).mean(0)
    np.testing.assert_allclose(aggregated({"name": "norm-clip", "norm": norm}, rows), expected)


@pytest.mark.parametrize("rule", ROBUST)
def test_claimed_example_counts_change_nothing(rule):
    rows = updates(7)
    uploads = [{"delta": row, "examples": 1} for row in rows]
    uploads[2] |= {"examples": 10**9, "loss": 1e30}
    engine, record = one_round(rule, uploads)
    assert torch.equal(-engine.model.weights.parameters, aggregated(rule, rows))
    assert record.row["train_loss"] == 1


@pytest.mark.parametrize("rule", ROBUST)
@pytest.mark.parametrize("target", ["delta", "buffers", "counters"])
@pytest.mark.parametrize(
    ("dtype", "huge"), [(torch.float32, 1e3), (torch.float32, 1e38), (torch.float64, 1e307)]
)
def test_a_fifth_of_the_clients_cannot_move_any_tensor_far(rule, target, dtype, huge):
    rng = np.random.default_rng(0)
    uploads = [
        {"delta": rng.normal(1, 0.01, 4), "buffers": rng.normal(1, 0.01, 4), "counters": [1] * 4}
        for _ in range(10)
    ]
    huge = 2**62 if target == "counters" else huge
    uploads[0][target] = uploads[5][target] = [huge, -huge, 0, 0]
    model = Vector(4, dtype, mean=torch.zeros(4, dtype=dtype), seen=torch.zeros(4, dtype=torch.int64))
    weights = one_round(rule, uploads, model)[0].model.weights
    for vector in weights:
        assert (vector + 1).abs().max() < (0.5 if rule == "norm-clip" else 0.05)


@pytest.mark.parametrize("rule", ["krum", "multi-krum"])
@pytest.mark.parametrize("answering", [1, 2, 3, 4])
def test_krum_serves_a_round_that_most_clients_missed(rule, answering):
    rows = updates(answering)
    result = aggregated({"name": rule, "faulty": 3}, [*rows, *[None] * (9 - answering)]).numpy()
    assert (rows.min(0) - 1e-12 <= result).all() and (result <= rows.max(0) + 1e-12).all()


@pytest.mark.parametrize(
    ("rule", "reason"),
    [({"name": "krum", "faulty": 3}, "needs 9 clients"), ({"name": "multi-krum", "keep": 7}, "would let in")],
)
def test_settings_that_void_krums_guarantee_are_refused(rule, reason):
    with pytest.raises(fedopt.SettingsError, match=reason):
        aggregated(rule, updates(8))


def test_multi_krum_learns_through_an_attack_that_ruins_the_mean():
    def accuracy(rule, share):
        faults = {"sign_flip": {"share": share, "scale": 10}}
        settings = {"model": "linear", "algorithm": "fedavg", "client": {"optimizer": {"lr": 0.5}}}
        result = fedopt.simulate(rounds=20, server={"aggregator": rule}, faults=faults, **settings)
        return result.history[-1]["test_accuracy"]

    assert accuracy("mean", 0.2) < 0.3
    assert accuracy("multi-krum", 0.2) > accuracy("mean", 0) - 0.02 > 0.85


@pytest.mark.parametrize("scale", [1e-25, 1, 1e25])
@pytest.mark.parametrize("spread", [1, 0.1, 1e-4])
def test_geometric_median_of_float32_updates_is_that_of_float64(scale, spread):
    rows = torch.from_numpy(scale * (1 + spread * updates(9, 500))).float()
    single = aggregated("geometric-median", rows, model=Vector(500, torch.float32))
    exact = aggregated("geometric-median", rows.double())
    torch.testing.assert_close(single.double(), exact, rtol=0, atol=2e-6 * scale)
