"""Compares `auto` with tuned FedAvg, FedAvgM, FedAdam and FedYogi, and writes results.md beside this file.

    python experiments/auto/study.py --shakespeare tinyshakespeare.txt --heart-disease FOLDER

It runs on one core and carries on where it stopped. To use more, start others with `--only TASK ...`.
"""

import argparse
import logging
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import torch
from runs import BASELINES, HERE, SEEDS, TUNED, UNTUNED, read_tasks
from tuning import tune


@dataclass(frozen=True)
class Outcome:
    method: str
    rates: tuple
    tried: dict
    curves: np.ndarray  # [seeds, rounds] of test accuracy, zero from where a run diverged

    @property
    def final(self):
        return self.curves[:, -1].mean()

    def rounds_to(self, target):
        """The first round in which the mean over seeds reaches it."""
        reached = np.flatnonzero(self.curves.mean(0) >= target - 1e-12)
        return int(reached[0]) + 1 if len(reached) else None


def measure(task):
    outcomes = {}
    for method in (*BASELINES, TUNED, UNTUNED):
        rates, tried = ((), {}) if method == UNTUNED else tune(task, method)
        curves = np.zeros((len(SEEDS), task.settings["rounds"]))
        for row, seed in zip(curves, SEEDS, strict=True):
            curve = task.curve(method, rates, seed)
            row[: len(curve)] = curve
        outcomes[method] = Outcome(method, rates, tried, curves)
        print(f"{task.name}: {method} {rates} ends at {outcomes[method].final:.1%}", flush=True)
    return outcomes


class Comparison:
    """The target is the best baseline's final accuracy. `auto` is set against whichever gets there first."""

    def __init__(self, task, outcomes):
        self.task, self.outcomes = task, outcomes
        self.best = max((outcomes[name] for name in BASELINES), key=lambda outcome: outcome.final)
        self.rounds = {name: outcome.rounds_to(self.best.final) for name, outcome in outcomes.items()}
        self.seconds = {
            name: rounds * task.seconds_a_round(name, outcomes[name].rates)
            for name, rounds in self.rounds.items()
            if rounds
        }

    def share(self, costs, method):
        """A method's cost as a share of the cheapest baseline's. None if it never reaches the target."""
        cheapest = min(costs[name] for name in BASELINES if costs.get(name))
        return costs[method] / cheapest if costs.get(method) else None

    def summary(self):
        fastest = min(filter(None, map(self.rounds.get, BASELINES)))
        cells = [self.task.name, "held out" if self.task.held_out else "settled on", self.best.method]
        for outcome, rounds in [
            (self.best, fastest),
            *((self.outcomes[m], self.rounds[m]) for m in (TUNED, UNTUNED)),
        ]:
            cells.append(f"{100 * outcome.final:.1f} ({rounds or 'never'})")
        return cells

    def details(self):
        examples = self.task.examples_a_round()
        for name, outcome in self.outcomes.items():
            rounds, finals = self.rounds[name], 100 * outcome.curves[:, -1]
            costs = [rounds, f"{rounds * examples / 1000:.1f}", f"{self.seconds[name]:.2g}"] if rounds else []
            yield [
                name,
                _rates(outcome.rates),
                len(outcome.tried),
                f"{100 * outcome.final:.1f} ± {finals.std(ddof=1):.1f}",
                *(costs or ["never", "", ""]),
            ]


def report(comparisons):
    neural = [c for c in comparisons if not c.task.convex]
    groups = {"all neural tasks": neural, "held-out neural tasks": [c for c in neural if c.task.held_out]}
    means = [
        [method, label, *(_mean_share(group, method, cost) for cost in ("rounds", "seconds"))]
        for method in (TUNED, UNTUNED)
        for label, group in groups.items()
    ]
    parts = [
        "# `auto` against tuned baselines",
        "Written by `study.py`; the protocol is in [docs/methods.md](../../docs/methods.md#the-study).",
        "Final test accuracy in percent, and in brackets the rounds to the best baseline's final accuracy.",
        _table(
            ["Task", "Role", "Best baseline", "Baselines", TUNED, UNTUNED], [c.summary() for c in comparisons]
        ),
        "The cost of reaching it, as a share of the cheapest baseline's (geometric mean).",
        _table(["Method", "Over", "Rounds", "Seconds"], means),
    ]
    columns = [
        "Method",
        "Client, server rate",
        "Tried",
        "Final",
        "Rounds",
        "Gradients (thousands)",
        "Seconds",
    ]
    for c in comparisons:
        parts += [f"## {c.task.name}", f"{c.task.settings['rounds']} rounds; target {c.best.final:.1%}."]
        parts += [_table(columns, c.details()), "Validation accuracy of every setting tried:"]
        parts.append("\n".join(_tried(outcome) for outcome in c.outcomes.values() if outcome.tried))
    return "\n\n".join(parts) + "\n"


def _mean_share(comparisons, method, cost):
    shares = {c.task.name: c.share(getattr(c, cost), method) for c in comparisons}
    missed = [name for name, share in shares.items() if share is None]
    reached = list(filter(None, shares.values()))
    mean = f"{geometric_mean(reached):.2f}" if reached else ""
    return f"{mean} without {', '.join(missed)} (never reached)" if missed else mean


def _rates(rates):
    return ", ".join(f"{rate:g}" for rate in rates) or "none set"


def _tried(outcome):
    scores = (
        f"({_rates(rates)}) {f'{100 * accuracy:.1f}' if accuracy else 'diverged'}"
        for rates, (accuracy, _) in sorted(outcome.tried.items())
    )
    return f"- {outcome.method}: {'; '.join(scores)}"


def _table(columns, rows):
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in [columns, ["---"] * len(columns), *rows])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shakespeare", type=Path, required=True, help="char-rnn's tinyshakespeare text")
    parser.add_argument("--heart-disease", type=Path, required=True, help="UCI's four processed.*.data files")
    parser.add_argument("--out", type=Path, default=Path("runs/auto-study"), help="where runs are kept")
    parser.add_argument("--only", nargs="+", help="train these tasks, and write no report")
    given = parser.parse_args()
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)  # the grids' edges diverge
    tasks = read_tasks(given.out, {"speakers": given.shakespeare, "table": given.heart_disease})
    measured = [(task, measure(task)) for task in tasks if not given.only or task.name in given.only]
    if not given.only:
        (HERE / "results.md").write_text(report([Comparison(*each) for each in measured]), encoding="utf-8")


if __name__ == "__main__":
    main()
