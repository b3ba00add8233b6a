import base64
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from matplotlib.cbook import is_math_text
from matplotlib.mathtext import MathTextParser

import fedopt
from fedopt.core.errors import InputError
from fedopt.report import clients, curves, sources, style, tables
from fedopt.report.mathematics import LETTERS, OPERATORS, Label, as_html, as_mathtext
from fedopt.report.page import write_report
from fedopt.report.view import View
from fedopt.sweeps.records import RunOutcome, Trial
from fedopt.sweeps.results import Results
from fedopt.sweeps.scores import merit
from fedopt.sweeps.study import Scoring
from tests.studies.conftest import QUICK
from tests.support import fedopt_command

ODD = r"_<script>x</script> $\frac$ & 5% | 医院"


def trial(variant, accuracies, status="done", seed=0):
    made = Trial(variant, {}, {}, seed, 0.5, Path("absent"))
    made.history = [
        {"round": number, "seconds": 2.0 + seed, "test_accuracy": value}
        for number, value in enumerate(accuracies, 1)
    ]
    made.outcome = RunOutcome(status)
    return made


pytestmark = pytest.mark.xdist_group("report")


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """A whole study through the command line."""
    folder = tmp_path_factory.mktemp("report")
    base = QUICK | {"partition": {"name": "dirichlet", "clients": 4, "local_test": 0.2}}
    variants = {ODD: {"algorithm": "ida"}, "wild": {"model": "mlp", "client.optimizer.lr": 1e30}}
    text = yaml.safe_dump({"title": ODD, "base": base, "variants": variants, "target": 0.2})
    (folder / "odd.yaml").write_text(text)
    done = fedopt_command("sweep", "odd.yaml", "seeds=2", "rounds=4", cwd=folder)
    assert done.returncode == 0, done.stderr
    assert "| wild | diverged |" in done.stdout
    return folder / "runs/odd"


def test_the_page_holds_every_figure_and_needs_no_other_file(study):
    page = (study / "report.html").read_text()
    names = ["rounds", "seconds", "bytes", "train-loss", "partition", "clients", "weights"]
    assert re.findall(r'<img [^>]*title="([^"]+)"', page) == names
    assert all(link.startswith("data:") for link in re.findall(r'(?:src|href)="([^"]*)"', page))
    assert "<script" not in page and "&lt;script&gt;" in page
    files = {f"{name}.{kind}" for name in names for kind in ("pdf", "png", "svg")}
    assert files | {"scores.md", "scores.tex"} <= {file.name for file in (study / "report").iterdir()}
    figure = ElementTree.fromstring(base64.b64decode(re.findall(r'base64,([^"]+)', page)[0]))
    assert ODD in [element.text for element in figure.iter()]


@pytest.mark.skipif(not shutil.which("chromium"), reason="no Chromium")
def test_a_browser_shows_names_as_text(study, tmp_path):
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    flags += " disable-component-update disable-sync dump-dom" + " no-sandbox" * (os.geteuid() == 0)
    command = ["chromium", f"--user-data-dir={tmp_path}", *(f"--{flag}" for flag in flags.split())]
    shown = subprocess.run([*command, (study / "report.html").as_uri()], capture_output=True, timeout=90)
    dom = shown.stdout.decode()
    assert r"<h1>_&lt;script&gt;x&lt;/script&gt; $\frac$ &amp; 5% | 医院</h1>" in dom
    assert dom.count("<img ") == 7 and "<script" not in dom


def test_tables_say_when_seeds_diverged_or_missed_the_target():
    trials = [
        *(trial("steady", [0.1, 0.6, 0.7]), trial("steady", [0.5, 0.6, 0.8], seed=1)),
        *(trial("lucky", [0.9, 0.9, 0.9]), trial("lucky", [0.1], "diverged", seed=1)),
        *(trial("slow", [0.1, 0.2, 0.3]), trial("slow", [0.1, 0.2, 0.3], seed=1)),
    ]
    scores, rounds = tables.headline_tables(View(Results("", Scoring(), trials, None)))
    assert [(row[1].text, row[1].best) for row in scores.rows] == [
        ("75.00 ± 7.07", True),
        ("90.00 (1 of 2 diverged)", False),
        ("30.00 ± 0.00", False),
    ]
    assert [(row[1].text, row[1].best) for row in rounds.rows] == [
        ("2 ± 1", True),
        ("1 (1 of 2 seeds)", False),
        ("> 3", False),
    ]
    assert r"steady & \textbf{75.00 $\pm$ 7.07} \\" in scores.latex()


def test_the_caption_names_each_target():
    easy, hard = trial("a", [0.6, 0.8]), trial("a", [0.6, 0.8])
    easy.condition, hard.condition, hard.target = {"task": "easy"}, {"task": "hard"}, 0.75
    _, rounds = tables.headline_tables(View(Results("", Scoring(), [easy, hard], None)))
    assert "(easy: 50%; hard: 75%)" in rounds.caption
    assert [entry.text for entry in rounds.rows[0]] == ["a", "1", "2"]


