"""What `describe` counts, what it hides, and what it points out."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fedopt
from fedopt.analysis.describing import describing_config, profile_site, simulated_profiles, survey
from fedopt.config.resolve import resolve
from fedopt.data.profile import Threshold, profile_categories, profile_numbers
from fedopt.report.survey import write_survey
from tests.tables.support import clinic, save, sites, table


def surveyed(**given):
    config = describing_config(resolve(given))
    return survey(config.data, simulated_profiles(config))


def hospitals():
    rng = np.random.default_rng(0)
    return {
        name: clinic(150, seed).assign(
            creatinine=rng.lognormal(0, 0.6, 150).round(2),
            chol=rng.normal(240, 40, 150).round(),
            rare=(rng.random(150) < share).astype(int),
        )
        for seed, (name, share) in enumerate({"east": 0.03, "north": 0.5, "south": 0.3}.items())
    }


def data(path, **given):
    return {"name": "table", "path": path, "label": "outcome", **given}


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    st.lists(st.one_of(st.integers(-3, 40), st.floats(-1e9, 1e9), st.just(np.nan)), min_size=1, max_size=90),
    st.integers(1, 4),
    st.integers(3, 9),
)
def test_cells_add_up_to_all_rows_and_each_has_enough_people(values, each, asked):
    values = np.repeat(np.array(values, float), each)
    own = Threshold(3, [np.arange(len(values)) // each])
    codes = np.nan_to_num(values % 7, nan=-1).astype(int).clip(max=6)
    for column in (
        profile_numbers(values, own, asked),
        profile_categories(codes, [*"abcde", None, None], own, asked),
    ):
        counts = [cell.count for cell in column.cells]
        assert sum(counts) in (0, len(values)) and min(counts, default=np.inf) >= asked * each
    ordered = np.sort(values[::each][~np.isnan(values[::each])])
    for low, high, _ in profile_numbers(values, own, asked).spans:  # no edge singles out an extreme value
        assert low <= ordered[-3] + 1e-6 * (high - low) and high >= ordered[2]


def test_counts_are_those_of_the_file(tmp_path):
    frame = clinic(2000).assign(bmi=lambda own: own.bmi.mask(own.age < 30))
    found = surveyed(data=data(save(tmp_path / "t.csv", frame), incomplete="drop", test_fraction=0.5))
    bmi, ward, label = (found.columns[name]["t.csv"] for name in ("bmi", "ward", "outcome"))
    assert found.sites["t.csv"].rows == 2000 and bmi.gaps == frame.bmi.isna().sum()
    assert {cell.value: cell.count for cell in label.cells} == frame.outcome.value_counts().to_dict()
    assert {cell.value: cell.count for cell in ward.cells} == frame.ward.value_counts().to_dict()
    edges = [-np.inf, *(low for low, _, _ in bmi.spans[1:]), np.inf]
    assert [count for _, _, count in bmi.spans] == np.histogram(frame.bmi.dropna(), edges)[0].tolist()
    assert bmi.median == pytest.approx(frame.bmi.median(), abs=0.15)


def test_a_rare_class_and_an_outlier_leave_no_trace_of_their_size():
    def told(rare, outlier):
        frame = clinic(100).assign(outcome=["Ill"] * rare + ["Well"] * (100 - rare), cost=np.arange(100.0))
        frame.loc[99, "cost"] = outlier
        return table().open_site(frame, "site", 0).profile().dump()

    assert told(1, 500) == told(2, 90_000) != told(3, 500)
    assert "Ill" not in str(told(2, 500))


@pytest.mark.parametrize(
    "asked",
    [
        {"test_fraction": 0.01},
        {"test_fraction": 0.3, "seed": 5},
        {"incomplete": "drop"},
        {"missing": {"age": [42], "ward": ["North"]}},
        {"categorical": ["age"]},
        {"classes": {"any": ["Ill", "Well"], "none": ["x"]}},
        {"group": False},
        {"group": "age", "features": ["age", "bmi", "cost", "ward"]},
        {"site_column": "patient_id"},
    ],
)
def test_no_setting_of_the_servers_changes_a_count(asked):
    frame = clinic(120).assign(patient_id=np.arange(120) // 3)
    frame.loc[[0, 1, 2, 50], "ward"], frame.loc[7, "outcome"] = "North", None
    frame.loc[[0, 1, 2], "age"] = 42
    plain, other = (table(**given).open_site(frame, "site", 0, {}).profile() for given in ({}, asked))
    assert plain == other and "North" not in str(plain) and "patient_id" not in plain.columns


def test_a_higher_threshold_only_joins_cells():
    values = np.random.default_rng(0).lognormal(size=150)
    own = np.cumsum([count for _, _, count in profile_numbers(values, Threshold(3), 3).spans])
    for asked in range(4, 30):
        joined = np.cumsum([count for _, _, count in profile_numbers(values, Threshold(3), asked).spans])
        assert set(joined) <= set(own)


def test_rows_that_were_just_added_are_described_once_they_are_enough(tmp_path):
    frame = clinic(60)
    answers = [table().open_site(frame[:rows], "site", 0, {}).profile(tmp_path) for rows in (50, 51, 52, 53)]
    assert answers[0] == answers[1] == answers[2] and answers[3].rows == 53


def test_it_points_out_what_looks_wrong_and_nothing_else(tmp_path):
    frames = hospitals()
    assert surveyed(data=data(sites(tmp_path / "clean", **frames))).findings == []
    frames["north"]["creatinine"] *= 88.4
    frames["south"]["chol"] = 0
    frames["east"].loc[:20, "chol"] = 999
    frames["east"]["ward"] = frames["east"].ward.map({"East": "E", "West": "W", "None": "N"})
    frames["south"]["cost"] = frames["south"].cost.astype(object).mask(lambda own: own.index == 4, "12 EUR")
    del frames["north"]["bmi"]
    folder = sites(tmp_path / "odd", **frames)
    findings = surveyed(data=data(folder)).findings
    expected = [
        "'bmi' is not offered by site 'north'",
        "'cost' has unreadable cells among its numbers or dates at site 'south'",
        "'ward' shares no value with another site at site 'east'",
        "times larger at site 'north'",
        "'chol' is constant at site 'south': always 0",
        "'chol' is 999 in 21 rows at site 'east'",
    ]
    assert all(words in finding for words, finding in zip(expected, findings, strict=True))
    chol = surveyed(data=data(folder, missing={"chol": [0, 999]})).columns["chol"]
    assert [chol[site].gaps for site in ("east", "north", "south")] == [21, 0, 150]


@pytest.mark.parametrize("one_file", [False, True])
def test_a_run_says_so_at_its_start(tmp_path, caplog, one_file):
    frames = hospitals()
    frames["north"]["creatinine"] *= 88.4
    frames["south"]["chol"] = 0
    given = data(sites(tmp_path / "sites", **frames))
    if one_file:
        whole = pd.concat(frames, names=["hospital", "row"]).reset_index("hospital")
        given = data(save(tmp_path / "t.csv", whole), site_column="hospital")
        assert list(surveyed(data=given).sites) == list(frames)
    caplog.clear()
    fedopt.simulate(data=given, rounds=1)
    lines = sorted(line for line in caplog.messages if line.startswith("The column"))
    assert len(lines) == 2 and "'chol' is constant at site 'south'" in lines[0]
    assert "'creatinine' is about" in lines[1] and "times larger at site 'north'" in lines[1]


def test_the_page_and_the_files_keep_text_as_text(tmp_path):
    frame = clinic(60, wards=["=1+1", "<b>x</b>"])[["ward", "bmi", "outcome"]]
    found = surveyed(data=data(sites(tmp_path / "sites", a=frame, b=frame[:2])))
    page = write_survey(found, tmp_path / "out").read_text()
    assert "<b>x" not in page and "&lt;b&gt;x" in page and "Site b is not described" in page
    cells = pd.read_csv(tmp_path / "out/cells.csv")
    assert "'=1+1" in set(cells.value) and set(cells.groupby("column")["count"].sum()) == {60}
    assert pd.read_csv(tmp_path / "out/columns.csv").set_index("column").gaps["bmi"] == "<3"


def test_data_without_columns_gives_sizes_and_label_shares(tmp_path):
    for name, labels in {"a": [0] * 20 + [1] * 10, "b": [0] * 29 + [1]}.items():
        np.savez(tmp_path / f"{name}.npz", x=np.random.default_rng(0).normal(size=(30, 4)), y=labels)
    config = describing_config(resolve({"data": {"name": "npz", "path": tmp_path}}))
    simulated = simulated_profiles(config)
    for name, counts in {"a": [20, 10], "b": [30]}.items():
        deployed = profile_site(config.data.open_site(tmp_path / f"{name}.npz", name, 0), config.data, None)
        assert deployed == simulated[name] and [cell.count for cell in deployed.label.cells] == counts


def test_a_malformed_answer_is_that_sites_alone():
    good = table().open_site(clinic(), "a", 0).profile().dump()
    bad = good | {"label": {"kind": "number", "cells": [{"kind": "bin", "count": 3, "low": 2, "high": 1}]}}
    found = survey(table(), {"a": good, "b": bad, "c": "it refuses"})
    assert list(found.sites) == ["a"] and "malformed" in found.missing["b"] and found.missing["c"]
