"""What sites agree on, and what they give away in doing so."""

import json
import re

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fedopt
from fedopt.core.errors import InputError, SettingsError
from fedopt.data.sources.table.schema import Moments, pooled_scale
from tests.tables.support import clinic, feature, save, sites, table, tensors

DECLARED = {
    "features": {"age": {"mean": 50, "std": 10}, "ward": ["east", "none", "west"]},
    "classes": ["well", "ill"],
}


def summary_of(tmp_path, frame, **settings):
    return table(**settings).open_site(save(tmp_path / "site.csv", frame), "a", 0).summary()


def test_columns_and_categories_are_aligned_by_name(tmp_path):
    first, second = clinic(wards="ab"), clinic(30, seed=1, wards="bc")
    folder = sites(tmp_path / "sites", one=first, two=second[second.columns[::-1]].rename(columns=str.upper))
    save(folder / "README.md", "notes")
    save(folder / "~$one.xlsx", "lock")
    both = pd.concat([first.assign(site="one"), second.assign(site="two")])
    corpus = table(folder, test_fraction=0.25).load(0)
    pooled = table(save(tmp_path / "all.csv", both), site_column="site", test_fraction=0.25).load(0)
    assert feature(corpus, "ward")["categories"] == ["a", "b", "c"]
    assert corpus.owner_names == pooled.owner_names == ["one", "two"]
    assert list(corpus.owners) == list(pooled.owners)
    assert list(np.bincount(corpus.owners) + np.diff(corpus.local_test.offsets)) == [40, 30]
    torch.testing.assert_close(tensors(corpus.train), tensors(pooled.train))
    torch.testing.assert_close(tensors(corpus.local_test.examples), tensors(pooled.local_test.examples))


def test_deployed_sites_get_the_bits_of_the_simulation(tmp_path):
    source = table(sites(tmp_path, a=clinic(), b=clinic(25, seed=1)), test_fraction=0.2)
    corpus, deployed = source.load(3), table(**json.loads(json.dumps(source.dump())))
    opened = {f"hospital {name}": deployed.open_site(tmp_path / f"{name}.csv", name, 3) for name in "ba"}
    description = deployed.agree(
        {name: json.loads(json.dumps(site.summary())) for name, site in opened.items()}
    )
    assert description == corpus.description
    own = tensors(opened["hospital b"].split(description)[0]).inputs
    assert torch.equal(own, tensors(corpus.train).inputs[corpus.owners == 1])


@given(st.lists(st.lists(st.floats(-100, 100), min_size=1, max_size=9), min_size=1, max_size=5))
def test_pooled_moments_are_those_of_the_joined_rows(parts):
    parts = [np.array(part) + 1e9 for part in [*parts, [0, 1]]]
    scale = pooled_scale(Moments(count=len(p), mean=p.mean(), variance=p.var()) for p in parts)
    joined = np.concatenate(parts)
    assert (scale.mean, scale.std) == pytest.approx((joined.mean(), joined.std()), rel=1e-5)


def test_scaling_comes_from_training_rows_alone(tmp_path):
    frame = clinic().assign(part=["Train", "Train", "Train", "test"] * 10)
    frame.loc[frame.part == "test", "age"] = 10_000
    corpus = table(save(tmp_path / "t.csv", frame), split_column="part").load(0)
    assert feature(corpus, "age")["mean"] == pytest.approx(frame.age[frame.part == "Train"].mean())
    assert (len(corpus.train), len(corpus.test)) == (30, 10)


def test_a_fifth_is_held_out_unless_there_is_other_test_data(tmp_path):
    folder = sites(tmp_path, a=clinic(), test=clinic(9, seed=1))
    sizes = [len(table(folder / "a.csv", test_fraction=None).load(seed).test) for seed in range(40)]
    assert min(sizes) >= 4 and np.mean(sizes) == pytest.approx(8, abs=1)
    corpus = table(folder, test_fraction=None, test_path=folder / "test.csv").load(0)
    assert (corpus.owner_names, len(corpus.train), len(corpus.test), corpus.local_test) == (
        ["a"],
        40,
        9,
        None,
    )


def test_sites_of_any_size_train(tmp_path):
    folder = sites(tmp_path, **{f"s{size}": clinic(100, seed=size)[:size] for size in (0, 1, 5, 100)})
    data = {"name": "table", "path": folder, "label": "outcome"}
    result = fedopt.simulate(data=data, model="linear", rounds=1, client={"batch_size": 32})
    assert result.history[0]["clients"] == 3


