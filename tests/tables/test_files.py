"""Files as people save them give the clean file's tensors, or a message that names the cause."""

import re

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedopt.core.errors import InputError
from fedopt.data.sources.table import delimited, reading, request
from tests.tables.support import clinic, feature, save, table, tensors

FRAME = clinic()
CLEAN = FRAME.to_csv(index=False)
NUMBERS = FRAME[["age", "bmi", "cost"]]
EXPECTED = np.hstack(
    [((NUMBERS - NUMBERS.mean()) / NUMBERS.std(ddof=0)).fillna(0), pd.get_dummies(FRAME.ward)]
)
HEADER, BODY = CLEAN.split("\n", 1)


def written(**options):
    return FRAME.to_csv(index=False, **options)


def with_line(number, line):
    lines = CLEAN.splitlines()
    return "\n".join([*lines[: number - 1], line, *lines[number - 1 :]])


def assert_clean(path, **settings):
    corpus = table(path, **settings).load(0)
    inputs, targets, _ = tensors(corpus.train)
    np.testing.assert_allclose(inputs, EXPECTED, atol=1e-6)
    assert targets.tolist() == list(FRAME.outcome == "Well")
    assert [name.lower() for name in corpus.description.classes] == ["ill", "well"]


GROUPED = FRAME.assign(cost=FRAME.cost.map("{:,.2f}".format))
VARIANTS = {
    "clean": CLEAN,
    "semicolons": written(sep=";"),
    "decimal commas": written(sep=";", decimal=","),
    "quoted decimal commas": written(decimal=","),
    "tabs": written(sep="\t", decimal=","),
    "pipes": written(sep="|"),
    "thousands": GROUPED.to_csv(index=False),
    "german thousands": GROUPED.to_csv(index=False, sep=";").translate(str.maketrans(".,", ",.")),
    "french thousands": GROUPED.to_csv(index=False, sep=";").translate(str.maketrans(".,", ",\u202f")),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "all quoted": written(quoting=1),
    "blank rows": "\n" + with_line(5, "\n,,,,\n  \n , , , , ") + "\n\n,,,,\n",
    "title": f"Clinic outcome export\nLabel:,outcome,,,\n\n{CLEAN}",
    "sep line": "sep=;\n" + written(sep=";"),
    "totals": CLEAN + "Total,1,2,,9\n",
    "spaces": CLEAN.replace(",", " , "),
    "space then quote": written(quoting=1).replace(",", ", "),
    "upper case": CLEAN.upper(),
    "mixed case": CLEAN.replace("Ill", "ILL ", 2).replace("East", "\u00a0east", 3),
    "full stops and wide letters": CLEAN.replace("Ill", "Ill.", 1).replace("West", "\uff37est", 1),
    "trailing delimiters": CLEAN.replace("\n", ",,\n"),
    "trailing on rows only": f"{HEADER}\n" + BODY.replace("\n", ",\n"),
    "trailing on header only": f"{HEADER},\n{BODY}",
    "index column": FRAME.to_csv(),
    "reordered": FRAME[FRAME.columns[::-1]].to_csv(index=False),
    "exponents": written(float_format="%.8E"),
    "unlabelled rows": CLEAN + "50,20,1,East,\n51,20,1,East,NA\n",
    "notes over two lines": FRAME.assign(notes='seen,\n"twice"').to_csv(index=False),
    **{f"gap as {mark}": written(na_rep=mark) for mark in ("?", "NA", "n/a", " - ", "Unknown", "#N/A")},
}


@pytest.fixture(params=["small", "large"])
def any_size(request, monkeypatch):
    """Large files are mapped, and parsed in several blocks."""
    if request.param == "large":
        monkeypatch.setattr(delimited, "BLOCK_BYTES", 400)


@pytest.mark.parametrize("name", VARIANTS)
def test_variants_read_as_the_clean_file(tmp_path, any_size, name):
    assert_clean(save(tmp_path / "t.csv", VARIANTS[name]))


