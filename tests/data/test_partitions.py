import time

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fedopt
from fedopt.core.validation import validate
from fedopt.data.federation import federate
from fedopt.data.holdings import holdings
from fedopt.data.holdout import split_local_test
from fedopt.data.partition import Partition
from fedopt.data.sources.digits import Digits
from tests.data.helpers import everything, load, numbered_corpus
from tests.support import fedopt_command

BALANCED = numbered_corpus(np.arange(60_000) % 10)


def deal(corpus=BALANCED, seed=0, **settings):
    return federate(Digits(), validate(Partition, settings), seed, corpus)


def counts(population, labels=BALANCED.labels):
    table = np.zeros((len(population), labels.max() + 1), int)
    np.add.at(table, (population.owners(), labels[population.order]), 1)
    return table


@given(
    settings=st.sampled_from(
        [
            {"name": "iid"},
            {"name": "shards", "per_client": 3},
            {"name": "classes", "per_client": 4},
            {"name": "quantity", "alpha": 0.01, "min_size": 3},
            {"name": "dirichlet", "alpha": 1e-4},
            {"name": "dirichlet", "alpha": 0.2, "min_size": 9, "balance": True},
        ]
    ),
    clients=st.integers(1, 30),
    local_test=st.sampled_from([0, 0.3]),
    seed=st.integers(0, 99),
)
def test_every_example_has_one_holder(settings, clients, local_test, seed):
    corpus = numbered_corpus(np.random.default_rng(seed).choice([0, 1, 2, 5], 500, p=[0.4, 0.3, 0.15, 0.15]))
    dealt, again = (deal(corpus, seed, clients=clients, local_test=local_test, **settings) for _ in range(2))
    parts = [dealt.train, *([dealt.local_test] if local_test else [])]
    assert sorted(np.concatenate([part.order for part in parts])) == list(range(500))
    assert len(dealt.train) == clients and np.diff(dealt.train.offsets).min() >= 1
    assert sum(np.diff(part.offsets) for part in parts).min() >= settings.get("min_size", 1)
    assert np.array_equal(dealt.train.order, again.train.order)


def test_a_minimum_size_is_met_at_once_and_keeps_the_skew():
    started = time.process_time()
    table = counts(deal(name="dirichlet", clients=1000, alpha=0.1, min_size=40).train)
    assert time.process_time() - started < 1
    assert table.sum(1).min() >= 40
    assert (table.max(1) / table.sum(1)).mean() > 0.6
    with pytest.raises(fedopt.SettingsError, match=r"partition\.min_size.*61,000.*60,000"):
        deal(name="dirichlet", clients=1000, alpha=0.1, min_size=61)


@pytest.mark.parametrize("alpha", [0.1, 1, 100])
def test_shares_of_a_class_have_the_variance_of_a_dirichlet(alpha):
    tables = [counts(deal(seed=seed, name="dirichlet", clients=20, alpha=alpha).train) for seed in range(8)]
    assert np.var(np.array(tables) / 6000) == pytest.approx(0.05 * 0.95 / (20 * alpha + 1), rel=0.2)


def test_a_large_alpha_is_near_uniform():
    table = counts(deal(name="dirichlet", clients=100, alpha=100).train)
    assert np.abs(table / table.sum(1, keepdims=True) - 0.1).max() < 0.05


def test_a_client_with_its_even_share_gets_no_further_class():
    table = counts(deal(name="dirichlet", alpha=0.3, balance=True).train)
    before = np.cumsum(table, 1) - table
    assert (before >= 6000).any() and not table[before >= 6000].any()


def test_shards_and_classes():
    table = counts(deal(name="shards", clients=100).train)
    assert set(table.sum(1)) == {600} and set(table.ravel()) <= {0, 300, 600}
    for clients, each in ((4, 3), (50, 3), (7, 10), (10, 1)):
        table = counts(deal(name="classes", clients=clients, per_client=each).train)
        assert set((table > 0).sum(1)) == {each}
        assert all(np.ptp(column[column > 0]) <= 1 for column in table.T)


