"""gRPC, Flower, Ray and sweeps on an accelerator, against a local run on the CPU."""

import gc
import json
import os
from contextlib import closing

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional as F

import fedopt
import tests.bridges.conftest  # noqa: F401  (keeps Ray and Flower on loopback)
from fedopt.core.run_files import read_rows
from tests.bridges.fake_grid import FakeGrid, inside_flower  # noqa: F401
from tests.deployment import lab as deployment
from tests.standin.backend import DEVICE, card
from tests.standin.compare import (
    CLIENTS,
    assert_like_the_cpu,
    assert_same_model,
    assert_same_rows,
    without_float64,  # noqa: F401
)

DEPLOYED = {
    "rounds": 2,
    "model": {"name": "mlp", "hidden": [8], "norm": "batch"},
    "data": {"train_examples": 120},
    "partition": {"name": "iid", "clients": 2, "local_test": 0.2},
    "algorithm": "scaffold",
    "compression": "top-k",
    "device": "standin",
}


def written(folder, **settings):
    (config := folder / "config.yaml").write_text(json.dumps(DEPLOYED | settings))
    return config


def assert_like_a_simulation(config, out):
    expected = fedopt.simulate(config, device="cpu")
    assert_same_model(load_file(out / "model.safetensors"), expected.model.state_dict(), 2e-3)
    assert_same_rows(read_rows(out / "metrics.jsonl"), expected.history, 2e-3)


def test_a_grpc_server_and_its_clients(tmp_path, monkeypatch):
    monkeypatch.setattr(deployment, "PRELOAD", [*deployment.PRELOAD, "tests.standin.backend"])
    with closing(deployment.Lab(tmp_path)) as lab:
        server = lab.server(config := written(tmp_path))
        clients = [lab.client(number, "--device", "standin") for number in range(2)]
        deployment.all_exit(server, *clients)
    assert_like_a_simulation(config, tmp_path / "run")


def run_flower(config, nodes, out):
    from flwr.app import Context, RecordDict

    from fedopt.flower import client_app, server_app

    grid = FakeGrid(
        client_app(config), [{"partition-id": number, "device": "standin"} for number in range(nodes)]
    )
    server_app(config)(grid, Context(1, 0, {}, RecordDict(), {"out": str(out)}))


def test_flower(tmp_path):
    run_flower(config := written(tmp_path), 2, tmp_path / "run")
    assert_like_a_simulation(config, tmp_path / "run")


def test_a_partition_client_moves_only_its_own_share():
    from fedopt.config.resolve import resolve
    from fedopt.data.federation import federate
    from fedopt.transport.participant import ClientData, Participant
    from fedopt.transport.settings import ClientOptions

    config = resolve(
        {"model": "linear", "partition": {"clients": 20, "local_test": 0.2}, "device": "standin"}
    )
    whole = federate(config.data, config.partition, config.seed)
    gc.collect()
    before = card.used
    participant = Participant(ClientData(config, ClientOptions(partition=3), "c3"), whole.description, 3)
    gc.collect()
    share = participant.examples * 64 * 4
    assert share < card.used - before < 3 * share


def test_runs_and_sweeps_on_ray(tmp_path):
    from fedopt.executors.ray.cluster import connected

    executor, weight = {"name": "ray", "workers": 1}, torch.tensor([1.0, 2.0, 3.0])
    on_device, driver = weight.to(DEVICE), os.getpid()

    def closure(outputs, targets):
        assert not outputs.is_cpu or os.getpid() == driver
        return F.cross_entropy(outputs, targets, weight if outputs.is_cpu else on_device)

    with connected("local"):
        held_out = {"name": "natural", "local_test": 0.3}
        assert_like_the_cpu(
            executor=executor, loss=nn.CrossEntropyLoss(weight), algorithm="scaffold", partition=held_out
        )
        assert_like_the_cpu(executor=executor, loss=closure)

        class Halved(fedopt.Aggregator, name="halved"):  # workers cannot import it
            def combine(self, rows, examples):
                return rows.mean(0) / 2

        settings = {
            "data": {"name": "python", "clients": CLIENTS},
            "model": "linear",
            "loss": closure,
            "server": {"aggregator": "halved"},
            "rounds": 1,
        }
        base = {**settings, "device": "standin", "executor": executor}
        (trial,) = fedopt.sweep(base=base, seeds=[0], out=tmp_path).trials
    expected = fedopt.simulate(**settings, device="cpu").model.state_dict()
    assert_same_model(load_file(trial.folder / "model.safetensors"), expected)


@pytest.mark.parametrize("loss", [nn.CrossEntropyLoss(torch.rand(3)), {"class_weights": "balanced"}])
def test_a_ray_worker_moves_the_loss_from_a_driver_that_has_no_accelerator(loss):

    from fedopt.config.builder import build
    from fedopt.config.resolve import resolve
    from fedopt.core.messages import Task
    from fedopt.data.federation import federate
    from fedopt.executors.ray.executor import RayWorker

    config = resolve(
        {
            "data": {"name": "python", "clients": CLIENTS},
            "model": "linear",
            "loss": loss,
            "algorithm": "fedavg",
            "device": "cpu",
        }
    )
    federation = federate(config.data, config.partition, config.seed)
    deltas = []
    for device in ("cpu", "standin"):
        experiment = build(config, federation.description)
        problem, spec = experiment.problem, experiment.training(len(CLIENTS), False)
        task = Task(1, problem.layout.read(problem.model, problem.device))
        (outcome,) = RayWorker(problem, spec, federation, device, 1).run(([0], {}), task)
        deltas.append(outcome.reply.tensors["delta"])
    assert deltas[1].device == DEVICE
    torch.testing.assert_close(deltas[1].cpu(), deltas[0])
