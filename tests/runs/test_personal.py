"""Clients' own models and their tests, against plain torch."""

import copy
import json
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fedopt
from fedopt.core.errors import InputError, SettingsError
from fedopt.core.run_files import read_rows
from tests.support import assert_same_state, random_clients

SIZES = [5, 9, 4, 12, 7, 8, 3, 6, 10, 5, 4, 11]
CLIENTS, TESTS = random_clients(SIZES), random_clients([20 + 3 * size for size in SIZES], seed=1)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(6, 8), nn.Linear(8, 3)

    def forward(self, x):
        return self.head(self.body(x).tanh())


def net(kind=Net):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return kind().double()


def settings(**changes):
    return {
        "clients": CLIENTS,
        "local_test": TESTS,
        "model": net(),
        "algorithm": "fedavg",
        "rounds": 2,
        "device": "cpu",
        "client": {"batch_size": 4, "shuffle": False, "optimizer": {"lr": 0.3}},
        "server": {"clients_per_round": len(SIZES)},
        **changes,
    }


def trained(model, client, epochs=1, lr=0.3):
    model = copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=lr)
    for _ in range(epochs):
        for x, y in zip(*(part.split(4) for part in client), strict=True):
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
    return model


def plain_personal_heads(rounds):
    models = [net() for _ in CLIENTS]
    for _ in range(rounds):
        models = [trained(model, client) for model, client in zip(models, CLIENTS, strict=True)]
        states = [model.body.state_dict() for model in models]
        mean = {k: sum(n * s[k] for n, s in zip(SIZES, states, strict=True)) / sum(SIZES) for k in states[0]}
        for model in models:
            model.body.load_state_dict(mean)
    return models


