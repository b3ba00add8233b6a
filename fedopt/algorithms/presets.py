"""Published methods that differ from FedAvg only in their choice of parts."""

from collections.abc import Mapping
from typing import Any

from fedopt.algorithms.base import Algorithm


class FedAvg(Algorithm, name="fedavg"):
    """Local SGD, then the mean of the models weighted by example counts (McMahan et al. 2017)."""


class IDA(Algorithm, name="ida"):
    """FedAvg with Inverse Distance Aggregation (Yeganeh et al. 2020)."""

    def preset(self, given: Mapping[str, Any]) -> dict[str, Any]:
        return {"server": {"aggregator": "ida"}}


class FedAvgM(Algorithm, name="fedavgm"):
    """FedAvg with momentum on the server (Hsu et al. 2019)."""

    def preset(self, given: Mapping[str, Any]) -> dict[str, Any]:
        return {"server": {"optimizer": {"name": "sgd", "momentum": 0.9}}}
