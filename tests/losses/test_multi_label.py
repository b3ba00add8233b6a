import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import f1_score

from tests.losses.test_losses import make, normal
from tests.losses.test_metrics import SIZES, merged


@given(sizes=SIZES, width=st.integers(2, 5), seed=st.integers(0, 99))
def test_f1_is_the_mean_over_labels(sizes, width, seed):
    torch.manual_seed(seed)
    outputs = normal(sum(sizes), width)
    targets = (torch.rand_like(outputs) < torch.rand(width)).to(outputs.dtype)
    expected = f1_score(targets, outputs > 0, average="macro", zero_division=0)
    assert merged(make("logistic"), outputs, targets, sizes)["f1"] == pytest.approx(expected)
