"""No person or row is on both sides, in one run or in a run and the one that follows it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import fedopt
from fedopt.core import seeds
from fedopt.data.keys import MOST_DUPLICATES, content_keys
from tests.data.helpers import everything, load
from tests.tables.support import clinic, save, sites

STORED = Path(__file__).parents[1] / "stored/by_position"
FROZEN = {"rounds": 1, "client": {"optimizer": {"lr": 0}}}


def visits(people=120, each=4, column="patient_id"):
    """`who` numbers the person in the model's input. Labels are noise."""
    rng = np.random.default_rng(0)
    who = np.repeat(np.arange(people), each)
    frame = pd.DataFrame({column: [f"P{n}" for n in who], "who": who, "noise": rng.normal(size=len(who))})
    return frame.assign(outcome=rng.integers(2, size=people)[who]).sample(frac=1, random_state=0)


def table(path, **settings):
    return {"name": "table", "path": path, "label": "outcome", **settings}


def sides(dealt, column=-1):
    """One input's values among the training examples, then among each kind of held-out ones."""
    parts = [everything(each.examples, each.order) for each in (dealt.train, dealt.local_test) if each]
    parts += [everything(each) for each in (dealt.test, dealt.validation) if each]
    return [set(part.inputs.flatten(1)[:, column].tolist()) for part in parts]


def assert_apart(dealt, parts, people):
    found = sides(dealt)
    assert len(found) == parts and all(found)
    assert sum(map(len, found)) == len(set().union(*found)) == people


def test_labels_that_are_random_by_patient_score_as_chance(tmp_path):
    frame, rng = visits(200), np.random.default_rng(1)
    frame[[f"lab {n}" for n in range(30)]] = rng.normal(size=(200, 30))[frame.who]
    data = table(save(tmp_path / "t.csv", frame))
    result = fedopt.simulate(
        data=data, model="mlp", rounds=25, client={"epochs": 3}, partition={"clients": 1}
    )
    assert result.history[-1]["train_loss"] < 0.1 and result.history[-1]["test_accuracy"] < 0.7


@pytest.mark.parametrize(
    ("column", "settings"),
    [
        ("patient_id", {}),
        ("Patient ID", {"ignore": ["Patient ID"]}),
        ("MRN", {"features": ["who"]}),
        ("case_id", {}),
        ("Fall", {"group": "fall"}),
    ],
)
def test_a_person_stays_on_one_side_of_every_split(tmp_path, column, settings):
    frame = visits(column=column).assign(visit_id=range(480), hospital_id=[1, 2] * 240)
    data = table(save(tmp_path / "t.csv", frame), validation=0.2, **settings)
    assert_apart(load(data=data, partition={"name": "iid", "local_test": 0.2}), 4, 120)


def repeated_measurements(people=120, each=4):
    frame, rng = visits(people, each).sort_index(), np.random.default_rng(2)
    labs = rng.normal(size=(people, 5))[frame.who] + 0.2 * rng.normal(size=(len(frame), 5))
    frame[[f"lab {n}" for n in range(5)]] = labs
    return frame.assign(number=rng.permutation(people)[frame.who] + 1000)


@pytest.mark.parametrize(
    ("column", "source", "settings"),
    [
        ("PatNr", "number", {}),
        ("nhs_number", "number", {}),
        ("akte", "number", {}),
        ("pseudonym", "patient_id", {}),
        ("kennung", "patient_id", {}),
        ("chart", "number", {"ignore": ["chart"]}),
    ],
)
def test_people_are_found_whatever_their_column_is_called(tmp_path, column, source, settings):
    frame = repeated_measurements()
    frame = frame.assign(**{column: frame[source]}, visit_id=range(480), who=frame.who + 0.5)
    data = table(save(tmp_path / "t.csv", frame.drop(columns=["patient_id", "number"])), **settings)
    assert_apart(load(data=data), 2, 120)
    train, test = sides(load(data=data | {"find_people": "by-name"}))
    assert train & test


def test_a_quantity_that_the_other_columns_follow_is_not_taken_for_people(tmp_path, caplog):
    rng = np.random.default_rng(0)
    age = rng.integers(1, 90, 2000)
    frame = pd.DataFrame({f"size {n}": age + rng.normal(size=2000) for n in range(6)})
    dates = pd.to_datetime(age, unit="D").astype(str)
    load(data=table(save(tmp_path / "t.csv", frame.assign(age=age, seen=dates, outcome=age > 40))))
    assert "one person's" not in caplog.text


@pytest.mark.parametrize("settings", [{}, {"group": "patient_id"}])
@pytest.mark.parametrize("repeating", [120, 30])
def test_a_person_named_only_in_their_first_row_is_refused(tmp_path, settings, repeating):
    frame = repeated_measurements(each=2).drop(columns="number")
    frame = frame[(frame.who < repeating) | ~frame.who.duplicated()]
    merged = frame.assign(patient_id=frame.patient_id.mask(frame.patient_id.duplicated()))
    with pytest.raises(fedopt.InputError, match=r"line 3, column 'patient_id'.*merged cells"):
        load(data=table(save(tmp_path / "t.csv", merged), **settings))
    single = frame.drop_duplicates("who").assign(patient_id=lambda f: f.patient_id.mask(f.who % 9 == 5))
    assert_apart(load(data=table(save(tmp_path / "u.csv", single), **settings)), 2, 120)


