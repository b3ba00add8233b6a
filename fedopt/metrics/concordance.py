"""Harrell's C-index, for survival."""

from collections.abc import Mapping, Sequence

import numpy as np

from fedopt.metrics.base import Metric, Shape
from fedopt.metrics.batch import ScoredBatch, UnsuitedError, on_host
from fedopt.metrics.sums import Arrays, ratio


class CIndex(Metric, name="c-index"):
    """The share of comparable pairs in which the earlier event has the higher risk; equal risks count half.

    An event is comparable with every later time at the same client, and with those censored at its own.
    """

    compares_examples = True

    def sums(self, batch: ScoredBatch) -> Arrays:
        """Each client's concordant pairs, comparable pairs and events."""
        if batch.scores is None or batch.targets.shape != (batch.scores.numel(), 2):
            raise UnsuitedError("needs one risk for each example, and a time and an event as its target")
        times, events = on_host(batch.targets).T
        # So sorted, an event is comparable with the rows of its client that stand before its tied events.
        order = np.lexsort((events != 0, -times, batch.owners))
        times, events, owners = times[order], events[order] != 0, batch.owners[order]
        risks = np.unique(on_host(batch.scores).ravel()[order], return_inverse=True)[1]
        changes = (times[1:] != times[:-1]) | (events[1:] != events[:-1]) | (owners[1:] != owners[:-1])
        stops = np.maximum.accumulate(np.arange(len(times)) * np.r_[True, changes])[events]
        starts = np.searchsorted(owners, owners[events])
        lower, equal = _count_below(risks, starts, stops, risks[events])
        totals = (lower + equal / 2, stops - starts, None)
        return {"pairs": np.stack([np.bincount(owners[events], own, batch.clients) for own in totals], 1)}

    def figures(self, sums: Arrays, classes: Sequence[str]) -> Arrays:
        return {self.logged_as: ratio(sums["pairs"][:, 0], sums["pairs"][:, 1])}

    def shapes(self) -> Mapping[str, Shape]:
        return {"pairs": (3,)}

    def screen(self, sums: Arrays, least: int) -> Arrays:
        return {"pairs": sums["pairs"] * (sums["pairs"][2] >= least)}


def _count_below(
    values: np.ndarray, starts: np.ndarray, stops: np.ndarray, limits: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """How many of each `values[start:stop]` lie below its limit, and how many equal it.

    All ranges descend a wavelet matrix together, one bit at a time, so it takes O(n log n).
    """
    below = np.zeros(len(limits), np.int64)
    for bit in reversed(range(int(values.max()).bit_length())):
        is_zero, goes_up = (values >> bit) & 1 == 0, (limits >> bit) & 1 == 1
        zeros = np.r_[0, is_zero.cumsum()]
        below += goes_up * (zeros[stops] - zeros[starts])
        starts, stops = (np.where(goes_up, zeros[-1] + at - zeros[at], zeros[at]) for at in (starts, stops))
        values = np.r_[values[is_zero], values[~is_zero]]
    return below, stops - starts
