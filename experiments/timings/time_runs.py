"""Run folders, sweeps, reports, credentials and deployed rounds."""

import json
import statistics
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from stopwatch import case, command, timed
from torch import nn

import fedopt
from fedopt.core.files import read_tensors
from fedopt.core.run_files import CHECKPOINT
from fedopt.runs.folder import RunFolder

DEPLOYMENT_BENCHMARK = Path(__file__).parents[1] / "deployment_benchmark" / "run.py"
MODELS = "0.8 MB model, FedAdam", "45 MB model, FedAdam"
STUDIES = "2 runs of 5 rounds", "48 runs of 5 rounds"


def one_layer(large: bool) -> dict[str, Any]:
    """A run in which the model's size is all that takes time."""
    width = 1_125_000 if large else 20_000
    clients = [(torch.randn(10, width), torch.arange(10))]
    return {"model": nn.Linear(width, 10), "clients": clients, "algorithm": "fedadam", "rounds": 1}


def digits(clients: int, rounds: int) -> dict[str, Any]:
    return {
        "model": "linear",
        "algorithm": "fedavg",
        "partition": {"name": "iid", "clients": clients},
        "server": {"clients_per_round": clients},
        "rounds": rounds,
    }


def study(large: bool) -> dict[str, Any]:
    keys = {"base": digits(10, 5), "variants": ["fedavg", "ida"]}
    more = {"variants": ["fedavg", "ida", "fedadam", "fedprox"], "grid": {"client.epochs": [1, 2, 3]}}
    return {**keys, **more, "seeds": 4} if large else keys


@case("Write a checkpoint, in the background", *MODELS)
def checkpoint(large: bool, folder: Path) -> float:
    fedopt.simulate(**one_layer(large), out=folder / "run")
    state, _ = read_tensors(folder / "run" / CHECKPOINT)
    with closing(RunFolder(folder / "other", resume=False)) as run:
        return timed(lambda: (run.checkpoint(state), run.wait()), repeats=3)


@case("Resume a finished run, and save it again", *MODELS)
def resume(large: bool, folder: Path) -> float:
    settings = {**one_layer(large), "out": folder, "resume": True}
    fedopt.simulate(**settings)
    return timed(lambda: fedopt.simulate(**settings))


@case("What a run folder adds to a round", "10 clients a round", "1,000 clients a round")
def recording(large: bool, folder: Path) -> float:
    """Timed alone, because it is less than the difference between two runs."""
    seconds, append = [], RunFolder.append
    with patch.object(RunFolder, "append", lambda *given: seconds.append(timed(lambda: append(*given)))):
        fedopt.simulate(**digits(1000 if large else 10, 20), out=folder)
    return statistics.median(seconds)


@case("`fedopt sweep --no-report`", *STUDIES)
def sweep(large: bool, folder: Path) -> float:
    (folder / "study.yaml").write_text(json.dumps(study(large)))
    return command(folder, "sweep", "study.yaml", "--out", "study", "--no-report")


@case("`fedopt report`, a run", "10 rounds of 10 clients", "1,000 rounds of 100 clients")
def report_run(large: bool, folder: Path) -> float:
    fedopt.simulate(**(digits(100, 1000) if large else digits(10, 10)), out=folder)
    return command(folder, "report", ".")


@case("`fedopt report`, a study", *STUDIES)
def report_study(large: bool, folder: Path) -> float:
    fedopt.sweep(**study(large), out=folder)
    return command(folder, "report", ".")


@case("`fedopt certs`", "3 clients", "1,000 clients")
def certs(large: bool, folder: Path) -> float:
    names = ",".join(f"site-{index}" for index in range(1000 if large else 3))
    return command(folder, "certs", "--hosts", "localhost", "--clients", names, "--out", ".")


@case("A round over gRPC, 4 clients on loopback", "0.8 MB model", "45 MB model")
def deployed_round(large: bool, folder: Path) -> float:
    words = ["large", "--rounds", "10"] if large else ["small"]
    done = subprocess.run(
        [sys.executable, DEPLOYMENT_BENCHMARK, "--alone", *words], check=True, stdout=subprocess.PIPE
    )
    return json.loads(done.stdout)["fedopt"]["median"]