@pytest.mark.parametrize(("data", "partition"), [({}, {}), ({"test_fraction": 0}, {"local_test": 0.2})])
def test_a_person_at_several_sites_stays_on_one_side(tmp_path, data, partition):
    frame = visits().assign(site=["a", "b"] * 240)
    folder = sites(tmp_path / "sites", **dict(iter(frame.drop(columns="site").groupby(frame.site))))
    for source in (table(folder), table(save(tmp_path / "t.csv", frame), site_column="site")):
        assert_apart(load(data=source | data, partition={"name": "natural", **partition}), 2, 120)


def test_small_sites_agree_on_the_people_that_they_share(tmp_path):
    frame = visits(10, 1)
    rows = pd.concat([frame.assign(site="a"), frame[:5].assign(site="b"), frame[:2].assign(site="c")])
    for seed in range(20):
        train, *test = sides(load(data=table(save(tmp_path / "t.csv", rows), site_column="site"), seed=seed))
        assert not train & set().union(*test)


@pytest.mark.parametrize("settings", [{"split_column": "part"}, {"split_seed": 0, "ignore": "part"}])
def test_the_users_own_split_may_not_divide_a_person(tmp_path, settings):
    data = table(save(tmp_path / "t.csv", visits().assign(part=["train", "test"] * 240)), **settings)
    with pytest.raises(fedopt.InputError, match=r"'patient_id'.* both training and test rows"):
        load(data=data)
    train, test = sides(load(data=data | {"group": False}))
    assert train & test


def test_pictures_of_one_patient_stay_together(tmp_path):
    for person in range(40):
        for number in range(4):  # one person's may be of both classes
            folder = tmp_path / ("ill" if person % 2 or not number else "well") / f"p{person}"
            folder.mkdir(parents=True, exist_ok=True)
            Image.new("L", (2, 2), person).save(folder / f"{number}.png")
    data = {"name": "images", "path": tmp_path, "layout": "classes", "validation": 0.2}
    assert_apart(load(data=data, partition={"clients": 2, "local_test": 0.2}), 4, 40)
    train, test, _ = sides(load(data=data | {"group": False}))
    assert train & test


@pytest.mark.parametrize("name", ["npz", "hf"])
def test_arrays_name_their_people(tmp_path, name):
    frame = visits()
    arrays = {"x": frame[["noise", "who"]].to_numpy(), "label": frame.outcome.to_numpy(), "who": frame.who}
    if name == "npz":
        np.savez(path := tmp_path / "set.npz", **arrays)
    else:
        pytest.importorskip("datasets").Dataset.from_dict(arrays).save_to_disk(path := tmp_path / "set")
    assert_apart(load(data={"name": name, "path": path, "group": "who", "validation": 0.2}), 3, 120)
    with pytest.raises(fedopt.InputError, match=r"data\.group"):
        load(data={"name": name, "path": path, "group": "whom", "inputs": "x"})


@given(st.lists(st.sampled_from([0, 1, 7, 2**63 + 5]), max_size=300))
def test_equal_examples_are_numbered_in_their_order(values):
    earlier = np.array([values[:row].count(value) for row, value in enumerate(values)], np.int64)
    hashes = np.array(values, np.uint64)
    expected = seeds.scramble(hashes, np.where(earlier < MOST_DUPLICATES, 0, earlier))
    assert np.array_equal(content_keys(hashes), expected)


def test_a_table_of_few_distinct_rows_has_each_on_both_sides(tmp_path):
    frame = pd.DataFrame({"dose": [1, 2, 3] * 60, "outcome": [0, 1, 1] * 60})
    train, test = sides(load(data=table(save(tmp_path / "t.csv", frame))))
    assert train == test and len(test) == 3


@pytest.mark.parametrize("seed", range(12))
def test_no_row_that_trained_is_tested_on_after_a_warm_start(tmp_path, seed):
    rng, named = np.random.default_rng(seed), seed % 2
    frame = visits(160, 1).assign(seen=[f"2020-01-{n % 28 + 1:02}" for n in range(160)])
    frame = frame if named else frame.drop(columns="patient_id")
    data = table(save(tmp_path / "t.csv", frame[:120]), validation=0.2, test_fraction=0.3, scale=False)
    first = {"data": data, "partition": {"name": "iid", "clients": 2, "local_test": 0.2}, "seed": seed}
    fedopt.simulate(**first, **FROZEN, out=tmp_path / "run")
    trained = sides(load(**first))[0]

    changed = pd.concat([frame.sample(frac=0.9, random_state=rng), frame.sample(20, random_state=rng)])
    changed = changed.assign(outcome=rng.permutation(changed.outcome), extra=1)
    if named:
        changed["noise"] += 1
    later = data | {"path": save(tmp_path / "u.csv", changed), "test_fraction": rng.choice([0.2, 0.3]).item()}
    partition = {"name": "dirichlet", "clients": 3, "local_test": 0.2, "min_size": 1}
    _, *held = sides(load(data=later, partition=partition, seed=99, server={"warm_start": tmp_path / "run"}))
    assert len(held) == 3 and not trained & set().union(*held)


