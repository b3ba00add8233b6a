import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as oracle

from fedopt.data.examples import Sample
from tests.losses.test_losses import labels, make, normal
from tests.metrics.support import SIZES, metric_set, pooled

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # scikit-learn's, on absent classes


def merged(loss, outputs, targets, sizes):
    return pooled(loss, (), outputs, targets, sizes)


@pytest.mark.parametrize(
    ("name", "classes", "width"), [("cross-entropy", 5, 5), ("cross-entropy", 2, 2), ("hinge", 2, 1)]
)
@given(sizes=SIZES, seed=st.integers(0, 99))
def test_merged_clients_give_scikit_learns_pooled_figures(name, classes, width, sizes, seed):
    torch.manual_seed(seed)
    outputs, y = (8 * normal(sum(sizes), width)).round(), labels(classes, sum(sizes))  # rounded, for ties
    loss = make(name, classes)
    guesses = outputs.argmax(1) if width > 1 else (outputs[:, 0] > 0).long()
    expected = {
        "loss": float(loss.mean(outputs, y)),
        "accuracy": oracle.accuracy_score(y, guesses),
        "balanced_accuracy": oracle.balanced_accuracy_score(y, guesses),
        "f1": oracle.f1_score(y, guesses, average="binary" if classes == 2 else "macro"),
    }
    if classes == 2 and len(y.unique()) == 2:
        expected["auc"] = oracle.roc_auc_score(y, outputs[:, -1] - (width - 1) * outputs[:, 0])
    if classes == 2 and y.any() and min(y.sum(), (1 - y).sum()) < 0.1 * len(y):
        margins = outputs[:, -1] - (width - 1) * outputs[:, 0]
        expected["average_precision"] = oracle.average_precision_score(y, margins)
    assert merged(loss, outputs, y, sizes) == pytest.approx(expected)


@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (1e-3, 0), (1e3, 0), (0.1, -6)])
def test_auc_stays_sharp_at_any_scale_in_bounded_space(scale, shift):
    torch.manual_seed(0)
    y = labels(2, 100_000)
    outputs = (normal(len(y)) + y) * scale + shift
    metrics = metric_set(make("logistic", 2))
    sums = metrics.sums(outputs, Sample(None, y), len(y))
    assert metrics.summarize(sums)["auc"] == pytest.approx(oracle.roc_auc_score(y, outputs), abs=1e-4)
    assert len(sums["ranks"]) < 20_000


def test_ten_of_ten_and_half_of_ninety_are_55_percent():
    y = torch.tensor([1] * 55 + [0] * 45)
    assert merged(make("logistic", 2), torch.ones(100), y, [10, 90])["accuracy"] == 0.55


def test_positions_without_a_label_count_for_nothing_however_the_batches_fall():
    torch.manual_seed(0)
    outputs, y = normal(9, 4, 3), labels(3, 9, 4, ignored=0.5)
    y[0] = -100
    known, loss = y >= 0, make("cross-entropy", 3)
    assert merged(loss, outputs, y, [1, 2, 6]) == pytest.approx(
        merged(loss, outputs[known], y[known], [int(known.sum())])
    )


def test_rmse_is_pooled_and_in_the_labels_own_unit():
    outputs, y = normal(30, 1), normal(30)
    figures = merged(make("huber", encoding={"label": {"std": 7.0}}), outputs, y, [1, 29])
    assert figures.keys() == {"loss", "rmse"}
    assert figures["rmse"] == pytest.approx(oracle.root_mean_squared_error(7 * y, 7 * outputs))


@pytest.mark.parametrize(
    "change",
    [
        {"hits": [1]},
        {"loss": math.nan},
        {"examples": -1},
        {"ranks": [[1, 2]]},
        {"other": 1},
        {"classes": 1},
        {"classes": [[1, 1, 1]] * 1001},
        {"ranks": [[1e9, 0, 1, 1]]},
    ],
)
def test_malformed_sums_are_refused(change):
    sums = {"examples": 1, "loss": 1, "weight": 1, **change}
    with pytest.raises(ValueError, match="its metric"):
        metric_set(make("squared")).check(
            {name: torch.tensor(value, dtype=torch.float64) for name, value in sums.items()}
        )


@given(sizes=SIZES, width=st.integers(2, 5), seed=st.integers(0, 99))
def test_f1_of_several_labels_an_example_is_the_mean_over_labels(sizes, width, seed):
    torch.manual_seed(seed)
    outputs = normal(sum(sizes), width)
    targets = (torch.rand_like(outputs) < torch.rand(width)).to(outputs.dtype)
    expected = oracle.f1_score(targets, outputs > 0, average="macro", zero_division=0)
    assert merged(make("logistic"), outputs, targets, sizes)["f1"] == pytest.approx(expected)
