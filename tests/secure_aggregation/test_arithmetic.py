"""Shares, masks and fixed point, against exact arithmetic."""

import itertools
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedopt.core.messages import Field, Updates
from fedopt.secure_aggregation import shamir
from fedopt.secure_aggregation.fixed_point import FixedPoint
from fedopt.secure_aggregation.graph import Graph
from fedopt.secure_aggregation.history import SumHistory
from fedopt.secure_aggregation.words import Words


@given(st.binary(min_size=32, max_size=32), st.integers(2, 9), st.randoms())
def test_enough_shares_give_the_secret_and_fewer_do_not(secret, threshold, rng):
    shares = list(shamir.split(secret, rng.sample(range(2000), 9), threshold).items())
    assert shamir.join(dict(rng.sample(shares, threshold))) == secret
    assert shamir.join(dict(rng.sample(shares, threshold - 1))) != secret


def total_of(fixed_point, updates, scales):
    uploads = [fixed_point.encode(updates, row, "examples", scales) for row in range(len(updates.clients))]
    words, *others = (Words.of(each.tensors()) for each in uploads)
    for other in others:
        words.add(other)
    return fixed_point.decode(words, scales, len(uploads))


@given(
    st.sampled_from([(torch.float32, 25, 2e-6), (torch.float64, 280, 1e-14)]),
    st.floats(-1, 1),
    st.lists(st.sampled_from([1, 7, 1000, 10**10]), min_size=2, max_size=6),
    st.booleans(),
)
def test_no_size_of_values_or_counts_wraps(kind, power, examples, alike):
    dtype, decades, tolerance = kind
    count, rng = len(examples), torch.Generator().manual_seed(0)
    rows = torch.randn(1 if alike else count, 100, generator=rng, dtype=torch.float64).expand(count, -1)
    rows = (rows * 10 ** (power * decades)).to(dtype)
    tensors = {
        "delta": rows,
        "plain": rows.clone(),
        "few": rows[:, :3],
        "counters": torch.full((count, 1), -(2**62)),
    }
    fields = {name: Field(each.shape[1:], each.dtype) for name, each in tensors.items()}
    fields["plain"] = fields["plain"]._replace(reduction="sum")
    updates = Updates(1, list(range(count)), torch.tensor(examples), tensors, {"loss": rows[:, 0]})
    fixed_point = FixedPoint(fields)

    total = total_of(fixed_point, updates, fixed_point.first_scales())
    if not total.usable:
        total = total_of(fixed_point, updates, total.scales)

    assert total.usable and total.examples == sum(examples)
    for name, each in tensors.items():
        weights = [1] * count if name == "plain" else examples
        exact = [
            float(sum(Fraction(v) * w for v, w in zip(column, weights, strict=True)))
            for column in each.T.tolist()
        ]
        largest = sum(float(row.abs().max()) * w for row, w in zip(each, weights, strict=True))
        assert total.tensors[name][0].tolist() == pytest.approx(exact, abs=tolerance * largest, rel=0)
    assert total.loss == pytest.approx(
        np.average(rows[:, 0].double(), weights=examples), abs=tolerance * 10 ** (power * decades)
    )


@pytest.mark.parametrize("growth", [1e-6, 0.1, 1, 10, 17, 33, 1e6])
def test_a_sum_at_an_earlier_rounds_scale_is_right_or_known_to_be_unusable(growth):
    fixed_point, rows = (
        FixedPoint({"delta": Field((100,), torch.float32)}),
        torch.ones(3, 100) * 1.33,
    )

    def at(scales, factor):
        updates = Updates(
            1, [0, 1, 2], torch.ones(3).long(), {"delta": rows * factor}, {"loss": torch.ones(3)}
        )
        return total_of(fixed_point, updates, scales)

    total = at(at(fixed_point.first_scales(), 1).scales, growth)
    assert total.usable == (0.1 <= growth <= 10)
    assert not total.usable or total.tensors["delta"][0, 0].item() == pytest.approx(3.99 * growth, rel=1e-6)


@given(st.lists(st.sets(st.integers(0, 7), min_size=3), min_size=2, max_size=5), st.integers(2, 3))
def test_no_mix_of_one_rounds_sums_covers_too_few_clients(attempts, least):
    history, sums = SumHistory(), []
    for present in attempts:
        safe = history.safe_part(1, present, least)
        assert set(safe) <= present and history.safe_part(1, safe, least) == safe
        history.record(1, safe)
        sums.append([client in safe for client in range(8)])
    sums = np.array(sums, float)
    rank = np.linalg.matrix_rank(sums)
    # A mix that is zero outside a set of clients exists just when the other columns have a lower rank.
    for few in itertools.combinations(range(8), least - 1):
        assert np.linalg.matrix_rank(np.delete(sums, few, axis=1)) == rank


def test_the_history_survives_a_kill_in_the_middle_of_a_line(tmp_path):
    history = SumHistory()
    history.use_folder(tmp_path)
    history.record(4, range(5))
    with (tmp_path / "secure_sums.jsonl").open("a") as file:
        file.write('\n{"round": 5, "cli')
    history.record(5, range(4))
    resumed = SumHistory()
    resumed.use_folder(tmp_path)
    assert resumed.safe_part(4, range(4), 2) == [0, 1, 2]
    assert resumed.safe_part(5, range(5), 2) == [0, 1, 2, 3]


@given(st.sets(st.integers(0, 19), min_size=11))
def test_survivors_are_refused_just_when_their_graph_falls_apart(survivors):
    graph, reached = Graph(20, 0.5, 2, neighbours=4), {min(survivors)}
    for _ in survivors:
        reached |= {other for place in reached for other in graph.holders(place)} & survivors
    assert (graph.objection(sorted(survivors)) is None) == (reached == survivors)
