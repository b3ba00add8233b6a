"""A shared body under a head of each client's own."""

from fedopt.algorithms.head import WithPersonalHead


class FedPer(WithPersonalHead, name="fedper", replaceable=True):
    """FedAvg in which each client keeps its own head (Arivazhagan et al. 2019)."""
