"""The loss gets what the model returns, and nothing that a user wrote is gone around."""

import dataclasses
import signal
from collections import namedtuple

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fedopt
from fedopt.aggregators.mean import Mean
from fedopt.algorithms.fedprox import FedProx
from fedopt.backends.stacked.stack import TracedStack
from fedopt.optim.sgd import SGD
from tests.effects.support import (
    CLIENTS,
    FORKED,
    ONE_CORE,
    Net,
    assert_trained_to,
    plain_loop,
    simulate,
    trained,
)
from tests.effects.test_state import with_forward

Pair = namedtuple("Pair", "logits h")
Record = dataclasses.make_dataclass("Record", ["logits", "h"])


@pytest.mark.parametrize(("kind", "stacked"), [(Pair, True), (Record, False)])
def test_a_penalty_that_starts_at_zero_is_not_dropped(kind, stacked):
    def loss(outputs, targets):
        if not isinstance(outputs, kind):
            return F.cross_entropy(outputs, targets)
        return F.cross_entropy(outputs.logits, targets) + (outputs.h.norm() - 3.5).relu()

    make = with_forward(lambda m, x: kind(m.b(h := m.a(x)), h))
    result, summary = simulate(make(), 6, loss=loss)
    assert ("stacked, up to" in summary) == stacked
    assert_trained_to(result, plain_loop(make, loss, 6))


def test_a_second_head_that_only_some_batches_use_is_skipped_as_in_torch():
    def loss(outputs, targets):
        return F.cross_entropy(outputs[0], targets) + (outputs[1].square().mean() if targets[0] == 1 else 0)

    make = with_forward(lambda m, x: (m.b(x), m.a(x)))
    assert_trained_to(simulate(make(), loss=loss, executor=ONE_CORE)[0], plain_loop(make, loss))


def test_a_training_step_is_not_passed_over():
    class Lightning(Net):
        def training_step(self, batch, index):
            return self(batch[0]).square().mean()

    with pytest.raises(fedopt.SettingsError, match=r"Lightning has a training_step.*loss=cross-entropy"):
        simulate(Lightning())
    assert_trained_to(simulate(Lightning(), loss="cross-entropy")[0], plain_loop(Net))


@pytest.mark.parametrize("place", [0, 3])
def test_a_batch_without_labels_adds_nothing_to_a_models_own_loss(place):
    class Language(nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.table = nn.Embedding(5, 5).double()

        def forward(self, tokens, labels):
            logits = self.table(tokens)
            return {"loss": F.cross_entropy(logits.mT, labels), "logits": logits}

    tokens = torch.arange(16).view(4, 4) % 5
    labels, others = (tokens + 1) % 5, torch.arange(4) != place
    labels[place] = -100
    client = {"batch_size": 1, "shuffle": False, "optimizer": {"lr": 0.5}}
    result, _ = simulate(Language(), clients=[(tokens, labels)], client=client)
    assert [row["clients"] for row in result.history] == [1, 1, 1]
    without, _ = simulate(Language(), clients=[(tokens[others], labels[others])], client=client)
    assert_trained_to(result, trained(without.model))


def test_a_subclass_of_fedprox_clips_each_clients_update():
    class Clipped(FedProx, name="clipped-prox"):
        def client_update(self, work):
            work.run_steps(pull=self.mu)
            return {"delta": F.normalize(work.delta(), dim=1)}

    twins = [CLIENTS[0]] * 4
    result, _ = simulate(Net(), 1, twins, algorithm="clipped-prox", executor=ONE_CORE)
    change = [(p - trained(Net())[name]).flatten() for name, p in trained(result.model).items()]
    assert torch.cat(change).norm().item() == pytest.approx(1)


def test_subclasses_of_sgd_and_of_the_mean_are_not_gone_around():
    class Still(SGD, name="still-sgd"):
        def step(self, x, gradient, state, step):
            pass

    class Zero(Mean, name="zero-mean"):
        def combine(self, rows, examples):
            return 0 * rows[0]

    assert_trained_to(simulate(Net(), client={"optimizer": "still-sgd"})[0], trained(Net()))
    assert_trained_to(simulate(Net(), server={"aggregator": "zero-mean"})[0], trained(Net()))


def test_a_broken_stacked_path_is_told_of_and_changes_no_result(monkeypatch):
    monkeypatch.setattr(TracedStack, "delta", lambda *_: {}["lost"])
    with pytest.warns(UserWarning, match="a stack of clients failed.*KeyError"):
        assert_trained_to(simulate(Net())[0], plain_loop(Net))


@pytest.mark.parametrize("executor", [ONE_CORE, FORKED])
def test_a_plugins_error_has_its_file_its_line_and_its_cause(executor):
    class Broken(fedopt.Algorithm, name="broken-update"):
        def client_update(self, work):
            return work.memory["g"]

    with pytest.raises(fedopt.RunError, match=r"KeyError: 'g'.*test_outputs.py.*\d") as raised:
        simulate(Net(), algorithm="broken-update", executor=executor)
    assert isinstance(raised.value.__cause__, KeyError)


def test_forked_workers_end_well_where_sigchld_is_ignored():
    threads, before = torch.get_num_threads(), signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    try:
        result, summary = simulate(Net(), executor=FORKED)
    finally:
        signal.signal(signal.SIGCHLD, before)
    assert "2 forked" in summary
    assert torch.get_num_threads() == threads
    assert_trained_to(result, plain_loop(Net))


def test_workers_keep_to_a_containers_quota(monkeypatch):
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")  # which joblib reads beside the control group's
    assert "on 1 CPU worker" in simulate(Net())[1]
