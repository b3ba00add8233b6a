"""How well predicted probabilities match how often they come true."""

from collections.abc import Mapping, Sequence

import numpy as np
from pydantic import Field

from fedopt.metrics.base import Metric, Shape
from fedopt.metrics.batch import ScoredBatch, UnsuitedError
from fedopt.metrics.sums import Arrays, ratio


class CalibrationError(Metric, name="calibration-error"):
    """The expected calibration error: the mean gap between probability and frequency, over equal bins.

    The probability is that of the predicted class or, where there are two classes, that of class 1.
    """

    bins: int = Field(default=15, ge=1, le=1000)

    reads_classes = True

    def sums(self, batch: ScoredBatch) -> Arrays:
        """`[clients, 2, bins]` counts and sums of probabilities, of what did not and what did come true."""
        labelled = batch.labelled
        if labelled.probabilities is None:
            raise UnsuitedError(
                f"needs probabilities, and training with the {batch.loss.name} loss gives none"
            )
        probabilities = np.nan_to_num(labelled.probabilities.numpy())
        if labelled.classes == 2:
            predicted, true = probabilities[:, 1], labelled.truth > 0
        else:
            predicted, true = probabilities.max(1), labelled.guesses == labelled.truth
        cells = true * self.bins + self._bin(predicted)
        return {
            name: labelled.tally(cells, 2 * self.bins, values).reshape(-1, 2, self.bins)
            for name, values in (("counts", None), ("probabilities", predicted))
        }

    def figures(self, sums: Arrays, classes: Sequence[str]) -> Arrays:
        gaps = np.abs(sums["probabilities"].sum(1) - sums["counts"][:, 1])
        return {self.logged_as: ratio(gaps.sum(1), sums["counts"].sum((1, 2)))}

    def shapes(self) -> Mapping[str, Shape]:
        return {"counts": (2, self.bins), "probabilities": (2, self.bins)}

    def screen(self, sums: Arrays, least: int) -> Arrays:
        """Bins with few examples join their neighbours, and go to the bin of their mean probability."""
        counts, totals = np.zeros((2, 2, self.bins))
        for outcome in range(2):
            groups = [np.zeros(2)]
            for cell in zip(sums["counts"][outcome], sums["probabilities"][outcome], strict=True):
                if groups[-1][0] >= least:
                    groups.append(np.zeros(2))
                groups[-1] += cell
            if len(groups) > 1 and groups[-1][0] < least:
                groups[-2:] = [groups[-2] + groups[-1]]
            for count, total in groups:
                if count >= least:
                    counts[outcome, self._bin(total / count)] += count
                    totals[outcome, self._bin(total / count)] += total
        return {"counts": counts, "probabilities": totals}

    def _bin(self, probabilities: np.ndarray) -> np.ndarray:
        return np.minimum((probabilities * self.bins).astype(np.int64), self.bins - 1)
