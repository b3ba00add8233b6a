"""What holds for every simulation: exact evaluation, no leaks, and the same bits on any kind of worker."""

import gc
import os
import random
import subprocess
import sys
import threading
from contextlib import closing
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fedopt
from fedopt.executors import local
from fedopt.executors.forks import Forks
from tests.stacking import zoo
from tests.support import assert_same_state, plain_fedavg, random_clients

forks = pytest.mark.skipif(
    sys.platform != "linux" or torch.cuda.is_available(), reason="workers are threads here"
)


@pytest.fixture
def two_cores():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("stack", [True, False])
def test_clients_of_0_1_5_and_100_examples_train_or_are_named(stack, caplog):
    model, clients = nn.Linear(6, 3).double(), random_clients([0, 1, 5, 100])
    client = {"optimizer": {"lr": 0.1, "momentum": 0.9}, "batch_size": 32, "shuffle": False}
    result = fedopt.simulate(
        model=model, clients=clients, algorithm="fedavg", rounds=2, client=client, stack=stack
    )
    sgd = partial(torch.optim.SGD, lr=0.1, momentum=0.9)
    assert_same_state(result.model.cpu(), plain_fedavg(model, clients[1:], sgd, rounds=2, batch=32))
    assert "client 0 is left out: it has no examples" in caplog.text


def test_under_batch_norm_a_lone_last_example_sits_out_and_a_lone_client_is_named(caplog):
    model = nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4), nn.Linear(4, 3)).double()
    result = fedopt.simulate(
        model=model, clients=random_clients([1, 33]), rounds=1, client={"batch_size": 32}
    )
    assert result.history[0]["clients"] == 1 and "client 0 is left out: it has one example" in caplog.text


def test_each_epoch_visits_every_example_once_in_a_new_order():
    seen = []

    def loss(outputs, targets):
        seen.extend(targets.int().tolist())
        return outputs.sum() * 0

    clients = [(torch.zeros(23, 2), torch.arange(23.0))]
    fedopt.simulate(
        model=nn.Linear(2, 1), clients=clients, loss=loss, rounds=2, client={"epochs": 2, "batch_size": 5}
    )
    epochs = torch.tensor(seen[-4 * 23 :]).view(4, 23)
    assert all(sorted(epoch) == list(range(23)) for epoch in epochs.tolist())
    assert len(epochs.unique(dim=0)) == 4


@pytest.mark.parametrize("name", ["convnet", "residual", "transformer", "mlp", "lstm"])
def test_evaluation_equals_the_module_on_a_large_test_set(name):
    make, shape = (zoo.STACKED | zoo.PLAIN)[name]
    *clients, (x, y) = random_clients([8, 8, 1403], shape)
    result = fedopt.simulate(model=make().double(), clients=clients, test=(x, y), rounds=1, device="cpu")
    scores = result.model(x).detach()
    assert result.history[0]["test_loss"] == pytest.approx(float(F.cross_entropy(scores, y)), abs=1e-10)
    assert result.history[0]["test_accuracy"] == pytest.approx(float((scores.argmax(1) == y).double().mean()))


def test_a_model_that_is_random_in_evaluation_still_repeats():
    model = zoo.Custom(lambda m, x: m.b(m.a(x) + torch.randn_like(x))).double()
    *clients, test = random_clients([8, 8, 2100])
    first, second = (fedopt.simulate(model=model, clients=clients, test=test, rounds=1) for _ in range(2))
    assert first.history[0]["test_loss"] == second.history[0]["test_loss"]


@forks
@pytest.mark.parametrize("algorithm", ["fedavg", "ida", "scaffold", "auto"])
def test_forked_workers_give_the_same_bits_as_threads(algorithm, monkeypatch, two_cores):
    def train(fork):
        monkeypatch.setattr(local, "WORTH_BATCHING", float("inf"))
        children = []
        result = fedopt.simulate(
            partition={"name": "dirichlet", "clients": 9},
            algorithm=algorithm,
            rounds=3,
            executor={"fork": fork},
            callbacks=[lambda _: children.append(len(psutil.Process().children()))],
        )
        return result.model, children[-1]

    (threaded, without), (forked, with_workers) = train(False), train(True)
    assert with_workers == without + 2
    assert_same_state(forked, threaded, tolerance=0)
    for _ in range(5 if algorithm == "auto" else 0):  # Muon's products go to whichever thread is free
        assert_same_state(train(True)[0], threaded, tolerance=0)