@pytest.mark.parametrize(
    ("content", "settings"),
    [
        (BODY, {"names": list(FRAME)}),
        ("A title\n" + written(sep=";", decimal=",", header=False), {"names": list(FRAME)}),
        (VARIANTS["reordered"], {"names": list(FRAME)}),
        (CLEAN.encode("utf-16"), {"encoding": "utf-16"}),
        (written(na_rep="-9.0"), {"missing": -9}),
        (written(na_rep="not done"), {"missing": {"BMI": ["Not done"]}}),
        (written(sep=" ", na_rep="?"), {"delimiter": " "}),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_settings_for_other_files(tmp_path, content, settings):
    assert_clean(save(tmp_path / "t.csv", content), **settings)


def test_parquet(tmp_path):
    FRAME.astype({"ward": "category"}).set_axis(FRAME.index[::-1].tolist()).to_parquet(tmp_path / "t.parquet")
    assert_clean(tmp_path / "t.parquet")


def test_excel_with_a_cover_sheet_a_title_and_numbers_stored_as_text(tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "t.xlsx"
    book.active.append(["About this file"])
    page = book.create_sheet("Patients")
    rows = FRAME.astype(object).fillna("NA").to_numpy().tolist()
    rows[0][2] = str(rows[0][2])
    for row in [["Export"], [], list(FRAME), *rows[:5], [], *rows[5:]]:
        page.append([None, *row])
    book.save(path)
    assert_clean(path)

    book.copy_worksheet(page)["C5"] = "#DIV/0!"
    book.save(path)
    assert_clean(path, sheet="patients")
    with pytest.raises(InputError, match=r"Name one in data\.sheet"):
        table(path).load(0)
    with pytest.raises(InputError, match="row 5, column 'bmi': '#DIV/0!'"):
        table(path, sheet="Patients Copy").load(0)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        (
            "t.csv",
            with_line(4, "\n,,,,\n5O,20,1,East,Ill"),
            "line 6, column 'age': '5O' is not a plain number",
        ),
        ("t.csv", with_line(3, "50,<15,1,East,Ill"), "line 3, column 'bmi': '<15'"),
        ("t.csv", with_line(3, "50,inf,1,East,Ill"), "line 3, column 'bmi'"),
        ("t.csv", with_line(9, HEADER), "line 9, column 'age': 'age'"),
        ("t.csv", FRAME.assign(age=FRAME.age.map("{} y".format)), "line 2, column 'age'"),
        ("t.csv", FRAME.assign(age=FRAME.age.map("${}".format)), "line 2, column 'age'"),
        ("t.csv", with_line(7, "50,20,5,1,East,Ill"), "line 7 has 6 cells"),
        ("t.csv", CLEAN + "50,2", "line 42 has 2 cells"),
        ("t.csv", with_line(7, '50,20,1,East,"Ill'), "line 7 has a stray or unclosed quote"),
        ("t.csv", "x;outcome\n" + "1.500;a\n2.250;b\n" * 3, "line 2, column 'x': '1.500' may have"),
        ("t.csv", "x,outcome\n" + '"1,500",a\n20,b\n' * 3, "Set data.decimal"),
        ("t.csv", CLEAN.replace("cost", "Age"), "two columns named"),
        ("t.csv", CLEAN.replace("outcome", "result"), "no column 'outcome'. Its header seems to be 'age'"),
        ("t.csv", BODY, "data.names"),
        ("t.csv", CLEAN.replace("East", "Süd").encode("cp1252"), "data.encoding"),
        ("t.csv", CLEAN.encode("utf-16-le"), "data.encoding"),
        ("t.csv", CLEAN + "50,2O,1,East,Ill", "line 42, column 'bmi': '2O'"),
        ("t.csv", "", "it is empty"),
        ("t.csv", HEADER, "no rows"),
        ("t.xlsx", CLEAN, "no workbook"),
        ("t.parquet", CLEAN, "cannot be read"),
        ("t.xls", CLEAN, "Save it as .xlsx"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_a_file_that_cannot_be_read_is_refused_with_the_cause(tmp_path, any_size, name, content, cause):
    with pytest.raises(InputError, match=re.escape(cause)):
        table(save(tmp_path / name, content)).load(0)


@pytest.mark.parametrize(
    ("content", "settings", "mean"),
    [
        ("x;y;outcome\n1.500;0,5;a\n500;1;b\n", {}, 1000),
        ("x;y;outcome\n1.500;0.5;a\n2.500;1;b\n", {}, 2),
        ("x\ty\toutcome\n1,500\t0,5\ta\n2,500\t1\tb\n", {}, 2),
        ('x,y,outcome\n"1,500",0.5,a\n500,1,b\n', {}, 1000),
        ("x;y;outcome\n1.500;1;a\n500;1;b\n", {"decimal": ","}, 1000),
    ],
)
def test_other_columns_or_a_setting_settle_an_ambiguous_number(tmp_path, content, settings, mean):
    path = save(tmp_path / "t.csv", content + content.split("\n", 1)[1] * 2)
    assert feature(table(path, **settings).load(0), "x")["mean"] == mean


@pytest.mark.parametrize(
    ("module", "limit", "name"),
    [
        (reading, "LARGEST_FILE", "t.csv"),
        (request, "MOST_CELLS", "t.parquet"),
        (request, "MOST_COLUMNS", "t.csv"),
        (reading, "MOST_WORKBOOK_CELLS", "t.xlsx"),
    ],
)
def test_limits_are_enforced(tmp_path, monkeypatch, module, limit, name):
    {"t.csv": FRAME.to_csv, "t.parquet": FRAME.to_parquet, "t.xlsx": FRAME.to_excel}[name](tmp_path / name)
    monkeypatch.setattr(module, limit, 4)
    with pytest.raises(InputError, match="at most"):
        table(tmp_path / name).load(0)


@given(st.lists(st.tuples(st.integers(0, len(CLEAN)), st.text('",;\n\r\t .-e1\0é', max_size=3)), max_size=4))
def test_a_damaged_file_loads_or_is_refused(tmp_path_factory, damage):
    content = CLEAN
    for place, text in damage:
        content = content[:place] + text + content[place + 1 :]
    try:
        corpus = table(save(tmp_path_factory.mktemp("damaged") / "t.csv", content)).load(0)
    except InputError as error:
        assert "t.csv" in str(error)
    else:
        assert tensors(corpus.train).inputs.isfinite().all() and len(corpus.train) >= len(FRAME) - len(damage)
