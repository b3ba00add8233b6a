"""From a run's history to the figures that a study compares."""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from fedopt.core.errors import SettingsError, suggest
from fedopt.metrics.names import SPLITS, WORST, figure_name, is_accuracy, lower_is_better, split_of
from fedopt.sweeps.study import Scoring

Row = Mapping[str, Any]
SIMULATED_SECONDS = "simulated_seconds"  # the clock at a round's end, in runs with `devices`
USUAL = ("accuracy", "c_index")  # what a study compares unless it says otherwise


@dataclass(frozen=True)
class Measure:
    """One of the figures in a run's rows."""

    metric: str
    split: str = "test"  # empty for what is of no split, such as `epsilon`
    sign: int = 1  # 1 if more is better, -1 if less is

    @classmethod
    def named(
        cls, name: str, metrics: Sequence[Mapping[str, Any]] = (), logged: set[str] | None = None
    ) -> Measure:
        """The figure of this `name`, which is a test figure unless the name says otherwise.

        Args:
            name: such as `dice`, `unseen_dice` or `epsilon`.
            metrics: the runs' `metrics` setting, as config.yaml has it.
            logged: the keys of the runs' rows.
        """
        name, logged = figure_name(name), logged or set()
        split, metric = split_of(name)
        if any(f"{own}_{name}" in logged for own in SPLITS) or not (split or name in logged):
            split, metric = "test", name
        # Of what a round costs, such as bytes or privacy, less is better.
        return cls(metric, split, -1 if not split or lower_is_better(metric, metrics) else 1)

    @property
    def key(self) -> str:
        return f"{self.split}_{self.metric}" if self.split else self.metric

    def on(self, split: str) -> Measure:
        return replace(self, split=split)

    def judge(self, rows: Sequence[Row]) -> Measure | None:
        """The figure by which a round or a candidate may be chosen for this one: never a test figure."""
        if self.split in ("train", ""):
            return self
        # Validation data at the server has no worst tenth of clients, so the metric itself stands in.
        names = (self.metric, self.metric.removesuffix(WORST))
        judges = (Measure(name, "validation", self.sign) for name in names)
        return next((own for own in judges if own.measured(rows)), None)

    def measured(self, rows: Sequence[Row]) -> list[Row]:
        return [row for row in rows if row.get(self.key) is not None]

    def score(self, rows: Sequence[Row], rule: str | int) -> float:
        """A run's figure by `rule`: `last`, `best`, or the number of last evaluations to average.

        `best` is taken at the best round on validation data, if there is any. NaN if nothing was evaluated.
        """
        if not (seen := self.measured(rows)):
            return math.nan
        if rule == "best":
            judge = self.judge(seen) or self
            return float(max(judge.measured(seen), key=lambda row: judge.sign * row[judge.key])[self.key])
        return statistics.fmean(row[self.key] for row in seen[-(rule if isinstance(rule, int) else 1) :])

    def reaches(self, row: Row, target: float) -> bool:
        return row.get(self.key) is not None and self.sign * (row[self.key] - target) >= 0

    def rounds_to(self, rows: Sequence[Row], target: float | None, clock: str = "round") -> float:
        """The `clock` of the first evaluated row at or past the target; NaN if there is none."""
        reached = (row for row in rows if target is not None and self.reaches(row, target))
        return next(reached, {}).get(clock, math.nan)


def logged_in(rows: Sequence[Row]) -> set[str]:
    return {key for row in rows for key, value in row.items() if value is not None} - {"round"}


def measure_of(
    histories: Sequence[Sequence[Row]], wanted: str | None, metrics: Sequence[Mapping[str, Any]] = ()
) -> Measure:
    """The `wanted` figure. Otherwise a `USUAL` one that every evaluated run has, else loss."""
    logged = list(map(logged_in, histories))
    held_out = [{split_of(key)[1] for key in own if split_of(key)[0] not in ("train", "")} for own in logged]
    if wanted is None:
        evaluated = list(filter(None, held_out))
        return Measure.named(
            next((name for name in USUAL if evaluated and all(name in own for own in evaluated)), "loss")
        )
    keys, known = set().union(*logged), set().union(*held_out)
    if known and figure_name(wanted) not in keys | known:
        others = {key for key in keys if split_of(key)[0] in ("train", "")}
        hint = suggest(figure_name(wanted), known | others)
        splits = ", ".join(
            f"{split}_" for split in SPLITS[1:] if any(split_of(key)[0] == split for key in keys)
        )
        raise SettingsError(
            f"metric: the runs do not measure '{wanted}'. {hint} A name may start with {splits}."
        )
    return Measure.named(wanted, metrics, keys)


def check_target(metric: str | None, target: float | None) -> None:
    if target is not None and is_accuracy(metric or "") and not 0 <= target <= 1:
        raise SettingsError(f"target: an accuracy is a fraction from 0 to 1, such as 0.8 (got {target:g})")


def merit(
    histories: Sequence[Sequence[Row]], measure: Measure, scoring: Scoring, target: float | None
) -> tuple[float, float]:
    """A sort key for one candidate's runs, in which test data has no say. More is better."""
    if (judge := measure.judge(histories[0])) is None:
        return -math.inf, -math.inf
    mean = statistics.fmean(judge.score(rows, scoring.score) for rows in histories)
    rounds = 0.0
    if scoring.choose_by != "score" or scoring.stop_at_target:
        clock = SIMULATED_SECONDS if scoring.choose_by == SIMULATED_SECONDS else "round"
        rounds = statistics.fmean(judge.rounds_to(rows, target, clock) for rows in histories)
    speed, quality = (-math.inf if math.isnan(x) else x for x in (-rounds, judge.sign * mean))
    return speed, quality
