"""What a site may tell of its test examples."""

from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import f1_score, roc_auc_score

from fedopt.data.examples import Sample
from fedopt.losses import metrics
from tests.losses.test_losses import labels, make, normal


def told(outputs, targets, loss, min_count=3):
    sums = loss.metric_sums(outputs, Sample(None, targets), len(targets))
    return sums, metrics.without_small_counts(sums, SimpleNamespace(min_count=min_count))


@given(st.integers(1, 40), st.integers(3, 6), st.sampled_from([2, 4]), st.integers(0, 99))
def test_no_count_is_below_min_count_and_totals_stay_exact(rows, min_count, classes, seed):
    torch.manual_seed(seed)
    exact, sums = told(
        normal(rows, classes), labels(classes, rows), make("cross-entropy", classes), min_count
    )
    if rows < min_count:
        assert not sums
        return
    metrics.check(sums)
    right, present, guessed = sums["classes"].T
    counts = torch.cat(
        [right, present - right, guessed - right, sums.get("ranks", torch.zeros(0, 3))[:, 1:].flatten()]
    )
    assert ((counts == 0) | (counts >= min_count)).all()
    assert (sums["classes"] - exact["classes"]).abs().max() <= min_count
    assert all(metrics.summarize(sums)[key] == metrics.summarize(exact)[key] for key in ("loss", "accuracy"))


@pytest.mark.parametrize("seed", range(5))
def test_four_sites_of_fifty_rows_still_give_the_pooled_figures(seed):
    torch.manual_seed(seed)
    y = labels(2, 200)
    outputs, loss = normal(200) + 1.5 * y - 0.75, make("logistic", 2)
    sites = [told(s, own, loss)[1] for s, own in zip(outputs.split(50), y.split(50), strict=True)]
    figures = metrics.summarize(metrics.merge(sites))
    assert figures["auc"] == pytest.approx(roc_auc_score(y, outputs), abs=0.01)
    assert figures["f1"] == pytest.approx(f1_score(y, outputs > 0), abs=0.02)
