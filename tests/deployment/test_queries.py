"""`describe`, `evaluate` and `client --save` over standing sites, as real processes."""

import json

import pandas as pd
import pytest

import fedopt
from fedopt.analysis.evaluating import evaluate
from tests.deployment.lab import all_exit, steered
from tests.tables.support import clinic, save, sites

DATA = ["data=table", "data.label=outcome", "data.split_column=part"]


def ask(lab, command, *words, out):
    party = lab.start(command, *words, "--listen", lab.address, "--insecure", "--out", out)
    party.exits()
    return party


def test_sites_are_described_and_score_their_own_models(lab):
    frames = {
        name: clinic(90, seed).assign(part=["train", "train", "test"] * 30) for seed, name in enumerate("abn")
    }
    folder = sites(lab.folder / "sites", **frames)
    policy = save(lab.folder / "policy.yaml", "min_examples: 10")
    for name in frames:
        lab.client(
            name, "--data", folder / f"{name}.csv", "--policy", policy, "--stay", "--save", f"{name}.st"
        )

    ask(lab, "describe", *DATA, "deployment.clients=3", out="asked")
    lab.start("describe", *DATA, f"data.path={folder}", "--out", "simulated").exits()
    for name in ("cells.csv", "columns.csv"):
        assert (lab.folder / "asked" / name).read_text() == (lab.folder / "simulated" / name).read_text()

    training = ["model=mlp", "algorithm=fedper", "rounds=3", "deployment.sites=[a,b]"]
    lab.server(*DATA, *training).exits()
    scoring = ask(lab, "evaluate", "run", "deployment.clients=3", "--all-rows", "n", out="scored")
    result = json.loads(scoring.says(r'\{"loss".*')[0])
    assert {site: own["examples"] for site, own in result["sites"].items()} == {"a": 30, "b": 30, "n": 90}
    own = [result["sites"][site]["loss"] for site in "ab"]
    assert sum(own) / 2 == pytest.approx(lab.rows()[-1]["test_loss"], 1e-5)
    assert result["sites"]["n"]["loss"] == pytest.approx(
        evaluate(lab.folder / "run", frames["n"])["loss"], 1e-5
    )
    cells = [
        count for site in result["sites"].values() for row in site["confusion"]["counts"] for count in row
    ]
    assert not {1, 2} & set(cells) and (lab.folder / "scored/report.html").exists()

    saved, tested = lab.folder / "a.st", frames["a"].query("part == 'test'")
    assert evaluate(saved, tested)["loss"] == pytest.approx(own[0], 1e-5)
    assert evaluate(lab.folder / "run", tested)["loss"] != pytest.approx(own[0], 1e-3)
    assert list(fedopt.predict(saved, tested).prediction.isin(["Ill", "Well"])) == [True] * 30
    refused = lab.start("evaluate", "run", "--listen", lab.address, "--insecure", "--all-rows", "a")
    refused.exits(2, "a trained the model")


@pytest.mark.slow
def test_shares_of_a_built_in_set_are_described_and_scored(lab):
    settings = steered(2, "rounds=1", "partition.local_test=0.2")
    run = fedopt.simulate(
        model="linear", rounds=1, partition={"clients": 2, "local_test": 0.2}, out=lab.folder / "run"
    )
    clients = [lab.client(0), lab.client(1)]
    ask(lab, "describe", *settings, "deployment.clients=2", out="asked")
    all_exit(*clients)
    assert pd.read_csv(lab.folder / "asked/cells.csv")["count"].sum() == 1437

    clients = [lab.client(0), lab.client(1)]
    ask(lab, "evaluate", "run", "deployment.clients=2", out="scored")
    all_exit(*clients)
    result = json.loads((lab.folder / "scored/evaluation.json").read_text())
    assert result["loss"] == pytest.approx(run.history[-1]["local_test_loss"], 1e-5)
