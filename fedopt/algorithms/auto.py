"""The default recipe."""

from collections.abc import Mapping
from typing import Any

from fedopt.algorithms.base import Algorithm


class Auto(Algorithm, name="auto"):
    """Local SGD with Nesterov momentum on the server."""

    def preset(self, given: Mapping[str, Any]) -> dict[str, Any]:
        return {"server": {"optimizer": {"name": "sgd", "momentum": 0.9, "nesterov": True}}}
