import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as oracle

from fedopt.data.examples import Sample
from fedopt.losses import metrics
from tests.losses.test_losses import labels, make, normal

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # scikit-learn's, on absent classes
SIZES = st.lists(st.integers(1, 40), min_size=1, max_size=4)


def merged(loss, outputs, targets, sizes):
    clients = zip(outputs.split(sizes), targets.split(sizes), strict=True)
    client_sums = [loss.metric_sums(s, Sample(None, y), len(y)) for s, y in clients]
    for sums in client_sums:
        metrics.check(sums)
    return metrics.summarize(metrics.merge(client_sums))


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
    assert merged(loss, outputs, y, sizes) == pytest.approx(expected)


@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (1e-3, 0), (1e3, 0), (0.1, -6)])
def test_auc_stays_sharp_at_any_scale_in_bounded_space(scale, shift):
    torch.manual_seed(0)
    y = labels(2, 100_000)
    outputs = (normal(len(y)) + y) * scale + shift
    sums = make("logistic", 2).metric_sums(outputs, Sample(None, y), len(y))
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
    [{"hits": [1]}, {"loss": math.nan}, {"examples": -1}, {"ranks": [[1, 2]]}, {"other": 1}, {"classes": 1}],
)
def test_malformed_sums_are_refused(change):
    sums = {"examples": 1, "loss": 1, "weight": 1, **change}
    with pytest.raises(ValueError, match="its metric"):
        metrics.check({name: torch.tensor(value, dtype=torch.float64) for name, value in sums.items()})