@pytest.mark.parametrize(
    ("odd", "settings", "cause"),
    [
        (clinic().drop(columns="bmi"), {"incomplete": "drop"}, "site 'c' has no column 'bmi'"),
        (clinic().assign(pulse=1), {"incomplete": "drop"}, "no column 'pulse', which site 'c' has"),
        (
            clinic().assign(age="old"),
            {},
            "'age' holds numbers at site 'a', 'b' but text, such as 'old', at site 'c'",
        ),
        (clinic().assign(outcome=[0, 1] * 20), {}, "'outcome' holds numbers at site 'c'"),
        (
            clinic(wards=["North"]),
            DECLARED,
            "c.csv): line 2, column 'ward': 'North' is not a declared category",
        ),
        (clinic().assign(outcome="Dead"), DECLARED, "column 'outcome': 'Dead' is not one of the classes"),
        (clinic(), {"ignore": "wrad"}, "no table has a column 'wrad'. Did you mean 'ward'?"),
        (clinic().assign(cost=-1), {"weight": "cost"}, "c.csv): line 2, column 'cost': '-1' is not a weight"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_site_that_does_not_fit_is_named(tmp_path, odd, settings, cause):
    with pytest.raises(InputError, match=re.escape(cause)):
        table(sites(tmp_path, a=clinic(), b=clinic(seed=1), c=odd), **settings).load(0)


def test_a_refusal_that_quotes_a_cell_is_not_of_the_kind_that_a_site_passes_on(tmp_path):
    with pytest.raises(InputError, match="Smith") as refusal:
        summary_of(tmp_path, clinic().astype(str).assign(age=["50"] * 39 + ["Smith"]))
    assert not isinstance(refusal.value, SettingsError)


def test_spellings_of_yes_and_no_must_be_joined(tmp_path):
    sites(
        tmp_path, a=clinic().assign(outcome=["yes", "no"] * 20), b=clinic().assign(outcome=[True, False] * 20)
    )
    with pytest.raises(InputError, match="yes and no in several ways"):
        table(tmp_path).load(0)
    corpus = table(
        tmp_path, classes={"no": ["no", False], "yes": ["yes", True]}, share_class_counts=True
    ).load(0)
    assert list(corpus.labels) == [1, 0] * 40
    assert corpus.description.encoding["label"]["counts"] == [40, 40]


@pytest.mark.parametrize(
    ("values", "settings", "classes"),
    [
        (["10", "2.0", "2", "1"] * 10, {}, ("1", "2", "10")),
        (["none", "mild"] * 19 + ["mild", "rare"], {}, ("mild", "none", "rare")),
        (["NA", "EU"] * 20, {"classes": ["NA", "EU"]}, ("NA", "EU")),
        ([0, 1, 2, 3] * 10, {"task": "regression"}, ()),
        (range(40), {}, ()),
        ([0.5, 1.5] * 20, {}, ()),
    ],
)
def test_the_label_decides_the_task(tmp_path, values, settings, classes):
    corpus = table(save(tmp_path / "t.csv", clinic().assign(outcome=values)), **settings).load(0)
    assert (corpus.description.classes, len(corpus.train)) == (classes, 40)


def test_a_declared_schema_is_used_as_it_stands(tmp_path):
    source = table(save(tmp_path / "t.csv", clinic()), **DECLARED)
    corpus = source.load(0)
    assert corpus.description == source.declared() == table(**source.dump()).declared()
    np.testing.assert_allclose(tensors(corpus.train).inputs[:, 0], (clinic().age - 50) / 10, atol=1e-6)
    assert list(corpus.labels) == list(clinic().outcome == "Ill")
    assert table(**{**DECLARED, "features": {"age": "number"}}).declared() is None


def test_a_weight_counts_as_so_many_copies_of_the_row(tmp_path):
    frame = clinic().assign(n=[1, 3, 0, 2] * 10)
    copies = frame.loc[frame.index.repeat(frame.n)]
    models = [
        fedopt.simulate(
            data=table(save(tmp_path / "t.csv", rows), **DECLARED | extra),
            model="linear",
            algorithm="fedsgd",
            partition={"clients": 3},
            rounds=3,
        ).model
        for rows, extra in ((frame.assign(n=frame.n / 1.5), {"weight": "n"}), (copies, {}))
    ]
    torch.testing.assert_close(*(model.state_dict() for model in models))
    weights = tensors(table(save(tmp_path / "t.csv", frame), weight="n").load(0).train).weights
    np.testing.assert_allclose(weights, frame.n / 1.5, rtol=1e-6)


SECRETS = {
    "unique": ("record", [f"Secret {chr(65 + n % 26)}{chr(65 + n // 26)}" for n in range(120)]),
    "one for each visit": ("record", [f"Secret {chr(65 + n % 20)}" for n in range(120)]),
    "few people, by the column's name": ("PatientName", [f"Secret {chr(65 + n % 3)}" for n in range(120)]),
    "addresses": ("contact", [f"secret{n % 3}@example.org" for n in range(120)]),
    "dates": ("born", [f"1977-03-0{n % 3 + 1}" for n in range(120)]),
    "copied prose": (
        "history",
        [f"Secret: seen on the ward again for the cough {n % 3}" for n in range(120)],
    ),
    "numbered": ("patient_id", [19770 + n for n in range(120)]),
}


@pytest.mark.parametrize("kind", SECRETS)
def test_identifiers_and_free_text_stay_at_the_site(tmp_path, caplog, kind):
    name, values = SECRETS[kind]
    summary = summary_of(tmp_path, clinic(120).assign(**{name: values}))
    assert not re.search('secret|"1977', json.dumps(summary), re.IGNORECASE)
    assert table().agree({"a": summary}).input_shape == (6,)
    assert repr(name) in caplog.text


@pytest.mark.parametrize(
    "settings", [{"categorical": "record"}, {"label": "record"}, {"features": ["record"]}]
)
def test_no_setting_draws_out_a_unique_value(tmp_path, settings):
    assert "Secret" not in json.dumps(
        summary_of(tmp_path, clinic(120).assign(record=SECRETS["unique"][1]), **settings)
    )
    with pytest.raises(InputError, match="min_count"):
        table(min_count=1)


def test_rare_categories_and_tiny_sites_say_nothing(tmp_path):
    frame = clinic()
    frame.loc[:1, "ward"] = "Isolation"
    assert summary_of(tmp_path, frame)["columns"]["ward"]["categories"] == ["East", "None", "West"]
    tiny = summary_of(tmp_path, frame[:2])
    assert not any(
        each["moments"] or each["categories"] for each in [tiny["label"], *tiny["columns"].values()]
    )
    assert not tensors(table(save(tmp_path / "t.csv", frame)).load(0).train).inputs[:2, 3:].any()


def number(**moments):
    return {
        "columns": {"age": {"kind": "number", "moments": {"count": 5, "mean": 0, "variance": 1, **moments}}}
    }


@pytest.mark.parametrize(
    "change",
    [
        number(mean=float("nan")),
        number(mean=1e308),
        number(variance=-1),
        number(count=0),
        number(count=10**400),
        {"format": 2},
        {"label": None},
        {"label": {"kind": "text", "categories": ["a"], "counts": [1, 2]}},
        {"columns": []},
        {"columns": {"age": {"kind": "empty"}, "AGE": {"kind": "empty"}}},
        {"columns": {"outcome": {"kind": "empty"}}},
        {"columns": {"ward": {"kind": "text", "categories": ["\x1b[2J"]}}},
        {"columns": {"ward": {"kind": "text", "categories": [str(n) for n in range(2000)]}}},
        {"columns": {"x" * 10_000: {"kind": "empty"}}},
        {"more": 1},
    ],
    ids=lambda change: str(change)[-30:],
)
def test_a_malformed_summary_is_refused_by_name(tmp_path, change):
    with pytest.raises(InputError, match="site 'b' sent a malformed summary") as refusal:
        table().check_summary("b", summary_of(tmp_path, clinic()) | change)
    assert len(str(refusal.value)) < 300


def genotypes():
    return clinic(60).assign(gene=["AA", "Aa", "aa"] * 20, region=["NA", "EU"] * 30)


def test_declared_values_keep_their_case_and_meaning(tmp_path):
    path, genes = save(tmp_path / "t.csv", genotypes()), ["aa", "Aa", "AA"]
    features = {"gene": genes, "region": ["NA", "eu"]}
    inputs = tensors(table(path, features=features).load(0).train).inputs
    assert inputs[:3].tolist() == [[0, 0, 1, 1, 0], [0, 1, 0, 0, 1], [1, 0, 0, 1, 0]]
    corpus = table(path, label="gene", classes=genes, share_class_counts=True).load(0)
    assert (list(corpus.labels), corpus.description.encoding["label"]["counts"]) == ([2, 1, 0] * 20, [20] * 3)
    with pytest.raises(InputError, match="'aA' is not a declared category"):
        table(save(path, genotypes().replace("Aa", "aA")), features=features).load(0)


def test_values_that_are_merged_are_named(tmp_path, caplog):
    table(save(tmp_path / "t.csv", genotypes())).load(0)
    assert "'Aa' as 'AA', 'aa' as 'AA'" in caplog.text and "'region', taking 'NA' as a gap" in caplog.text
    folder = sites(tmp_path / "sites", a=clinic(wards=["BB", "C"]), b=clinic(wards=["bb", "C"]))
    table(folder).load(0)
    assert "'bb' as 'BB'" in caplog.text
