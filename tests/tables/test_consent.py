"""What a server's settings can and cannot draw out of a site."""

import json

import pytest

from fedopt.core.errors import InputError
from tests.tables.support import clinic, save, table

NAMES = [f"Secret{chr(97 + n)}" for n in range(18)]


def site_of(tmp_path, frame, own=None, **settings):
    source = table(**settings | (own or {}))
    return source.open_site(save(tmp_path / "site.csv", frame), "a", 0, *([own] if own else []))


def sent(tmp_path, frame, own=None, **settings):
    try:
        return json.dumps(site_of(tmp_path, frame, own, **settings).summary())
    except InputError as error:
        return getattr(error, "public", "")


def surnames(column, people=18):
    return clinic(20 * people).assign(**{column: sorted(NAMES[:people] * 20)})


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"categorical": "Nachname"},
        {"features": {"Nachname": "category"}},
        {"label": "Nachname"},
        {"label": "Nachname", "classes": NAMES[:2], "share_class_counts": True},
        {"categorical": "Nachname", "missing": NAMES[:8]},
        {
            "categorical": "Nachname",
            "missing": {"age": list(range(20, 87))},
            "incomplete": "drop",
            "group": False,
        },
        {"categorical": "Nachname", "test_fraction": 0.97, "holdout": "by-position"},
    ],
)
def test_beyond_twelve_values_text_needs_the_sites_own_say(tmp_path, settings):
    summary = sent(tmp_path, surnames("Nachname"), **settings)
    assert not any(name in summary for name in NAMES[2:]) and "[20" not in summary


@pytest.mark.parametrize("own", [{"categorical": ["Nachname"]}, {"label": "Nachname"}])
def test_a_site_can_give_its_say(tmp_path, own):
    summary = sent(tmp_path, surnames("Nachname"), own)
    assert all(name in summary for name in NAMES)


@pytest.mark.parametrize(
    "settings",
    [
        {"categorical": "Patient"},
        {"features": ["Patient"], "group": False},
        {"label": "Patient"},
        {"names": ["a", "b", "c", "d", "e", "f"], "label": "e", "categorical": ["a", "b", "c", "f"]},
        {"names": ["row"], "label": "row", "delimiter": ";"},
        {"label": "West"},  # which would make a patient's row the header
    ],
)
def test_a_server_cannot_lift_the_rule_on_identifiers(tmp_path, settings):
    assert "Secret" not in sent(tmp_path, surnames("Patient", 6), **settings)


@pytest.mark.parametrize(("column", "own"), [("Patient", None), ("ward", {"ignore": ["ward"]})])
def test_a_description_cannot_bring_in_a_column_that_the_site_withholds(tmp_path, column, own):
    frame = surnames("Patient", 6)
    declared = table(features={column: sorted(set(frame[column]))}, classes=["Ill", "Well"]).declared()
    with pytest.raises(InputError, match=f"does not allow the use of the column '{column}'"):
        site_of(tmp_path, frame, own).split(declared)
    for role in ("weight", "split_column", "group"):
        assert "does not allow" in sent(tmp_path, frame, {"ignore": ["cost"]}, **{role: "cost"})


@pytest.mark.parametrize("settings", [{}, {"group": False}, {"group": "cost"}, {"holdout": "by-position"}])
def test_min_count_counts_people(tmp_path, settings):
    frame = clinic(120).assign(patient_id=sorted(list(range(6)) * 20))
    frame.loc[frame.patient_id < 2, ["ward", "viral load", "outcome"]] = "Isolation", 977, "Dead"
    classes = {"classes": ["Ill", "Well", "Dead"], "share_class_counts": True}
    summary = sent(tmp_path, frame, **classes | settings)
    assert "East" in summary and "Isolation" not in summary and '"mean": 977' not in summary
    assert json.loads(summary)["label"]["counts"][2] == 3
