"""Losses through `fedopt.simulate`."""

import copy

import pytest
import torch
from sklearn.svm import OneClassSVM
from torch import nn
from torch.nn import functional as F

import fedopt
from fedopt.core.errors import InputError
from tests.support import assert_same_state, plain_fedavg, random_clients

CLIENT = {"optimizer": {"name": "sgd", "lr": 0.1}, "batch_size": 4, "shuffle": False}


def smoothed(outputs, targets):
    return F.cross_entropy(outputs, targets, label_smoothing=0.2)


def assert_trains_like(model, reference, oracle, clients=None, **settings):
    clients = clients or random_clients([5, 9, 14])
    expected = plain_fedavg(reference, clients, lambda p: torch.optim.SGD(p, 0.1), rounds=2, loss=oracle)
    result = fedopt.simulate(
        model=model, clients=clients, test=clients[0], algorithm="fedavg", rounds=2, client=CLIENT, **settings
    )
    assert_same_state(result.model, expected)
    assert result.history[-1]["test_loss"] == pytest.approx(
        oracle(torch.func.functional_call(reference, expected, clients[0][0]), clients[0][1]).item()
    )
    return result.history[-1]


@pytest.fixture
def linear():
    torch.manual_seed(0)
    return nn.Linear(6, 3).double()


def test_a_function_from_python_or_from_a_file(linear, tmp_path):
    (tmp_path / "mine.py").write_text(
        "from torch.nn import functional as F\n"
        "def each(outputs, targets):\n"
        "    return F.cross_entropy(outputs, targets, label_smoothing=0.2, reduction='none')\n"
    )
    for loss in (smoothed, nn.CrossEntropyLoss(label_smoothing=0.2), f"{tmp_path}/mine.py:each"):
        assert "test_accuracy" in assert_trains_like(linear, linear, smoothed, loss=loss)
    with pytest.raises(InputError, match="no function 'eahc'"):
        fedopt.simulate(model="linear", loss=f"{tmp_path}/mine.py:eahc")


@pytest.mark.parametrize("stack", [True, False])
def test_unlabelled_examples_are_left_out_as_in_torch(linear, stack):
    clients = random_clients([5, 9, 14])
    for _, y in clients:
        y[1::3] = -100
    clients[2][1][13] = 0
    assert_trains_like(linear, linear, F.cross_entropy, clients, stack=stack)


class Scalar(nn.Linear):
    def forward(self, x, y):
        return smoothed(super().forward(x), y)


class Labelled(nn.Linear):
    def forward(self, x, mask=None, labels=None):
        logits = super().forward(x)
        return {"loss": smoothed(logits, labels), "logits": logits}


class Unsupervised(nn.Linear):
    def forward(self, x):
        logits = super().forward(x)
        return logits.square().mean(), logits


@pytest.mark.parametrize(
    ("kind", "loss", "oracle"),
    [
        (Scalar, "model", smoothed),
        (Labelled, "model", smoothed),
        (Unsupervised, None, lambda outputs, _: outputs.square().mean()),
        (Unsupervised, "cross-entropy", F.cross_entropy),
    ],
)
def test_a_models_own_loss_counts_unless_another_is_named(linear, kind, loss, oracle):
    model = copy.deepcopy(linear)
    model.__class__ = kind
    assert_trains_like(model, linear, oracle, loss=loss)


def shifted(logits, labels):
    return F.cross_entropy(logits[:, :-1].mT, labels[:, 1:])


class Causal(nn.Embedding):
    def forward(self, tokens, labels=None):
        logits = super().forward(tokens)
        return {"logits": logits, "loss": None if labels is None else shifted(logits, labels)}


def test_a_language_model_that_takes_labels_lines_them_up_itself():
    torch.manual_seed(0)
    model, reference = Causal(5, 5).double(), nn.Embedding(5, 5).double()
    reference.load_state_dict(model.state_dict())
    clients = [(tokens, tokens) for tokens in torch.randint(5, (2, 6, 7))]
    assert "test_accuracy" not in assert_trains_like(model, reference, shifted, clients)


def test_a_model_with_too_few_outputs_is_refused_before_training():
    with pytest.raises(InputError, match="10 classes, and the model gives 9"):
        fedopt.simulate(model=nn.Sequential(nn.Flatten(), nn.Linear(64, 9)))


@pytest.mark.parametrize("loss", ["logistic", "hinge"])
def test_two_classes_take_one_output_and_report_auc(loss):
    clients = [(x, (x[:, 0] > 0).long()) for x, _ in random_clients([50, 60], dtype=torch.float32)]
    result = fedopt.simulate(model="linear", clients=clients, test=clients[0], loss=loss, rounds=20)
    assert result.model(clients[0][0]).shape == (50, 1)
    assert result.history[-1]["test_auc"] > 0.98


def test_the_one_class_svm_reaches_scikit_learns():
    clients = [(x + 3, y) for x, y in random_clients([80, 120], shape=(2,), classes=2)]
    x = torch.cat([x for x, _ in clients])
    oracle = OneClassSVM(kernel="linear", nu=0.2).fit(x)
    result = fedopt.simulate(
        model={"name": "linear", "dtype": "float64"},
        clients=clients,
        loss={"name": "one-class-svm", "nu": 0.2},
        algorithm="fedsgd",
        server={"optimizer": {"name": "sgd", "lr": 0.3, "momentum": 0.9}, "schedule": "cosine"},
        rounds=400,
    )
    expected = torch.from_numpy(oracle.decision_function(x)) / (0.2 * len(x))  # libsvm's scale
    torch.testing.assert_close(result.model(x).flatten(), expected, atol=0.05, rtol=0)
