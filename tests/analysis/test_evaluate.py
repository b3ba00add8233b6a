"""A finished model's figures on files and on data in memory, against scikit-learn."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from sklearn import metrics as oracle
from torch.nn import functional as F
from torch.utils.data import TensorDataset

import fedopt
from fedopt.analysis.evaluating import evaluate
from fedopt.core.files import write_model
from fedopt.runs.saved import write_saved_model
from tests.support import random_clients
from tests.tables.support import clinic, save, sites


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    data = {
        "name": "table",
        "path": sites(folder / "sites", a=clinic(80), b=clinic(60, 1)),
        "label": "outcome",
    }
    return fedopt.simulate(data=data, rounds=2, algorithm="fedavg", out=folder / "run")


def test_a_table_scores_as_scikit_learn_scores_its_predictions(trained, tmp_path):
    frame = clinic(300, seed=7)
    answers, well = fedopt.predict(trained, frame), frame.outcome == "Well"
    result = evaluate(trained.folder, save(tmp_path / "new.csv", frame), out=tmp_path / "out")
    assert result["accuracy"] == pytest.approx(oracle.accuracy_score(frame.outcome, answers.prediction))
    assert result["loss"] == pytest.approx(oracle.log_loss(well, answers.probability_Well), 1e-5)
    assert result["auc"] == pytest.approx(oracle.roc_auc_score(well, answers.probability_Well), abs=1e-3)
    assert (
        result["confusion"]["counts"] == oracle.confusion_matrix(frame.outcome, answers.prediction).tolist()
    )
    low, high = result["intervals"]["accuracy"]
    assert low < result["accuracy"] < high and result["examples"] == 300
    assert (result["sites"], result["notes"]) == ({}, [])
    assert json.loads((tmp_path / "out/evaluation.json").read_text()) == result == evaluate(trained, frame)
    assert "Calibration" in (tmp_path / "out/report.html").read_text()


def test_sites_come_from_a_folder_or_a_dict_and_training_rows_are_named(trained):
    folder = trained.config.data.path
    result = evaluate(trained.folder, folder)
    assert {site: own["examples"] for site, own in result["sites"].items()} == {"a": 80, "b": 60}
    assert result["sites"] == evaluate(trained, {"a": clinic(80), "b": folder / "b.csv"})["sites"]
    assert result["accuracy"] == pytest.approx(
        evaluate(trained, pd.concat([clinic(80), clinic(60, 1)]))["accuracy"]
    )
    assert "not test figures" in result["notes"][0]


def test_bad_input_is_named(trained):
    cases = {
        "no column 'outcome'": clinic().drop(columns="outcome"),
        "'Dead' is not one of the classes": clinic().assign(outcome="Dead"),
        "no labelled examples": clinic()[:0],
        "does not exist": "nowhere.csv",
    }
    for message, data in cases.items():
        with pytest.raises(fedopt.InputError, match=message):
            evaluate(trained, data)
    with pytest.raises(fedopt.InputError, match="is a run folder"):
        evaluate(trained, clinic(), out=trained.folder)


def test_a_saved_file_needs_nothing_else(trained, tmp_path):
    write_saved_model(tmp_path / "site.safetensors", trained.model, trained.config, trained.description)
    frame = clinic(50, seed=3)
    pd.testing.assert_frame_equal(
        fedopt.predict(tmp_path / "site.safetensors", frame), fedopt.predict(trained, frame)
    )
    assert evaluate(tmp_path / "site.safetensors", frame) == evaluate(trained, frame)
    write_model(tmp_path / "bare.safetensors", trained.model)
    with pytest.raises(fedopt.InputError, match="without their encoding"):
        fedopt.predict(tmp_path / "bare.safetensors", frame)


def test_a_regression_is_scored_in_the_labels_unit(tmp_path):
    frame = clinic(90).assign(site=list("xyz") * 30)
    data = {"name": "table", "path": save(tmp_path / "t.csv", frame), "label": "cost", "site_column": "site"}
    run = fedopt.simulate(data=data, rounds=1)
    result, errors = evaluate(run, frame, metrics=["mae"]), fedopt.predict(run, frame).prediction - frame.cost
    assert result["rmse"] == pytest.approx(np.sqrt(np.square(errors).mean()), 1e-5)
    assert result["sites"]["y"]["mae"] == pytest.approx(errors[frame.site == "y"].abs().mean(), 1e-5)


def test_arrays_datasets_and_a_loss_from_python(tmp_path):
    def loss(outputs, targets):
        return F.cross_entropy(outputs, targets, label_smoothing=0.1)

    *clients, (x, y) = random_clients([20, 20, 30], dtype=torch.float32)
    run = fedopt.simulate(
        clients=clients, test=(x, y), model="linear", loss=loss, rounds=1, out=tmp_path / "run"
    )
    np.savez(tmp_path / "test.npz", x=x, y=y)
    for data in ((x, y), TensorDataset(x, y), list(zip(x, y, strict=True)), tmp_path / "test.npz"):
        result = evaluate(run.folder, data, loss=loss)
        assert result["loss"] == pytest.approx(run.history[-1]["test_loss"], 1e-5)
        assert result["accuracy"] == run.history[-1]["test_accuracy"]
    with pytest.raises(fedopt.SettingsError, match="Pass it again"):
        evaluate(run.folder, (x, y))


def test_a_built_in_picture_set_takes_a_folder_of_classes(tmp_path):
    run = fedopt.simulate(data={"train_examples": 200, "normalize": True}, model="linear", rounds=1)
    pictures = np.random.default_rng(0).integers(256, size=(12, 8, 8), dtype=np.uint8)
    labels = np.array([3, 7] * 6)
    for number, (picture, label) in enumerate(zip(pictures, labels, strict=True)):
        (tmp_path / str(label)).mkdir(exist_ok=True)
        Image.fromarray(picture).save(tmp_path / f"{label}/{number}.png")
    shares = fedopt.predict(run, pictures).filter(like="probability_").to_numpy()
    for data in (tmp_path, (pictures, labels)):
        assert evaluate(run, data)["loss"] == pytest.approx(-np.log(shares[range(12), labels]).mean(), 1e-5)
