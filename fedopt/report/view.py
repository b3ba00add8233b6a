"""A study's results arranged as variants by conditions, for figures and tables alike."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator, Sequence

from fedopt.sweeps.records import Trial
from fedopt.sweeps.results import Results

MOST_PANELS, MOST_PAGES = 12, 4


class View:
    def __init__(self, results: Results) -> None:
        self.results, self.metric = results, results.metric
        labels = {label for trial in results.trials for label in trial.condition.values()}
        self._standalone = {
            label for label in labels if " " in label or (len(results.axes) == 1 and label[:1].isalpha())
        }
        self._cells = {(trials[0].variant, self.condition(trials[0])): trials for trials in results.cells()}
        self.trials = [trial for trials in self._cells.values() for trial in trials]
        self.variants = list(dict.fromkeys(trial.variant for trial in results.trials))
        self.conditions = list(dict.fromkeys(map(self.condition, results.trials)))
        self.has_target = any(trial.target is not None for trial in self.trials)
        self.scale = 100 if self.metric.endswith("accuracy") else 1
        self.quantity = f"Test {self.metric.replace('_', ' ')}" + (" (%)" if self.scale == 100 else "")

    def condition(self, trial: Trial) -> str:
        """The trial's condition as text. `Dirichlet 0.5` stands alone, but `0.5` gets its axis's name."""
        pairs = trial.condition.items()
        return ", ".join(label if label in self._standalone else f"{axis} = {label}" for axis, label in pairs)

    def cell(self, variant: str, condition: str) -> list[Trial]:
        return self._cells.get((variant, condition), [])

    def mean_score(self, trials: Sequence[Trial]) -> tuple[float, float]:
        """The mean and the deviation of the scores of the runs that finished."""
        return mean_and_deviation([self.results.score(trial) for trial in trials])

    def pages(self) -> Iterator[tuple[str, list[str]]]:
        """As many conditions as fit in a figure, with a suffix for its file's name."""
        for page, start in enumerate(range(0, len(self.conditions), MOST_PANELS)[:MOST_PAGES]):
            yield f"-{page + 1}" if page else "", self.conditions[start : start + MOST_PANELS]

    def numeric_axis(self) -> list[float]:
        """The conditions as numbers, if the grid has one axis and that is what they are."""
        try:
            (axis,) = self.results.axes
            labels = dict.fromkeys(trial.condition[axis] for trial in self.results.trials)
            numbers = [float(label) for label in labels]
        except ValueError:
            return []
        return numbers if all(map(math.isfinite, numbers)) else []

    @property
    def rule(self) -> str:
        """The study's `score`, in words for a caption."""
        score = self.results.scoring.score
        if score != "best":
            return (
                "at the last round" if score in ("last", 1) else f"averaged over the last {score} evaluations"
            )
        judged = any(
            f"validation_{self.metric}" in row for trial in self.trials for row in trial.history[-1:]
        )
        return "at the best round on validation data" if judged else "at the best round on the test data"

    @property
    def seeds_note(self) -> str:
        counts = {len(trials) for trials in self._cells.values()} or {1}
        many = f"{min(counts)} to {max(counts)}" if len(counts) > 1 else max(counts)
        return "One seed." if counts == {1} else f"Mean ± standard deviation over {many} seeds."


def mean_and_deviation(values: Sequence[float]) -> tuple[float, float]:
    """NaNs are left out. The deviation is the sample's, so NaN for one value."""
    known = [value for value in values if math.isfinite(value)]
    return statistics.fmean(known or [math.nan]), statistics.stdev(known) if len(known) > 1 else math.nan
