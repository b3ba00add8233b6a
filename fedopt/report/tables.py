"""The tables of a report on runs."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from fedopt.report.table import Entry, ReportTable
from fedopt.report.view import View, mean_and_deviation
from fedopt.sweeps.records import Trial
from fedopt.sweeps.scores import direction, score
from fedopt.sweeps.study import label

WIDEST = 5  # with more conditions than this, and fewer variants, conditions become the rows


def headline_tables(view: View) -> Iterator[ReportTable]:
    if not view.results.scoring.stop_at_target:
        caption = f"{view.quantity}, {view.rule}. {view.seeds_note}"
        yield _grid(view, "scores", caption, view.quantity, lambda trials: _score(view, trials))
    if view.has_target:
        caption = f"Rounds until the test {view.metric} first reaches {_target_text(view)}. {view.seeds_note}"
        yield _grid(view, "rounds-to-target", caption, "Rounds", lambda trials: _rounds(view, trials))


def _target_text(view: View) -> str:
    unit = "%" if view.scale == 100 else ""
    aims = [(t, f"{t.target * view.scale:g}{unit}") for t in view.trials if t.target is not None]
    if len({goal for _, goal in aims}) == 1:
        return aims[0][1]
    goals = {(view.condition(trial), goal): None for trial, goal in aims}
    if len(goals) > len({condition for condition, _ in goals}):
        goals = {(f"{trial.variant} {view.condition(trial)}".strip(), goal): None for trial, goal in aims}
    return f"the target ({'; '.join(f'{place}: {goal}' for place, goal in goals)})"


def detail_tables(view: View) -> Iterator[ReportTable]:
    candidates: dict[tuple[str, str], list[Trial]] = {}
    for trial in view.results.trials:
        candidates.setdefault((trial.variant, view.condition(trial)), []).append(trial)
    if keys := list(dict.fromkeys(key for trial in view.results.trials for key in trial.tuned)):

        def chosen(trials: Sequence[Trial]) -> Entry:
            tried = candidates[trials[0].variant, view.condition(trials[0])]
            values = {key: _tuned_value(trials[0], key, tried) for key in keys if key in trials[0].tuned}
            return Entry(", ".join(values.values()) if len(values) == len(keys) else label(values) or "-")

        caption = f"Chosen on validation data: {', '.join(keys)}. † marks the lowest or highest value tried."
        yield _grid(view, "tuning", caption, ", ".join(keys), chosen)
    if stopped := [trial for trial in view.results.trials if trial.outcome.reason]:
        rows = [
            [Entry(trial.describe()), Entry(trial.outcome.status), Entry(trial.outcome.reason)]
            for trial in stopped
        ]
        yield ReportTable(
            "failures", "Runs that did not come to their end.", ["Run", "Status", "Reason"], rows, 3
        )


def _grid(
    view: View, name: str, caption: str, quantity: str, entry: Callable[[list[Trial]], Entry]
) -> ReportTable:
    """A table of variants by conditions, with the best `entry` under each condition marked."""
    columns = []
    for condition in view.conditions:
        cells = [view.cell(variant, condition) for variant in view.variants]
        column = [entry(trials) if trials else Entry("unfinished") for trials in cells]
        best = max((own.merit for own in column if not math.isnan(own.merit)), default=math.nan)
        columns.append([own._replace(best=own.merit == best and len(column) > 1) for own in column])
    conditions = [condition or quantity for condition in view.conditions]
    if len(conditions) > max(WIDEST, len(view.variants)):
        rows = [[Entry(title), *column] for title, column in zip(conditions, columns, strict=True)]
        return ReportTable(name, caption, ["", *view.variants], rows)
    rows = [[Entry(variant), *row] for variant, *row in zip(view.variants, *columns, strict=True)]
    return ReportTable(name, caption, ["", *conditions], rows)


def _score(view: View, trials: Sequence[Trial]) -> Entry:
    form = ".2f" if view.scale == 100 else ".4g"
    mean, deviation = (value * view.scale for value in view.mean_score(trials))
    others = Counter(trial.outcome.status for trial in trials if trial.outcome.status != "done")
    if not math.isnan(mean):
        text = _plus_minus(mean, deviation, form)
        if not others:
            return Entry(text, direction(view.metric) * float(format(mean, form)))
        return Entry(
            f"{text} ({', '.join(f'{n} of {len(trials)} {status}' for status, n in others.items())})"
        )
    so_far = score(trials[0].history, "test", view.metric, view.results.scoring.score) * view.scale
    if others == {"unfinished": 1} and not math.isnan(so_far):
        return Entry(f"{so_far:{form}} (after {len(trials[0].history)} rounds)")
    return Entry(", ".join(others) or "not measured")


def _rounds(view: View, trials: Sequence[Trial]) -> Entry:
    if trials[0].target is None:
        return Entry("no target")
    rounds = [view.results.rounds_to_target(trial) for trial in trials]
    missed = [trial for trial, own in zip(trials, rounds, strict=True) if math.isnan(own)]
    mean, deviation = mean_and_deviation(rounds)
    text = _plus_minus(mean, deviation, ".0f")
    if not missed:
        return Entry(text, -round(mean))
    if len(missed) < len(trials):
        return Entry(f"{text} ({len(trials) - len(missed)} of {len(trials)} seeds)")
    lengths = [len(trial.history) for trial in missed if trial.outcome.status == "done"]
    return Entry(f"> {min(lengths)}" if lengths else missed[0].outcome.status)


def _plus_minus(mean: float, deviation: float, form: str) -> str:
    return f"{mean:{form}}" + ("" if math.isnan(deviation) else f" ± {deviation:{form.replace('4g', '2g')}}")


def _tuned_value(trial: Trial, key: str, tried: Sequence[Trial]) -> str:
    value, values = trial.tuned[key], [other.tuned[key] for other in tried]
    ordered = all(isinstance(other, int | float) for other in values) and min(values) < max(values)
    return label(value) + ("†" if ordered and value in (min(values), max(values)) else "")
