import csv
import json

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn import metrics as oracle
from sklearn.calibration import calibration_curve
from torch.nn import functional as F

from fedopt.data.examples import Sample
from fedopt.metrics import intervals
from fedopt.metrics.assessment import assess, for_evaluation
from fedopt.metrics.metric_set import MetricSet
from fedopt.metrics.standard import of_classes
from fedopt.metrics.sums import merge
from fedopt.report.evaluation import write_evaluation
from tests.losses.test_losses import labels, make, normal
from tests.metrics.support import each_client, read


def assessed(loss, named, outputs, targets, sizes):
    metrics = MetricSet(loss, for_evaluation(read(named)))
    sums = each_client(metrics, outputs, targets, sizes)
    for own in sums:
        metrics.check(own)
    sites = {f"<b>{number}": assess(metrics, own) for number, own in enumerate(sums)}
    return json.loads(json.dumps({**assess(metrics, merge(sums)), "sites": sites}, allow_nan=False))


def test_tables_and_intervals_are_those_of_the_pooled_examples(tmp_path):
    torch.manual_seed(0)
    y = labels(2, 200)
    outputs = normal(200) + 2 * y - 1
    result = assessed(make("logistic", 2), ["average-precision", "iou"], outputs, y, [1, 49, 150])
    assert result["confusion"]["counts"] == oracle.confusion_matrix(y, outputs > 0).tolist()
    observed, predicted = calibration_curve(y, outputs.sigmoid(), n_bins=15)
    assert result["calibration"]["observed"] == pytest.approx(observed)
    assert result["calibration"]["predicted"] == pytest.approx(predicted)
    wilson = stats.binomtest(int(((outputs > 0) == y).sum()), 200).proportion_ci(method="wilson")
    assert result["intervals"]["accuracy"] == pytest.approx(list(wilson))
    losses = F.binary_cross_entropy_with_logits(outputs, y.double(), reduction="none")
    assert result["intervals"]["loss"] == pytest.approx(stats.ttest_1samp(losses, 0).confidence_interval())
    assert result["intervals"].keys() == result["support"].keys() - {"calibration_error"}
    assert all(low < result[name] < high for name, (low, high) in result["intervals"].items())

    page = write_evaluation(result | {"missing": {"north": "too few rows"}}, tmp_path, "m", "d").read_text()
    assert page.count("<img ") == 3 and "<b>" not in page and "north gave no figures: too few rows" in page
    rows = list(csv.DictReader((tmp_path / "figures.csv").read_text("utf-8-sig").splitlines()))
    (auc,) = (row for row in rows if (row["site"], row["metric"]) == ("All sites", "auc"))
    assert [float(auc[key]) for key in ("low", "high")] == pytest.approx(result["intervals"]["auc"])


def test_pixels_are_not_taken_for_independent_examples():
    torch.manual_seed(0)
    named = {"dice": "dice", "each": {"name": "dice", "per_example": True}, "ap": "average-precision"}
    result = assessed(make("logistic"), named, normal(9, 1, 4, 4), labels(2, 9, 1, 4, 4).double(), [4, 5])
    assert result["intervals"].keys() == {"loss", "each"}
    assert (result["support"]["dice"], result["support"]["each"]) == (9 * 16, 9)


def test_numbers_have_intervals_and_no_tables():
    metrics = MetricSet(make("squared"), for_evaluation(read("mae")))
    result = assess(metrics, metrics.sums(normal(30, 1), Sample(None, normal(30)), 30))
    assert result.keys() == {"loss", "rmse", "mae", "examples", "support", "intervals"}
    assert np.square(result["intervals"]["rmse"]) == pytest.approx(result["intervals"]["loss"])


@pytest.mark.parametrize(("negatives", "positives", "gap"), [(15, 15, 1.0), (60, 8, 2.5)])
def test_intervals_of_auc_and_f1_cover_the_truth_in_small_samples(negatives, positives, gap):
    random, covered = np.random.default_rng(0), []
    recall, share = stats.norm.cdf(gap / 2), positives / (negatives + positives)
    auc, f1 = stats.norm.cdf(gap / 2**0.5), 2 * recall * share / (2 * recall * share + 1 - recall)
    for _ in range(100):
        low, high = random.normal(0, 1, (negatives, 1)), random.normal(gap, 1, positives)
        of_auc = intervals.of_auc((high > low).mean(), negatives, positives)
        confusion = np.array([np.bincount(own.ravel() > gap / 2, minlength=2) for own in (low, high)])
        drawn = of_classes(intervals.plausible_counts(confusion))["f1"]
        of_f1 = intervals.of_draws(drawn, np.median(drawn))
        covered.append(
            [of_auc[0] <= auc <= of_auc[1], of_f1[0] <= f1 <= of_f1[1], of_auc[1] - of_auc[0] < 0.4]
        )
    assert (np.mean(covered, 0) >= 0.92).all()