def test_a_band_covers_the_rounds_that_every_seed_measured():
    trials = [trial("a", [0.2, None, 0.4, 0.9]), trial("a", [0.4, None, 0.8], seed=1)]
    seconds, mean, deviation = curves.band(trials, curves.SECONDS, "test_accuracy")
    np.testing.assert_allclose([seconds, mean, deviation], [[2.5, 7.5], [0.3, 0.6], [0.02**0.5, 0.08**0.5]])


def test_weights_are_relative_to_an_equal_share_of_their_round():
    rows = [
        {"round": 1, "clients": ["10", "9"], "weights": [0.75, 0.25]},
        {"round": 2, "clients": ["9"], "weights": [1.0]},
    ]
    names, rounds, shares = clients.relative_weights(rows)
    assert (names, rounds) == (["9", "10"], 2)
    np.testing.assert_equal(shares, [[0.5, 1], [1.5, np.nan]])


@given(st.text("a _*`[]()<>|&\\#$%{}~^!:/", min_size=1).map(lambda text: " ".join(text.split())))
def test_names_stay_text_in_markdown_and_latex(name):
    table = tables.ReportTable("t", "Caption", ["", "x"], [[tables.Entry(name), tables.Entry("1")]])
    cell = [t for t in MarkdownIt("js-default").parse(table.markdown()) if t.type == "inline"][-2]
    assert {child.type for child in cell.children} <= {"text"}
    assert "".join(child.content for child in cell.children) == name
    row = table.latex().split("\\midrule\n")[1].split(" & 1")[0]
    assert not re.search(r"[\\&%$#_{}~^]", re.sub(r"\\[a-z]+\{\}|\\[&%$#_{}]|\{[*\[]\}", "", row))


def test_single_runs_that_differ_only_in_their_seed_are_one_variant(tmp_path):
    for name, settings in {"a": {}, "b": {"seed": 1}, "c": {"algorithm": "ida"}}.items():
        fedopt.simulate(**QUICK | settings, out=tmp_path / name)
    (results,) = sources.gather([tmp_path], {}, None)
    assert [(own.variant, own.outcome.status) for own in results.trials] == [(n, "done") for n in "aac"]
    # 3 clients, each way, 650 float32 parameters.
    assert sources.traffic(results.trials[0]).tolist() == [3 * 2 * 650 * 4] * 3


def test_a_run_that_is_under_way_or_keeps_figures_back_has_a_report(tmp_path):
    fedopt.simulate(**QUICK, out=tmp_path)
    row = {"round": 1, "seconds": None, "clients": None, "train_loss": None, "test_loss": 1.5}
    (tmp_path / "metrics.jsonl").write_text(json.dumps(row) + '\n{"round": 2, "sec')
    assert "1.5 (after 1 rounds)" in write_report(tmp_path, formats=[]).read_text()


def test_wrong_folders_and_foreign_pages_are_refused(study, tmp_path):
    with pytest.raises(InputError, match="holds no run"):
        write_report(tmp_path)
    (tmp_path / "mine.html").write_text("mine")
    with pytest.raises(InputError, match="not a report"):
        write_report(study, out=tmp_path / "mine.html")
    with pytest.raises(InputError, match="Did you mean 'accuracy'"):
        write_report(study, metric="acuracy")


def test_reading_results_needs_no_torch():
    code = "import sys, fedopt.report.page; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_personalised_methods_are_ranked_on_the_clients_and_captions_say_so(tmp_path):
    base = QUICK | {
        "model": "mlp",
        "partition": {"name": "dirichlet", "alpha": 0.1, "clients": 4, "local_test": 0.3},
    }
    variants = {"FedAvg": {}, "FedPer": {"algorithm": "fedper"}, "Untested": {"partition.local_test": 0}}
    results = fedopt.sweep(base=base | {"metrics": ["top-2"]}, variants=variants, out=tmp_path, workers=1)
    (scores,), (splits, named) = tables.headline_tables(view := View(results)), tables.metric_tables(view)
    fedavg, fedper, untested = (trial.history[-1] for trial in results.trials)
    assert [(row[1].text, row[1].best) for row in scores.rows] == [
        (f"{100 * fedavg['local_test_accuracy']:.2f}", False),
        (f"{100 * fedper['local_test_accuracy']:.2f}", True),
        (f"{100 * untested['test_accuracy']:.2f} (on the server's test data)", False),
    ]
    assert "Model: each client's own for FedPer; otherwise the server's." in scores.caption
    assert "Data: the server's test examples for Untested; otherwise the clients' own" in scores.caption
    assert splits.header == ["Variant", "Clients' test data", "Worst tenth", "Spread", "Server's test data"]
    assert named.header == ["Variant", "Accuracy (%)", "Top-2 accuracy (%)", "Loss"]
    for wanted, key, sign in [
        ("test_accuracy", "test_accuracy", 1),
        ("top-2", "local_test_top_2", 1),
        ("accuracy_spread", "local_test_accuracy_spread", -1),
        ("train_loss", "train_loss", -1),
        ("seconds", "seconds", -1),
    ]:
        (asked,) = sources.gather([tmp_path], {"metric": wanted}, None)
        assert (asked.measure.key, asked.measure.sign, asked.score(asked.trials[1])) == (
            key,
            sign,
            fedper[key],
        )


