import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from fedopt.config.resolve import validate
from fedopt.core.errors import InputError, SettingsError
from fedopt.data.description import Description
from fedopt.data.examples import Batch
from fedopt.losses.base import Loss

CPU = torch.device("cpu")


def make(loss, classes=0, **description):
    names = tuple("abcde"[:classes])
    return validate(Loss, loss).bind(Description(classes=names, outputs=classes or 1, **description), CPU)


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64)


def labels(classes, *shape, ignored=0.0):
    return torch.randint(classes, shape).masked_fill(torch.rand(shape) < ignored, -100)


def signs(y, classes):
    return 2.0 * F.one_hot(y, classes) - 1


WEIGHTS = torch.tensor([0.5, 2, 0], dtype=torch.float64)
WEIGHTED = {"name": "cross-entropy", "class_weights": [0.5, 2, 0]}
# name: (loss, classes, one batch of n outputs and targets, an independent mean loss)
CASES = {
    "cross-entropy": ("cross-entropy", 3, lambda n: (normal(n, 3), labels(3, n)), F.cross_entropy),
    "ignored": ("cross-entropy", 3, lambda n: (normal(n, 3), labels(3, n, ignored=0.4)), F.cross_entropy),
    "sequence": (
        "cross-entropy",
        3,
        lambda n: (normal(n, 4, 3), labels(3, n, 4, ignored=0.3)),
        lambda s, y: F.cross_entropy(s.mT, y),
    ),
    "classes second": (
        "cross-entropy",
        3,
        lambda n: (normal(n, 3, 4, 2), labels(3, n, 4, 2, ignored=0.3)),
        F.cross_entropy,
    ),
    "soft": ("cross-entropy", 0, lambda n: (normal(n, 3), normal(n, 3).softmax(1)), F.cross_entropy),
    "class weights": (
        WEIGHTED,
        3,
        lambda n: (normal(n, 3), labels(3, n)),
        lambda s, y: F.cross_entropy(s, y, WEIGHTS, reduction="none").mean(),
    ),
    "logistic": (
        "logistic",
        2,
        lambda n: (30 * normal(n, 1), labels(2, n)),
        lambda s, y: F.binary_cross_entropy_with_logits(s[:, 0], y.double()),
    ),
    "several labels": (
        {"name": "logistic", "class_weights": [1, 3]},
        0,
        lambda n: (normal(n, 4), labels(2, n, 4).double()),
        lambda s, y: F.binary_cross_entropy_with_logits(s, y, pos_weight=torch.tensor(3.0)),
    ),
    "hinge": (
        "hinge",
        2,
        lambda n: (normal(n), 2 * labels(2, n) - 1),
        lambda s, y: F.margin_ranking_loss(s, torch.zeros_like(s), y, margin=1),
    ),
    "one against the rest": (
        {"name": "hinge", "squared": True},
        3,
        lambda n: (normal(n, 3), labels(3, n)),
        lambda s, y: (1 - s * signs(y, 3)).clamp(min=0).square().sum() / len(y),
    ),
    "squared": ("squared", 0, lambda n: (normal(n, 1), normal(n)), lambda s, y: F.mse_loss(s[:, 0], y)),
    "several outputs": ("squared", 0, lambda n: (normal(n, 2), normal(n, 2)), F.mse_loss),
    "one-hot": (
        "squared",
        3,
        lambda n: (normal(n, 3), labels(3, n)),
        lambda s, y: F.mse_loss(s, F.one_hot(y, 3).double()),
    ),
    "huber": (
        {"name": "huber", "delta": 0.5},
        0,
        lambda n: (normal(n, 2), normal(n, 2)),
        lambda s, y: F.huber_loss(s, y, delta=0.5),
    ),
}


def value_and_gradient(function, outputs, *rest):
    outputs = outputs.clone().requires_grad_()
    value = function(outputs, *rest)
    return value.detach().nan_to_num(), torch.autograd.grad(value, outputs)[0]  # torch: NaN without labels