def test_quantity_skews_sizes_and_not_labels():
    table = counts(deal(name="quantity", clients=20, min_size=500).train)
    assert table.sum(1).max() > 5 * table.sum(1).min()
    assert np.abs(table / table.sum(1, keepdims=True) - 0.1).max() < 0.06


def test_local_tests_follow_each_clients_labels():
    dealt = deal(name="dirichlet", clients=100, alpha=0.2, local_test=0.25)
    train, test = counts(dealt.train), counts(dealt.local_test)
    assert np.abs(test - 0.25 * (train + test)).max() < 1.5


def test_a_client_alone_makes_the_same_local_split():
    whole = deal(name="dirichlet").train
    together = split_local_test(whole, 0.2, BALANCED.labels, 3)
    alone = split_local_test(whole.only(4), 0.2, BALANCED.labels, 3)
    assert all(np.array_equal(a.share(4), b.share(4)) for a, b in zip(together, alone, strict=True))


def test_noise_grows_with_the_client_and_stays_fixed():
    clean, noisy = load(), load(partition={"name": "noise", "clients": 4, "sigma": 2})
    placed = noisy.to(torch.device("cpu"), torch.float64)
    for client in range(4):
        share = noisy.train.share(client)
        seen = everything(placed.train.examples, share).inputs
        assert (seen - everything(clean.train.examples, share).inputs).std() == pytest.approx(
            (client + 1) / 2, rel=0.03
        )
        assert torch.equal(seen[:3], everything(placed.train.examples, share[:3], seed=7).inputs)
    assert torch.equal(everything(noisy.test).inputs, everything(clean.test).inputs)


def test_validation_and_subsets_leave_no_example_in_two_places():
    dealt = federate(Digits(validation=0.1, train_examples=1000), None, 0, BALANCED)
    train, held = everything(dealt.train.examples), everything(dealt.validation)
    assert (len(train.inputs), len(held.inputs)) == (900, 100)
    assert len(set(torch.cat([train.inputs, held.inputs]).tolist())) == 1000
    assert np.array_equal(dealt.labels, train.inputs % 10) and torch.equal(held.targets, held.inputs % 10)
    assert len(load(data={"test_examples": 50}).test) == 50


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"partition": {"clients": 5000}}, r"partition\.clients.*1,437"),
        ({"partition": {"name": "classes", "clients": 3}}, "from 4 to 10, not 2"),
        ({"partition": {"name": "classes", "per_client": 11}}, "from 1 to 10"),
        ({"partition": "natural"}, "no clients of its own"),
        ({"partition": {"clients": 1437, "local_test": 0.2}}, "too small"),
        ({"data": {"validation": 1e-6}}, r"data\.validation"),
        ({"data": (np.ones((20, 2)), np.ones(20)), "partition": "shards"}, "needs one class label"),
    ],
)
def test_impossible_splits_are_refused(settings, message):
    with pytest.raises(fedopt.SettingsError, match=message):
        load(**settings)


def test_holdings_are_exact_and_bounded():
    dealt = deal(name="dirichlet", clients=30)
    assert holdings(dealt)["counts"] == counts(dealt.train).tolist()
    held = holdings(deal(numbered_corpus(np.arange(30_000) % 500), clients=3000))
    assert np.shape(held["counts"]) == (200, 100) and set(np.sum(held["counts"], 1)) == {10}


def test_the_command_prints_a_table_and_draws_a_picture(tmp_path):
    done = fedopt_command("partition", "partition=classes", "partition.clients=5", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    rows = [line.split() for line in done.stdout.splitlines()[4:]]
    assert sum(int(row[1]) for row in rows) == 1437 and all(row.count(".") == 8 for row in rows)
    assert (tmp_path / "partition.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["iid", "dirichlet", "shards", "classes", "quantity"])
def test_a_million_clients(name):
    corpus = numbered_corpus(np.arange(3_000_000) % 10)
    started = time.process_time()
    assert np.diff(deal(corpus, name=name, clients=1_000_000).train.offsets).min() >= 1
    print(name, elapsed := time.process_time() - started)
    assert elapsed < 3