class Noisy(torch.utils.data.Dataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __len__(self):
        return len(self.y)

    def __getitem__(self, row):
        return self.x[row] + torch.randn(6), self.y[row]


@forks
def test_a_dataset_is_forked_only_if_it_says_so_and_gives_the_same_bits(monkeypatch, two_cores):
    model, children, models = torch.nn.Linear(6, 3).double(), [], []
    for _ in range(2):
        result = fedopt.simulate(
            model=model,
            clients=[Noisy(*client) for client in random_clients([30, 12, 25, 7])],
            executor={"fork": True},
            rounds=2,
            callbacks=[lambda _: children.append(len(psutil.Process().children()))],
        )
        models.append(result.model)
        monkeypatch.setattr(Noisy, "forkable", True, raising=False)
    assert children[-1] == children[0] + 2
    assert_same_state(*models, tolerance=0)


@forks
def test_forks_keep_order_and_report_a_death():
    def work(scale, job):
        if job[0] < 0 and os.getpid() != parent:
            psutil.Process().kill()
        return torch.full((job[0],), scale.item())

    parent = os.getpid()
    workers = Forks(2, work)
    try:
        sizes = [3000, 1, 5, 20_000, 2, 7, 1, 900]
        results = list(workers.map(torch.tensor(2.0), [(size,) for size in sizes]))
        assert [float(result.sum()) for result in results] == [2 * size for size in sizes]
        later = list(workers.map(torch.tensor(3.0), [(size,) for size in sizes]))
        assert [float(result.sum()) for result in later + results] == [n * s for n in (3, 2) for s in sizes]
        assert [len(result) for result in workers.map(torch.tensor(2.0), [(4,), (0,)])] == [4, 0]
        with pytest.raises(fedopt.RunError, match="worker process died"):
            list(workers.map(torch.tensor(2.0), [(1,), (-1,)]))
    finally:
        workers.close()


def tray_mib():
    files = [link.stat() for link in Path("/proc/self/fd").iterdir() if "memfd:fedopt" in str(link.resolve())]
    return sum({file.st_ino: file.st_blocks for file in files}.values()) / 2048


@forks
def test_a_forks_result_lasts_while_any_view_does_and_then_makes_room(two_cores):
    rng, kept, sizes = random.Random(0), {}, []
    with closing(Forks(2, lambda _, job: torch.full((job[0],), job[1]))) as workers:
        for round in range(30):
            jobs = [(rng.randrange(100_000, 250_000), 10.0 * round + place) for place in range(10)]
            for (_, value), result in zip(jobs, workers.map(None, jobs), strict=True):
                kept[rng.randrange(4)] = value, result[5:].view(1, -1).numpy()
            assert all((view == value).all() for value, view in kept.values())
            sizes.append(tray_mib())
    assert all((view == value).all() for value, view in kept.values())
    assert 0 < sizes[-1] - sizes[0] < 50  # the results are 200 MiB in all


MORE_THREADS = """
import torch, fedopt
from fedopt.executors import local
local.WORTH_BATCHING = float("inf")
def widen(row):
    torch.set_num_threads(2)
    torch.ones(1 << 22).sum()
widen(None)
print(len(fedopt.simulate(algorithm="fedavg", rounds=3, executor={"fork": True}, callbacks=[widen]).history))
"""


@forks
def test_forks_do_not_hang_after_a_callback_has_used_more_threads():
    assert subprocess.check_output([sys.executable, "-c", MORE_THREADS], text=True, timeout=90) == "3\n"


def test_ten_runs_leave_no_thread_process_or_open_file_behind(tmp_path, two_cores):
    def census():
        gc.collect()
        us = psutil.Process()
        return threading.active_count(), len(us.children()), us.num_fds(), torch.get_num_threads()

    fedopt.simulate(model="linear", rounds=2, executor={"fork": True}, out=tmp_path / "first")
    before = census()
    for run in range(10):
        fedopt.simulate(model="linear", rounds=2, executor={"fork": True}, out=tmp_path / str(run))
    assert all(now <= then for now, then in zip(census(), before, strict=True)) and census()[3] == 2


MEMORY = """
import psutil, fedopt
def peak(rounds, cohort, every):
    seen = []
    def note(row):
        if row["round"] % every == 0:
            us = psutil.Process()
            workers = sum(child.memory_full_info().uss for child in us.children())
            seen.append((us.memory_info().rss + workers) / 2**20)
    fedopt.simulate(partition={"clients": 1000}, model={"hidden": [400, 400]}, algorithm="fedavg",
                    rounds=rounds, server={"clients_per_round": cohort}, evaluate_every=0, device="cpu",
                    callbacks=[note])
    return seen
long = peak(500, 10, 100)
print(long[0], long[-1], max(peak(3, 1000, 1)))
"""


def test_memory_is_flat_over_500_rounds_and_from_10_to_1000_clients_a_round():
    done = subprocess.run([sys.executable, "-c", MEMORY], capture_output=True, text=True, check=True)
    early, late, crowded = map(float, done.stdout.split())
    assert late - early < 30
    assert crowded - late < 150  # the thousand updates together would be 730 MiB


def test_a_share_of_the_clients_is_not_taken_for_one_client():
    with pytest.raises(fedopt.SettingsError, match=r"clients_per_round.*not a share"):
        fedopt.simulate(server={"clients_per_round": 1.0})