@pytest.mark.parametrize("case", CASES)
@given(sizes=st.lists(st.integers(1, 5), min_size=1, max_size=3), seed=st.integers(0, 99))
def test_a_batch_and_a_padded_stack_match_torch(case, sizes, seed):
    settings, classes, draw, oracle = CASES[case]
    torch.manual_seed(seed)
    loss, width, batches = make(settings, classes), max(sizes), [draw(size) for size in sizes]
    padded = [[part[np.arange(width) * (np.arange(width) < len(part))] for part in b] for b in batches]
    outputs, targets = map(torch.stack, zip(*padded, strict=True))
    weights = torch.from_numpy(np.array([(np.arange(width) < size) * width / size for size in sizes]))
    batch = Batch(
        slice(len(sizes)), None, targets, weights if min(sizes) < width else None, np.array(sizes), None
    )
    values, gradients = loss.stacked(outputs, batch)
    for row, size in enumerate(sizes):
        expected = value_and_gradient(oracle, *batches[row])
        torch.testing.assert_close(value_and_gradient(loss.mean, *batches[row]), expected, atol=1e-12, rtol=0)
        torch.testing.assert_close((values[row], gradients[row, :size]), expected, atol=1e-12, rtol=0)
        assert not gradients[row, size:].any()


@pytest.mark.parametrize(
    "case", [case for case in CASES if case not in ("ignored", "sequence", "classes second")]
)
def test_a_sample_weight_counts_like_repeating_the_example(case):
    settings, classes, draw, _ = CASES[case]
    loss, (outputs, targets), repeats = make(settings, classes), draw(4), torch.tensor([0, 1, 2, 5])
    expected = loss.mean(outputs.repeat_interleave(repeats, 0), targets.repeat_interleave(repeats, 0))
    weights = repeats.double() / 2
    torch.testing.assert_close(loss.mean(outputs, targets, weights), expected)
    batch = Batch(slice(1), None, targets[None], weights[None], np.array([4]), None)
    torch.testing.assert_close(loss.stacked(outputs[None], batch)[0][0], expected)


@pytest.mark.parametrize("name", ["cross-entropy", "hinge"])
@pytest.mark.parametrize("label", [3, -1])
def test_a_label_outside_the_classes_fails(name, label):
    loss, outputs, targets = make(name), normal(2, 3), torch.tensor([0, label])
    with pytest.raises((IndexError, RuntimeError)):
        loss.mean(outputs, targets)
    with pytest.raises((IndexError, RuntimeError)):
        loss.stacked(outputs[None], Batch(slice(1), None, targets[None], None, np.array([2]), None))


def test_too_few_outputs_are_refused_whatever_the_batch_holds():
    with pytest.raises(InputError, match="5 classes, and the model gives 3"):
        make("cross-entropy", 5).mean(normal(2, 3), torch.tensor([0, 1]))
    with pytest.raises(InputError, match="loss=logistic"):
        make("cross-entropy", 2).mean(normal(2, 1), torch.tensor([0, 0]))
    with pytest.raises(InputError, match="3 classes"):
        make("hinge", 3).mean(normal(2, 1), torch.tensor([0, 1]))


def test_regression_does_not_broadcast():
    with pytest.raises(ValueError, match="do not fit"):
        make("squared").mean(normal(4, 3), normal(4))


def test_class_weights_by_name_and_by_count():
    outputs, targets = normal(3, 3), torch.arange(3)

    def value(weights):
        loss = {"class_weights": weights}  # cross-entropy, unless another is named
        return make(loss, 3, encoding={"label": {"counts": [10, 20, 30]}}).mean(outputs, targets)

    assert value({"b": 4}) == value([1, 4, 1])
    torch.testing.assert_close(value("balanced"), value([2, 1, 2 / 3]))
    with pytest.raises(SettingsError, match=r"no class 'bb'\. Did you mean 'b'"):
        value({"bb": 1})
    with pytest.raises(SettingsError, match="3 classes, not 2"):
        value([1, 2])


def test_only_torchs_unchanged_losses_become_built_in_ones():
    def name(function):
        return validate(Loss, function).name

    assert (name(F.cross_entropy), name(nn.MSELoss()), name(nn.BCEWithLogitsLoss())) == (
        "cross-entropy",
        "squared",
        "logistic",
    )
    changed = [
        nn.CrossEntropyLoss(label_smoothing=0.1),
        nn.CrossEntropyLoss(torch.ones(3)),
        nn.MSELoss(reduction="sum"),
        nn.HuberLoss(delta=2),
    ]
    assert set(map(name, changed)) == {"python"}


def test_scores_become_labels_and_probabilities():
    scores = torch.tensor([[-2.0], [3.0]])
    assert make("logistic", 2).predictions(scores).tolist() == [0, 1]
    torch.testing.assert_close(make("logistic", 2).probabilities(scores)[:, 1:], scores.sigmoid())
    torch.testing.assert_close(make("logistic", 3).probabilities(normal(2, 3)).sum(1), torch.ones(2).double())
    assert make("hinge", 2).probabilities(scores) is None
    assert make("cross-entropy", 2).predictions(torch.tensor([[1.0, 0], [0, 1]])).tolist() == [0, 1]
