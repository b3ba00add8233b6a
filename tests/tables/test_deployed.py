"""Real servers and sites whose files change between two starts."""

import json
import shutil
from contextlib import closing

import numpy as np
import pandas as pd
import pytest

from tests.deployment.lab import Lab, all_exit
from tests.tables.support import save
from tests.tables.test_holdout import STORED

TABLE = ["data=table", "data.label=outcome"]


@pytest.fixture
def lab(tmp_path):
    with closing(Lab(shutil.copytree(STORED, tmp_path / "lab"))) as lab:
        yield lab


def start(lab, names, *words, out="run"):
    server = lab.server(*TABLE, f"deployment.clients={len(names)}", *words, out=out)
    return server, *(lab.client(name, "--data", f"sites/{name}.csv") for name in names)


def test_a_file_that_changed_does_not_inflate_the_figures(lab):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(251, 400)).round(3)).add_prefix("x")
    frame["outcome"] = rng.integers(2, size=251)  # noise, which a linear model of this width learns by heart
    save(lab.folder / "sites/a.csv", frame[:250])
    all_exit(*start(lab, "a", "rounds=10"))
    assert lab.rows()[-1]["train_loss"] < 0.2

    save(lab.folder / "sites/a.csv", frame[::-1])
    all_exit(*start(lab, "a", "rounds=1", "seed=1", "server.warm_start=run", out="later"))
    frame.loc[:200, "x0"] += 0.001
    save(lab.folder / "sites/a.csv", frame)
    all_exit(*start(lab, "a", "rounds=11", "--resume"))
    assert max(row["test_accuracy"] for row in (lab.rows()[-1], *lab.rows("later"))) < 0.75
    before, after = (json.loads((lab.folder / out / "run.json").read_text()) for out in ("run", "later"))
    assert before["description"] == after["description"]


def test_a_stored_run_resumes_on_its_own_rows_alone(lab):
    path = lab.folder / "sites/a.csv"
    rows = path.read_text()
    path.write_text(rows + "a10,0.5,EU,1\n")
    server, *sites = start(lab, "ab", "rounds=2", "--resume", out="deployed")
    server.exits(2, "not those of the earlier run")
    for site in sites:
        site.kill()
    path.write_text(rows)
    all_exit(*start(lab, "ab", "rounds=2", "--resume", out="deployed"))
    expected = json.loads((STORED / "test_loss_of_round_2.json").read_text())["deployed"]
    assert lab.rows("deployed")[-1]["test_loss"] == pytest.approx(expected, rel=1e-5)
