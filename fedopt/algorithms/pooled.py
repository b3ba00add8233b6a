"""The baseline without federation."""

from dataclasses import replace

import numpy as np

from fedopt.algorithms.base import Algorithm
from fedopt.data.federation import Federation


class Pooled(Algorithm, name="pooled", replaceable=True):
    """One model trains on all clients' examples together, and is scored on each client's local test."""

    def arrange(self, federation: Federation) -> Federation:
        train = federation.train
        return replace(
            federation, train=replace(train, offsets=np.array([0, len(train.order)]), names=["pooled"])
        )
