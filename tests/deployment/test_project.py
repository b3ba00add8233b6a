"""The project of docs/deployment.md, played by real processes over TLS."""

import json
import re
import shutil
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from fedopt.core.messages import TaskKind
from fedopt.transport.audit import ANSWERS, REPLIES
from tests.deployment.lab import all_exit, until
from tests.deployment.test_same_result import HEART

ROOT = Path(__file__).parents[2]
CONFIG, POLICY = (ROOT / "examples/heart_disease" / name for name in ("config.yaml", "policy.yaml"))
PAGE = (ROOT / "docs/deployment.md").read_text()
HOSPITALS = ["cleveland", "hungarian", "switzerland", "va"]
COLUMNS = "age,sex,cp,trestbps,chol,fbs,restecg,thalach,exang,oldpeak,slope,ca,thal,num".split(",")  # noqa: SIM905


def patients(name):
    """The UCI file, or made-up patients in its form where that is not at hand."""
    if HEART.exists():
        return pd.read_csv(HEART / f"processed.{name}.data", names=COLUMNS, dtype=str)
    rng = np.random.default_rng(list(name.encode()))
    frame = pd.DataFrame(rng.integers(0, 3, (240, len(COLUMNS))), columns=COLUMNS)
    frame["age"], frame["thalach"] = rng.integers(30, 80, 240), rng.integers(90, 190, 240)
    frame["chol"] = 0 if name == "switzerland" else rng.integers(150, 350, 240)
    frame["num"] = (3 * frame.age - frame.thalach + rng.normal(0, 20, 240) > 25).astype(int)
    return frame


def documented():
    """The names in the last column of the page's table of what leaves a site."""
    table = PAGE.partition("## What leaves a site")[2].partition("\n## ")[0]
    cells = [row.rstrip("| ").rpartition("|")[2] for row in table.splitlines() if row.startswith("|")]
    return set(re.findall(r"`([^`]+)`", "".join(cells[1:])))


def test_the_table_of_what_leaves_has_all_that_an_audit_log_can_name():
    fixed = {"greeting", "summary", "acceptance", "model signature", "failure", "refusal"}
    assert documented() == {*fixed, *REPLIES.values(), *ANSWERS.values()}
    assert REPLIES.keys() == set(TaskKind)


def test_a_consortium_goes_from_keys_to_predictions_without_restarting_a_client(lab):
    frames = {name: patients(name) for name in HOSPITALS}
    frames["east"], frames["cleveland"] = frames["cleveland"][:90], frames["cleveland"][90:]
    for name, frame in frames.items():
        frame.to_csv(lab.folder / f"{name}.csv", index=False)

    lab.start("certs", "--hosts", "127.0.0.1", "--out", "credentials").exits()
    all_exit(*(lab.start("certs", "--request", name, "--out", f"at-{name}") for name in frames))
    requests = [word for name in frames for word in ("--sign", f"at-{name}/{name}.csr")]
    lab.start("certs", *requests, "--out", "credentials").exits()
    for name in frames:
        assert not (lab.folder / "credentials" / name / "key.pem").exists()
        shutil.copytree(lab.folder / "credentials" / name, lab.folder / f"at-{name}", dirs_exist_ok=True)
    lab.secure = True

    def site(name, *words):
        own = ["--data", f"{name}.csv", "--policy", POLICY, *words]
        return lab.client(name, *own, proof=["--credentials", f"at-{name}"])

    def ask(command, *words, out):
        server = ["--listen", lab.address, "--credentials", "credentials/server", "--out", out]
        return lab.start(command, *words, *server)

    sites = [site(name, "--stay", "--save", f"at-{name}/model.safetensors") for name in frames]
    four = f"deployment.sites=[{','.join(HOSPITALS)}]"
    described = ask("describe", CONFIG, four, out="description")
    described.exits(saying="chol.*switzerland|switzerland.*chol")
    assert set(pd.read_csv(lab.folder / "description/columns.csv").site) >= set(HOSPITALS)

    refused = ask(
        "server", CONFIG, four, "data.label=thal", "data.ignore=[]", "data.classes=null", out="thal"
    )
    refused.exits(1, "Client cleveland: its policy does not allow the label 'thal'")

    studies = {"fedavg": ["algorithm=fedavg"], "scaffold": ["algorithm=scaffold"], "auto": []}
    for out, words in studies.items():
        started, server = time.monotonic(), ask("server", CONFIG, four, "rounds=6", *words, out=out)
        lab.reaches(1, out)
        assert out == "fedavg" or time.monotonic() - started < 5
        server.exits()
        assert [row["clients"] for row in lab.rows(out)] == [4] * 6 and lab.rows(out)[-1][
            "test_accuracy"
        ] > 0.7

    scored = ask("evaluate", "auto", "deployment.sites=[east]", "--all-rows", "east", out="at-fifth")
    scored.exits()
    figures = pd.read_json(lab.folder / "at-fifth/evaluation.json", typ="series")
    assert list(figures["sites"]) == ["east"] and figures["examples"] > 80 and figures["auc"] > 0.75

    frames["va"].drop(columns="num").to_csv(lab.folder / "new.csv", index=False)
    until(lambda: sites[3].log.count("the model is in") == 3, "three models")
    at_site, at_server = (lab.start("predict", run, "new.csv") for run in ("at-va/model.safetensors", "auto"))
    all_exit(at_site, at_server)
    assert at_site.log == at_server.log and len(re.findall("healthy|disease", at_site.log)) >= len(
        frames["va"]
    )

    assert all(party.process.is_alive() and "Traceback" not in party.log for party in sites)
    check_audit_logs(lab, studies)


def check_audit_logs(lab, studies):
    sent = {name: [line for line in lab.audit(name) if "what" in line] for name in ("va", "east")}
    names = {name: {line["what"] for line in lines} for name, lines in sent.items()}
    assert names["east"] == {"greeting", "evaluation"}
    expected = {"greeting", "statistics", "refusal", "summary", "model signature", "update", "test metrics"}
    assert expected <= names["va"] <= documented()
    disclosed = json.dumps([line.get("content") for line in sent["va"]])
    assert '"chol"' in disclosed and not re.search('"(slope|ca|thal)"', disclosed)
    for out in studies:
        at_server = lab.audit(out=out)
        own = [line for line in sent["va"] if line["study"] == at_server[0]["study"]]
        assert {line["digest"] for line in own + at_server} == {at_server[0]["digest"]}
        received = [line for line in at_server if line["event"] == "asked" and "va" in line["received"]]
        assert [(line["what"], line["round"], line["received"]["va"]) for line in received] == [
            (line["what"], line["round"], pytest.approx(line["bytes"], abs=16))
            for line in own
            if "round" in line
        ]
        assert [line["event"] for line in (at_server[0], at_server[-1])] == ["started", "ended"]
