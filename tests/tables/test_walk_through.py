"""The commands in docs/tables.md, as they stand, and the four hospitals of the UCI files."""

import io
import re
import runpy
import shlex
import shutil
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split

import fedopt
from fedopt.config.files import read_arguments
from fedopt.config.resolve import resolve
from tests.deployment.lab import Lab
from tests.tables.support import tensors

ROOT = Path(__file__).parents[2]
HEART = ROOT.parent / "shared/data/heart-disease"
needs_heart = pytest.mark.skipif(not HEART.exists(), reason="needs the UCI Heart Disease files")


def test_the_analysts_walk_through(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples/hospitals", tmp_path / "examples/hospitals")
    with closing(Lab(tmp_path)) as lab:
        page = (ROOT / "docs/tables.md").read_text().replace("127.0.0.1:7443", lab.address)
        simulated, deployed = (block.splitlines() for block in re.findall(r"```sh\n(.*?)```", page, re.S)[:2])
        _, script, folder = shlex.split(simulated[0])
        runpy.run_path(tmp_path / script)["main"](tmp_path / folder)
        for line in simulated[1:] + deployed:
            party = lab.start(*shlex.split(line.removesuffix("&"))[1:])
            if not line.endswith("&"):
                party.exits()
        for party in lab.parties:
            party.exits()
            assert party is lab.parties[1] or not re.search(r"P\d{6}", party.log)

        # Not the weights: Muon magnifies rounding in what all classes' scores share, which softmax drops.
        east = tmp_path / "demo/sites/east.csv"
        both = (fedopt.predict(tmp_path / "demo" / run, east) for run in ("deployed", "run"))
        pd.testing.assert_frame_equal(*both, atol=2e-5, rtol=0)
        assert (
            lab.rows("demo/deployed")[-1]["test_accuracy"] == lab.rows("demo/run")[-1]["test_accuracy"] > 0.75
        )
        answers = pd.read_csv(io.StringIO(lab.parties[1].log))
    shown = pd.read_csv(io.StringIO(re.search(r"```csv\n(.*?)```", page, re.S)[1]))
    pd.testing.assert_frame_equal(answers.iloc[: len(shown), :2], shown.iloc[:, :2])
    assert list(answers) == list(shown) and len(answers) == 5

    monkeypatch.chdir(tmp_path)
    plain = {}
    exec(re.findall(r"```python\n(.*?)```", (ROOT / "docs/predict.md").read_text(), re.S)[1], plain)
    ours = fedopt.predict("demo/run", plain["patient"]).filter(like="probability")
    np.testing.assert_allclose(plain["probabilities"].detach(), ours, atol=1e-6)


def heart_settings(*words):
    return read_arguments([str(ROOT / "examples/heart_disease/config.yaml"), f"data.path={HEART}", *words])


@needs_heart
def test_the_heart_disease_config_gives_flambys_rows():
    ages = [[], []]
    for path in sorted(HEART.glob("*.data")):
        rows = pd.read_csv(path, header=None, na_values="?").drop(columns=[10, 11, 12]).dropna()
        ill = rows[13] > 0
        strata = ill if ill.value_counts().min() > 2 else None
        parts = train_test_split(rows[0], train_size=0.66, random_state=43, stratify=strata)
        for side, part in zip(ages, parts, strict=True):
            side.extend(part.sort_index())
    corpus = resolve(heart_settings()).data.load(0)
    train, test = tensors(corpus.train), tensors(corpus.local_test.examples)
    for side, sample in zip(ages, (train, test), strict=True):
        expected = (side - np.mean(ages[0])) / np.std(ages[0])
        np.testing.assert_allclose(sample.inputs[:, 0], expected, atol=1e-6)
    assert (len(train.targets), len(test.targets)) == (486, 254)
    assert LogisticRegression().fit(*train[:2]).score(*test[:2]) == pytest.approx(0.795, abs=0.01)


@needs_heart
def test_four_hospitals_come_within_a_point_of_pooled_training():
    assert fedopt.simulate(**heart_settings()).history[-1]["test_accuracy"] >= 0.785
