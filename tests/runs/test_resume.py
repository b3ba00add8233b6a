"""A resume is refused, with nothing lost, when the data, the code or the folder is not what it was."""

import resource
import shutil
import signal
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import fedopt
from fedopt.core.files import read_tensors, write_tensors
from tests.support import assert_same_state, random_clients

NET = "from torch import nn\nfrom layers import gain\n\ndef build():\n    return nn.Linear(6, 3 * gain)\n"
NOTEBOOK = """
import fedopt, torch
def scaled(x): return x * 2
class Base(torch.nn.Linear):
    def forward(self, x): return scaled(super().forward(x))
class Net(Base): pass
class Method(fedopt.Algorithm):
    def server_update(self, aggregate, state, population): return aggregate.tensors
def loss(outputs, targets): return torch.nn.functional.cross_entropy(outputs, targets) + 0.5
"""


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


@pytest.fixture
def run(tmp_path):
    def play(rounds, **settings):
        settings = {"model": "linear", "device": "cpu", **settings}
        settings |= (
            {} if "data" in settings else {"clients": settings.get("clients") or random_clients([9, 8])}
        )
        return fedopt.simulate(**settings, rounds=rounds, out=tmp_path / "run", resume=True)

    def refused(message, **settings):
        before = contents(tmp_path / "run")
        with pytest.raises(fedopt.InputError, match=message):
            play(5, **settings)
        assert contents(tmp_path / "run") == before

    play.refused = refused
    return play


class Lazy(torch.utils.data.Dataset):
    def __init__(self, x, y, jitter=0):
        self.x, self.y, self.jitter, self.rng = x, y, jitter, np.random.default_rng()

    def __len__(self):
        return len(self.y)

    def __getitem__(self, index):
        return self.x[index] + self.jitter * self.rng.random(), self.y[index]


@pytest.mark.parametrize("form", [lambda *pair: pair, Lazy])
def test_other_values_are_refused_unless_they_are_meant(run, form):
    (x, y), other = random_clients([30, 30])
    run(1, clients=[form(x, y), form(*other)])
    x = x.clone()
    run(2, clients=[form(x, y), form(*other)])
    x[17, 3] += 1
    run.refused("data: .* other data values.*accept_changes=data", clients=[form(x, y), form(*other)])
    run(3, clients=[form(x, y), form(*other)], accept_changes="data")
    assert len(run(4, clients=[form(x, y), form(*other)]).history) == 4
    run.refused("other data values", clients=[form(x, y.flip(0)), form(*other)])


def test_a_dataset_with_a_generator_of_its_own_resumes(run):
    clients = [Lazy(x, y, jitter=0.1) for x, y in random_clients([9, 8])]
    run(1, clients=clients)
    assert len(run(2, clients=clients).history) == 2


def test_rows_that_trained_never_become_test_rows(run):
    clients, settings = random_clients([30, 30]), {"partition": {"local_test": 0.3}}
    run(1, clients=clients, **settings)
    relabelled = [(x, y.flip(0)) for x, y in clients]
    run.refused("trained on these test rows", clients=relabelled, accept_changes="data", **settings)


def test_files_may_move_and_gain_comments_but_not_change(run, tmp_path):
    (here := tmp_path / "here").mkdir()
    (here / "net.py").write_text(NET)
    (here / "layers.py").write_text("gain = 1\n")
    x, y = random_clients([40])[0]
    np.savez(here / "data.npz", x=x.numpy(), y=y.numpy())

    def settings(folder):
        return {"model": f"{folder}/net.py:build", "data": {"name": "npz", "path": folder / "data.npz"}}

    run(1, **settings(here))
    there = shutil.move(here, tmp_path / "there")
    (there / "net.py").write_text('"""Mine."""\n# a note\n' + NET.replace("6, 3", "6,\n 3"))
    run(2, **settings(there))
    (there / "layers.py").write_text("gain = 2 - 1\n")
    run.refused("model: its code has changed.*accept_changes=code", **settings(there))
    assert len(run(3, **settings(there), accept_changes=["code"]).history) == 3


