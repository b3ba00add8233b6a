"""Columns that a site lacks, indicators of gaps, and inputs unlike the training rows."""

import numpy as np
import pytest

import fedopt
from tests.tables.support import clinic, save, sites, table, tensors


@pytest.mark.parametrize(
    "settings", [{}, {"features": ["age", "bmi", "cost", "ward"]}, {"categorical": "ward"}]
)
def test_a_column_that_a_site_lacks_is_as_if_it_were_empty(tmp_path, caplog, settings):
    a, b = clinic(), clinic(30, 1)
    empty = table(sites(tmp_path / "empty", a=a, b=b.assign(cost=None, ward=None)), **settings).load(0)
    lacking = table(sites(tmp_path / "lacking", a=a, b=b.drop(columns=["cost", "ward"])), **settings).load(0)
    assert tensors(lacking.train).inputs.equal(tensors(empty.train).inputs)
    assert "The column 'cost' is missing at site 'b'" in caplog.text
    assert len(table().read_inputs(b[["age", "bmi"]], lacking.description).examples) == 30
    with pytest.raises(fedopt.InputError, match="no column 'bmi'"):
        table().read_inputs(b[["age"]], lacking.description)


def test_a_misspelt_column_is_not_taken_for_two(tmp_path):
    folder = sites(tmp_path / "sites", a=clinic(), b=clinic(), c=clinic().rename(columns={"cost": "costs"}))
    with pytest.raises(fedopt.InputError, match=r"site 'c' has no column 'cost'.*'costs' is the same"):
        table(folder).load(0)
    with pytest.raises(fedopt.SettingsError, match=r"data\.missing: no table has a column 'bim'"):
        table(folder, missing={"bim": [0]}).load(0)


def test_gaps_carry_an_indicator(tmp_path):
    a, b = clinic(), clinic(30, 1).drop(columns="cost")
    folder = sites(tmp_path / "sites", a=a, b=b)
    splits = table(folder, indicate_gaps=True).load(0)
    names = [each["name"] for each in splits.description.encoding["features"]]
    assert names == ["age", "bmi", "bmi (missing)", "cost", "cost (missing)", "ward"]
    inputs = tensors(splits.train).inputs.numpy()
    assert [np.flatnonzero(inputs[:, place]).tolist() for place in (2, 4)] == [
        [3, 43],
        [*range(40, 70)],
    ]
    assert (
        tensors(table().read_inputs(a, splits.description).examples).inputs.tolist() == inputs[:40].tolist()
    )
    assert table(folder, indicate_gaps=["Age"]).load(0).description.input_shape == (7,)


def test_predict_points_out_what_is_far_from_the_training_rows(tmp_path, caplog):
    frame = clinic(200).assign(flag=[1] * 3 + [0] * 197)
    description = table(save(tmp_path / "t.csv", frame)).load(0).description
    table().read_inputs(frame, description)
    assert "far outside" not in caplog.text
    table().read_inputs(frame.assign(age=frame.age.mask(frame.index == 7, 400)), description)
    assert "row 8, column 'age': 400 is far outside what the model trained on" in caplog.text