def test_curves_differ_by_more_than_their_colour():
    looks = [style.line_style(variant) for variant in range(32)]
    assert len({(look["linestyle"], look["marker"]) for look in looks}) == 32
    assert len({look["linestyle"] for look in looks[:4]}) == 4


def test_a_label_sets_its_formula_and_leaves_other_dollar_signs_alone():
    label = Label(r"$\lambda_1 < 2$ for $5 or $10, $\input{x}$")
    table = tables.ReportTable("t", "", ["", "x"], [[tables.Entry(label), tables.Entry(str(label)[:16])]])
    assert r"$\lambda_1 < 2$ for \$5 or \$10, \$\textbackslash{}input\{x\}\$ & \$\text" in table.latex()
    assert r"| $\lambda_1 \lt{} 2$ for \$5 or \$10, " in table.markdown()
    assert re.sub("<.*?>", "", as_html(label)) == r"λ1&lt;2 for $5 or $10, $\input{x}$"
    with style.styled():
        figure, _ = style.panels([label])
        drawn = "".join(ElementTree.fromstring(style.render(figure, ["svg"])["svg"]).itertext())
    assert "λ" in drawn and "lambda" not in drawn.replace(style.typeset(label, 99), "")


PIECES = [
    *"a1 {}_^$\\%",
    r"\frac{a}{b}",
    r"\hat{x}",
    r"\sqrt{2}",
    r"\mathrm{c}",
    r"\text{c}",
    *LETTERS,
    *OPERATORS,
]


@given(st.lists(st.sampled_from(PIECES[:15]) | st.sampled_from(PIECES), max_size=6).map("".join))
def test_whatever_counts_as_a_formula_can_be_drawn_and_shown(inside):
    label = Label(f"x ${inside}$")
    ElementTree.fromstring(f"<p>{as_html(label)}</p>")
    if is_math_text(text := as_mathtext(label)):
        MathTextParser("path").parse(text)


def test_a_regressions_report_has_its_coefficients(tmp_path):
    random = np.random.default_rng(0)
    dose, ward = random.normal(size=400), random.choice(["a", "<b>"], 400)
    rows = zip(dose, ward, random.choice(["x", "y"], 400), random.logistic(dose) > 0, strict=True)
    (tmp_path / "t.csv").write_text(
        "dose,ward,site,ill\n" + "\n".join(",".join(map(str, row)) for row in rows)
    )
    data = {"name": "table", "path": tmp_path / "t.csv", "label": "ill", "site_column": "site"}
    fit = fedopt.simulate(data=data, algorithm="newton", out=tmp_path / "run").coefficients.set_index("name")
    page = write_report(tmp_path / "run", formats=[]).read_text()
    assert "{ratio:#.3g} ({ratio_lower:#.3g} to {ratio_upper:#.3g})".format_map(fit.loc["dose"]) in page
    assert "rounds)" not in page  # it has converged, so it is finished
    assert "Odds ratios with their 95% intervals" in page and "<b>" not in page


def test_simulated_seconds_to_the_target_can_rank_otherwise_than_rounds():
    trials = [trial("patient", [0.6, 0.7]), trial("hasty", [0.1, 0.6])]
    for own, pace in zip(trials, (10, 1.5), strict=True):
        for row in own.history:
            row |= {"simulated_seconds": pace * row["round"], "validation_accuracy": row["test_accuracy"]}
    results = Results("", Scoring(choose_by="simulated_seconds"), trials, None)
    _, rounds, seconds = tables.headline_tables(View(results))
    assert [[(row[1].text, row[1].best) for row in own.rows] for own in (rounds, seconds)] == [
        [("1", True), ("2", False)],
        [("10", False), ("3", True)],
    ]
    assert results.summary["simulated_seconds_to_target"].tolist() == [10, 3]
    assert curves.band(trials[1:], curves.SIMULATED, "test_accuracy")[0].tolist() == [1.5, 3]
    patient, hasty = (merit([own.history], results.measure, results.scoring, 0.5) for own in trials)
    assert hasty > patient
