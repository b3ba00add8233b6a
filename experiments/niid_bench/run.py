"""Plays the NIID-Bench runs that finished/ lacks, then writes results.md and figure.png.

A run takes about a quarter of an hour of one core, so each finished one's curve and settings are kept in
finished/. Delete a folder there to play that run again.
"""

import argparse
import csv
import json
import shutil
from pathlib import Path

from fedopt.config.files import read_file
from fedopt.core.run_files import CONFIG, METRICS
from fedopt.report import curves, style
from fedopt.report.tables import Entry, ReportTable
from fedopt.report.view import View
from fedopt.sweeps import scores
from fedopt.sweeps.records import INDEX, Trial
from fedopt.sweeps.results import Results, load_study
from fedopt.sweeps.run import sweep
from fedopt.sweeps.study import Scoring

HERE = Path(__file__).parent
STUDY = read_file(HERE / "study.yaml")
ROUNDS = read_file(HERE / STUDY["base"])["rounds"]
KEPT_COLUMNS = ("round", "train_loss", "test_loss", "test_accuracy")


def kept(variant: str, partition: str) -> Path:
    return HERE / "finished" / f"{partition}-{variant}".lower().replace(" ", "-")


def keep_finished(out: Path) -> None:
    for trial in load_study(out).trials if (out / INDEX).exists() else []:
        if trial.outcome.status == "done" and len(trial.history) == ROUNDS:
            (folder := kept(trial.variant, trial.condition["partition"])).mkdir(parents=True, exist_ok=True)
            shutil.copy(trial.folder / CONFIG, folder)
            rows = [{key: round(row[key], 5) for key in KEPT_COLUMNS} for row in trial.history]
            (folder / METRICS).write_text("".join(json.dumps(row) + "\n" for row in rows))


def play_missing(out: Path, workers: int | None) -> None:
    for partition, changes in STUDY["grid"]["partition"].items():
        missing = {name: own for name, own in STUDY["variants"].items() if not kept(name, partition).exists()}
        if missing:
            grid = {"partition": {partition: changes}}
            sweep(HERE / "study.yaml", out=out, workers=workers, progress=True, variants=missing, grid=grid)
            keep_finished(out)


def write_results() -> None:
    trials, rows = [], []
    for variant, partition, mean, deviation in list(
        csv.reader((HERE / "published.csv").read_text().splitlines())
    )[1:]:
        trials.append(
            trial := Trial(variant, {"partition": partition}, {}, 0, None, kept(variant, partition))
        )
        best = 100 * scores.Measure("accuracy").score(trial.history, STUDY["score"])
        ours, gap = (f"{best:.2f}", f"{best - float(mean):+.2f}") if trial.history else ("not run", "")
        rows.append(list(map(Entry, [partition, variant, ours, f"{mean} ± {deviation}", gap])))
    caption = (
        f"Best test accuracy (%) over {ROUNDS} rounds, on one seed, beside the published mean ± deviation."
    )
    table = ReportTable(
        "published", caption, ["Partition", "Method", "fedopt", "Published", "Difference"], rows, 2
    )
    parts = [f"# {STUDY['title']}\n", table.markdown()]
    with style.styled():
        if any(trial.history for trial in trials):
            chart = next(curves.curve_charts(View(Results(STUDY["title"], Scoring(), trials, HERE))))
            (HERE / "figure.png").write_bytes(style.render(chart.figure, ["png"])["png"])
            parts.append(f"![{chart.caption}](figure.png)\n")
    (HERE / "results.md").write_text("\n".join(parts), encoding="utf-8")
    print(table.markdown())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/niid_bench"), help="where the runs train")
    parser.add_argument("--workers", type=int, help="use at most so many cores")
    parser.add_argument("--no-training", action="store_true", help="only collect what --out has finished")
    arguments = parser.parse_args()
    keep_finished(arguments.out)
    if not arguments.no_training:
        play_missing(arguments.out, arguments.workers)
    write_results()