@pytest.mark.parametrize(
    ("old", "new", "key"),
    [
        ("x * 2", "x * 3", "model"),
        ("0.5", "0.6", "loss"),
        ("aggregate.tensors", "{**aggregate.tensors}", "algorithm"),
    ],
)
def test_edited_code_from_python_is_refused(run, old, new, key):
    def settings(source):
        exec(source, cell := {"__name__": "__main__"})
        cell["Method"].name = "method"
        return {"model": cell["Net"](6, 3).double(), "loss": cell["loss"], "algorithm": cell["Method"]()}

    run(1, **settings(NOTEBOOK))
    run(2, **settings("# a note\n" + NOTEBOOK.replace("def scaled(x): ", 'def scaled(x):\n "Twice."\n ')))
    run.refused(f"{key}: its code has changed", **settings(NOTEBOOK.replace(old, new)))


def test_other_layers_or_frozen_weights_are_refused(run):
    frozen, head = nn.Linear(6, 6).requires_grad_(False), nn.Linear(6, 3)
    run(1, model=nn.Sequential(frozen, nn.ReLU(), head))
    run.refused("model: its code", model=nn.Sequential(frozen, nn.Tanh(), head))
    frozen.weight[0, 0] += 1
    run.refused("frozen weights", model=nn.Sequential(frozen, nn.ReLU(), head))


@pytest.mark.parametrize("name", ["checkpoint.safetensors", "clients.jsonl", "metrics.jsonl", "memory/*.bin"])
def test_a_damaged_file_is_refused(run, tmp_path, name):
    settings = {"model": {"hidden": [300]}, "algorithm": "scaffold", "executor": {"memory_mib": 0}}
    run(3, **settings)
    path = next((tmp_path / "run").glob(name))
    content = bytearray(path.read_bytes())
    for start in range(len(content) // 3, len(content), 16384):
        content[start : start + 4096] = bytes(len(content[start : start + 4096]))
    path.write_bytes(content)
    run.refused(f"{path.name} is damaged", **settings)


@pytest.mark.parametrize("name", ["checkpoint.safetensors", "config.yaml", "metrics.jsonl"])
def test_a_lost_file_is_refused(run, tmp_path, name):
    run(2)
    (tmp_path / "run" / name).unlink()
    run.refused(name)


def test_a_damaged_model_is_not_used_and_a_resume_restores_it(run, tmp_path):
    result, path = run(2), tmp_path / "run/model.safetensors"
    good = path.read_bytes()
    path.write_bytes(good[:-16] + bytes(16))
    with pytest.raises(fedopt.InputError, match=r"model\.safetensors is damaged"):
        fedopt.load_model(result.folder)
    for _ in range(4):
        run(2)
        assert path.read_bytes() == good


@given(st.data())
def test_no_flipped_bit_gives_other_tensors(tmp_path_factory, data):
    path = tmp_path_factory.mktemp("bits") / "file"
    tensors = {"a": torch.arange(40.0), "b": torch.ones(2, 3, dtype=torch.complex128), "c": torch.zeros(0)}
    write_tensors(path, tensors)
    torch.testing.assert_close(read_tensors(path)[0], tensors)
    content = bytearray(path.read_bytes())
    content[data.draw(st.integers(len(content) - 256, len(content) - 1))] ^= 1 << data.draw(st.integers(0, 7))
    path.write_bytes(content)
    with pytest.raises(fedopt.InputError, match="damaged"):
        read_tensors(path)


def test_a_complex128_model_is_saved_resumed_and_loaded(run):
    class Net(nn.Linear):
        def forward(self, x):
            return super().forward(x.to(torch.complex128)).abs()

    model = Net(6, 3, dtype=torch.complex128)
    run(1, model=model)
    result = run(2, model=model)
    assert_same_state(fedopt.load_model(result.folder, model=model), result.model, 0)


@contextmanager
def files_limited_to(size):
    before, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize(
    ("size", "hidden", "name"),
    [(100, 2, "run.json"), (4000, 2, "metrics.jsonl"), (20_000, 900, "safetensors")],
)
def test_a_full_disk_names_the_file_and_the_run_resumes(run, size, hidden, name):
    settings = {"model": {"hidden": [hidden]}, "algorithm": "fedavg", "checkpoint_seconds": 0}
    run(2, **settings)
    with files_limited_to(size), pytest.raises(fedopt.RunError, match=f"cannot write .*{name}"):
        run(60, **settings)
    whole = fedopt.simulate(**settings, clients=random_clients([9, 8]), rounds=60, device="cpu")
    assert_same_state(run(60, **settings).model, whole.model, 0)
