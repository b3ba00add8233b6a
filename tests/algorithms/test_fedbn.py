from typing import ClassVar

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fedopt
from fedopt.config.builder import build
from fedopt.config.resolve import resolve
from fedopt.core.errors import SettingsError
from fedopt.core.run_files import read_rows
from fedopt.data.description import Description
from fedopt.data.federation import federate
from tests.support import assert_same_state, random_clients


def network():
    torch.manual_seed(0)
    layers = [
        nn.Linear(6, 5),
        nn.BatchNorm1d(5),
        nn.Tanh(),
        nn.Linear(5, 4),
        nn.LayerNorm(4),
        nn.Linear(4, 3),
    ]
    return nn.Sequential(*layers).double()


def is_norm(name):
    return name.startswith(("1.", "4."))


def test_clients_train_and_are_tested_with_their_own_layers(tmp_path):
    result = fedopt.simulate(
        model=network(),
        clients=[(x + 3 * shift, y) for shift, (x, y) in enumerate(random_clients([12, 20, 16, 24]))],
        partition={"name": "natural", "local_test": 0.25},
        algorithm="fedbn",
        rounds=4,
        client={"optimizer": {"name": "sgd", "lr": 0.1}, "batch_size": "full", "steps": 2},
        server={"clients_per_round": 2},
        out=tmp_path,
    )
    federation = federate(result.config.data, result.config.partition, 0)

    def examples(population, client):
        return population.examples.take(torch.from_numpy(population.share(client)))[:2]

    models = [network() for _ in range(4)]
    for row in read_rows(tmp_path / "clients.jsonl"):
        cohort = list(map(int, row["clients"]))
        sizes = [len(federation.train.share(client)) for client in cohort]
        for client in cohort:
            model, (x, y) = models[client].train(), examples(federation.train, client)
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            for _ in range(2):
                optimizer.zero_grad()
                F.cross_entropy(model(x), y).backward()
                optimizer.step()
        shared = {
            name: sum(
                models[c].state_dict()[name] * size / sum(sizes)
                for c, size in zip(cohort, sizes, strict=True)
            )
            for name in models[0].state_dict()
            if not is_norm(name)
        }
        for client, model in enumerate(models):
            model.load_state_dict(shared, strict=False)
            if not model[1].num_batches_tracked:
                continue  # a newcomer is tested with the server's model
            x, y = examples(federation.local_test, client)
            expected = F.cross_entropy(model.eval()(x), y).item()
            assert row["test"][str(client)]["loss"] == pytest.approx(expected, abs=1e-10)
    for name, value in result.model.named_parameters():
        torch.testing.assert_close(value, network().get_parameter(name) if is_norm(name) else shared[name])


class Anchored(fedopt.Optimizer, name="test-anchored"):
    """Its rate depends on where it starts."""

    lr: float = 0.1
    along_gradient: ClassVar[bool] = True

    def init(self, x, layout):
        return {"length": x.norm(dim=1, keepdim=True)}

    def rate(self, norm, state, step):
        return step.lr / state["length"]


def test_an_optimizer_starts_from_the_clients_own_layers():
    settings = {"clients": random_clients([12, 20]), "rounds": 3, "client": {"optimizer": "test-anchored"}}
    stacked, plain = (
        fedopt.simulate(model=network(), algorithm="fedbn", stack=stack, **settings)
        for stack in (True, False)
    )
    assert_same_state(stacked.model, plain.model)


def test_normalisation_layers_are_never_uploaded():
    model = network()
    fields = build(resolve({"algorithm": "fedbn", "model": model}), Description()).server.fields
    shared = sum(value.numel() for name, value in model.named_parameters() if not is_norm(name))
    assert {name: field.shape for name, field in fields.items()} == {
        "delta": (shared,),
        "buffers": (0,),
        "counters": (0,),
    }


@pytest.mark.parametrize("server_has_data", [True, False])
def test_the_saved_model_is_usable(server_has_data):
    # Far from the mean of 0 and variance of 1 that an unfitted BatchNorm assumes.
    *clients, (x, y) = [(20 * x + 50, x[:, :3].argmax(1)) for x, _ in random_clients([200] * 4)]
    test = (x, y) if server_has_data else None
    result = fedopt.simulate(model=network(), clients=clients, test=test, algorithm="fedbn", rounds=15)
    accuracy = (result.model(x).argmax(1) == y).double().mean().item()
    assert accuracy > 0.8
    assert result.history[-1].get("test_accuracy") == (pytest.approx(accuracy) if server_has_data else None)


def test_a_model_without_normalisation_is_refused():
    with pytest.raises(SettingsError, match="fedbn keeps normalisation layers"):
        fedopt.simulate(algorithm="fedbn", model="linear", rounds=1)
