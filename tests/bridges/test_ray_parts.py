"""The pieces of `executor: ray` that need no cluster."""

import os
import signal
import threading
from pathlib import Path

import numpy as np
import pytest
import ray
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import fedopt
from fedopt.config.builder import build
from fedopt.config.resolve import resolve
from fedopt.core.messages import Task, Updates
from fedopt.data.federation import federate
from fedopt.executors.pickling import pack
from fedopt.executors.ray import Ray, cluster
from fedopt.executors.ray.executor import RayWorker, _add_up, deal
from fedopt.executors.ray.pool import Pool
from fedopt.training.trainer import Outcome
from tests.bridges.processes import free_port
from tests.support import random_clients


@given(st.lists(st.integers(0, 1000), min_size=1, max_size=60), st.integers(1, 9))
def test_shares_cover_the_cohort_and_differ_by_at_most_one_client(sizes, count):
    work = np.array(sizes)
    shares = deal(np.arange(len(work)), work, count)
    loads = [work[share].sum() for share in shares]
    assert sorted(client for share in shares for client in share) == list(range(len(work)))
    assert len(shares) <= count and max(loads) <= work.sum() / count + work.max()


@pytest.mark.parametrize("shared", [False, True])
def test_a_parcel_keeps_every_kind_of_tensor(shared):
    tensors = [
        torch.tensor(2**24 + 1),
        torch.tensor([True, False]),
        torch.empty(0, 3),
        torch.randn(4, 3).bfloat16().T,
        torch.randn(4, 3)[:1, 1],
        torch.randn(3, dtype=torch.complex64).conj(),
        torch.eye(2).to_sparse(),
    ]
    torch.testing.assert_close(pack(tensors).open(shared), tensors, atol=0, rtol=0)


def test_a_parcel_keeps_ties_and_frozen_weights():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    model[1].weight = model[0].weight
    model[0].bias.requires_grad_(False)
    opened = pack(model).open()
    assert opened[1].weight is opened[0].weight and opened[0].weight.requires_grad
    assert not opened[0].bias.requires_grad


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_parcel_keeps_hooks_parametrizations_and_scripts():
    normed = nn.utils.parametrizations.weight_norm(nn.Linear(3, 3))
    model = nn.Sequential(nn.Linear(3, 3), normed, torch.jit.script(nn.Linear(3, 2)))
    mask = torch.eye(3)
    model[0].weight.register_hook(lambda gradient: gradient * mask)
    opened, x = pack(model).open(), torch.randn(4, 3)
    for each in (model, opened):
        each(x).square().sum().backward()
    torch.testing.assert_close(*({k: p.grad for k, p in each.named_parameters()} for each in (model, opened)))


@pytest.mark.parametrize(
    ("settings", "device", "expected"),
    [
        ({}, "auto", ("cuda", 2)),
        ({"gpus": 0.25}, "cuda", ("cuda", 6)),
        ({"cpus": 4}, "cpu", ("cpu", 3)),
        ({}, "cpu", ("cpu", 10)),
        ({"workers": 3}, "auto", ("cuda", 3)),
    ],
)
def test_the_pool_is_as_large_as_the_nodes_and_the_cohort_allow(monkeypatch, settings, device, expected):
    nodes = [({"CPU": 6, "GPU": 2}, True), ({"CPU": 10}, True), ({"CPU": 64, "GPU": 8}, False)]
    monkeypatch.setattr(ray, "is_initialized", lambda: True)
    monkeypatch.setattr(ray, "nodes", lambda: [{"Resources": has, "Alive": alive} for has, alive in nodes])
    monkeypatch.setattr(ray, "cluster_resources", lambda: {"CPU": 16, "GPU": 2})
    pool = Pool(Ray(**settings), device, jobs=10)
    assert (pool.device, pool.size) == expected


def test_data_travels_once_and_a_worker_returns_one_sum():
    clients = random_clients([900, 1000, 1100], shape=(50,))
    data = {"name": "python", "clients": clients}
    config = resolve({"data": data, "model": "linear", "algorithm": "fedavg", "stack": False})
    federation = federate(config.data, config.partition, 0)
    experiment = build(config, federation.description)
    problem = experiment.problem
    parcel = pack((problem, experiment.training(3, False), federation))
    assert len(parcel.pickled) + sum(b.nbytes for b in parcel.buffers) < 1.2 * sum(
        x.nbytes for x, _ in clients
    )

    cores = torch.get_num_threads()
    worker, weights = RayWorker(*parcel.open(shared=True), "cpu", 1), problem.layout.read(problem.model)
    singles = [outcome.reply for outcome in worker.run(([0, 1, 2], {}), Task(1, weights))]
    (summed,) = (
        outcome.reply for outcome in worker.run(([0, 1, 2], {}), Task(1, weights, weighting="examples"))
    )
    assert torch.get_num_threads() == cores and sorted(summed.clients) == [0, 1, 2]
    expected = sum(reply.examples * reply.tensors["delta"] for reply in singles)
    torch.testing.assert_close(summed.tensors["delta"], expected, atol=1e-3, rtol=1e-4)


def test_a_private_cluster_is_started_quietly_and_leaves_this_process_as_it_was(monkeypatch):
    seen = {}

    def init(**options):
        seen.update(options, **os.environ, files=os.listdir(Path.home()))  # noqa: PTH208
        seen["beyond_loopback"] = cluster.ray_constants.ENABLE_RAY_CLUSTER
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, signal.SIG_IGN)

    monkeypatch.setattr(ray, "init", init)
    monkeypatch.setattr(cluster.ray_constants, "ENABLE_RAY_CLUSTER", True)
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "1")
    monkeypatch.delenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER")
    before = dict(os.environ), signal.getsignal(signal.SIGTERM)
    with cluster.connected(None):
        assert (dict(os.environ), signal.getsignal(signal.SIGTERM)) == before
    assert seen["RAY_USAGE_STATS_ENABLED"] == seen["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"
    assert seen["files"] == ["ray_bootstrap_config.yaml"] and not seen["beyond_loopback"]
    assert (seen["address"], seen["include_dashboard"]) == ("local", False)


def test_bad_settings_and_a_cluster_that_is_down_are_named():
    with pytest.raises(fedopt.RunError, match="cannot join the Ray cluster"):
        fedopt.simulate(executor={"name": "ray", "address": f"127.0.0.1:{free_port()}"})
    with pytest.raises(fedopt.SettingsError, match=r"executor\.address.*HOST:PORT"):
        fedopt.simulate(executor={"name": "ray", "address": "127.0.0.1"})
    with pytest.raises(fedopt.SettingsError, match=r"executor\.gpus"):
        fedopt.simulate(executor={"name": "ray", "gpus": 2})
    with pytest.raises(fedopt.SettingsError, match="Ray assigns devices"):
        fedopt.simulate(executor="ray", device="cuda:1")


def test_a_worker_adds_up_only_stacks_whose_client_state_has_the_same_names():
    def stack(client, name):
        updates = Updates(1, [client], torch.tensor([1]), {"delta": torch.ones(1, 2)}, {}, summed=True)
        return Outcome(updates, {name: torch.full((1, 3), client)})

    merged, apart = _add_up(iter([stack(0, "a"), stack(1, "b"), stack(2, "a")]))
    assert merged.reply.clients == [0, 2] and merged.reply.tensors["delta"].tolist() == [[2, 2]]
    assert merged.memory["a"][:, 0].tolist() == [0, 2]
    assert apart.reply.clients == [1] and list(apart.memory) == ["b"]
