"""Inverse Distance Aggregation."""

import torch
from pydantic import PositiveFloat

from fedopt.aggregators.base import Aggregate, Aggregator, Cohort
from fedopt.messages import weighted_sum


class IDA(Aggregator, name="ida"):
    """Weights 1 / (d + eps), with d the L1 distance of a client's parameters from the plain mean.

    `intrac` also divides by the client's training accuracy, floored at chance. `by_size` also
    multiplies by its example count.
    """

    intrac: bool = False
    by_size: bool = False
    eps: PositiveFloat = 1e-12

    @property
    def needs_accuracy(self) -> bool:
        return self.intrac

    def combine(self, cohort: Cohort) -> Aggregate:
        deltas = cohort.tensors["delta"]
        centre = deltas.mean(0)
        distances = torch.stack([(row - centre).abs_().sum() for row in deltas]).cpu().double()
        weights = 1 / (distances + self.eps)
        if self.intrac:
            weights /= cohort.stats["accuracy"].cpu().clamp(min=1 / len(cohort.problem.description.classes))
        if self.by_size:
            weights *= cohort.examples
        shares = weights / weights.sum()
        tensors = {name: weighted_sum(rows, shares) for name, rows in cohort.tensors.items()}
        return Aggregate(tensors, cohort.clients, cohort.examples, shares)
