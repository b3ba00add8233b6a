"""From a run's history to the figures that a study compares."""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from fedopt.core.errors import SettingsError, suggest
from fedopt.sweeps.study import Scoring

Row = Mapping[str, Any]
LOWER_IS_BETTER = ("loss", "error", "mae", "mse", "perplexity")


def metric_of(rows: Sequence[Row], wanted: str | None) -> str | None:
    """The wanted metric, else accuracy, else loss. None while nothing has been evaluated."""
    splits = ("test_", "validation_")
    known = {key.partition("_")[2] for row in rows for key in row if key.startswith(splits)}
    if wanted and known and wanted not in known:
        raise SettingsError(f"metric: the runs do not measure '{wanted}'. {suggest(wanted, known)}")
    return wanted or next((name for name in ("accuracy", "loss") if name in known), None)


def check_target(metric: str | None, target: float | None) -> None:
    if target is not None and (metric or "").endswith("accuracy") and not 0 <= target <= 1:
        raise SettingsError(f"target: an accuracy is a fraction from 0 to 1, such as 0.8 (got {target:g})")


def direction(metric: str) -> int:
    """1 if more of the metric is better, -1 if less is."""
    return -1 if metric.endswith(LOWER_IS_BETTER) else 1


def score(rows: Sequence[Row], split: str, metric: str, rule: str | int) -> float:
    """A run's figure by `rule`: `last`, `best`, or the number of last evaluations to average.

    `best` is taken at the best round on validation data, if there is any. NaN if nothing was evaluated.
    """
    key = f"{split}_{metric}"
    seen = [row for row in rows if row.get(key) is not None]
    if not seen:
        return math.nan
    if rule == "best":
        validation = f"validation_{metric}"
        judge = validation if all(row.get(validation) is not None for row in seen) else key
        return float(max(seen, key=lambda row: direction(metric) * row[judge])[key])
    return statistics.fmean(row[key] for row in seen[-(rule if isinstance(rule, int) else 1) :])


def reaches(row: Row, split: str, metric: str, target: float) -> bool:
    value = row.get(f"{split}_{metric}")
    return value is not None and direction(metric) * (value - target) >= 0


def rounds_to(rows: Sequence[Row], split: str, metric: str, target: float | None) -> float:
    """The first evaluated round at or past the target; NaN if there is none."""
    hits = (row["round"] for row in rows if target is not None and reaches(row, split, metric, target))
    return next(hits, math.nan)


def merit(histories: Sequence[Sequence[Row]], scoring: Scoring, target: float | None) -> tuple[float, float]:
    """A sort key for one candidate's runs, from validation data alone. More is better."""
    metric = metric_of(histories[0], scoring.metric) or "loss"
    mean = statistics.fmean(score(rows, "validation", metric, scoring.score) for rows in histories)
    rounds = 0.0
    if scoring.choose_by == "rounds" or scoring.stop_at_target:
        rounds = statistics.fmean(rounds_to(rows, "validation", metric, target) for rows in histories)
    speed, quality = (-math.inf if math.isnan(x) else x for x in (-rounds, direction(metric) * mean))
    return speed, quality
