"""The runs in tests/stored/simulations. Run there by an earlier release, this file writes them."""

import contextlib
import shutil
from pathlib import Path

import torch
from torch import nn

import fedopt

ROUNDS, STOPPED_AFTER = 4, 2
SYNTHETIC = {"name": "synthetic", "clients": 4, "features": 5, "classes": 3}
SMALL = {"data": SYNTHETIC, "model": "linear", "server": {"clients_per_round": 3}}
TABLE = {"name": "table", "path": "table.csv", "label": "outcome", "site_column": "site"}


def clients():
    x = torch.arange(400.0).mul(1.7).sin().view(80, 5)
    return dict(zip("abcd", zip(x.split(20), (x[:, 0] > 0).long().split(20), strict=True), strict=True))


def network():
    return nn.Sequential(nn.Linear(5, 4), nn.BatchNorm1d(4), nn.ReLU(), nn.Linear(4, 3))


RUNS = {
    "auto": {**SMALL, "model": {"hidden": [4]}},
    "scaffold": {**SMALL, "algorithm": "scaffold", "executor": {"memory_mib": 0}},
    "fedbn": {**SMALL, "model": network, "algorithm": "fedbn"},
    "compression": {**SMALL, "algorithm": "fedavg", "compression": "top-k"},
    "table": {"data": TABLE},
    "table-mlp": {"data": TABLE, "model": {"hidden": [4]}},
    "python": {"clients": clients(), "model": "linear", "partition": {"local_test": 0.25}},
    "natural": {
        "clients": clients(),
        "model": "linear",
        "partition": {"name": "natural", "local_test": 0.25},
    },
    "file": {**SMALL, "model": {"name": "net.py:build", "text_path": "net.py"}},
}
STUDY = {
    "base": {**SMALL, "rounds": ROUNDS, "device": "cpu"},
    "variants": {
        "plain": {},
        "pooled": {"partition.local_test": 0.2},
        "private": {"privacy.epsilon": 5, "data.validation": 0},
        "table": {"data": TABLE, "server.clients_per_round": 2},
        "file": {"model": RUNS["file"]["model"]},
    },
    "workers": 1,
}


def play(name, out, **more):
    return fedopt.simulate(**RUNS[name], rounds=ROUNDS, device="cpu", out=out, resume=True, **more)


def stop(row):
    if row["round"] == STOPPED_AFTER:
        raise KeyboardInterrupt


if __name__ == "__main__":
    for name in RUNS:
        with contextlib.suppress(KeyboardInterrupt):
            play(name, name, callbacks=[stop])
        play(name, shutil.copytree(name, "finished"))
        shutil.move("finished/model.safetensors", f"{name}/final.safetensors")
        shutil.move("finished/metrics.jsonl", f"{name}/final.jsonl")
        shutil.rmtree("finished")
    fedopt.sweep(**STUDY, out="study")
    for path in Path().rglob("config.yaml"):
        path.write_text(path.read_text().replace(str(Path.cwd()), "HERE"))
    for path in Path().rglob(".lock"):
        path.unlink()
