"""The names of logged figures, and which way is better. Reports use it, so it imports no torch."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

LOWER_IS_BETTER = ("loss", "error", "mae", "mse", "perplexity")  # ends of names
WORST, SPREAD = "_worst", "_spread"  # ends of the names of figures over clients

SPLITS = ("train", "test", "local_test", "unseen", "validation")  # starts of names


def figure_name(written: str) -> str:
    """The name under which a metric is logged: hyphens become underscores, except in a class's name."""
    metric, bracket, label = written.partition("[")
    return metric.replace("-", "_") + bracket + label


def metric_behind(figure: str) -> str:
    """`dice` for `dice[liver]`, `dice_worst` or `dice_spread`."""
    return figure_name(figure).partition("[")[0].removesuffix(WORST).removesuffix(SPREAD)


def split_of(figure: str) -> tuple[str, str]:
    """The split that a figure's name starts with, or nothing, and the rest of the name."""
    split = next((split for split in SPLITS if figure.startswith(f"{split}_")), "")
    return split, figure.removeprefix(f"{split}_") if split else figure


def is_accuracy(figure: str) -> bool:
    """Whether it is one of any kind, which reports show in per cent."""
    return bool(re.search(r"(accuracy|(^|_)top_\d+)$", metric_behind(figure)))


def settings_of(figure: str, metrics: Iterable[Mapping[str, Any]]) -> Mapping[str, Any]:
    """The entry of a run's `metrics`, as config.yaml has them, behind a `figure`. Empty if there is none."""
    by_name = {
        figure_name(str(own.get("key") or own.get("name"))).replace("top_k", f"top_{own.get('k')}"): own
        for own in metrics
    }
    name = metric_behind(figure)
    return by_name.get(name) or by_name.get(split_of(name)[1]) or {}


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
