import csv
import io
import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import fedopt
from fedopt.core.errors import InputError
from fedopt.core.spreadsheet import to_csv
from tests.support import random_clients
from tests.tables.support import clinic, save, table, tensors

NET = """
from torch import nn

def build(in_features, outputs, bias):
    return nn.Linear(in_features, outputs, bias)
"""


def train(folder, frame, data=(), **settings):
    source = table(save(folder / "t.csv", frame), test_path=folder / "t.csv", **dict(data))
    settings = {"model": "linear", "rounds": 3, "partition": {"clients": 2}, **settings}
    return fedopt.simulate(data=source.dump(), out=folder / "run", **settings)


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    return train(tmp_path_factory.mktemp("clinic"), clinic())


@pytest.mark.parametrize("loss", [None, "logistic", "hinge", lambda s, y: nn.functional.nll_loss(s, y)])
def test_predictions_give_the_logged_accuracy(tmp_path, loss):
    result = train(tmp_path, clinic(), loss=loss)
    frame = fedopt.predict(result.folder, tmp_path / "t.csv")
    assert (frame.prediction == frame.outcome).mean() == pytest.approx(result.history[-1]["test_accuracy"])
    if loss in (None, "logistic"):
        right = np.where(frame.outcome == "Ill", frame.probability_Ill, frame.probability_Well)
        assert -np.log(right).mean() == pytest.approx(result.history[-1]["test_loss"], rel=1e-4)
    assert ("probability_Ill" in frame) == (loss != "hinge")


def test_new_rows_in_any_form_give_the_same_answers(result, tmp_path):
    rows = clinic(6, seed=5).drop(columns="outcome")
    expected = fedopt.predict(result, rows)
    assert list(expected) == ["prediction", "probability_Ill", "probability_Well"]
    untidy = rows[rows.columns[::-1]].rename(columns=str.upper).to_csv(index=False, sep=";", decimal=",")
    for given in (save(tmp_path / "new.csv", f"New patients\n{untidy}"), rows.to_dict("records")):
        pd.testing.assert_frame_equal(fedopt.predict(result.folder, given), expected)
    pd.testing.assert_frame_equal(fedopt.predict(result, rows[4:5]), expected[4:5])


def test_gaps_and_new_categories_get_an_answer_and_a_lost_column_does_not(result, caplog):
    assert len(fedopt.predict(result, {"age": None, "bmi": "?", "cost": 1, "ward": "Moon"})) == 1
    assert "'Moon'" in caplog.text
    with pytest.raises(InputError, match="no column 'bmi'"):
        fedopt.predict(result, clinic().drop(columns="bmi"))


def test_headerless_rows_need_no_label(tmp_path):
    result = train(tmp_path, clinic().to_csv(index=False, header=False), {"names": list(clinic())})
    new = save(tmp_path / "new.csv", clinic().drop(columns="outcome").to_csv(index=False, header=False))
    assert list(fedopt.predict(result, new).prediction) == list(fedopt.predict(result, clinic()).prediction)


@pytest.mark.parametrize(("offset", "unit"), [(0, 1e-9), (1e9, 1e4)])
def test_regression_on_any_scale(tmp_path, offset, unit):
    frame = clinic(200).assign(outcome=lambda rows: offset + unit * (rows.age + rows.cost / 100))
    result = train(tmp_path, frame, rounds=30, algorithm="fedavg")
    errors = fedopt.predict(result.folder, frame).prediction - frame.outcome
    assert errors.abs().max() < 0.02 * frame.outcome.std()


def test_the_loss_says_whether_whole_numbers_are_classes(tmp_path):
    frame = clinic().assign(outcome=[1, 2, 3, 7] * 10)
    assert set(fedopt.predict(train(tmp_path / "a", frame), frame).prediction) <= {1, 2, 3, 7}
    assert fedopt.predict(train(tmp_path / "b", frame, loss="squared"), frame).prediction.dtype == float


