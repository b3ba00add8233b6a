"""The `metrics` setting, users' functions and torchmetrics."""

import pickle

import pytest
import torch
import torchmetrics
from pydantic import ValidationError
from torchmetrics import classification, regression, segmentation

from fedopt.core.errors import SettingsError
from fedopt.data.examples import Sample
from fedopt.metrics.custom import with_local_code
from fedopt.metrics.metric_set import MetricSet
from tests.losses.test_losses import labels, make, normal
from tests.metrics.support import metric_set, pooled, read

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def margin(outputs, targets):
    return outputs.gather(1, targets[:, None])[:, 0] - outputs.mean(1)


@pytest.mark.parametrize(
    ("given", "names"),
    [
        (None, []),
        ("dice", ["dice"]),
        ("dice,top-5", ["dice", "top_5"]),
        (["Macro_F1", "top3", "my.py:f", margin], ["macro_f1", "top_3", "f", "margin"]),
        ({"gap": margin, "best-five": "top-5", "g": "my.py:f"}, ["gap", "best_five", "g"]),
        (["iou", {"gap": margin}, {"name": "top-k", "k": 2}], ["iou", "gap", "top_2"]),
        ({"name": "dice", "background": False}, ["dice"]),
        ([classification.BinaryAUROC()], ["binary_auroc"]),
    ],
)
def test_every_way_to_write_the_setting_survives_being_stored(given, names):
    metrics = read(given)
    assert [metric.logged_as for metric in metrics] == names
    assert [metric.logged_as for metric in read([metric.dump() for metric in metrics])] == names


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (["dise"], "Did you mean 'dice'"),
        (["dice", "dice"], "two are logged as 'dice'"),
        ({"accuracy": margin}, "fedopt logs 'accuracy' itself"),
        ({"a/b": margin}, "pattern"),
        (["top-0"], "greater than 0"),
        ([3], "expected a name"),
    ],
)
def test_a_wrong_setting_is_refused(given, message):
    with pytest.raises(ValidationError, match=message):
        read(given)


def test_which_way_is_better():
    wer = torchmetrics.text.WordErrorRate()
    metrics = read(
        {"gap": margin, "wer": wer, "ppl": "perplexity", "cost": {"name": margin, "better": "lower"}}
    )
    lower_is_better = MetricSet(make("squared"), metrics).lower_is_better
    lower = [
        "test_loss",
        "local_test_wer",
        "validation_ppl",
        "cost",
        "cost_worst",
        "gap_spread",
        "calibration-error",
    ]
    assert all(lower_is_better(name) for name in lower)
    assert not any(lower_is_better(name) for name in ("validation_gap", "dice[no loss]", "top_5_worst"))


def test_a_function_is_averaged_over_the_pooled_examples_less_those_that_it_leaves_out():
    torch.manual_seed(0)
    outputs, y = normal(20, 3), labels(3, 20)
    named = {"gap": margin, "first": lambda s, y: margin(s, y).where(y == 0, torch.nan).numpy()}
    figures = pooled(make("cross-entropy", 3), named, outputs, y, [1, 4, 15])
    assert figures["gap"] == pytest.approx(float(margin(outputs, y).mean()))
    assert figures["first"] == pytest.approx(float(margin(outputs, y)[y == 0].mean()))


def test_a_function_that_gives_a_batchs_mean_is_refused():
    metrics = metric_set(make("cross-entropy", 3), {"gap": lambda s, y: margin(s, y).mean()})
    with pytest.raises(SettingsError, match="gap must give a value for each example, and gave one number"):
        metrics.sums(normal(4, 3), Sample(None, labels(3, 4)), 4)


def classes(count):
    outputs = normal(40, count)
    return make("cross-entropy", count), outputs, labels(count, 40), outputs.softmax(1)


def binary():
    outputs = normal(40, 1)
    outputs[:3] = outputs[:3].sigmoid()  # logits that torchmetrics would take for probabilities
    return make("logistic", 2), outputs, labels(2, 40), outputs[:, 0].sigmoid()


def several():
    outputs = normal(40, 3)
    return make("logistic"), outputs, labels(2, 40, 3), outputs.sigmoid()


def numbers():
    outputs = normal(40, 1)
    return make("squared"), outputs, normal(40), outputs[:, 0]


def pictures():
    outputs = normal(40, 3, 4, 5)
    return make("cross-entropy", 3), outputs, labels(3, 40, 4, 5), outputs.argmax(1)


@pytest.mark.parametrize(
    ("metric", "data"),
    [
        (classification.MulticlassCohenKappa(4), lambda: classes(4)),
        (classification.MulticlassAUROC(4), lambda: classes(4)),
        (classification.BinaryAUROC(), binary),
        (classification.BinaryAUROC(thresholds=50), binary),
        (classification.BinarySpecificity(), binary),
        (classification.MultilabelRecall(3), several),
        (regression.R2Score(), numbers),
        (regression.PearsonCorrCoef(), numbers),
        (regression.SpearmanCorrCoef(), numbers),
        (segmentation.DiceScore(3, input_format="index"), pictures),
    ],
    ids=lambda own: getattr(own, "__name__", type(own).__name__),
)
def test_a_torchmetrics_metric_gives_its_own_figure_on_the_pooled_examples(metric, data):
    torch.manual_seed(0)
    loss, outputs, y, predictions = data()
    expected = float(metric.clone()(predictions, y))
    assert pooled(loss, {"own": metric}, outputs, y, [3, 12, 25])["own"] == pytest.approx(expected, abs=1e-6)
    assert not metric.update_called


def test_a_torchmetrics_figure_for_each_class_in_another_process():
    loss, outputs, y, p = classes(3)
    recall = classification.MulticlassRecall(3, average=None)
    metrics = metric_set(loss, {"recall": recall})
    metrics.check_sites()
    metrics = pickle.loads(pickle.dumps(metrics))
    figures = metrics.summarize(metrics.sums(outputs, Sample(None, y), 40))
    assert [figures[f"recall[{name}]"] for name in "abc"] == pytest.approx(recall(p, y).tolist())


def test_a_site_refuses_a_torchmetrics_metric_that_keeps_examples():
    metrics = metric_set(make("logistic", 2), [classification.BinaryAUROC()])
    with pytest.raises(SettingsError, match=r"keeps values of single examples \(preds, target\)"):
        metrics.check_sites()


def test_a_site_runs_only_its_own_copy_of_a_function():
    sent = [
        {"name": "dice"},
        {"name": "python", "key": "gap"},
        {"name": "file", "key": "f", "function": "x.py:f"},
    ]
    own = read(with_local_code(sent, ["gap=a.py:margin", "b.py:f"]))
    assert [getattr(metric, "function", None) for metric in own] == [None, "a.py:margin", "b.py:f"]
    with pytest.raises(SettingsError, match=r"--metric f=FILE\.py:FUNCTION"):
        with_local_code(sent, ["gap=a.py:margin"])
