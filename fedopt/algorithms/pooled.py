"""The baseline without federation."""

from dataclasses import replace

import numpy as np

from fedopt.algorithms.base import Algorithm
from fedopt.data.federation import Federation


class Pooled(Algorithm, name="pooled", replaceable=True):
    """One model trains on all clients' examples together, and is scored on each client's local test."""

    def arrange(self, federation: Federation) -> Federation:
        train = federation.train
        order = train.order[~np.isin(train.owners(), federation.unseen)]
        pooled = replace(train, order=order, offsets=np.array([0, len(order)]), names=["pooled"])
        return replace(federation, train=pooled)
