"""DiLoCo, for language models whose clients take many steps between rounds."""

from collections.abc import Mapping
from typing import Any

from fedopt.algorithms.base import Algorithm


class DiLoCo(Algorithm, name="diloco", replaceable=True):
    """AdamW on clients, which keep its state, and Nesterov momentum on the server (Douillard et al. 2023)."""

    def preset(self, given: Mapping[str, Any]) -> dict[str, Any]:
        return {
            "client": {
                "optimizer": {"name": "adamw", "lr": 4e-4, "weight_decay": 0.1},
                "keep_optimizer": True,
            },
            "server": {"optimizer": {"name": "sgd", "lr": 0.7, "momentum": 0.9, "nesterov": True}},
        }
