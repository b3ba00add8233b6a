"""Whole runs against plain torch loops."""

import subprocess
import sys
from functools import partial
from itertools import cycle, islice

import pytest
import torch
from torch import nn, optim
from torch.nn import functional as F

from fedopt.algorithms.base import Algorithm
from tests.optim.helpers import CLIENTS, assert_close, flat, network, train
from tests.support import assert_same_state, plain_fedavg

POOLED = [torch.cat(part) for part in zip(*CLIENTS, strict=True)]


class Yogi(optim.Optimizer):
    """Zaheer et al.'s algorithm 2, with Adam's bias correction."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            t, m, v = self.state[p] or (0, 0, 1e-6)
            t, m = t + 1, 0.9 * m + 0.1 * p.grad
            v = v - 0.001 * torch.sign(v - p.grad**2) * p.grad**2
            p -= self.defaults["lr"] * m / (1 - 0.9**t) / ((v / (1 - 0.999**t)).sqrt() + 1e-3)
            self.state[p] = t, m, v


CASES = [
    ("sgd", optim.SGD, {"lr": 0.1}),
    ("sgd", optim.SGD, {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01}),
    ("sgd", optim.SGD, {"lr": 0.1, "momentum": 0.9, "nesterov": True}),
    ("adagrad", optim.Adagrad, {}),
    ("adagrad", optim.Adagrad, {"weight_decay": 0.1}),
    ("adadelta", optim.Adadelta, {}),
    ("adadelta", optim.Adadelta, {"rho": 0.5, "weight_decay": 0.1}),
    ("rmsprop", optim.RMSprop, {"lr": 0.01}),
    ("rmsprop", optim.RMSprop, {"lr": 0.003, "momentum": 0.5, "centered": True, "weight_decay": 0.1}),
    ("adam", optim.Adam, {"lr": 0.001}),
    ("adam", optim.Adam, {"lr": 0.02, "betas": (0.5, 0.6), "amsgrad": True, "weight_decay": 0.1}),
    ("adamw", optim.AdamW, {"lr": 0.02}),
    ("yogi", Yogi, {"lr": 0.01}),
    ("torch.optim.Adafactor", optim.Adafactor, {}),
    ("torch.optim.Rprop", optim.Rprop, {"etas": (0.4, 1.3)}),
]
every_case = pytest.mark.parametrize(("name", "oracle", "options"), CASES)
both_paths = pytest.mark.parametrize("stack", [True, False])


def by_hand(work, rounds=2, model=network):
    """FedAvg around `work(model, batches, round)`, which trains one client."""
    server, total = flat(model()), len(POOLED[1])
    for number in range(1, rounds + 1):
        mean = 0
        for x, y in CLIENTS:
            local = model()
            nn.utils.vector_to_parameters(server.clone(), local.parameters())
            work(local, list(zip(x.split(4), y.split(4), strict=True)), number)
            mean = mean + flat(local) * len(y) / total
        server = mean
    return server


def descend(model, optimizer, batches, clip=None):
    for x, y in batches:
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()


def gradient(vector, x, y):
    model = network()
    nn.utils.vector_to_parameters(vector.clone(), model.parameters())
    slopes = torch.autograd.grad(F.cross_entropy(model(x), y), list(model.parameters()))
    return nn.utils.parameters_to_vector(slopes)


@every_case
@both_paths
@pytest.mark.parametrize("clip", [None, 0.5])
def test_epochs_on_clients(name, oracle, options, stack, clip):
    result = train(client={"optimizer": {"name": name, **options}, "epochs": 2, "clip": clip}, stack=stack)
    expected = plain_fedavg(network(), CLIENTS, partial(oracle, **options), rounds=2, epochs=2, clip=clip)
    assert_same_state(result.model, expected)


@every_case
@both_paths
def test_steps_on_clients(name, oracle, options, stack):
    def work(model, batches, _):
        descend(model, oracle(model.parameters(), **options), islice(cycle(batches), 5), clip=1)

    result = train(client={"optimizer": {"name": name, **options}, "steps": 5, "clip": 1}, stack=stack)
    assert_close(flat(result.model), by_hand(work))


@every_case
def test_fedsgd_is_pooled_training(name, oracle, options):
    model = network()
    descend(model, oracle(model.parameters(), **options), [POOLED] * 4)
    result = train(algorithm="fedsgd", server={"optimizer": {"name": name, **options}}, rounds=4)
    assert_same_state(result.model, model)


def test_lbfgs_without_a_line_search_is_torchs():
    torch.default_generator.manual_seed(0)
    model = nn.Linear(6, 3).double()
    server = {"optimizer": {"name": "lbfgs", "line_search": False, "history": 3, "lr": 0.8}}
    result = train(model=model, algorithm="fedsgd", server=server, rounds=9)
    oracle = optim.LBFGS(model.parameters(), lr=0.8, max_iter=1, history_size=3)

    def closure():
        oracle.zero_grad()
        loss = F.cross_entropy(model(POOLED[0]), POOLED[1])
        loss.backward()
        return loss

    for _ in range(9):
        oracle.step(closure)
    assert_same_state(result.model, model)


class Branching(nn.Module):
    """Only some batches reach the second layer."""

    def __init__(self):
        super().__init__()
        torch.default_generator.manual_seed(0)
        self.always, self.sometimes = nn.Linear(6, 3).double(), nn.Linear(6, 3).double()

    def forward(self, x):
        return self.always(x) + self.sometimes(x) if x[0, 0] > 0 else self.always(x)


@pytest.mark.parametrize("name", ["adamw", "torch.optim.AdamW"])
def test_parameters_without_a_gradient_are_left_alone(name):
    result = train(model=Branching(), client={"optimizer": {"name": name, "lr": 0.1}, "epochs": 2})
    expected = plain_fedavg(Branching(), CLIENTS, partial(optim.AdamW, lr=0.1), rounds=2, epochs=2)
    assert_same_state(result.model, expected)


@both_paths
@pytest.mark.parametrize("every", [None, 3])
def test_svrg(stack, every):
    def work(model, batches, _):
        everything = [torch.cat(part) for part in zip(*batches, strict=True)]
        y = flat(model)
        for number, batch in enumerate(batches * 2):
            if number % (every or 100) == 0:
                z = y
            y = y - 0.05 * (gradient(y, *batch) - gradient(z, *batch) + gradient(z, *everything))
        nn.utils.vector_to_parameters(y, model.parameters())

    result = train(client={"svrg": {"snapshot_every": every}, "epochs": 2}, stack=stack, rounds=1)
    assert_close(flat(result.model), by_hand(work, rounds=1))


def test_svrg_on_a_full_batch_is_gradient_descent_and_leaves_running_statistics_alone():
    model = nn.Sequential(nn.BatchNorm1d(6), network()).double()
    plain, reduced = (
        train(model=model, client={"batch_size": "full", "epochs": 3, "svrg": svrg}) for svrg in (False, True)
    )
    assert_same_state(reduced.model, plain.model)


@both_paths
def test_delta_sgd_compares_gradients_of_one_batch(stack):
    def work(model, batches, _):
        x, before, rate, ratio = flat(model), None, 0.2, 1
        for batch in batches * 2:
            slope = gradient(x, *batch)
            if before is not None:
                limit = (x - before).norm() / (slope - gradient(before, *batch)).norm()
                new = min(limit, (1 + 0.02 * ratio) ** 0.5 * rate)
                rate, ratio = new, new / rate
            before, x = x, x - rate * slope
        nn.utils.vector_to_parameters(x, model.parameters())

    result = train(client={"optimizer": "delta-sgd", "epochs": 2}, stack=stack)
    assert_close(flat(result.model), by_hand(work))


class Drifting(Algorithm):
    name = "drifting"

    def client_update(self, work):
        work.run_steps(drift=torch.full_like(work.stack.gradients, 0.3))
        return {"delta": work.delta()}


def test_drift_goes_around_momentum_at_the_scheduled_rate():
    def work(model, batches, _):
        optimizer = optim.SGD(model.parameters(), momentum=0.9)
        for number, batch in enumerate(batches, 1):
            optimizer.param_groups[0]["lr"] = 0.05 / number
            descend(model, optimizer, [batch])
            for parameter in model.parameters():
                parameter.data -= 0.3 * 0.05 / number

    schedule = {"name": "invscaling", "power": 1, "clock": "local-step"}
    result = train(algorithm=Drifting(), client={"optimizer": {"momentum": 0.9}, "schedule": schedule})
    assert_close(flat(result.model), by_hand(work))


@pytest.mark.slow
def test_built_in_optimizers_do_not_import_the_compiler():
    code = (
        "import sys, fedopt\n"
        "fedopt.simulate(rounds=1, client={'optimizer': 'adam'}, server={'optimizer': 'muon'})\n"
        "sys.exit('torch._dynamo' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], timeout=120).returncode == 0