def test_a_warm_start_on_built_in_data_holds_back_the_same_examples(tmp_path):
    first = {"data": {"validation": 0.1}, "model": "linear"}
    fedopt.simulate(**first, **FROZEN, out=tmp_path)
    later = load(**first, seed=1, server={"warm_start": tmp_path})
    assert torch.equal(everything(later.validation).inputs, everything(load(**first).validation).inputs)


@pytest.fixture
def earlier(tmp_path):
    fedopt.simulate(data=table(save(tmp_path / "t.csv", clinic(100))), rounds=5, out=tmp_path / "run")
    return tmp_path / "run"


@pytest.mark.parametrize("leaf", ["", "model.safetensors"])
def test_a_warm_start_on_an_older_population_keeps_the_encoding(earlier, tmp_path, leaf):
    older = clinic(100, seed=1, wards=["East", "West"]).eval("age = age + 30")
    settings = {"data": table(save(tmp_path / "u.csv", older)), "server": {"warm_start": earlier / leaf}}
    fedopt.simulate(**settings, **FROZEN, out=tmp_path / "later")
    pd.testing.assert_frame_equal(fedopt.predict(tmp_path / "later", older), fedopt.predict(earlier, older))
    for again in (settings | FROZEN, {"config": tmp_path / "later/config.yaml"}):
        assert len(fedopt.simulate(**again | {"rounds": 2}, out=tmp_path / "later", resume=True).history) == 2


@pytest.mark.parametrize(
    ("renamed", "settings", "cause"),
    [
        ({"age": "years"}, {}, "no column 'age'"),
        ({}, {"ignore": "age"}, "has the feature 'age'"),
        ({}, {"categorical": "age"}, "encoded 'age' otherwise"),
        ({"outcome": "death"}, {"label": "death"}, "has the label 'outcome'"),
        ({}, {"test_fraction": 0.5}, "data.test_fraction was 0.2"),
        ({}, {"validation": 0.1}, "data.validation was 0"),
        ({}, {"group": "cost"}, "feature 'cost'|data.group was None"),
    ],
)
def test_a_warm_start_that_does_not_fit_is_refused(earlier, tmp_path, renamed, settings, cause):
    data = table(save(tmp_path / "u.csv", clinic(100).rename(columns=renamed)), **settings)
    with pytest.raises(fedopt.InputError, match=cause):
        fedopt.simulate(data=data, server={"warm_start": earlier}, **FROZEN)


def test_a_warm_start_from_python_needs_the_columns_in_their_order(tmp_path):
    x, y = clinic()[["age", "cost"]] / 1e4, np.arange(40) % 2
    fedopt.simulate(clients=[(x, y)], model="linear", out=tmp_path, **FROZEN)
    with pytest.raises(fedopt.SettingsError, match="has the columns"):
        fedopt.simulate(clients=[(x[["cost", "age"]], y)], model="linear", server={"warm_start": tmp_path})


@pytest.fixture
def stored(tmp_path):
    """Runs of one round, from when examples were held out by position."""
    return shutil.copytree(STORED, tmp_path / "stored")


@pytest.mark.parametrize("name", ["table", "warm", "arrays"])
def test_a_stored_run_resumes_with_its_own_split(stored, name, monkeypatch):
    monkeypatch.chdir(stored)
    result = fedopt.simulate(stored / name / "config.yaml", rounds=2, out=stored / name, resume=True)
    expected = json.loads((stored / "test_loss_of_round_2.json").read_text())[name]
    assert result.history[-1]["test_loss"] == pytest.approx(expected, rel=1e-5)


def test_a_warm_start_from_a_stored_run_keeps_its_split_or_is_refused(stored):
    server = {"warm_start": stored / "table", "calibrate": False}  # so that the model stays as it was
    settings = {"data": table(stored / "sites"), "server": server, **FROZEN}
    with pytest.raises(fedopt.InputError, match="both training and test rows"):
        fedopt.simulate(**settings)
    settings["data"]["group"] = False
    before = json.loads((stored / "table/metrics.jsonl").read_text().splitlines()[-1])["test_loss"]
    assert fedopt.simulate(**settings).history[-1]["test_loss"] == pytest.approx(before, rel=1e-5)
    save(stored / "sites/a.csv", pd.read_csv(stored / "sites/a.csv", keep_default_na=False)[::-1])
    with pytest.raises(fedopt.InputError, match="not those of the earlier run"):
        fedopt.simulate(**settings)
