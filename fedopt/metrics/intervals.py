"""95% confidence intervals, for independent examples."""

import math
from collections.abc import Callable

import numpy as np

Interval = tuple[float, float]

Z = 1.959963984540054
DRAWS = 2000


def of_share(share: float, count: float) -> Interval:
    """Wilson's score interval for a `share` of `count` trials."""
    centre = (share + Z**2 / (2 * count)) / (1 + Z**2 / count)
    half = Z * math.sqrt(max(0, share * (1 - share)) / count + (Z / (2 * count)) ** 2) / (1 + Z**2 / count)
    return max(0.0, min(share, centre - half)), min(1.0, max(share, centre + half))


def of_mean(count: float, total: float, squares: float) -> Interval:
    """Student's interval for a mean, from at least two values' sum and sum of squares."""
    from scipy.special import stdtrit

    mean = total / count
    half = float(stdtrit(count - 1, 0.975)) * math.sqrt(max(0, squares / count - mean**2) / (count - 1))
    return mean - half, mean + half


def of_auc(auc: float, negatives: float, positives: float) -> Interval:
    """A score interval on Hanley and McNeil's variance, taken at the mean size of the two classes.

    Unlike DeLong's, it needs no single scores, and keeps a width where a small sample is ranked perfectly.
    """
    true = np.linspace(0, 1, 100_001)
    pairs = 1 + ((negatives + positives) / 2 - 1) * ((1 - true) / (2 - true) + true / (1 + true))
    kept = true[(true - auc) ** 2 <= Z**2 * true * (1 - true) * pairs / (negatives * positives)]
    return float(kept.min(initial=auc)), float(kept.max(initial=auc))


def plausible_counts(confusion: np.ndarray) -> np.ndarray:
    """`[DRAWS, classes, 3]` correct predictions, labels and predictions, by the Bayesian bootstrap.

    Each class that occurs gets one more example, half of it right, so that a perfect sample has a width too.
    """
    count, present = len(confusion), confusion.sum(1) > 0
    seen = present | (confusion.sum(0) > 0) | (count == 2)
    prior = np.where(np.eye(count), 0.5, 0.5 * seen / max(1, seen.sum() - 1)) * present[:, None]
    draws = np.random.default_rng(0).gamma(confusion + prior, size=(DRAWS, count, count))
    return np.stack([draws.diagonal(0, 1, 2), draws.sum(2), draws.sum(1)], 2)


def of_draws(values: np.ndarray, estimate: float) -> Interval:
    """The middle 95% of a figure's `values` over `plausible_counts`, widened to hold its `estimate`."""
    low, high = np.quantile(values, [0.025, 0.975])
    return min(float(low), estimate), max(float(high), estimate)


def mapped(interval: Interval, change: Callable[[float], float]) -> Interval:
    return change(interval[0]), change(interval[1])
