"""Compares `auto` with tuned baselines, and writes results.md beside this file.

    python experiments/auto/study.py --shakespeare tinyshakespeare.txt --heart-disease FOLDER

It runs on one core and carries on where it stopped. To use more, start others with `--only TASK ...`.
"""

import argparse
import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from runs import HERE, read_tasks
from tables import report
from tuning import tune

FINALISTS = 2  # the baselines that did best on validation data go on to the test
FIGURES = ("accuracy", "loss", "calibration_error")


@dataclass(frozen=True)
class Outcome:
    method: str
    rates: tuple
    rounds: np.ndarray  # those that were evaluated, from 0
    curves: dict  # for each of FIGURES, `[seeds, rounds]` on test data


def run_seeds(task, method, rates=()):
    runs = [task.measure(method, rates, seed) for seed in task.seeds]
    rounds = [row["round"] for row in max(runs, key=len)]
    # A run that diverged keeps its last figures.
    runs = [rows + rows[-1:] * (len(rounds) - len(rows)) for rows in runs]
    curves = {name: np.array([[row[f"test_{name}"] for row in rows] for rows in runs]) for name in FIGURES}
    finals = ", ".join(f"{name} {curve[:, -1].mean():.4f}" for name, curve in curves.items())
    print(f"{task.name}: {method} {rates} ends at {finals}", flush=True)
    return Outcome(method, rates, np.array(rounds), curves)


def run_baselines(task):
    """The finalists' outcomes, and every baseline's validation scores by rates."""
    grids = {method: tune(task, method) for method in task.baselines}
    finalists = sorted(grids, key=lambda method: max(grids[method].values()), reverse=True)[:FINALISTS]
    return [run_seeds(task, m, max(grids[m], key=grids[m].get)) for m in finalists], grids


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shakespeare", type=Path, required=True, help="char-rnn's tinyshakespeare text")
    parser.add_argument("--heart-disease", type=Path, required=True, help="UCI's four processed.*.data files")
    parser.add_argument("--out", type=Path, default=Path("runs/auto-study"), help="where runs are kept")
    parser.add_argument("--only", nargs="+", help="train these tasks, and write no report")
    given = parser.parse_args()
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)  # the grids' edges diverge
    tasks = read_tasks(given.out, given.shakespeare, given.heart_disease)
    chosen = [task for task in tasks if not given.only or task.name in given.only]
    measured = [(task, *run_baselines(task), run_seeds(task, "auto")) for task in chosen]
    if not given.only:
        (HERE / "results.md").write_text(report(measured), encoding="utf-8")


if __name__ == "__main__":
    main()