def test_the_model_loads_in_plain_torch(result):
    model = nn.Sequential(nn.Flatten(), nn.Linear(6, 2))
    model.load_state_dict(load_file(result.folder / "model.safetensors"))
    inputs = tensors(result.config.data.load(0).train).inputs
    expected = fedopt.predict(result.folder, clinic()).filter(like="probability").to_numpy()
    np.testing.assert_allclose(model(inputs).softmax(1).detach(), expected, atol=1e-6)
    assert torch.equal(fedopt.load_model(result.folder)(inputs), model(inputs))


def test_a_run_predicts_after_its_data_and_code_have_moved(tmp_path):
    home = tmp_path / "home"
    result = train(home, clinic(), model={"name": f"{save(home / 'net.py', NET)}:build", "bias": False})
    moved = shutil.move(home, tmp_path / "moved")
    frame = fedopt.predict(moved / "run", clinic(), model=f"{moved / 'net.py'}:build")
    pd.testing.assert_frame_equal(frame, fedopt.predict(result, clinic()))


def test_a_runs_config_repeats_it_from_any_folder(tmp_path, monkeypatch):
    save(
        tmp_path / "t.csv", clinic().rename(columns={"outcome": "on"}).replace({"Ill": "no", "Well": "1e-3"})
    )
    save(tmp_path / "net.py", NET)
    data = "{name: table, path: t.csv, label: on, classes: [no, '1e-3']}"
    config = save(
        tmp_path / "c.yaml", f"rounds: 2\ndata: {data}\nmodel: {{name: 'net.py:build', bias: true}}"
    )
    first = fedopt.simulate(config, out=tmp_path / "run")
    monkeypatch.chdir(tmp_path / "run")
    torch.testing.assert_close(fedopt.simulate("config.yaml").model.state_dict(), first.model.state_dict())
    assert set(fedopt.predict(".", "../t.csv").prediction) <= {"no", "1e-3"}


def test_arrays_and_a_module_from_python(tmp_path):
    clients, module = random_clients([9, 9]), nn.Sequential(nn.LazyLinear(3), nn.Dropout()).double()
    result = fedopt.simulate(model=module, clients=clients, rounds=1, out=tmp_path / "run")
    inputs = clients[0][0]
    np.save(tmp_path / "new.npy", inputs.numpy())
    frame = fedopt.predict(result.folder, tmp_path / "new.npy", model=module)
    assert list(frame.prediction) == result.model(inputs).argmax(1).tolist()
    with pytest.raises(InputError, match="Pass it again"):
        fedopt.predict(result.folder, inputs)
    with pytest.raises(InputError, match="does not fit this model"):
        fedopt.predict(result.folder, inputs, model=nn.Linear(2, 2))
    with pytest.raises(InputError, match=r"shape \[9, 5\]"):
        fedopt.predict(result, inputs[:, :5])
    with pytest.raises(InputError, match="not a run folder"):
        fedopt.predict(tmp_path, inputs)


def test_several_outputs_and_a_label_at_each_position():
    numbers = fedopt.simulate(model="linear", clients=[(torch.randn(8, 4), torch.randn(8, 2))], rounds=1)
    assert list(fedopt.predict(numbers, torch.randn(3, 4))) == ["prediction", "prediction_2"]
    tokens = torch.arange(40).view(8, 5) % 7
    tagger = fedopt.simulate(model=nn.Embedding(7, 3), clients=[(tokens, tokens % 3)], rounds=1)
    tags = list(map(json.loads, fedopt.predict(tagger, tokens).prediction))
    assert tags == tagger.model(tokens).argmax(2).tolist()


def test_users_text_stays_text_in_a_spreadsheet(tmp_path):
    result = train(tmp_path, clinic().replace({"Ill": "=1+1", "Well": "@well"}))
    notes = ["=A1", " +A1", "-2.5", "a\r=A1", "007", None]
    rows = clinic(6).drop(columns="outcome").assign(**{"-note": notes, "prediction": "old"})
    header, *body = csv.reader(io.StringIO(to_csv(fedopt.predict(result, rows)), newline=""))
    assert header[:3] == ["'-note", "input_prediction", "prediction"]
    assert [row[0] for row in body] == ["'=A1", "' +A1", "-2.5", "a\n=A1", "007", ""]
    assert {row[2] for row in body} <= {"'=1+1", "'@well"}
