"""Clients' own models, and validation at the sites, over gRPC."""

import json

import pytest
import torch
from safetensors.torch import load_file

import fedopt
from tests.deployment.lab import all_exit
from tests.deployment.test_same_result import SKEWED, assert_like_simulation, write_site

PERSONAL = "personal=3.* data.validation=0.2 partition.local_test=0.2 partition.unseen=0.3"


@pytest.mark.parametrize(
    "words",
    [
        f"{PERSONAL} finetune.steps=2",
        f"{PERSONAL} server.keep_best=true rounds=8 client.epochs=3 client.optimizer.lr=1",  # round 6 is best
        pytest.param(
            "partition.unseen=0.3 server.sampler=power-of-choice server.clients_per_round=1",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_each_client_is_tested_and_left_with_its_simulated_model(lab, words):
    settings = [*SKEWED, "algorithm=fedavg", "data.train_examples=120", *words.split()]
    clients = [lab.client(index, "--save", f"{index}.safetensors") for index in range(3)]
    all_exit(lab.start("simulate", *settings, "--out", "simulated"), lab.server(*settings), *clients)
    assert_like_simulation(lab)
    assert "unseen_accuracy" in lab.rows()[-1]
    simulated = fedopt.simulate(lab.folder / "simulated/config.yaml")
    for index in range(3):
        saved = load_file(lab.folder / f"{index}.safetensors")
        torch.testing.assert_close(saved, dict(simulated.client_model(index).state_dict()), atol=2e-5, rtol=0)


def test_sites_validate_stop_early_and_calibrate_as_their_simulation_does(lab):
    for seed, name in enumerate("ab"):
        write_site(lab.folder / f"sites/{name}.csv", seed, ["age", "colour", "outcome"], list("rgbcmyk"), 80)
    settings = ["data=table", "data.label=outcome", "data.validation=0.3", "model=mlp", "algorithm=fedavg"]
    settings += ["client.optimizer=adam", "client.optimizer.lr=0.01", "server.early_stopping.patience=3"]
    settings += ["server.keep_best=true", "server.calibrate=true", "deployment.clients=2"]
    sites = [lab.client(name, "--data", f"sites/{name}.csv") for name in "ab"]
    simulation = lab.start("simulate", *settings, "data.path=sites", "--out", "simulated")
    all_exit(simulation, lab.server(*settings), *sites)
    assert_like_simulation(lab)
    last = lab.rows()[-1]
    assert last["best_round"] < last["round"] < 100 and "temperature" in last
    deployed, simulated = (
        json.loads((lab.folder / out / "initial.json").read_text()) for out in ("run", "simulated")
    )
    assert {key: deployed[key] for key in simulated} == pytest.approx(simulated)
