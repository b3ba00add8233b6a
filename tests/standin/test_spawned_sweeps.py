"""Beside an accelerator a sweep's workers start afresh, and must be sent all that a fork would inherit."""

import subprocess
import sys
from pathlib import Path

# As in a notebook, there is no file to import the classes from, and no guard against running twice.
SCRIPT = """
import signal, sys, torch, fedopt
from torch import nn
from safetensors.torch import load_file
import tests.standin.backend

signal.signal(signal.SIGCHLD, signal.SIG_IGN)
torch.ones(1, device="standin", requires_grad=True).sum().backward()

class Net(nn.Linear):
    pass

class Halved(fedopt.Aggregator, name="halved"):
    def combine(self, rows, examples):
        return rows.mean(0) / 2

x = torch.randn(1200, 4)
base = dict(
    data={"name": "python", "clients": list(zip(x.split(2), (x[:, 0] > 0).long().split(2)))},
    model=lambda: Net(4, 2),
    loss=lambda outputs, targets: nn.functional.cross_entropy(outputs, targets),
    algorithm="fedavg",
    server={"aggregator": "halved", "clients_per_round": 5},
    rounds=2,
)
variants = {"cpu": {"device": "cpu"}, "standin": {"device": "standin", "rounds": 3}}
results = fedopt.sweep(base=base, variants=variants, seeds=[0], out=sys.argv[1])
for trial, variant in zip(results.trials, variants.values(), strict=True):
    expected = fedopt.simulate(**base | variant | {"device": "cpu"}).model.state_dict()
    torch.testing.assert_close(load_file(trial.folder / "model.safetensors"), dict(expected))
"""


def test_a_sweep_takes_lambdas_a_notebooks_classes_and_600_clients(tmp_path):
    done = subprocess.run(
        [sys.executable, "-", tmp_path],
        input=SCRIPT,
        capture_output=True,
        text=True,
        cwd=Path(__file__).parents[2],
        timeout=120,
    )
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