@torch.no_grad()
def assert_figures(row, models, tests=TESTS, prefix="test"):
    losses = [F.cross_entropy(m(x), y, reduction="none") for m, (x, y) in zip(models, tests, strict=True)]
    right = [m(x).argmax(1) == y for m, (x, y) in zip(models, tests, strict=True)]
    assert row[f"{prefix}_loss"] == pytest.approx(float(torch.cat(losses).mean()), abs=1e-10)
    assert row[f"{prefix}_accuracy"] == pytest.approx(float(torch.cat(right).double().mean()))
    each = np.sort([float(own.double().mean()) for own in right])
    assert row[f"{prefix}_accuracy_worst"] == pytest.approx(each[: -(-len(each) // 10)].mean())
    assert row[f"{prefix}_accuracy_spread"] == pytest.approx(each.std())
    return [float(own.mean()) for own in losses]


@pytest.mark.parametrize("stack", [True, False])
@pytest.mark.parametrize("finetune", [None, {"epochs": 2, "lr": 0.1}])
def test_personal_heads_and_finetuning_equal_a_plain_loop(stack, finetune):
    result = fedopt.simulate(**settings(personal="head.*", finetune=finetune, stack=stack))
    models = plain_personal_heads(2)
    assert_same_state(result.model.body, models[0].body)
    assert_same_state(result.model.head, net().head)
    if finetune:
        models = [trained(model, client, 2, 0.1) for model, client in zip(models, CLIENTS, strict=True)]
    losses = assert_figures(result.history[-1], models)
    for name in (0, "7"):
        assert_same_state(result.client_model(name), models[int(name)])
    last = result.clients.query("round == 2")
    assert last.client.tolist() == list(map(str, range(len(SIZES))))
    assert last.test_loss.tolist() == pytest.approx(losses, abs=1e-10)
    assert last.test_examples.tolist() == [len(y) for _, y in TESTS]


class Centred(Net):
    """Its scores depend on the rest of the batch, which a head at zero would hide from a trial."""

    def __init__(self):
        super().__init__()
        nn.init.zeros_(self.head.weight)

    def forward(self, x):
        return super().forward(x - x.mean(0))


class Items(torch.utils.data.Dataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __len__(self):
        return len(self.y)

    def __getitem__(self, index):
        return self.x[index], self.y[index]


@pytest.mark.parametrize("kind", [Net, Centred])
@pytest.mark.parametrize("lazy", [False, True])
def test_clients_scored_together_get_the_figures_that_they_would_alone(kind, lazy):
    tests = [Items(*own) for own in TESTS] if lazy else TESTS
    result = fedopt.simulate(**settings(model=net(kind), local_test=tests))
    assert_figures(result.initial, [net(kind)] * len(TESTS))
    assert_figures(result.history[-1], [result.model] * len(TESTS))


class KeepsItsLast(fedopt.Algorithm, name="keeps-its-last"):
    def client_finish(self, model, context):
        context.state = dict(model.state_dict())

    def client_model(self, model, context):
        if context.state:
            model.load_state_dict(context.state)


def test_a_method_names_the_model_that_a_client_is_tested_with():
    result = fedopt.simulate(**settings(algorithm="keeps-its-last", rounds=1))
    models = [trained(net(), client) for client in CLIENTS]
    assert_figures(result.history[-1], models)
    assert_same_state(result.client_model(3), models[3])


def test_unseen_clients_never_train_and_are_tested_apart(tmp_path):
    changes = {"partition": {"unseen": 0.25}, "server": {}, "finetune": True}
    result = fedopt.simulate(**settings(**changes), out=tmp_path)
    rows = read_rows(tmp_path / "clients.jsonl")
    unseen, seen = (list(map(int, rows[-1][split])) for split in ("unseen", "test"))
    assert len(unseen) == 3 and sorted(unseen + seen) == list(range(len(SIZES)))
    assert all(sorted(map(int, row["clients"])) == seen for row in rows)
    for prefix, group in {"unseen": unseen, "test": seen}.items():
        models = [trained(result.model, CLIENTS[client]) for client in group]
        assert_figures(result.history[-1], models, [TESTS[client] for client in group], prefix)
    scored = json.loads((tmp_path / "run.json").read_text())["scored"]
    assert scored["unseen"] == {"model": "clients", "data": "unseen clients"}


def test_a_large_population_is_tested_on_one_sample_throughout():
    result = fedopt.simulate(**settings(evaluate_clients=9))
    first, last = (result.clients.query(f"round == {n}").client.tolist() for n in (1, 2))
    assert first == last and len(last) == 9
    assert_figures(result.history[-1], [result.model] * 9, [TESTS[int(name)] for name in last])


def without_time(rows):
    return [row | {"seconds": 0} for row in rows]


@pytest.mark.parametrize("memory_mib", [512, 0])
def test_a_personalised_run_resumes_to_the_same_bits(tmp_path, memory_mib):
    own = {"personal": ["head.*"], "finetune": {"steps": 2}, "data": {"validation": 0.3}}
    own |= {"server": {"clients_per_round": 5}, "executor": {"memory_mib": memory_mib}, "client": {}}
    fedopt.simulate(**settings(**own), out=tmp_path)
    resumed = fedopt.simulate(**settings(**own, rounds=4), out=tmp_path, resume=True)
    whole = fedopt.simulate(**settings(**own, rounds=4))
    assert without_time(resumed.history) == without_time(whole.history)
    assert resumed.initial == whole.initial and resumed.initial["round"] == 0
    assert [row["round"] for row in read_rows(tmp_path / "metrics.jsonl")] == [1, 2, 3, 4]
    assert resumed.clients.equals(whole.clients) and "validation_loss" in whole.clients
    for name in range(len(SIZES)):
        assert_same_state(resumed.client_model(name), whole.client_model(name), tolerance=0)


@pytest.mark.parametrize("memory_mib", [512, 0])
def test_a_result_keeps_the_client_models_of_its_round(memory_mib):
    own = settings(personal="head.*", rounds=5, executor={"memory_mib": memory_mib})
    with fedopt.Simulation(**own) as simulation:
        next(simulation)
        early = simulation.result()
        late = simulation.finish()
    assert_same_state(early.client_model(2), plain_personal_heads(1)[2])
    assert_same_state(late.client_model(2), plain_personal_heads(5)[2])
    assert set(early.clients["round"]) == {1}
    with pytest.raises(InputError, match="no client '12'"):
        late.client_model(12)


def test_a_result_can_be_pickled():
    result = fedopt.simulate(
        data="digits", partition={"local_test": 0.2}, personal="5.*", model="mlp", rounds=1
    )
    copied = pickle.loads(pickle.dumps(result))
    assert copied.clients.equals(result.clients)
    with pytest.raises(InputError, match="resume=True"):
        copied.client_model(0)


def test_a_private_run_tells_nothing_of_single_clients(tmp_path):
    own = settings(finetune=True, privacy={"public_schema": True}, partition={"unseen": 0.2}, server={})
    result = fedopt.simulate(**own, out=tmp_path)
    assert result.clients.empty
    for row in (result.initial, json.loads((tmp_path / "initial.json").read_text()), *result.history):
        assert not [key for key in row if "loss" in key and row[key] is not None]
    with pytest.raises(InputError, match="privacy"):
        result.client_model(0)


def test_a_tied_tensor_is_personal_under_either_name():
    model = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6)).double()
    model[2].weight = model[0].weight
    result = fedopt.simulate(**settings(model=model, personal="2.weight"))
    assert torch.equal(result.model[0].weight, model[0].weight)
    assert not torch.equal(result.client_model(0)[0].weight, model[0].weight)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"personal": "head"}, r"write 'head\.\*'"),
        ({"personal": ["haed.bias"]}, "Did you mean 'head.bias'"),
        ({"finetune": {"epochs": 1, "steps": 1}}, "not both"),
        ({"personal": "head.*", "privacy": {"public_schema": True}}, "privacy"),
    ],
)
def test_settings_that_cannot_work_are_refused(changes, message):
    with pytest.raises(SettingsError, match=message):
        fedopt.simulate(**settings(**changes))
