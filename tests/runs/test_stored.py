"""Folders that an earlier release wrote resume to the result that it reached itself."""

import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file

import fedopt
from fedopt.core.run_files import read_rows
from tests.runs.stored_runs import RUNS, STUDY, play
from tests.support import assert_same_state


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).parents[1] / "stored/simulations", tmp_path, dirs_exist_ok=True)
    for path in tmp_path.rglob("config.yaml"):
        path.write_text(path.read_text().replace("HERE", str(tmp_path)))
    monkeypatch.chdir(tmp_path)


def assert_final(result, name):
    assert_same_state(result.model, load_file(f"{name}/final.safetensors"), 1e-5)
    for row, expected in zip(result.history, read_rows(Path(name, "final.jsonl")), strict=True):
        for key in expected.keys() & {
            "clients",
            "train_loss",
            "test_loss",
            "test_accuracy",
            "local_test_loss",
        }:
            assert row[key] == pytest.approx(expected[key], abs=1e-5)


@pytest.mark.parametrize("name", RUNS)
def test_the_call_that_started_a_run_resumes_it(name):
    assert_final(play(name, name), name)
    assert_final(play(name, name), name)  # now from what this release wrote


@pytest.mark.parametrize("name", ["auto", "table", "table-mlp", "file"])
def test_its_own_config_resumes_it(name):
    assert_final(fedopt.simulate(f"{name}/config.yaml", out=name, resume=True), name)


def test_a_finished_run_without_its_checkpoint_is_refused():
    folder = next(Path("study/runs").iterdir())
    (folder / "checkpoint.safetensors").unlink()
    with pytest.raises(fedopt.InputError, match=r"checkpoint\.safetensors is missing"):
        fedopt.simulate(folder / "config.yaml", out=folder, resume=True)


def test_a_study_keeps_its_runs_until_their_code_is_edited():
    before = fedopt.load_study("study")
    for trial in before.trials[1:4]:  # as if killed before it could say so
        (trial.folder / "outcome.json").unlink()
    for _ in range(2):
        after = fedopt.sweep(**STUDY, out="study")
        assert [trial.folder for trial in after.trials] == [trial.folder for trial in before.trials]
        assert set(after.runs["status"]) == {"done"}
    Path("net.py").write_text(Path("net.py").read_text().replace("5, 3", "5, 3, bias=False"))
    fedopt.sweep(**STUDY, out="study")
    assert len(list(Path("study/runs").iterdir())) == len(before.trials) + 1
