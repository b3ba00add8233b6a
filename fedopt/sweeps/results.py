"""A study's results as DataFrames and CSV."""

from __future__ import annotations

import json
import math
import os
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedopt.core.errors import InputError
from fedopt.core.files import write_text
from fedopt.core.spreadsheet import to_csv
from fedopt.metrics.names import figure_name
from fedopt.sweeps import scores
from fedopt.sweeps.records import FORMAT, INDEX, RUNS, Trial, read_stored
from fedopt.sweeps.scores import Measure
from fedopt.sweeps.study import Scoring, label

if TYPE_CHECKING:
    import pandas as pd


@dataclass
class Results:
    """The runs of a study, read from their folders when first needed."""

    title: str
    scoring: Scoring
    trials: list[Trial]
    folder: Path

    @cached_property
    def named_metrics(self) -> list[dict[str, Any]]:
        """The entries of the runs' `metrics` setting."""
        return [metric for trials in self.cells() for metric in trials[0].settings.get("metrics") or ()]

    @cached_property
    def measure(self) -> Measure:
        """What the study compares. If any method is personalised, that is the clients' own tests."""
        wanted, histories = self.scoring.metric, [trial.history for trial in self.trials]
        measure = scores.measure_of(histories, wanted, self.named_metrics)
        local = measure.on("local_test")
        if measure.key == figure_name(wanted or "") or not any(map(local.measured, histories)):
            return measure
        personalised = any(trial.personalised for trial in self.trials)
        return local if personalised or not any(map(measure.measured, histories)) else measure

    @property
    def metric(self) -> str:
        """The study's own metric. Otherwise accuracy if every evaluated run has one, else loss."""
        return self.measure.metric

    def measure_for(self, trial: Trial) -> Measure:
        """The study's figure in this run, which calls local tests `test` if its server has no test data."""
        measure = self.measure
        absent = measure.split == "local_test" and not measure.measured(trial.history)
        return measure.on("test") if absent else measure

    @cached_property
    def axes(self) -> list[str]:
        return list(dict.fromkeys(axis for trial in self.trials for axis in trial.condition))

    @cached_property
    def runs(self) -> pd.DataFrame:
        """One row a run, also for the candidates of `tune` that were not chosen."""
        import pandas as pd

        tuned = dict.fromkeys(key for trial in self.trials for key in trial.tuned)
        return pd.DataFrame([self._row(trial, tuned) for trial in self.trials])

    @cached_property
    def summary(self) -> pd.DataFrame:
        """One row for each variant under each condition: means and sample deviations over seeds."""
        import pandas as pd

        rows = []
        for trials in self.cells():
            runs = pd.DataFrame([self._row(trial, {}) for trial in trials])
            row = {**_label_columns(trials[0]), "seeds": len(runs)}
            row |= {status: int((runs["status"] == status).sum()) for status in ("done", "diverged")}
            for name in (*(own.key for own in self._columns), *self.clocks):
                # A mean over only the seeds that got there would flatter the variant.
                partial = name in self.clocks and runs[name].isna().any()
                row[name], row[f"{name}_std"] = (
                    (math.nan,) * 2 if partial else (runs[name].mean(), runs[name].std())
                )
            rows.append(row | {"reached_target": int(runs["rounds_to_target"].count())})
        return pd.DataFrame(rows)

    @cached_property
    def history(self) -> pd.DataFrame:
        """One row for each round of each run."""
        import pandas as pd

        rows = []
        for trial in self.trials:
            labels = {**_label_columns(trial), "seed": trial.seed, "chosen": trial.chosen}
            rows += [labels | row for row in trial.history]
        return pd.DataFrame(rows)

    def cells(self) -> list[list[Trial]]:
        """The chosen runs of each variant under each condition."""
        cells: dict[tuple[str, ...], list[Trial]] = {}
        for trial in self.trials:
            if trial.chosen:
                cells.setdefault((trial.variant, *trial.condition.values()), []).append(trial)
        return list(cells.values())

    def score(self, trial: Trial, measure: Measure | None = None) -> float:
        """The run's figure, by default the study's. NaN unless the run came to its end."""
        done = trial.outcome.status == "done"
        return (measure or self.measure_for(trial)).score(trial.history if done else [], self.scoring.score)

    def rounds_to_target(self, trial: Trial, clock: str = "round") -> float:
        return self.measure_for(trial).rounds_to(trial.history, trial.target, clock)

    @cached_property
    def clocks(self) -> dict[str, str]:
        """What the way to the target is counted in: the name of each column, and its key in the rows."""
        timed = any(scores.SIMULATED_SECONDS in row for trial in self.trials for row in trial.history[-1:])
        seconds = {"simulated_seconds_to_target": scores.SIMULATED_SECONDS} if timed else {}
        return {"rounds_to_target": "round", **seconds}

    def save_index(self) -> None:
        trials = [{**asdict(trial), "folder": trial.folder.name} for trial in self.trials]
        scoring = {key: getattr(self.scoring, key) for key in Scoring.model_fields}
        index = {"format": FORMAT, "title": self.title, "scoring": scoring, "runs": trials}
        write_text(self.folder / INDEX, json.dumps(index, indent=1, default=str))

    def save_tables(self) -> None:
        write_text(self.folder / "results.csv", to_csv(self.runs))
        write_text(self.folder / "summary.csv", to_csv(self.summary))

    @property
    def _columns(self) -> list[Measure]:
        """The study's figure, and beside local tests the server's."""
        return [self.measure, *[self.measure.on("test")] * (self.measure.split == "local_test")]

    def _row(self, trial: Trial, tuned: dict[str, None]) -> dict[str, Any]:
        last = trial.history[-1] if trial.history else {}
        return {
            **_label_columns(trial, tuned),
            "seed": trial.seed,
            "chosen": trial.chosen,
            "status": trial.outcome.status,
            **{own.key: self.score(trial, own) for own in (*self._columns, self.measure.on("validation"))},
            **{name: self.rounds_to_target(trial, clock) for name, clock in self.clocks.items()},
            "rounds_run": len(trial.history),
            "seconds": sum(row["seconds"] or 0 for row in trial.history),
            **({"epsilon": last["epsilon"]} if "epsilon" in last else {}),
            "folder": str(trial.folder),
            "reason": trial.outcome.reason,
        }


def load_study(folder: str | os.PathLike[str]) -> Results:
    """The results of a study, as far as its runs have come. Trains nothing.

    Args:
        folder: the study's folder, which `sweep` was given as `out`.
    """
    path = Path(folder).expanduser()
    if not (path / INDEX).exists():
        raise InputError(f"{path} is not a study's folder: it has no {INDEX}")
    index = read_stored(path / INDEX)
    try:
        trials = [Trial(**{**run, "folder": path / RUNS / Path(run["folder"]).name}) for run in index["runs"]]
        return Results(index["title"], Scoring(**index["scoring"]), trials, path)
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path / INDEX} is damaged: {error!r:.200}") from None


def _label_columns(trial: Trial, tuned: dict[str, None] | None = None) -> dict[str, Any]:
    values = {
        key: label(value) if isinstance(value, dict | list) else value for key, value in trial.tuned.items()
    }
    return {"variant": trial.variant, **(tuned or {}), **trial.condition, **values}
