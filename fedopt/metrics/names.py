"""The names of logged figures, and which way is better. Reports use it, so it imports no torch."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

LOWER_IS_BETTER = ("loss", "error", "mae", "mse", "perplexity")  # ends of names
WORST, SPREAD = "_worst", "_spread"  # ends of the names of figures over clients

_SPLIT = re.compile(r"^((local|unseen|train|validation|test)_)+")


def figure_name(written: str) -> str:
    """The name under which a metric is logged: hyphens become underscores, except in a class's name."""
    metric, bracket, label = written.partition("[")
    return metric.replace("-", "_") + bracket + label


def metric_behind(figure: str) -> str:
    """`dice` for `dice[liver]`, `dice_worst` or `dice_spread`."""
    return figure_name(figure).partition("[")[0].removesuffix(WORST).removesuffix(SPREAD)


def settings_of(figure: str, metrics: Iterable[Mapping[str, Any]]) -> Mapping[str, Any]:
    """The entry of a run's `metrics`, as config.yaml has them, behind a `figure`. Empty if there is none."""
    by_name = {figure_name(str(own.get("key") or own.get("name"))): own for own in metrics}
    name = metric_behind(figure)
    return by_name.get(name) or by_name.get(_SPLIT.sub("", name)) or {}


def lower_is_better(figure: str, metrics: Iterable[Mapping[str, Any]] = ()) -> bool:
    """Whether less is better of a logged figure.

    Args:
        figure: its name, with or without that of its split, such as `validation_dice` or `mae`.
        metrics: the run's `metrics` setting, as config.yaml has it.
    """
    if figure.endswith(SPREAD):
        return True
    own = settings_of(figure, metrics)
    if own.get("better"):
        return own["better"] == "lower"
    names = (metric_behind(figure), own.get("name"), own.get("function"))
    return any(str(name).lower().endswith(LOWER_IS_BETTER) for name in names)
