"""The sum of clipped gradients, against plain autograd on one example or person after another."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from fedopt.backends.clipping.clipper import Clipper
from fedopt.backends.problem import Problem
from fedopt.core.layout import Layout
from fedopt.data.description import Description
from fedopt.data.examples import Sample, TensorExamples
from fedopt.losses.classification import CrossEntropy
from tests.stacking import zoo
from tests.support import random_clients

CPU = torch.device("cpu")
CHANGE_THEMSELVES = {"own buffers", "constrains its weights"}
MODELS = {name: each for name, each in (zoo.STACKED | zoo.PLAIN).items() if name not in CHANGE_THEMSELVES}
MODELS["wide convolution"] = (  # few positions, so that its gradients stay factored
    lambda: nn.Sequential(nn.Conv2d(2, 24, 3, 2, 1, 2), nn.Conv2d(24, 30, 2), nn.Flatten(), nn.Linear(60, 3)),
    (2, 5, 7),
)


def one_by_one(model, x, y, rows, clip):
    total = 0
    for index in rows:
        model.zero_grad()
        F.cross_entropy(model(x[index]), y[index]).backward()
        trained = [p for p in model.parameters() if p.requires_grad]
        gradient = torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in trained])
        total = total + gradient * min(1, clip / gradient.norm())
    return total


def clipped_sum(model, x, y, rows, clip, traceable=True, draws=False, seed=0):
    description = Description()
    problem = Problem(description, model, Layout(model), CrossEntropy().bind(description, CPU), CPU)
    clipper, weights = (
        Clipper(problem, TensorExamples(Sample(x, y)), traceable, draws),
        problem.layout.read(model, CPU),
    )
    clipper.add(total := torch.zeros_like(weights.parameters), weights, rows, clip, seed)
    return total, clipper.backend.name


@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize("each", [1, 3], ids=["examples", "people"])
@pytest.mark.parametrize("name", MODELS)
def test_any_module_gives_the_plain_loops_sum(name, each):
    make, shape = MODELS[name]
    torch.manual_seed(0)
    model, ((x, y),), rows = (
        make().double(),
        random_clients([6 * each], shape),
        np.arange(6 * each).reshape(6, each),
    )
    for layer in model.modules():
        layer.training &= not getattr(layer, "track_running_stats", False)
    total, backend = clipped_sum(model, x, y, rows, 1.5, name not in zoo.PLAIN)
    torch.testing.assert_close(total, one_by_one(copy.deepcopy(model), x, y, rows, 1.5), atol=1e-10, rtol=0)
    assert (backend == "stacked") == (name not in zoo.PLAIN)


@pytest.mark.parametrize("name", ["mlp", "convnet", "embedding", "tied", "bool buffer", "group norm"])
def test_torch_func_takes_a_module_without_a_stacked_form(name):
    make, shape = MODELS[name]
    model, ((x, y),), rows = make().double(), random_clients([5], shape), np.arange(5)[:, None]
    total, backend = clipped_sum(model, x, y, rows, 0.5, traceable=False)
    torch.testing.assert_close(total, one_by_one(model, x, y, rows, 0.5), atol=1e-10, rtol=0)
    assert backend == "torch.func"


@given(count=st.integers(1, 1200), clip=st.floats(0.01, 10))
def test_passes_and_their_padding_change_nothing(count, clip):
    torch.manual_seed(0)
    model, ((x, y),) = nn.Linear(6, 3).double(), random_clients([count])
    errors = model(x).softmax(1) - F.one_hot(y, 3)
    gradients = torch.cat([(errors[:, :, None] * x[:, None]).flatten(1), errors], 1).detach()
    expected = (clip / gradients.norm(dim=1)).clamp(max=1) @ gradients
    torch.testing.assert_close(clipped_sum(model, x, y, np.arange(count)[:, None], clip)[0], expected)


@pytest.mark.parametrize("name", ["mlp", "convnet", "transformer", "wide convolution"])
def test_in_float32_no_example_passes_the_bound_however_wild_it_is(name):
    make, shape = MODELS[name]
    model, ((x, y),) = make(), random_clients([40], shape, dtype=torch.float32)
    x *= torch.logspace(-20, 20, 40).view(-1, *[1] * len(shape))
    norms = [clipped_sum(model, x, y, np.array([[row]]), 0.01)[0].double().norm() for row in range(0, 40, 4)]
    assert 0.00999 < max(norms) <= 0.01


def test_positions_whose_gradients_cancel_do_not_hide_a_norm():
    class Difference(nn.Linear):
        def forward(self, x):
            both = super().forward(x)
            return (both[:, 0] - both[:, 1])[:, :3]

    rng = torch.Generator().manual_seed(0)
    x = 1e4 * torch.randn(8, 1, 40, generator=rng) + torch.randn(8, 2, 40, generator=rng)
    for row in range(8):
        total, _ = clipped_sum(Difference(40, 40), x, torch.zeros(8).long(), np.array([[row]]), 0.01)
        assert total.norm() <= 0.01001


def test_a_module_cannot_carry_one_example_over_to_the_next():
    class Remembering(nn.Linear):
        first = None

        def forward(self, x):
            self.first = x if self.first is None else self.first
            return super().forward(x + self.first)

    model, ((x, y),), rows = Remembering(6, 3).double(), random_clients([5]), np.arange(5)[:, None]
    alone = sum(one_by_one(copy.deepcopy(model), x, y, [row], 1) for row in rows)
    torch.testing.assert_close(clipped_sum(model, x, y, rows, 1, traceable=False)[0], alone)


def test_an_example_that_is_not_finite_adds_nothing():
    model, ((x, y),) = zoo.wide_mlp().double(), random_clients([9])
    x[4, 0], x[8, 1] = torch.nan, torch.inf
    total, _ = clipped_sum(model, x, y, np.arange(9)[:, None], 1)
    torch.testing.assert_close(total, one_by_one(model, x, y, [[0], [1], [2], [3], [5], [6], [7]], 1))


@pytest.mark.parametrize("traceable", [True, False])
def test_each_example_has_its_own_dropout(traceable):
    model = nn.Sequential(nn.Dropout(0.25), nn.Linear(50, 3, bias=False))
    nn.init.zeros_(model[1].weight)
    x, y, rows = torch.ones(400, 50), torch.zeros(400).long(), np.arange(400)[:, None]
    total, backend = clipped_sum(model, x, y, rows, 1e3, traceable, draws=True)
    kept = total[50:100] * 3 * 0.75 / 400
    assert backend == ("stacked" if traceable else "torch.func")
    assert kept.mean() == pytest.approx(0.75, abs=0.02) and 0.01 < kept.std() < 0.04
